//! How fast a connection is, and which of several should take the next record. No I/O happens here.

use std::time::Duration;

use rankwise_platform::host::clock::Instant;
use rankwise_platform::socket::Statistics;

/// A connection has *stalled* once it has had no acknowledgement for this and for some round trips.
/// That is far less than the kernel waits after a loss, and more than a busy host takes to answer.
const STALL: Duration = Duration::from_millis(20);
/// Linux may put off its acknowledgement of a last segment or two by 40 ms.
const DELAYED_ACK: Duration = Duration::from_millis(50);
const TWO_SEGMENTS: u64 = 18_000;
/// The least rest of a connection that is passed over, before it is measured with a copy.
const PROBING: Duration = Duration::from_millis(10);
/// With a shorter round trip, a full buffer shows a slow receiver and no lack of buffers.
const FAR: Duration = Duration::from_micros(300);
/// How much later than its neighbours a record may arrive, or a round trip if that is longer. Until
/// it has, the receiver can use none that follow it, and returns no credit.
const MOST_SKEW: Duration = Duration::from_millis(1);
/// In bytes a second. It keeps times finite.
const LEAST_RATE: f64 = 1e3;

pub(super) struct Gauge {
    /// In bytes a second, once it has been measured.
    rate: Option<f64>,
    latest: Statistics,
    /// The bytes that the peer's host has, and those that it has yet to get.
    pub(super) acknowledged: u64,
    pub(super) queued: u64,
    last_progress: Instant,
    last_use: Instant,
    pub(super) is_stalled: bool,
    /// Whether the kernel's buffers, and not the path, have lately set its pace.
    pub(super) lacks_buffers: bool,
    /// As it was when that was last judged.
    judged: Statistics,
}

impl Gauge {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            rate: None,
            latest: Statistics::default(),
            acknowledged: 0,
            queued: 0,
            last_progress: now,
            last_use: now,
            is_stalled: false,
            lacks_buffers: false,
            judged: Statistics::default(),
        }
    }

    pub(super) fn least_round_trip(&self) -> Duration {
        self.latest.least_round_trip
    }

    pub(super) fn note_sent(&mut self, bytes: usize, now: Instant) {
        if self.queued == 0 {
            self.last_progress = now;
        }
        self.queued += bytes as u64;
        self.last_use = now;
    }

    /// Of the `sent` bytes, so many are `acknowledged`.
    pub(super) fn update(
        &mut self,
        latest: Statistics,
        acknowledged: u64,
        sent: u64,
        now: Instant,
    ) {
        let has_moved = acknowledged > self.acknowledged;
        self.latest = latest;
        self.acknowledged = acknowledged;
        self.queued = sent - acknowledged;
        if has_moved || self.rate.is_none() {
            let sample = latest.delivery_rate as f64;
            let smoothed = self.rate.map_or(sample, |rate| rate + (sample - rate) / 4.0);
            self.rate = Some(if self.has_headroom() { smoothed.max(sample) } else { smoothed });
        }
        if has_moved || self.queued == 0 {
            self.last_progress = now;
            self.is_stalled = false;
        } else if !self.is_stalled && now - self.last_progress > self.patience() {
            self.is_stalled = true;
            self.rate = Some(self.rate() / 2.0);
        }
        let busy = latest.busy.saturating_sub(self.judged.busy);
        if busy >= 2 * STALL + 4 * latest.least_round_trip {
            let limited = latest.limited_by_buffers.saturating_sub(self.judged.limited_by_buffers);
            self.lacks_buffers = latest.least_round_trip >= FAR && 4 * limited >= busy;
            self.judged = latest;
        }
    }

    fn patience(&self) -> Duration {
        let delay = if self.queued <= TWO_SEGMENTS { DELAYED_ACK } else { Duration::ZERO };
        STALL + delay + 3 * self.latest.round_trip
    }

    /// Whether no queue has built up on its path. Its rate then only shows what it was given.
    fn has_headroom(&self) -> bool {
        2 * self.latest.round_trip < 3 * self.latest.least_round_trip
    }

    fn rate(&self) -> f64 {
        self.rate.unwrap_or(0.0).max(LEAST_RATE)
    }

    /// The seconds until `len` more bytes would be acknowledged.
    fn time_for(&self, len: usize) -> f64 {
        // As in slow start, what it is given may double with each round trip.
        let rate = self.rate() * if self.has_headroom() { 2.0 } else { 1.0 };
        self.latest.round_trip.as_secs_f64().max((self.queued + len as u64) as f64 / rate)
    }

    /// Whether it has been passed over for so long that its rate may be out of date.
    pub(super) fn is_due_a_probe(&self, now: Instant) -> bool {
        let round_trips = if self.has_headroom() { 1 } else { 8 };
        self.queued == 0 && now - self.last_use > PROBING + round_trips * self.latest.round_trip
    }
}

