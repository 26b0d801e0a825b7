//! The language in which templates are written.

use std::fmt;
use std::ops::Deref;

use smallvec::SmallVec;

use crate::{Flaw, FlawKind, Outline, Task, Template};

/// Where a step reads or writes its chunks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Place {
    /// This rank's working copy of the chunk. It starts as the input, if the rank has that chunk,
    /// and what it holds at the end is the output, if the rank wants it.
    Local,
    /// A further copy, for algorithms that need two values of a chunk at once. It starts empty.
    Spare(u8),
    /// The next message from that rank, or a message to it.
    Peer(usize),
}

use Place::{Local, Peer};

impl Place {
    /// The rank, if this is a peer.
    pub fn peer(self) -> Option<usize> {
        if let Peer(rank) = self { Some(rank) } else { None }
    }
}

/// For each of some chunks: the sources, reduced from left to right, go to each destination.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Step {
    /// The chunks. They travel to or from a peer as one message, in this order.
    pub chunks: SmallVec<[usize; 2]>,
    /// One source makes the step a copy.
    pub sources: SmallVec<[Place; 2]>,
    /// At least one.
    pub destinations: SmallVec<[Place; 2]>,
    /// The number of the [stage](Steps::stage) that it is in.
    pub stage: usize,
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
}

impl<'a> Deref for Steps<'a> {
    type Target = Task<'a>;

    fn deref(&self) -> &Task<'a> {
        &self.task
    }
}

impl<'a> Steps<'a> {
    /// Has `template` write the steps of `rank`.
    pub fn of(template: &dyn Template, task: Task<'a>, rank: usize) -> Result<Self, Flaw> {
        let unsuited = Flaw { rank, step: None, chunk: None, kind: FlawKind::Unsuited };
        let outline = template.outline(&task).ok_or(unsuited)?;
        let mut steps = Self { task, rank, outline, list: Vec::new(), lags: vec![0] };
        template.steps(&mut steps);
        Ok(steps)
    }

    /// The steps so far.
    pub fn list(&self) -> &[Step] {
        &self.list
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
        let step = Step {
            chunks: chunks.into_iter().collect(),
            sources: sources.into_iter().collect(),
            destinations: destinations.into_iter().collect(),
            stage: self.lags.len() - 1,
        };
        if !step.chunks.is_empty() && !step.destinations.is_empty() {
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
        let written = self.amend(write, |step| {
            std::mem::swap(&mut step.sources, &mut step.destinations);
            step.destinations.retain(|place| !step.sources.contains(place));
        });
        written.reverse();
    }

    /// Writes the copies of `write`, less the messages to `rank`, which has all their chunks.
    pub fn sparing(&mut self, rank: usize, write: impl FnOnce(&mut Self)) {
        let spared = rank == self.rank;
        self.amend(write, |step| {
            if spared {
                step.sources.fill(Local);
            }
            step.destinations.retain(|place| *place != if spared { Local } else { Peer(rank) });
        });
    }

    /// Starts a stage, which works `lag` tiles behind the first. All ranks start the same stages.
    ///
    /// A large call runs its steps once for each tile. Stages run side by side, each on its own
    /// tile, which is how the levels of a hierarchy overlap. A stage may use what stages of less
    /// lag have made; stages of equal lag must touch different chunks. Lags never fall, and a
    /// message is received in the stage that sent it.
    pub fn stage(&mut self, lag: usize) {
        self.lags.push(lag);
    }

    /// Changes each step that `write` writes, and drops those left with no destination.
    fn amend(&mut self, write: impl FnOnce(&mut Self), change: impl Fn(&mut Step)) -> &mut [Step] {
        let first = self.list.len();
        write(self);
        self.list[first..].iter_mut().for_each(change);
        self.list.extract_if(first.., |step| step.destinations.is_empty()).for_each(drop);
        &mut self.list[first..]
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Local => write!(f, "local"),
            Self::Spare(number) => write!(f, "spare {number}"),
            Peer(rank) => write!(f, "rank {rank}"),
        }
    }
}

/// As in `chunk 3: rank 1 + local -> rank 0`.
impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let noun = if self.chunks.len() == 1 { "chunk" } else { "chunks" };
        let (sources, destinations) =
            (abridge(&self.sources, " + "), abridge(&self.destinations, ", "));
        write!(f, "{noun} {}: {sources} -> {destinations}", abridge(&self.chunks, ", "))
    }
}

/// Joins `items`, and leaves out the middle of a long list.
fn abridge(items: &[impl fmt::Display], separator: &str) -> String {
    let join =
        |items: &[_]| items.iter().map(ToString::to_string).collect::<Vec<_>>().join(separator);
    match items {
        [first @ .., last] if items.len() > 8 => {
            format!("{}{separator}…{separator}{last} ({} in all)", join(&first[..3]), items.len())
        }
        _ => join(items),
    }
}
