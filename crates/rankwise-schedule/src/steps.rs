//! Templates, and the language in which they are written. A template writes steps, and steps may
//! delegate to a template.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use rankwise_topology::Level;
use smallvec::SmallVec;

use crate::Place::{self, Local, Peer, Spare};
use crate::{Flaw, FlawKind, Outline, Step, Task};

/// The spares of a template that is delegated to start here.
const DELEGATED_SPARES: u8 = 32;

/// A collective algorithm: a pure function from a task and a rank to that rank's steps.
pub trait Template: Send + Sync {
    /// Its name in settings and reports.
    fn name(&self) -> &str;

    /// What all ranks must know of its steps for `task`, or `None` if it doesn't suit the task.
    fn outline(&self, task: &Task) -> Option<Outline>;

    /// Writes one rank's steps, for a task that it has an outline for.
    fn steps(&self, s: &mut Steps);

    /// If it is composed of a template for each level, the same with `inner` at `level`.
    fn with_level(&self, level: Level, inner: &Arc<dyn Template>) -> Option<Arc<dyn Template>> {
        let _ = (level, inner);
        None
    }
}

impl fmt::Debug for dyn Template {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// One rank's steps for a task, to which it derefs.
///
/// A rank's steps happen in order. A send waits only for room, of which there is some for two
/// messages to each peer, so a round of "send, then receive" can't deadlock. Copies between local
/// places cost nothing.
pub struct Steps<'a> {
    task: Task<'a>,
    rank: usize,
    outline: Outline,
    list: Vec<Step>,
    lags: Vec<usize>,
    budget: Option<Budget<'a>>,
    /// A template that this one delegated to didn't suit its part.
    unsuited: bool,
}

/// Stops the writing of steps once their messages cost too much to be of interest.
#[derive(Clone, Copy)]
pub(crate) struct Budget<'a> {
    /// The cost of a message to or from a peer.
    toll: &'a dyn Fn(usize) -> Toll,
    left: f64,
    /// What has been charged since the rank last sent, while its peers' answers were on their way.
    since_sending: f64,
}

#[derive(Default)]
pub(crate) struct Toll {
    pub(crate) message: f64,
    /// How long an answer takes to come.
    pub(crate) wait: f64,
}

impl<'a> Budget<'a> {
    pub(crate) fn new(toll: &'a dyn Fn(usize) -> Toll, left: f64) -> Self {
        Self { toll, left, since_sending: f64::INFINITY }
    }

    fn charge(&mut self, step: &Step) {
        for peer in step.sources.iter().filter_map(|place| place.peer()) {
            let Toll { message, wait } = (self.toll)(peer);
            let cost = (wait - self.since_sending).max(0.0) + message;
            self.left -= cost;
            self.since_sending += cost;
        }
        for peer in step.destinations.iter().filter_map(|place| place.peer()) {
            self.left -= (self.toll)(peer).message;
            self.since_sending = 0.0;
        }
    }
}

impl<'a> Deref for Steps<'a> {
    type Target = Task<'a>;

    fn deref(&self) -> &Task<'a> {
        &self.task
    }
}

impl<'a> Steps<'a> {
    /// The most tiles that a [stage](Self::stage) may lag.
    pub const MAX_LAG: usize = 1 << 16;

    /// Has `template` write the steps of `rank`.
    pub fn of(template: &dyn Template, task: Task<'a>, rank: usize) -> Result<Self, Flaw> {
        Self::within(template, task, rank, None)
    }

    /// The steps are cut short if they go over `budget`.
    pub(crate) fn within(
        template: &dyn Template,
        task: Task<'a>,
        rank: usize,
        budget: Option<Budget<'a>>,
    ) -> Result<Self, Flaw> {
        let flaw = |kind| Flaw { rank, step: None, chunk: None, kind };
        let unsuited = || flaw(FlawKind::Unsuited);
        let exists = rank < task.size() && task.root() < task.size();
        let outline = exists.then(|| template.outline(&task)).flatten().ok_or_else(unsuited)?;
        let list = Vec::new();
        let lags = vec![0];
        let promised = outline.clone();
        let mut steps = Self { task, rank, outline, list, lags, budget, unsuited: false };
        if promised.pieces() > Outline::MAX_PIECES {
            return Err(flaw(FlawKind::Malformed("the outline has more pieces than the limit")));
        }
        template.steps(&mut steps);
        let rule = if !steps.task.is(&task) || steps.rank != rank || steps.outline != promised {
            "the steps were replaced with those of another task"
        } else if !steps.lags.is_sorted() {
            "the lags of the stages fall"
        } else if steps.lags.last() > Some(&Self::MAX_LAG) {
            "a stage's lag is over the limit"
        } else if !steps.list.is_sorted_by_key(|step| step.stage) {
            "the steps go back to an earlier stage"
        } else {
            return if steps.unsuited { Err(unsuited()) } else { Ok(steps) };
        };
        Err(flaw(FlawKind::Malformed(rule)))
    }

