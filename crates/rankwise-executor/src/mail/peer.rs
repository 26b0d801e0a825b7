//! The protocol with one peer.

use std::collections::{HashMap, VecDeque};

use rankwise_reduce::{Destination, Form, Kernel, Source};
use rankwise_transport::{self as transport, Envelope, Lane, Message, Port, Progress, Span};

use super::credit::Credit;
use super::rack::{Body, Rack, Taker};
use super::transfer::{Filter, Status, Transfer};
use crate::{Error, Result};

/// A copied message goes in about this many pieces, so that the two ends copy side by side.
const PIECES: usize = 8;
const LEAST_PIECE: usize = 16 << 10;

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
    /// The number of an offer whose receive has dropped it as too long.
    Skip,
}

const KINDS: [Kind; 7] =
    [Kind::Eager, Kind::Offer, Kind::Accept, Kind::Refuse, Kind::Piece, Kind::Credit, Kind::Skip];

/// A transfer, and how many of its bytes have gone.
struct Flow {
    status: Status,
    transfer: Transfer,
    done: usize,
}

#[derive(Default)]
pub(super) struct Peer {
    rank: usize,
    slot_size: usize,
    pub(super) credit: Credit,
    port: Option<Port>,
    pub(super) is_active: bool,
    failure: Option<Error>,

    /// A send goes through these in turn, unless it is eager.
    unannounced: VecDeque<(Kind, Flow)>,
    offered: HashMap<u64, Flow>,
    outflows: VecDeque<Flow>,
    unflushed: VecDeque<Flow>,
    must_flush: bool,
    offers_made: u64,

    answers: VecDeque<(Kind, u64)>,
    inflows: VecDeque<Flow>,
    offers_heard: u64,
}

impl Peer {
    pub(super) fn new(rank: usize, ranks: usize, slot_size: usize) -> Self {
        Self { rank, slot_size, credit: Credit::new(ranks, slot_size), ..Self::default() }
    }

    pub(super) fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    #[inline]
    pub(super) fn is_busy(&self) -> bool {
        self.must_flush || self.needs_input() || !self.answers.is_empty() || self.has_sends()
    }

    /// Whether messages may be here that their senders take for gone.
    pub(super) fn holds_copies(&self) -> bool {
        self.must_flush || self.unannounced.iter().any(|it| it.0 == Kind::Eager)
    }

    #[inline]
    fn needs_input(&self) -> bool {
        !(self.offered.is_empty() && self.inflows.is_empty())
    }

    #[inline]
    fn has_sends(&self) -> bool {
        !(self.unannounced.is_empty() && self.outflows.is_empty())
    }

    /// Returns whether the message was small and has gone.
    #[inline]
    pub(super) fn send_at_once(&mut self, lane: &mut Lane, tag: u64, bytes: &[u8]) -> Result<bool> {
        let is_next = self.failure.is_none() && self.unannounced.is_empty();
        let Some(port) = self.port.filter(|_| is_next && self.credit.affords(bytes.len())) else {
            return Ok(false);
        };
        // SAFETY: the bytes are borrowed.
        let sent = unsafe { self.put(lane, port, Kind::Eager, [tag, 0], Span::of(bytes))? };
        if sent {
            self.credit.spend(bytes.len());
            self.flush(lane, port)?;
        }
        Ok(sent)
    }

    /// Waits for the next message until `gives_up`, and receives it if it is eager and suits. All
    /// else, a failure of the channel too, stays for [`advance`](Self::advance) to find.
    #[inline(always)]
    pub(super) fn receive_at_once(
        &mut self,
        lane: &mut Lane,
        filter: Filter,
        bytes: &mut [u8],
        gives_up: impl Fn() -> bool,
    ) -> transport::Result<Option<Status>> {
        let Some(port) = self.port.filter(|_| self.failure.is_none()) else { return Ok(None) };
        // The message is looked at again below, which is quicker than carrying it out of the loop.
        lane.drive(
            #[inline(always)]
            |lane| {
                lane.push();
                let is_over = !matches!(lane.peek(port), Ok(None)) || gives_up();
                Ok::<_, transport::Error>(if is_over {
                    Progress::Done(())
                } else {
                    Progress::Stuck
                })
            },
        )?;
        let Ok(Some(Message { envelope, len, payload: Some(payload), .. })) = lane.peek(port)
        else {
            return Ok(None);
        };
        let Envelope([head, tag, _]) = envelope;
        let status = Status { source: self.rank, tag, bytes: len };
        if head as u8 != Kind::Eager as u8 || !filter.passes(&status) || len > bytes.len() {
            return Ok(None);
        }
        // SAFETY: the payload lives until the release, and there is room.
        unsafe { bytes.as_mut_ptr().copy_from_nonoverlapping(payload, len) };
        self.credit.regain(head >> 8);
        self.credit.charge(len);
        self.credit.free(len, false);
        match lane.release(port) {
            Ok(()) => self.report_credit(lane, port),
            Err(failure) => self.fail(failure.into()),
        }
        lane.push();
        Ok(Some(status))
    }

