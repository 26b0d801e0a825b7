//! The calls on error handlers.

use std::ffi::c_int;
use std::sync::Arc;

use crate::abi::*;
use crate::comm::Comm;
use crate::errhandler::{Callback, Errhandler};
use crate::error::{Error, Outcome, Recipient};
use crate::file::{self, File};
use crate::handle::{Handle, Object};
use crate::pointer::Out;
use crate::raise;
use crate::session::Session;
use crate::window::Win;

pub(super) type HandlerOut = Out<Handle<Errhandler>>;
pub(super) type Function<T> = unsafe extern "C" fn(*mut Handle<T>, *mut c_int, ...);

/// A kind of object that has an error handler.
pub(super) trait Handled: Object {
    fn with_handler<R>(
        owner: Handle<Self>,
        work: impl FnOnce(&mut Arc<Errhandler>) -> R,
    ) -> Outcome<R>;
}

pub(super) fn recipient<T: Handled>(owner: Handle<T>) -> Outcome<Recipient> {
    T::with_handler(owner, |it| Recipient { owner: owner.number(), handler: it.clone() })
}

/// Runs a call that makes an object, and whose errors go to the handler that the object is to have.
pub(super) fn with_given<T: Handled>(
    handler: Handle<Errhandler>,
    call: impl FnOnce(Arc<Errhandler>) -> Outcome,
) -> Outcome {
    let handler = suitable::<T>(handler)?;
    call(handler.clone()).map_err(|error| error.to(Recipient { owner: T::NULL, handler }))
}

pub(super) fn create<T: Handled>(
    function: Option<impl Fn(Handle<T>, c_int) -> c_int + Send + Sync + 'static>,
    out: HandlerOut,
) -> Outcome {
    let function = function.ok_or_else(|| Error::new(ERR_ARG, "the function is null"))?;
    let function = Box::new(move |owner, code| function(Handle::at(owner), code));
    let make = |handle| Errhandler::new(handle, Some(Callback { noun: T::NOUN, function }));
    out.checked()?.set(Handle::at(Errhandler::table().insert(make)))
}

pub(super) fn create_plain<T: Handled>(function: Option<Function<T>>, out: HandlerOut) -> Outcome {
    let handler = |function: Function<T>| {
        move |mut owner, mut code| {
            // SAFETY: the program has given it as an error handler.
            unsafe { function(&mut owner, &mut code) };
            code
        }
    };
    create(function.map(handler), out)
}

fn suitable<T: Handled>(handler: Handle<Errhandler>) -> Outcome<Arc<Errhandler>> {
    let handler = handler.get()?;
    let noun = handler.callback.as_ref().map_or(T::NOUN, |it| it.noun);
    ensure!(noun == T::NOUN, ERR_ERRHANDLER, "the error handler is for a {noun}");
    Ok(handler.into_owned())
}

pub(super) fn set<T: Handled>(owner: Handle<T>, handler: Handle<Errhandler>) -> Outcome {
    recipient(owner)?;
    let handler = suitable::<T>(handler)?;
    // The old one is dropped outside the lock, since that may run the program's code.
    T::with_handler(owner, |it| std::mem::replace(it, handler)).map(drop)
}

pub(super) fn get<T: Handled>(owner: Handle<T>, out: HandlerOut) -> Outcome {
    let handler = recipient(owner)?.handler;
    out.set(Handle::at(handler.handle))?;
    if handler.callback.is_some() {
        let mut holds = handler.holds.lock();
        *holds += 1;
        Errhandler::table().put(handler.handle, handler.clone());
    }
    Ok(())
}

macro_rules! errhandlers {
    ($($type:ident $(or $of_null:path)?: $create:ident $set:ident $get:ident $call:ident;)*) => {$(
        impl Handled for $type {
            fn with_handler<R>(
                owner: Handle<Self>,
                work: impl FnOnce(&mut Arc<Errhandler>) -> R,
            ) -> Outcome<R> {
                $(if owner.is_null() {
                    return Ok(work(&mut $of_null.lock()));
                })?
                Ok(work(&mut owner.get()?.errhandler.lock()))
            }
        }

        export!(
            fn $create(function: Option<Function<$type>>, out: HandlerOut) -> Outcome {
                create_plain(function, out)
            }

            fn $set(owner: Handle<$type>, handler: Handle<Errhandler>) -> Outcome {
                set(owner, handler)
            }

            fn $get(owner: Handle<$type>, out: HandlerOut) -> Outcome {
                get(owner, out)
            }

            fn $call(owner: Handle<$type>, code: c_int) -> Outcome {
                let text = || format!("{}: {}", stringify!($call), raise::describe(code));
                recipient(owner).map(|recipient| _ = raise::call(&recipient, code, text))
            }
        );
    )*};
}

errhandlers! {
    Comm: MPI_Comm_create_errhandler MPI_Comm_set_errhandler MPI_Comm_get_errhandler
        MPI_Comm_call_errhandler;
    Win: MPI_Win_create_errhandler MPI_Win_set_errhandler MPI_Win_get_errhandler
        MPI_Win_call_errhandler;
    File or file::DEFAULT_HANDLER: MPI_File_create_errhandler MPI_File_set_errhandler
        MPI_File_get_errhandler MPI_File_call_errhandler;
    Session: MPI_Session_create_errhandler MPI_Session_set_errhandler MPI_Session_get_errhandler
        MPI_Session_call_errhandler;
}

export!(
    fn MPI_Errhandler_free(out: HandlerOut) -> Outcome {
        let handler = out.get()?.get()?;
        if handler.callback.is_some() {
            let mut holds = handler.holds.lock();
            *holds = holds.saturating_sub(1);
            if *holds == 0 {
                Errhandler::table().remove(handler.handle);
            }
        }
        out.set(Handle::null())
    }
);
