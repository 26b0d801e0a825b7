//! Frames on their way to the peer's rooms.
//!
//! Frames are numbered from 0, and written in that order.

use std::collections::VecDeque;

use rankwise_platform::Span;
use rankwise_platform::verbs::Verb;

use super::layout::{
    self, GENERAL, HEADER, Header, Immediate, Kind, List, Memory, OVERFLOW, Units,
};
use super::work_queue::WorkQueue;
use crate::error::Result;
use crate::frame;
use crate::pool::Pool;
use crate::wire::{Buffer, Room};

/// The error is what the peer has done wrong.
type Offence = std::result::Result<(), &'static str>;

pub(super) struct Outgoing {
    pub(super) header: Header,
    /// The lane that waits for it to leave.
    pub(super) lane: Option<u32>,
    /// The bytes that follow the header.
    pub(super) len: usize,
    pub(super) buffer: Buffer,
}

impl Outgoing {
    /// A frame of the link's own, about loan `number`.
    pub(super) fn notice(kind: Kind, number: u64) -> Self {
        let header = Header::new(kind, [0; frame::HEADER], number);
        Self { header, lane: None, len: 0, buffer: Buffer::None }
    }

    fn has_list(&self) -> bool {
        matches!(self.header.kind(), Some(Kind::Loan | Kind::Copy | Kind::Renewal))
    }
}

pub(super) struct Outbox {
    pub(super) units: Units,
    /// Those that wait for a room or a queue pair, with their numbers.
    waiting: VecDeque<(u64, Outgoing)>,
    /// By first unit, those that are written and whose rooms the peer has not freed.
    written: Box<[Option<(u64, Outgoing)>]>,
    /// The request and the number of each frame that isn't known to have arrived.
    unconfirmed: VecDeque<(u64, u64)>,
    end: u64,
    arrived: u64,
}

impl Outbox {
    pub(super) fn new() -> Self {
        let rooms = usize::from(OVERFLOW.end);
        Self {
            units: Units::default(),
            waiting: VecDeque::with_capacity(rooms),
            written: (0..rooms).map(|_| None).collect(),
            unconfirmed: VecDeque::with_capacity(rooms),
            end: 0,
            arrived: 0,
        }
    }

    /// The number of the next frame to be added.
    pub(super) fn end(&self) -> u64 {
        self.end
    }

    /// That of the next to be written.
    pub(super) fn position(&self) -> u64 {
        self.waiting.front().map_or(self.end, |next| next.0)
    }

    pub(super) fn is_backlogged(&self) -> bool {
        !self.waiting.is_empty()
    }

    pub(super) fn queued_lanes(&self) -> impl Iterator<Item = u32> {
        self.waiting.iter().filter_map(|(_, frame)| frame.lane)
    }

    /// Gives its number.
    pub(super) fn add(&mut self, frame: Outgoing) -> u64 {
        self.waiting.push_back((self.end, frame));
        self.end += 1;
        self.end - 1
    }

    /// Writes the frames for which there are rooms, and returns whether there were any. The first
    /// carries what `take_freed` gives. `list_of` tells where a loan lies, as of now.
    pub(super) fn write(
        &mut self,
        queue: &mut WorkQueue,
        memory: &Memory,
        pool: &mut Pool,
        mut take_freed: impl FnMut() -> u128,
        mut list_of: impl FnMut(u64, &mut Pool) -> Result<List>,
    ) -> Result<bool> {
        let before = self.waiting.len();
        while let Some((_, frame)) = self.waiting.front_mut() {
            let room = if frame.has_list() {
                let list = list_of(frame.header.subject, pool)?;
                place_list(frame, &list, &mut self.units, memory)
            } else {
                place_payload(frame, &mut self.units, queue, memory, pool)
            };
            let Some(room) = room else { break };
            frame.header.freed = layout::pack(take_freed());
            frame.header.units = room.count;
            let start = layout::offset(room.first);
            let bytes = memory.outbox.span(start, HEADER + frame.len);
            let verb = Verb::WriteWithImmediate(Immediate::filled(room));
            // SAFETY: the room is ours and registered, and stays as it is until the peer frees it.
            unsafe {
                bytes.ptr.cast::<Header>().write_unaligned(frame.header);
                queue.add(verb, bytes, queue.outbox_key, queue.inbox.skip(start));
            }
            self.unconfirmed.push_back((queue.latest(), self.position()));
            self.written[usize::from(room.first)] = self.waiting.pop_front();
        }
        Ok(self.waiting.len() < before)
    }

