//! All of a rank's transfers on one lane. Nothing here blocks.

mod ending;

use std::sync::Arc;
use std::time::Duration;

use rankwise_platform::host::clock::Instant;
use rankwise_transport::progress::{Backlog, Completions, Machine};
use rankwise_transport::{Lane, Span};
use rustc_hash::FxHashMap;

use self::ending::dropped;
use crate::credit::Credit;
use crate::error::{Error, Result};
use crate::matching::{Body, MatchQueues, Purpose, Taker, Unexpected};
use crate::message::{Excess, Filter, Kind, Message, Status};
use crate::peer::{Look, Peer, Shared};
use crate::transfer::{Record, Transfer};

/// Hears of a failure of a link or of the engine, which no caller may be there to see.
pub(crate) type FailureHandler = Arc<dyn Fn(Error) + Send + Sync>;

pub(crate) struct State {
    pub(crate) rank: usize,
    size: usize,
    pub(crate) shared: Shared,
    /// By rank, once any is needed. This rank's own entry only counts what it has sent itself.
    peers: Vec<Option<Box<Peer>>>,
    /// The peers that have work, or that a posted receive names.
    active: Vec<usize>,
    /// The sends to this rank itself that wait for a receive.
    own_sends: usize,
    /// The receives that have matched a withdrawn receive's message, by its number, until its bytes
    /// are restored.
    successors: FxHashMap<u64, Transfer>,
    operations: u64,
    failure: Option<Error>,
    /// The first failure that has swallowed messages whose senders had gone on.
    pub(crate) loss: Option<Error>,
    pub(crate) on_failure: Option<FailureHandler>,
    pub(crate) allows_leaving: bool,
    is_closing: bool,
    /// Done when no send is left.
    closing: Option<Transfer>,
}

impl Machine for State {
    #[inline]
    fn poll(&mut self) -> bool {
        self.heed_abort();
        for rank in self.shared.lane.take_callers() {
            self.hear_hail(rank);
        }
        if self.active.is_empty() && !self.is_closing {
            return false;
        }
        let mut moved = false;
        for index in 0..self.active.len() {
            let rank = self.active[index];
            let peer = self.peers[rank].as_deref_mut().expect("it is active");
            moved |= peer.advance(&mut self.shared).unwrap_or_else(|failure| {
                self.lose(rank, failure);
                true
            });
        }
        if self.is_closing {
            self.turn_away(moved);
        }
        self.retire_idle_peers();
        self.shared.lane.push();
        moved
    }

    #[inline]
    fn backlog(&self) -> Backlog {
        if self.active.is_empty() && !self.shared.queues.has_posted() && self.own_sends == 0 {
            Backlog::None
        } else {
            Backlog::Light
        }
    }

    fn arm(&mut self) -> bool {
        self.buffer_sends();
        // Ranks that close may be waiting in a circle for each other's refusals.
        self.hail(self.is_closing);
        self.shared.lane.arm()
    }

    fn disarm(&mut self) {
        self.shared.lane.disarm();
    }

    fn before_sleep(&mut self) -> Option<Duration> {
        // A peer hails again when it next finds the channel full.
        for peer in self.peers.iter_mut().flatten() {
            peer.is_pressing = false;
        }
        self.retire_idle_peers();
        // Those who wait have deadlines of their own, and the others none.
        if !self.shared.lane.signal().has_waiters() {
            return None;
        }
        let limit = self.shared.lane.sleep_limit(Instant::now());
        limit.map_err(|failure| self.fail(failure.into())).ok()
    }

    #[inline(always)]
    fn completions(&mut self) -> &mut Completions {
        &mut self.shared.done
    }
}

impl State {
    pub(crate) fn new(rank: usize, size: usize, lane: Lane) -> Self {
        Self {
            rank,
            size,
            shared: Shared { lane, queues: MatchQueues::default(), done: Completions::default() },
            peers: Vec::new(),
            active: Vec::new(),
            own_sends: 0,
            successors: FxHashMap::default(),
            operations: 0,
            failure: None,
            loss: None,
            on_failure: None,
            allows_leaving: false,
            is_closing: false,
            closing: None,
        }
    }

    /// Whether a send has yet to leave.
    fn is_busy(&self) -> bool {
        self.active.iter().any(|&rank| self.known(rank).is_some_and(Peer::is_busy))
    }

    /// Whether a send that has returned has yet to leave.
    pub(crate) fn holds_copies(&self) -> bool {
        self.active.iter().any(|&rank| self.known(rank).is_some_and(Peer::holds_copies))
    }

