use rankwise_schedule::Collective::{Broadcast, ExclusiveScan, Reduce, Scan};
use rankwise_schedule::Place::{Local, Peer, Spare};
use rankwise_schedule::{Order, Outline, Steps, Task, Template};

use crate::phases::{self, Phases};
use crate::star;

/// Each rank talks only to its two neighbours.
///
/// A phase costs (p − 1)α + fnβ, which is the fewest bytes possible. A rooted call or a scan is a
/// chain, down which the tiles follow one another, for (p − 1)α + nβ. It wins for large data among
/// few ranks, and wherever only neighbours have good links.
#[derive(Clone, Copy, Debug, Default)]
pub struct Ring;

impl Template for Ring {
    fn name(&self) -> &str {
        "ring"
    }

    fn outline(&self, task: &Task) -> Option<Outline> {
        match task.collective() {
            Reduce | Broadcast => Some(Outline::whole()),
            Scan | ExclusiveScan => Some(Outline::whole().in_order(Order::Serial)),
            _ => phases::outline(task),
        }
    }

    fn steps(&self, s: &mut Steps) {
        match s.collective() {
            Reduce => chain(s),
            Broadcast => s.backwards(chain),
            Scan | ExclusiveScan => scan(s),
            _ => Phases { reduce_scatter, all_gather: Some(all_gather), gather: star::gather }
                .write(s),
        }
    }
}

/// Two rings in opposite directions, each with half of every chunk.
///
/// A phase costs (p − 1)α + fnβ/2 where a rank's links to its two neighbours are separate and
/// duplex, which is when it wins. Through one shared link it is no faster than a ring.
#[derive(Clone, Copy, Debug, Default)]
pub struct DoubleRing;

impl Template for DoubleRing {
    fn name(&self) -> &str {
        "double-ring"
    }

    fn outline(&self, task: &Task) -> Option<Outline> {
        let ring = Ring.outline(task).filter(|_| !task.collective().is_scan())?;
        Some(Outline::cut_into(2 * ring.pieces()))
    }

    fn steps(&self, s: &mut Steps) {
        let collective = s.collective();
        let size = s.size();
        let half = s.outline().pieces() / 2;
        for way in [0, 1] {
            let turned = |rank: usize| if way == 0 { rank } else { size - 1 - rank };
            let team: Vec<usize> = (0..size).map(turned).collect();
            let vector: Vec<usize> = (way * half..(way + 1) * half).collect();
            let task = Task::flat(collective, size).with_root(turned(s.root()));
            s.stage(0);
            match collective.blocks(size) {
                1 => s.delegate(&Ring, task, &team, |_| &vector),
                _ => s.delegate(&Ring, task, &team, |member| [2 * turned(member) + way]),
            }
        }
    }
}

/// Each chunk goes once round the ring, and gathers every rank's share on the way to its owner.
fn reduce_scatter(s: &mut Steps) {
    let next = s.after(1);
    let previous = s.before(1);
    for hop in 1..s.size() {
        s.send([s.before(hop)], next);
        s.reduce([s.before(hop + 1)], [Peer(previous), Local], [Local]);
    }
}

/// It goes the same way round, so that a rank's link carries one steady flow.
fn all_gather(s: &mut Steps) {
    for hop in 1..s.size() {
        s.send([s.before(hop - 1)], s.after(1));
        s.receive([s.before(hop)], s.before(1));
    }
}

/// The vector starts just after the root, and ends there.
fn chain(s: &mut Steps) {
    if s.before(1) != s.root() {
        s.reduce([0], [Peer(s.before(1)), Local], [Local]);
    }
    if s.rank() != s.root() {
        s.send([0], s.after(1));
    }
}

fn scan(s: &mut Steps) {
    let next = (s.rank() + 1 < s.size()).then_some(Peer(s.rank() + 1));
    match (s.rank().checked_sub(1), s.collective()) {
        (None, _) => s.copy([0], Local, next),
        (Some(previous), Scan) => {
            s.reduce([0], [Peer(previous), Local], next.into_iter().chain([Local]))
        }
        (Some(previous), _) => {
            s.copy([0], Peer(previous), [Spare(0)]);
            s.reduce([0], [Spare(0), Local], next);
            s.copy([0], Spare(0), [Local]);
        }
    }
}
