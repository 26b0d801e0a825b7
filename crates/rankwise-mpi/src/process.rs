//! How far MPI has got in this process.

use std::ffi::c_int;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Acquire;
use std::thread::ThreadId;

/// What `MPI_Init` has settled.
pub(crate) struct Start {
    pub(crate) main_thread: ThreadId,
    pub(crate) thread_level: c_int,
    /// In `MPI_COMM_WORLD`.
    pub(crate) rank: usize,
}

pub(crate) static START: OnceLock<Start> = OnceLock::new();
pub(crate) static IS_FINALIZED: AtomicBool = AtomicBool::new(false);

/// There is one between `MPI_Init` and `MPI_Finalize`.
pub(crate) fn running() -> Option<&'static Start> {
    START.get().filter(|_| !IS_FINALIZED.load(Acquire))
}
