//! When the stream of a failed call may go on.
//!
//! NCCL's stays where it is until the program aborts, so programs trust the output of a stream that
//! has gone on.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use rankwise::{Communicator, raw};

static RECOVERIES: AtomicUsize = AtomicUsize::new(0);

/// That of one communicator.
#[derive(Default)]
pub(crate) struct Hold(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    has_ended: bool,
    /// The threads that are giving a stream work, and so may be waiting for it.
    callers: usize,
    /// Whether a stream has gone on for their sake, which they have to tell the program.
    is_cut_short: bool,
}

impl Hold {
    pub(crate) fn install(&self, comm: &Communicator) {
        let state = self.0.clone();
        raw::device::hold_failed_streams(comm, move || {
            let mut state = state.lock();
            state.is_cut_short = state.callers > 0;
            state.has_ended || state.is_cut_short || RECOVERIES.load(Relaxed) > 0
        });
    }

    /// This thread is about to give a stream work.
    pub(crate) fn enter(&self) {
        self.0.lock().callers += 1;
    }

    /// Whether a stream has gone on for its sake. A program that `is_told` of the fault needs no hold.
    pub(crate) fn leave(&self, is_told: bool) -> bool {
        let mut state = self.0.lock();
        state.callers -= 1;
        state.has_ended |= is_told;
        state.is_cut_short
    }

    pub(crate) fn end(&self) {
        self.0.lock().has_ended = true;
    }
}

/// The end of a broken communicator, during which no stream of the process is held. It frees memory,
/// and that waits for the kernels of all others.
pub(crate) struct Recovery(());

impl Recovery {
    pub(crate) fn begin() -> Self {
        RECOVERIES.fetch_add(1, Relaxed);
        Self(())
    }
}

impl Drop for Recovery {
    fn drop(&mut self) {
        RECOVERIES.fetch_sub(1, Relaxed);
    }
}
