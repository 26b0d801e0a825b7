//! One action on one tile: where the plan meets channels, kernels and the caller's memory.

use rankwise_reduce::{self as kernel, Destination, Source};
use rankwise_schedule::{Action, Form, Operand, Segment};
use rankwise_transport::{Channel, Lane, Span};

use super::Job;
use crate::backend::Backend;
use crate::cache::Prepared;
use crate::{Error, Result, Signature};

/// Lists that are refilled for each action, and kept so that a warm call allocates nothing.
#[derive(Default)]
pub(super) struct Operands {
    /// The next byte of each message that is read. Null until its bytes can be addressed.
    inbound: Vec<Source>,
    /// The next byte of each slot that is written.
    outbound: Vec<Destination>,
    /// The message as it lies in the caller's buffer, if it may be lent, and which sends borrow it.
    loan: Vec<Span>,
    borrowers: Vec<bool>,
    targets: Vec<Span>,
    sources: Vec<Source>,
    destinations: Vec<Destination>,
}

// SAFETY: the pointers are written before they are followed, within one attempt.
unsafe impl Send for Operands {}

pub(super) struct Attempt<'a> {
    pub(super) job: &'a Job,
    pub(super) prepared: &'a Prepared,
    pub(super) action: &'a Action,
    pub(super) tile: usize,
}

