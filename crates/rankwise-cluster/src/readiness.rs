//! What one loop's state machines wait for, and which of their descriptors the last sleep found ready.

use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::thread;
use std::time::Duration;

use rankwise_platform::host::clock::Instant;
use rankwise_platform::{Interest, Poller};

/// How often all descriptors are tried while the system refuses to poll them.
const BLIND_PAUSE: Duration = Duration::from_millis(10);

#[derive(Default)]
pub(crate) struct Readiness {
    poller: Poller,
    deadline: Option<Instant>,
    /// Sorted.
    ready: Vec<RawFd>,
    is_blind: bool,
}

impl Readiness {
    /// Adds a descriptor to the next sleep.
    pub(crate) fn watch(&mut self, source: impl AsFd, interest: Interest) {
        self.poller.watch(source, interest);
    }

    /// Ends the next sleep at `deadline`, if not before.
    pub(crate) fn wake_at(&mut self, deadline: Instant) {
        self.deadline = Some(self.deadline.map_or(deadline, |known| known.min(deadline)));
    }

    pub(crate) fn sleep(&mut self) {
        let limit = self.deadline.take().map_or(Duration::MAX, |end| end - Instant::now());
        self.is_blind = self.poller.sleep_and_list(limit, &mut self.ready).is_err();
        if self.is_blind {
            thread::sleep(limit.min(BLIND_PAUSE));
        }
        self.ready.sort_unstable();
    }

    /// It may say so wrongly, since the number may have been another descriptor's.
    pub(crate) fn is_ready(&self, source: impl AsFd) -> bool {
        self.is_blind || self.ready.binary_search(&source.as_fd().as_raw_fd()).is_ok()
    }
}
