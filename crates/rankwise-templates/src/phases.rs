//! Five collectives from one reduce-scatter and one gather.

use rankwise_schedule::Collective::{AllGather, AllReduce, Broadcast, Reduce, ReduceScatter};
use rankwise_schedule::{Outline, Steps, Task};

/// A cut that gives each rank a chunk, if [`Phases`] can do the task.
pub(crate) fn outline(task: &Task) -> Option<Outline> {
    match task.collective() {
        ReduceScatter | AllGather => Some(Outline::whole()),
        AllReduce | Reduce | Broadcast => Some(Outline::cut_into(task.size())),
        _ => None,
    }
}

/// The parts of a family.
pub(crate) struct Phases {
    /// Leaves each rank with its own chunk reduced.
    pub(crate) reduce_scatter: fn(&mut Steps),
    /// Without one, it is the reduce-scatter played backwards.
    pub(crate) all_gather: Option<fn(&mut Steps)>,
    /// Takes each rank's chunk to the root. Played backwards it is a scatter.
    pub(crate) gather: fn(&mut Steps),
}

impl Phases {
    pub(crate) fn of(reduce_scatter: fn(&mut Steps), gather: fn(&mut Steps)) -> Self {
        Self { reduce_scatter, all_gather: None, gather }
    }

    pub(crate) fn write(&self, s: &mut Steps) {
        let all_gather = |s: &mut Steps| match self.all_gather {
            Some(all_gather) => all_gather(s),
            None => s.backwards(self.reduce_scatter),
        };
        match s.collective() {
            ReduceScatter => (self.reduce_scatter)(s),
            AllGather => all_gather(s),
            Reduce => {
                (self.reduce_scatter)(s);
                (self.gather)(s);
            }
            Broadcast => {
                s.backwards(self.gather);
                s.sparing(s.root(), all_gather);
            }
            _ => {
                (self.reduce_scatter)(s);
                all_gather(s);
            }
        }
    }
}
