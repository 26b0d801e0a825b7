//! Where frames lie in a link's pinned memory, and what is written with them.
//!
//! The memory is cut into *units*, of which a *room* is a run. The sender picks a room in its own
//! memory, and writes it to the same place in the receiver's, which frees rooms in any order.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use rankwise_platform::Span;
use smallvec::SmallVec;

use super::budget::Need;
use super::pins::Pinned;
use super::port::HcaPort;
use super::slabs::{Reserve, Slab, Slabs};
use crate::direct::Target;
use crate::error::Result;
use crate::frame;
use crate::progress::Signal;
use crate::registrar::Keys;
use crate::rights::Rights;
use crate::wire::Room;

/// The most pieces in a loan.
pub(super) const MOST_PIECES: usize = 64;
/// A loan of up to this many allocates nothing.
pub(super) const FEW: usize = 8;
/// The most queue pairs over which a loan is read: the link's first, and its stripes.
pub(super) const MOST_WAYS: usize = 8;

/// The payload that a unit holds beside a header.
const UNIT: usize = 1024;
/// The longest payload that travels in a room. A longer one is lent.
pub(super) const EAGER: usize = 8 * UNIT;
/// The units that lanes may keep.
pub(super) const GENERAL: Range<u8> = 0..80;
/// No lane can keep these, so that every frame gets through: the sender fills them only to write
/// them at once, and the receiver copies them out on arrival.
pub(super) const OVERFLOW: Range<u8> = 80..96;
/// The bytes of the inbox that a new stripe reads, into the same of its own. They make the largest packet.
pub(super) const TRIAL: Range<usize> = offset(OVERFLOW.end)..offset(OVERFLOW.end) + 4096;
/// What a link pins.
pub(super) const LINK_BYTES: usize = TRIAL.start + TRIAL.end;

pub(super) const fn offset(unit: u8) -> usize {
    unit as usize * (HEADER + UNIT)
}

/// How many units a payload takes that fits a room.
pub(super) fn units(len: usize) -> u8 {
    len.div_ceil(UNIT).max(1) as u8
}

/// A link's pinned memory, and that which it shares.
pub(super) struct Memory {
    pub(super) slot_size: usize,
    pub(super) inbox: Pinned,
    pub(super) outbox: Pinned,
    pub(super) slabs: Arc<Slabs>,
    /// The link's.
    signal: Arc<Signal>,
}

impl Memory {
    pub(super) fn new(
        home: &HcaPort,
        port: &HcaPort,
        slot_size: usize,
        signal: Arc<Signal>,
    ) -> Result<Self> {
        Ok(Self {
            slot_size,
            inbox: port.alloc(TRIAL.end, Rights::ReadWrite, Need::Reserved)?,
            outbox: port.alloc(TRIAL.start, Rights::Local, Need::Reserved)?,
            slabs: home.slabs(slot_size, port)?,
            signal,
        })
    }

    /// The inbox as the peer names it, on the port where it has `keys`.
    pub(super) fn inbox_with(&self, keys: Keys) -> Target {
        Target { address: self.inbox.span(0, 0).ptr.addr() as u64, key: keys.remote }
    }

    /// The first `len` bytes of the payload in a room of the inbox.
    pub(super) fn incoming(&self, room: Room, len: usize) -> Span {
        self.inbox.span(offset(room.first) + HEADER, len)
    }

    pub(super) fn outgoing(&self, room: Room, len: usize) -> Span {
        self.outbox.span(offset(room.first) + HEADER, len)
    }

    /// If there is none, the link is woken when there may be.
    pub(super) fn slab(&self, len: usize, port: &HcaPort, reserve: Reserve) -> Option<Slab> {
        self.slabs.take_or_wait(len, port, reserve, &self.signal)
    }
}

/// The units that are in use, a bit for each.
#[derive(Default)]
pub(super) struct Units(u128);

fn mask(room: Room) -> u128 {
    u128::MAX >> (128 - room.count) << room.first
}

impl Units {
    /// Single units come from the top, so that they don't part what longer rooms need.
    pub(super) fn take(&mut self, count: u8, within: Range<u8>) -> Option<Room> {
        let free = !self.0 & mask(Room { first: within.start, count: within.len() as u8 });
        let starts = (1..count).fold(free, |starts, unit| starts & free >> unit);
        let highest = starts.checked_ilog2()?;
        let first = if count == 1 { highest } else { starts.trailing_zeros() };
        let room = Room { first: first as u8, count };
        self.0 |= mask(room);
        Some(room)
    }

    /// Takes just this room. Returns whether it was free.
    pub(super) fn claim(&mut self, room: Room) -> bool {
        let was_free = self.0 & mask(room) == 0;
        self.0 |= mask(room);
        was_free
    }

    pub(super) fn give(&mut self, room: Room) {
        self.0 &= !mask(room);
    }

    pub(super) fn bits(&self) -> u128 {
        self.0
    }
}

