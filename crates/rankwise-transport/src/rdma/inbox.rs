//! The messages that have arrived and are not released, and where they lie.
//!
//! A short message stays in its room until its lane is done with it. But a frame in the overflow shows
//! that the peer is out of rooms, and then all messages whose addresses no lane has are copied out. A
//! loan gives its room back at once.

use std::collections::VecDeque;
use std::io;

use rankwise_platform::Span;
use rustc_hash::FxHashMap;

use super::layout::{
    self, EAGER, GENERAL, HEADER, Header, Kind, List, MOST_PIECES, Memory, OVERFLOW, Piece, Units,
};
use super::port::HcaPort;
use super::reads::Destination;
use super::slabs::Slab;
use crate::frame::{Body, Frame};
use crate::pool::Pool;
use crate::wire::Room;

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
    pub(super) lane: u32,
    pub(super) len: usize,
    /// Whether its lane has its address.
    is_exposed: bool,
    /// Whether it is lent from a slab. Then its sender's lane may have gone on, or closed.
    pub(super) is_copy: bool,
    pub(super) state: State,
}

pub(super) enum Place {
    Room(Room),
    Slab(Slab),
    Heap(Vec<u8>),
}

pub(super) enum State {
    Here(Place),
    /// It is a loan, and has a list.
    Lent {
        is_wanted: bool,
    },
    Reading {
        is_withdrawn: bool,
        is_recycled: bool,
    },
    /// It is a loan that can't be read. The lender renews it, or closes its lane.
    Orphaned,
    /// It has been read into memory of the lane's caller.
    Delivered,
    Withdrawn,
}

/// A loan that is over, which the lender has to hear.
pub(super) struct Return {
    pub(super) number: u64,
    /// The lane that has read it, if a lane of the lender's waits for that.
    pub(super) reader: Option<u32>,
}

pub(super) struct Inbox {
    /// By the number of its frame.
    held: FxHashMap<u64, Held>,
    /// Of those that are lent, each with the number of the frame that it came in.
    lists: FxHashMap<u64, (u64, List)>,
    /// The loans that are to be read into slabs.
    wanted: VecDeque<u64>,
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

    fn vacate(&mut self, state: State, pool: &mut Pool) {
        match state {
            State::Here(Place::Room(room)) => self.free(room),
            State::Here(Place::Heap(buffer)) => pool.give(buffer),
            _ => {}
        }
    }
}

impl Held {
    /// Its payload, if that is here.
    pub(super) fn bytes(&self, memory: &Memory) -> Option<Span> {
        match &self.state {
            State::Here(Place::Room(room)) => Some(memory.incoming(*room, self.len)),
            State::Here(Place::Slab(slab)) => Some(slab.span),
            State::Here(Place::Heap(buffer)) => Some(Span::of(&buffer[..self.len])),
            _ => None,
        }
    }

    /// The same, after which it isn't moved.
    pub(super) fn expose(&mut self, memory: &Memory) -> Option<*const u8> {
        let bytes = self.bytes(memory)?;
        self.is_exposed = true;
        Some(bytes.ptr.cast_const())
    }
}

/// # Safety
/// `bytes` are readable.
unsafe fn copy_out(bytes: Span, port: &HcaPort, pool: &mut Pool) -> io::Result<State> {
    let mut buffer = pool.take(bytes.len)?;
    // SAFETY: the caller vouches for the bytes.
    port.count_copy(unsafe { bytes.scatter(&[Span::of_mut(&mut buffer[..bytes.len])]) });
    Ok(State::Here(Place::Heap(buffer)))
}

impl Landed {
    /// That of a loan of `len` bytes, if it is sound.
    fn list(&self, len: usize, memory: &Memory) -> Option<List> {
        let count = usize::from(self.header.pieces);
        let bytes = count * size_of::<Piece>();
        if count > MOST_PIECES || layout::units(bytes) > self.room.count {
            return None;
        }
        let start = memory.incoming(self.room, bytes).ptr.cast::<Piece>();
        // SAFETY: the list lies within the room.
        let pieces = (0..count).map(|index| unsafe { start.add(index).read_unaligned() }).collect();
        let list = List { pieces, ways: self.header.ways, is_copy: self.kind != Kind::Loan };
        (len > 0 && (count == 0 || list.len() == len)).then_some(list)
    }
}

