//! A rank's last calls, for other threads to read without the executor's lock.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

use crate::Signature;

/// One of these is always the next to be written.
const PLACES: u64 = 32;

/// Where an executor records each call as it starts, in a fixed ring, and notes its end.
#[derive(Debug, Default)]
pub struct FlightRecorder {
    latest: AtomicU64,
    completed: AtomicU64,
    /// Each call's count and shape.
    ring: [[AtomicU64; 2]; PLACES as usize],
    /// The calls that streams have been given, and may not have finished.
    #[cfg(feature = "cuda")]
    enqueued: parking_lot::Mutex<std::collections::VecDeque<(u64, crate::Pending)>>,
}

impl FlightRecorder {
    #[inline]
    pub(crate) fn record(&self, signature: Signature) {
        let [number, count, shape] = signature.to_words();
        let place = &self.ring[(number % PLACES) as usize];
        // A reader that sees a new word also sees the number of the call before.
        fence(Release);
        place[0].store(count, Relaxed);
        place[1].store(shape, Relaxed);
        // Publishes both words.
        self.latest.store(number, Release);
    }

    #[inline]
    pub(crate) fn complete(&self, number: u64) {
        // Publishes the call's record.
        self.completed.store(number, Release);
    }

    /// The call will be complete when `pending` is.
    #[cfg(feature = "cuda")]
    pub(crate) fn complete_with(&self, number: u64, pending: crate::Pending) {
        self.first_on_stream();
        self.enqueued.lock().push_back((number, pending));
        self.complete(number);
    }

    #[cfg(feature = "cuda")]
    fn first_on_stream(&self) -> Option<u64> {
        let mut enqueued = self.enqueued.lock();
        while enqueued.pop_front_if(|(_, call)| call.has_succeeded()).is_some() {}
        enqueued.front().map(|&(number, _)| number)
    }

    /// The number of the last call that, like all before it, has succeeded on this rank.
    pub fn completed(&self) -> u64 {
        let completed = self.completed.load(Acquire);
        #[cfg(feature = "cuda")]
        let completed = self.first_on_stream().map_or(completed, |first| completed.min(first - 1));
        completed
    }

    /// The number of the call that was started last, or 0.
    pub fn started(&self) -> u64 {
        self.latest.load(Acquire)
    }

    /// The call that was started last, if one was.
    pub fn latest(&self) -> Option<Signature> {
        self.recent().pop()
    }

    /// The last calls that were started, up to 31, oldest first.
    pub fn recent(&self) -> Vec<Signature> {
        let oldest = |latest: u64| (latest + 2).saturating_sub(PLACES).max(1);
        loop {
            let latest = self.latest.load(Acquire);
            let read = |number| {
                let [count, shape] = &self.ring[(number % PLACES) as usize];
                Signature::from_words([number, count.load(Relaxed), shape.load(Relaxed)])
            };
            let mut calls: Vec<_> = (oldest(latest)..=latest).map(read).collect();
            fence(Acquire);
            let intact = oldest(self.latest.load(Relaxed));
            calls.retain(|call| call.number() >= intact);
            if latest == 0 || !calls.is_empty() {
                return calls;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn call(number: u64) -> Signature {
        Signature::from_words([number, 3 * number, 5 * number])
    }

    #[test]
    fn a_reader_never_sees_a_mixture_of_calls() {
        let recorder = FlightRecorder::default();
        assert_eq!(recorder.latest(), None);
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| (1..=2_000_000).for_each(|it| recorder.record(call(it))));
            while !writer.is_finished() {
                assert!(recorder.recent().iter().all(|&seen| seen == call(seen.number())));
            }
        });
        assert_eq!(recorder.recent(), Vec::from_iter((1_999_970..=2_000_000).map(call)));
    }
}
