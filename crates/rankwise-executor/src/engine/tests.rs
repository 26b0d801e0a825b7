//! The engine on a back end that behaves as a GPU's stream does.

use std::collections::VecDeque;

use rankwise_reduce::{Destination, Kernel, Op, Source, bf16};
use rankwise_schedule::{Collective, Plan, Steps, Task, Template};
use rankwise_templates::Composed;
use rankwise_transport::{Abort, Endpoint, InProcess, Lane, Options, Progress, Route};

use super::{Engine, Job};
use crate::backend::{Backend, Host};
use crate::cache::Prepared;
use crate::{Buffers, Call};

/// Runs nothing until it is asked how far it has come, and then one kernel every third time.
#[derive(Default)]
struct Sluggish {
    queue: VecDeque<(Kernel, Vec<Source>, Vec<Destination>, usize)>,
    finished: u64,
    polls: u32,
    host: Host,
}

impl Backend for Sluggish {
    const LENDS: bool = false;

    fn message_size(&self, _: usize) -> usize {
        4096
    }

    fn scratch(&mut self, bytes: usize) -> *mut u8 {
        self.host.scratch(bytes)
    }

    unsafe fn enqueue(
        &mut self,
        kernel: &Kernel,
        from: &[Source],
        to: &[Destination],
        count: usize,
    ) {
        self.queue.push_back((*kernel, from.to_vec(), to.to_vec(), count));
    }

    fn mark(&mut self) -> u64 {
        self.finished + self.queue.len() as u64
    }

    fn has_reached(&mut self, mark: u64) -> bool {
        self.polls += 1;
        if self.polls.is_multiple_of(3)
            && let Some((kernel, from, to, count)) = self.queue.pop_front()
        {
            // SAFETY: the engine keeps the operands alive until their mark is reached.
            unsafe { kernel.run(&from, &to, count) };
            self.finished += 1;
        }
        self.finished >= mark
    }
}

const SIZE: usize = 3;

fn all_reduce(template: &dyn Template, rank: usize, connector: InProcess) {
    let value = |rank: usize, at: usize| ((rank * 7 + at) % 50) as f32;
    let mut buffer: Vec<bf16> = (0..20_011).map(|at| bf16::from_f32(value(rank, at))).collect();

    let mut options = Options::default();
    options.crowded = true;
    let mut lane =
        Endpoint::new(connector, options).unwrap().lane(0, Abort::new().unwrap()).unwrap();
    let steps = Steps::of(template, Task::flat(Collective::AllReduce, SIZE), rank).unwrap();
    let mut prepared = Prepared::new(Plan::lower(&steps, true).unwrap());
    let call = Call::reducing(Collective::AllReduce, Op::Sum, Buffers::InPlace(&mut buffer));
    let mut engine = Engine::new(Sluggish::default(), rank, SIZE);
    let job = engine.start(&call.check(rank, SIZE).unwrap(), &mut prepared, &lane);
    // SAFETY: the buffer outlives the call.
    lane.drive(|lane| unsafe { engine.advance(&job, &mut prepared, lane) }).unwrap();

    assert!(prepared.binding.tiles > 4, "the back end's message size sets the tile");
    for (at, sum) in buffer.iter().enumerate() {
        assert_eq!(sum.to_f32(), (0..SIZE).map(|rank| value(rank, at)).sum::<f32>(), "at {at}");
    }
}

#[test]
fn slots_are_posted_and_released_only_when_the_back_end_has_finished() {
    for template in [&rankwise_templates::Ring as &dyn Template, &rankwise_templates::Mesh] {
        let route = |low, _| if low == 0 { Route::SharedMemory } else { Route::Network };
        std::thread::scope(|scope| {
            for (rank, connector) in InProcess::connectors(SIZE, route).into_iter().enumerate() {
                scope.spawn(move || all_reduce(template, rank, connector));
            }
        });
    }
}

/// One rank's all-reduce of `rank + 1`, which moves only when the test advances it.
struct Puppet {
    buffer: Vec<u32>,
    lane: Lane,
    prepared: Prepared,
    engine: Engine<Sluggish>,
    job: Job,
}

impl Puppet {
    fn new(steps: &Steps, connector: InProcess) -> Self {
        let (rank, size) = (steps.rank(), steps.size());
        let mut buffer = vec![rank as u32 + 1; 50_000];
        let endpoint = Endpoint::new(connector, Options::default()).unwrap();
        let lane = endpoint.lane(0, Abort::new().unwrap()).unwrap();
        let mut prepared = Prepared::new(Plan::lower(steps, true).unwrap());
        let call = Call::reducing(Collective::AllReduce, Op::Sum, Buffers::InPlace(&mut buffer));
        let mut engine = Engine::new(Sluggish::default(), rank, size);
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
    let connectors = InProcess::connectors(4, |_, _| Route::SharedMemory).into_iter().enumerate();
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
