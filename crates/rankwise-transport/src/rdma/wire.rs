//! What lanes ask of a link over RDMA.

use std::thread;
use std::time::Duration;

use rankwise_platform::Span;
use rankwise_platform::host::clock::Instant;
use smallvec::SmallVec;

use super::inbox::State;
use super::layout::{Header, Kind, MOST_PIECES, Piece};
use super::link::{RdmaLink, gather};
use super::outbox::{Loan, Outgoing};
use super::transfers::Local;
use crate::direct::{Access, Target};
use crate::error::Result;
use crate::frame::{Body, Frame};
use crate::memory::Hold;
use crate::pipe::LaneSet;
use crate::registrar::Keys;
use crate::rights::Rights;
use crate::wire::{Buffer, Incoming, Input, RemoteMemory, Wire};

/// Below this, a copy is quicker than the loan's further round trip.
const LEAST_LENT: usize = 32 << 10;
/// How long a lane that closes waits for the NICs, before it stops them by ending the queue pair.
const QUIESCING: Duration = Duration::from_millis(250);
/// It yields for this long, which is what sound NICs take, and then sleeps as long between looks.
const NAP: Duration = Duration::from_micros(200);

fn number_of(message: &Incoming) -> u64 {
    let Buffer::Held(number) = message.buffer else { unreachable!("all messages are held") };
    number
}

impl RdmaLink {
    /// A hold on `span` if it is registered, and its keys on the present port.
    fn find(&self, span: Span, rights: Rights) -> Option<(Hold, Keys)> {
        let hold = self.registry.find(span, rights)?;
        let keys = self.connection.home.keys_on(&self.connection.port, hold.keys)?;
        Some((hold, keys))
    }

    /// Writes the list of `pieces` to `room`, if the peer can read them.
    ///
    /// # Safety
    /// The room is ours, and holds the list.
    unsafe fn list(&self, lane: u32, pieces: &[Span], room: Span) -> Option<Loan> {
        let mut loan = Loan { lane, pieces: SmallVec::new(), is_withdrawn: false };
        for (index, &span) in pieces.iter().enumerate() {
            let (hold, keys) = self.find(span, Rights::Read)?;
            let address = span.ptr.addr() as u64;
            let piece = Piece { address, len: span.len as u32, key: keys.remote };
            // SAFETY: the caller vouches for the room.
            unsafe { room.ptr.cast::<Piece>().add(index).write_unaligned(piece) };
            loan.pieces.push((span, hold));
        }
        Some(loan)
    }

    /// `pieces`, if they are few and registered.
    fn registered(&self, pieces: &[Span]) -> Option<Local> {
        if pieces.is_empty() || pieces.len() > MOST_PIECES {
            return None;
        }
        let mut local = Local::new();
        for &span in pieces.iter().filter(|span| span.len > 0) {
            let (hold, keys) = self.find(span, Rights::Local)?;
            local.spans.push((span, keys.local));
            local.holds.push(hold);
        }
        Some(local)
    }

    /// If `message` is a loan that can be read, starts that: into `pieces` if the NIC can reach them.
    ///
    /// # Safety
    /// There are no pieces, or they are as for [`Wire::read_into`].
    unsafe fn read_loan(&mut self, message: &Incoming, pieces: &[Span]) -> Result<()> {
        let &Incoming { lane, len, .. } = message;
        let number = number_of(message);
        match self.inbox.get(number).state {
            State::Lent { attempt, .. } if attempt == self.connection.attempt.into() => {}
            State::Withdrawn => return Err(self.lost()),
            _ => return Ok(()),
        }
        let callers = self.registered(pieces);
        let Some(queue) = self.connection.queue() else { return Ok(()) };
        let held = self.inbox.get(number);
        let key = self.memory.inbox.keys().local;
        let own = held.room().map(|room| Local::of(self.memory.incoming(room, len), key));
        let staged = || self.transfers.stage(lane, len, queue, &self.memory);
        let reading = State::Reading { is_withdrawn: false, is_recycled: false };
        if let Some(local) = callers.or(own).or_else(staged)
            && let State::Lent { pieces, .. } = std::mem::replace(&mut held.state, reading)
        {
            // SAFETY: the memory is the caller's, or is ours while the loan is being read.
            unsafe { self.transfers.read_loan(lane, number, &pieces, local, queue) };
        }
        self.post();
        Ok(())
    }

