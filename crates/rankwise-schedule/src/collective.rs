use std::fmt;
use std::str::FromStr;

/// What a call does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Collective {
    /// Every rank gets the reduction of all vectors.
    AllReduce,
    /// The root gets the reduction of all vectors.
    Reduce,
    /// Every rank gets the root's vector.
    Broadcast,
    /// Every rank gets every rank's block.
    AllGather,
    /// Rank r gets the reduction of all ranks' blocks r.
    ReduceScatter,
    /// Every rank has a block for each rank.
    AllToAll,
    /// The root gets every rank's block.
    Gather,
    /// Rank r gets the root's block r.
    Scatter,
    /// Rank r gets the reduction of the vectors of ranks 0 to r.
    Scan,
    /// Rank r gets the reduction of the vectors of ranks 0 to r − 1.
    ExclusiveScan,
    /// No rank leaves before all have come. To a template it is the all-reduce of an empty vector,
    /// in which a rank may be counted twice.
    Barrier,
}

use Collective::*;

impl Collective {
    /// Each collective, in the order of the variants.
    pub const ALL: &[Self] = &[
        AllReduce,
        Reduce,
        Broadcast,
        AllGather,
        ReduceScatter,
        AllToAll,
        Gather,
        Scatter,
        Scan,
        ExclusiveScan,
        Barrier,
    ];

    /// Its name in settings and on the command line.
    pub fn name(self) -> &'static str {
        match self {
            AllReduce => "all_reduce",
            Reduce => "reduce",
            Broadcast => "broadcast",
            AllGather => "all_gather",
            ReduceScatter => "reduce_scatter",
            AllToAll => "all_to_all",
            Gather => "gather",
            Scatter => "scatter",
            Scan => "scan",
            ExclusiveScan => "exclusive_scan",
            Barrier => "barrier",
        }
    }

    /// Whether it takes an operator.
    #[inline]
    pub fn reduces(self) -> bool {
        matches!(self, AllReduce | Reduce | ReduceScatter | Scan | ExclusiveScan)
    }

    /// Whether it takes a root.
    #[inline]
    pub fn has_root(self) -> bool {
        matches!(self, Reduce | Broadcast | Gather | Scatter)
    }

    /// Whether it is one of the two scans.
    pub fn is_scan(self) -> bool {
        matches!(self, Scan | ExclusiveScan)
    }

    /// How many blocks its data has among `size` ranks: one vector, a block for each rank, or in an
    /// all-to-all the block `from * size + to` for each pair.
    #[inline]
    pub fn blocks(self, size: usize) -> usize {
        match self {
            AllGather | ReduceScatter | Gather | Scatter => size,
            AllToAll => size * size,
            AllReduce | Reduce | Broadcast | Scan | ExclusiveScan | Barrier => 1,
        }
    }
}

impl fmt::Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A name that no collective has.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a collective; they are {all}", all = names())]
pub struct UnknownCollective(String);

fn names() -> String {
    Collective::ALL.iter().map(|collective| collective.name()).collect::<Vec<_>>().join(", ")
}

/// Ignores case, and takes `all_reduce`, `all-reduce` and `allreduce` alike.
impl FromStr for Collective {
    type Err = UnknownCollective;

    fn from_str(text: &str) -> Result<Self, UnknownCollective> {
        let letters = |name: &str| name.trim().replace(['_', '-'], "").to_ascii_lowercase();
        let known = Self::ALL.iter().find(|known| letters(known.name()) == letters(text));
        known.copied().ok_or_else(|| UnknownCollective(text.to_owned()))
    }
}
