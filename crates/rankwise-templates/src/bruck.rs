use rankwise_schedule::Collective::AllToAll;
use rankwise_schedule::{Outline, Steps, Task, Template};

use crate::phases::{self, Phases};
use crate::{nhr, powers_below, tree};

/// In round d = 1, 2, 4, … each rank sends to the one d after it, for any p.
///
/// A phase costs Lα + fnβ, as with [`Nhr`](crate::Nhr), but an all-gather's messages are runs of
/// neighbouring chunks. An all-to-all costs Lα + Lnβ/2, and wins for small blocks among many ranks.
#[derive(Clone, Copy, Debug, Default)]
pub struct Bruck;

impl Template for Bruck {
    fn name(&self) -> &str {
        "bruck"
    }

    fn outline(&self, task: &Task) -> Option<Outline> {
        let outline =
            if task.collective() == AllToAll { Outline::whole() } else { phases::outline(task)? };
        Some(outline.gathering(task.size() / 2))
    }

    fn steps(&self, s: &mut Steps) {
        if s.collective() == AllToAll {
            return all_to_all(s);
        }
        let mirrored = Phases::of(|s| nhr::reduce_scatter(s, Steps::after), tree::gather);
        Phases { all_gather: Some(all_gather), ..mirrored }.write(s);
    }
}

/// Before round d a rank has the d chunks that end with its own.
fn all_gather(s: &mut Steps) {
    let size = s.size();
    for d in powers_below(size) {
        let ending_at =
            |rank| (0..d.min(size - d)).rev().map(move |back| (rank + size - back) % size);
        s.send(ending_at(s.rank()), s.after(d));
        s.receive(ending_at(s.before(d)), s.before(d));
    }
}

/// A block covers the distance to its target bit by bit, from the lowest.
fn all_to_all(s: &mut Steps) {
    let task = **s;
    let size = s.size();
    for d in powers_below(size) {
        let leaving = |rank: usize| {
            (d..size).filter(move |distance| distance & d != 0).map(move |distance| {
                let from = (rank + size - distance % d) % size;
                task.pair(from, (from + distance) % size)
            })
        };
        s.send(leaving(s.rank()), s.after(d));
        s.receive(leaving(s.before(d)), s.before(d));
    }
}