    /// Whether the NICs are done with the memory of `lane`'s caller, and the peer has all frames
    /// before the one numbered `end`.
    fn is_quiet(&mut self, lane: u32, end: u64) -> bool {
        self.transmit();
        self.poll();
        let Some(queue) = self.connection.queue() else { return true };
        let is_settled = self.transfers.is_settled(lane, queue);
        let is_told = self.outbox.has_arrived(end, Some(queue));
        self.post();
        is_settled && is_told
    }
}

impl Wire for RdmaLink {
    fn reserve(&mut self, len: usize) -> Result<(Buffer, *mut u8)> {
        self.take_buffer(len).map(|(buffer, payload)| (buffer, payload.ptr))
    }

    fn recycle(&mut self, buffer: Buffer) {
        match buffer {
            Buffer::None => {}
            Buffer::Heap(bytes) => self.pool.give(bytes),
            Buffer::Outgoing(room) => self.outbox.units.give(room),
            Buffer::Held(number) => self.inbox.recycle(number, &mut self.pool),
        }
    }

    fn borrows(&self, pieces: &[Span]) -> bool {
        Span::total(pieces) >= LEAST_LENT.min(self.memory.area.slot_size)
            && pieces.len() <= MOST_PIECES
            && self.connection.is_live()
            && pieces.iter().all(|&piece| self.find(piece, Rights::Read).is_some())
    }

    unsafe fn send(&mut self, frame: Frame, mut buffer: Buffer, lent: &[Span]) -> Result<()> {
        let len = if let Body::Message(_, len) = frame.body { len } else { 0 };
        let payload = self.payload_of(&mut buffer, len);
        let header = Header::new(Kind::Frame, frame.encode(), 0);
        let mut outgoing = Outgoing { header, lane: frame.holder(), len, body: len, buffer };
        let mut copied = len;
        // The queue pair may have failed since `borrows`.
        if !lent.is_empty()
            && self.connection.is_live()
            // SAFETY: the least loan is longer than the longest list.
            && let Some(loan) = unsafe { self.list(frame.from, lent, payload) }
        {
            outgoing.header.kind = Kind::Loan as u16;
            outgoing.header.subject = self.connection.attempt.into();
            outgoing.header.pieces = lent.len() as u16;
            outgoing.body = lent.len() * size_of::<Piece>();
            copied = 0;
            self.outbox.loans.insert(self.outbox.end(), loan);
        } else {
            // SAFETY: the buffer was reserved for the pieces, which are readable.
            unsafe { gather(lent, payload) };
        }
        if let Body::Message(..) = frame.body {
            self.connection.port.count(|counters| {
                counters.messages += 1;
                counters.bytes_copied += copied as u64;
            });
        }
        self.outbox.add(outgoing);
        Ok(())
    }

    fn write(&mut self) -> Result<bool> {
        let has_written = self.transmit();
        match &self.failure {
            // The events may say that loans have come back.
            Some(failure) if self.events.is_empty() => Err(failure.clone()),
            _ => Ok(has_written),
        }
    }

    fn is_backlogged(&self) -> bool {
        self.outbox.is_backlogged() || self.connection.is_backlogged()
    }

    fn holds(&self, lane: u32) -> bool {
        let mut holders = self.outbox.queued_lanes().chain(self.outbox.lenders());
        // An event may say that a loan was refused.
        !self.events.is_empty() || holders.any(|holder| holder == lane)
    }

    fn end(&self) -> u64 {
        self.outbox.end()
    }

    fn read(&mut self) -> Result<Option<Input>> {
        if self.events.is_empty() {
            self.poll();
        }
        match (self.events.pop_front(), &self.failure) {
            (None, Some(failure)) => Err(failure.clone()),
            (event, _) => Ok(event),
        }
    }

    fn has_read_ahead(&self) -> bool {
        !self.events.is_empty()
    }

    fn received(&self) -> u64 {
        self.inbox.received
    }

    fn payload(&mut self, message: &Incoming) -> Option<*const u8> {
        self.inbox.get(number_of(message)).expose(&self.memory)
    }