    /// Reads what has come. A failure shows again when the channel is next needed.
    #[cold]
    pub(super) fn catch_up(&mut self, lane: &mut Lane, rack: &mut Rack) {
        let Some(port) = self.port.filter(|_| self.failure.is_none()) else { return };
        while let Ok(Some(message)) = lane.peek(port)
            && self.read(lane, port, message, rack).unwrap_or(false)
        {}
    }

    pub(super) fn send(&mut self, status: Status, transfer: Transfer, is_synchronous: bool) {
        let entry = match &self.failure {
            Some(failure) => return transfer.finish(Err(failure.clone())),
            None if !is_synchronous && self.credit.spend(status.bytes) => {
                (Kind::Eager, transfer.buffered(status))
            }
            None => (Kind::Offer, transfer),
        };
        self.unannounced.push_back((entry.0, Flow { status, transfer: entry.1, done: 0 }));
    }

    pub(super) fn accept(&mut self, offer: u64, status: Status, transfer: Transfer) {
        if let Some(failure) = &self.failure {
            return transfer.finish(Err(failure.clone()));
        }
        let Some(transfer) = transfer.with_room_for(status) else {
            return self.answers.push_back((Kind::Skip, offer));
        };
        self.answers.push_back((Kind::Accept, offer));
        self.inflows.push_back(Flow { status, transfer, done: 0 });
    }

    pub(super) fn refuse(&mut self, offer: u64) {
        self.answers.push_back((Kind::Refuse, offer));
    }

    /// Returns whether anything moved. It reads only while there is a need, since the peer may
    /// rightly have left.
    #[inline]
    pub(super) fn advance(&mut self, lane: &mut Lane, rack: &mut Rack) -> Result<bool> {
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
        self.report_credit(lane, port);
        // A peer that can't write to us may be waiting for that before it reads.
        while (self.is_busy() || rack.awaits(self.rank))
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
        self.credit.regain(head >> 8);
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
            answer @ (Kind::Accept | Kind::Refuse | Kind::Skip) => {
                let flow = self
                    .offered
                    .remove(&first)
                    .ok_or_else(|| self.protocol("it answered no offer"))?;
                if answer == Kind::Accept {
                    self.outflows.push_back(flow);
                } else if answer == Kind::Skip {
                    // The sender of an eager message doesn't learn of it either.
                    flow.transfer.finish(Ok(flow.status));
                } else {
                    let peer = lane.endpoint().name_of(self.rank);
                    flow.transfer
                        .finish(Err(transport::Error::Lost { peer, was_reset: false }.into()));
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
        if !self.credit.charge(bytes.len()) {
            return Err(self.protocol("it sent a message without credit"));
        }
        match rack.offer(status) {
            Taker::Receive(transfer) => {
                self.credit.free(bytes.len(), false);
                transfer.receive(status, bytes);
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
        self.inflows[0].transfer.note_piece();
        if let Some(flow) = self.inflows.pop_front_if(|flow| flow.done == flow.status.bytes) {
            flow.transfer.finish(Ok(flow.status));
        }
        Ok(true)
    }

    /// Tries once. If it fails, the sender's next offer fetches the credit with its answer.
    #[inline]
    fn report_credit(&mut self, lane: &mut Lane, port: Port) {
        if self.credit.is_due() {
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
        let loan = Span { len: rest.len.min(self.slot_size), ..rest };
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
                let to = Destination::new(slot.ptr, Form::Input).with_streaming(slot.streaming);
                Kernel::bytes().run(&[Source { ptr: rest.ptr, form: Form::Input }], &[to], len);
                channel.post(envelope)?;
            }
        }
        self.outflows[0].done += len;
        self.outflows[0].transfer.note_piece();
        self.unflushed.extend(self.outflows.pop_front_if(|flow| flow.done == flow.status.bytes));
        Ok(true)
    }

    /// Returns whether the channel needs nothing more of us, and if so ends the sends that are out.
    #[inline]
    fn flush(&mut self, lane: &mut Lane, port: Port) -> Result<bool> {
        self.must_flush = true;
        if lane.channel(port).flush()? {
            self.must_flush = false;
            while let Some(flow) = self.unflushed.pop_front() {
                flow.transfer.finish(Ok(flow.status));
            }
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
        if sent {
            self.credit.mark_reported();
        }
        Ok(sent)
    }

    #[inline]
    fn seal(&self, kind: Kind, [first, second]: [u64; 2]) -> Envelope {
        Envelope([kind as u64 | self.credit.freed() << 8, first, second])
    }

    #[cold]
    fn protocol(&self, what: &'static str) -> Error {
        transport::Error::Protocol { peer: self.rank, what }.into()
    }
}
