//! Sleeping until a peer rings, a socket stirs or a deadline passes.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::task::Wake;
use std::time::Duration;

use nix::sys::eventfd::{EfdFlags, EventFd};

/// Wakes a [`Sleeper`], from any thread or from any process that was sent the descriptor.
///
/// A bell keeps ringing until it is silenced, so a ring just before the sleep is not lost.
#[derive(Debug)]
pub struct Bell(OwnedFd);

impl Bell {
    /// A silent bell.
    pub fn new() -> io::Result<Self> {
        Ok(Self(EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?.into()))
    }

    /// Takes a bell that a peer sent.
    pub fn adopt(fd: OwnedFd) -> Self {
        Self(fd)
    }

    /// Starts ringing. Never blocks.
    #[cold]
    pub fn ring(&self) {
        // It fails only when the counter is full, and then the bell rings already.
        let _ = nix::unistd::write(&self.0, &1u64.to_ne_bytes());
    }

    /// Stops ringing.
    pub fn silence(&self) {
        // It fails only when the bell is silent.
        let _ = nix::unistd::read(&self.0, &mut [0; 8]);
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.ring();
    }
}

/// What ends a sleep on a descriptor. An error on it always does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Interest {
    /// It has bytes or a connection to take, or it is a ringing bell.
    Read,
    /// It has room for bytes.
    Write,
    /// The other end has closed it.
    Close,
}

/// A set of descriptors to sleep on. It keeps its storage from one sleep to the next.
#[derive(Debug, Default)]
pub struct Sleeper(Vec<libc::pollfd>);

impl Sleeper {
    /// Makes room for `descriptors`, so that watching them won't allocate.
    pub fn reserve(&mut self, descriptors: usize) {
        self.0.reserve(descriptors);
    }

    /// Adds a descriptor to the next sleep.
    pub fn watch(&mut self, fd: impl AsFd, interest: Interest) -> &mut Self {
        self.0.push(entry(fd.as_fd(), interest));
        self
    }

    /// Sleeps until a watched descriptor is ready, a signal comes or `limit` has passed, and then
    /// empties the set.
    pub fn sleep(&mut self, limit: Duration) -> io::Result<()> {
        let outcome = poll(&mut self.0, limit);
        self.0.clear();
        outcome.map(drop)
    }

    /// Whether `fd` is ready at this moment.
    pub fn is_ready(fd: impl AsFd, interest: Interest) -> bool {
        poll(&mut [entry(fd.as_fd(), interest)], Duration::ZERO).unwrap_or(false)
    }
}

fn entry(fd: BorrowedFd<'_>, interest: Interest) -> libc::pollfd {
    let events = match interest {
        Interest::Read => libc::POLLIN,
        Interest::Write => libc::POLLOUT,
        Interest::Close => libc::POLLRDHUP,
    };
    libc::pollfd { fd: fd.as_raw_fd(), events, revents: 0 }
}

fn poll(entries: &mut [libc::pollfd], limit: Duration) -> io::Result<bool> {
    let millis = limit.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(i32::MAX);
    // SAFETY: the pointer and length come from one slice. A closed descriptor only ends the sleep.
    let ready = unsafe { libc::poll(entries.as_mut_ptr(), entries.len() as libc::nfds_t, millis) };
    match nix::Error::result(ready) {
        Err(nix::Error::EINTR) => Ok(false),
        outcome => Ok(outcome? > 0),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bell_rings_until_it_is_silenced() {
        let bell = Bell::new().unwrap();
        assert!(!Sleeper::is_ready(&bell, Interest::Read));
        bell.ring();
        Sleeper::default().watch(&bell, Interest::Read).sleep(Duration::MAX).unwrap();
        assert!(Sleeper::is_ready(&bell, Interest::Read));
        bell.silence();
        assert!(!Sleeper::is_ready(&bell, Interest::Read));
    }
}
