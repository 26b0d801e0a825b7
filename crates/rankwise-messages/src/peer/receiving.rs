//! What a peer's packets lead to.

use rankwise_transport::progress::Completions;
use rankwise_transport::{self as transport, Lane, Message, Port, Span};

use super::{Flow, Peer, Shared};
use crate::error::{Error, Result};
use crate::matching::{Body, Taker};
use crate::message::{Filter, Status};
use crate::transfer::Transfer;
use crate::wire::{Answer, Packet};

/// The packets that one poll reads of a peer, so that a flood leaves time for the others. It is more
/// than a channel holds.
pub(super) const MOST_PER_POLL: usize = 128;

/// What a look at the channel came to.
pub(crate) enum Look {
    Nothing,
    Received(Status),
    /// It is for [`Peer::advance`] to deal with, which will find any failure too.
    Other,
}

impl Peer {
    /// Receives the next message if it is there, is eager, and suits.
    ///
    /// # Safety
    /// `bytes` are writable and unused.
    #[inline(always)]
    pub(crate) unsafe fn receive_at_once(
        &mut self,
        lane: &mut Lane,
        filter: Filter,
        bytes: Span,
    ) -> Look {
        let Some(port) = self.port.filter(|_| self.failure.is_none()) else { return Look::Other };
        let (envelope, len, payload) = match lane.peek(port) {
            Ok(None) => return Look::Nothing,
            Ok(Some(Message { envelope, len, payload: Some(at), .. })) => (envelope, len, at),
            _ => return Look::Other,
        };
        let Some((Packet::Eager { tag }, freed)) = Packet::unseal(envelope) else {
            return Look::Other;
        };
        let status = Status { source: self.rank, tag, bytes: len };
        if !filter.passes(&status) || len > bytes.len {
            return Look::Other;
        }
        // SAFETY: the payload lives until the release, and there is room.
        unsafe { bytes.ptr.copy_from_nonoverlapping(payload, len) };
        self.credit.regain(freed);
        self.credit.charge(len);
        self.credit.free(len, false);
        match lane.release(port) {
            Ok(()) => self.report_credit(lane, port),
            Err(failure) => {
                // It must hold no memory of the sends that are about to fail.
                lane.channel(port).cancel();
                self.failure = Some(failure.into());
            }
        }
        Look::Received(status)
    }

    /// A receive has matched the peer's `rendezvous`.
    pub(crate) fn accept(
        &mut self,
        rendezvous: u64,
        status: Status,
        transfer: Transfer,
        done: &mut Completions,
    ) {
        if let Some(failure) = &self.failure {
            return transfer.finish(Err(failure.clone()), done);
        }
        self.credit.free(0, false);
        let rejection = transfer.rejection_of(status);
        let answer = match transfer.with_room_for(status, done) {
            Some(transfer) => {
                self.inflows.push_back(Flow { status, transfer, done: 0 });
                Answer::ClearToSend
            }
            None => rejection.map_or(Answer::Skip, |room| Answer::Reject { room: room as u64 }),
        };
        self.answers.push_back(Packet::Answer { rendezvous, answer });
    }

    pub(crate) fn refuse(&mut self, rendezvous: u64) {
        self.credit.free(0, false);
        self.answers.push_back(Packet::Answer { rendezvous, answer: Answer::Refuse });
    }

    /// Deals with the next packet, and returns whether all of one was there.
    #[inline]
    pub(super) fn read_next(&mut self, shared: &mut Shared, port: Port) -> Result<bool> {
        let Some(message) = shared.lane.peek(port)? else { return Ok(false) };
        let Some((packet, freed)) = Packet::unseal(message.envelope) else {
            return Err(self.protocol(&shared.lane, "it sent a packet of no known kind"));
        };
        self.credit.regain(freed);
        match packet {
            Packet::Eager { tag } => return self.read_eager(shared, port, tag, message),
            Packet::Piece => return self.read_piece(shared, port, message.len),
            _ if message.payload.is_none() => {
                return Err(self.protocol(&shared.lane, "it sent a payload where none belongs"));
            }
            Packet::ReadyToSend { tag, bytes } => {
                let status = Status { source: self.rank, tag, bytes: bytes as usize };
                self.read_ready_to_send(shared, status)?;
            }
            Packet::Answer { rendezvous, answer } => {
                self.read_answer(shared, rendezvous, answer)?
            }
            Packet::Credit => {}
        }
        shared.lane.release(port)?;
        Ok(true)
    }

