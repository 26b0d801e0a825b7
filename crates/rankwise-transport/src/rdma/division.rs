//! How a loan's bytes are divided among a link's queue pairs. No I/O happens here.

use rankwise_platform::host::clock::Instant;

use super::layout::MOST_WAYS;

/// A loan is divided in parts of about this size, so one of less than two stays whole.
pub(super) const GRAIN: usize = 32 << 10;
/// The seconds after which a measurement counts for a third.
const MEMORY: f64 = 0.05;
/// An idle way gets a grain now and then, to show whether it has become better: after this many
/// times what that takes it, and after so many seconds at least.
const TRIAL_RATIO: f64 = 50.0;
const TRIAL_PAUSE: f64 = 0.1;

/// The rate at which one queue pair reads while it has something to.
pub(super) struct Gauge {
    bytes: f64,
    seconds: f64,
    measured: Instant,
    /// The bytes under way, and since when the oldest have been next.
    queued: usize,
    since: Instant,
}

impl Gauge {
    /// `rate`, in bytes a second, is a guess that counts as one grain.
    pub(super) fn new(rate: f64, now: Instant) -> Self {
        let bytes = GRAIN as f64;
        Self { bytes, seconds: bytes / rate, measured: now, queued: 0, since: now }
    }

    pub(super) fn rate(&self) -> f64 {
        self.bytes / self.seconds.max(f64::MIN_POSITIVE)
    }

    pub(super) fn start(&mut self, len: usize, now: Instant) {
        if self.queued == 0 {
            self.since = now;
        }
        self.queued += len;
    }

    pub(super) fn complete(&mut self, len: usize, now: Instant) {
        // By time and not by count, since completions are seen in batches.
        let kept = (-(now - self.measured).as_secs_f64() / MEMORY).exp().max(0.5);
        self.bytes = self.bytes * kept + len as f64;
        self.seconds = self.seconds * kept + (now - self.since).as_secs_f64();
        self.queued -= len;
        self.since = now;
        self.measured = now;
    }

    fn is_due_a_trial(&self, now: Instant) -> bool {
        let pause = (TRIAL_RATIO * GRAIN as f64 / self.rate()).max(TRIAL_PAUSE);
        self.queued == 0 && (now - self.measured).as_secs_f64() >= pause
    }
}

/// The share of `len` bytes for each way that has a gauge, as the first has. Each grain goes to the
/// way that would have read it first, so a slow one gets nothing that the others would wait for.
pub(super) fn divide(
    len: usize,
    gauges: [Option<&Gauge>; MOST_WAYS],
    now: Instant,
) -> [usize; MOST_WAYS] {
    let ways = || gauges.iter().enumerate().filter_map(|(way, gauge)| Some((way, (*gauge)?)));
    let grains = (len / GRAIN).max(1);
    let mut trial = ways().find(|it| grains > 1 && it.1.is_due_a_trial(now));
    let mut shares = [0; MOST_WAYS];
    for grain in 0..grains {
        let bytes = len * (grain + 1) / grains - len * grain / grains;
        let end = |(way, gauge): &(usize, &Gauge)| {
            (gauge.queued + shares[*way] + bytes) as f64 / gauge.rate()
        };
        let best = trial.take().or_else(|| ways().min_by(|a, b| end(a).total_cmp(&end(b))));
        shares[best.map_or(0, |it| it.0)] += bytes;
    }
    shares
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const SLOT: usize = 256 << 10;

    /// Reads `count` slots, four at a time, over ways of these `rates`. Gives the seconds it takes.
    fn read(gauges: &mut [Gauge], rates: &[f64], count: usize, now: &mut Instant) -> f64 {
        let start = *now;
        for _ in 0..count / 4 {
            let mut totals = vec![0; rates.len()];
            for _ in 0..4 {
                let shares = divide(SLOT, std::array::from_fn(|way| gauges.get(way)), *now);
                assert_eq!(shares.iter().sum::<usize>(), SLOT);
                for (way, gauge) in gauges.iter_mut().enumerate() {
                    gauge.start(shares[way], *now);
                    totals[way] += shares[way];
                }
            }
            let began = *now;
            for (way, gauge) in gauges.iter_mut().enumerate().filter(|it| totals[it.0] > 0) {
                let end = began + Duration::from_secs_f64(totals[way] as f64 / rates[way]);
                gauge.complete(totals[way], end);
                *now = end.max(*now);
            }
        }
        (*now - start).as_secs_f64()
    }

    /// The rate that a link reaches on `rates`, after it has got used to `before`.
    fn rate_after(before: &[f64], rates: &[f64]) -> f64 {
        let mut now = Instant::now();
        let mut gauges = Vec::from_iter(rates.iter().map(|_| Gauge::new(1e9, now)));
        read(&mut gauges, before, 4000, &mut now);
        read(&mut gauges, rates, 40_000, &mut now);
        (4000 * SLOT) as f64 / read(&mut gauges, rates, 4000, &mut now)
    }

    #[test]
    fn unequal_ways_add_up_and_a_hopeless_one_costs_next_to_nothing() {
        for rates in [&[1e9, 1e9][..], &[1e9, 3e9], &[2e9, 1e9, 4e9, 1e9]] {
            let rate = rate_after(rates, rates);
            assert!(rate > 0.9 * rates.iter().sum::<f64>(), "{rate} on {rates:?}");
        }
        for rates in [[1e9, 1e6], [1e7, 1e9]] {
            assert!(rate_after(&rates, &rates) > 0.97e9, "{rates:?}");
        }
    }

    #[test]
    fn a_way_that_has_become_better_gets_its_share_again() {
        assert!(rate_after(&[1e9, 1e7], &[1e9, 1e9]) > 1.8e9);
    }

    #[test]
    fn a_short_loan_stays_whole() {
        let now = Instant::now();
        let gauges = [(); 2].map(|()| Gauge::new(1e9, now));
        let later = now + Duration::from_secs(9);
        let shares = divide(2 * GRAIN - 1, std::array::from_fn(|way| gauges.get(way)), later);
        assert_eq!(shares[..2], [2 * GRAIN - 1, 0]);
    }
}
