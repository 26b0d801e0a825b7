use rankwise_schedule::Place::{Local, Peer};
use rankwise_schedule::{Outline, Steps, Task, Template};

use crate::phases::{self, Phases};
use crate::{powers_below, tree};

/// The nonuniform hierarchical ring: p binomial trees, one rooted at each chunk's owner, that share
/// their messages.
///
/// A phase costs Lα + fnβ for any p, with no step to fold in odd ranks, and the largest messages go
/// to the nearest neighbours. It wins between many hosts, for all but small data.
#[derive(Clone, Copy, Debug, Default)]
pub struct Nhr;

impl Template for Nhr {
    fn name(&self) -> &str {
        "nhr"
    }

    fn outline(&self, task: &Task) -> Option<Outline> {
        Some(phases::outline(task)?.gathering(task.size() / 2))
    }

    fn steps(&self, s: &mut Steps) {
        Phases::of(|s| reduce_scatter(s, Steps::before), tree::gather).write(s);
    }
}

/// In round d, each chunk whose owner is an odd multiple of d away moves d `towards` it.
pub(crate) fn reduce_scatter<'a>(s: &mut Steps<'a>, towards: fn(&Steps<'a>, usize) -> usize) {
    let size = s.size();
    for d in powers_below(size) {
        let leaving = (d..size).step_by(2 * d);
        let sent: Vec<_> = leaving.clone().map(|distance| towards(s, distance)).collect();
        let received: Vec<_> = leaving.map(|distance| towards(s, distance - d)).collect();
        s.send(sent, towards(s, d));
        s.reduce(received, [Local, Peer(towards(s, size - d))], [Local]);
    }
}
