//! A link's queue pairs, one after another.
//!
//! They are made in numbered *attempts*. In each, both ends send an offer over TCP that says how many
//! frames they have received, connect, and say that they are ready. Neither writes before the other
//! is, since packets to a queue pair that isn't connected use up retries. An end whose queue pair
//! fails starts the next attempt, and an end that hears of a later attempt joins it.
//!
//! An attempt that follows a failure takes the next *turn*, and so goes to another rail. One that
//! only replaces a sound queue pair stays.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::Zeroable;
use rankwise_platform::Interest;
use rankwise_platform::host::clock::Instant;
use rankwise_platform::verbs::{FailureKind, QueuePair};

use super::control::{Control, Note, OFFER, READY, RECEIPT};
use super::inbox::Inbox;
use super::layout::{self, Memory};
use super::offer::Offer;
use super::port::{HcaPort, is_shortage};
use super::rails;
use super::work_queue::{Breakage, DEPTHS, WorkQueue};
use crate::adapter::LinkParts;
use crate::connector::Connector;
use crate::error::{Error, Result};
use crate::progress::{Registration, Signal};
use crate::reconnect::{Action, Event, Policy, Reconnector};

/// A dying peer's NIC may refuse a request just before its socket closes. A failure waits this
/// long for that, so as not to blame the network.
const GRACE: Duration = Duration::from_millis(50);
/// With retry off, how long an address may take to resolve. That can time out while many ranks
/// connect at once.
const RESOLVING: Duration = Duration::from_secs(10);
/// How many queue pairs in a row may be replaced before one has worked.
const MOST_UNPROVEN: u32 = 3;
/// The tries that a link with several rails gets at least, even with retry off. With the default wait
/// they outlast as long an outage of all rails as a lone queue pair does.
const FAILOVER_TRIES: u32 = 6;

pub(super) struct Connection {
    phase: Phase,
    /// The queue pair that was given up, until its last completions are taken.
    pub(super) broken: Option<WorkQueue>,
    pub(super) peer: usize,
    /// The rank's own port, and that of the latest attempt.
    pub(super) home: Arc<HcaPort>,
    pub(super) port: Arc<HcaPort>,
    control: Control,
    connector: Arc<dyn Connector>,
    policy: Policy,
    reconnector: Reconnector,
    pub(super) signal: Arc<Signal>,
    pub(super) registration: Arc<Registration>,
    /// Our latest attempt, the rail that it is on, and the turn of the next.
    attempt: u32,
    pub(super) rail: usize,
    turn: u32,
    good: Good,
    /// How often it has lost a stripe and gone on without.
    pub(super) failovers: u64,
    /// Whether a rank may put and get through it. That is cut short by a move, so the link then
    /// stays on its port for as long as the NIC does.
    pub(super) has_windows: bool,
    /// Whether the peer has ever offered a port on which its windows' keys are no good.
    pub(super) has_peer_moved: bool,
    /// The drained rails that it has tried to leave, since it was last on another.
    left: Vec<usize>,
    /// See [`rails::stride`]. The first offers' random numbers pick the end.
    drifts: Option<bool>,
    /// The peer's latest offer, and the latest attempt in which it has connected.
    theirs: Option<Note>,
    ready: u32,
    /// The count in our latest receipt.
    receipted: u64,
}

/// The last attempt that worked, or the first.
struct Good {
    attempt: u32,
    rail: usize,
    turn: u32,
}

enum Phase {
    Resting,
    /// With the outbox's key on its port, and the moment at which connecting began.
    Offered(QueuePair, Offer, u32, Option<Instant>),
    /// With the peer's offer.
    Connected(WorkQueue, Note),
    /// Until it is known to work, with the request that will show it.
    Live(WorkQueue, Option<u64>),
    /// It fails at this moment, unless the peer turns out to be gone.
    Failing(Instant, Error),
    Closed,
}

/// What [`Connection::advance`] has come to.
pub(super) enum Step {
    Again,
    /// There is a new queue pair. The peer has `received` so many frames, and `holds` these units.
    Resumed {
        received: u64,
        holds: u128,
    },
    /// The peer has this many frames.
    Receipt(u64),
    /// The peer has sent this about a stripe.
    Stripe(Box<Note>),
    /// Nothing more for now, and for at most this long.
    Wait(Option<Duration>),
}