/// The place of the one that is to take small records. Of those that are about as near as any, it
/// is none that is much slower than another: there even a record's tail takes a millisecond.
pub(super) fn nearest<'a>(
    gauges: impl Iterator<Item = (usize, &'a Gauge)> + Clone,
) -> Option<usize> {
    // Coarse, so that small messages keep to one connection.
    let distance = |gauge: &Gauge| gauge.least_round_trip().as_micros().max(64).ilog2();
    let least = gauges.clone().map(|it| distance(it.1)).min()?;
    let near = gauges.filter(|it| distance(it.1) <= least + 1);
    let fastest = near.clone().map(|it| it.1.rate()).fold(0.0, f64::max);
    let fast = near.filter(|it| 4.0 * it.1.rate() >= fastest);
    fast.min_by_key(|it| distance(it.1)).map(|it| it.0)
}

/// Which of `gauges` is to take a record of `len` bytes, the first of `pending` that wait. Each comes
/// with its place, and with whether it is ready for one.
///
/// It is the ready one that would deliver it first, unless that is much later than another could, or
/// later than all together could deliver everything. Then it is better to wait for a faster one.
pub(super) fn choose<'a>(
    gauges: impl Iterator<Item = (usize, &'a Gauge, bool)> + Clone,
    len: usize,
    pending: usize,
) -> Option<usize> {
    let times =
        gauges.clone().map(|(place, gauge, is_ready)| (gauge.time_for(len), place, is_ready));
    let soonest = times.clone().map(|it| it.0).min_by(f64::total_cmp)?;
    let nearest = gauges.clone().map(|it| it.1.least_round_trip()).min()?;
    let rate: f64 = gauges.map(|it| it.1.rate()).sum();
    let skew = MOST_SKEW.max(nearest).as_secs_f64().min((pending - len) as f64 / rate);
    // One that isn't ready first needs an acknowledgement.
    let end = soonest + skew.max(nearest.as_secs_f64() / 2.0);
    let (time, place, _) = times.filter(|it| it.2).min_by(|a, b| a.0.total_cmp(&b.0))?;
    (time <= end).then_some(place)
}

#[cfg(test)]
mod tests {
    use super::*;

    const RECORD: usize = 64_000;

    fn statistics(megabytes: u64, millis: u64) -> Statistics {
        let mut statistics = Statistics::default();
        statistics.delivery_rate = megabytes * 1_000_000;
        statistics.round_trip = Duration::from_millis(millis);
        statistics.least_round_trip = statistics.round_trip;
        statistics
    }

    fn gauge(megabytes: u64, millis: u64) -> Gauge {
        let mut gauge = Gauge::new(Instant::now());
        gauge.update(statistics(megabytes, millis), 0, 0, Instant::now());
        gauge
    }

    /// How many of so many `records` each gets, if all are always ready.
    fn shares(mut gauges: [Gauge; 2], records: usize) -> [usize; 2] {
        let mut shares = [0; 2];
        for left in (1..=records).rev() {
            let ready = gauges.iter().enumerate().map(|(place, gauge)| (place, gauge, true));
            let place = choose(ready, RECORD, left * RECORD).unwrap();
            gauges[place].note_sent(RECORD, Instant::now());
            shares[place] += 1;
        }
        shares
    }

