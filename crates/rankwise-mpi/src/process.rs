//! How far MPI has got in this process.

use std::ffi::c_int;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::thread::ThreadId;

/// What `MPI_Init` has settled.
pub(crate) struct Start {
    pub(crate) main_thread: ThreadId,
    pub(crate) thread_level: c_int,
}

pub(crate) static START: OnceLock<Start> = OnceLock::new();
pub(crate) static IS_FINALIZED: AtomicBool = AtomicBool::new(false);
/// Whether it is in its job, by `MPI_Init` or by a session.
pub(crate) static IS_RUNNING: AtomicBool = AtomicBool::new(false);
/// Its number there, which it keeps after `MPI_Finalize`.
pub(crate) static RANK: OnceLock<usize> = OnceLock::new();
