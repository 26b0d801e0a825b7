//! Reaching a peer's memory without its help.

use rankwise_platform::{Process, SharedFile, Span};

use crate::error::Result;
use crate::rights::Rights;

/// How a channel can get at the peer's memory.
pub(crate) enum Reach<'a> {
    /// By mapping its shared heap, and perhaps by the kernel's copies between processes.
    Host(&'a SharedFile, Option<Process>),
    Direct(&'a mut dyn Direct),
    /// Only by asking it.
    Messages,
}

/// Reads and writes the peer's registered memory, in order with the channel's messages.
pub(crate) trait Direct {
    /// Takes as much of an access to `region` as there is room for, and returns how many bytes.
    ///
    /// # Safety
    /// The local bytes are readable, and for a get writable and unused, until
    /// [`settle`](Self::settle) gives `true` or the channel is cancelled or dropped.
    unsafe fn start(&mut self, access: Access, region: Target) -> Result<usize>;

    /// Whether all gets are complete, and all puts need nothing more of this rank.
    fn settle(&mut self) -> Result<bool>;

    /// Whether it starts no more accesses, ever: the peer has left the port that its keys are for.
    fn has_lapsed(&mut self) -> bool;
}

/// A put or a get of some bytes of a region.
#[derive(Clone, Copy, Debug)]
pub struct Access {
    /// Which of the two it is.
    pub direction: Direction,
    /// This rank's bytes.
    pub local: Span,
    /// Where the region's begin, in bytes.
    pub offset: usize,
}

impl Access {
    /// The same in pieces of at most `most` bytes.
    pub(crate) fn pieces(self, most: usize) -> impl Iterator<Item = Self> + Clone {
        (0..self.local.len).step_by(most).map(move |at| {
            let local = Span { len: most.min(self.local.len - at), ..self.local.skip(at) };
            Self { local, offset: self.offset + at, ..self }
        })
    }
}

/// The way that an [`Access`] goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// Into the region.
    Put,
    /// Out of it.
    Get,
}

impl Direction {
    /// What the owner must have granted.
    #[inline]
    pub(crate) fn rights(self) -> Rights {
        match self {
            Self::Put => Rights::Write,
            Self::Get => Rights::Read,
        }
    }
}

/// A place in a peer's registered memory.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(feature = "rdma"), expect(dead_code))]
pub(crate) struct Target {
    pub(crate) address: u64,
    pub(crate) key: u32,
}

#[cfg(feature = "rdma")]
impl Target {
    pub(crate) fn skip(self, bytes: usize) -> Self {
        Self { address: self.address.wrapping_add(bytes as u64), ..self }
    }
}