    #[test]
    fn bytes_are_divided_by_rate_and_a_path_that_would_finish_last_gets_none() {
        assert_eq!(shares([gauge(300, 0), gauge(100, 0)], 40), [30, 10]);
        assert_eq!(shares([gauge(300, 0), gauge(1, 0)], 40), [40, 0]);
        assert_eq!(shares([gauge(300, 0), gauge(300, 20)], 40), [40, 0]);
    }

    #[test]
    fn small_records_take_the_nearest_path_unless_one_about_as_near_is_much_faster() {
        let choice = |gauges: [Gauge; 2]| nearest(gauges.iter().enumerate());
        assert_eq!(choice([gauge(100, 1), gauge(300, 1)]), Some(0));
        assert_eq!(choice([gauge(10, 1), gauge(300, 2)]), Some(1));
        assert_eq!(choice([gauge(10, 1), gauge(300, 20)]), Some(0));
    }

    #[test]
    fn a_slow_path_is_used_while_the_fast_one_is_full_only_if_enough_waits() {
        let (fast, slow) = (gauge(1000, 0), gauge(100, 0));
        let choice = |records| {
            choose([(0, &fast, false), (1, &slow, true)].into_iter(), RECORD, records * RECORD)
        };
        assert_eq!([choice(5), choice(20)], [None, Some(1)]);
        let slowest = [(0, &fast, false), (1, &gauge(10, 0), true)];
        assert_eq!(choose(slowest.into_iter(), RECORD, 1000 * RECORD), None);
    }

    #[test]
    fn a_new_connection_on_a_long_path_gets_more_than_it_has_yet_delivered() {
        let mut full = gauge(200, 20);
        full.note_sent(4_000_000, Instant::now());
        let mut new = gauge(10, 20);
        let mut given = 0;
        while choose([(0, &full, false), (1, &new, true)].into_iter(), RECORD, 1 << 24).is_some() {
            new.note_sent(RECORD, Instant::now());
            given += RECORD;
        }
        assert_eq!(given / 100_000, 7, "it delivers 200,000 bytes in a round trip");
    }

    #[test]
    fn a_full_connection_is_not_waited_for_because_its_round_trip_is_a_little_shorter() {
        let choice = |millis| {
            let gauges = [(0, &gauge(200, 20), false), (1, &gauge(200, millis), true)];
            choose(gauges.into_iter(), RECORD, RECORD)
        };
        assert_eq!([choice(25), choice(35)], [Some(1), None]);
    }

    #[test]
    fn a_connection_stalls_only_while_it_is_owed_an_acknowledgement() {
        let start = Instant::now();
        let at = |millis| start + Duration::from_millis(millis);
        let mut gauge = Gauge::new(start);
        gauge.note_sent(RECORD, at(1000));
        let stalls = [(0, 1010), (0, 1100), (1, 1101), (RECORD, 1102), (RECORD, 9000)].map(
            |(acknowledged, time)| {
                gauge.update(statistics(100, 1), acknowledged as u64, RECORD as u64, at(time));
                gauge.is_stalled
            },
        );
        assert_eq!(stalls, [false, true, false, false, false]);
    }

    #[test]
    fn buffers_are_lacking_only_where_they_often_limit_a_long_path() {
        let lacks = |millis, limited| {
            let mut statistics = statistics(100, millis);
            statistics.busy = Duration::from_secs(1);
            statistics.limited_by_buffers = Duration::from_millis(limited);
            let mut gauge = Gauge::new(Instant::now());
            gauge.update(statistics, 0, 0, Instant::now());
            gauge.lacks_buffers
        };
        assert_eq!([lacks(20, 500), lacks(20, 100), lacks(0, 500)], [true, false, false]);
    }
}
