//! The library's own threads, which are guests in someone else's process.

use std::ffi::{c_int, c_void};
use std::io;
use std::thread::{Builder, JoinHandle};

use nix::sys::resource::{Resource, getrlimit};
use nix::sys::signal::{SigSet, SigmaskHow, Signal};

/// These go to the thread that caused them, and blocking one would bypass the program's handler.
const SYNCHRONOUS: [Signal; 6] = [
    Signal::SIGSEGV,
    Signal::SIGBUS,
    Signal::SIGFPE,
    Signal::SIGILL,
    Signal::SIGTRAP,
    Signal::SIGSYS,
];

/// The address space that must be free for a thread to be started.
const SPARE_ROOM: usize = 1 << 20;

/// Whose code a thread runs, which decides its stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stack {
    /// The library's alone.
    Library,
    /// Operators, destructors or callbacks too, which may expect as much as the main thread has.
    Program,
}

impl Stack {
    /// The bytes to ask for. The C library takes a thread's thread-local variables out of them.
    pub fn size(self) -> usize {
        let limit = |resource| getrlimit(resource).map_or(u64::MAX, |(soft, _)| soft);
        let frames = match self {
            Self::Library => 1 << 20,
            // With `ulimit -s unlimited` it must end somewhere, and leave room under `ulimit -v`.
            Self::Program => {
                let most = (limit(Resource::RLIMIT_AS) / 64).clamp(8 << 20, 256 << 20);
                limit(Resource::RLIMIT_STACK).clamp(8 << 20, most) as usize
            }
        };
        frames + thread_local_bytes()
    }
}

/// Starts a thread that takes none of the program's signals.
pub fn spawn<T: Send + 'static>(
    name: &str,
    stack: Stack,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    // The C library may have a stack to reuse, and Rust ends the process if the new thread then
    // finds no room for its signal stack.
    drop(memmap2::MmapMut::map_anon(SPARE_ROOM)?);
    let builder = Builder::new().name(name.into()).stack_size(stack.size());
    without_signals(|| builder.spawn(work)).map_err(|cause| match cause.kind() {
        // The C library says "try again" when it has no room for a stack, or may start no more.
        io::ErrorKind::WouldBlock => {
            io::Error::new(io::ErrorKind::OutOfMemory, "there is no room for another thread")
        }
        _ => cause,
    })
}

/// Runs `start` so that the threads which it starts, as a driver's library may, block signals.
pub fn without_signals<T>(start: impl FnOnce() -> T) -> T {
    struct Restore(nix::Result<SigSet>);
    impl Drop for Restore {
        fn drop(&mut self) {
            // Neither this nor the swap can fail with a valid set.
            let _ = self.0.and_then(|mask| mask.thread_set_mask());
        }
    }
    let mut blocked = SigSet::all();
    for signal in SYNCHRONOUS {
        blocked.remove(signal);
    }
    // A thread inherits its mask, so there is no moment at which it could take a signal.
    let _restore = Restore(blocked.thread_swap_mask(SigmaskHow::SIG_BLOCK));
    start()
}

fn thread_local_bytes() -> usize {
    unsafe extern "C" fn add(info: *mut libc::dl_phdr_info, _: usize, sum: *mut c_void) -> c_int {
        // SAFETY: the loader passes an object's headers, and the pointer that it was given below.
        unsafe {
            let headers = (0..(*info).dlpi_phnum).map(|at| *(*info).dlpi_phdr.add(at.into()));
            for header in headers.filter(|header| header.p_type == libc::PT_TLS) {
                *sum.cast::<usize>() += header.p_memsz as usize;
            }
        }
        0
    }
    let mut sum = 0usize;
    // SAFETY: `sum` outlives the call, and `add` takes it for what it is.
    unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut sum).cast()) };
    sum
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_blocks_the_programs_signals_and_its_starter_keeps_them() {
        let before = SigSet::thread_get_mask().unwrap();
        let thread = spawn("test", Stack::Library, || SigSet::thread_get_mask().unwrap());
        let mask = thread.unwrap().join().unwrap();
        assert!(mask.contains(Signal::SIGALRM) && mask.contains(Signal::SIGTERM));
        assert!(!mask.contains(Signal::SIGSEGV));
        assert_eq!(SigSet::thread_get_mask().unwrap(), before);
    }
}
