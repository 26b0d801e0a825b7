//! Taking an error to its handler.

use std::ffi::c_int;

use crate::abi::*;
use crate::comm::Comm;
use crate::errhandler::Errhandler;
use crate::error::{Details, Error, Recipient};
use crate::handle::Handle;
use crate::{abort, error_code};

/// Takes an error of the function `name` to its handler, and gives the code to return.
#[cold]
pub(crate) fn raise(name: &str, error: Error, argument: Option<Handle<Comm>>) -> c_int {
    let code = error_code::register(name, &error);
    let Details { text, recipient, .. } = *error.0;
    let named = || argument.into_iter().chain([Handle::at(COMM_SELF)]).find_map(|it| it.get().ok());
    let Recipient { comm, handler } = recipient
        .or_else(|| named().map(|it| it.recipient()))
        .unwrap_or_else(|| Recipient { comm: COMM_NULL, handler: Errhandler::fatal() });
    let text = || format!("{name}: {}", text.unwrap_or_else(|| describe(code)));
    call(&handler, Handle::at(comm), code, text);
    code
}

pub(crate) fn call(
    handler: &Errhandler,
    mut comm: Handle<Comm>,
    mut code: c_int,
    text: impl FnOnce() -> String,
) {
    match handler.function {
        // SAFETY: the program has given it as an error handler.
        Some(function) => unsafe { function(&mut comm.0, &mut code) },
        None if handler.handle == ERRORS_RETURN => {}
        None => abort::fail(&text(), error_code::class_of(code).ok()),
    }
}

pub(crate) fn describe(code: c_int) -> String {
    let text = error_code::text_of(code).unwrap_or_default();
    format!("error code {code} {}", String::from_utf8_lossy(&text))
}