    fn fetch(&mut self, message: &Incoming) -> Result<Option<*const u8>> {
        let is_delivered = matches!(self.inbox.get(number_of(message)).state, State::Delivered);
        assert!(!is_delivered, "`fetch` doesn't follow `read_into`");
        // SAFETY: there are no pieces.
        unsafe { self.read_loan(message, &[])? };
        Ok(self.payload(message))
    }

    unsafe fn read_into(&mut self, message: &Incoming, pieces: &[Span]) -> Result<bool> {
        // SAFETY: the contracts are the same.
        unsafe { self.read_loan(message, pieces)? };
        let held = self.inbox.get(number_of(message));
        let Some(bytes) = held.bytes(&self.memory) else {
            return Ok(matches!(held.state, State::Delivered));
        };
        // SAFETY: the caller vouches for the pieces, and the payload lives until it is recycled.
        self.connection.port.count_copy(unsafe { bytes.scatter(pieces) });
        Ok(true)
    }

    /// A loan is withdrawn once the lane's closing is in the peer's completion queue. Then any read
    /// that sees later bytes completes after it there.
    fn reclaim(&mut self, lane: u32) -> Result<()> {
        let end = if self.outbox.withdraw(lane) { self.outbox.end() } else { 0 };
        self.inbox.withdraw(lane);
        let start = Instant::now();
        while !self.is_quiet(lane, end) {
            let waited = start.elapsed();
            if waited >= QUIESCING {
                self.connection.give_up("a cancelled transfer did not end in time", true);
                self.salvage();
            } else if waited >= NAP {
                thread::sleep(NAP);
            } else {
                thread::yield_now();
            }
        }
        Ok(())
    }

    fn abandon_output(&mut self) -> Vec<u32> {
        let holders = self.outbox.queued_lanes().chain(self.outbox.lenders()).collect();
        self.outbox.clear();
        holders
    }

    fn close(&mut self) {
        self.fail(self.lost());
        self.events.clear();
    }

    fn arm(&mut self, _: LaneSet) -> Result<()> {
        if let Err(breakage) = self.connection.arm() {
            self.break_off(&breakage);
        }
        Ok(())
    }

    fn service(&mut self) -> Result<Option<Duration>> {
        // A failure shows to whoever reads, after the peer's last frames.
        Ok(self.connect().unwrap_or_else(|failure| {
            self.fail(failure);
            None
        }))
    }

    fn wakes_for_all_input(&self) -> bool {
        true
    }

    fn has_delivered(&mut self, owed: u64) -> bool {
        self.connection.send_receipt(self.inbox.received);
        self.outbox.has_arrived(owed, self.connection.queue())
            && self.outbox.lenders().next().is_none()
    }

    fn reconnections(&self) -> u64 {
        self.connection.reconnections()
    }

    /// With retry on there is none: after a failure, nothing would tell whether a put has taken effect.
    fn remote_memory(&mut self) -> Option<&mut dyn RemoteMemory> {
        if self.connection.retries() { None } else { Some(self) }
    }
}

impl RemoteMemory for RdmaLink {
    unsafe fn start(&mut self, lane: u32, access: Access, region: Target) -> Result<usize> {
        // It must not overtake the lane's messages, nor the news that the lane has failed.
        let is_next = self.events.is_empty() && self.outbox.queued_lanes().all(|it| it != lane);
        let Some(queue) = self.connection.queue().filter(|_| is_next) else {
            self.transfers.stall(lane);
            return Ok(0);
        };
        let hold = self.registry.find(access.local, Rights::Local);
        let before = self.outbox.position();
        // SAFETY: the contracts are the same.
        Ok(unsafe { self.transfers.start(lane, access, region, hold, before, queue, &self.memory) })
    }

    fn settle(&mut self, lane: u32) -> Result<bool> {
        let queue = self.connection.queue();
        let is_settled = queue.is_none_or(|queue| self.transfers.is_settled(lane, queue));
        self.post();
        if self.doubts.iter().any(|doubt| doubt.0 == lane) {
            self.transfers.stall(lane);
            return Ok(false);
        }
        Ok(is_settled && self.events.is_empty())
    }
}
