//! Where in shared memory a message lies.

use std::io;
use std::ops::Deref;

use rankwise_platform::{Access, Bell, Mapping, SharedFile, Span};

use super::ring::{INLINE, Ring};

/// Messages too long for a cell that may be under way.
pub(super) const SLOTS: u32 = if cfg!(loom) { 2 } else { 4 };
/// A loan lists its pieces in its cell, after their number.
pub(super) const MOST_PIECES: usize = INLINE / size_of::<Span>() - 1;

/// How a message travels. It takes the low three bits of a header's descriptor.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Way {
    Cell,
    /// At the start of its slot.
    Slot,
    /// At another place in its slot each time round. Lines that have left the reader's own cache
    /// are much quicker to write again, if the reader has a core of its own.
    Roaming,
    /// The cell lists offsets in the sender's heap.
    Mapped,
    /// The cell lists addresses in the sender's process.
    Pulled,
}

/// A ring and its slots.
pub(super) struct RingMemory {
    mapping: Mapping,
    pub(super) slot_size: usize,
}

impl RingMemory {
    /// In the middle of a page, since large buffers start near the start of one. A processor makes
    /// a load wait for a recent store to the same place in another page.
    const FIRST_SLOT: usize = size_of::<Ring>().next_multiple_of(4096) + 2048;

    pub(super) fn size(slot_size: usize) -> usize {
        Self::FIRST_SLOT + SLOTS as usize * slot_size
    }

    pub(super) fn map(file: &SharedFile, slot_size: usize) -> io::Result<Self> {
        Ok(Self { mapping: file.map(Self::size(slot_size), Access::Write)?, slot_size })
    }

    /// Where message `number` lies, in its slot, if it has `len` bytes and travels in that `way`.
    pub(super) fn slot(&self, number: u32, way: Way, len: usize) -> *mut u8 {
        let step = if way == Way::Roaming { len.next_power_of_two() } else { 0 };
        let within = ((number / SLOTS) as usize * step) & (self.slot_size - 1);
        let offset = Self::FIRST_SLOT + (number % SLOTS) as usize * self.slot_size + within;
        self.mapping.base().wrapping_add(offset)
    }

    /// The list of a loan: a span whose length is the number of pieces, and then the pieces. A
    /// list of one piece fits in the flag's line.
    pub(super) fn list(&self, number: u32) -> *mut Span {
        self.inline(number, 0).cast()
    }
}

impl Deref for RingMemory {
    type Target = Ring;

    #[inline]
    fn deref(&self) -> &Ring {
        // SAFETY: the mapping is aligned and long enough, any bytes are a valid ring, and all of a
        // ring's fields may change behind a shared reference.
        unsafe { &*self.mapping.base().cast() }
    }
}

/// What the peer has shared with this lane.
pub(super) struct PeerMemory {
    pub(super) ring: RingMemory,
    pub(super) heap: Mapping,
    pub(super) bell: Bell,
}
