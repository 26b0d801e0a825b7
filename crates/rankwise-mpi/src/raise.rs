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
pub(crate) fn raise(name: &str, error: Error, of_arguments: Option<Recipient>) -> c_int {
    let code = error_code::register(name, &error);
    let Details { text, recipient, .. } = *error.0;
    let text = || format!("{name}: {}", text.unwrap_or_else(|| describe(code)));
    call(&recipient.or(of_arguments).unwrap_or_else(default_recipient), code, text)
}

/// MPI 4 gives the errors of no object to `MPI_COMM_SELF`, and older programs expect them at
/// `MPI_COMM_WORLD`. So the first of the two that the program has given a handler gets them.
fn default_recipient() -> Recipient {
    let both =
        [COMM_SELF, COMM_WORLD].into_iter().filter_map(|it| Handle::<Comm>::at(it).get().ok());
    let chosen = both.map(|comm| comm.recipient()).find(|it| !it.handler.is_initial());
    chosen.unwrap_or_else(|| Recipient { owner: COMM_NULL, handler: Errhandler::initial() })
}

pub(crate) fn call(recipient: &Recipient, code: c_int, text: impl FnOnce() -> String) -> c_int {
    match &recipient.handler.callback {
        Some(callback) => (callback.function)(recipient.owner, code),
        None if recipient.handler.handle == ERRORS_RETURN => code,
        None => abort::fail(&text(), error_code::class_of(code).ok()),
    }
}

pub(crate) fn describe(code: c_int) -> String {
    let text = error_code::text_of(code).unwrap_or_default();
    format!("error code {code} {}", String::from_utf8_lossy(&text))
}
