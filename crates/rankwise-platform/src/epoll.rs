//! Sleeping on many descriptors, which other threads may add meanwhile.

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::epoll::{self, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};

use crate::descriptor::above_stdio;
use crate::poller::Interest;

/// The events that one sleep reports. Any more end the next.
const BATCH: usize = 64;

/// A set of descriptors, each of which reports once and must then be armed again.
#[derive(Debug)]
pub struct Epoll(epoll::Epoll);

impl Epoll {
    /// An empty set.
    pub fn new() -> io::Result<Self> {
        Ok(Self(above_stdio(|| epoll::Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC))?))
    }

    /// Has a sleep report `token` once `fd` is ready for any of `interests`, in place of what it was
    /// armed for. Closing it takes it out of the set.
    pub fn arm(&self, fd: impl AsFd, interests: &[Interest], token: u64) -> io::Result<()> {
        let mut flags = EpollFlags::EPOLLONESHOT;
        for interest in interests {
            flags |= match interest {
                Interest::Read => EpollFlags::EPOLLIN,
                Interest::Write => EpollFlags::EPOLLOUT,
                Interest::Close => EpollFlags::EPOLLRDHUP,
            };
        }
        let mut event = EpollEvent::new(flags, token);
        match self.0.modify(fd.as_fd(), &mut event) {
            Err(Errno::ENOENT) => Ok(self.0.add(fd, event)?),
            outcome => Ok(outcome?),
        }
    }

    /// Sleeps until a descriptor is ready, a signal comes or `limit` has passed, and adds the tokens
    /// of the ready ones to `tokens`. The kernel counts in milliseconds, so a shorter limit is slept
    /// in full.
    pub fn sleep(&self, limit: Duration, tokens: &mut Vec<u64>) -> io::Result<()> {
        let mut millis = limit.as_nanos().div_ceil(1_000_000);
        if !limit.is_zero() && limit < Duration::from_micros(500) {
            std::thread::sleep(limit);
            millis = 0;
        }
        let timeout = EpollTimeout::try_from(millis).unwrap_or(EpollTimeout::NONE);
        let mut events = [EpollEvent::empty(); BATCH];
        match self.0.wait(&mut events, timeout) {
            Ok(count) => tokens.extend(events[..count].iter().map(EpollEvent::data)),
            Err(Errno::EINTR) => {}
            Err(cause) => return Err(cause.into()),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::poller::PollWaker;

    #[test]
    fn a_descriptor_reports_once_each_time_it_is_armed() {
        let epoll = Epoll::new().unwrap();
        let waker = PollWaker::new().unwrap();
        waker.notify();
        let mut tokens = Vec::new();
        for token in [7, 8] {
            epoll.arm(&waker, &[Interest::Read], token).unwrap();
            epoll.sleep(Duration::MAX, &mut tokens).unwrap();
            epoll.sleep(Duration::ZERO, &mut tokens).unwrap();
        }
        assert_eq!(tokens, [7, 8]);
    }
}
