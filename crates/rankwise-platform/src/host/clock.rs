//! The clock of time limits, which stands still while this process is suspended.
//!
//! Linux has no such clock, so a long gap between two readings is taken for a suspension. Whoever
//! waits for a time limit therefore reads the clock once in each [`TICK`], as a
//! [`Poller`](crate::Poller) does.

use std::ops::{Add, Sub};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// The longest that a wait for a time limit goes without reading the clock.
pub const TICK: Duration = Duration::from_millis(100);
/// The most that counts of the time between two readings, by any threads.
const LONGEST_GAP: Duration = Duration::from_millis(300);

static CLOCK: Clock = Clock::new();

/// In nanoseconds. It takes no lock, so a forked child can read it.
struct Clock {
    latest: AtomicU64,
    suspended: AtomicU64,
}

impl Clock {
    const fn new() -> Self {
        Self { latest: AtomicU64::new(0), suspended: AtomicU64::new(0) }
    }

    /// Both counters only rise, so threads that find one gap at once leave it out once.
    fn read(&self, monotonic: u64) -> u64 {
        let most = self.latest.load(Relaxed) + LONGEST_GAP.as_nanos() as u64;
        let excess = monotonic.saturating_sub(most);
        let suspended = self.suspended.fetch_max(excess, Relaxed).max(excess);
        let now = monotonic.saturating_sub(suspended);
        self.latest.fetch_max(now, Relaxed).max(now)
    }
}

/// As [`std::time::Instant`], but without the time for which the process was suspended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Instant(Duration);

impl Instant {
    /// Reads the clock.
    pub fn now() -> Self {
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: the call writes only `time`, and every Linux has this clock.
        unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
        let monotonic = time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64;
        Self(Duration::from_nanos(CLOCK.read(monotonic)))
    }

    /// The time for which the process has run since.
    pub fn elapsed(self) -> Duration {
        Self::now() - self
    }
}

impl Add<Duration> for Instant {
    type Output = Self;

    fn add(self, time: Duration) -> Self {
        Self(self.0.saturating_add(time))
    }
}

/// Zero if the second is the later.
impl Sub for Instant {
    type Output = Duration;

    fn sub(self, earlier: Self) -> Duration {
        self.0.saturating_sub(earlier.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_gap_counts_as_a_short_one_and_a_late_reading_never_goes_back() {
        let clock = Clock::new();
        let read = |millis: u64| clock.read(millis * 1_000_000) / 1_000_000;
        let start = read(5000);
        let readings = [5100, 5350, 905_350, 5360, 905_400].map(|it| read(it) - start);
        assert_eq!(readings, [100, 350, 650, 650, 700]);
    }
}