    /// [Hails](Peer::hail) each active peer.
    pub(crate) fn hail(&mut self, anyway: bool) {
        for &rank in &self.active {
            let peer = self.peers[rank].as_deref_mut().expect("it is active");
            peer.hail(&mut self.shared.lane, anyway);
        }
    }

    /// The ranks that what is under way may be waiting for, as errors name them.
    pub(crate) fn awaited(&self) -> Vec<usize> {
        let counts = |&rank: &usize| {
            self.known(rank).is_some_and(Peer::is_busy) || self.shared.queues.awaits(rank)
        };
        let mut peers: Vec<_> = self.active.iter().copied().filter(counts).collect();
        if peers.is_empty() {
            peers.push(self.rank);
        }
        let mut names: Vec<_> = peers.into_iter().map(|rank| self.name_of(rank)).collect();
        names.sort_unstable();
        names
    }

    pub(crate) fn name_of(&self, rank: usize) -> usize {
        self.shared.lane.endpoint().name_of(rank)
    }

    #[inline]
    pub(crate) fn known(&self, rank: usize) -> Option<&Peer> {
        self.peers.get(rank)?.as_deref()
    }

    /// Sends a small message, if it can go straight into the channel.
    ///
    /// # Safety
    /// The bytes are readable.
    #[inline(always)]
    pub(crate) unsafe fn send_at_once(
        &mut self,
        to: usize,
        tag: u64,
        bytes: Span,
    ) -> Option<Result<Status>> {
        self.shared.lane.abort_cell().check().ok()?;
        let peer = self.peers.get_mut(to)?.as_deref_mut()?;
        // SAFETY: the contracts are the same.
        let outcome = unsafe { peer.send_at_once(&mut self.shared, tag, bytes) };
        if peer.is_busy() {
            self.activate(to);
        }
        match outcome {
            Ok(is_sent) => {
                is_sent.then_some(Ok(Status { source: self.rank, tag, bytes: bytes.len }))
            }
            // The next poll finds out whether the peer has left.
            Err(_) if self.allows_leaving => None,
            Err(failure) => Some(Err(failure)),
        }
    }

    /// Receives a small message straight from the channel, if nothing else could want it.
    ///
    /// # Safety
    /// The bytes are writable and unused.
    #[inline(always)]
    pub(crate) unsafe fn receive_at_once(&mut self, filter: Filter, bytes: Span) -> Look {
        let Shared { lane, queues, .. } = &mut self.shared;
        let source = filter.source.filter(|_| !queues.has_posted() && !queues.has_unexpected());
        match source.and_then(|source| self.peers.get_mut(source)?.as_deref_mut()) {
            // SAFETY: the contracts are the same.
            Some(peer) => unsafe { peer.receive_at_once(lane, filter, bytes) },
            None => Look::Other,
        }
    }

    /// # Safety
    /// The message's buffer stays borrowed until the record is done. Its ranks exist.
    #[inline]
    pub(crate) unsafe fn admit(&mut self, message: &Message) -> Arc<Record> {
        let record = self.new_record(message.address(), !message.is_receive());
        // SAFETY: the caller vouches for the bytes.
        let transfer = |excess| unsafe { Transfer::new(message.bytes, excess, record.clone()) };
        match message.kind {
            Kind::Send { to, tag, is_synchronous } => {
                self.send(to, tag, transfer(Excess::Leave), is_synchronous);
            }
            Kind::Receive { excess, .. } => self.post(Purpose::Receive, transfer(excess)),
        }
        record
    }

    pub(crate) fn probe(&mut self, filter: Filter, purpose: Purpose) -> Arc<Record> {
        let record = self.new_record(filter, false);
        // SAFETY: it has no bytes.
        self.post(purpose, unsafe { Transfer::new(Span::EMPTY, Excess::Leave, record.clone()) });
        record
    }

    /// Receives what the matched probe `number` has set aside, or puts it back if it is too long.
    ///
    /// # Safety
    /// The bytes are writable and unused until the record is done.
    pub(crate) unsafe fn receive_claimed(
        &mut self,
        number: u64,
        bytes: Span,
        excess: Excess,
        address: Filter,
    ) -> Arc<Record> {
        let record = self.new_record(address, false);
        // SAFETY: the contracts are the same.
        let transfer = unsafe { Transfer::new(bytes, excess, record.clone()) };
        match self.shared.queues.take_claimed(number) {
            Some(message)
                if excess == Excess::Leave && message.arrival.status.bytes > bytes.len =>
            {
                transfer.with_room_for(message.arrival.status, &mut self.shared.done);
                self.put_back(message);
            }
            Some(message) => {
                if message.arrival.status.bytes <= bytes.len {
                    _ = record.matched.set(message.arrival);
                }
                self.deliver(message, transfer);
            }
            None => {
                let failure = self.failure.clone().unwrap_or_else(dropped);
                transfer.finish(Err(failure), &mut self.shared.done);
            }
        }
        record
    }

