//! Counts the places that are taken in a queue pair's queues.
//!
//! Hardware frees a place only when a completion is polled. Soft-RoCE frees it sooner, and every
//! driver rounds depths up. Holding callers to the strict rule makes all devices behave alike, and
//! keeps the completion queue from overflowing even when a failure flushes every request.

use std::collections::VecDeque;

use super::completion::Completion;

#[derive(Debug)]
pub(super) struct Ledger {
    free_sends: usize,
    free_receives: usize,
    /// For each signalled request in flight, the places that its completion frees.
    runs: VecDeque<usize>,
    /// The requests since the last signalled one.
    open_run: usize,
}

impl Ledger {
    pub(super) fn new(sends: usize, receives: usize) -> Self {
        let runs = VecDeque::with_capacity(sends);
        Self { free_sends: sends, free_receives: receives, runs, open_run: 0 }
    }

    #[inline]
    pub(super) fn free_sends(&self) -> usize {
        self.free_sends
    }

    #[inline]
    pub(super) fn free_receives(&self) -> usize {
        self.free_receives
    }

    #[inline]
    pub(super) fn add_send(&mut self, signalled: bool) {
        self.free_sends -= 1;
        self.open_run += 1;
        if signalled {
            self.runs.push_back(std::mem::take(&mut self.open_run));
        }
    }

    #[inline]
    pub(super) fn add_receives(&mut self, count: usize) {
        self.free_receives -= count;
    }

    #[inline]
    pub(super) fn settle(&mut self, completion: &Completion) {
        match completion {
            Completion::Sent { .. } => self.free_sends += self.runs.pop_front().unwrap_or(0),
            Completion::Received { .. } => self.free_receives += 1,
            // It doesn't say which queue it is from, and neither will work again.
            Completion::Failed(_) => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_completion_frees_the_unsignalled_requests_before_it_and_none_after() {
        let mut ledger = Ledger::new(5, 0);
        for signalled in [false, false, true, true, false] {
            ledger.add_send(signalled);
        }
        assert_eq!(ledger.free_sends(), 0);
        for free in [3, 4] {
            ledger.settle(&Completion::Sent { id: 0 });
            assert_eq!(ledger.free_sends(), free);
        }
    }
}
