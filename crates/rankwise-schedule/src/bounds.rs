//! Checks that a plan stays within a call's memory, whatever template it came from.
//!
//! The [checker](crate::verify) proves a template right, but only when its author runs it. This is
//! the part on which memory safety rests, and it is cheap enough to run on each plan.

use rustc_hash::FxHashMap;

use crate::{Action, Flaw, FlawKind, Operand, Plan, Segment, Steps, Strand, Task};

type Rule = Result<(), &'static str>;

fn require(holds: bool, otherwise: &'static str) -> Rule {
    if holds { Ok(()) } else { Err(otherwise) }
}

impl Plan {
    /// Checks that `rank` can run it for `task` with messages of up to `room` elements: it reads
    /// only blocks that the input has, writes only those of the output, and each cell, message and
    /// peer that it names exists.
    pub fn check_bounds(&self, task: &Task, rank: usize, room: usize) -> Result<(), Flaw> {
        let flaw = |step, rule| Flaw { rank, step, chunk: None, kind: FlawKind::Malformed(rule) };
        self.check_whole(task, rank, room).map_err(|rule| flaw(None, rule))?;
        for action in &self.actions {
            self.check_action(action, task, rank).map_err(|rule| flaw(action.step, rule))?;
        }
        self.check_side_by_side().map_err(|rule| flaw(None, rule))
    }

    /// Nothing orders strands of equal lag, and a message may be on its way into what one writes.
    fn check_side_by_side(&self) -> Rule {
        for strands in self.strands.chunk_by(|a, b| a.lag == b.lag).filter(|it| it.len() > 1) {
            let segments = |strand: &Strand| {
                self.actions[strand.actions.clone()].iter().flat_map(|action| &action.segments)
            };
            let mut writers = FxHashMap::default();
            for (number, strand) in strands.iter().enumerate() {
                for segment in segments(strand) {
                    writers.extend(
                        segment.destinations.iter().map(|&it| ((segment.chunk, it), number)),
                    );
                }
            }
            for (number, strand) in strands.iter().enumerate() {
                let is_own = |place| writers.get(&place).is_none_or(|&writer| writer == number);
                require(
                    segments(strand)
                        .all(|it| it.sources.iter().all(|&from| is_own((it.chunk, from)))),
                    "a stage reads what another of equal lag writes",
                )?;
            }
        }
        Ok(())
    }

    fn check_whole(&self, task: &Task, rank: usize, room: usize) -> Rule {
        let blocks = task.collective().blocks(task.size());
        let is_peer = |&peer: &usize| peer < task.size() && peer != rank;
        let lags = || self.strands.iter().map(|strand| strand.lag);
        require(self.outline.tile(room) > 0, "its widest message doesn't fit a slot")?;
        require(
            self.chunks.iter().all(|chunk| chunk / self.outline.pieces() < blocks),
            "it names a chunk that the call doesn't have",
        )?;
        require(self.peers.iter().all(is_peer), "a peer is not another rank")?;
        // Lowering may add a stage behind the last.
        require(lags().all(|lag| lag <= Steps::MAX_LAG + 1), "a stage's lag is over the limit")?;
        require(lags().is_sorted(), "the lags of the stages fall")
    }

    fn check_action(&self, action: &Action, task: &Task, rank: usize) -> Rule {
        let has_messages = !(action.receives.is_empty() && action.sends.is_empty());
        require(
            !has_messages || action.segments.len() <= self.outline.widest(),
            "the message gathers more chunks than the outline says",
        )?;
        for Segment { chunk, sources, destinations } in &action.segments {
            let block = self.chunks[*chunk] / self.outline.pieces();
            let exists = |operand: &Operand| match *operand {
                Operand::Input => task.provides(rank, block),
                Operand::Output => task.wants(rank, block),
                Operand::Scratch(cell, _) => (cell as usize) < self.cells,
                Operand::Received(message) => (message as usize) < action.receives.len(),
            };
            let is_writable = |it: &Operand| matches!(it, Operand::Output | Operand::Scratch(..));
            require(
                sources.iter().chain(destinations).chain(&action.lendable).all(exists),
                "the step uses memory that the call doesn't have",
            )?;
            require(destinations.iter().all(is_writable), "the step writes to its input")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Collective::{self, *};
    use crate::{Outline, Template};

    /// The root sends each rank its block.
    struct Deal;

    impl Template for Deal {
        fn name(&self) -> &str {
            "deal"
        }

        fn outline(&self, _: &Task) -> Option<Outline> {
            Some(Outline::whole().gathering(2))
        }

        fn steps(&self, s: &mut Steps) {
            s.others().for_each(|peer| s.send([peer], peer));
        }
    }

    /// Its second stage passes on what its first is still receiving.
    struct Hasty;

    impl Template for Hasty {
        fn name(&self) -> &str {
            "hasty"
        }

        fn outline(&self, _: &Task) -> Option<Outline> {
            Some(Outline::whole())
        }

        fn steps(&self, s: &mut Steps) {
            s.receive([0], 0);
            s.stage(0);
            s.send([0], 2);
        }
    }

    #[test]
    fn stages_of_equal_lag_share_nothing() {
        let task = Task::flat(Broadcast, 3);
        let plan = Plan::lower(&Steps::of(&Hasty, task, 1).unwrap(), true).unwrap();
        let refusal = plan.check_bounds(&task, 1, 64).unwrap_err().kind.to_string();
        assert_eq!(refusal, "a stage reads what another of equal lag writes");
    }

    #[test]
    fn a_plan_fits_only_its_own_call() {
        let task = |collective: Collective, size| Task::flat(collective, size).with_root(1);
        let plan = Plan::lower(&Steps::of(&Deal, task(Scatter, 3), 1).unwrap(), false).unwrap();
        let refusal =
            |task, rank, room| plan.check_bounds(&task, rank, room).unwrap_err().kind.to_string();
        plan.check_bounds(&task(Scatter, 3), 1, 2).unwrap();
        assert_eq!(refusal(task(Scatter, 3), 1, 1), "its widest message doesn't fit a slot");
        assert_eq!(refusal(task(Scatter, 3), 2, 2), "a peer is not another rank");
        assert_eq!(refusal(task(Scatter, 2), 1, 2), "it names a chunk that the call doesn't have");
        assert_eq!(
            refusal(task(Gather, 3), 1, 2),
            "the step uses memory that the call doesn't have"
        );
    }
}
