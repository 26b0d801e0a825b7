//! The statistics of a finished race.

use std::collections::BTreeMap;

use super::cases::{Contender, Target};
use super::race::{Race, Results};
use super::size::Size;

/// One contender's microseconds at one size, a value a round, in ascending order.
#[derive(Default)]
pub(super) struct Rounds(Vec<f64>);

pub(super) type Series = BTreeMap<Size, Rounds>;

/// Picks the round that stands for a contender, such as [`Rounds::best`].
pub(super) type Pick = fn(&Rounds) -> f64;

impl Rounds {
    pub(super) fn push(&mut self, time: f64) {
        self.0.insert(self.0.partition_point(|&other| other < time), time);
    }

    pub(super) fn best(&self) -> f64 {
        self.0[0]
    }

    pub(super) fn median(&self) -> f64 {
        self.0[(self.0.len() - 1) / 2].midpoint(self.0[self.0.len() / 2])
    }

    pub(super) fn worst(&self) -> f64 {
        self.0[self.0.len() - 1]
    }
}

pub(super) struct Entry<'a> {
    pub name: &'static str,
    pub series: &'a Series,
}

pub(super) struct Standings<'a> {
    pub race: &'a Race,
    pub ours: Entry<'a>,
    pub peers: Vec<Entry<'a>>,
    pub floors: Vec<Entry<'a>>,
}

/// A number for each size that has one.
pub(super) type Curve = BTreeMap<Size, f64>;

impl<'a> Standings<'a> {
    pub(super) fn of(race: &'a Race, results: &'a Results) -> Self {
        let entry = |contender: &Contender| {
            Some(Entry { name: contender.name, series: &results[&race.job(contender)?] })
        };
        Self {
            race,
            ours: entry(&race.case.ours).expect("rankwise takes every size"),
            peers: race.case.peers.iter().filter_map(entry).collect(),
            floors: race.case.floors.iter().filter_map(entry).collect(),
        }
    }

    /// The fastest peer's time over ours. More is better.
    pub(super) fn speed_up(&self, pick: Pick) -> Curve {
        ratio(&fastest(&self.peers, pick), &fastest([&self.ours], pick))
    }

    /// Our best time over the best floor's. Less is better.
    pub(super) fn above_floor(&self) -> Curve {
        ratio(&fastest([&self.ours], Rounds::best), &fastest(&self.floors, Rounds::best))
    }
}

/// The least time at each size, whoever made it.
pub(super) fn fastest<'a>(entries: impl IntoIterator<Item = &'a Entry<'a>>, pick: Pick) -> Curve {
    let mut curve = Curve::new();
    for (&size, rounds) in entries.into_iter().flat_map(|entry| entry.series) {
        let least = curve.entry(size).or_insert(f64::INFINITY);
        *least = least.min(pick(rounds));
    }
    curve
}

fn ratio(over: &Curve, under: &Curve) -> Curve {
    over.iter().filter_map(|(size, over)| Some((*size, over / under.get(size)?))).collect()
}

/// A curve of ratios in two numbers.
#[derive(Clone, Copy)]
pub(super) struct Score {
    /// Geometric.
    pub mean: f64,
    pub least: f64,
}

impl Score {
    pub(super) fn of(ratios: &Curve) -> Option<Self> {
        let least = ratios.values().copied().reduce(f64::min)?;
        let logs: f64 = ratios.values().map(|ratio| ratio.ln()).sum();
        Some(Self { mean: (logs / ratios.len() as f64).exp(), least })
    }

    pub(super) fn meets(self, target: Target) -> bool {
        self.mean >= target.mean && self.least >= target.least
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::bench::cases::CASES;
    use crate::bench::race::Buffers;

    fn rounds(times: &[f64]) -> Rounds {
        let mut rounds = Rounds::default();
        times.iter().for_each(|&time| rounds.push(time));
        rounds
    }

    /// Three rounds at two sizes, in which a different peer is the fastest at each.
    pub(in crate::bench) fn sample() -> (Race, Results) {
        let mut case = CASES[0];
        (case.peers, case.floors) = (&case.peers[..2], &case.floors[..2]);
        let sizes = [Size(8), Size(1 << 24)].into();
        let race = Race { case, sizes, buffers: Buffers::Unchanged, in_place: false };
        let times: [(Contender, &[[f64; 3]]); 5] = [
            (case.ours, &[[0.25, 0.125, 0.5], [4000.0, 5000.0, 12345.0]]),
            (case.peers[0], &[[1.0, 2.0, 1.5], [9000.0, 8000.0, 7000.0]]),
            (case.peers[1], &[[3.0, 2.0, 1.25], [2000.0, 9000.0, 10000.0]]),
            (case.floors[0], &[[0.0625, 0.25, 0.25]]),
            (case.floors[1], &[[3200.0, 3300.0, 3400.0]]),
        ];
        let results = times.map(|(contender, times)| {
            let job = race.job(&contender).unwrap();
            let series =
                job.sizes.iter().zip(times).map(|(&size, it)| (size, rounds(it))).collect();
            (job, series)
        });
        (race, results.into())
    }

    #[test]
    fn rounds_are_ranked_in_whatever_order_they_came() {
        let ranked =
            |times| [Rounds::best, Rounds::median, Rounds::worst].map(|it| it(&rounds(times)));
        assert_eq!(ranked(&[3.0]), [3.0, 3.0, 3.0]);
        assert_eq!(ranked(&[9.0, 1.0, 2.0]), [1.0, 2.0, 9.0]);
        assert_eq!(ranked(&[4.0, 9.0, 1.0, 2.0]), [1.0, 3.0, 9.0]);
    }

    #[test]
    fn each_size_is_held_against_its_own_fastest_rival() {
        let (race, results) = sample();
        let standings = Standings::of(&race, &results);
        let values = |curve: Curve| Vec::from_iter(curve.into_values());
        assert_eq!(values(standings.speed_up(Rounds::best)), [8.0, 0.5]);
        assert_eq!(values(standings.speed_up(Rounds::median)), [6.0, 1.6]);
        assert_eq!(values(standings.above_floor()), [2.0, 1.25]);
    }

    #[test]
    fn a_target_takes_both_the_geometric_mean_and_the_least() {
        let score = Score::of(&[(Size(4), 8.0), (Size(8), 0.5)].into()).unwrap();
        assert!(score.meets(Target { mean: 1.99, least: 0.5 }));
        assert!(!score.meets(Target { mean: 2.01, least: 0.5 }));
        assert!(!score.meets(Target { mean: 1.99, least: 0.51 }));
        assert!(Score::of(&Curve::new()).is_none());
    }
}
