//! What a link over RDMA does on its own: it takes completions, writes frames, and goes from one
//! queue pair to the next.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use rankwise_platform::Span;
use rankwise_platform::verbs::Verb;

use super::connection::{Connection, Step};
use super::inbox::{Inbox, Landed, Return, State};
use super::layout::{self, Header, Immediate, Kind, Memory, OVERFLOW};
use super::outbox::{Outbox, Outgoing};
use super::port::HcaPort;
use super::transfers::{Purpose, Transfer, Transfers};
use super::work_queue::{Breakage, Polled};
use crate::adapter::LinkParts;
use crate::error::{Error, Result};
use crate::frame::{self, Body, Frame};
use crate::memory::Registry;
use crate::message::Envelope;
use crate::pool::Pool;
use crate::wire::{Buffer, Incoming, Input};

pub(super) struct RdmaLink {
    /// First, so that the NIC stops before any memory below is let go.
    pub(super) connection: Connection,
    pub(super) memory: Memory,
    pub(super) inbox: Inbox,
    pub(super) outbox: Outbox,
    pub(super) transfers: Transfers,
    pub(super) pool: Pool,
    pub(super) registry: Arc<Registry>,
    /// What is still to be read, and the error that comes after it.
    pub(super) events: VecDeque<Input>,
    pub(super) failure: Option<Error>,
    /// The puts and gets that the last queue pair left unfinished: each one's lane, and the number of
    /// a frame whose arrival would show that it is done after all.
    pub(super) doubts: Vec<(u32, u64)>,
}

impl RdmaLink {
    pub(super) fn new(home: Arc<HcaPort>, parts: LinkParts) -> Result<Self> {
        let mut port = home.clone();
        if parts.policy.is_on() {
            home.fail_over();
            port = home.working_rail(0).map_or(port, |(_, working)| working);
        }
        Ok(Self {
            memory: Memory::new(&port, parts.slot_size)?,
            inbox: Inbox::new(),
            outbox: Outbox::new(),
            transfers: Transfers::new(),
            pool: Pool::new(parts.slot_size, 0).map_err(|it| Error::link(parts.peer, it))?,
            registry: parts.registry.clone(),
            events: VecDeque::with_capacity(4 * usize::from(OVERFLOW.end)),
            failure: None,
            doubts: Vec::new(),
            connection: Connection::new(home, port, parts),
        })
    }

    pub(super) fn error(&self, cause: std::io::Error) -> Error {
        Error::link(self.connection.peer, cause)
    }

    fn offence(&self, what: &'static str) -> Error {
        Error::Protocol { peer: self.connection.peer, what }
    }

    /// Takes all completions.
    pub(super) fn poll(&mut self) {
        let mut has_news = false;
        while let Some(queue) = self.connection.queue() {
            match queue.poll() {
                Ok(None) => break,
                Ok(Some(polled)) => {
                    has_news = true;
                    if let Err(failure) = self.take_in(polled) {
                        self.fail(failure);
                    }
                }
                Err(breakage) => self.break_off(&breakage),
            }
        }
        let has_output = self.outbox.is_backlogged() || self.connection.is_backlogged();
        if has_news && (has_output || self.inbox.is_report_due()) {
            self.events.push_back(Input::Output);
        }
    }

    fn take_in(&mut self, polled: Polled) -> Result<()> {
        match polled {
            Polled::Completed(request) => self.complete(request)?,
            Polled::Immediate(value) => match Immediate::decode(value) {
                Immediate::Freed(units) => {
                    self.outbox.free(units).map_err(|it| self.offence(it))?
                }
                Immediate::Filled(first) => {
                    let landed = self.inbox.land(first, &self.memory);
                    self.take_frame(&landed.ok_or_else(|| self.offence(MISFIT))?)?;
                }
            },
        }
        self.queue_returns();
        Ok(())
    }

    fn complete(&mut self, request: u64) -> Result<()> {
        self.connection.complete(request);
        self.outbox.complete(request);
        while let Some(transfer) = self.transfers.take(request) {
            let staged = transfer.staging.map(|room| self.memory.outgoing(room, transfer.len));
            match (transfer.purpose, staged) {
                (Purpose::Loan(number), _) => {
                    let is_direct = transfer.is_in_callers_memory();
                    let state = if is_direct { State::Delivered } else { State::Here };
                    let Self { inbox, pool, events, .. } = self;
                    // SAFETY: the read has filled the staging.
                    let ended = unsafe { inbox.end_read(number, state, staged, pool, events) };
                    ended.map_err(|cause| self.error(cause))?;
                }
                // SAFETY: the read has filled the one, and its lane waits for the other.
                (Purpose::Get { to }, Some(staged)) => _ = unsafe { staged.scatter(&[to]) },
                (Purpose::Get { .. } | Purpose::Put { .. }, _) => {}
            }
        }
        self.wake_stalled();
        Ok(())
    }

