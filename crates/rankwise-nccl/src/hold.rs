//! When the stream of a failed call may go on.
//!
//! NCCL's stays where it is until the program aborts, so programs trust the output of a stream that
//! has gone on.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use rankwise::{Communicator, raw};

use crate::abi::ncclRemoteError;
use crate::comm::Comm;
use crate::error::{Error, Result, without_panic};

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

    pub(crate) fn end(&self) {
        self.0.lock().has_ended = true;
    }
}

/// Runs `work`, which may wait for the streams of `comms`. If one goes on past a failed call, it fails.
pub(crate) fn on_streams<'a, T>(
    comms: impl Iterator<Item = &'a Comm> + Clone,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    comms.clone().for_each(|comm| comm.hold.0.lock().callers += 1);
    let mut outcome = without_panic(work);
    for comm in comms {
        let is_told = outcome.is_err() && comm.has_fault();
        let mut state = comm.hold.0.lock();
        state.callers -= 1;
        state.has_ended |= is_told;
        if state.is_cut_short && outcome.is_ok() {
            drop(state);
            let unexplained = || Error::new(ncclRemoteError, "an earlier call has failed");
            outcome = Err(comm.state().err().unwrap_or_else(unexplained));
        }
    }
    outcome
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
