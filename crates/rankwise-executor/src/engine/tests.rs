//! The engine, advanced by hand.

use rankwise_reduce::Op;
use rankwise_schedule::{Collective, Plan, Steps, Task, Template};
use rankwise_templates::{Composed, built_in};
use rankwise_transport::{Abort, Endpoint, Envelope, InProcess, Lane, Options, Progress, Route};

use super::{BoundCall, CachedPlan, Engine};
use crate::scratch::{Scratch, ScratchPool};
use crate::selector::Selection;
use crate::{Buffers, Call};

/// One rank's all-reduce of multiples of `rank + 1`, which moves only when the test advances it.
struct Puppet {
    buffer: Vec<u32>,
    _scratch: Scratch,
    lane: Lane,
    cached: CachedPlan,
    engine: Engine,
    bound: BoundCall,
}

impl Puppet {
    fn new(steps: &Steps, overlaps: bool, connector: InProcess) -> Self {
        let (rank, size) = (steps.rank(), steps.size());
        let mut buffer = Vec::from_iter((0..100_000).map(|at| at * (rank as u32 + 1)));
        let mut options = Options::default();
        options.slot_size = 8192;
        let endpoint = Endpoint::new(connector, options).unwrap();
        let lane = endpoint.lane(0, Abort::new().unwrap()).unwrap();
        let selection = Selection::new(Plan::lower(steps, true).unwrap(), "", 8192);
        let mut cached = CachedPlan::new(Selection { overlaps, ..selection });
        let call = Call::reducing(Collective::AllReduce, Op::Sum, Buffers::InPlace(&mut buffer));
        let call = call.check(rank, size).unwrap();
        cached.bind(&call, rank, size);
        let mut engine = Engine::default();
        engine.start(&cached, &call);
        let needed = cached.scratch_size(cached.tiles_under_way());
        let mut scratch = ScratchPool::default().take(needed).unwrap();
        let bound = BoundCall::new(&call, scratch.as_mut_ptr());
        Self { buffer, _scratch: scratch, lane, cached, engine, bound }
    }

    /// Opens what it can.
    fn unopened_channels(&mut self) -> usize {
        let peers = self.cached.plan.peers().iter();
        let unopened = peers.filter(|&&peer| self.lane.open(peer).unwrap().is_none()).count();
        self.lane.push();
        unopened
    }

    fn advance(&mut self) -> Progress {
        // SAFETY: the puppet owns the buffer, whose elements stay put when the puppet moves.
        unsafe { self.engine.advance(&self.bound, &mut self.cached, &mut self.lane) }.unwrap()
    }
}

/// Passes a message each way on each link. Only the first needs the workers, so from then on
/// nothing depends on when a thread runs.
fn warm(puppets: &mut [Puppet]) {
    while puppets.iter_mut().map(Puppet::unopened_channels).sum::<usize>() > 0 {}
    for Puppet { lane, cached, .. } in &mut *puppets {
        for &peer in cached.plan.peers() {
            lane.send(peer, Envelope::default(), &[]).unwrap();
        }
    }
    for Puppet { lane, cached, .. } in puppets {
        for &peer in cached.plan.peers() {
            lane.receive(peer).unwrap();
        }
    }
}

/// Advances `puppets` in turn until none can move. One that is stuck may still have done part of an
/// action, so a single quiet round doesn't show that.
fn exhaust(puppets: &mut [Puppet]) {
    let mut quiet_rounds = 0;
    while quiet_rounds < 1000 {
        let steps = puppets.iter_mut().map(Puppet::advance);
        let moves = steps.filter(|it| matches!(it, Progress::Moved)).count();
        quiet_rounds = if moves > 0 { 0 } else { quiet_rounds + 1 };
    }
}

/// The ranks of two hosts of two, if the template suits them.
fn puppets(template: &dyn Template, overlaps: bool) -> Option<Vec<Puppet>> {
    let topology = "2,2".parse().unwrap();
    let task = Task::new(Collective::AllReduce, &topology);
    template.outline(&task)?;
    // Shared memory throughout, since over TCP a message takes a while to show.
    let connectors = InProcess::connectors(4, |_, _| Route::Shm).into_iter().enumerate();
    let puppet = |(rank, it)| Puppet::new(&Steps::of(template, task, rank).unwrap(), overlaps, it);
    let mut puppets: Vec<_> = connectors.map(puppet).collect();
    warm(&mut puppets);
    Some(puppets)
}

fn are_right(puppets: &[Puppet]) -> bool {
    puppets.iter().all(|it| it.buffer.iter().copied().eq((0..100_000).map(|at| at * 10)))
}

/// The tiles that rank 0 starts while the other host does nothing.
fn tiles_started_ahead(template: &dyn Template, overlaps: bool) -> usize {
    let mut puppets = puppets(template, overlaps).unwrap();
    exhaust(&mut puppets[..2]);
    let ahead = puppets[0].engine.cursors.len();
    assert_eq!(puppets[0].engine.started_tiles, ahead, "no tile can be complete yet");
    exhaust(&mut puppets);
    assert!(are_right(&puppets));
    ahead
}

#[test]
fn a_host_works_on_further_tiles_while_it_waits_for_the_network() {
    assert_eq!(tiles_started_ahead(&Composed::hierarchical(), false), 1);
    assert!(tiles_started_ahead(&Composed::hierarchical(), true) >= 4);
}

#[test]
fn tiles_that_run_ahead_never_deadlock_whichever_rank_is_slow() {
    for template in built_in() {
        for seed in 1..=8u64 {
            let Some(mut puppets) = puppets(&*template, true) else { continue };
            let mut state = seed;
            let mut is_done = [false; 4];
            let mut idle_turns = 0;
            while is_done != [true; 4] {
                state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
                let rank = (state >> 62) as usize;
                idle_turns += 1;
                assert!(idle_turns < 100_000, "{} is stuck with seed {seed}", template.name());
                for _ in 0..=(state >> 40) % (4 * seed) {
                    match puppets[rank].advance() {
                        Progress::Moved => idle_turns = 0,
                        Progress::Done(()) => is_done[rank] = true,
                        Progress::Stuck => {}
                    }
                }
            }
            assert!(are_right(&puppets), "{} with seed {seed}", template.name());
        }
    }
}
