//! Generalized requests, whose work is the program's own.

use std::ffi::c_int;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::abi::*;
use crate::error::{Error, Outcome};
use crate::status::{Completion, Status};

pub(crate) type Query = unsafe extern "C" fn(usize, *mut Status) -> c_int;
pub(crate) type Free = unsafe extern "C" fn(usize) -> c_int;
pub(crate) type Cancel = unsafe extern "C" fn(usize, c_int) -> c_int;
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

    pub(super) fn query(&self) -> Completion {
        let mut status = Status::EMPTY;
        // SAFETY: the program has given it for this.
        let code = self.query.map_or(SUCCESS, |query| unsafe { query(self.state, &mut status) });
        Completion { status, outcome: Error::of_callback(code) }
    }

    pub(super) fn cancel(&self) -> Outcome {
        let is_complete = self.is_complete().into();
        // SAFETY: the program has given it for this.
        Error::of_callback(self.cancel.map_or(SUCCESS, |it| unsafe { it(self.state, is_complete) }))
    }

    pub(super) fn finish(self) -> Completion {
        let completion = self.query();
        // SAFETY: the program has given it for this.
        let code = self.free.map_or(SUCCESS, |free| unsafe { free(self.state) });
        Completion { outcome: completion.outcome.and(Error::of_callback(code)), ..completion }
    }
}