    /// The steps so far.
    pub fn list(&self) -> &[Step] {
        &self.list
    }

    /// The ranks that the steps so far send to or receive from, in rising order.
    pub fn peers(&self) -> Vec<usize> {
        let places = self.list.iter().flat_map(|it| it.sources.iter().chain(&it.destinations));
        // Lowering reports a peer that doesn't exist.
        let peers = places.filter_map(|place| place.peer()).filter(|&peer| peer < self.size());
        let mut peers: Vec<_> = peers.collect();
        // They come in long runs, which this sort merges.
        peers.sort();
        peers.dedup();
        peers
    }

    /// The template's outline for the task.
    pub fn outline(&self) -> &Outline {
        &self.outline
    }

    /// The lag of each stage.
    pub fn lags(&self) -> &[usize] {
        &self.lags
    }

    /// The rank whose steps these are.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The rank `distance` places after this one, counting round.
    pub fn after(&self, distance: usize) -> usize {
        (self.rank + distance) % self.size()
    }

    /// The rank `distance` places before this one, counting round.
    pub fn before(&self, distance: usize) -> usize {
        self.after(self.size() - distance % self.size())
    }

    /// The other ranks, from the next one on, so that ranks don't all turn to the same peer first.
    pub fn others(&self) -> impl DoubleEndedIterator<Item = usize> + use<> {
        (self.rank + 1..self.size()).chain(0..self.rank)
    }

    /// Where `rank`'s copy of a chunk is read: from that peer, or locally if it is this rank.
    pub fn share_of(&self, rank: usize) -> Place {
        if rank == self.rank { Local } else { Peer(rank) }
    }

    /// Reduces `sources`, from left to right, into each of `destinations`.
    ///
    /// A step with no chunk or no destination is left out.
    pub fn reduce(
        &mut self,
        chunks: impl IntoIterator<Item = usize>,
        sources: impl IntoIterator<Item = Place>,
        destinations: impl IntoIterator<Item = Place>,
    ) {
        if !self.is_over_budget() {
            self.push(chunks.into_iter().collect(), sources, destinations);
        }
    }

    fn push(
        &mut self,
        chunks: SmallVec<[usize; 2]>,
        sources: impl IntoIterator<Item = Place>,
        destinations: impl IntoIterator<Item = Place>,
    ) {
        let step = Step {
            chunks,
            sources: sources.into_iter().collect(),
            destinations: destinations.into_iter().collect(),
            stage: self.lags.len() - 1,
        };
        if !step.chunks.is_empty() && !step.destinations.is_empty() {
            if let Some(budget) = &mut self.budget {
                budget.charge(&step);
            }
            self.list.push(step);
        }
    }

    /// Copies `source` to each of `destinations`.
    pub fn copy(
        &mut self,
        chunks: impl IntoIterator<Item = usize>,
        source: Place,
        destinations: impl IntoIterator<Item = Place>,
    ) {
        self.reduce(chunks, [source], destinations);
    }

    /// Copies the working copy of `chunks` to `peer`.
    pub fn send(&mut self, chunks: impl IntoIterator<Item = usize>, peer: usize) {
        self.copy(chunks, Local, [Peer(peer)]);
    }

    /// Replaces the working copy of `chunks` with what `peer` sends.
    pub fn receive(&mut self, chunks: impl IntoIterator<Item = usize>, peer: usize) {
        self.copy(chunks, Peer(peer), [Local]);
    }

    /// Plays the steps that `write` writes backwards, with sources and destinations swapped.
    ///
    /// That turns a reduce-scatter into an all-gather, a reduce into a broadcast, and a gather into
    /// a scatter. Each step must have one destination.
    pub fn backwards(&mut self, write: impl FnOnce(&mut Self)) {
        self.amend(write, |written| {
            written.reverse();
            for step in written {
                std::mem::swap(&mut step.sources, &mut step.destinations);
                step.destinations.retain(|place| !step.sources.contains(place));
            }
        });
    }

