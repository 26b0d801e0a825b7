//! Turns cases into jobs, puts the jobs in order, and reads what they print.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::fmt;

use anyhow::{Context, Result};
use clap::ValueEnum;

use super::cases::{Case, Contender, Cores};
use super::size::Size;
use super::standings::Series;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, ValueEnum)]
pub(super) enum Buffers {
    /// Each call sends the same data again, which flatters reading a peer's memory in place.
    Unchanged,
    /// The input is written anew before each call, as in an application.
    Rewritten,
}

impl fmt::Display for Buffers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Unchanged => "unchanged",
            Self::Rewritten => "rewritten",
        })
    }
}

#[derive(Clone)]
pub(super) struct Race {
    pub case: Case,
    pub sizes: BTreeSet<Size>,
    pub buffers: Buffers,
    pub in_place: bool,
}

/// Races that ask for equal jobs share their results.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Job {
    pub contender: Contender,
    pub collective: &'static str,
    pub ranks: usize,
    pub cores: Cores,
    pub sizes: Vec<Size>,
    pub buffers: Buffers,
    pub in_place: bool,
}

pub(super) type Results = HashMap<Job, Series>;

impl Race {
    /// Each case in full, with each kind of buffers.
    pub(super) fn each<'a>(cases: impl IntoIterator<Item = &'a Case>) -> Vec<Self> {
        let races = cases.into_iter().flat_map(|&case| {
            let kinds = match case.collective {
                // A training step always writes its gradients anew.
                "ddp_step" | "token" => &[Buffers::Rewritten],
                "barrier" => &[Buffers::Unchanged],
                _ => Buffers::value_variants(),
            };
            kinds.iter().map(move |&buffers| {
                let sizes = case.sizes.iter().copied().collect();
                Self { case, sizes, buffers, in_place: false }
            })
        });
        races.collect()
    }

    /// The contender's job, unless it takes none of the sizes.
    pub(super) fn job(&self, &contender: &Contender) -> Option<Job> {
        let Self { case: Case { collective, ranks, cores, .. }, buffers, in_place, .. } = *self;
        let sizes: Vec<_> = self.sizes.iter().copied().filter(|&it| contender.takes(it)).collect();
        let job = Job { contender, collective, ranks, cores, sizes, buffers, in_place };
        (!job.sizes.is_empty()).then_some(job)
    }

    fn jobs(&self) -> impl Iterator<Item = Job> {
        let Case { ours, peers, floors, .. } = &self.case;
        [ours].into_iter().chain(*peers).chain(*floors).filter_map(|it| self.job(it))
    }
}

/// A round's jobs, each once, grouped so that those to be compared run close in time.
pub(super) fn heats(races: &[Race]) -> Vec<Vec<Job>> {
    let mut races: Vec<_> = races.iter().collect();
    races.sort_by_key(|race| race.buffers);
    let mut seen = HashSet::new();
    races.iter().map(|race| race.jobs().filter(|job| seen.insert(job.clone())).collect()).collect()
}

/// Each heat starts one job later than in the round before, so that nobody is always first.
pub(super) fn running_order<T>(heats: &[Vec<T>], round: usize) -> impl Iterator<Item = &T> {
    heats.iter().flat_map(move |heat| heat.iter().cycle().skip(round).take(heat.len()))
}

impl Job {
    /// Finds each size's microseconds among lines of `collective,ranks,bytes,microseconds`.
    ///
    /// The ranks must match too: a program that misses its launcher runs as groups of one.
    pub(super) fn parse(&self, output: &str) -> Result<Vec<(Size, f64)>> {
        let time = |&size: &Size| {
            let start = format!("{},{},{},", self.collective, self.ranks, size.0);
            let time = output.lines().find_map(|line| line.strip_prefix(&start)?.parse().ok());
            let time = time.filter(|&time: &f64| time.is_finite() && time > 0.0);
            Ok((size, time.with_context(|| format!("no time after `{start}` in:\n{output}"))?))
        };
        self.sizes.iter().map(time).collect()
    }
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { contender, collective, ranks, buffers, .. } = self;
        write!(f, "{} ({collective}, {ranks} ranks, {buffers} buffers)", contender.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::cases::CASES;

    fn race_at(sizes: &[u64]) -> Race {
        let sizes = sizes.iter().copied().map(Size).collect();
        Race { case: CASES[0], sizes, buffers: Buffers::Unchanged, in_place: false }
    }

    #[test]
    fn a_job_that_races_share_runs_once() {
        let races = Race::each(CASES);
        let asked: Vec<_> = races.iter().flat_map(Race::jobs).collect();
        let run = heats(&races).concat();
        assert!(run.len() < asked.len());
        for job in &asked {
            assert_eq!(run.iter().filter(|&it| it == job).count(), 1, "{job}");
        }
    }

    #[test]
    fn a_floor_runs_only_at_its_sizes() {
        let race = race_at(&[56, 60]);
        let [line, staged, ..] = race.case.floors else { panic!("the first case has floors") };
        assert_eq!(race.job(line).unwrap().sizes, [Size(56)]);
        assert_eq!(race.job(staged).unwrap().sizes, [Size(60)]);
        assert_eq!(race_at(&[60]).job(line), None);
    }

    #[test]
    fn heats_rotate_between_rounds() {
        let heats = [vec!['a', 'b', 'c'], vec![], vec!['x', 'y']];
        let rounds = [0, 1, 2, 3].map(|round| running_order(&heats, round).collect::<String>());
        assert_eq!(rounds, ["abcxy", "bcayx", "cabxy", "abcyx"]);
    }

    #[test]
    fn output_needs_a_time_for_each_size_at_the_right_ranks() {
        let job = race_at(&[8, 80]).jobs().next().unwrap();
        let parse = |last| job.parse(&format!("a warning\nall_reduce,2,80,1.5\n{last}\n"));
        assert_eq!(parse("all_reduce,2,8,0.25").unwrap(), [(Size(8), 0.25), (Size(80), 1.5)]);
        for last in ["", "all_reduce,1,8,0.25", "all_reduce,2,8,0.000", "all_reduce,2,8,inf"] {
            assert!(parse(last).unwrap_err().to_string().contains("a warning"), "{last}");
        }
    }
}
