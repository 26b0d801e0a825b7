//! Keeps the library's descriptors off the numbers of the standard streams.
//!
//! Linux hands out the lowest free number. In a process that runs with stdout closed, a file of ours
//! would become descriptor 1, and whatever the program printed would land in it.

use std::os::fd::RawFd;
use std::sync::{Mutex, PoisonError};

use crate::fork;

/// The closed standard streams that are stood in for, while any thread opens something.
struct StandIns {
    openers: usize,
    held: [bool; 3],
}

static STAND_INS: Mutex<StandIns> = Mutex::new(StandIns { openers: 0, held: [false; 3] });

/// Runs `open`, none of whose new descriptors can be 0, 1 or 2, even in another library's code.
/// Closed streams still refuse reads and writes meanwhile, and are closed again afterwards.
pub fn above_stdio<T>(open: impl FnOnce() -> T) -> T {
    struct Opener;
    impl Drop for Opener {
        fn drop(&mut self) {
            edit(StandIns::leave);
        }
    }
    edit(StandIns::enter);
    let _opener = Opener;
    open()
}

fn edit(change: fn(&mut StandIns)) {
    fork::postponed(|| change(&mut STAND_INS.lock().unwrap_or_else(PoisonError::into_inner)));
}

impl StandIns {
    fn enter(&mut self) {
        self.openers += 1;
        while (0..3).any(|stream| flags(stream).is_none()) {
            // SAFETY: the path is a C string.
            let opened = unsafe { libc::open(c"/".as_ptr(), libc::O_PATH | libc::O_CLOEXEC) };
            match opened {
                0..3 => self.held[opened as usize] = true,
                // The opener will meet the same error.
                ..0 => return,
                // SAFETY: it is ours. The program has just reopened its stream.
                _ => _ = unsafe { libc::close(opened) },
            }
        }
    }

    fn leave(&mut self) {
        self.openers -= 1;
        if self.openers > 0 {
            return;
        }
        for (stream, was_held) in (0..).zip(std::mem::take(&mut self.held)) {
            // The program may have put a file of its own there with `dup2`.
            if was_held && flags(stream).is_some_and(|flags| flags & libc::O_PATH != 0) {
                // SAFETY: it is the stand-in.
                unsafe { libc::close(stream) };
            }
        }
    }
}

/// `None` if it is closed.
fn flags(descriptor: RawFd) -> Option<i32> {
    // SAFETY: the call touches no memory.
    nix::Error::result(unsafe { libc::fcntl(descriptor, libc::F_GETFL) }).ok()
}
