//! A link's queue pairs, one after another.
//!
//! They are made in numbered *attempts*. In each, both ends send an offer over TCP that says how many
//! frames they have received, connect, and say that they are ready. Neither writes before the other
//! is, since packets to a queue pair that isn't connected use up retries. An end whose queue pair
//! fails starts the next attempt, and an end that hears of a later attempt joins it.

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
use crate::error::{Error, Result};
use crate::progress::{Registration, Signal};
use crate::reconnect::{Action, Event, Policy, Reconnector};
use crate::rights::Rights;

/// A dying peer's NIC may refuse a request just before its socket closes. A failure waits this
/// long for that, so as not to blame the network.
const GRACE: Duration = Duration::from_millis(50);
/// With retry off, how long an address may take to resolve. That can time out while many ranks
/// connect at once.
const RESOLVING: Duration = Duration::from_secs(10);
/// With retry off, how many queue pairs in a row may be replaced before one has worked.
const MOST_UNPROVEN: u32 = 3;

pub(super) struct Connection {
    phase: Phase,
    /// The queue pair that was given up, until its last completions are taken.
    pub(super) broken: Option<WorkQueue>,
    pub(super) peer: usize,
    /// The rank's own port, and that of the latest attempt.
    pub(super) home: Arc<HcaPort>,
    pub(super) port: Arc<HcaPort>,
    control: Control,
    policy: Policy,
    reconnector: Reconnector,
    signal: Arc<Signal>,
    registration: Arc<Registration>,
    is_armed: bool,
    /// Our latest attempt, and the rail that it is on.
    pub(super) attempt: u32,
    rail: usize,
    /// The same of the last one that worked, or of the first.
    good: (u32, usize),
    /// See [`rails::stride`]. The first offers' random numbers pick the end.
    drifts: Option<bool>,
    /// The peer's latest offer, and the latest attempt in which it has connected.
    theirs: Option<Note>,
    ready: u32,
    /// The count in our latest receipt.
    receipted: u64,
}

enum Phase {
    Resting,
    /// With the moment at which connecting began.
    Offered(QueuePair, Offer, Option<Instant>),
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
    /// Nothing more for now, and for at most this long.
    Wait(Option<Duration>),
}

