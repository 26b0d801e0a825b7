//! Ownership of the library's objects.

use std::ffi::c_int;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::{fmt, io, process};

use nix::fcntl::{FcntlArg, OFlag, fcntl};

use super::library::{explain, last_error};
use crate::above_stdio;

/// An object that a verb made. Drop destroys it, so a struct declares it before those it needs.
pub(super) struct Owned<T> {
    object: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
    creator: u32,
}

// SAFETY: the library's objects belong to no thread.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: the verbs take the locks that they need.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// Takes what `make` gets from `verb`: an object, or null with `errno` set. A driver may open
    /// descriptors for any kind of object.
    ///
    /// # Safety
    /// Nothing else owns the object, and `destroy` is the verb that ends it.
    pub(super) unsafe fn new(
        verb: &str,
        make: impl FnOnce() -> *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> io::Result<Self> {
        match above_stdio(|| NonNull::new(make()).ok_or_else(|| last_error(verb))) {
            Ok(object) => Ok(Self { object, destroy, creator: process::id() }),
            Err(error) if error.kind() == io::ErrorKind::OutOfMemory => Err(explain(
                error,
                "the process is out of locked memory or address space, see `ulimit -l` and `ulimit -v`",
            )),
            Err(error) => Err(error),
        }
    }

    /// Never a reference: the objects hold locks and counters that other threads change.
    #[inline]
    pub(super) fn as_ptr(&self) -> *mut T {
        self.object.as_ptr()
    }

    /// Whether this is a forked child, in which a verb would act on the parent's object.
    pub(super) fn is_inherited(&self) -> bool {
        self.creator != process::id()
    }
}

impl<T> fmt::Debug for Owned<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.object.fmt(f)
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if !self.is_inherited() {
            // SAFETY: the object is ours. With its users gone, this fails only if the device was
            // removed, and then the kernel has ended the object already.
            unsafe { (self.destroy)(self.as_ptr()) };
        }
    }
}

/// Makes the reading of an object's events non-blocking.
pub(super) fn set_nonblocking(fd: BorrowedFd<'_>) -> io::Result<()> {
    let flags = OFlag::from_bits_retain(fcntl(fd, FcntlArg::F_GETFL)?);
    fcntl(fd, FcntlArg::F_SETFL(flags | OFlag::O_NONBLOCK))?;
    Ok(())
}
