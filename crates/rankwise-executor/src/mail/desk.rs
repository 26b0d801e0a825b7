//! All of a rank's transfers. Nothing here blocks.

use std::ptr::NonNull;
use std::sync::Arc;

use rankwise_transport::{self as transport, Lane, Span};

use super::peer::Peer;
use super::rack::{Body, Posted, Probe, Rack, Taker, Unexpected, Wish};
use super::transfer::{Filter, Letter, Owner, Status, Ticket, Transfer, Waiter};
use super::tray::{Tray, Witness};
use crate::{Error, Result};

pub(super) struct Desk {
    rank: usize,
    slot_size: usize,
    rack: Rack,
    pub(super) tray: Arc<Tray>,
    pub(super) witness: Option<Witness>,
    /// By rank. This rank's own entry only counts what it has sent itself.
    peers: Vec<Option<Box<Peer>>>,
    /// The peers that have work, or that a posted receive names.
    active: Vec<usize>,
    /// The sends to this rank itself that wait for a receive.
    own_sends: usize,
    probes: u64,
    failure: Option<Error>,
    closing: bool,
}

impl Desk {
    pub(super) fn new(rank: usize, size: usize, lane: &Lane) -> Self {
        Self {
            rank,
            slot_size: lane.endpoint().options().slot_size,
            rack: Rack::default(),
            tray: Arc::default(),
            witness: None,
            peers: (0..size).map(|_| None).collect(),
            active: Vec::new(),
            own_sends: 0,
            probes: 0,
            failure: None,
            closing: false,
        }
    }

