//! One rank's channel to one peer's server.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, OnceLock};

use bytemuck::Zeroable;
use parking_lot::Mutex;
use rankwise_platform::Span;

use super::bundle::{Bundles, Exchange};
use super::lock::Lock;
use super::status::Status;
use super::wire::{self, Grant, Request, Verdict, abandon};
use crate::counters::Dials;
use crate::direct::{Access, Direction, Reach, Target};
use crate::endpoint::Endpoint;
use crate::error::{Error, Result};
use crate::lane::{Lane, Port, Progress};
use crate::memory::Descriptor;

/// Threads take turns on it. A failure drops its lane, and is the answer from then on.
pub(super) struct Client {
    pub(super) peer: usize,
    pub(super) endpoint: Endpoint,
    server_lane: u32,
    state: Mutex<Result<(Lane, Option<Port>)>>,
    /// Whether the peer has done all that was sent to it. It changes only under `state`.
    is_flushed: AtomicBool,
    /// The peer's, if that is on this host.
    pub(super) lock: OnceLock<Lock>,
    /// Otherwise the server takes that for the whole client, so for one of its threads at a time.
    pub(super) turn: Mutex<()>,
}

/// A client's open channel, while one thread has it.
pub(super) struct Connection<'a> {
    peer: usize,
    lane: &'a mut Lane,
    port: Port,
    is_flushed: &'a AtomicBool,
}

impl Client {
    pub(super) fn new(peer: usize, lane: Lane, server_lane: u32) -> Self {
        let endpoint = lane.endpoint().clone();
        Self {
            peer,
            endpoint,
            server_lane,
            state: Mutex::new(Ok((lane, None))),
            is_flushed: AtomicBool::new(true),
            lock: OnceLock::new(),
            turn: Mutex::default(),
        }
    }

    pub(super) fn ask(&self, request: Request) -> Result<()> {
        self.with(|connection| connection.ask(request))
    }

    /// Waits until the peer has done all that was sent to it.
    #[inline(always)]
    pub(super) fn flush(&self) -> Result<()> {
        if !self.is_flushed.load(Acquire) {
            return self.ask(Request::Flush);
        }
        if self.lock.get().is_none_or(Lock::is_served) { Ok(()) } else { Err(self.lost()) }
    }

    #[inline]
    pub(super) fn check_peer(&self, status: &Status) -> Result<()> {
        if status.is_gone(self.peer) { Err(self.lost()) } else { Ok(()) }
    }

    #[cold]
    pub(super) fn lost(&self) -> Error {
        Error::Lost { peer: self.endpoint.name_of(self.peer), was_reset: false }
    }

    /// When this returns, the channel holds none of the memory that `work` gave it.
    pub(super) fn with<T>(&self, work: impl FnOnce(&mut Connection) -> Result<T>) -> Result<T> {
        let peer = self.peer;
        let mut state = self.state.lock();
        // Taken out, so that unwinding drops it too.
        let taken = std::mem::replace(&mut *state, Err(Error::Lost { peer, was_reset: false }));
        let outcome = taken.and_then(|(mut lane, port)| {
            let port = port.map_or_else(|| self.connect(&mut lane), Ok)?;
            let is_flushed = &self.is_flushed;
            let outcome = work(&mut Connection { peer, lane: &mut lane, port, is_flushed });
            match &outcome {
                Ok(_) => *state = Ok((lane, Some(port))),
                Err(failure) => abandon(&mut lane, port, failure),
            }
            outcome
        });
        if let Err(failure) = &outcome {
            *state = Err(failure.clone());
            self.is_flushed.store(false, Relaxed);
        }
        outcome
    }

    fn connect(&self, lane: &mut Lane) -> Result<Port> {
        let port = lane.wait_for(|lane| lane.open_as(self.peer, self.server_lane))?;
        lane.channel(port).hail();
        Ok(port)
    }
}

