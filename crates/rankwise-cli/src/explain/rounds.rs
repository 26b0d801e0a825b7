//! Sorts the messages of a call into rounds.
//!
//! Steps know nothing of rounds. A message belongs to the first round after all those that its
//! sender had to wait for, so the number of rounds is the longest chain of messages in one tile.

use std::collections::{HashMap, VecDeque};

use anyhow::{Result, bail};
use rankwise::schedule::{Place, Step, Steps};

pub(super) struct Message<'a> {
    pub(super) from: usize,
    pub(super) to: usize,
    pub(super) chunks: &'a [usize],
}

pub(super) type Round<'a> = Vec<Message<'a>>;

/// The rounds of a call, given the steps of all its ranks.
pub(super) fn of<'a>(ranks: &'a [Steps]) -> Result<Vec<Round<'a>>> {
    let mut in_flight = InFlight::default();
    let mut cursors: Vec<_> = ranks.iter().map(Cursor::new).collect();
    while cursors.iter_mut().map(|cursor| cursor.advance(&mut in_flight)).sum::<usize>() > 0 {}
    if let Some(stuck) = cursors.iter().find(|cursor| cursor.step().is_some()) {
        bail!("rank {} waits forever at step {}", stuck.steps.rank(), stuck.taken);
    }
    Ok(in_flight.rounds)
}

#[derive(Default)]
struct InFlight<'a> {
    rounds: Vec<Round<'a>>,
    /// The round of each message that is yet to be received, by sender and receiver.
    under_way: HashMap<(usize, usize), VecDeque<usize>>,
}

/// How far a rank has come.
struct Cursor<'a> {
    steps: &'a Steps<'a>,
    taken: usize,
    /// For each stage, the round after that of the latest message that it has received.
    clocks: Vec<usize>,
}

impl<'a> Cursor<'a> {
    fn new(steps: &'a Steps) -> Self {
        Self { steps, taken: 0, clocks: vec![0; steps.lags().len()] }
    }

    fn step(&self) -> Option<&'a Step> {
        self.steps.list().get(self.taken)
    }

    /// Takes steps until one lacks a message, and says how many.
    fn advance(&mut self, in_flight: &mut InFlight<'a>) -> usize {
        let rank = self.steps.rank();
        let lags = self.steps.lags();
        let start = self.taken;
        while let Some(step @ Step { stage, .. }) = self.step() {
            let chunks = step.chunks();
            let sources = step.sources();
            let destinations = step.destinations();
            let arrival = |from| Some(in_flight.under_way.get(&(from, rank))?.front()? + 1);
            let Some(arrivals) = peers(sources).map(arrival).collect::<Option<Vec<_>>>() else {
                break;
            };
            for from in peers(sources) {
                in_flight.under_way.entry((from, rank)).or_default().pop_front();
            }

            // Stages of equal lag run side by side, and wait only for those of less.
            let feeders = &self.clocks[..lags.partition_point(|&lag| lag < lags[*stage])];
            let round =
                feeders.iter().copied().chain(arrivals).fold(self.clocks[*stage], usize::max);
            self.clocks[*stage] = round;
            for to in peers(destinations) {
                in_flight.under_way.entry((rank, to)).or_default().push_back(round);
                in_flight.rounds.resize_with(in_flight.rounds.len().max(round + 1), Vec::new);
                in_flight.rounds[round].push(Message { from: rank, to, chunks });
            }
            self.taken += 1;
        }
        self.taken - start
    }
}

fn peers(places: &[Place]) -> impl Iterator<Item = usize> {
    places.iter().filter_map(|place| place.peer())
}

#[cfg(test)]
mod tests {
    use rankwise::schedule::Task;
    use rankwise::{Collective, Config};

    use super::*;

    /// The messages in each round of an all-reduce.
    fn shape(name: &str, hosts: &str) -> Vec<usize> {
        let config = Config::default();
        let topology = hosts.parse().unwrap();
        let template = config.templates().iter().find(|it| it.name() == name).unwrap();
        let task = Task::new(Collective::AllReduce, &topology);
        let steps = (0..task.size()).map(|rank| Steps::of(&**template, task, rank).unwrap());
        of(&steps.collect::<Vec<_>>()).unwrap().iter().map(Vec::len).collect()
    }

    #[test]
    fn rounds_are_those_of_the_textbook() {
        assert_eq!(shape("ring", "5"), [5; 8]);
        assert_eq!(shape("recursive-doubling", "8"), [8; 3]);
        assert_eq!(shape("mesh", "4"), [12; 2]);
        assert_eq!(shape("star", "4"), [3; 2]);
    }

    #[test]
    fn stages_follow_one_another_unless_their_lags_are_equal() {
        assert_eq!(shape("pipeline", "2x3"), [12, 6, 6, 12]);
        assert_eq!(shape("mesh-2d", "2x2"), [8; 4]);
    }
}
