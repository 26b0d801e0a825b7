//! What a link over RDMA does on its own: it takes completions, writes frames, and goes from one
//! queue pair to the next.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use rankwise_platform::Span;
use rankwise_platform::verbs::Verb;

use super::connection::{Connection, Step};
use super::division::GRAIN;
use super::inbox::{Inbox, Landed, Return};
use super::layout::{self, Immediate, Kind, MOST_WAYS, Memory, OVERFLOW};
use super::loans::Loans;
use super::outbox::{Outbox, Outgoing};
use super::port::HcaPort;
use super::reads::{Destination, Reads};
use super::slabs::{Reserve, Slab};
use super::stripes::Stripes;
use super::transfers::{Local, Purpose, Transfers};
use super::work_queue::{Breakage, Polled};
use crate::adapter::LinkParts;
use crate::error::{Error, Result};
use crate::frame::Body;
use crate::memory::Registry;
use crate::pool::Pool;
use crate::wire::{Buffer, Incoming, Input};

pub(super) struct RdmaLink {
    /// These two first, so that the NICs stop before any memory below is let go.
    pub(super) connection: Connection,
    pub(super) stripes: Stripes,
    pub(super) memory: Memory,
    pub(super) inbox: Inbox,
    pub(super) outbox: Outbox,
    /// The slabs of messages that are being written.
    pub(super) unsent: slab::Slab<Slab>,
    pub(super) loans: Loans,
    pub(super) reads: Reads,
    pub(super) transfers: Transfers,
    pub(super) pool: Pool,
    pub(super) registry: Arc<Registry>,
    /// What is still to be read, and the error that comes after it.
    pub(super) events: VecDeque<Input>,
    pub(super) failure: Option<Error>,
    /// Whether that is why it has failed.
    pub(super) has_peer_left: bool,
    /// The puts and gets that the last queue pair left unfinished: each one's lane, and the number of
    /// a frame whose arrival would show that it is done after all.
    pub(super) doubts: Vec<(u32, u64)>,
}

