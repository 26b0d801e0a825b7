//! The protocol with one peer.

use std::collections::{HashMap, VecDeque};

use rankwise_reduce::{Destination, Form, Kernel, Source};
use rankwise_transport::{self as transport, Envelope, Lane, Message, Port, Span};

use super::rack::{Body, Rack, Taker};
use super::transfer::{Status, Transfer};
use crate::{Error, Result};

/// What keeping a message costs besides its bytes.
const OVERHEAD: usize = 128;
/// A copied message goes in about this many pieces, so that the two ends copy side by side.
const PIECES: usize = 8;
const LEAST_PIECE: usize = 16 << 10;

/// The same on all ranks.
#[derive(Clone, Copy)]
pub(super) struct Limits {
    /// The longest message that goes without an offer.
    eager: usize,
    /// The most that one peer's unexpected messages may cost.
    credit: usize,
    slot_size: usize,
}

impl Limits {
    pub(super) fn new(ranks: usize, slot_size: usize) -> Self {
        let credit = ((8 << 20) / ranks).clamp(16 << 10, 512 << 10);
        Self { eager: (credit / 4).min(64 << 10).min(slot_size), credit, slot_size }
    }
}

/// What a channel's message is. Each also carries all the credit that its sender has given back.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// A tag, and the whole message.
    Eager = 1,
    /// A tag and a length. Offers are numbered as they come.
    Offer,
    /// The number of an offer that has met its receive.
    Accept,
    /// The number of one that never will.
    Refuse,
    /// The next piece of the oldest accepted offer.
    Piece,
    Credit,
}

const KINDS: [Kind; 6] =
    [Kind::Eager, Kind::Offer, Kind::Accept, Kind::Refuse, Kind::Piece, Kind::Credit];

/// A transfer, and how many of its bytes have gone.
struct Flow {
    status: Status,
    transfer: Transfer,
    done: usize,
}

pub(super) struct Peer {
    rank: usize,
    limits: Limits,
    port: Option<Port>,
    pub(super) is_active: bool,
    failure: Option<Error>,

    /// The cost of all our eager messages, and of those that the peer no longer keeps.
    spent: u64,
    regained: u64,
    /// The same for the peer's, and how much of the latter it has been told.
    charged: u64,
    freed: u64,
    reported: u64,

    /// A send goes through these in turn, unless it is eager.
    unannounced: VecDeque<(Kind, Flow)>,
    offered: HashMap<u64, Flow>,
    outflows: VecDeque<Flow>,
    unflushed: Vec<Flow>,
    must_flush: bool,
    offers_made: u64,

    answers: VecDeque<(Kind, u64)>,
    inflows: VecDeque<Flow>,
    offers_heard: u64,
}

impl Peer {
    pub(super) fn new(rank: usize, limits: Limits) -> Self {
        let [spent, regained, charged, freed, reported, offers_made, offers_heard] = [0; 7];
        let (unannounced, offered, outflows, unflushed, answers, inflows) = Default::default();
        Self {
            rank,
            limits,
            port: None,
            is_active: false,
            failure: None,
            spent,
            regained,
            charged,
            freed,
            reported,
            unannounced,
            offered,
            outflows,
            unflushed,
            must_flush: false,
            offers_made,
            answers,
            inflows,
            offers_heard,
        }
    }

    pub(super) fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    #[inline]
    pub(super) fn is_busy(&self) -> bool {
        self.must_flush || self.needs_input() || !self.answers.is_empty() || self.has_sends()
    }

    #[inline]
    fn needs_input(&self) -> bool {
        !(self.offered.is_empty() && self.inflows.is_empty())
    }

    #[inline]
    fn has_sends(&self) -> bool {
        !(self.unannounced.is_empty() && self.outflows.is_empty())
    }

    /// Returns whether a message of `len` bytes may go eagerly, and if so charges it.
    #[inline]
    pub(super) fn take_credit(&mut self, len: usize) -> bool {
        let affordable = self.affords(len);
        self.spent += if affordable { cost(len) } else { 0 };
        affordable
    }

    #[inline]
    fn affords(&self, len: usize) -> bool {
        len <= self.limits.eager
            && self.spent + cost(len) - self.regained <= self.limits.credit as u64
    }