impl Connection {
    pub(super) fn new(home: Arc<HcaPort>, port: Arc<HcaPort>, parts: LinkParts) -> Self {
        let LinkParts { peer, control, connector, policy, signal, registration, .. } = parts;
        port.subscribe(&signal);
        let mut connection = Self {
            phase: Phase::Resting,
            broken: None,
            peer,
            home,
            port,
            control: Control::new(peer, control),
            connector,
            policy,
            reconnector: Reconnector::new(policy, Instant::now()),
            signal,
            registration,
            attempt: 0,
            rail: 0,
            turn: 0,
            good: Good { attempt: 1, rail: 0, turn: 0 },
            failovers: 0,
            has_windows: false,
            has_peer_moved: false,
            left: Vec::new(),
            drifts: None,
            theirs: None,
            ready: 0,
            receipted: 0,
        };
        connection.note_rails(connection.home.rails.len());
        connection
    }

    /// One of the link's ends has this many.
    fn note_rails(&mut self, rails: usize) {
        if rails > 1 && !self.policy.is_on() {
            self.reconnector.allow(FAILOVER_TRIES.max(rails as u32));
        }
    }

    pub(super) fn is_live(&self) -> bool {
        matches!(self.phase, Phase::Live(..))
    }

    pub(super) fn is_backlogged(&self) -> bool {
        matches!(&self.phase, Phase::Live(queue, _) if queue.backlog() > 0)
    }

    pub(super) fn queue(&mut self) -> Option<&mut WorkQueue> {
        if let Phase::Live(queue, _) = &mut self.phase { Some(queue) } else { None }
    }

    pub(super) fn queue_and_port(&mut self) -> Option<(&mut WorkQueue, &HcaPort)> {
        if let Phase::Live(queue, _) = &mut self.phase { Some((queue, &self.port)) } else { None }
    }

    pub(super) fn retries(&self) -> bool {
        self.policy.is_on()
    }

    pub(super) fn reconnections(&self) -> u64 {
        self.reconnector.reconnections() + self.control.reconnections() + self.failovers
    }

    fn report(&mut self, event: Event) {
        self.reconnector.handle(event, Instant::now());
    }

    /// Takes note that the requests up to `completed` are.
    pub(super) fn complete(&mut self, completed: u64) {
        if let Phase::Live(_, proof) = &mut self.phase
            && proof.take_if(|proof| *proof <= completed).is_some()
        {
            self.good = Good { attempt: self.attempt, rail: self.rail, turn: self.turn };
            self.report(Event::Established);
            self.signal.notify();
        }
    }

    /// Has the next completion wake the link.
    pub(super) fn arm(&mut self) -> std::result::Result<(), Breakage> {
        let Phase::Live(queue, _) = &mut self.phase else { return Ok(()) };
        queue.arm(&self.registration)
    }

    /// Takes in what has woken the link. Gives how soon to do so again regardless.
    pub(super) fn service(&mut self) -> Result<Option<Duration>> {
        if let Phase::Live(queue, _) = &mut self.phase {
            queue.disarm();
            if let Some(fault) = self.port.fault_of(queue.number()) {
                self.give_up(&fault, self.may_be_refusal());
            } else if let Some(event) = self.port.present_outage()
                && (self.policy.is_on() || self.can_move())
            {
                self.give_up(&event, false);
            }
        }
        self.control.service()
    }

    /// Whether it has another rail, and nothing would be lost by going there now.
    fn can_move(&self) -> bool {
        self.home.rails.len() > 1 && !self.has_windows
    }

    pub(super) fn is_drained(&self, port: &HcaPort) -> bool {
        port.choice
            .addresses
            .iter()
            .any(|it| self.connector.is_drained(it.1.address.to_canonical()))
    }

    /// Whether its port is drained, and it has yet to try another.
    pub(super) fn should_leave(&mut self) -> bool {
        if !self.is_drained(&self.port) {
            self.left.clear();
            return false;
        }
        self.can_move() && !self.left.contains(&self.rail)
    }

    pub(super) fn leave(&mut self) {
        self.left.push(self.rail);
        self.give_up("its interface is drained", false);
    }

    /// Whether the queue pair may have ended only because one end refused a key, as it does when a
    /// lane's memory is gone. That is no reason for the other lanes to fail.
    fn may_be_refusal(&self) -> bool {
        !self.port.has_failed() && self.attempt.saturating_sub(self.good.attempt) < MOST_UNPROVEN
    }

    /// `has_transfers` says whether a request may have named a key of some lane's.
    #[cold]
    pub(super) fn break_off(&mut self, breakage: &Breakage, has_transfers: bool) {
        let Some(number) = self.queue().map(|queue| queue.number()) else { return };
        let mut cause = breakage.to_string();
        if let Some(event) = self.port.fault_of(number).or_else(|| self.port.recent_outage()) {
            cause += &format!(", after the event \"{event}\"");
        }
        let kind =
            if let Breakage::Completion(it) = breakage { it.kind } else { FailureKind::Other };
        if kind == FailureKind::RetriesExceeded {
            cause += if self.port.is_active() {
                "; the peer's port is down or out of reach"
            } else {
                "; this rank's port is down"
            };
        }
        let is_refusal =
            kind == FailureKind::Flushed || (kind == FailureKind::RemoteAccess && has_transfers);
        self.give_up(&cause, is_refusal && self.may_be_refusal());
    }

