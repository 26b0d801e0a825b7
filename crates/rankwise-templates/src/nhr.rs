use rankwise_schedule::Place::{Local, Peer};
use rankwise_schedule::{Outline, Steps, Task, Template};

use crate::{phases, powers_below, tree};

/// The nonuniform hierarchical ring: p binomial trees, one rooted at each chunk's owner, that share
/// their messages.
///
/// A phase costs Lα + fnβ for any p, with no step to fold in odd ranks, and the largest messages go
/// to the nearest neighbours. It wins between many hosts, for all but small data.
pub struct Nhr;

impl Template for Nhr {
    fn name(&self) -> &str {
        "nhr"
    }

    fn outline(&self, task: &Task) -> Option<Outline> {
        Some(phases::outline(task, 1)?.gathering(task.size() / 2))
    }

    fn steps(&self, s: &mut Steps) {
        phases::write(s, reduce_scatter, tree::gather);
    }
}

/// In round d, each chunk whose owner is an odd multiple of d behind moves d nearer to it.
fn reduce_scatter(s: &mut Steps) {
    let size = s.size();
    for d in powers_below(size) {
        let leaving = |rank| (d..size).step_by(2 * d).map(move |back| (rank + size - back) % size);
        s.send(leaving(s.rank()), s.before(d));
        s.reduce(leaving(s.after(d)), [Local, Peer(s.after(d))], [Local]);
    }
}
