//! Generalized requests, whose work is the program's own.

use std::ffi::c_int;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::abi::*;
use crate::error::{Error, Outcome};
use crate::status::{Completion, Status};

// Fortran's take each argument by its address, and give their code through a further one. C's ignore
// that, which is in a register.
pub(crate) type Query = unsafe extern "C" fn(usize, *mut Status, *mut c_int) -> c_int;
pub(crate) type Free = unsafe extern "C" fn(usize, *mut c_int) -> c_int;
pub(crate) type Cancel = unsafe extern "C" fn(usize, usize, *mut c_int) -> c_int;
pub(crate) type Listener = Arc<dyn Fn() + Send + Sync>;

/// Raised by `MPI_Grequest_complete`.
#[derive(Default)]
pub(crate) struct Signal(Mutex<State>);

enum State {
    Pending(Option<Listener>),
    Raised,
}

impl Default for State {
    fn default() -> Self {
        Self::Pending(None)
    }
}

impl Signal {
    pub(crate) fn raise(&self) {
        let earlier = std::mem::replace(&mut *self.0.lock(), State::Raised);
        if let State::Pending(Some(listener)) = earlier {
            listener();
        }
    }
}

pub(crate) struct General {
    pub(crate) signal: Arc<Signal>,
    pub(crate) query: Option<Query>,
    pub(crate) free: Option<Free>,
    pub(crate) cancel: Option<Cancel>,
    pub(crate) state: usize,
    pub(crate) is_fortran: bool,
}

impl General {
    pub(super) fn is_complete(&self) -> bool {
        matches!(*self.signal.0.lock(), State::Raised)
    }

    /// It replaces an earlier listener, and runs now if the request is complete.
    pub(super) fn on_completion(&self, listener: Listener) {
        if let State::Pending(place) = &mut *self.signal.0.lock() {
            *place = Some(listener);
            return;
        }
        listener();
    }

    fn call<F>(&self, function: Option<F>, call: impl FnOnce(F, *mut c_int) -> c_int) -> Outcome {
        let Some(function) = function else { return Ok(()) };
        let mut written = SUCCESS;
        let returned = call(function, &mut written);
        Error::of_callback(if self.is_fortran { written } else { returned })
    }

    pub(super) fn query(&self) -> Completion {
        let mut status = Status::EMPTY;
        // SAFETY: the program has given it for this.
        let outcome =
            self.call(self.query, |it, code| unsafe { it(self.state, &mut status, code) });
        Completion { status, outcome }
    }

    pub(super) fn cancel(&self) -> Outcome {
        let is_complete = c_int::from(self.is_complete());
        let address = (&raw const is_complete).expose_provenance();
        let flag = if self.is_fortran { address } else { is_complete as usize };
        // SAFETY: the program has given it for this.
        self.call(self.cancel, |it, code| unsafe { it(self.state, flag, code) })
    }

    pub(super) fn finish(self) -> Completion {
        let completion = self.query();
        // SAFETY: the program has given it for this.
        let freed = self.call(self.free, |it, code| unsafe { it(self.state, code) });
        Completion { outcome: completion.outcome.and(freed), ..completion }
    }
}