    #[inline]
    fn new_record(&mut self, address: Filter, is_send: bool) -> Arc<Record> {
        // A transfer may be over before the next poll, which would notice too late.
        self.heed_abort();
        self.operations += 1;
        Record::new(self.operations, address, is_send)
    }

    #[inline(always)]
    fn heed_abort(&mut self) {
        if self.failure.is_none()
            && let Err(abort) = self.shared.lane.abort_cell().check()
        {
            self.fail(abort.into());
        }
    }

    fn send(&mut self, to: usize, tag: u64, transfer: Transfer, is_synchronous: bool) {
        let status = Status { source: self.rank, tag, bytes: transfer.bytes.len };
        // For a peer that has left, the next poll ends it.
        let peer = self.known(to).filter(|peer| !(self.allows_leaving && peer.has_left));
        if let Some(failure) = self.failure.clone().or_else(|| peer?.failure.clone()) {
            return transfer.finish(Err(failure), &mut self.shared.done);
        } else if to != self.rank {
            return self.activate(to).send(status, transfer, is_synchronous);
        }
        match self.shared.queues.arrive(status, &mut self.shared.done) {
            Taker::Receive(receive) => copy_own(status, transfer, receive, &mut self.shared.done),
            Taker::Nobody(arrival, claim) => {
                let credit = &mut self.peer(to).credit;
                let is_eager = !is_synchronous && status.bytes <= credit.eager;
                let body = if is_eager && credit.affords(status.bytes) {
                    credit.spend(status.bytes);
                    let bytes = transfer.to_vec();
                    transfer.finish(Ok(status), &mut self.shared.done);
                    Body::Eager(bytes)
                } else {
                    self.own_sends += 1;
                    Body::Own(transfer)
                };
                self.shared.queues.keep(arrival, claim, body);
            }
        }
    }

    #[inline]
    fn post(&mut self, purpose: Purpose, transfer: Transfer) {
        let Shared { queues, done, .. } = &mut self.shared;
        if let Some(failure) = &self.failure {
            return transfer.finish(Err(failure.clone()), done);
        }
        let source = transfer.record.address.source;
        let heard_all = queues.awaits_anyone();
        if let Some((message, transfer)) = queues.post(purpose, transfer, done) {
            return self.deliver(message, transfer);
        }
        let ranks = match source {
            Some(source) => source..source + 1,
            None if heard_all || !queues.awaits_anyone() => 0..0,
            None => 0..self.size,
        };
        for rank in ranks {
            if rank != self.rank && self.shared.queues.awaits(rank) {
                self.activate(rank);
            }
        }
    }

    /// Ends the small sends that wait for room, by copying them.
    pub(crate) fn buffer_sends(&mut self) {
        for &rank in &self.active {
            let peer = self.peers[rank].as_deref_mut().expect("it is active");
            peer.buffer_sends(&mut self.shared.done);
        }
    }

    /// Ends a receive or a probe, unless a message has matched it. Returns whether none had.
    pub(crate) fn cancel(&mut self, record: &Record) -> bool {
        let Some(transfer) = self.shared.queues.cancel(record) else { return false };
        transfer.finish(Err(Error::Cancelled), &mut self.shared.done);
        self.retire_idle_peers();
        true
    }

    /// Cancels a receive, or puts its message back. Returns whether the bytes are then the caller's
    /// to [restore](Self::restore).
    pub(crate) fn withdraw(&mut self, record: &Record) -> bool {
        let Some(&arrival) = record.matched.get() else {
            self.cancel(record);
            return false;
        };
        if self.is_closing
            || self.failure.is_some()
            || matches!(record.completion.get(), Some(Err(_)))
        {
            return false;
        }
        // A successor has no bytes yet, and those of the receive before it are still to come.
        let is_successor = self
            .successors
            .get(&arrival.number)
            .is_some_and(|it| it.record.number == record.number);
        if is_successor && let Some(receive) = self.successors.remove(&arrival.number) {
            receive.finish(Err(Error::Cancelled), &mut self.shared.done);
        }
        self.put_back(Unexpected { arrival, body: Body::Withdrawn });
        !is_successor
    }