impl Connection {
    pub(super) fn new(home: Arc<HcaPort>, port: Arc<HcaPort>, parts: LinkParts) -> Self {
        let LinkParts { peer, control, policy, signal, registration, .. } = parts;
        port.subscribe(&signal);
        Self {
            phase: Phase::Resting,
            broken: None,
            peer,
            home,
            port,
            control: Control::new(peer, control),
            policy,
            reconnector: Reconnector::new(policy, Instant::now()),
            signal,
            registration,
            is_armed: false,
            attempt: 0,
            rail: 0,
            good: (1, 0),
            drifts: None,
            theirs: None,
            ready: 0,
            receipted: 0,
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

    pub(super) fn retries(&self) -> bool {
        self.policy.is_on()
    }

    pub(super) fn reconnections(&self) -> u64 {
        self.reconnector.reconnections() + self.control.reconnections()
    }

    fn report(&mut self, event: Event) {
        self.reconnector.handle(event, Instant::now());
    }

    /// Takes note that the requests up to `completed` are.
    pub(super) fn complete(&mut self, completed: u64) {
        if let Phase::Live(_, proof) = &mut self.phase
            && proof.take_if(|proof| *proof <= completed).is_some()
        {
            self.good = (self.attempt, self.rail);
            self.report(Event::Established);
            self.signal.notify();
        }
    }

    /// Has the next completion wake the link.
    pub(super) fn arm(&mut self) -> std::result::Result<(), Breakage> {
        if let Phase::Live(queue, _) = &mut self.phase
            && !self.is_armed
        {
            queue.arm(&self.registration)?;
            self.is_armed = true;
        }
        Ok(())
    }

    /// Takes in what has woken the link. Gives how soon to do so again regardless.
    pub(super) fn service(&mut self) -> Result<Option<Duration>> {
        self.is_armed = false;
        if let Some(number) = self.queue().map(|queue| queue.number())
            && let Some(fault) = self.port.fault_of(number)
        {
            self.give_up(&fault, self.may_be_refusal());
        }
        self.control.service()
    }

    /// Whether the queue pair may have ended only because one end refused a key, as it does when a
    /// lane's memory is gone. That is no reason for the other lanes to fail.
    fn may_be_refusal(&self) -> bool {
        !self.port.has_failed() && self.attempt.saturating_sub(self.good.0) < MOST_UNPROVEN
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

    /// Ends the attempt. If its queue pair `is_replaceable`, another follows even with retry off.
    #[cold]
    pub(super) fn give_up(&mut self, why: &str, is_replaceable: bool) {
        let cause = format!("{}: {why}", self.port.name);
        self.end_attempt(if is_replaceable {
            Event::Replaced(cause)
        } else {
            Event::Failed(cause)
        });
    }

    fn end_attempt(&mut self, event: Event) {
        tracing::debug!(self.peer, self.attempt, ?event, "no queue pair");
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
    pub(super) fn advance(&mut self, memory: &mut Memory, inbox: &mut Inbox) -> Result<Step> {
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
            Phase::Live(..) if self.policy.is_on() => Some(now + self.policy.tick()),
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
            _ => {
                self.theirs = Some(note);
                if note.attempt > self.attempt {
                    if !matches!(self.phase, Phase::Resting | Phase::Failing(..)) {
                        self.give_up("the peer's end has failed", true);
                    }
                    self.report(Event::PeerStarted);
                }
            }
        }
        Step::Again
    }

    fn offer(&mut self, memory: &mut Memory, inbox: &mut Inbox) -> Result<()> {
        let next = self.attempt.saturating_add(1);
        let attempt = self.theirs.map_or(next, |theirs| theirs.attempt.max(next));
        if self.policy.is_on() {
            let turn = (attempt - self.good.0) as usize;
            let stride = rails::stride(turn, self.home.rails.len(), self.drifts == Some(true));
            let (rail, port) = self.home.working_rail(self.good.1 + stride)?;
            self.rail = rail;
            self.port.unsubscribe(&self.signal);
            self.port = port;
            self.port.subscribe(&self.signal);
            self.port.adopt(&mut memory.inbox, Rights::Write)?;
            self.port.adopt(&mut memory.outbox, Rights::Local)?;
        }
        let (pair, offer) =
            Offer::make(&self.port, self.peer, DEPTHS, &memory.inbox, memory.area.slot_size)?;
        let received = inbox.received;
        let holds = layout::pack(inbox.take_stock());
        self.control.send(Note { kind: OFFER, attempt, received, holds, unused: 0, offer });
        self.attempt = attempt;
        self.phase = Phase::Offered(pair, offer, None);
        Ok(())
    }

    /// On Ethernet this blocks, for a second at most, while the kernel resolves the peer's address.
    fn connect(&mut self, theirs: Note) -> Result<()> {
        let Self { peer, ref port, .. } = *self;
        let Phase::Offered(pair, ours, since) = &mut self.phase else { return Ok(()) };
        self.drifts.get_or_insert(ours.psn > theirs.offer.psn);
        let path = ours.path_to(&theirs.offer, &port.choice, &port.options);
        let path = path.map_err(|why| port.failure(peer, why))?;
        let since = *since.get_or_insert_with(Instant::now);
        let patience = if self.policy.is_on() { self.policy.wait } else { RESOLVING };
        match pair.connect(&path) {
            Err(cause) if cause.kind() == ErrorKind::TimedOut && since.elapsed() < patience => {
                return Ok(());
            }
            outcome => outcome.map_err(|cause| port.set_up_failure(peer, cause))?,
        }
        tracing::debug!(peer, port = port.name, ?path, "queue pair connected");
        if let Phase::Offered(pair, ours, _) = std::mem::replace(&mut self.phase, Phase::Resting) {
            self.phase = Phase::Connected(ours.queue_to(&theirs.offer, pair, port.clone()), theirs);
        }
        self.control.send(Note { kind: READY, attempt: self.attempt, ..Note::zeroed() });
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
        self.is_armed = false;
        Step::Resumed { received: theirs.received, holds: layout::unpack(theirs.holds) }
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
