use std::iter::StepBy;
use std::ops::Range;
use std::ptr;

use rankwise_topology::Topology;

use crate::Collective::{self, *};

/// What a template is asked to do. It is the same on all ranks, and says nothing of lengths.
#[derive(Clone, Copy, Debug)]
pub struct Task<'a> {
    collective: Collective,
    size: usize,
    root: usize,
    topology: Option<&'a Topology>,
}

impl<'a> Task<'a> {
    /// A collective among all ranks of `topology`, with rank 0 as its root.
    pub fn new(collective: Collective, topology: &'a Topology) -> Self {
        Self { topology: Some(topology), ..Self::flat(collective, topology.size()) }
    }

    /// A collective among `size` ranks that are all alike, such as one level of a hierarchy.
    pub fn flat(collective: Collective, size: usize) -> Self {
        Self { collective, size, root: 0, topology: None }
    }

    /// The same with another root.
    pub fn with_root(self, root: usize) -> Self {
        Self { root, ..self }
    }

    /// The collective.
    pub fn collective(&self) -> Collective {
        self.collective
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The root, or 0 if the collective has none.
    pub fn root(&self) -> usize {
        self.root
    }

    /// Where the ranks sit, unless the task is flat.
    pub fn topology(&self) -> Option<&'a Topology> {
        self.topology
    }

    /// The block that `from` has for `to` in an all-to-all.
    pub fn pair(&self, from: usize, to: usize) -> usize {
        from * self.size + to
    }

    /// Whether `rank`'s input has `block`.
    pub(crate) fn provides(&self, rank: usize, block: usize) -> bool {
        match self.collective {
            Broadcast | Scatter => rank == self.root,
            AllGather | Gather => rank == block,
            AllToAll => rank == block / self.size,
            AllReduce | Reduce | ReduceScatter | Scan | ExclusiveScan | Barrier => true,
        }
    }

    /// The blocks of `rank`'s output, in order.
    pub(crate) fn wanted_by(&self, rank: usize) -> StepBy<Range<usize>> {
        let (blocks, stride) = self.output_of(rank);
        blocks.step_by(stride)
    }

    /// Whether `rank`'s output has `block`.
    pub(crate) fn wants(&self, rank: usize, block: usize) -> bool {
        let (blocks, stride) = self.output_of(rank);
        blocks.contains(&block) && (block - blocks.start).is_multiple_of(stride)
    }

    fn output_of(&self, rank: usize) -> (Range<usize>, usize) {
        let all = 0..self.collective.blocks(self.size);
        match self.collective {
            Reduce | Gather if rank != self.root => (0..0, 1),
            ExclusiveScan if rank == 0 => (0..0, 1),
            ReduceScatter | Scatter => (rank..rank + 1, 1),
            AllToAll => (rank..all.end, self.size),
            _ => (all, 1),
        }
    }

    /// Whether it is the very same, down to the topology's address.
    pub(crate) fn is(&self, other: &Self) -> bool {
        let key = |it: &Self| (it.collective, it.size, it.root, it.topology.map(ptr::from_ref));
        key(self) == key(other)
    }

    /// The block of the input whose memory the output's `block` takes in a call in place.
    pub(crate) fn displaced_by(&self, block: usize) -> usize {
        match self.collective {
            AllToAll => self.pair(block % self.size, block / self.size),
            _ => block,
        }
    }
}
