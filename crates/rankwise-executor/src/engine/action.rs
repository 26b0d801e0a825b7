//! One pass on the host: where the plan meets channels, kernels and the caller's memory.

use rankwise_reduce::{self as kernel, Destination, Source};
use rankwise_schedule::{Operand, Segment};
use rankwise_transport::{Channel, Lane, Slot, Span};

use super::channels::Channels;
use super::label::Label;
use super::pass::Pass;
use crate::binding::for_kernel;
use crate::{Error, Result, Signature};

/// Lists that are refilled for each pass, and kept so that a warm call allocates nothing.
#[derive(Default)]
pub(super) struct Operands {
    /// Whether the call's output is to be written past the caches.
    pub(super) streams_output: bool,
    /// Whether a line that the call writes is likely to be in a core's own cache already.
    pub(super) is_hot: bool,
    /// The next byte of each message that is read. Null until its bytes can be addressed.
    pub(super) inbound: Vec<Source>,
    /// The next byte of each slot that is written.
    outbound: Vec<Destination>,
    /// The message as it lies in the caller's buffer, if it may be lent, and which sends borrow it.
    loan: Vec<Span>,
    pub(super) borrowers: Vec<bool>,
    targets: Vec<Span>,
    sources: Vec<Source>,
    destinations: Vec<Destination>,
}

// SAFETY: the pointers are written before they are followed, within one attempt.
unsafe impl Send for Operands {}

