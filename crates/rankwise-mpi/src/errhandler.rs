//! Error handlers.

use std::ffi::c_int;
use std::sync::{Arc, LazyLock};

use crate::abi::*;

/// It takes a communicator's handle and an error code.
pub(crate) type Function = unsafe extern "C" fn(*mut usize, *mut c_int, ...);

pub(crate) struct Errhandler {
    pub(crate) handle: usize,
    pub(crate) function: Option<Function>,
    /// How often the program holds the handle, since each query gives the same one.
    pub(crate) holds: parking_lot::Mutex<usize>,
}

impl Errhandler {
    pub(crate) fn new(handle: usize, function: Option<Function>) -> Arc<Self> {
        Arc::new(Self { handle, function, holds: 1.into() })
    }

    pub(crate) fn predefined(handle: usize) -> Option<&'static Arc<Self>> {
        static ALL: LazyLock<[Arc<Errhandler>; 3]> = LazyLock::new(|| {
            [ERRORS_ARE_FATAL, ERRORS_ABORT, ERRORS_RETURN].map(|it| Errhandler::new(it, None))
        });
        ALL.iter().find(|it| it.handle == handle)
    }

    pub(crate) fn fatal() -> Arc<Self> {
        Self::predefined(ERRORS_ARE_FATAL).expect("it is predefined").clone()
    }
}
