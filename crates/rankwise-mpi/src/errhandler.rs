//! Error handlers.

use std::ffi::c_int;
use std::sync::{Arc, LazyLock};

use crate::abi::*;
use crate::comm::Comm;
use crate::error::{Details, Error, Outcome};
use crate::handle::{Handle, Object, object};
use crate::pointer::Out;
use crate::{error_code, process};

type Function = unsafe extern "C" fn(*mut Handle<Comm>, *mut c_int, ...);

pub(crate) struct Errhandler {
    handle: usize,
    function: Option<Function>,
    /// How often the program holds the handle, since each query gives the same one.
    holds: parking_lot::Mutex<usize>,
}

object!(Errhandler, "error handler", ERRHANDLER_NULL, ERR_ERRHANDLER, "MPI_Errhandler", predefined);

fn predefined(handle: usize) -> Option<&'static Arc<Errhandler>> {
    static ALL: LazyLock<[Arc<Errhandler>; 3]> = LazyLock::new(|| {
        [ERRORS_ARE_FATAL, ERRORS_ABORT, ERRORS_RETURN].map(|it| Errhandler::new(it, None))
    });
    ALL.iter().find(|it| it.handle == handle)
}

impl Errhandler {
    fn new(handle: usize, function: Option<Function>) -> Arc<Self> {
        Arc::new(Self { handle, function, holds: 1.into() })
    }

    pub(crate) fn fatal() -> Arc<Self> {
        Self::new(ERRORS_ARE_FATAL, None)
    }

    fn call(&self, mut comm: Handle<Comm>, mut code: c_int, text: impl FnOnce() -> String) {
        match self.function {
            // SAFETY: the program has given it as an error handler.
            Some(function) => unsafe { function(&mut comm, &mut code) },
            None if self.handle == ERRORS_RETURN => {}
            None => process::fail(&text(), error_code::class_of(code).ok()),
        }
    }
}

/// Takes an error of the function `name` to its handler, and gives the code to return.
#[cold]
pub(crate) fn raise(name: &str, error: Error, argument: Option<Handle<Comm>>) -> c_int {
    let code = error_code::register(name, &error);
    let Details { text, comm, .. } = *error.0;
    let named = || argument.into_iter().chain([Handle::at(COMM_SELF)]).find_map(|it| it.get().ok());
    let (comm, handler) = match comm.or_else(|| named().map(|it| it.into_owned())) {
        Some(comm) => (comm.handle, comm.errhandler.lock().clone()),
        None => (Handle::NULL, Errhandler::fatal()),
    };
    handler.call(comm, code, || format!("{name}: {}", text.unwrap_or_else(|| describe(code))));
    code
}

fn describe(code: c_int) -> String {
    let text = error_code::text_of(code).unwrap_or_default();
    format!("error code {code} {}", String::from_utf8_lossy(&text))
}

export!(
    fn MPI_Comm_create_errhandler(
        function: Option<Function>,
        out: Out<Handle<Errhandler>>,
    ) -> Outcome {
        ensure!(function.is_some(), ERR_ARG, "the function is null");
        let make = |handle| Errhandler::new(handle, function);
        out.checked()?.set(Handle::at(Errhandler::table().insert(make)))
    }

    fn MPI_Comm_set_errhandler(comm: Handle<Comm>, handler: Handle<Errhandler>) -> Outcome {
        let (comm, handler) = (comm.get()?, handler.get()?);
        *comm.errhandler.lock() = handler.into_owned();
        Ok(())
    }

    fn MPI_Comm_get_errhandler(comm: Handle<Comm>, out: Out<Handle<Errhandler>>) -> Outcome {
        let handler = comm.get()?.errhandler.lock().clone();
        out.set(Handle::at(handler.handle))?;
        if handler.function.is_some() {
            let mut holds = handler.holds.lock();
            *holds += 1;
            Errhandler::table().put(handler.handle, handler.clone());
        }
        Ok(())
    }

    fn MPI_Comm_call_errhandler(comm: Handle<Comm>, code: c_int) -> Outcome {
        let handler = comm.get()?.errhandler.lock().clone();
        handler.call(comm, code, || describe(code));
        Ok(())
    }

    fn MPI_Errhandler_free(out: Out<Handle<Errhandler>>) -> Outcome {
        let handler = out.get()?.get()?;
        if handler.function.is_some() {
            let mut holds = handler.holds.lock();
            *holds = holds.saturating_sub(1);
            if *holds == 0 {
                Errhandler::table().remove(handler.handle);
            }
        }
        out.set(Handle::NULL)
    }
);
