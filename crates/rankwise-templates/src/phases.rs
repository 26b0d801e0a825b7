//! Five collectives from one reduce-scatter and one gather.

use rankwise_schedule::Collective::{AllGather, AllReduce, Broadcast, Reduce, ReduceScatter};
use rankwise_schedule::{Outline, Steps, Task};

/// A cut that gives each rank `shares` chunks, if [`write`] can do the task.
pub(crate) fn outline(task: &Task, shares: usize) -> Option<Outline> {
    match task.collective() {
        ReduceScatter | AllGather => Some(Outline::cut_into(shares)),
        AllReduce | Reduce | Broadcast => Some(Outline::cut_into(shares * task.size())),
        _ => None,
    }
}

/// `reduce_scatter` leaves each rank with its own chunks reduced, and `gather` takes those to the
/// root. Played backwards they are an all-gather and a scatter.
pub(crate) fn write(s: &mut Steps, reduce_scatter: fn(&mut Steps), gather: fn(&mut Steps)) {
    match s.collective() {
        ReduceScatter => reduce_scatter(s),
        AllGather => s.backwards(reduce_scatter),
        Reduce => {
            reduce_scatter(s);
            gather(s);
        }
        Broadcast => {
            s.backwards(gather);
            s.sparing(s.root(), |s| s.backwards(reduce_scatter));
        }
        _ => {
            reduce_scatter(s);
            s.backwards(reduce_scatter);
        }
    }
}