impl Pass<'_> {
    /// Returns whether it is done. If not, try again. `oldest` is the rank's first unfinished tile.
    ///
    /// # Safety
    /// The call's buffers are borrowed host memory, and the plan allows this pass now.
    #[inline]
    pub(super) unsafe fn attempt(
        &self,
        oldest: usize,
        operands: &mut Operands,
        channels: &mut Channels,
        lane: &mut Lane,
    ) -> Result<bool> {
        let Some(count) = self.elements() else { return Ok(true) };
        let signature = self.signature();
        if !self.find_messages(operands, channels, signature, count, lane)?
            || !self.find_room(operands, channels, count, lane)?
            // SAFETY: the contracts are the same, and the operands have just been found.
            || !unsafe { self.move_bytes(operands, channels, lane)? }
        {
            return Ok(false);
        }

        // A release may find that its loan was withdrawn, and then nothing must be passed on.
        for &peer in self.action.receives() {
            channels.release(self.channel(lane, peer), peer, self.tile)?;
        }
        let envelope = signature.seal(self.on_the_way(self.action.form));
        let envelope = Label::new(self.tile, oldest).attach(envelope);
        for (index, &peer) in self.action.sends().iter().enumerate() {
            let channel = self.channel(lane, peer);
            if operands.borrowers[index] {
                // SAFETY: the channel gave room and took to the loan. Lowering saw that the bytes
                // stay as they are, and the engine flushes or cancels before the call ends.
                unsafe { channel.lend(envelope, &operands.loan)? }
            } else {
                channel.post(envelope)?;
            }
        }
        Ok(true)
    }

    /// Fills `inbound`, if all messages have come. Each is checked before its bytes are used.
    #[inline]
    fn find_messages(
        &self,
        operands: &mut Operands,
        channels: &mut Channels,
        ours: Signature,
        count: usize,
        lane: &mut Lane,
    ) -> Result<bool> {
        operands.inbound.clear();
        for &peer in self.action.receives() {
            let found = channels.peek(self.channel(lane, peer), peer, ours.number, self.tile)?;
            let Some((label, message)) = found else { return Ok(false) };
            let (theirs, form) = Signature::unseal(message.envelope);
            let is_this_tiles = label.is_of(self.tile);
            if !is_this_tiles && channels.overlaps_tiles() && theirs.number == ours.number {
                return Ok(false);
            } else if !is_this_tiles || theirs != ours || message.len != count * self.size(form) {
                return Err(Error::refusal(self.cached.plan.peers()[peer], ours, theirs));
            }
            let ptr = message.payload.unwrap_or(std::ptr::null());
            operands.inbound.push(Source { ptr, form: for_kernel(form) });
        }
        Ok(true)
    }

    /// Fills `outbound`, `loan` and `borrowers`, if all sends have room.
    #[inline]
    fn find_room(
        &self,
        operands: &mut Operands,
        channels: &mut Channels,
        count: usize,
        lane: &mut Lane,
    ) -> Result<bool> {
        let form = self.on_the_way(self.action.form);
        operands.outbound.clear();
        operands.borrowers.clear();
        operands.loan.clear();
        let len = count * self.size(form);
        if let Some(holder) = self.action.lendable
            && form == self.action.form
            && len >= rankwise_transport::LEAST_LOAN
            && !self.bound.is_narrowed()
        {
            self.list_spans(&mut operands.loan, |_| holder);
        }
        for &peer in self.action.sends() {
            let channel = self.channel(lane, peer);
            let room = if channels.is_full(peer) { None } else { channel.reserve(len)? };
            let Some(slot) = room else {
                channels.note_full(peer);
                return Ok(false);
            };
            let borrows = !operands.loan.is_empty()
                && !self.is_better_copied(slot, operands)
                && channel.borrows(&operands.loan);
            operands.borrowers.push(borrows);
            if !borrows {
                let ptr = slot.ptr;
                let streaming = slot.streaming;
                operands
                    .outbound
                    .push(Destination::new(ptr, for_kernel(form)).with_streaming(streaming));
            }
        }
        Ok(true)
    }

    /// Bytes that the call writes and a peer reads go to and fro between the two caches. That costs
    /// three times a copy if the peer is far, and more than one copy if it is near.
    #[inline]
    fn is_better_copied(&self, slot: Slot, operands: &Operands) -> bool {
        let is_one_copy = self.action.sends().len() == 1;
        self.action.loan_is_written
            && (slot.streaming || slot.crosses_caches && operands.is_hot && is_one_copy)
    }

    /// Returns `false` if a message's bytes are still on their way.
    #[inline]
    unsafe fn move_bytes(
        &self,
        operands: &mut Operands,
        channels: &mut Channels,
        lane: &mut Lane,
    ) -> Result<bool> {
        // A message that is claimed blocks its channel, so it must not come to wait for room that
        // another tile has taken meanwhile.
        let may_claim = operands.outbound.is_empty()
            && (self.action.sends().is_empty() || !channels.overlaps_tiles());
        for (index, &peer) in self.action.receives().iter().enumerate() {
            if !operands.inbound[index].ptr.is_null() {
                continue;
            }
            if may_claim && self.only_stores(operands.inbound[index].form) {
                channels.claim(peer);
                self.list_spans(&mut operands.targets, |segment| segment.destinations()[0]);
                // SAFETY: the targets are this action's to write, and have the message's length.
                return Ok(unsafe { self.channel(lane, peer).read_into(&operands.targets)? });
            }
            let Some(ptr) = self.channel(lane, peer).fetch()? else { return Ok(false) };
            operands.inbound[index].ptr = ptr;
        }
        for segment in self.action.segments() {
            // SAFETY: the contracts are the same.
            unsafe { self.reduce(segment, operands) };
        }
        Ok(true)
    }

    #[inline]
    unsafe fn reduce(&self, segment: &Segment, operands: &mut Operands) {
        let Operands { inbound, outbound, sources, destinations, loan, streams_output, .. } =
            operands;
        let kernel = &self.bound.kernel;
        let count = self.count(segment);
        if count == 0
            || segment.destinations().is_empty() && outbound.is_empty() && inbound.is_empty()
        {
            return;
        }
        sources.clear();
        sources.extend(segment.sources().iter().map(|&operand| match operand {
            Operand::Received(index) => inbound[index as usize],
            local => {
                let (ptr, form) = self.locate(segment, local);
                Source { ptr, form }
            }
        }));
        let is_lent = !loan.is_empty() && outbound.len() < self.action.sends().len();
        let streams = *streams_output && !self.action.output_is_reread && !is_lent;
        destinations.clear();
        destinations.extend(segment.destinations().iter().map(|&operand| {
            let (ptr, form) = self.locate(segment, operand);
            Destination::new(ptr, form).with_streaming(streams && operand == Operand::Output)
        }));
        destinations.extend(outbound.iter().copied());
        // SAFETY: each operand has `count` elements here. The call's check saw to that for its
        // buffers, `start` for scratch, and `find_messages` and `find_room` for messages. Lowering
        // lets a destination overlap a source only element for element.
        unsafe {
            if self.bound.is_narrowed() {
                self.run_narrowed(segment, sources, destinations);
            } else {
                kernel.run(sources, destinations, count);
            }
        }
        for message in inbound {
            message.ptr = message.ptr.wrapping_add(count * kernel.size(message.form));
        }
        for slot in outbound {
            slot.ptr = slot.ptr.wrapping_add(count * kernel.size(slot.form));
        }
    }

    /// Whether the action's one message, in `form`, just goes to one place as it is.
    fn only_stores(&self, form: kernel::Form) -> bool {
        !self.bound.is_narrowed()
            && self.action.segments().iter().all(|segment| {
                match (segment.sources(), segment.destinations()) {
                    ([_], &[place]) => {
                        self.bound.kernel.is_verbatim(form, self.locate(segment, place).1)
                    }
                    _ => false,
                }
            })
    }

    /// Lists where the segments lie in `place`, with neighbours joined.
    fn list_spans(&self, spans: &mut Vec<Span>, place: impl Fn(&Segment) -> Operand) {
        spans.clear();
        for segment in self.action.segments() {
            let (ptr, form) = self.locate(segment, place(segment));
            let len = self.count(segment) * self.bound.kernel.size(form);
            match spans.last_mut() {
                _ if len == 0 => {}
                Some(last) if last.ptr.wrapping_add(last.len) == ptr => last.len += len,
                _ => spans.push(Span { ptr, len }),
            }
        }
    }

    #[inline]
    fn channel<'l>(&self, lane: &'l mut Lane, peer: usize) -> &'l mut Channel {
        lane.channel(self.cached.ports[peer])
    }
}
