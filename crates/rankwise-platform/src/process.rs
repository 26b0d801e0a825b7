use std::io;
use std::os::unix::net::UnixStream;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use libc::{c_ulong, iovec, pid_t};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};

use crate::Span;

/// The user that this process was when it last joined a job. No process has the number at first.
static JOINED_AS: AtomicU32 = AtomicU32::new(libc::uid_t::MAX);

type CrossMemory =
    unsafe extern "C" fn(pid_t, *const iovec, c_ulong, *const iovec, c_ulong, c_ulong) -> isize;

/// A process on this host, as this process sees it.
#[derive(Clone, Copy, Debug)]
pub struct Process {
    /// Zero if the process is in a PID namespace that we can't see into.
    pid: pid_t,
    uid: libc::uid_t,
}

impl Process {
    /// The process at the other end of `socket`.
    pub fn behind(socket: &UnixStream) -> io::Result<Self> {
        let credentials = getsockopt(socket, PeerCredentials)?;
        Ok(Self { pid: credentials.pid(), uid: credentials.uid() })
    }

    /// Checks that the kernel has `process_vm_readv` and that no filter forbids the call. Whether a
    /// given peer may be read depends on Yama too.
    pub fn try_reading_self() -> io::Result<()> {
        let own =
            Self { pid: nix::unistd::getpid().as_raw(), uid: nix::unistd::geteuid().as_raw() };
        // SAFETY: the target is our own.
        unsafe { own.read(&[Span::of(&[0u8])], &[Span::of_mut(&mut [0u8])]) }
    }

    /// Its number, or zero if it is in a PID namespace that we can't see into.
    pub fn id(&self) -> u32 {
        self.pid as u32
    }

    /// Has this process's present user still count as its own after a `setuid`, until the next call.
    /// A listening socket shows the user that opened it.
    pub fn remember_user() {
        JOINED_AS.store(nix::unistd::geteuid().as_raw(), Relaxed);
    }

    /// Whether it runs as the same user as we do, or as the one that is [remembered](Self::remember_user).
    pub fn is_same_user(&self) -> bool {
        self.uid == JOINED_AS.load(Relaxed) || self.uid == nix::unistd::geteuid().as_raw()
    }

    /// Copies `theirs`, in its address space, into `ours` with `process_vm_readv`.
    ///
    /// The kernel allows that where it would allow `ptrace`; Yama and container profiles often
    /// answer `EPERM`. A bad address in `theirs` is an error and no more. A process that has died
    /// gives `UnexpectedEof`, as its sockets will a moment later.
    ///
    /// # Safety
    /// `ours` are writable, and nothing else uses them meanwhile.
    pub unsafe fn read(&self, theirs: &[Span], ours: &[Span]) -> io::Result<()> {
        // SAFETY: the contracts are the same.
        unsafe { self.copy(libc::process_vm_readv, theirs, ours) }
    }

    /// As [`read`](Self::read), the other way.
    ///
    /// # Safety
    /// `ours` are readable, and that process has opened `theirs` to writes at any moment.
    pub unsafe fn write(&self, theirs: &[Span], ours: &[Span]) -> io::Result<()> {
        // SAFETY: the contracts are the same.
        unsafe { self.copy(libc::process_vm_writev, theirs, ours) }
    }

    /// # Safety
    /// `call` may do to the spans what it does.
    unsafe fn copy(&self, call: CrossMemory, theirs: &[Span], ours: &[Span]) -> io::Result<()> {
        // SAFETY: `Span` has the layout of `iovec`, and the caller vouches for the bytes.
        let copied = unsafe {
            call(
                self.pid,
                ours.as_ptr().cast(),
                ours.len() as c_ulong,
                theirs.as_ptr().cast(),
                theirs.len() as c_ulong,
                0,
            )
        };
        match nix::Error::result(copied) {
            Ok(copied) if copied as usize == Span::total(ours) => Ok(()),
            // A short count means that it met an unmapped page.
            Ok(_) => Err(nix::Error::EFAULT.into()),
            Err(nix::Error::ESRCH) => Err(io::ErrorKind::UnexpectedEof.into()),
            Err(cause) => Err(cause.into()),
        }
    }

    /// The most spans that a read or a write takes on either side.
    pub const MOST_SPANS: usize = Span::MOST_PER_CALL;
}