impl Attempt<'_> {
    /// Returns whether the action is done. If not, try again with the same `enqueued`.
    ///
    /// # Safety
    /// The job's buffers are borrowed, and the plan allows this action on this tile now.
    #[inline]
    pub(super) unsafe fn run<B: Backend>(
        &self,
        backend: &mut B,
        operands: &mut Operands,
        enqueued: &mut Option<u64>,
        lane: &mut Lane,
    ) -> Result<bool> {
        let count: usize = self.action.segments.iter().map(|segment| self.count(segment)).sum();
        // The first tile's messages go even when empty, so that their signatures are compared.
        if count == 0 && self.tile > 0 {
            return Ok(true);
        }
        let signature = self.signature();
        if enqueued.is_none() {
            if !self.find_messages(operands, signature, count, lane)?
                || !self.find_room::<B>(operands, count, lane)?
                // SAFETY: the contracts are the same, and the operands have just been found.
                || !unsafe { self.move_bytes(backend, operands, lane)? }
            {
                return Ok(false);
            }
            *enqueued = Some(backend.mark());
        }
        if enqueued.take_if(|&mut mark| backend.has_reached(mark)).is_none() {
            return Ok(false);
        }

        // A release may find that its loan was withdrawn, and then nothing must be passed on.
        for &peer in &self.action.receives {
            self.channel(lane, peer).release()?;
        }
        let envelope = signature.seal(self.sent_form());
        for (index, &peer) in self.action.sends.iter().enumerate() {
            let channel = self.channel(lane, peer);
            if B::LENDS && operands.borrowers[index] {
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
        ours: Signature,
        count: usize,
        lane: &mut Lane,
    ) -> Result<bool> {
        operands.inbound.clear();
        for &peer in &self.action.receives {
            let Some(message) = self.channel(lane, peer).peek()? else { return Ok(false) };
            let (theirs, form) = Signature::unseal(message.envelope);
            if theirs != ours || message.len != count * self.size(form) {
                return Err(refusal(self.prepared.plan.peers()[peer], ours, theirs));
            }
            let ptr = message.payload.unwrap_or(std::ptr::null());
            operands.inbound.push(Source { ptr, form: for_kernel(form) });
        }
        Ok(true)
    }

    /// Fills `outbound`, `loan` and `borrowers`, if all sends have room.
    #[inline]
    fn find_room<B: Backend>(
        &self,
        operands: &mut Operands,
        count: usize,
        lane: &mut Lane,
    ) -> Result<bool> {
        let form = self.sent_form();
        operands.outbound.clear();
        operands.borrowers.clear();
        operands.loan.clear();
        let len = count * self.size(form);
        if let Some(holder) = self.action.lendable
            && B::LENDS
            && form == self.action.form
            && len >= rankwise_transport::LEAST_LOAN
        {
            self.list_spans(&mut operands.loan, |_| holder);
        }
        for &peer in &self.action.sends {
            let channel = self.channel(lane, peer);
            let Some(slot) = channel.reserve(len)? else { return Ok(false) };
            let borrows = !operands.loan.is_empty() && channel.borrows(&operands.loan);
            operands.borrowers.push(borrows);
            if !borrows {
                let (ptr, streaming) = (slot.ptr, slot.streaming);
                operands.outbound.push(Destination { ptr, form: for_kernel(form), streaming });
            }
        }
        Ok(true)
    }

    /// Returns `false` if a message's bytes are still on their way.
    #[inline]
    unsafe fn move_bytes<B: Backend>(
        &self,
        backend: &mut B,
        operands: &mut Operands,
        lane: &mut Lane,
    ) -> Result<bool> {
        for (index, &peer) in self.action.receives.iter().enumerate() {
            if !operands.inbound[index].ptr.is_null() {
                continue;
            }
            if B::LENDS
                && operands.outbound.is_empty()
                && self.only_stores(operands.inbound[index].form)
            {
                self.list_spans(&mut operands.targets, |segment| segment.destinations[0]);
                // SAFETY: the targets are this action's to write, and have the message's length.
                return Ok(unsafe { self.channel(lane, peer).read_into(&operands.targets)? });
            }
            let Some(ptr) = self.channel(lane, peer).fetch()? else { return Ok(false) };
            operands.inbound[index].ptr = ptr;
        }
        for segment in &self.action.segments {
            // SAFETY: the contracts are the same.
            unsafe { self.reduce(segment, backend, operands) };
        }
        Ok(true)
    }

    #[inline]
    unsafe fn reduce(
        &self,
        segment: &Segment,
        backend: &mut impl Backend,
        operands: &mut Operands,
    ) {
        let Operands { inbound, outbound, sources, destinations, loan, .. } = operands;
        let (kernel, count) = (&self.job.kernel, self.count(segment));
        if count == 0
            || segment.destinations.is_empty() && outbound.is_empty() && inbound.is_empty()
        {
            return;
        }
        sources.clear();
        sources.extend(segment.sources.iter().map(|&operand| match operand {
            Operand::Received(index) => inbound[index as usize],
            local => {
                let (ptr, form) = self.locate(segment, local);
                Source { ptr, form }
            }
        }));
        let is_lent = !loan.is_empty() && outbound.len() < self.action.sends.len();
        let streams = self.job.streams_output && !self.action.output_is_reread && !is_lent;
        destinations.clear();
        destinations.extend(segment.destinations.iter().map(|&operand| {
            let (ptr, form) = self.locate(segment, operand);
            Destination { ptr, form, streaming: streams && operand == Operand::Output }
        }));
        destinations.extend(outbound.iter().copied());
        // SAFETY: each operand has `count` elements here. The call's check saw to that for its
        // buffers, `start` for scratch, and `find_messages` and `find_room` for messages. Lowering
        // lets a destination overlap a source only element for element.
        unsafe { backend.enqueue(kernel, sources, destinations, count) };
        for message in inbound {
            message.ptr = message.ptr.wrapping_add(count * kernel.size(message.form));
        }
        for slot in outbound {
            slot.ptr = slot.ptr.wrapping_add(count * kernel.size(slot.form));
        }
    }

    /// Whether the action's one message, in `form`, just goes to one place as it is.
    fn only_stores(&self, form: kernel::Form) -> bool {
        self.action.segments.iter().all(|segment| {
            match (&segment.sources[..], &segment.destinations[..]) {
                ([_], &[place]) => self.job.kernel.is_verbatim(form, self.locate(segment, place).1),
                _ => false,
            }
        })
    }

    /// Lists where the segments lie in `place`, with neighbours joined.
    fn list_spans(&self, spans: &mut Vec<Span>, place: impl Fn(&Segment) -> Operand) {
        spans.clear();
        for segment in &self.action.segments {
            let (ptr, form) = self.locate(segment, place(segment));
            let len = self.count(segment) * self.job.kernel.size(form);
            match spans.last_mut() {
                _ if len == 0 => {}
                Some(last) if last.ptr.wrapping_add(last.len) == ptr => last.len += len,
                _ => spans.push(Span { ptr, len }),
            }
        }
    }

    /// The address and form of this tile of a segment, in local memory.
    #[inline]
    fn locate(&self, segment: &Segment, operand: Operand) -> (*mut u8, kernel::Form) {
        let Prepared { plan, binding, .. } = self.prepared;
        let extent = &binding.extents[segment.chunk];
        let passed = self.tile * binding.tile * self.size(Form::Input);
        match operand {
            Operand::Input => {
                (self.job.input.cast_mut().wrapping_add(extent.input + passed), kernel::Form::Input)
            }
            Operand::Output => {
                (self.job.output.wrapping_add(extent.output + passed), kernel::Form::Result)
            }
            Operand::Scratch(cell, form) => {
                let cell = self.tile % plan.window() * plan.cells() + cell as usize;
                (self.job.scratch.wrapping_add(cell * binding.cell_size), for_kernel(form))
            }
            Operand::Received(_) => unreachable!("a message is not local memory"),
        }
    }

    /// The elements of a segment in this tile.
    #[inline]
    fn count(&self, segment: &Segment) -> usize {
        let binding = &self.prepared.binding;
        binding.extents[segment.chunk]
            .len
            .saturating_sub(self.tile * binding.tile)
            .min(binding.tile)
    }

    /// What this action's messages must carry.
    #[inline]
    fn signature(&self) -> Signature {
        let mut signature = self.job.signature;
        if signature.is_uneven() {
            // Both ends of a message know the lengths of its chunks, if no others.
            let extents = &self.prepared.binding.extents;
            signature.count =
                self.action.segments.iter().map(|it| extents[it.chunk].len as u64).sum();
        }
        signature
    }

    #[inline]
    fn sent_form(&self) -> Form {
        match self.action.form {
            // Only this rank knows its factor.
            Form::Input if self.job.kernel.scales_inputs() => Form::Partial,
            form => form,
        }
    }

    #[inline]
    fn size(&self, form: Form) -> usize {
        self.job.kernel.size(for_kernel(form))
    }

    #[inline]
    fn channel<'l>(&self, lane: &'l mut Lane, peer: usize) -> &'l mut dyn Channel {
        lane.channel(self.prepared.ports[peer])
    }
}

/// The error for a message that isn't the one expected.
#[cold]
pub(super) fn refusal(peer: usize, ours: Signature, theirs: Signature) -> Error {
    if theirs != ours {
        return Error::Mismatch { peer, ours: ours.into(), theirs: theirs.into() };
    }
    let what = "a message has the wrong length, as when ranks use different templates";
    rankwise_transport::Error::Protocol { peer, what }.into()
}

#[inline]
pub(super) fn for_kernel(form: Form) -> kernel::Form {
    match form {
        Form::Input => kernel::Form::Input,
        Form::Partial => kernel::Form::Partial,
        Form::Result => kernel::Form::Result,
    }
}