    /// Whether nothing is under way.
    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.active.is_empty() && self.rack.posted.is_empty() && self.own_sends == 0
    }

    /// The ranks that what is under way may be waiting for.
    pub(super) fn awaited(&self) -> Vec<usize> {
        let counts = |&rank: &usize| !self.closing || self.is_busy_with(rank);
        let peers: Vec<_> = self.active.iter().copied().filter(counts).collect();
        if peers.is_empty() { vec![self.rank] } else { peers }
    }

    /// Sends a small message, if it can go straight into the channel.
    #[inline]
    pub(super) fn send_at_once(
        &mut self,
        lane: &mut Lane,
        to: usize,
        tag: u64,
        bytes: &[u8],
    ) -> Result<Option<Status>> {
        let Some(peer) =
            self.peers[to].as_deref_mut().filter(|_| lane.abort_cell().check().is_ok())
        else {
            return Ok(None);
        };
        if peer.credit.lacks(bytes.len()) {
            peer.catch_up(lane, &mut self.rack);
        }
        let sent = peer.send_at_once(lane, tag, bytes);
        if sent.is_err() || peer.is_busy() {
            self.activate(to);
        }
        Ok(sent?.then_some(Status { source: self.rank, tag, bytes: bytes.len() }))
    }

    /// Receives a small message straight from the channel, if nothing else is under way or kept.
    #[inline]
    pub(super) fn receive_at_once(
        &mut self,
        lane: &mut Lane,
        filter: Filter,
        bytes: &mut [u8],
        gives_up: impl Fn() -> bool,
    ) -> Result<Option<Status>> {
        let is_clear = self.is_idle() && !self.rack.holds_any();
        let peer = filter.source.filter(|_| is_clear).and_then(|it| self.peers[it].as_deref_mut());
        let Some(peer) = peer else { return Ok(None) };
        peer.receive_at_once(lane, filter, bytes, gives_up).or_else(|failure| {
            // That is only a tick. The caller goes on by the way that has a deadline.
            if matches!(failure, transport::Error::Timeout { .. }) {
                return Ok(None);
            }
            let failure = Error::from(failure);
            self.fail(lane, failure.clone());
            Err(failure)
        })
    }

    /// # Safety
    /// The letter's bytes stay borrowed until `waiter` is told. Its ranks exist.
    #[inline]
    pub(super) unsafe fn admit(&mut self, lane: &mut Lane, letter: &mut Letter, waiter: Waiter) {
        self.heed_abort(lane);
        // SAFETY: the caller vouches for the bytes.
        let transfer = |bytes| unsafe { Transfer::new(bytes, waiter) };
        match letter {
            Letter::Send { to, tag, bytes, is_synchronous } => {
                self.send(lane, *to, *tag, transfer(Span::of(bytes)), *is_synchronous)
            }
            Letter::Receive { filter, bytes, drops_excess } => {
                let mut transfer = transfer(Span::of_mut(bytes));
                transfer.drops_excess = *drops_excess;
                self.receive(Wish::Any(*filter), transfer)
            }
        }
    }

    pub(super) fn admit_owned(&mut self, lane: &mut Lane, owner: Box<dyn Owner>) -> Arc<Ticket> {
        let (mut owner, ticket) = (NonNull::from(Box::leak(owner)), Ticket::new());
        let waiter = Waiter::Owner(owner, ticket.clone(), self.tray.clone());
        // SAFETY: nothing else touches the owner until it is told.
        let mut letter = unsafe { owner.as_mut() }.letter();
        // SAFETY: as above.
        unsafe { self.admit(lane, &mut letter, waiter) };
        ticket
    }

    /// A transfer may be over before the lane is next driven, which would notice too late.
    #[inline]
    fn heed_abort(&mut self, lane: &mut Lane) {
        if let (None, Err(abort)) = (&self.failure, lane.abort_cell().check()) {
            self.fail(lane, abort.into());
        }
    }

    fn send(
        &mut self,
        lane: &mut Lane,
        to: usize,
        tag: u64,
        transfer: Transfer,
        is_synchronous: bool,
    ) {
        let status = Status { source: self.rank, tag, bytes: transfer.bytes.len };
        if let Some(failure) = &self.failure {
            return transfer.finish(Err(failure.clone()));
        } else if to != self.rank {
            if let Some(peer) = self.peers[to].as_mut().filter(|it| it.credit.lacks(status.bytes)) {
                peer.catch_up(lane, &mut self.rack);
            }
            return self.activate(to).send(status, transfer, is_synchronous);
        }
        match self.rack.offer(status) {
            Taker::Receive(receive) => copy_own(status, transfer, receive),
            Taker::Nobody(claim) => {
                let body = if !is_synchronous && self.peer(to).credit.spend(status.bytes) {
                    // SAFETY: a send's bytes are readable.
                    let bytes =
                        unsafe { std::slice::from_raw_parts(transfer.bytes.ptr, status.bytes) }
                            .to_vec();
                    transfer.finish(Ok(status));
                    Body::Held(bytes)
                } else {
                    self.own_sends += 1;
                    Body::Own(transfer)
                };
                self.rack.keep(status, body, claim);
            }
        }
    }

    #[inline]
    pub(super) fn receive(&mut self, wish: Wish, transfer: Transfer) {
        if let Some(failure) = &self.failure {
            return transfer.finish(Err(failure.clone()));
        }
        match (self.rack.receive(wish, transfer), wish) {
            (Some((message, transfer)), _) => self.deliver(message, transfer),
            (None, Wish::Any(filter)) => self.listen(filter),
            (None, Wish::Claimed(_)) => {}
        }
    }

    /// Starts a probe, and gives its number.
    pub(super) fn probe(
        &mut self,
        lane: &mut Lane,
        filter: Filter,
        claims: bool,
        ticket: Arc<Ticket>,
    ) -> u64 {
        self.heed_abort(lane);
        // SAFETY: it has no bytes.
        let transfer = unsafe { Transfer::new(Span::EMPTY, ticket.into()) };
        self.probes += 1;
        match &self.failure {
            Some(failure) => transfer.finish(Err(failure.clone())),
            None => {
                self.rack.probe(filter, Probe { number: self.probes, claims }, transfer);
                self.listen(filter);
            }
        }
        self.probes
    }

    /// Ends a probe, and returns whether it had still found nothing.
    pub(super) fn withdraw_probe(&mut self, number: u64) -> bool {
        let is_it = |posted: &Posted| posted.probe.is_some_and(|probe| probe.number == number);
        let found_nothing = !self.rack.take_posted(is_it).is_empty();
        self.retire_idle_peers();
        found_nothing
    }

    /// Ends a receive, unless a message has matched it.
    pub(super) fn cancel(&mut self, ticket: &Arc<Ticket>) {
        for Posted { transfer, .. } in self.rack.take_posted(|it| it.transfer.has(ticket)) {
            transfer.finish(Err(Error::Cancelled));
        }
        self.retire_idle_peers();
    }

    pub(super) fn unclaim(&mut self, number: u64) {
        if let Some((message, transfer)) = self.rack.unclaim(number) {
            self.deliver(message, transfer);
        }
    }

    /// Does all that can be done now, and returns whether that was anything.
    #[inline]
    pub(super) fn advance(&mut self, lane: &mut Lane) -> bool {
        let mut moved = false;
        for index in 0..self.active.len() {
            let rank = self.active[index];
            let peer = self.peers[rank].as_deref_mut().expect("it is active");
            match peer.advance(lane, &mut self.rack) {
                Ok(any) => moved |= any,
                Err(failure) => moved |= self.lose(lane, rank, failure),
            }
        }
        if self.closing {
            self.turn_away();
        }
        self.retire_idle_peers();
        lane.push();
        moved
    }

    /// Ends every transfer, now and from here on.
    #[cold]
    pub(super) fn fail(&mut self, lane: &mut Lane, failure: Error) {
        // No buffer goes back before the channels have let go of it.
        lane.cancel();
        let failure = self.failure.get_or_insert(failure).clone();
        (self.own_sends, self.active) = (0, Vec::new());
        self.peers.iter_mut().flatten().for_each(|peer| peer.fail(failure.clone()));
        let own = self.rack.take_unexpected().into_iter().filter_map(|it| match it.body {
            Body::Own(transfer) => Some(transfer),
            Body::Held(_) | Body::Offered(_) => None,
        });
        let posted = self.rack.take_posted(|_| true).into_iter().map(|it| it.transfer);
        own.chain(posted).for_each(|transfer| transfer.finish(Err(failure.clone())));
    }

    /// From here on nothing is received, so that a peer which also closes needn't wait for us.
    pub(super) fn close(&mut self) {
        self.closing = true;
        self.turn_away();
    }

    /// For a closing that is stuck: ranks may be waiting in a circle for each other's refusals. It
    /// isn't done sooner because it opens a channel to every peer.
    pub(super) fn hear_all(&mut self) {
        if !std::mem::replace(&mut self.rack.hears_all, true) {
            self.listen(Filter { source: None, tag: None });
        }
    }

    fn turn_away(&mut self) {
        self.own_sends = 0;
        self.rack.take_posted(|_| true);
        let lingers = self.active.iter().any(|&rank| self.is_busy_with(rank));
        self.rack.hears_all &= lingers;
        for Unexpected { status, body, .. } in self.rack.take_unexpected() {
            // If we have nothing to wait for, the lane's closing tells the peer.
            if let Body::Offered(number) = body
                && lingers
                && !self.peer(status.source).has_failed()
            {
                self.activate(status.source).refuse(number);
            }
        }
    }

    fn is_busy_with(&self, rank: usize) -> bool {
        self.peers[rank].as_ref().is_some_and(|peer| peer.is_busy())
    }

    fn deliver(&mut self, Unexpected { status, body, .. }: Unexpected, receive: Transfer) {
        match body {
            Body::Held(bytes) => {
                let is_own = status.source == self.rank;
                let credit = &mut self.peer(status.source).credit;
                credit.free(status.bytes, is_own);
                if credit.is_due() {
                    // Its next advance reports the credit.
                    self.activate(status.source);
                }
                receive.receive(status, &bytes);
            }
            Body::Offered(number) => self.activate(status.source).accept(number, status, receive),
            Body::Own(send) => {
                self.own_sends -= 1;
                copy_own(status, send, receive);
            }
        }
    }

    /// Fails what needs `rank`. A receive from anyone fails only when no peer is left.
    #[cold]
    fn lose(&mut self, lane: &mut Lane, rank: usize, failure: Error) -> bool {
        let is_gone = matches!(failure, Error::Transport(transport::Error::Lost { .. }));
        if let Some(witness) = self.witness.clone().filter(|_| self.peer(rank).holds_copies()) {
            self.tray.put_loss(witness, failure.clone());
        }
        let peer = self.peer(rank);
        peer.stop(lane, is_gone);
        peer.fail(failure.clone());
        let is_lost = |(rank, peer): (usize, &Option<Box<Peer>>)| {
            rank == self.rank || peer.as_ref().is_some_and(|peer| peer.has_failed())
        };
        let is_alone = self.peers.iter().enumerate().all(is_lost);
        let needs_it = |it: &Posted| it.filter.source.map_or(is_alone, |source| source == rank);
        for Posted { transfer, .. } in self.rack.take_posted(needs_it) {
            transfer.finish(Err(failure.clone()));
        }
        true
    }

    #[inline]
    fn listen(&mut self, filter: Filter) {
        let ranks = filter.source.map_or(0..self.peers.len(), |source| source..source + 1);
        let own = self.rank;
        ranks.filter(|&rank| rank != own).for_each(|rank| _ = self.activate(rank));
    }

    #[inline]
    fn retire_idle_peers(&mut self) {
        self.active.retain(|&rank| {
            let peer = self.peers[rank].as_deref_mut().expect("it is active");
            peer.is_active = !peer.has_failed() && (peer.is_busy() || self.rack.awaits(rank));
            peer.is_active
        });
    }

    #[inline]
    fn peer(&mut self, rank: usize) -> &mut Peer {
        let ranks = self.peers.len();
        self.peers[rank].get_or_insert_with(|| Box::new(Peer::new(rank, ranks, self.slot_size)))
    }

    #[inline]
    fn activate(&mut self, rank: usize) -> &mut Peer {
        if !std::mem::replace(&mut self.peer(rank).is_active, true) {
            self.active.push(rank);
        }
        self.peer(rank)
    }
}

fn copy_own(status: Status, send: Transfer, receive: Transfer) {
    // SAFETY: a send's bytes are readable until it is finished.
    receive.receive(status, unsafe { std::slice::from_raw_parts(send.bytes.ptr, status.bytes) });
    send.finish(Ok(status));
}
