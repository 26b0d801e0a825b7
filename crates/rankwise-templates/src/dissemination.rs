use rankwise_schedule::Place::{Local, Peer};
use rankwise_schedule::{Collective, Outline, Steps, Task, Template};

use crate::powers_below;

/// A barrier in which each round doubles the ranks that one has heard of.
///
/// It costs Lα for any p, half of what a tree does. It wins where ranks have cores of their own.
#[derive(Clone, Copy, Debug, Default)]
pub struct Dissemination;

impl Template for Dissemination {
    fn name(&self) -> &str {
        "dissemination"
    }

    fn outline(&self, task: &Task) -> Option<Outline> {
        (task.collective() == Collective::Barrier).then(Outline::whole)
    }

    fn steps(&self, s: &mut Steps) {
        for distance in powers_below(s.size()) {
            s.send([0], s.after(distance));
            s.reduce([0], [Peer(s.before(distance)), Local], [Local]);
        }
    }
}
