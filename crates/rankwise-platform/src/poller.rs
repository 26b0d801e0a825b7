//! Sleeping until another thread says so, a socket stirs or a deadline passes.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::task::Wake;
use std::time::Duration;

use nix::sys::eventfd::{EfdFlags, EventFd};

use crate::above_stdio;
use crate::host::clock::{Instant, TICK};

/// A sleep with a longer limit has none.
const FOR_EVER: Duration = Duration::from_secs(u32::MAX as u64);

/// Wakes a [`Poller`], from any thread.
///
/// It stays ready until it is cleared, so a notification just before the sleep is not lost.
#[derive(Debug)]
pub struct PollWaker(OwnedFd);

impl PollWaker {
    /// One that isn't ready.
    pub fn new() -> io::Result<Self> {
        let flags = EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK;
        Ok(Self(above_stdio(|| EventFd::from_flags(flags))?.into()))
    }

    /// Makes it ready. Never blocks.
    #[cold]
    pub fn notify(&self) {
        // It fails only when the counter is full, and then it is ready already.
        let _ = nix::unistd::write(&self.0, &1u64.to_ne_bytes());
    }

    /// Undoes all notifications so far.
    pub fn clear(&self) {
        // It fails only when there were none.
        let _ = nix::unistd::read(&self.0, &mut [0; 8]);
    }
}

impl AsFd for PollWaker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Wake for PollWaker {
    fn wake(self: Arc<Self>) {
        self.notify();
    }
}

/// What ends a sleep on a descriptor. An error on it always does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Interest {
    /// It has bytes or a connection to take, or it is a notified waker.
    Read,
    /// It has room for bytes.
    Write,
    /// The other end has closed it.
    Close,
}

/// A set of descriptors to sleep on. It keeps its storage from one sleep to the next.
#[derive(Debug, Default)]
pub struct Poller(Vec<libc::pollfd>);

impl Poller {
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
    /// empties the set. The limit is by the [clock](crate::host::clock), which this keeps going.
    pub fn sleep(&mut self, limit: Duration) -> io::Result<()> {
        let outcome = self.wait(limit);
        self.0.clear();
        outcome
    }

    /// As [`sleep`](Self::sleep), and makes `ready` the list of the descriptors that ended it.
    pub fn sleep_and_list(&mut self, limit: Duration, ready: &mut Vec<RawFd>) -> io::Result<()> {
        let outcome = self.wait(limit);
        ready.clear();
        ready.extend(self.0.drain(..).filter(|it| it.revents != 0).map(|it| it.fd));
        outcome
    }

    fn wait(&mut self, limit: Duration) -> io::Result<()> {
        let outcome = if limit <= TICK || limit >= FOR_EVER {
            poll(&mut self.0, limit).map(drop)
        } else {
            self.sleep_in_ticks(Instant::now() + limit)
        };
        match outcome {
            Err(nix::Error::EINTR) => Ok(()),
            outcome => Ok(outcome?),
        }
    }

    fn sleep_in_ticks(&mut self, end: Instant) -> nix::Result<()> {
        loop {
            let left = end - Instant::now();
            if poll(&mut self.0, left.min(TICK))? || left <= TICK {
                return Ok(());
            }
        }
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

fn poll(entries: &mut [libc::pollfd], limit: Duration) -> nix::Result<bool> {
    let millis = limit.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(i32::MAX);
    // SAFETY: the pointer and length come from one slice. A closed descriptor only ends the sleep.
    let ready = unsafe { libc::poll(entries.as_mut_ptr(), entries.len() as libc::nfds_t, millis) };
    Ok(nix::Error::result(ready)? > 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_waker_is_ready_until_it_is_cleared() {
        let waker = PollWaker::new().unwrap();
        assert!(!Poller::is_ready(&waker, Interest::Read));
        waker.notify();
        Poller::default().watch(&waker, Interest::Read).sleep(Duration::MAX).unwrap();
        assert!(Poller::is_ready(&waker, Interest::Read));
        waker.clear();
        assert!(!Poller::is_ready(&waker, Interest::Read));
    }
}