    #[inline]
    fn charge(&mut self, lane: &Lane, len: usize) -> Result<()> {
        if self.credit.charge(len) {
            return Ok(());
        }
        Err(self.protocol(lane, "it sent a message without credit"))
    }

    #[inline]
    fn read_eager(
        &mut self,
        Shared { lane, queues, done }: &mut Shared,
        port: Port,
        tag: u64,
        Message { len, payload, .. }: Message,
    ) -> Result<bool> {
        let fetched = if payload.is_some() { payload } else { lane.channel(port).fetch()? };
        let Some(payload) = fetched else { return Ok(false) };
        self.charge(lane, len)?;
        let status = Status { source: self.rank, tag, bytes: len };
        match queues.arrive(status, done) {
            Taker::Receive(transfer) => {
                self.credit.free(len, false);
                // SAFETY: the payload lives until the release.
                unsafe { transfer.receive(status, payload, done) };
            }
            Taker::Nobody(arrival, claim) => {
                // SAFETY: as above, and an eager one is never a loan, so it doesn't change.
                let bytes = unsafe { std::slice::from_raw_parts(payload, len) };
                queues.keep(arrival, claim, Body::Eager(bytes.to_vec()));
            }
        }
        lane.release(port)?;
        Ok(true)
    }

    fn read_ready_to_send(&mut self, shared: &mut Shared, status: Status) -> Result<()> {
        self.charge(&shared.lane, 0)?;
        let rendezvous = self.rendezvous_heard;
        self.rendezvous_heard += 1;
        match shared.queues.arrive(status, &mut shared.done) {
            Taker::Receive(transfer) => self.accept(rendezvous, status, transfer, &mut shared.done),
            Taker::Nobody(arrival, claim) => {
                shared.queues.keep(arrival, claim, Body::Rendezvous(rendezvous));
            }
        }
        Ok(())
    }

    fn read_answer(&mut self, shared: &mut Shared, rendezvous: u64, answer: Answer) -> Result<()> {
        let Some(flow) = self.announced.remove(&rendezvous) else {
            return Err(self.protocol(&shared.lane, "it answered for no message"));
        };
        let outcome = match answer {
            Answer::ClearToSend => {
                self.outflows.push_back(flow);
                return Ok(());
            }
            Answer::Skip => Ok(flow.status),
            Answer::Reject { room } => {
                Err(Error::Rejected(flow.status.overflow(self.rank, room as usize)))
            }
            Answer::Refuse => {
                let peer = shared.lane.endpoint().name_of(self.rank);
                Err(transport::Error::Lost { peer, was_reset: false }.into())
            }
        };
        flow.transfer.finish(outcome, &mut shared.done);
        Ok(())
    }

    fn read_piece(&mut self, shared: &mut Shared, port: Port, len: usize) -> Result<bool> {
        let fits = |flow: &&mut Flow| len <= flow.status.bytes - flow.done;
        let Some(flow) = self.inflows.front_mut().filter(fits) else {
            return Err(self.protocol(&shared.lane, "it sent bytes that no receive has matched"));
        };
        let target = Span { len, ..flow.transfer.bytes.skip(flow.done) };
        // SAFETY: the target lies in the receive's buffer, which stays until the channel is stopped.
        if !unsafe { shared.lane.channel(port).read_into(&[target])? } {
            return Ok(false);
        }
        shared.lane.release(port)?;
        flow.done += len;
        flow.transfer.note_piece();
        if let Some(flow) = self.inflows.pop_front_if(|flow| flow.done == flow.status.bytes) {
            flow.transfer.finish(Ok(flow.status), &mut shared.done);
        }
        Ok(true)
    }
}