    /// An eager message of `len` bytes has been received. A rank's own needs no word to be sent.
    #[inline]
    pub(super) fn give_credit(&mut self, len: usize, is_own: bool) {
        *(if is_own { &mut self.regained } else { &mut self.freed }) += cost(len);
    }

    /// Returns whether the message was small and has gone.
    #[inline]
    pub(super) fn send_at_once(&mut self, lane: &mut Lane, tag: u64, bytes: &[u8]) -> Result<bool> {
        let is_next = self.failure.is_none() && self.unannounced.is_empty();
        let Some(port) = self.port.filter(|_| is_next && self.affords(bytes.len())) else {
            return Ok(false);
        };
        // SAFETY: the bytes are borrowed.
        let sent = unsafe { self.put(lane, port, Kind::Eager, [tag, 0], Span::of(bytes))? };
        if sent {
            self.spent += cost(bytes.len());
            self.flush(lane, port)?;
        }
        Ok(sent)
    }

    /// Whether a message would be eager but for credit, which may be waiting in the channel.
    #[inline]
    pub(super) fn lacks_credit(&self, len: usize) -> bool {
        len <= self.limits.eager && !self.affords(len)
    }

    /// Reads what has come. A failure shows again when the channel is next needed.
    #[cold]
    pub(super) fn catch_up(&mut self, lane: &mut Lane, rack: &mut Rack) {
        let Some(port) = self.port.filter(|_| self.failure.is_none()) else { return };
        while let Ok(Some(message)) = lane.peek(port)
            && self.read(lane, port, message, rack).unwrap_or(false)
        {}
    }

    pub(super) fn send(&mut self, status: Status, transfer: Transfer) {
        let entry = match &self.failure {
            Some(failure) => return transfer.finish(Err(failure.clone())),
            None if self.affords(status.bytes) => (Kind::Eager, transfer.buffered(status)),
            None => (Kind::Offer, transfer),
        };
        self.spent += if entry.0 == Kind::Eager { cost(status.bytes) } else { 0 };
        self.unannounced.push_back((entry.0, Flow { status, transfer: entry.1, done: 0 }));
    }

    pub(super) fn accept(&mut self, offer: u64, status: Status, transfer: Transfer) {
        if let Some(failure) = &self.failure {
            return transfer.finish(Err(failure.clone()));
        }
        self.answers.push_back((Kind::Accept, offer));
        self.inflows.push_back(Flow { status, transfer, done: 0 });
    }

    pub(super) fn refuse(&mut self, offer: u64) {
        self.answers.push_back((Kind::Refuse, offer));
    }

