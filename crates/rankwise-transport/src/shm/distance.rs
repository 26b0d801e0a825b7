//! Whether the peer's core is near or far, which decides how large messages are best written.
//!
//! Between cores that share a cache, ordinary stores and single-copy reads are quickest. Between
//! chiplets or sockets each line that the other core holds must be fought for, and non-temporal
//! stores, which go through memory, are several times quicker. Threads move, and a virtual machine's
//! cores move under it, so the sender keeps timing its read of the peer's counter.

use std::time::Duration;

/// Fetching a line takes some 30 to 70 ns within a cache, and over 100 ns across caches.
const FAR: Duration = Duration::from_nanos(95);
/// How many samples in a row it takes to turn the verdict round, so that an interrupt doesn't.
const INERTIA: i8 = 3;
/// While the samples agree, so many messages go untimed after each. Timing takes some 60 ns.
const UNTIMED: u8 = 7;

#[derive(Default)]
pub(super) struct Distance {
    /// Above zero is far.
    score: i8,
    untimed: u8,
}

impl Distance {
    /// Whether to time the read for this message.
    #[inline]
    pub(super) fn is_due(&mut self) -> bool {
        let is_due = self.untimed == 0;
        self.untimed = self.untimed.saturating_sub(1);
        is_due
    }

    /// Notes how long it took to read a line that the peer had just written.
    pub(super) fn note(&mut self, fetch: Duration) {
        let vote = if fetch > FAR { 1 } else { -1 };
        let score = (self.score + vote).clamp(1 - INERTIA, INERTIA);
        self.untimed = if score == self.score { UNTIMED } else { 0 };
        self.score = score;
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

    #[test]
    fn few_messages_are_timed_until_a_sample_disagrees() {
        let mut distance = Distance::default();
        let mut timed = |messages: usize, nanos: u64| {
            let mut count = 0;
            for _ in 0..messages {
                if distance.is_due() {
                    distance.note(Duration::from_nanos(nanos));
                    count += 1;
                }
            }
            count
        };
        assert_eq!(timed(82, 30), 12);
        assert_eq!(timed(5, 200), 5);
    }
}
