//! The engine, advanced by hand.

use rankwise_reduce::Op;
use rankwise_schedule::{Collective, Plan, Steps, Task, Template};
use rankwise_templates::Composed;
use rankwise_transport::{Abort, Endpoint, InProcess, Lane, Options, Progress, Route};

use super::Engine;
use crate::cache::Prepared;
use crate::job::Job;
use crate::{Buffers, Call};

/// One rank's all-reduce of `rank + 1`, which moves only when the test advances it.
struct Puppet {
    buffer: Vec<u32>,
    lane: Lane,
    prepared: Prepared,
    engine: Engine,
    job: Job,
}

impl Puppet {
    fn new(steps: &Steps, connector: InProcess) -> Self {
        let (rank, size) = (steps.rank(), steps.size());
        let mut buffer = vec![rank as u32 + 1; 50_000];
        let mut options = Options::default();
        options.slot_size = 4096;
        let endpoint = Endpoint::new(connector, options).unwrap();
        let lane = endpoint.lane(0, Abort::new().unwrap()).unwrap();
        let mut prepared = Prepared::new(Plan::lower(steps, true).unwrap());
        let call = Call::reducing(Collective::AllReduce, Op::Sum, Buffers::InPlace(&mut buffer));
        let mut engine = Engine::new(rank, size);
        let job = engine.start(&call.check(rank, size).unwrap(), &mut prepared, &lane);
        Self { buffer, lane, prepared, engine, job }
    }

    /// Opens what it can. A channel needs both its ends, even one that is then held back.
    fn unopened_channels(&mut self) -> usize {
        let peers = self.prepared.plan.peers().iter();
        let unopened = peers.filter(|&&peer| self.lane.open(peer).unwrap().is_none()).count();
        self.lane.push();
        unopened
    }

    fn advance(&mut self) -> Progress {
        // SAFETY: the puppet owns the buffer, whose elements stay put when the puppet moves.
        unsafe { self.engine.advance(&self.job, &mut self.prepared, &mut self.lane) }.unwrap()
    }
}

/// Advances `puppets` in turn until none can move.
fn exhaust(puppets: &mut [Puppet]) {
    while puppets.iter_mut().map(Puppet::advance).filter(|it| matches!(it, Progress::Moved)).count()
        > 0
    {}
}

/// On two hosts of two, the tiles that rank 0 takes through its first stage while the other host
/// does nothing.
fn tiles_finished_ahead_of_the_network(template: &dyn Template) -> usize {
    let topology = "2,2".parse().unwrap();
    let steps = |rank| Steps::of(template, Task::new(Collective::AllReduce, &topology), rank);
    // Shared memory throughout, since over TCP a message takes a while to show.
    let connectors = InProcess::connectors(4, |_, _| Route::Shm).into_iter().enumerate();
    let mut puppets: Vec<_> =
        connectors.map(|(rank, it)| Puppet::new(&steps(rank).unwrap(), it)).collect();
    while puppets.iter_mut().map(Puppet::unopened_channels).sum::<usize>() > 0 {}

    exhaust(&mut puppets[..2]);
    let cursors = &puppets[0].engine.cursors;
    assert_eq!(cursors.last().unwrap().tile, 0, "no tile can be complete yet");
    let ahead = cursors[0].tile;

    exhaust(&mut puppets);
    assert!(puppets.iter().flat_map(|it| &it.buffer).all(|&sum| sum == 10));
    ahead
}

#[test]
fn a_pipeline_works_within_the_host_while_it_waits_for_the_network() {
    assert!(tiles_finished_ahead_of_the_network(&Composed::pipeline()) >= 3);
    assert_eq!(tiles_finished_ahead_of_the_network(&Composed::hierarchical()), 0);
}
