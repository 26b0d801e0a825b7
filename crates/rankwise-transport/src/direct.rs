//! Reaching a peer's memory without its help.

use rankwise_platform::{SharedFile, Span};

use crate::error::Result;

/// How a channel can get at the peer's memory.
pub(crate) enum Reach<'a> {
    /// By mapping its shared heap.
    Heap(&'a SharedFile),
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
pub(crate) struct Access {
    pub(crate) direction: Direction,
    pub(crate) local: Span,
    pub(crate) offset: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    Put,
    Get,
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
