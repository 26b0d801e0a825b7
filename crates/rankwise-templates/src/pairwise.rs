use rankwise_schedule::{Collective, Outline, Steps, Task, Template};

/// An all-to-all in which each rank deals with one peer in each direction at a time.
///
/// It costs (p − 1)α + fnβ. It wins for large blocks over a network that would choke if all ranks
/// sent everything at once.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pairwise;

impl Template for Pairwise {
    fn name(&self) -> &str {
        "pairwise"
    }

    fn outline(&self, task: &Task) -> Option<Outline> {
        (task.collective() == Collective::AllToAll).then(|| Outline::whole().direct())
    }

    fn steps(&self, s: &mut Steps) {
        for distance in 1..s.size() {
            let target = s.after(distance);
            let source = s.before(distance);
            s.send([s.pair(s.rank(), target)], target);
            s.receive([s.pair(source, s.rank())], source);
        }
    }
}