impl RdmaLink {
    pub(super) fn new(home: Arc<HcaPort>, parts: LinkParts) -> Result<Self> {
        let mut port = home.clone();
        if parts.policy.is_on() || home.rails.len() > 1 {
            port = home.working_rail(0).map_or(port, |(_, working)| working);
        }
        Ok(Self {
            memory: Memory::new(&home, &port, parts.slot_size, parts.signal.clone())?,
            stripes: Stripes::default(),
            inbox: Inbox::new(),
            outbox: Outbox::new(),
            unsent: slab::Slab::new(),
            loans: Loans::new(),
            reads: Reads::new(),
            transfers: Transfers::new(),
            pool: Pool::new(parts.slot_size, 0).map_err(|it| Error::link(parts.peer, it))?,
            registry: parts.registry.clone(),
            events: VecDeque::with_capacity(4 * usize::from(OVERFLOW.end)),
            failure: None,
            has_peer_left: false,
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

    /// Takes all completions, and starts the reads that they call for.
    pub(super) fn poll(&mut self) {
        // They are judged after the frames, of which one may withdraw a loan that they have read.
        self.stripes.advance();
        let mut has_news = false;
        while let Some(queue) = self.connection.queue() {
            match queue.poll() {
                Ok(None) => break,
                Ok(Some(polled)) => {
                    has_news = true;
                    let outcome = self.take_in(polled);
                    self.bear(outcome);
                }
                Err(breakage) => self.break_off(&breakage),
            }
        }
        if self.stripes.has_calls() {
            let outcome = self.take_in_stripes();
            has_news |= self.bear(outcome) == Some(true);
        }
        self.read_wanted();
        let has_output = self.outbox.is_backlogged()
            || self.connection.is_backlogged()
            || self.loans.has_unplaced();
        if has_news && (has_output || self.inbox.is_report_due()) {
            self.events.push_back(Input::Output);
        }
    }

    fn bear<T>(&mut self, outcome: Result<T>) -> Option<T> {
        outcome.map_err(|failure| self.fail(failure)).ok()
    }

    /// Returns whether a loan has become whole.
    fn take_in_stripes(&mut self) -> Result<bool> {
        for way in 1..MOST_WAYS {
            self.complete_reads(way, self.stripes.completed(way))?;
        }
        let has_news = !self.inbox.returns.is_empty();
        self.queue_returns();
        while let Some(way) = self.stripes.take_broken(&mut self.connection) {
            if let Some(first) = self.connection.queue() {
                self.reads.reassign(way, first);
            }
            self.post();
            self.connection.signal.notify();
        }
        Ok(has_news)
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
            if let (Purpose::Get { to }, Local::Staged(slab)) = (transfer.purpose, &transfer.local)
            {
                // SAFETY: the read has filled the one, and its lane waits for the other.
                unsafe { slab.span.scatter(&[to]) };
            }
        }
        self.wake_stalled();
        self.complete_reads(0, request)
    }

    fn complete_reads(&mut self, way: usize, request: u64) -> Result<()> {
        while let Some((number, destination)) = self.reads.take(way, request) {
            self.end_read(number, Some(destination))?;
        }
        Ok(())
    }

    fn end_read(&mut self, number: u64, destination: Option<Destination>) -> Result<()> {
        let lane = self.inbox.end_read(number, destination, &self.connection.port, &mut self.pool);
        self.events.push_back(Input::Ready(lane.map_err(|cause| self.error(cause))?));
        Ok(())
    }

    /// Starts reading the loans that wait for slabs, as far as there are any.
    pub(super) fn read_wanted(&mut self) {
        while let Some(number) = self.inbox.next_wanted()
            && self.connection.is_live()
        {
            let Connection { port, peer, .. } = &self.connection;
            let len = self.inbox.get(number).len;
            let Some(slab) = self.memory.slab(len, port, Reserve::Staging) else { break };
            let keys = port.keys_for_link(slab.pin, *peer);
            if self.bear(keys).is_some() {
                // SAFETY: the slab has the loan's length, and the read keeps it.
                unsafe { self.read_loan(number, Destination::Slab(slab)) };
            }
        }
    }

    /// Starts reading a loan that has a list, unless there is no queue pair.
    ///
    /// # Safety
    /// As for [`Reads::start`].
    pub(super) unsafe fn read_loan(&mut self, number: u64, destination: Destination) {
        let rails = self.connection.home.rails.len();
        let Some(first) = self.connection.queue() else { return };
        let lane = self.inbox.get(number).lane;
        let (listed, list) = self.inbox.begin_read(number);
        let mut queues = self.stripes.queues(listed);
        queues[0] = Some(first);
        // SAFETY: the contracts are the same.
        unsafe { self.reads.start(lane, number, &list, destination, queues) };
        let has_call_due = rails > 1 && list.len() >= 2 * GRAIN && self.stripes.want(rails);
        if self.stripes.post() || has_call_due {
            self.connection.signal.notify();
        }
        self.post();
    }

    fn wake_stalled(&mut self) {
        self.events.extend(self.transfers.stalled.drain(..).map(Input::Ready));
    }

    fn take_frame(&mut self, landed: &Landed) -> Result<()> {
        let &Landed { number, room, header, kind, frame, .. } = landed;
        self.outbox.free(layout::unpack(header.freed)).map_err(|it| self.offence(it))?;
        match (kind, frame.body) {
            (Kind::Frame | Kind::Loan | Kind::Copy, Body::Message(envelope, len)) => {
                self.inbox.hold(landed, &self.memory).ok_or_else(|| self.offence(MISFIT))?;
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
            let evicted = self.inbox.evict(&self.memory, &self.connection.port, &mut self.pool);
            evicted.map_err(|cause| self.error(cause))?;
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
            Kind::Renewal => {
                self.inbox.renew(landed, &self.memory).ok_or_else(|| self.offence(MISFIT))?;
            }
            Kind::Returned | Kind::Refused => {
                let event =
                    if landed.kind == Kind::Returned { Input::Ready } else { Input::Dropped };
                self.events.extend(self.loans.end(landed.header.subject).map(event));
            }
            Kind::Loan | Kind::Copy => return Err(self.offence(MISFIT)),
            Kind::Void => {}
        }
        Ok(())
    }

    fn queue_returns(&mut self) {
        for Return { number, reader } in self.inbox.returns.drain(..) {
            let kind = if reader.is_some() { Kind::Returned } else { Kind::Refused };
            self.outbox.add(Outgoing::notice(kind, number));
            // A lender that never heard of it would take this rank for lost.
            let end = self.outbox.end();
            self.events.extend(reader.map(|lane| Input::Answered { lane, end }));
        }
    }

    /// Writes what there are rooms for, and returns whether there was anything.
    pub(super) fn transmit(&mut self) -> bool {
        self.queue_returns();
        let mut has_written = false;
        loop {
            let written = self.write_frames();
            has_written |= self.bear(written) == Some(true);
            // A copy gets a slab only when the peer can hear of that at once, so that a link that
            // is held up keeps no reserve.
            if !self.loans.has_unplaced()
                || !self.connection.is_live()
                || self.outbox.is_backlogged()
            {
                break;
            }
            let placed = self.loans.place(&self.memory, &self.connection.port, &mut self.pool);
            let Some(number) = placed else { break };
            self.outbox.add(Outgoing::notice(Kind::Renewal, number));
        }
        if self.inbox.is_report_due()
            && let Some(queue) = self.connection.queue()
        {
            for value in Immediate::freed(self.inbox.take_freed()) {
                // SAFETY: it names no memory.
                unsafe { queue.add(Verb::WriteWithImmediate(value), Span::EMPTY, 0, queue.inbox) };
            }
        }
        self.post();
        has_written
    }

    fn write_frames(&mut self) -> Result<bool> {
        let Self { connection, stripes, memory, inbox, outbox, loans, pool, .. } = self;
        let peer = connection.peer;
        let Some((queue, port)) = connection.queue_and_port() else { return Ok(false) };
        let list_of = |number, pool: &mut Pool| loans.list(number, stripes.ports(port), peer, pool);
        outbox.write(queue, memory, pool, || inbox.take_freed(), list_of)
    }

    pub(super) fn post(&mut self) {
        if let Some(Err(breakage)) = self.connection.queue().map(|queue| queue.post()) {
            self.break_off(&breakage);
        }
    }

    #[cold]
    pub(super) fn break_off(&mut self, breakage: &Breakage) {
        self.connection.break_off(breakage, !self.transfers.is_empty() || !self.reads.is_empty());
        self.salvage();
    }

    /// Ends the queue pair that was given up, if there is one, and keeps all that it has done. The
    /// peer may have been told that its writes have arrived.
    pub(super) fn salvage(&mut self) {
        let Some(queue) = self.connection.broken.take() else { return };
        self.stripes = Stripes::default();
        let mut outcome = Ok(());
        for polled in queue.drain() {
            outcome = outcome.and_then(|()| self.take_in(polled));
        }
        for number in self.reads.abandon() {
            outcome = outcome.and(self.end_read(number, None));
        }
        self.inbox.orphan_all();
        while let Some(transfer) = self.transfers.take(u64::MAX) {
            let before =
                if let Purpose::Put { before } = transfer.purpose { before } else { u64::MAX };
            self.doubts.push((transfer.lane, before));
        }
        self.bear(outcome);
    }

    /// Does what is due of setting up queue pairs. Gives how soon to do so again regardless.
    pub(super) fn connect(&mut self) -> Result<Option<Duration>> {
        self.poll();
        // A slab may have come back.
        self.wake_stalled();
        if self.failure.is_some() {
            return Ok(None);
        }
        let timer = self.connection.service()?;
        if self.connection.is_live() {
            self.supervise_rails();
        }
        loop {
            self.salvage();
            if self.failure.is_some() {
                return Ok(None);
            }
            match self.connection.advance(&self.memory, &mut self.inbox)? {
                Step::Again => {}
                Step::Resumed { received, holds } => self.resume(received, holds)?,
                Step::Receipt(received) => self.outbox.confirm(received),
                Step::Stripe(note) => {
                    let written = self.outbox.position();
                    self.stripes.hear(&note, written, &mut self.connection, &self.memory);
                }
                Step::Wait(wait) => {
                    self.poll();
                    return Ok(timer.into_iter().chain(wait).min());
                }
            }
        }
    }

    fn supervise_rails(&mut self) {
        // Only a stripe that works shows that there is another way.
        if self.connection.should_leave() {
            if self.stripes.queues(u64::MAX).iter().any(Option::is_some) {
                return self.connection.leave();
            }
            self.stripes.want(self.connection.home.rails.len());
        }
        self.stripes.service(&mut self.connection, &self.memory);
    }

    /// Goes on over a new queue pair, to a peer that has `received` so many frames.
    fn resume(&mut self, received: u64, holds: u128) -> Result<()> {
        self.outbox.rewind(received, holds).map_err(|it| self.offence(it))?;
        // A put can't be made again, since it may have taken effect.
        for (lane, _) in self.doubts.drain(..).filter(|&(_, before)| received <= before) {
            for number in self.outbox.void(lane) {
                self.loans.end(number);
            }
            let why = "a put or a get was refused, or its queue pair was replaced";
            let failure = self.connection.port.failure(self.connection.peer, why);
            self.events.push_back(Input::Failed(lane, failure));
        }
        self.wake_stalled();
        let renewed = self.loans.renew(&self.connection.port, &mut self.pool);
        for (number, lane) in renewed.map_err(|cause| self.error(cause))? {
            // At once, even if it has no slab yet: the lane's closing would withdraw it.
            if number < received {
                self.outbox.add(Outgoing::notice(Kind::Renewal, number));
            }
            self.events.extend(lane.map(Input::Ready));
        }
        Ok(())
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
