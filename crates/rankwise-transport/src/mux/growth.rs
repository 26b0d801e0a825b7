//! Windows that grow to cover a link's rate times its round trip.
//!
//! The receiver grows a lane's window by giving credit for more than it has released. So the sender
//! needs to know nothing, and no result depends on it.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rankwise_platform::host::clock::Instant;

use crate::frame::Window;

/// The most by which one lane's window on one link grows.
pub(super) const MOST_GROWTH: u32 = 64 << 20;
/// The same for all of an endpoint's together.
const BUDGET: u64 = 512 << 20;
/// While the window sets the rate, that at least doubles it with each round trip.
const ROUND_TRIPS: f64 = 3.0;
/// The usual window covers a shorter one at any rate that TCP reaches.
const SHORT: Duration = Duration::from_micros(100);

/// By how much an endpoint's windows have grown.
#[derive(Default)]
pub(crate) struct Budget(AtomicU64);

/// Measures what arrives on a link.
pub(super) struct Growth {
    window: Window,
    budget: Arc<Budget>,
    /// What it has taken of that.
    taken: u64,
    /// By how much its lanes' windows should grow.
    wanted: u32,
    /// The cost of what has arrived since this moment, and since the last look at the clock.
    since: Option<Instant>,
    arrived: u64,
    unseen: u32,
}

impl Growth {
    pub(super) fn new(window: Window, budget: Arc<Budget>) -> Self {
        Self { window, budget, taken: 0, wanted: 0, since: None, arrived: 0, unseen: 0 }
    }

    /// A message of this `cost` has arrived. Returns whether it is time to [measure](Self::measure).
    pub(super) fn note_arrival(&mut self, cost: u32) -> bool {
        self.arrived += u64::from(cost);
        self.unseen += cost;
        let is_due = self.unseen >= self.window.credit_due();
        if is_due {
            self.unseen = 0;
        }
        is_due
    }

    pub(super) fn measure(&mut self, round_trip: Duration, now: Instant) {
        if round_trip < SHORT {
            return;
        } else if let Some(since) = self.since {
            // Any less may be a burst out of the kernel's buffer.
            let elapsed = now - since;
            if elapsed <= round_trip {
                return;
            }
            let bytes = ROUND_TRIPS * self.arrived as f64 * round_trip.div_duration_f64(elapsed);
            let step = self.window.bytes / 4;
            self.wanted = self.wanted.max((bytes as u32).min(MOST_GROWTH) / step * step);
        }
        self.since = Some(now);
        self.arrived = 0;
    }

    /// What to add now to a window that has `grown` by so much.
    pub(super) fn take(&mut self, grown: u32) -> u32 {
        let more = u64::from(self.wanted.saturating_sub(grown));
        let spend = |used| Some(used + more).filter(|&it| it <= BUDGET);
        if more == 0 || self.budget.0.fetch_update(Relaxed, Relaxed, spend).is_err() {
            return 0;
        }
        self.taken += more;
        more as u32
    }

    /// A lane whose window had `grown` has gone.
    pub(super) fn give_back(&mut self, grown: u32) {
        if grown > 0 {
            self.taken -= u64::from(grown);
            self.budget.0.fetch_sub(grown.into(), Relaxed);
        }
    }
}

impl Drop for Growth {
    fn drop(&mut self) {
        self.budget.0.fetch_sub(self.taken, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SLOT: u32 = 1 << 18;

    /// After a second in which slots have come this far apart.
    fn measured(budget: &Arc<Budget>, gap_micros: u64, round_trip_micros: u64) -> Growth {
        let mut growth = Growth::new(Window::of(SLOT as usize), budget.clone());
        let start = Instant::now();
        for micros in (0..1_000_000).step_by(gap_micros as usize) {
            if growth.note_arrival(SLOT) {
                let now = start + Duration::from_micros(micros);
                growth.measure(Duration::from_micros(round_trip_micros), now);
            }
        }
        growth
    }

    #[test]
    fn a_window_grows_with_rate_times_delay_and_not_on_a_short_link() {
        let slots = |gap, round_trip| measured(&Arc::default(), gap, round_trip).take(0) / SLOT;
        assert_eq!([slots(1000, 20_100), slots(1000, 2100), slots(100, 20)], [60, 6, 0]);
        assert_eq!(slots(10, 100_000), MOST_GROWTH / SLOT);
    }

    #[test]
    fn all_links_share_one_bound_and_give_back_what_they_took() {
        let budget = Arc::default();
        let [mut first, mut second] = [(); 2].map(|()| measured(&budget, 10, 100_000));
        let lanes = std::iter::repeat_with(|| first.take(0)).take_while(|&it| it > 0).count();
        assert_eq!(lanes as u64 * u64::from(MOST_GROWTH), BUDGET);
        assert_eq!(second.take(0), 0);
        first.give_back(MOST_GROWTH);
        assert_eq!([second.take(0), second.take(MOST_GROWTH)], [MOST_GROWTH, 0]);
        drop((first, second));
        assert_eq!(budget.0.load(Relaxed), 0);
    }
}