impl Inbox {
    pub(super) fn new() -> Self {
        let rooms = usize::from(OVERFLOW.end);
        Self {
            held: FxHashMap::with_capacity_and_hasher(2 * rooms, Default::default()),
            lists: FxHashMap::with_capacity_and_hasher(32, Default::default()),
            wanted: VecDeque::with_capacity(rooms),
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
        if first >= OVERFLOW.end {
            return None;
        }
        let start = memory.inbox.span(layout::offset(first), HEADER);
        // SAFETY: each unit has room for a header, and the completion says that it has landed.
        let header = unsafe { start.ptr.cast::<Header>().read_unaligned() };
        let frame = Frame::decode(header.frame);
        let len = if let Body::Message(_, len) = frame.body { len } else { 0 };
        let room = Room { first, count: header.units };
        let kind = header.kind()?;
        let fits = len <= memory.slot_size
            && (1..=OVERFLOW.end - first).contains(&room.count)
            && (kind != Kind::Frame || (len <= EAGER && layout::units(len) <= room.count));
        if !fits || !self.rooms.taken.claim(room) {
            return None;
        }
        self.received += 1;
        Some(Landed { number: self.received - 1, room, header, kind, frame, len })
    }

    pub(super) fn free(&mut self, room: Room) {
        self.rooms.free(room);
    }

    /// Keeps a message or a loan, if it is sound.
    pub(super) fn hold(&mut self, landed: &Landed, memory: &Memory) -> Option<()> {
        let &Landed { number, room, kind, frame, len, .. } = landed;
        let state = State::Here(Place::Room(room));
        let mut held = Held { lane: frame.to, len, is_exposed: false, is_copy: false, state };
        if kind == Kind::Frame {
            self.held.insert(number, held);
            return Some(());
        }
        let list = landed.list(len, memory)?;
        self.rooms.free(room);
        held.state = State::Orphaned;
        self.held.insert(number, held);
        self.lend(number, number, list);
        Some(())
    }

    /// Takes the new list of a loan, if that is sound or no longer needed.
    pub(super) fn renew(&mut self, landed: &Landed, memory: &Memory) -> Option<()> {
        let number = landed.header.subject;
        if let Some(&Held { len, state: State::Orphaned, .. }) = self.held.get(&number) {
            self.lend(number, landed.number, landed.list(len, memory)?);
        }
        Some(())
    }

    fn lend(&mut self, number: u64, listed: u64, list: List) {
        let is_copy = list.is_copy;
        self.get(number).is_copy = is_copy;
        if !list.pieces.is_empty() {
            self.get(number).state = State::Lent { is_wanted: false };
            self.lists.insert(number, (listed, list));
            if is_copy {
                self.want(number);
            }
        }
    }

    /// Has a loan read into a slab, unless it is on its way or can't be.
    pub(super) fn want(&mut self, number: u64) {
        if let State::Lent { is_wanted: is_wanted @ false } = &mut self.get(number).state {
            *is_wanted = true;
            self.wanted.push_back(number);
        }
    }

    /// The oldest loan that waits for a slab.
    pub(super) fn next_wanted(&mut self) -> Option<u64> {
        while self.wanted.pop_front_if(|number| !self.lists.contains_key(number)).is_some() {}
        self.wanted.front().copied()
    }

    /// Gives the list of a loan that has one, and the number of the frame that it came in.
    pub(super) fn begin_read(&mut self, number: u64) -> (u64, List) {
        self.get(number).state = State::Reading { is_withdrawn: false, is_recycled: false };
        self.lists.remove(&number).expect("a loan that can be read has a list")
    }

    /// The reads of loan `number` are over. They have filled `destination`, or been given up. Gives
    /// its lane.
    pub(super) fn end_read(
        &mut self,
        number: u64,
        destination: Option<Destination>,
        port: &HcaPort,
        pool: &mut Pool,
    ) -> io::Result<u32> {
        let held = self.held.get_mut(&number).expect("it is held while it is read");
        let State::Reading { is_withdrawn, is_recycled } = held.state else {
            unreachable!("a loan has one read at a time");
        };
        let lane = held.lane;
        held.state = State::Orphaned;
        if is_withdrawn || is_recycled {
            held.state = State::Withdrawn;
            self.returns.push(Return { number, reader: None });
        } else if let Some(destination) = destination {
            held.state = match destination {
                Destination::Callers(_) => State::Delivered,
                Destination::Slab(slab) if slab.may_be_kept() => State::Here(Place::Slab(slab)),
                // SAFETY: the read has filled it.
                Destination::Slab(slab) => unsafe { copy_out(slab.span, port, pool)? },
            };
            self.returns.push(Return { number, reader: (!held.is_copy).then_some(lane) });
        }
        if is_recycled {
            self.recycle(number, pool);
        }
        Ok(lane)
    }

    /// The queue pair has ended, and with it all lists' keys.
    pub(super) fn orphan_all(&mut self) {
        for (number, _) in self.lists.drain() {
            self.held.entry(number).and_modify(|held| held.state = State::Orphaned);
        }
        self.wanted.clear();
    }

    /// Frees the rooms of all messages that can be moved.
    pub(super) fn evict(
        &mut self,
        memory: &Memory,
        port: &HcaPort,
        pool: &mut Pool,
    ) -> io::Result<()> {
        for held in self.held.values_mut().filter(|held| !held.is_exposed) {
            if let State::Here(Place::Room(room)) = held.state {
                // SAFETY: the room is ours until it is freed.
                held.state = unsafe { copy_out(memory.incoming(room, held.len), port, pool)? };
                self.rooms.free(room);
            }
        }
        Ok(())
    }

    /// One end of `lane` has closed. What is read of its caller's memory from here on is worthless.
    pub(super) fn withdraw(&mut self, lane: u32) {
        for (&number, held) in self.held.iter_mut().filter(|it| it.1.lane == lane && !it.1.is_copy)
        {
            match &mut held.state {
                State::Lent { .. } | State::Orphaned => {
                    held.state = State::Withdrawn;
                    self.lists.remove(&number);
                    self.returns.push(Return { number, reader: None });
                }
                State::Reading { is_withdrawn, .. } => *is_withdrawn = true,
                State::Here(_) | State::Delivered | State::Withdrawn => {}
            }
        }
    }

    pub(super) fn recycle(&mut self, number: u64, pool: &mut Pool) {
        // The peer keeps its memory until the NIC is done with it.
        if let State::Reading { is_recycled, .. } = &mut self.get(number).state {
            *is_recycled = true;
        } else if let Some(held) = self.held.remove(&number) {
            if matches!(held.state, State::Lent { .. } | State::Orphaned) {
                self.lists.remove(&number);
                self.returns.push(Return { number, reader: None });
            }
            self.rooms.vacate(held.state, pool);
        }
    }
}