    fn wake_stalled(&mut self) {
        self.events.extend(self.transfers.stalled.drain(..).map(Input::Ready));
    }

    fn take_frame(&mut self, landed: &Landed) -> Result<()> {
        let &Landed { number, room, header, kind, frame, .. } = landed;
        self.outbox.free(layout::unpack(header.freed)).map_err(|it| self.offence(it))?;
        match (kind, frame.body) {
            (Kind::Frame | Kind::Loan, Body::Message(envelope, len)) => {
                if !self.inbox.hold(landed, &self.memory) {
                    return Err(self.offence(MISFIT));
                }
                let buffer = Buffer::Held(number);
                self.events.push_back(Input::Header(frame));
                self.events.push_back(Input::Message(Incoming {
                    lane: frame.to,
                    envelope,
                    len,
                    buffer,
                }));
            }
            _ => {
                self.take_notice(landed)?;
                self.inbox.free(room);
            }
        }
        if room.first + room.count > OVERFLOW.start {
            let copied = self.inbox.evict(&self.memory, &mut self.pool);
            self.connection.port.count_copy(copied.map_err(|cause| self.error(cause))?);
        }
        Ok(())
    }

    /// Acts on a frame that doesn't keep its room.
    fn take_notice(&mut self, landed: &Landed) -> Result<()> {
        match landed.kind {
            Kind::Frame => {
                // Here, so that it keeps its place among the completions of reads.
                if landed.frame.body == Body::Closed {
                    self.inbox.withdraw(landed.frame.to);
                }
                self.events.push_back(Input::Header(landed.frame));
            }
            Kind::Refill => {
                let lane = self.inbox.refill(landed, &self.memory, &mut self.pool);
                self.events.extend(lane.map_err(|cause| self.error(cause))?.map(Input::Ready));
            }
            Kind::Returned | Kind::Refused => {
                let loan = self.outbox.loans.remove(&landed.header.subject);
                let event =
                    if landed.kind == Kind::Returned { Input::Ready } else { Input::Dropped };
                self.events.extend(loan.filter(|it| !it.is_withdrawn).map(|it| event(it.lane)));
            }
            Kind::Loan => return Err(self.offence(MISFIT)),
            Kind::Void => {}
        }
        Ok(())
    }

    fn queue_returns(&mut self) {
        for Return { number, reader } in self.inbox.returns.drain(..) {
            let kind = if reader.is_some() { Kind::Returned } else { Kind::Refused };
            let header = Header::new(kind, [0; frame::HEADER], number);
            self.outbox.add(Outgoing { header, lane: None, len: 0, body: 0, buffer: Buffer::None });
            // A lender that never heard of it would take this rank for lost.
            let end = self.outbox.end();
            self.events.extend(reader.map(|lane| Input::Answered { lane, end }));
        }
    }

    /// Writes what there are rooms for, and returns whether there was anything.
    pub(super) fn transmit(&mut self) -> bool {
        self.queue_returns();
        let Some(queue) = self.connection.queue() else { return false };
        let has_written =
            self.outbox.write(queue, &self.memory, &mut self.pool, || self.inbox.take_freed());
        if self.inbox.is_report_due() {
            for value in Immediate::freed(self.inbox.take_freed()) {
                // SAFETY: it names no memory.
                unsafe { queue.add(Verb::WriteWithImmediate(value), Span::EMPTY, 0, queue.inbox) };
            }
        }
        self.post();
        has_written
    }

    pub(super) fn post(&mut self) {
        if let Some(Err(breakage)) = self.connection.queue().map(|queue| queue.post()) {
            self.break_off(&breakage);
        }
    }

    #[cold]
    pub(super) fn break_off(&mut self, breakage: &Breakage) {
        self.connection.break_off(breakage, !self.transfers.is_empty());
        self.salvage();
    }

    /// Ends the queue pair that was given up, if there is one, and keeps all that it has done. The
    /// peer may have been told that its writes have arrived.
    pub(super) fn salvage(&mut self) {
        let Some(queue) = self.connection.broken.take() else { return };
        let mut outcome = Ok(());
        for polled in queue.drain() {
            outcome = outcome.and_then(|()| self.take_in(polled));
        }
        while let Some(transfer) = self.transfers.take(u64::MAX) {
            outcome = outcome.and(self.abandon(&transfer));
        }
        if let Err(failure) = outcome {
            self.fail(failure);
        }
    }

