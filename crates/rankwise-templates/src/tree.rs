use rankwise_schedule::Collective::{AllReduce, Barrier, Broadcast, Gather, Reduce, Scatter};
use rankwise_schedule::Place::{Local, Peer};
use rankwise_schedule::{Order, Outline, Steps, Task, Template};

use crate::{powers_below, star};

/// A binomial tree: in each round, half of the ranks that are left hand over and drop out.
///
/// A reduce or a broadcast costs L(α + nβ), and a gather or a scatter Lα + fnβ. It wins for small
/// rooted calls among many ranks.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tree;

impl Template for Tree {
    fn name(&self) -> &str {
        "tree"
    }

    fn outline(&self, task: &Task) -> Option<Outline> {
        let order = if task.root() == 0 { Order::Ranked } else { Order::Any };
        match task.collective() {
            Reduce | Broadcast | AllReduce | Barrier => Some(Outline::whole().in_order(order)),
            Gather | Scatter => Some(Outline::whole().gathering(task.size() / 2)),
            _ => None,
        }
    }

    fn steps(&self, s: &mut Steps) {
        star::rooted(s, reduce, gather);
    }
}

/// Counts this rank's place from the root. Gives the distances on to its children, and the one back
/// to its parent. A child at distance d heads up to d ranks.
fn family(s: &Steps) -> (impl Iterator<Item = usize> + use<>, Option<usize>) {
    let place = s.before(s.root());
    let parent = (place > 0).then(|| 1 << place.trailing_zeros());
    (powers_below(parent.unwrap_or(usize::MAX).min(s.size() - place)), parent)
}

fn reduce(s: &mut Steps) {
    let (children, parent) = family(s);
    for distance in children {
        s.reduce([0], [Local, Peer(s.after(distance))], [Local]);
    }
    s.copy([0], Local, parent.map(|distance| Peer(s.before(distance))));
}

/// Takes each rank's chunk to the root.
pub(crate) fn gather(s: &mut Steps) {
    let (children, parent) = family(s);
    let rank = s.rank();
    let size = s.size();
    let left = s.size() - s.before(s.root());
    let subtree =
        |head: usize, ranks: usize| (head..left.min(head + ranks)).map(move |d| (rank + d) % size);
    for distance in children {
        s.receive(subtree(distance, distance), s.after(distance));
    }
    if let Some(distance) = parent {
        s.send(subtree(0, distance), s.before(distance));
    }
}