/// Stands at the start of a room, and leaves the payload aligned to a cache line.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Header {
    pub(super) frame: [u8; frame::HEADER],
    /// In a loan and in what refers to one, the number of the frame that announces it.
    pub(super) subject: u64,
    /// The first unit of each room that the writer has freed since it last said so.
    pub(super) freed: [u32; 3],
    pub(super) kind: u8,
    /// The size of its room.
    pub(super) units: u8,
    /// Of the [`List`] that stands in place of a loan's payload.
    pub(super) pieces: u8,
    pub(super) ways: u8,
}

pub(super) const HEADER: usize = size_of::<Header>();

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Frame,
    /// A message that lies in memory of the sender's caller.
    Loan,
    /// A message that lies in a slab of the sender's, or will.
    Copy,
    /// A loan that could not be read has become such a copy, or has got its slab.
    Renewal,
    /// A loan of the caller's memory is over, and has been read.
    Returned,
    /// Any other is over.
    Refused,
    /// It is to be passed over, since a put before it has failed.
    Void,
}

impl Header {
    pub(super) fn new(kind: Kind, frame: [u8; frame::HEADER], subject: u64) -> Self {
        Self { frame, subject, kind: kind as u8, ..Self::zeroed() }
    }

    pub(super) fn kind(&self) -> Option<Kind> {
        use Kind::*;
        [Frame, Loan, Copy, Renewal, Returned, Refused, Void].get(usize::from(self.kind)).copied()
    }
}

pub(super) fn pack(units: u128) -> [u32; 3] {
    [0, 32, 64].map(|shift| (units >> shift) as u32)
}

pub(super) fn unpack(words: [u32; 3]) -> u128 {
    words.iter().rfold(0, |units, &word| units << 32 | u128::from(word))
}

/// A part of a loan, in the lender's memory.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Piece {
    pub(super) address: u64,
    pub(super) len: u64,
    /// By way.
    pub(super) keys: [u32; MOST_WAYS],
}

impl Piece {
    pub(super) fn of(span: Span) -> Self {
        Self { address: span.ptr.addr() as u64, len: span.len as u64, ..Self::zeroed() }
    }
}

/// Where a loan lies. With no pieces it can't be read, until it is renewed.
#[derive(Default)]
pub(super) struct List {
    pub(super) pieces: SmallVec<[Piece; FEW]>,
    /// A bit for each way that the pieces have keys for.
    pub(super) ways: u8,
    pub(super) is_copy: bool,
}

impl List {
    pub(super) fn len(&self) -> usize {
        self.pieces.iter().fold(0, |sum, piece| sum.saturating_add(piece.len as usize))
    }
}

/// The immediate value of a write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Immediate {
    /// The room that starts at this unit has been filled.
    Filled(u8),
    /// As [`Header::freed`], in a write of no bytes.
    Freed(u128),
}

/// The units that one immediate value can name. Its top byte says which these are.
const GROUP: u32 = 24;

impl Immediate {
    pub(super) fn filled(room: Room) -> u32 {
        room.first.into()
    }

    pub(super) fn freed(units: u128) -> impl Iterator<Item = u32> {
        (0..u32::from(OVERFLOW.end) / GROUP).filter_map(move |group| {
            let bits = (units >> (group * GROUP)) as u32 % (1 << GROUP);
            (bits != 0).then_some((group + 1) << GROUP | bits)
        })
    }

    pub(super) fn decode(value: u32) -> Self {
        let bits = u128::from(value % (1 << GROUP));
        match value >> GROUP {
            0 => Self::Filled(value as u8),
            group => Self::Freed(bits.unbounded_shl((group - 1) * GROUP)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_rooms_fit_among_short_ones_and_rooms_are_freed_in_any_order() {
        let mut units = Units::default();
        let mut take = |count| units.take(count, GENERAL);
        let long = [(); 4].map(|()| take(1).and(take(16)).unwrap());
        assert_eq!(long.map(|room| room.first), [0, 16, 32, 48]);
        assert_eq!(take(16), None);
        units.give(long[2]);
        assert_eq!(units.take(16, GENERAL), Some(long[2]));
        assert_eq!(units.take(16, OVERFLOW), Some(Room { first: 80, count: 16 }));
        assert_eq!(units.take(1, OVERFLOW), None);
    }

    #[test]
    fn the_longest_payload_and_the_longest_list_fit_the_overflow() {
        for len in [EAGER, MOST_PIECES * size_of::<Piece>()] {
            assert!(usize::from(units(len)) <= OVERFLOW.len());
            assert!(HEADER + len <= offset(units(len)));
        }
    }

    #[test]
    fn freed_units_survive_both_encodings() {
        for units in [0, 1, 1 << 23 | 1 << 24, 1 << 95, (1 << 96) - 1] {
            assert_eq!(unpack(pack(units)), units);
            let decode = |value| match Immediate::decode(value) {
                Immediate::Freed(units) => units,
                Immediate::Filled(_) => panic!("{value:#x} was taken for a frame"),
            };
            assert_eq!(Immediate::freed(units).map(decode).sum::<u128>(), units);
        }
    }
}
