//! The messages that have arrived and are not released, and the rooms that they lie in.
//!
//! A message stays in its room until its lane is done with it. But a frame in the overflow shows that
//! the peer is out of rooms, and then all messages whose addresses no lane has are copied out.

use std::collections::VecDeque;
use std::io;

use rankwise_platform::Span;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::layout::{
    FEW, GENERAL, HEADER, Header, Kind, MOST_PIECES, Memory, OVERFLOW, Piece, Units,
};
use crate::frame::{Body, Frame};
use crate::pool::Pool;
use crate::wire::{Input, Room};

/// Freed rooms ride on the next frame, unless they come to this many units before there is one.
const REPORT_DUE: u8 = GENERAL.end / 2;

/// A frame as it has landed: checked, and with its header out of the peer's reach.
pub(super) struct Landed {
    pub(super) number: u64,
    pub(super) room: Room,
    pub(super) header: Header,
    pub(super) kind: Kind,
    pub(super) frame: Frame,
    pub(super) len: usize,
}

pub(super) struct Held {
    lane: u32,
    pub(super) len: usize,
    place: Place,
    /// Whether its lane has its address.
    is_exposed: bool,
    pub(super) state: State,
}

enum Place {
    Room(Room),
    Heap(Vec<u8>),
    /// It is a loan whose room was needed.
    Nowhere,
}

pub(super) enum State {
    /// The payload is in its place.
    Here,
    /// It is a loan, which may be read over the queue pair of this attempt.
    Lent {
        attempt: u64,
        pieces: SmallVec<[Piece; FEW]>,
    },
    Reading {
        is_withdrawn: bool,
        is_recycled: bool,
    },
    /// It is a loan whose queue pair is gone. The lender sends its bytes, or closes its lane.
    Orphaned,
    /// It has been read into memory of the lane's caller.
    Delivered,
    Withdrawn,
}

/// A loan that is over, which the lender has to hear.
pub(super) struct Return {
    pub(super) number: u64,
    /// The lane that has read it, if it has.
    pub(super) reader: Option<u32>,
}

pub(super) struct Inbox {
    /// By the number of its frame.
    held: FxHashMap<u64, Held>,
    rooms: Rooms,
    pub(super) received: u64,
    pub(super) returns: Vec<Return>,
}

#[derive(Default)]
struct Rooms {
    taken: Units,
    /// The first units of those that are free, and that the peer has not been told of.
    freed: u128,
    freed_units: u8,
}

impl Rooms {
    fn free(&mut self, room: Room) {
        self.taken.give(room);
        self.freed |= 1 << room.first;
        // The peer may be waiting for the overflow.
        let weight = if room.first >= OVERFLOW.start { REPORT_DUE } else { room.count };
        self.freed_units = self.freed_units.saturating_add(weight);
    }

    fn vacate(&mut self, place: Place, pool: &mut Pool) {
        match place {
            Place::Room(room) => self.free(room),
            Place::Heap(buffer) => pool.give(buffer),
            Place::Nowhere => {}
        }
    }
}

impl Held {
    pub(super) fn room(&self) -> Option<Room> {
        if let Place::Room(room) = self.place { Some(room) } else { None }
    }

    /// Its payload, if that is here.
    pub(super) fn bytes(&self, memory: &Memory) -> Option<Span> {
        match (&self.state, &self.place) {
            (State::Here, &Place::Room(room)) => Some(memory.incoming(room, self.len)),
            (State::Here, Place::Heap(buffer)) => Some(Span::of(&buffer[..self.len])),
            _ => None,
        }
    }

    /// The same, after which it isn't moved.
    pub(super) fn expose(&mut self, memory: &Memory) -> Option<*const u8> {
        let bytes = self.bytes(memory)?;
        self.is_exposed = true;
        Some(bytes.ptr.cast_const())
    }

    /// Makes a copy of `bytes` its payload.
    ///
    /// # Safety
    /// They are readable.
    unsafe fn fill(&mut self, bytes: Span, rooms: &mut Rooms, pool: &mut Pool) -> io::Result<()> {
        let mut buffer = pool.take(self.len)?;
        // SAFETY: the caller vouches for the bytes.
        unsafe { bytes.scatter(&[Span::of_mut(&mut buffer[..self.len])]) };
        rooms.vacate(std::mem::replace(&mut self.place, Place::Heap(buffer)), pool);
        self.state = State::Here;
        Ok(())
    }
}

impl Inbox {
    pub(super) fn new() -> Self {
        let rooms = usize::from(OVERFLOW.end);
        Self {
            held: FxHashMap::with_capacity_and_hasher(2 * rooms, Default::default()),
            rooms: Rooms::default(),
            received: 0,
            returns: Vec::with_capacity(rooms),
        }
    }

    pub(super) fn get(&mut self, number: u64) -> &mut Held {
        self.held.get_mut(&number).expect("a message is held until it is recycled")
    }

    pub(super) fn is_report_due(&self) -> bool {
        self.rooms.freed_units >= REPORT_DUE
    }

    /// The first units of the rooms that have been freed since the last call.
    pub(super) fn take_freed(&mut self) -> u128 {
        self.rooms.freed_units = 0;
        std::mem::take(&mut self.rooms.freed)
    }

    /// All units that are still taken, for a peer that may have missed what was freed.
    pub(super) fn take_stock(&mut self) -> u128 {
        self.take_freed();
        self.rooms.taken.bits()
    }