    fn abandon(&mut self, transfer: &Transfer) -> Result<()> {
        match transfer.purpose {
            Purpose::Loan(number) => {
                let Self { inbox, pool, events, .. } = self;
                // SAFETY: nothing is staged.
                let ended = unsafe { inbox.end_read(number, State::Orphaned, None, pool, events) };
                return ended.map_err(|cause| self.error(cause));
            }
            Purpose::Put { before } => self.doubts.push((transfer.lane, before)),
            Purpose::Get { .. } => self.doubts.push((transfer.lane, u64::MAX)),
        }
        Ok(())
    }

    /// Does what is due of setting up a queue pair. Gives how soon to do so again regardless.
    pub(super) fn connect(&mut self) -> Result<Option<Duration>> {
        self.poll();
        if self.failure.is_some() {
            return Ok(None);
        }
        let timer = self.connection.service()?;
        loop {
            self.salvage();
            if self.failure.is_some() {
                return Ok(None);
            }
            match self.connection.advance(&mut self.memory, &mut self.inbox)? {
                Step::Again => {}
                Step::Resumed { received, holds } => self.resume(received, holds)?,
                Step::Receipt(received) => self.outbox.confirm(received),
                Step::Wait(wait) => return Ok(timer.into_iter().chain(wait).min()),
            }
        }
    }

    /// Goes on over a new queue pair, to a peer that has `received` so many frames.
    fn resume(&mut self, received: u64, holds: u128) -> Result<()> {
        self.outbox.rewind(received, holds).map_err(|it| self.offence(it))?;
        // A put can't be made again, since it may have taken effect.
        for (lane, _) in self.doubts.drain(..).filter(|&(_, before)| received <= before) {
            self.outbox.void(lane);
            let why = "a put or a get was refused, or its queue pair was replaced";
            let failure = self.connection.port.failure(self.connection.peer, why);
            self.events.push_back(Input::Failed(lane, failure));
        }
        self.wake_stalled();
        // The keys of the loans that are out may be another device's.
        let loans = Vec::from_iter(self.outbox.loans.drain().filter(|it| !it.1.is_withdrawn));
        for (number, loan) in loans {
            let pieces = Vec::from_iter(loan.pieces.iter().map(|piece| piece.0));
            let len = Span::total(&pieces);
            let (buffer, payload) = self.take_buffer(len)?;
            // SAFETY: the loan is not withdrawn, and the buffer has its length.
            unsafe { gather(&pieces, payload) };
            self.connection.port.count_copy(len);
            let body = Body::Message(Envelope::default(), len);
            let frame = Frame { to: 0, from: 0, credit: 0, body };
            let header = Header::new(Kind::Refill, frame.encode(), number);
            self.outbox.add(Outgoing { header, lane: Some(loan.lane), len, body: len, buffer });
            self.events.push_back(Input::Answered { lane: loan.lane, end: self.outbox.end() });
        }
        Ok(())
    }

    /// A buffer to send from, and its payload.
    pub(super) fn take_buffer(&mut self, len: usize) -> Result<(Buffer, Span)> {
        let buffer = self.outbox.reserve(len, &self.memory, &mut self.pool);
        let mut buffer = buffer.map_err(|cause| self.error(cause))?;
        let payload = self.payload_of(&mut buffer, len);
        Ok((buffer, payload))
    }

    pub(super) fn payload_of(&self, buffer: &mut Buffer, len: usize) -> Span {
        match buffer {
            Buffer::Outgoing(room) => self.memory.outgoing(*room, len),
            Buffer::Heap(bytes) => Span::of_mut(&mut bytes[..len]),
            Buffer::None | Buffer::Held(_) => Span::EMPTY,
        }
    }

    /// Stops the NIC, and tells the peer. The first failure stays.
    #[cold]
    pub(super) fn fail(&mut self, failure: Error) {
        if self.failure.is_none() {
            self.failure = Some(failure);
            self.connection.stop();
            self.salvage();
            self.connection.send_receipt(self.inbox.received);
            self.connection.close();
        }
    }

    pub(super) fn lost(&self) -> Error {
        Error::Lost { peer: self.connection.peer, was_reset: false }
    }
}

const MISFIT: &str = "a message doesn't match its room";

impl Drop for RdmaLink {
    fn drop(&mut self) {
        self.fail(self.lost());
    }
}

/// # Safety
/// The pieces are readable, and `room` is writable and has their length.
pub(super) unsafe fn gather(pieces: &[Span], mut room: Span) {
    for piece in pieces {
        // SAFETY: the caller vouches for both.
        room = room.skip(unsafe { piece.scatter(&[room]) });
    }
}
