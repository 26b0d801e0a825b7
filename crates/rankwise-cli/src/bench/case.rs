//! One row of the table, and what each collective should do with its data.
//!
//! Buffers are made of *blocks* of `count` elements: one block, or one for each rank.

use rankwise::Collective::*;
use rankwise::Op;

use super::element::ElementType;
use super::subject::Subject;
use crate::size;

#[derive(Clone, Copy)]
pub(super) struct Case {
    pub(super) subject: Subject,
    pub(super) ranks: usize,
    pub(super) ty: &'static ElementType,
    pub(super) op: Option<Op>,
    pub(super) root: Option<usize>,
    /// The elements in a block.
    pub(super) count: usize,
}

/// What a block holds.
#[derive(Clone, Copy)]
pub(super) enum Content {
    /// This block of this rank's input.
    Input { rank: usize, block: usize },
    /// The reduction of this block over the first `ranks` ranks.
    Reduced { ranks: usize, block: usize },
}

impl Case {
    /// The largest case like this one whose buffers fit in `bytes`.
    pub(super) fn with_bytes(self, bytes: usize) -> Self {
        Self { count: bytes / self.ty.size() / self.blocks(), ..self }
    }

    /// The size of the largest buffer on any rank.
    pub(super) fn bytes(&self) -> usize {
        self.block_bytes() * self.blocks()
    }

    pub(super) fn block_bytes(&self) -> usize {
        self.count * self.ty.size()
    }

    fn blocks(&self) -> usize {
        self.subject.collective().map_or(1, |collective| size::blocks(collective, self.ranks))
    }

    /// The bytes that the busiest rank must send or receive, over [`bytes`](Self::bytes).
    pub(super) fn bus_factor(&self) -> f64 {
        let others_share = (self.ranks - 1) as f64 / self.ranks as f64;
        match self.subject.collective() {
            Some(AllReduce) => 2.0 * others_share,
            Some(AllGather | ReduceScatter | AllToAll | Gather | Scatter) => others_share,
            _ => 1.0,
        }
    }

    /// The ranks before and after `rank`, in a ring.
    pub(super) fn neighbours(&self, rank: usize) -> [usize; 2] {
        [self.ranks - 1, 1].map(|step| (rank + step) % self.ranks)
    }

    /// The blocks that `rank` gives.
    pub(super) fn input(&self, rank: usize) -> Vec<Content> {
        let blocks = match self.subject.collective() {
            Some(Barrier) => 0,
            Some(Broadcast | Scatter) if self.root != Some(rank) => 0,
            Some(AllGather | Gather) => 1,
            _ => self.blocks(),
        };
        (0..blocks).map(|block| Content::Input { rank, block }).collect()
    }

    /// The blocks that `rank` should get.
    pub(super) fn output(&self, rank: usize) -> Vec<Content> {
        let root = self.root.unwrap_or_default();
        let from = |rank, block| Content::Input { rank, block };
        let reduced = |ranks, block| vec![Content::Reduced { ranks, block }];
        let Subject::Collective(collective) = self.subject else {
            return vec![from(self.neighbours(rank)[0], 0)];
        };
        match collective {
            Barrier => vec![],
            Reduce | Gather if rank != root => vec![],
            AllReduce | Reduce => reduced(self.ranks, 0),
            ReduceScatter => reduced(self.ranks, rank),
            Scan => reduced(rank + 1, 0),
            ExclusiveScan => reduced(rank, 0),
            Broadcast => vec![from(root, 0)],
            Scatter => vec![from(root, rank)],
            AllGather | Gather => (0..self.ranks).map(|peer| from(peer, 0)).collect(),
            AllToAll => (0..self.ranks).map(|peer| from(peer, rank)).collect(),
            other => unreachable!("{other} has no benchmark"),
        }
    }
}