    /// The peer has freed the rooms that start at `firsts`.
    pub(super) fn free(&mut self, mut firsts: u128) -> Offence {
        while firsts != 0 {
            let written = self.written.get_mut(firsts.trailing_zeros() as usize);
            let (number, frame) =
                written.and_then(Option::take).ok_or("it freed a room that wasn't filled")?;
            if let Buffer::Outgoing(room) = frame.buffer {
                self.units.give(room);
            }
            self.confirm(number + 1);
            firsts &= firsts - 1;
        }
        Ok(())
    }

    /// The peer has all frames before the one numbered `end`.
    pub(super) fn confirm(&mut self, end: u64) {
        self.arrived = self.arrived.max(end);
        while self.unconfirmed.pop_front_if(|(_, number)| *number < end).is_some() {}
    }

    /// The peer's NIC has acknowledged all requests up to `completed`.
    pub(super) fn complete(&mut self, completed: u64) {
        while let Some((_, number)) = self.unconfirmed.pop_front_if(|it| it.0 <= completed) {
            self.arrived = self.arrived.max(number + 1);
        }
    }

    /// Whether the peer has all frames before the one numbered `end`. If they are written and that
    /// isn't known, a completion will tell.
    pub(super) fn has_arrived(&self, end: u64, queue: Option<&mut WorkQueue>) -> bool {
        if let Some(queue) = queue
            && let Some(&(request, _)) = self.unconfirmed.iter().find(|it| it.1 + 1 == end)
        {
            queue.has_completed(request);
        }
        self.arrived >= end
    }

    /// For a new queue pair, queues again what the peer has not `received`, and frees the rooms
    /// outside the units that it still `holds`.
    pub(super) fn rewind(&mut self, received: u64, holds: u128) -> Offence {
        let lacking = self.position().checked_sub(received);
        let mut again = Vec::new();
        let mut freed = 0;
        for (first, written) in self.written.iter_mut().enumerate() {
            again.extend(written.take_if(|(number, _)| *number >= received));
            if written.is_some() && holds >> first & 1 == 0 {
                freed |= 1 << first;
            }
        }
        if lacking != Some(again.len() as u64) {
            return Err("it lacks frames that it has freed, or has some that weren't sent");
        }
        again.sort_unstable_by_key(|(number, _)| *number);
        for frame in again.into_iter().rev() {
            self.waiting.push_front(frame);
        }
        self.unconfirmed.clear();
        self.arrived = received;
        self.free(freed)
    }

    /// Has the peer pass over the lane's messages that are still to be written. Gives their numbers.
    pub(super) fn void(&mut self, lane: u32) -> impl Iterator<Item = u64> {
        self.waiting.iter_mut().filter(move |it| it.1.lane == Some(lane)).map(|(number, frame)| {
            frame.header.kind = Kind::Void as u8;
            *number
        })
    }

    /// Forgets what is queued, when there will be no more queue pairs.
    pub(super) fn clear(&mut self) {
        self.waiting.clear();
    }
}

fn take_room(units: &mut Units, len: usize) -> Option<Room> {
    let count = layout::units(len);
    units.take(count, GENERAL).or_else(|| units.take(count, OVERFLOW))
}

/// The room of a frame, with its payload in it.
fn place_payload(
    frame: &mut Outgoing,
    units: &mut Units,
    queue: &WorkQueue,
    memory: &Memory,
    pool: &mut Pool,
) -> Option<Room> {
    if let Buffer::Outgoing(room) = frame.buffer {
        return Some(room);
    }
    let room = take_room(units, frame.len)?;
    if let Buffer::Heap(bytes) = std::mem::replace(&mut frame.buffer, Buffer::Outgoing(room)) {
        // SAFETY: the room is ours, and as long as the payload.
        unsafe { Span::of(&bytes[..frame.len]).scatter(&[memory.outgoing(room, frame.len)]) };
        queue.port().count_copy(frame.len);
        pool.give(bytes);
    }
    Some(room)
}

/// The room of a frame, with `list` in it.
fn place_list(
    frame: &mut Outgoing,
    list: &List,
    units: &mut Units,
    memory: &Memory,
) -> Option<Room> {
    let bytes = Span::of(&list.pieces);
    // One that is written again keeps its room, or later frames might hold them all.
    let room = match frame.buffer {
        Buffer::Outgoing(room) => room,
        _ => take_room(units, bytes.len)?,
    };
    assert!(layout::units(bytes.len) <= room.count, "on a new queue pair a loan is one piece");
    // SAFETY: the room is ours, and holds the list.
    unsafe { bytes.scatter(&[memory.outgoing(room, bytes.len)]) };
    frame.buffer = Buffer::Outgoing(room);
    frame.len = bytes.len;
    frame.header.pieces = list.pieces.len() as u8;
    frame.header.ways = list.ways;
    if list.is_copy && frame.header.kind() == Some(Kind::Loan) {
        frame.header.kind = Kind::Copy as u8;
    }
    Some(room)
}
