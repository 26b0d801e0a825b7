//! Error handlers.

use std::ffi::c_int;
use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;

use crate::abi::*;

/// A program's own handler.
pub(crate) struct Callback {
    /// The kind of object that it is for.
    pub(crate) noun: &'static str,
    /// It takes that object's handle and an error code, and gives the code for the call to return.
    pub(crate) function: Box<dyn Fn(usize, c_int) -> c_int + Send + Sync>,
}

pub(crate) struct Errhandler {
    pub(crate) handle: usize,
    pub(crate) callback: Option<Callback>,
    /// How often the program holds the handle, since each query gives the same one.
    pub(crate) holds: Mutex<usize>,
}

impl Errhandler {
    pub(crate) fn new(handle: usize, callback: Option<Callback>) -> Arc<Self> {
        Arc::new(Self { handle, callback, holds: 1.into() })
    }

    pub(crate) fn predefined(handle: usize) -> Option<&'static Arc<Self>> {
        static ALL: LazyLock<[Arc<Errhandler>; 3]> = LazyLock::new(|| {
            [ERRORS_ARE_FATAL, ERRORS_ABORT, ERRORS_RETURN].map(|it| Errhandler::new(it, None))
        });
        ALL.iter().find(|it| it.handle == handle)
    }

    /// `MPI_ERRORS_ARE_FATAL`, where the program hasn't chosen that.
    pub(crate) fn initial() -> Arc<Self> {
        static INITIAL: LazyLock<Arc<Errhandler>> =
            LazyLock::new(|| Errhandler::new(ERRORS_ARE_FATAL, None));
        INITIAL.clone()
    }

    pub(crate) fn is_initial(self: &Arc<Self>) -> bool {
        Arc::ptr_eq(self, &Self::initial())
    }
}
