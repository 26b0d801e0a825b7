//! `MPI_COMM_WORLD`.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::Comm;

/// It is outside the table, so that a call on it takes no lock.
static WORLD: AtomicPtr<Arc<Comm>> = AtomicPtr::new(ptr::null_mut());

#[inline]
pub(crate) fn world() -> Option<&'static Arc<Comm>> {
    // SAFETY: its count is given up by `MPI_Finalize`, which no other call may overlap.
    unsafe { WORLD.load(Acquire).as_ref() }
}

pub(crate) fn set_world(world: Arc<Comm>) {
    WORLD.store(Box::into_raw(Box::new(world)), Release);
}

/// # Safety
/// There is a world, nothing borrows it, and no other call overlaps this one.
pub(crate) unsafe fn drop_world() {
    // SAFETY: it came from a box, and the caller vouches for the rest.
    drop(unsafe { Box::from_raw(WORLD.swap(ptr::null_mut(), Acquire)) });
}
