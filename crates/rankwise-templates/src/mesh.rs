use rankwise_schedule::Collective::{AllReduce, AllToAll, Barrier, ExclusiveScan, Scan};
use rankwise_schedule::Place::{Local, Peer};
use rankwise_schedule::{Order, Outline, Steps, Task, Template};

use crate::phases::{self, Phases};
use crate::star::{self, reduce_in_rank_order};

/// Each chunk goes straight to the rank that owns it, which reduces in rank order.
///
/// A phase or an all-to-all costs α + fnβ where all links work at once, so an all-reduce takes two
/// shots. It wins inside a host for all but small data.
#[derive(Clone, Copy, Debug, Default)]
pub struct Mesh;

impl Template for Mesh {
    fn name(&self) -> &str {
        "mesh"
    }

    fn outline(&self, task: &Task) -> Option<Outline> {
        match task.collective() {
            AllToAll => Some(Outline::whole().direct()),
            _ => Some(phases::outline(task)?.in_order(Order::Serial)),
        }
    }

    fn steps(&self, s: &mut Steps) {
        match s.collective() {
            AllToAll => all_to_all(s),
            _ => Phases { reduce_scatter, all_gather: Some(all_gather), gather: star::gather }
                .write(s),
        }
    }
}

fn reduce_scatter(s: &mut Steps) {
    for owner in s.others() {
        s.send([owner], owner);
    }
    reduce_in_rank_order(s, s.rank(), s.size());
}

/// The reduce-scatter played backwards would have all ranks send to rank 0 first, and queue there.
fn all_gather(s: &mut Steps) {
    s.copy([s.rank()], Local, s.others().map(Peer));
    for owner in s.others().rev() {
        s.receive([owner], owner);
    }
}

fn all_to_all(s: &mut Steps) {
    for peer in s.others() {
        s.send([s.pair(s.rank(), peer)], peer);
    }
    for peer in s.others().rev() {
        s.receive([s.pair(peer, s.rank())], peer);
    }
}

/// Everyone gives everyone the whole vector, and each reduces in rank order.
///
/// It costs α + (p − 1)nβ: one hop, but p times the work. It wins for small data inside a host, and
/// between two ranks.
#[derive(Clone, Copy, Debug, Default)]
pub struct MeshOneShot;

impl Template for MeshOneShot {
    fn name(&self) -> &str {
        "mesh-one-shot"
    }

    fn outline(&self, task: &Task) -> Option<Outline> {
        let suits = matches!(task.collective(), AllReduce | Scan | ExclusiveScan | Barrier);
        suits.then(|| Outline::whole().in_order(Order::Serial))
    }

    fn steps(&self, s: &mut Steps) {
        let (readers, contributors) = match s.collective() {
            Scan => (s.size() - s.rank() - 1, s.rank() + 1),
            ExclusiveScan => (s.size() - s.rank() - 1, s.rank()),
            _ => (s.size() - 1, s.size()),
        };
        s.copy([0], Local, s.others().take(readers).map(Peer));
        reduce_in_rank_order(s, 0, contributors);
    }
}