    /// Reads the header of the room that the peer has filled at `first`.
    pub(super) fn land(&mut self, first: u8, memory: &Memory) -> Option<Landed> {
        let Memory { area, inbox, .. } = memory;
        if first >= OVERFLOW.end {
            return None;
        }
        let start = inbox.span(area.offset(first), HEADER);
        // SAFETY: each unit has room for a header, and the completion says that it has landed.
        let header = unsafe { start.ptr.cast::<Header>().read_unaligned() };
        let frame = Frame::decode(header.frame);
        let len = if let Body::Message(_, len) = frame.body { len } else { 0 };
        let room = Room { first, count: area.units(len.min(area.slot_size)) };
        let fits = len <= area.slot_size && first + room.count <= OVERFLOW.end;
        let kind = header.kind().filter(|_| fits && self.rooms.taken.claim(room))?;
        self.received += 1;
        Some(Landed { number: self.received - 1, room, header, kind, frame, len })
    }

    pub(super) fn free(&mut self, room: Room) {
        self.rooms.free(room);
    }

    /// Keeps a message or a loan. Returns whether it is sound.
    pub(super) fn hold(&mut self, landed: &Landed, memory: &Memory) -> bool {
        let &Landed { number, room, header, kind, frame, len } = landed;
        let mut state = State::Here;
        if kind == Kind::Loan {
            let count = usize::from(header.pieces);
            if count > MOST_PIECES || count * size_of::<Piece>() > len {
                return false;
            }
            let list = memory.incoming(room, len).ptr.cast::<Piece>();
            // SAFETY: the list lies within the room.
            let read = |index| unsafe { list.add(index).read_unaligned() };
            let pieces: SmallVec<_> = (0..count).map(read).collect();
            if pieces.iter().map(|piece: &Piece| piece.len as usize).sum::<usize>() != len {
                return false;
            }
            state = State::Lent { attempt: header.subject, pieces };
        }
        let place = Place::Room(room);
        self.held.insert(number, Held { lane: frame.to, len, place, is_exposed: false, state });
        true
    }

    /// Frees the rooms of all messages that can be moved. Gives the bytes that it has copied.
    pub(super) fn evict(&mut self, memory: &Memory, pool: &mut Pool) -> io::Result<usize> {
        let mut copied = 0;
        for held in self.held.values_mut() {
            if held.room().is_none() || held.is_exposed {
                continue;
            } else if let Some(bytes) = held.bytes(memory) {
                // SAFETY: the room is ours until it is freed.
                unsafe { held.fill(bytes, &mut self.rooms, pool)? };
                copied += held.len;
            } else if !matches!(held.state, State::Reading { .. }) {
                self.rooms.vacate(std::mem::replace(&mut held.place, Place::Nowhere), pool);
            }
        }
        Ok(copied)
    }

    /// Takes the bytes of a loan that could not be read. Gives its lane, if it was still wanted.
    pub(super) fn refill(
        &mut self,
        landed: &Landed,
        memory: &Memory,
        pool: &mut Pool,
    ) -> io::Result<Option<u32>> {
        let is_wanted = |held: &&mut Held| {
            held.len == landed.len && matches!(held.state, State::Lent { .. } | State::Orphaned)
        };
        let Some(held) = self.held.get_mut(&landed.header.subject).filter(is_wanted) else {
            return Ok(None);
        };
        // SAFETY: the room is ours until it is freed.
        unsafe { held.fill(memory.incoming(landed.room, landed.len), &mut self.rooms, pool)? };
        Ok(Some(held.lane))
    }

    /// One end of `lane` has closed. What is read of its loans from here on is worthless.
    pub(super) fn withdraw(&mut self, lane: u32) {
        for (&number, held) in self.held.iter_mut().filter(|it| it.1.lane == lane) {
            match &mut held.state {
                State::Lent { .. } | State::Orphaned => {
                    held.state = State::Withdrawn;
                    self.returns.push(Return { number, reader: None });
                }
                State::Reading { is_withdrawn, .. } => *is_withdrawn = true,
                State::Here | State::Delivered | State::Withdrawn => {}
            }
        }
    }

    /// The reads of loan `number` are over, and have left it in the state `outcome`. If its bytes
    /// went to `staged`, they are copied.
    ///
    /// # Safety
    /// `staged` is readable.
    pub(super) unsafe fn end_read(
        &mut self,
        number: u64,
        outcome: State,
        staged: Option<Span>,
        pool: &mut Pool,
        events: &mut VecDeque<Input>,
    ) -> io::Result<()> {
        let held = self.held.get_mut(&number).expect("it is held while it is read");
        let State::Reading { is_withdrawn, is_recycled } = held.state else {
            unreachable!("a loan has one read at a time");
        };
        events.push_back(Input::Ready(held.lane));
        if is_withdrawn || is_recycled {
            held.state = State::Withdrawn;
            self.returns.push(Return { number, reader: None });
        } else if matches!(outcome, State::Orphaned) {
            held.state = outcome;
        } else {
            held.state = State::Orphaned;
            if let Some(bytes) = staged {
                // SAFETY: the caller vouches for them.
                unsafe { held.fill(bytes, &mut self.rooms, pool)? };
            }
            held.state = outcome;
            self.returns.push(Return { number, reader: Some(held.lane) });
        }
        if is_recycled {
            self.recycle(number, pool);
        }
        Ok(())
    }

    pub(super) fn recycle(&mut self, number: u64, pool: &mut Pool) {
        // The NIC may still write to its room.
        if let State::Reading { is_recycled, .. } = &mut self.get(number).state {
            *is_recycled = true;
        } else if let Some(held) = self.held.remove(&number) {
            if matches!(held.state, State::Lent { .. } | State::Orphaned) {
                self.returns.push(Return { number, reader: None });
            }
            self.rooms.vacate(held.place, pool);
        }
    }
}