    /// Ends the attempt. If its queue pair `is_replaceable`, that is no failure.
    #[cold]
    pub(super) fn give_up(&mut self, why: &str, is_replaceable: bool) {
        let cause = format!("{}: {why}", self.port.name);
        tracing::debug!(self.peer, self.attempt, cause, "a queue pair is given up");
        self.end_attempt(if is_replaceable { Event::Replaced } else { Event::Failed(cause) });
    }

    fn end_attempt(&mut self, event: Event) {
        tracing::debug!(self.peer, self.attempt, ?event, "no queue pair");
        self.turn += u32::from(matches!(event, Event::Failed(_)));
        self.enter(Phase::Resting);
        self.report(event);
        self.signal.notify();
    }

    fn enter(&mut self, phase: Phase) {
        // The peer may have written to it before its word came that it was ready.
        if let Phase::Connected(queue, _) | Phase::Live(queue, _) =
            std::mem::replace(&mut self.phase, phase)
        {
            self.broken = Some(queue);
        }
    }

    /// Takes one step. The [`broken`](Self::broken) queue pair is to be emptied before each.
    pub(super) fn advance(&mut self, memory: &Memory, inbox: &mut Inbox) -> Result<Step> {
        // Before any later note.
        if self.ready == self.attempt && matches!(self.phase, Phase::Connected(..)) {
            return Ok(self.resume());
        } else if let Some(note) = self.control.receive()? {
            return Ok(self.hear(note));
        }
        let now = Instant::now();
        let mut until = match &self.phase {
            Phase::Failing(moment, failure) if now >= *moment => return Err(failure.clone()),
            Phase::Failing(moment, _) => return Ok(Step::Wait(Some(*moment - now))),
            Phase::Live(..) if self.reconnector.has_tries() => Some(now + self.policy.tick()),
            _ => None,
        };
        match self.reconnector.poll(now) {
            Action::Start => {
                self.report(Event::Reached);
                let offered = self.offer(memory, inbox);
                return self.bear(offered).map(|()| Step::Again);
            }
            Action::Recovered { after, cause } => {
                let peer = self.peer;
                let port = &self.port.name;
                tracing::warn!("reconnected to rank {peer} over {port} after {after:.1?}: {cause}");
            }
            Action::GiveUp(cause) => {
                let failure = Error::Rdma { peer: self.peer, cause: cause.into() };
                self.enter(Phase::Failing(now + GRACE, failure));
                return Ok(Step::Again);
            }
            Action::Wait(moment) => until = until.or(moment),
        }
        if let Some(theirs) = self.theirs.filter(|theirs| theirs.attempt == self.attempt)
            && matches!(self.phase, Phase::Offered(..))
        {
            let connected = self.connect(theirs);
            self.bear(connected)?;
            // If it has timed out, the other links get their turn first.
            let is_resolving = matches!(self.phase, Phase::Offered(..));
            return Ok(if is_resolving { Step::Wait(Some(Duration::ZERO)) } else { Step::Again });
        }
        // Of the links that share the port, the last to ask is woken, and wakes the others.
        if self.is_live() {
            let watched = self.registration.arm(&*self.port.device, &[Interest::Read]);
            watched.map_err(|cause| Error::link(self.peer, cause))?;
        }
        Ok(Step::Wait(until.map(|moment| moment - now)))
    }

    /// Ends the attempt if a part of it has failed, or the link if no other attempt would help.
    fn bear(&mut self, outcome: Result<()>) -> Result<()> {
        match outcome {
            Ok(()) => {}
            Err(Error::Rdma { cause, .. }) => self.end_attempt(Event::Failed(cause.to_string())),
            Err(own) if is_shortage(&own) => return Err(own),
            Err(other) => self.give_up(&other.to_string(), false),
        }
        Ok(())
    }

    fn hear(&mut self, note: Note) -> Step {
        match note.kind {
            RECEIPT => return Step::Receipt(note.received),
            READY => self.ready = note.attempt,
            OFFER => {
                self.theirs = Some(note);
                self.has_peer_moved |= note.is_home == 0;
                self.note_rails(note.rails.into());
                // Offers that cross may be for different turns, and so for different rails.
                if (note.attempt, note.turn) > (self.attempt, self.turn) {
                    if !matches!(self.phase, Phase::Resting | Phase::Failing(..)) {
                        self.give_up("the peer's end has failed", note.turn <= self.turn);
                    }
                    self.turn = self.turn.max(note.turn);
                    self.report(Event::PeerStarted);
                }
            }
            _ if note.attempt == self.attempt && self.is_live() => {
                return Step::Stripe(Box::new(note));
            }
            _ => {}
        }
        Step::Again
    }