    /// Returns whether anything moved. It reads only while there is a need, since the peer may
    /// rightly have left.
    #[inline]
    pub(super) fn advance(
        &mut self,
        lane: &mut Lane,
        rack: &mut Rack,
        is_awaited: impl Fn(&Rack) -> bool,
    ) -> Result<bool> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        let port = match self.port {
            Some(port) => port,
            None => match lane.open(self.rank)? {
                Some(port) => *self.port.insert(port),
                None => return Ok(false),
            },
        };
        let mut moved = self.write(lane, port)?;
        // A peer that can't write to us may be waiting for that before it reads.
        while (self.is_busy() || is_awaited(rack))
            && let Some(message) = lane.peek(port)?
        {
            if !self.read(lane, port, message, rack)? {
                break;
            }
            moved = true;
            self.write(lane, port)?;
        }
        Ok(moved)
    }

    /// Takes the channel's memory back. That is done already if the peer has closed it.
    pub(super) fn stop(&mut self, lane: &mut Lane, is_gone: bool) {
        if let Some(port) =
            self.port.filter(|_| self.failure.is_none() && (self.is_busy() || !is_gone))
        {
            lane.channel(port).cancel();
        }
    }

    /// Ends its transfers. The channel must hold none of their memory.
    pub(super) fn fail(&mut self, failure: Error) {
        let failure = self.failure.get_or_insert(failure);
        (self.must_flush, self.is_active, self.answers) = (false, false, VecDeque::new());
        let announced = self.offered.drain().map(|it| it.1).chain(self.outflows.drain(..));
        let sends = self
            .unannounced
            .drain(..)
            .map(|it| it.1)
            .chain(announced)
            .chain(self.unflushed.drain(..));
        sends
            .chain(self.inflows.drain(..))
            .for_each(|flow| flow.transfer.finish(Err(failure.clone())));
    }

    /// Deals with a message, and returns whether all its bytes were there.
    #[inline]
    fn read(
        &mut self,
        lane: &mut Lane,
        port: Port,
        message: Message,
        rack: &mut Rack,
    ) -> Result<bool> {
        let Envelope([head, first, second]) = message.envelope;
        let kind = KINDS.into_iter().find(|&kind| kind as u8 == head as u8);
        self.regained = (head >> 8).clamp(self.regained, self.spent);
        let status = |bytes| Status { source: self.rank, tag: first, bytes };
        match kind.ok_or_else(|| self.protocol("it sent a note of no known kind"))? {
            Kind::Eager => {
                let status = status(message.len);
                let fetched =
                    message.payload.map_or_else(|| lane.channel(port).fetch(), |it| Ok(Some(it)));
                let Some(ptr) = fetched? else { return Ok(false) };
                // SAFETY: the payload lives until the release, and an eager one is never a loan.
                let bytes = unsafe { std::slice::from_raw_parts(ptr, message.len) };
                self.read_eager(status, bytes, rack)?;
                lane.release(port)?;
                self.report_credit(lane, port);
                return Ok(true);
            }
            Kind::Offer => {
                let (status, number) = (status(second as usize), self.offers_heard);
                self.offers_heard += 1;
                match rack.offer(status) {
                    Taker::Receive(transfer) => self.accept(number, status, transfer),
                    Taker::Nobody(claim) => rack.keep(status, Body::Offered(number), claim),
                }
            }
            answer @ (Kind::Accept | Kind::Refuse) => {
                let flow = self
                    .offered
                    .remove(&first)
                    .ok_or_else(|| self.protocol("it answered no offer"))?;
                if answer == Kind::Accept {
                    self.outflows.push_back(flow);
                } else {
                    let peer = lane.endpoint().name_of(self.rank);
                    flow.transfer.finish(Err(transport::Error::Lost { peer }.into()));
                }
            }
            Kind::Piece => return self.read_piece(lane, port, message.len),
            Kind::Credit => {}
        }
        if message.payload.is_none() {
            return Err(self.protocol("it sent a note with a payload"));
        }
        lane.release(port).map(|()| true).map_err(Error::from)
    }

    #[inline]
    fn read_eager(&mut self, status: Status, bytes: &[u8], rack: &mut Rack) -> Result<()> {
        self.charged += cost(bytes.len());
        if self.charged - self.freed > self.limits.credit as u64 {
            return Err(self.protocol("it sent a message without credit"));
        }
        match rack.offer(status) {
            Taker::Receive(transfer) => {
                // SAFETY: the rack has seen that the receive has room.
                unsafe { transfer.bytes.ptr.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
                self.give_credit(bytes.len(), false);
                transfer.finish(Ok(status));
            }
            Taker::Nobody(claim) => rack.keep(status, Body::Held(bytes.to_vec()), claim),
        }
        Ok(())
    }

    fn read_piece(&mut self, lane: &mut Lane, port: Port, len: usize) -> Result<bool> {
        let flow = self.inflows.front().filter(|flow| len <= flow.status.bytes - flow.done);
        let flow =
            flow.ok_or_else(|| self.protocol("it sent bytes that no receive has accepted"))?;
        let target = Span { len, ..flow.transfer.bytes.skip(flow.done) };
        // SAFETY: the target lies in the receive's buffer, which stays until the channel is stopped.
        if !unsafe { lane.channel(port).read_into(&[target])? } {
            return Ok(false);
        }
        lane.release(port)?;
        self.inflows[0].done += len;
        if let Some(flow) = self.inflows.pop_front_if(|flow| flow.done == flow.status.bytes) {
            flow.transfer.finish(Ok(flow.status));
        }
        Ok(true)
    }

    /// Tries once. If it fails, the sender's next offer fetches the credit with its answer.
    #[inline]
    fn report_credit(&mut self, lane: &mut Lane, port: Port) {
        if self.freed - self.reported >= self.limits.credit as u64 / 2 {
            // SAFETY: it has no bytes.
            _ = unsafe { self.put(lane, port, Kind::Credit, [0; 2], Span::EMPTY) };
        }
    }

    /// Gives the channel what it will take, and returns whether that was anything.
    #[inline]
    fn write(&mut self, lane: &mut Lane, port: Port) -> Result<bool> {
        let mut moved = false;
        while let Some(&(kind, number)) = self.answers.front()
            // SAFETY: it has no bytes.
            && unsafe { self.put(lane, port, kind, [number, 0], Span::EMPTY)? }
        {
            self.answers.pop_front();
            (moved, self.must_flush) = (true, true);
        }
        while let Some(&(kind, Flow { status, ref transfer, .. })) = self.unannounced.front() {
            let bytes = if kind == Kind::Eager { transfer.bytes } else { Span::EMPTY };
            // SAFETY: a send's bytes are readable.
            if !unsafe { self.put(lane, port, kind, [status.tag, status.bytes as u64], bytes)? } {
                break;
            }
            if let Some((Kind::Offer, flow)) = self.unannounced.pop_front() {
                self.offered.insert(self.offers_made, flow);
                self.offers_made += 1;
            }
            (moved, self.must_flush) = (true, true);
        }
        while !self.outflows.is_empty() && self.write_piece(lane, port)? {
            (moved, self.must_flush) = (true, true);
        }
        Ok((self.must_flush && self.flush(lane, port)?) | moved)
    }

    fn write_piece(&mut self, lane: &mut Lane, port: Port) -> Result<bool> {
        let Flow { status, ref transfer, done } = self.outflows[0];
        let (rest, channel) = (transfer.bytes.skip(done), lane.channel(port));
        let loan = Span { len: rest.len.min(self.limits.slot_size), ..rest };
        let lends = channel.borrows(&[loan]);
        let len =
            if lends { loan.len } else { loan.len.min((status.bytes / PIECES).max(LEAST_PIECE)) };
        let Some(slot) = channel.reserve(len)? else { return Ok(false) };
        let envelope = self.seal(Kind::Piece, [0; 2]);
        // SAFETY: there is room, and the send's bytes stay until the flush or until it is stopped.
        unsafe {
            if lends {
                channel.lend(envelope, &[loan])?;
            } else {
                let to =
                    Destination { ptr: slot.ptr, form: Form::Input, streaming: slot.streaming };
                Kernel::bytes().run(&[Source { ptr: rest.ptr, form: Form::Input }], &[to], len);
                channel.post(envelope)?;
            }
        }
        self.outflows[0].done += len;
        self.unflushed.extend(self.outflows.pop_front_if(|flow| flow.done == flow.status.bytes));
        Ok(true)
    }

    /// Returns whether the channel needs nothing more of us, and if so ends the sends that are out.
    #[inline]
    fn flush(&mut self, lane: &mut Lane, port: Port) -> Result<bool> {
        self.must_flush = true;
        if lane.channel(port).flush()? {
            self.must_flush = false;
            self.unflushed.drain(..).for_each(|flow| flow.transfer.finish(Ok(flow.status)));
        }
        Ok(!self.must_flush)
    }

    /// # Safety
    /// The bytes are readable.
    #[inline(always)]
    unsafe fn put(
        &mut self,
        lane: &mut Lane,
        port: Port,
        kind: Kind,
        words: [u64; 2],
        bytes: Span,
    ) -> Result<bool> {
        // SAFETY: the contracts are the same.
        let sent = unsafe { lane.send_copy(port, self.seal(kind, words), bytes)? };
        self.reported = if sent { self.freed } else { self.reported };
        Ok(sent)
    }

    #[inline]
    fn seal(&self, kind: Kind, [first, second]: [u64; 2]) -> Envelope {
        Envelope([kind as u64 | self.freed << 8, first, second])
    }

    #[cold]
    fn protocol(&self, what: &'static str) -> Error {
        transport::Error::Protocol { peer: self.rank, what }.into()
    }
}

#[inline]
fn cost(len: usize) -> u64 {
    (len + OVERHEAD) as u64
}