    /// `record` is that of a withdrawn receive. Without `bytes`, its message never came whole.
    pub(crate) fn restore(&mut self, record: &Record, bytes: Option<Vec<u8>>) {
        let Some(&arrival) = record.matched.get() else { return };
        let done = &mut self.shared.done;
        match (self.successors.remove(&arrival.number), bytes) {
            // SAFETY: the bytes are those of the whole message.
            (Some(next), Some(bytes)) => unsafe {
                next.receive(arrival.status, bytes.as_ptr(), done)
            },
            (Some(next), None) => {
                let failure = record.completion.get().and_then(|it| it.clone().err());
                next.finish(Err(failure.unwrap_or(Error::Cancelled)), done);
            }
            (None, bytes) => self.shared.queues.restore(arrival.number, bytes),
        }
    }

    pub(crate) fn unclaim(&mut self, number: u64) {
        if let Some(message) = self.shared.queues.take_claimed(number) {
            self.put_back(message);
        }
    }

    /// Gives a message its old place, or else to a receive that has come for it meanwhile.
    fn put_back(&mut self, message: Unexpected) {
        match self.shared.queues.find_taker(message.arrival, &mut self.shared.done) {
            Taker::Receive(transfer) => self.deliver(message, transfer),
            Taker::Nobody(arrival, claim) => self.shared.queues.keep(arrival, claim, message.body),
        }
    }

    fn deliver(&mut self, Unexpected { arrival, body }: Unexpected, receive: Transfer) {
        let status = arrival.status;
        let bytes = match body {
            Body::Eager(bytes) => {
                self.free_credit(status);
                bytes
            }
            Body::Restored(bytes) => bytes,
            Body::Rendezvous(number) => {
                self.activate(status.source);
                let peer = self.peers[status.source].as_deref_mut().expect("it is active");
                return peer.accept(number, status, receive, &mut self.shared.done);
            }
            Body::Own(send) => {
                self.own_sends -= 1;
                return copy_own(status, send, receive, &mut self.shared.done);
            }
            Body::Withdrawn => return drop(self.successors.insert(arrival.number, receive)),
        };
        // SAFETY: the bytes are those of the whole message.
        unsafe { receive.receive(status, bytes.as_ptr(), &mut self.shared.done) };
    }

    /// An eager message is no longer kept.
    fn free_credit(&mut self, status: Status) {
        let is_own = status.source == self.rank;
        let peer = self.peer(status.source);
        peer.credit.free(status.bytes, is_own);
        if peer.credit.is_due() && peer.failure.is_none() {
            // Its next advance reports the credit.
            self.activate(status.source);
        }
    }

    #[cold]
    fn hear_hail(&mut self, rank: usize) {
        if rank < self.size && self.failure.is_none() && self.peer(rank).failure.is_none() {
            self.activate(rank).is_pressing = true;
        }
    }

    #[inline]
    fn retire_idle_peers(&mut self) {
        self.active.retain(|&rank| {
            let peer = self.peers[rank].as_deref_mut().expect("it is active");
            let has_work = peer.is_busy() || peer.is_pressing || peer.credit.is_due();
            peer.is_active =
                peer.failure.is_none() && (has_work || self.shared.queues.awaits(rank));
            peer.is_active
        });
    }

    #[inline]
    fn peer(&mut self, rank: usize) -> &mut Peer {
        if self.peers.is_empty() {
            self.peers.resize_with(self.size, || None);
        }
        self.peers[rank].get_or_insert_with(|| {
            let slot_size = self.shared.lane.endpoint().options().slot_size;
            Box::new(Peer::new(rank, Credit::new(self.size, slot_size)))
        })
    }

    #[inline]
    fn activate(&mut self, rank: usize) -> &mut Peer {
        if !std::mem::replace(&mut self.peer(rank).is_active, true) {
            self.active.push(rank);
        }
        self.peer(rank)
    }
}

fn copy_own(status: Status, send: Transfer, receive: Transfer, done: &mut Completions) {
    let rejection = receive.rejection_of(status);
    // SAFETY: a send's bytes are readable until it is finished.
    unsafe { receive.receive(status, send.bytes.ptr, done) };
    let refusal = |room| Err(Error::Rejected(status.overflow(status.source, room)));
    send.finish(rejection.map_or(Ok(status), refusal), done);
}
