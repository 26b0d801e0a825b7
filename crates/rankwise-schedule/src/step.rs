//! The one kind of step.

use std::fmt;

use smallvec::SmallVec;

/// Where a step reads or writes its chunks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Place {
    /// This rank's working copy of the chunk. It starts as the input, if the rank has that chunk,
    /// and what it holds at the end is the output, if the rank wants it.
    Local,
    /// A further copy, for algorithms that need two values of a chunk at once. It starts empty.
    Spare(u8),
    /// The next message from that rank, or a message to it.
    Peer(usize),
}

use Place::{Local, Peer, Spare};

impl Place {
    /// The rank, if this is a peer.
    pub fn peer(self) -> Option<usize> {
        if let Peer(rank) = self { Some(rank) } else { None }
    }
}

/// For each of some chunks: the sources, reduced from left to right, go to each destination.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Step {
    pub(crate) chunks: SmallVec<[usize; 2]>,
    pub(crate) sources: SmallVec<[Place; 2]>,
    pub(crate) destinations: SmallVec<[Place; 2]>,
    /// The number of the [stage](crate::Steps::stage) that it is in.
    pub stage: usize,
}

impl Step {
    /// The chunks. They travel to or from a peer as one message, in this order.
    pub fn chunks(&self) -> &[usize] {
        &self.chunks
    }

    /// One source makes the step a copy.
    pub fn sources(&self) -> &[Place] {
        &self.sources
    }

    /// At least one.
    pub fn destinations(&self) -> &[Place] {
        &self.destinations
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Local => write!(f, "local"),
            Spare(number) => write!(f, "spare {number}"),
            Peer(rank) => write!(f, "rank {rank}"),
        }
    }
}

/// As in `chunk 3: rank 1 + local -> rank 0`.
impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let noun = if self.chunks.len() == 1 { "chunk" } else { "chunks" };
        let sources = abridge(&self.sources, " + ");
        let destinations = abridge(&self.destinations, ", ");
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
