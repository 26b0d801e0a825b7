//! A connected queue pair, and the requests that wait for a place in it.

use std::io;
use std::sync::Arc;

use rankwise_platform::verbs::{
    Completion, Depths, Failure, FailureKind, QueuePair, Verb, WorkRequest,
};
use rankwise_platform::{Interest, Span};

use super::port::HcaPort;
use crate::direct::Target;
use crate::progress::Registration;

/// Receives name no memory, so they are cheap. A peer can use up 96 for its frames and 96 for
/// freeing ours before we look, and [`REFILL`] may be waiting to be posted again.
pub(super) const DEPTHS: Depths = Depths { sends: 128, receives: 256, inline: 256 };
const REFILL: usize = 16;
/// One request in so many asks for a completion, which frees the places of those before it.
const SIGNAL_EVERY: u64 = 32;

/// Why a queue pair stopped working.
#[derive(Debug, thiserror::Error)]
pub(super) enum Breakage {
    #[error(transparent)]
    Completion(Failure),
    #[error(transparent)]
    Driver(#[from] io::Error),
}

/// What a completion says.
#[derive(Clone, Copy)]
pub(super) enum Polled {
    /// All requests up to this one are complete.
    Completed(u64),
    /// A write of the peer's has landed, with this value.
    Immediate(u32),
}

/// Requests are numbered from 1, and start and complete in that order.
pub(super) struct WorkQueue {
    pair: QueuePair,
    port: Arc<HcaPort>,
    /// The lesser of the two ports' limits on a request.
    message_limit: usize,
    /// If so, no read asks for a completion: an empty write after it does.
    misreports_reads: bool,
    /// The peer's area, which writes of no bytes name.
    pub(super) inbox: Target,
    /// The local key of ours.
    pub(super) outbox_key: u32,
    backlog: Vec<WorkRequest>,
    added: u64,
    completed: u64,
    last_signalled: u64,
    last_read: u64,
    spent_receives: usize,
    is_armed: bool,
}

impl WorkQueue {
    pub(super) fn new(
        pair: QueuePair,
        port: Arc<HcaPort>,
        limit: usize,
        inbox: Target,
        outbox_key: u32,
    ) -> Self {
        Self {
            pair,
            misreports_reads: port.device.misreports_reads(),
            port,
            message_limit: limit,
            inbox,
            outbox_key,
            backlog: Vec::with_capacity(DEPTHS.sends as usize),
            added: 0,
            completed: 0,
            last_signalled: 0,
            last_read: 0,
            spent_receives: 0,
            is_armed: false,
        }
    }

    pub(super) fn number(&self) -> u32 {
        self.pair.number()
    }

    /// The number of the latest request.
    pub(super) fn latest(&self) -> u64 {
        self.added
    }

    /// That of the latest that is known to be complete.
    pub(super) fn completed(&self) -> u64 {
        self.completed
    }

    pub(super) fn port(&self) -> &HcaPort {
        &self.port
    }

    /// How many requests wait to be posted.
    pub(super) fn backlog(&self) -> usize {
        self.backlog.len()
    }

    /// Whether request `number` has been posted, or will be by the next [`post`](Self::post).
    pub(super) fn has_place_for(&self, number: u64) -> bool {
        number <= self.completed + u64::from(DEPTHS.sends)
    }

    /// Whether a write of `len` bytes needs no key, and frees its source once it is posted.
    pub(super) fn inlines(&self, len: usize) -> bool {
        len <= self.pair.inline_limit()
    }

    /// Queues a transfer, as several requests if it is over the limit. An immediate value goes
    /// with the last.
    ///
    /// # Safety
    /// As for [`QueuePair::post`], from now on.
    pub(super) unsafe fn add(&mut self, verb: Verb, mut local: Span, lkey: u32, mut at: Target) {
        while local.len > self.message_limit {
            let part = Span { len: self.message_limit, ..local };
            self.add_one(if verb == Verb::Read { verb } else { Verb::Write }, part, lkey, at);
            local = local.skip(part.len);
            at = at.skip(part.len);
        }
        self.add_one(verb, local, lkey, at);
    }