    /// Writes the copies of `write`, less the messages to `rank`, which has all their chunks.
    pub fn sparing(&mut self, rank: usize, write: impl FnOnce(&mut Self)) {
        let spared = rank == self.rank;
        let needless = if spared { Local } else { Peer(rank) };
        self.amend(write, |written| {
            for step in written {
                if spared {
                    step.sources.fill(Local);
                }
                step.destinations.retain(|place| *place != needless);
            }
        });
    }

    /// Starts a stage, which works `lag` tiles behind the first. All ranks start the same stages.
    ///
    /// A large call runs its steps once for each tile. On a GPU's stream, stages run side by side,
    /// each on its own tile, which is how the levels of a hierarchy overlap there. On the host each
    /// tile takes them in turn. A stage may use what stages of less
    /// lag have made; stages of equal lag must touch different chunks. Lags never fall, and a
    /// message is received in the stage that sent it.
    pub fn stage(&mut self, lag: usize) {
        self.lags.push(lag);
    }

    /// Has `template` do `task` among `team`, which lists this rank and `task.size() - 1` others.
    ///
    /// `block` gives the chunks that make up each of the task's blocks, perhaps none. The template's
    /// steps all join the present stage, and its spares are numbered 32 higher, so it may use 224.
    pub fn delegate<C: AsRef<[usize]>>(
        &mut self,
        template: &dyn Template,
        task: Task,
        team: &[usize],
        block: impl Fn(usize) -> C,
    ) {
        if team.len() == 1 || self.is_over_budget() {
            return;
        }
        // An empty piece takes no message, so the inner steps can be charged only if there is none.
        let is_full = |outline: Outline| {
            task.collective().blocks(task.size()) == 1
                && block(0).as_ref().len() >= outline.pieces()
        };
        let outer = self.budget.filter(|_| template.outline(&task).is_some_and(is_full));
        let toll = |member: usize| {
            outer.zip(team.get(member)).map(|(it, &rank)| (it.toll)(rank)).unwrap_or_default()
        };
        let budget = outer.map(|outer| Budget { toll: &toll, ..outer });
        let member = team.iter().position(|&rank| rank == self.rank);
        let Some(Ok(inner)) = member.map(|member| Steps::within(template, task, member, budget))
        else {
            self.unsuited = true;
            return;
        };
        if inner.is_over_budget() {
            self.budget = outer.map(|outer| Budget { left: -1.0, ..outer });
            return;
        }
        let pieces = inner.outline.pieces();
        let outer_place = |&place: &Place| match place {
            Local => Local,
            Spare(number) => Spare(number.wrapping_add(DELEGATED_SPARES)),
            // Lowering reports a member that the team doesn't have.
            Peer(member) => Peer(team.get(member).copied().unwrap_or(usize::MAX)),
        };
        self.list.reserve(inner.list.len());
        for step in &inner.list {
            if self.is_over_budget() {
                return;
            }
            let mut chunks = SmallVec::<[usize; 2]>::new();
            for chunk in &step.chunks {
                let all = block(chunk / pieces);
                let piece = chunk % pieces;
                let start = |piece: usize| piece * all.as_ref().len() / pieces;
                chunks.extend_from_slice(&all.as_ref()[start(piece)..start(piece + 1)]);
            }
            self.push(
                chunks,
                step.sources.iter().map(outer_place),
                step.destinations.iter().map(outer_place),
            );
        }
    }

    pub(crate) fn is_over_budget(&self) -> bool {
        self.budget.is_some_and(|budget| budget.left < 0.0)
    }

    /// Changes the steps that `write` writes, and drops those left with no destination.
    fn amend(&mut self, write: impl FnOnce(&mut Self), change: impl FnOnce(&mut [Step])) {
        if self.is_over_budget() {
            return;
        }
        // They are charged as they end up.
        let (before, budget) = (self.list.len(), self.budget.take());
        write(self);
        let first = before.min(self.list.len());
        change(&mut self.list[first..]);
        self.list.extract_if(first.., |step| step.destinations.is_empty()).for_each(drop);
        self.budget = budget;
        if let Some(budget) = &mut self.budget {
            self.list[first..].iter().for_each(|step| budget.charge(step));
        }
    }
}
