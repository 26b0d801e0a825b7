use rankwise_schedule::Collective::{AllReduce, Barrier, Broadcast, Gather, Reduce, Scatter};
use rankwise_schedule::Place::Local;
use rankwise_schedule::{Order, Outline, Steps, Task, Template};

/// The root exchanges with every rank directly. An all-reduce is a reduce and a broadcast.
///
/// It costs α + (p − 1)nβ at the root, and has the fewest messages of all. It wins for gather and
/// scatter, among few ranks, and where ranks outnumber cores, so that total work counts.
#[derive(Clone, Copy, Debug, Default)]
pub struct Star;

impl Template for Star {
    fn name(&self) -> &str {
        "star"
    }

    fn outline(&self, task: &Task) -> Option<Outline> {
        let suits =
            task.collective().has_root() || matches!(task.collective(), AllReduce | Barrier);
        suits.then(|| Outline::whole().in_order(Order::Serial).direct())
    }

    fn steps(&self, s: &mut Steps) {
        rooted(s, reduce, gather);
    }
}

/// The collectives that follow from a `reduce` and a `gather`.
pub(crate) fn rooted(s: &mut Steps, reduce: fn(&mut Steps), gather: fn(&mut Steps)) {
    match s.collective() {
        Reduce => reduce(s),
        Broadcast => s.backwards(reduce),
        Gather => gather(s),
        Scatter => s.backwards(gather),
        _ => {
            reduce(s);
            s.backwards(reduce);
        }
    }
}

fn reduce(s: &mut Steps) {
    if s.rank() == s.root() {
        reduce_in_rank_order(s, 0, s.size());
    } else {
        s.send([0], s.root());
    }
}

/// Reduces `chunk` over the first `ranks` ranks, in one pass.
pub(crate) fn reduce_in_rank_order(s: &mut Steps, chunk: usize, ranks: usize) {
    let shares: Vec<_> = (0..ranks).map(|rank| s.share_of(rank)).collect();
    s.reduce([chunk], shares, (ranks > 0).then_some(Local));
}

/// Takes each rank's chunk to the root.
pub(crate) fn gather(s: &mut Steps) {
    if s.rank() == s.root() {
        s.others().for_each(|owner| s.receive([owner], owner));
    } else {
        s.send([s.rank()], s.root());
    }
}