    fn add_one(&mut self, verb: Verb, local: Span, lkey: u32, at: Target) {
        self.added += 1;
        let reads = verb == Verb::Read;
        self.backlog.push(WorkRequest {
            id: self.added,
            verb,
            local,
            lkey,
            remote: at.address,
            rkey: at.key,
            signalled: false,
            inline: !reads && self.inlines(local.len),
            // A plain write is a put, which mustn't change what an earlier get will see.
            fenced: verb == Verb::Write && local.len > 0 && self.last_read > self.completed,
        });
        if reads {
            self.last_read = self.added;
        }
        if self.added - self.last_signalled >= SIGNAL_EVERY {
            self.signal();
        }
    }

    /// Has the latest request, or an empty one after it, ask for a completion. Gives its number.
    pub(super) fn signal(&mut self) -> u64 {
        let is_trusted = |it: &WorkRequest| it.verb != Verb::Read || !self.misreports_reads;
        if !self.backlog.last().is_some_and(is_trusted) {
            self.add_one(Verb::Write, Span::EMPTY, 0, self.inbox);
        }
        if let Some(last) = self.backlog.last_mut() {
            last.signalled = true;
        }
        self.last_signalled = self.added;
        self.added
    }

    /// Whether request `number` is known to be complete. If not, a completion will tell, once the
    /// backlog is posted.
    pub(super) fn has_completed(&mut self, number: u64) -> bool {
        if self.last_signalled < number {
            self.signal();
        }
        self.completed >= number
    }

    /// Posts as much of the backlog as there are places for, with one call of the driver.
    pub(super) fn post(&mut self) -> Result<(), Breakage> {
        let in_flight = (self.added - self.completed) as usize - self.backlog.len();
        let count = self.backlog.len().min(DEPTHS.sends as usize - in_flight);
        if count == 0 {
            return Ok(());
        }
        // First, so that whoever has seen a request's effect finds it counted.
        self.port.count(|counters| {
            counters.posts += 1;
            for request in &self.backlog[..count] {
                counters.requests += 1;
                counters.inline += u64::from(request.inline);
                counters.signalled += u64::from(request.signalled);
                match request.verb {
                    Verb::Read => counters.bytes_read += request.local.len as u64,
                    _ => counters.bytes_written += request.local.len as u64,
                }
            }
        });
        // SAFETY: the callers of `add` vouch for the memory.
        unsafe { self.pair.post(&self.backlog[..count])? };
        self.backlog.drain(..count);
        Ok(())
    }

    /// Takes the oldest completion, if there is one.
    pub(super) fn poll(&mut self) -> Result<Option<Polled>, Breakage> {
        if self.spent_receives == REFILL {
            self.pair.post_receives(std::mem::take(&mut self.spent_receives))?;
        }
        match self.pair.poll()? {
            None => Ok(None),
            Some(Completion::Sent { id }) => {
                self.completed = id;
                Ok(Some(Polled::Completed(id)))
            }
            Some(Completion::Received { immediate }) => {
                self.spent_receives += 1;
                Ok(Some(Polled::Immediate(immediate)))
            }
            Some(Completion::Failed(failure)) => {
                // The peer has done all that came before the request which it refused.
                if failure.kind == FailureKind::RemoteAccess && failure.id <= self.added {
                    self.completed = self.completed.max(failure.id.saturating_sub(1));
                }
                Err(Breakage::Completion(failure))
            }
        }
    }

    /// Takes all completions of a queue pair that receives nothing, and posts what waits.
    pub(super) fn settle(&mut self) -> Result<(), Breakage> {
        while self.completed < self.added && self.poll()?.is_some() {}
        self.post()
    }

    /// Ends the queue pair, and gives what it has completed that [`poll`](Self::poll) has not.
    pub(super) fn drain(mut self) -> Vec<Polled> {
        // It fails only on a dead device, which has stopped anyway.
        _ = self.pair.stop();
        let mut polled = Vec::new();
        while let Ok(Some(completion)) = self.pair.poll() {
            match completion {
                Completion::Sent { id } => polled.push(Polled::Completed(id)),
                Completion::Received { immediate } => polled.push(Polled::Immediate(immediate)),
                Completion::Failed(_) => {}
            }
        }
        polled.push(Polled::Completed(self.completed));
        polled
    }

    /// Has the next completion wake the link. Those from before this call don't.
    pub(super) fn arm(&mut self, registration: &Registration) -> Result<(), Breakage> {
        if !std::mem::replace(&mut self.is_armed, true) {
            self.pair.arm()?;
            registration.arm(&self.pair, &[Interest::Read])?;
        }
        Ok(())
    }

    /// The link has been woken, perhaps by this.
    pub(super) fn disarm(&mut self) {
        self.is_armed = false;
    }
}