impl Connection<'_> {
    pub(super) fn reach(&mut self) -> Reach<'_> {
        self.lane.channel(self.port).reach()
    }

    pub(super) fn dials(&mut self) -> Arc<Dials> {
        self.lane.channel(self.port).link().dials.clone()
    }

    pub(super) fn import(&mut self, descriptor: Descriptor) -> Result<(Verdict, Grant)> {
        let request = Request::Import(descriptor);
        let mut grant = [Grant::zeroed()];
        let exchange = Exchange { request, sent: Span::EMPTY, received: Span::of_mut(&mut grant) };
        // SAFETY: the grant is ours.
        Ok((unsafe { self.run([exchange].into_iter())? }, grant[0]))
    }

    /// Makes a request that has no payload either way.
    fn ask(&mut self, request: Request) -> Result<()> {
        let exchange = Exchange { request, sent: Span::EMPTY, received: Span::EMPTY };
        // SAFETY: it names no memory.
        unsafe { self.run([exchange].into_iter()).map(drop) }
    }

    /// Has the server do `accesses`, a slot at a time.
    ///
    /// # Safety
    /// Their local bytes are readable, and for gets writable and unused.
    pub(super) unsafe fn through_server(
        &mut self,
        region: u64,
        accesses: impl Iterator<Item = Access> + Clone,
    ) -> Result<()> {
        let slot_size = self.lane.endpoint().options().slot_size;
        // SAFETY: the contracts are the same, and the bundles outlive the exchanges.
        unsafe {
            let bundles = Bundles::new(region, accesses, slot_size);
            self.run(bundles.exchanges()).map(drop)?;
            bundles.deliver();
        }
        Ok(())
    }

    /// Has the NIC do `accesses` on the region at `target`. Gives those that are left, if it can't.
    ///
    /// # Safety
    /// As for [`through_server`](Self::through_server).
    pub(super) unsafe fn directly<A: Iterator<Item = Access> + Clone>(
        &mut self,
        target: Target,
        accesses: A,
    ) -> Result<impl Iterator<Item = Access> + Clone + use<A>> {
        let mut accesses = accesses.filter(|access| access.local.len > 0).peekable();
        if accesses.clone().any(|access| access.direction == Direction::Put) {
            self.is_flushed.store(false, Relaxed);
        }
        self.lane.drive(|lane| {
            let Reach::Direct(channel) = lane.channel(self.port).reach() else {
                unreachable!("only a direct channel gives a target");
            };
            let mut progress = Progress::Stuck;
            while let Some(access) = accesses.peek_mut() {
                // SAFETY: the caller vouches for the bytes until we have settled or dropped the lane.
                let taken = unsafe { channel.start(*access, target)? };
                if taken == 0 && channel.has_lapsed() {
                    break;
                } else if taken == 0 {
                    return Ok(progress);
                }
                access.local = access.local.skip(taken);
                access.offset += taken;
                accesses.next_if(|access| access.local.len == 0);
                progress = Progress::Moved;
            }
            Ok(if channel.settle()? { Progress::Done(()) } else { progress })
        })?;
        Ok(accesses)
    }

    /// Sends requests and takes replies side by side, since neither end has room for all of them.
    /// Gives the last reply's verdict.
    ///
    /// # Safety
    /// Each exchange's `sent` is readable, and its `received` is writable and unused.
    unsafe fn run(&mut self, exchanges: impl Iterator<Item = Exchange> + Clone) -> Result<Verdict> {
        let &mut Self { peer, port, .. } = self;
        let mut unanswered =
            exchanges.clone().filter(|it| it.request.reply_len().is_some()).peekable();
        let Some(last) = exchanges.clone().last() else { return Ok(Ok(())) };
        let mut unsent = exchanges.peekable();
        let mut verdict = Ok(());
        let verdict = self.lane.drive(|lane| {
            let mut progress = Progress::Stuck;
            while let Some(&Exchange { request, sent, .. }) = unsent.peek()
                // SAFETY: the caller vouches for the bytes.
                && unsafe { lane.send_copy(port, request.seal(), sent)? }
            {
                unsent.next();
                progress = Progress::Moved;
            }
            while let Some(&Exchange { received, .. }) = unanswered.peek()
                && let Some(reply) = lane.peek(port)?
            {
                if reply.len != received.len {
                    return Err(Error::Protocol { peer, what: "a reply has the wrong length" });
                }
                // SAFETY: the caller vouches for the place, which has the reply's length.
                if !unsafe { lane.channel(port).read_into(&[received])? } {
                    break;
                }
                lane.release(port)?;
                unanswered.next();
                verdict = wire::unseal(reply.envelope);
                progress = Progress::Moved;
            }
            let flushed = lane.channel(port).flush()?;
            let finished = flushed && unsent.peek().is_none() && unanswered.peek().is_none();
            Ok(if finished { Progress::Done(verdict) } else { progress })
        })?;
        // Requests are served in order.
        self.is_flushed.store(last.request.reply_len().is_some(), Release);
        Ok(verdict)
    }
}