    fn offer(&mut self, memory: &Memory, inbox: &mut Inbox) -> Result<()> {
        let next = self.attempt.saturating_add(1);
        let attempt = self.theirs.map_or(next, |theirs| theirs.attempt.max(next));
        let rails = self.home.rails.len();
        let turns = (self.turn - self.good.turn) as usize;
        if self.reconnector.has_tries() && (turns > 0 || attempt == 1) {
            let stride = rails::stride(turns, rails, self.drifts == Some(true));
            let (rail, port) = self.home.working_rail(self.good.rail + stride)?;
            self.rail = rail;
            self.port.unsubscribe(&self.signal);
            self.port = port;
            self.port.subscribe(&self.signal);
        }
        let Self { peer, ref port, turn, .. } = *self;
        let target = memory.inbox_with(port.keys_for_link(memory.inbox.id(), peer)?);
        let outbox_key = port.keys_for_link(memory.outbox.id(), peer)?.local;
        let (pair, offer) = Offer::make(port, peer, DEPTHS, target, memory.slot_size)?;
        let note = Note {
            kind: OFFER,
            received: inbox.received,
            holds: layout::pack(inbox.take_stock()),
            turn,
            rails: rails.try_into().unwrap_or(u8::MAX),
            is_home: Arc::ptr_eq(port, &self.home).into(),
            offer,
            ..Note::zeroed()
        };
        self.attempt = attempt;
        self.send(note);
        self.phase = Phase::Offered(pair, offer, outbox_key, None);
        Ok(())
    }

    /// On Ethernet this blocks, for a second at most, while the kernel resolves the peer's address.
    fn connect(&mut self, theirs: Note) -> Result<()> {
        let Self { peer, ref port, .. } = *self;
        let Phase::Offered(pair, ours, _, since) = &mut self.phase else { return Ok(()) };
        self.drifts.get_or_insert(ours.psn > theirs.offer.psn);
        let path = ours.path_to(&theirs.offer, &port.choice, &port.options);
        let path = path.map_err(|why| port.failure(peer, why))?;
        let since = *since.get_or_insert_with(Instant::now);
        let is_only_try = !self.policy.is_on() && self.turn == 0;
        let patience = if is_only_try { RESOLVING } else { self.policy.wait };
        match pair.connect(&path) {
            Err(cause) if cause.kind() == ErrorKind::TimedOut && since.elapsed() < patience => {
                return Ok(());
            }
            outcome => outcome.map_err(|cause| port.set_up_failure(peer, cause))?,
        }
        tracing::debug!(peer, port = port.name, ?path, "queue pair connected");
        if let Phase::Offered(pair, ours, key, _) =
            std::mem::replace(&mut self.phase, Phase::Resting)
        {
            self.phase =
                Phase::Connected(ours.queue_to(&theirs.offer, pair, port.clone(), key), theirs);
        }
        self.send(Note { kind: READY, ..Note::zeroed() });
        Ok(())
    }

    fn resume(&mut self) -> Step {
        let Phase::Connected(mut queue, theirs) =
            std::mem::replace(&mut self.phase, Phase::Resting)
        else {
            unreachable!("the phase was matched");
        };
        let proof = queue.signal();
        self.phase = Phase::Live(queue, Some(proof));
        Step::Resumed { received: theirs.received, holds: layout::unpack(theirs.holds) }
    }

    /// Sends a note of this attempt.
    pub(super) fn send(&mut self, note: Note) {
        self.control.send(Note { attempt: self.attempt, ..note });
    }

    /// Tells the peer over TCP how many frames have been `received`. Most writes ask for no
    /// completion, so once this end is gone, nothing else shows that they have arrived.
    pub(super) fn send_receipt(&mut self, received: u64) {
        if received > self.receipted && !matches!(self.phase, Phase::Closed) {
            self.receipted = received;
            self.control.send(Note { kind: RECEIPT, received, ..Note::zeroed() });
        }
    }

    /// Leaves the queue pair, if there is one, as the [`broken`](Self::broken) one.
    pub(super) fn stop(&mut self) {
        self.enter(Phase::Resting);
    }

    /// After [`stop`](Self::stop), tells the peer that this end is gone.
    pub(super) fn close(&mut self) {
        self.phase = Phase::Closed;
        self.control.close();
        self.port.unsubscribe(&self.signal);
    }
}
