//! Whether the peer's core is near or far, which decides how large messages are best written.
//!
//! Between cores that share a cache, ordinary stores and single-copy reads are quickest. Between
//! chiplets or sockets each line that the other core holds must be fought for, and non-temporal
//! stores, which go through memory, are several times quicker. Threads move, and a virtual machine's
//! cores move under it, so the sender keeps timing the one remote read that it makes anyway.

use std::time::Duration;

/// Fetching a line takes some 30 to 70 ns within a cache, and over 100 ns across caches.
const FAR: Duration = Duration::from_nanos(95);
/// How many samples in a row it takes to turn the verdict round, so that an interrupt doesn't.
const INERTIA: i8 = 3;

#[derive(Default)]
pub(super) struct Distance {
    /// Above zero is far.
    score: i8,
}

impl Distance {
    /// Notes how long it took to read a line that the peer had just written.
    pub(super) fn note(&mut self, fetch: Duration) {
        let vote = if fetch > FAR { 1 } else { -1 };
        self.score = (self.score + vote).clamp(1 - INERTIA, INERTIA);
    }

    pub(super) fn is_far(&self) -> bool {
        self.score > 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_odd_sample_changes_nothing_but_a_run_of_them_does() {
        let mut distance = Distance::default();
        let mut verdicts = |nanos: &[u64]| -> Vec<bool> {
            let verdict = |&nanos| {
                distance.note(Duration::from_nanos(nanos));
                distance.is_far()
            };
            nanos.iter().map(verdict).collect()
        };
        assert_eq!(verdicts(&[30, 30, 9000, 30]), [false; 4]);
        assert_eq!(verdicts(&[200; 5]), [false, false, true, true, true]);
        assert_eq!(verdicts(&[30; 3]), [true, true, false]);
    }
}
