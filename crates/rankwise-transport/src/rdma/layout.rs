//! Where frames lie in pinned memory, and what is written with them.
//!
//! The memory is cut into *units*, of which a *room* is a run. The sender picks a room in its own
//! memory, and writes it to the same place in the receiver's, which frees rooms in any order.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use rankwise_platform::Span;

use super::port::{HcaPort, Pinned};
use crate::error::Result;
use crate::frame::{self, Window};
use crate::rights::Rights;
use crate::wire::Room;

/// The most pieces in a loan.
pub(super) const MOST_PIECES: usize = 64;
/// A loan of up to this many allocates nothing.
pub(super) const FEW: usize = 8;

/// The units that lanes may keep. They are a slot more than one lane's window.
pub(super) const GENERAL: Range<u8> = 0..80;
/// A slot's worth that no lane can keep, so that every frame gets through: the sender fills these
/// only to write them at once, and the receiver copies them out on arrival.
pub(super) const OVERFLOW: Range<u8> = 80..96;
/// These only the sender has. They stand in for memory that isn't registered.
pub(super) const STAGING: Range<u8> = 96..112;

/// A link's pinned memory.
pub(super) struct Memory {
    pub(super) area: Area,
    pub(super) inbox: Pinned,
    pub(super) outbox: Pinned,
}

impl Memory {
    pub(super) fn new(port: &HcaPort, slot_size: usize) -> Result<Self> {
        let area = Area::new(slot_size);
        let inbox = port.alloc(area.inbox_size(), Rights::Write)?;
        Ok(Self { area, inbox, outbox: port.alloc(area.outbox_size(), Rights::Local)? })
    }

    /// The first `len` bytes of the payload in a room of the inbox.
    pub(super) fn incoming(&self, room: Room, len: usize) -> Span {
        self.inbox.span(self.area.offset(room.first) + HEADER, len)
    }

    pub(super) fn outgoing(&self, room: Room, len: usize) -> Span {
        self.outbox.span(self.area.offset(room.first) + HEADER, len)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Area {
    pub(super) slot_size: usize,
    /// The payload that a unit holds beside a header. It is what a short message costs in credit.
    unit: usize,
}

impl Area {
    pub(super) fn new(slot_size: usize) -> Self {
        Self { slot_size, unit: Window::of(slot_size).cost(0) as usize }
    }

    pub(super) fn inbox_size(self) -> usize {
        self.offset(OVERFLOW.end)
    }

    pub(super) fn outbox_size(self) -> usize {
        self.offset(STAGING.end)
    }

    pub(super) fn offset(self, unit: u8) -> usize {
        usize::from(unit) * (HEADER + self.unit)
    }

    /// How many units a payload takes that is no longer than a slot.
    pub(super) fn units(self, len: usize) -> u8 {
        len.div_ceil(self.unit).max(1) as u8
    }
}

/// The units that are in use, a bit for each.
#[derive(Default)]
pub(super) struct Units(u128);

fn mask(room: Room) -> u128 {
    ((1 << room.count) - 1) << room.first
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
    /// Whatever the kind, its length gives the room's size.
    pub(super) frame: [u8; frame::HEADER],
    /// In a loan, the attempt on whose queue pair its keys are good. In what refers to a loan, that
    /// one's number among all that its sender has written.
    pub(super) subject: u64,
    /// The first unit of each room that the writer has freed since it last said so.
    pub(super) freed: [u32; 3],
    pub(super) kind: u16,
    /// In a loan, the number of [`Piece`]s that stand in place of the payload.
    pub(super) pieces: u16,
}

pub(super) const HEADER: usize = size_of::<Header>();

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Frame,
    Loan,
    /// The bytes of a loan whose queue pair is gone.
    Refill,
    /// A loan is over, and has been read.
    Returned,
    /// It is over, and never will be.
    Refused,
    /// It is to be passed over, since a put before it has failed.
    Void,
}

impl Header {
    pub(super) fn new(kind: Kind, frame: [u8; frame::HEADER], subject: u64) -> Self {
        Self { frame, subject, kind: kind as u16, ..Self::zeroed() }
    }

    pub(super) fn kind(&self) -> Option<Kind> {
        use Kind::*;
        [Frame, Loan, Refill, Returned, Refused, Void].get(usize::from(self.kind)).copied()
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
    pub(super) len: u32,
    pub(super) key: u32,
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
    fn one_lanes_window_fits_among_short_frames_and_rooms_are_freed_in_any_order() {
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
    fn the_longest_message_fits_the_overflow_at_each_slot_size() {
        for area in (12..=23).map(|power| Area::new(1 << power)) {
            assert_eq!(usize::from(area.units(area.slot_size)), OVERFLOW.len());
            assert!(area.offset(OVERFLOW.start) + HEADER + area.slot_size <= area.inbox_size());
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
