//! The calls on error handlers.

use std::ffi::c_int;

use crate::abi::*;
use crate::comm::Comm;
use crate::errhandler::{Errhandler, Function};
use crate::error::Outcome;
use crate::handle::{Handle, Object};
use crate::pointer::Out;
use crate::raise;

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
        let comm = comm.get()?;
        let handler = handler.get()?;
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
        raise::call(&handler, comm, code, || {
            format!("MPI_Comm_call_errhandler: {}", raise::describe(code))
        });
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
