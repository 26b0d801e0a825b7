//! Frames on their way to the peer's rooms, and the loans that are out.
//!
//! Frames are numbered from 0, and written in that order.

use std::collections::VecDeque;
use std::io;

use rankwise_platform::Span;
use rankwise_platform::verbs::Verb;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::layout::{self, FEW, GENERAL, HEADER, Header, Immediate, Kind, Memory, OVERFLOW, Units};
use super::work_queue::WorkQueue;
use crate::memory::Hold;
use crate::pool::Pool;
use crate::wire::{Buffer, Room};

pub(super) struct Outgoing {
    pub(super) header: Header,
    /// The lane that waits for it to leave.
    pub(super) lane: Option<u32>,
    /// The payload's length, and how many bytes follow the header. They differ in a loan.
    pub(super) len: usize,
    pub(super) body: usize,
    pub(super) buffer: Buffer,
}

pub(super) struct Loan {
    pub(super) lane: u32,
    pub(super) pieces: SmallVec<[(Span, Hold); FEW]>,
    /// Its lane has closed. It stays registered, since a read of a dead key ends the queue pair.
    pub(super) is_withdrawn: bool,
}

pub(super) struct Outbox {
    pub(super) units: Units,
    /// Those that wait for a room or a queue pair, with their numbers.
    waiting: VecDeque<(u64, Outgoing)>,
    /// By first unit, those that are written and whose rooms the peer has not freed.
    written: Box<[Option<(u64, Outgoing)>]>,
    /// The request and the number of each frame that isn't known to have arrived.
    unconfirmed: VecDeque<(u64, u64)>,
    /// By the number of the frame that announced each.
    pub(super) loans: FxHashMap<u64, Loan>,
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
            loans: FxHashMap::with_capacity_and_hasher(rooms, Default::default()),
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

    pub(super) fn lenders(&self) -> impl Iterator<Item = u32> {
        self.loans.values().filter(|loan| !loan.is_withdrawn).map(|loan| loan.lane)
    }

    /// A room if there is one, and else a buffer that is copied to one later.
    pub(super) fn reserve(
        &mut self,
        len: usize,
        memory: &Memory,
        pool: &mut Pool,
    ) -> io::Result<Buffer> {
        match self.units.take(memory.area.units(len), GENERAL) {
            Some(room) => Ok(Buffer::Outgoing(room)),
            None => pool.take(len).map(Buffer::Heap),
        }
    }

    /// Gives its number.
    pub(super) fn add(&mut self, frame: Outgoing) -> u64 {
        self.waiting.push_back((self.end, frame));
        self.end += 1;
        self.end - 1
    }

    /// Writes the frames for which there are rooms, and returns whether there were any. The first
    /// carries what `take_freed` gives.
    pub(super) fn write(
        &mut self,
        queue: &mut WorkQueue,
        memory: &Memory,
        pool: &mut Pool,
        mut take_freed: impl FnMut() -> u128,
    ) -> bool {
        let before = self.waiting.len();
        while let Some(room) = self.place_next(queue, memory, pool)
            && let Some((number, mut frame)) = self.waiting.pop_front()
        {
            frame.header.freed = layout::pack(take_freed());
            let start = memory.area.offset(room.first);
            let bytes = memory.outbox.span(start, HEADER + frame.body);
            let verb = Verb::WriteWithImmediate(Immediate::filled(room));
            // SAFETY: the room is ours and registered, and stays as it is until the peer frees it.
            unsafe {
                bytes.ptr.cast::<Header>().write_unaligned(frame.header);
                queue.add(verb, bytes, memory.outbox.keys().local, queue.inbox.skip(start));
            }
            self.unconfirmed.push_back((queue.latest(), number));
            self.written[usize::from(room.first)] = Some((number, frame));
        }
        self.waiting.len() < before
    }

    /// The room of the next frame, with its payload in it.
    fn place_next(&mut self, queue: &WorkQueue, memory: &Memory, pool: &mut Pool) -> Option<Room> {
        let (_, frame) = self.waiting.front_mut()?;
        if let Buffer::Outgoing(room) = frame.buffer {
            return Some(room);
        }
        let count = memory.area.units(frame.len);
        let room = self.units.take(count, GENERAL).or_else(|| self.units.take(count, OVERFLOW))?;
        if let Buffer::Heap(bytes) = std::mem::replace(&mut frame.buffer, Buffer::Outgoing(room)) {
            // SAFETY: the room is ours, and as long as the payload.
            unsafe { Span::of(&bytes[..frame.body]).scatter(&[memory.outgoing(room, frame.body)]) };
            queue.port().count_copy(frame.body);
            pool.give(bytes);
        }
        Some(room)
    }

    /// The peer has freed the rooms that start at `firsts`. The error is its offence.
    pub(super) fn free(&mut self, mut firsts: u128) -> Result<(), &'static str> {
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
    pub(super) fn rewind(&mut self, received: u64, holds: u128) -> Result<(), &'static str> {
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

    /// Has the peer pass over the lane's messages that are still to be written.
    pub(super) fn void(&mut self, lane: u32) {
        for (_, frame) in self.waiting.iter_mut().filter(|it| it.1.lane == Some(lane)) {
            frame.header.kind = Kind::Void as u16;
        }
    }

    /// Returns whether the lane had any loans out.
    pub(super) fn withdraw(&mut self, lane: u32) -> bool {
        let mut had_any = false;
        for loan in self.loans.values_mut().filter(|loan| loan.lane == lane) {
            loan.is_withdrawn = true;
            had_any = true;
        }
        had_any
    }

    /// Forgets what is queued or on loan, when there will be no more queue pairs.
    pub(super) fn clear(&mut self) {
        self.waiting.clear();
        self.loans.clear();
    }
}
