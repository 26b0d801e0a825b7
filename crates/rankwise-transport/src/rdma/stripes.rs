//! A link's *stripes*: queue pairs on its further rails, over which one end reads the other's loans.
//!
//! The end that reads *calls* over TCP with a queue pair on one of its rails. The other *answers* with
//! one in the same subnet, and lists its loans with keys for that too. A stripe is used once it has
//! read a packet of the largest size. It carries nothing that the link's first queue pair couldn't
//! read again, so either end may drop it at any time, and it ends with that one's attempt.

use std::io::ErrorKind;
use std::time::Duration;

use bytemuck::Zeroable;
use rankwise_platform::host::clock::Instant;
use rankwise_platform::verbs::{Depths, QueuePair, Verb};

use super::budget::Need;
use super::connection::Connection;
use super::control::{ANSWER, CALL, DECLINE, HANG_UP, Note};
use super::layout::{MOST_WAYS, Memory, TRIAL};
use super::offer::Offer;
use super::port::HcaPort;
use super::rails::Seat;
use super::work_queue::{Breakage, DEPTHS, WorkQueue};
use crate::error::Error;
use crate::progress::Registration;

const CALLING: Depths = Depths { receives: 0, inline: 0, ..DEPTHS };
const ANSWERING: Depths = Depths { sends: 1, receives: 0, inline: 0 };
/// A packet is sent again after 268 ms at most, so that reads soon leave a rail that has gone silent.
const LONGEST_TIMEOUT: u8 = 16;
/// The pause after a stripe's failure. It doubles with each further one, four times at most.
const PAUSE: Duration = Duration::from_secs(1);
/// One that has worked for this long has its earlier failures forgiven.
const SETTLED: Duration = Duration::from_secs(30);

/// Way 0 is the link's first queue pair, so it has neither a call nor an answer.
#[derive(Default)]
pub(super) struct Stripes {
    /// Of ways 1, 2, …, once the link has wanted any.
    calls: Vec<Call>,
    answers: [Option<Answer>; MOST_WAYS],
    is_wanted: bool,
}

struct Call {
    /// The queue pair goes before its seat.
    phase: Phase,
    seat: Option<Seat>,
    /// That of the latest call on this way, and how many have been made since one worked.
    number: u32,
    turn: u32,
    failures: u32,
    /// When the next may be made, or since when this one works.
    moment: Instant,
}

enum Phase {
    Resting,
    Calling(QueuePair, Offer),
    /// Its keys are in the lists from frame `since` on. It works once its first request is complete.
    Connected {
        queue: WorkQueue,
        since: u64,
    },
    /// With the cause. It is yet to be hung up.
    Broken(String),
}

struct Answer {
    _pair: QueuePair,
    seat: Seat,
    call: u32,
}

impl Stripes {
    pub(super) fn has_calls(&self) -> bool {
        !self.calls.is_empty()
    }

    pub(super) fn has_answers(&self) -> bool {
        self.answers.iter().any(Option::is_some)
    }

    /// The ports of the ways over which the peer may read, given that of the first.
    pub(super) fn ports<'a>(&'a self, first: &'a HcaPort) -> [Option<&'a HcaPort>; MOST_WAYS] {
        let mut ports = self.answers.each_ref().map(|it| it.as_ref().map(|it| &*it.seat.port));
        ports[0] = Some(first);
        ports
    }

    /// The queues that work, and have keys in the list that came with frame `listed`.
    pub(super) fn queues(&mut self, listed: u64) -> [Option<&mut WorkQueue>; MOST_WAYS] {
        let mut queues = [const { None }; MOST_WAYS];
        for (place, call) in queues[1..].iter_mut().zip(&mut self.calls) {
            if let Phase::Connected { queue, since } = &mut call.phase
                && queue.completed() > 0
                && listed >= *since
            {
                *place = Some(queue);
            }
        }
        queues
    }

    /// The link has something worth dividing. Returns whether it is to be serviced, for a call.
    pub(super) fn want(&mut self, rails: usize) -> bool {
        let now = Instant::now();
        self.calls.resize_with(rails.clamp(1, MOST_WAYS) - 1, || Call::new(now));
        let is_due = self.calls.iter().any(|call| call.is_due(now));
        !std::mem::replace(&mut self.is_wanted, is_due) && is_due
    }

    /// Does `work` on each queue, and returns whether any has broken by it.
    fn each(&mut self, mut work: impl FnMut(&mut WorkQueue) -> Result<(), Breakage>) -> bool {
        let mut has_broken = false;
        for call in &mut self.calls {
            if let Phase::Connected { queue, .. } = &mut call.phase
                && let Err(breakage) = work(queue)
            {
                call.phase = Phase::Broken(breakage.to_string());
                has_broken = true;
            }
        }
        has_broken
    }

    /// Takes the completions, and posts what waits.
    pub(super) fn advance(&mut self) {
        self.each(WorkQueue::settle);
        for call in &mut self.calls {
            if let Phase::Connected { queue, .. } = &call.phase
                && queue.completed() > 0
                && call.turn > 0
            {
                tracing::debug!(port = queue.port().name, "a stripe works");
                call.turn = 0;
                call.moment = Instant::now();
            }
        }
    }

    /// Returns whether any has broken.
    pub(super) fn post(&mut self) -> bool {
        self.each(WorkQueue::post)
    }

    /// The requests of `way` that were complete at the last [`advance`](Self::advance).
    pub(super) fn completed(&self, way: usize) -> u64 {
        match self.calls.get(way - 1).map(|call| &call.phase) {
            Some(Phase::Connected { queue, .. }) => queue.completed(),
            _ => 0,
        }
    }

    /// Has the next completion of any wake the link. Returns whether any has broken instead.
    pub(super) fn arm(&mut self, registration: &Registration) -> bool {
        self.each(|queue| queue.arm(registration))
    }

    /// Hangs up one that has broken, and gives its way.
    pub(super) fn take_broken(&mut self, connection: &mut Connection) -> Option<usize> {
        let (call, way) = self.calls.iter_mut().zip(1..).find(|it| it.0.is_broken())?;
        let now = Instant::now();
        if let (Phase::Broken(cause), Some(seat)) = (&call.phase, call.seat.take()) {
            let peer = connection.peer;
            let port = &seat.port.name;
            if call.turn == 0 {
                tracing::warn!("the link to rank {peer} goes on without {port}: {cause}");
                connection.failovers += 1;
            } else {
                tracing::debug!(peer, port, cause, "no stripe");
            }
        }
        if call.turn == 0 && now - call.moment >= SETTLED {
            call.failures = 0;
        }
        call.rest(now);
        connection.send(note(HANG_UP, way, call.number));
        Some(way)
    }

    /// Leaves drained ports, and makes the calls that are wanted and due.
    pub(super) fn service(&mut self, connection: &mut Connection, memory: &Memory) {
        for (way, answer) in self.answers.iter_mut().enumerate() {
            if let Some(answer) = answer.take_if(|it| connection.is_drained(&it.seat.port)) {
                connection.send(note(DECLINE, way, answer.call));
            }
        }
        let is_wanted = std::mem::take(&mut self.is_wanted);
        let now = Instant::now();
        for (call, way) in self.calls.iter_mut().zip(1..) {
            if let Phase::Connected { queue, .. } = &mut call.phase {
                queue.disarm();
                if connection.is_drained(queue.port()) {
                    call.phase = Phase::Broken("its interface is drained".into());
                }
            } else if is_wanted && call.is_due(now) && call.make(way, connection, memory).is_none()
            {
                call.moment = now + PAUSE;
            }
        }
    }

    /// Acts on a note of this attempt. `written` is the number of the next frame to be written.
    pub(super) fn hear(
        &mut self,
        theirs: &Note,
        written: u64,
        connection: &mut Connection,
        memory: &Memory,
    ) {
        let way = usize::from(theirs.way);
        if !(1..MOST_WAYS).contains(&way) {
            return;
        }
        let call = self.calls.get_mut(way - 1).filter(|call| call.number == theirs.call);
        match (theirs.kind, call) {
            (CALL, _) => {
                self.answers[way] = None;
                let mut reply = note(DECLINE, way, theirs.call);
                if let Some((answer, offer)) = self.answer(theirs, connection, memory) {
                    self.answers[way] = Some(answer);
                    reply = Note { kind: ANSWER, received: written, offer, ..reply };
                }
                connection.send(reply);
            }
            (HANG_UP, _) => self.answers[way] = None,
            (ANSWER, Some(call)) => call.connect(theirs, connection.peer, memory),
            (DECLINE, Some(call)) if call.seat.is_some() => {
                call.phase = Phase::Broken("the peer has no port for it".into());
            }
            _ => {}
        }
    }

    /// Like rails are tried first. Where all look alike, as on InfiniBand, each turn tries the next.
    fn answer(
        &self,
        theirs: &Note,
        connection: &Connection,
        memory: &Memory,
    ) -> Option<(Answer, Offer)> {
        let rails = connection.home.rails.len();
        let first = connection.rail + usize::from(theirs.way) + theirs.turn as usize;
        let is_free = |&rail: &usize| {
            rail != connection.rail && self.answers.iter().flatten().all(|it| it.seat.rail != rail)
        };
        let mut seat = (first..first + rails)
            .map(|rail| rail % rails)
            .filter(is_free)
            .filter_map(|rail| connection.home.seat_on(rail))
            .find(|it| {
                !connection.is_drained(&it.port) && theirs.offer.is_beside(&it.port.choice)
            })?;
        let (mut pair, ours) = offer(&mut seat, ANSWERING, connection.peer, memory)?;
        connect(&mut pair, &ours, &theirs.offer, &seat, connection.peer).ok()?;
        Some((Answer { _pair: pair, seat, call: theirs.call }, ours))
    }
}

impl Call {
    fn new(now: Instant) -> Self {
        Self { phase: Phase::Resting, seat: None, number: 0, turn: 0, failures: 0, moment: now }
    }

    fn is_due(&self, now: Instant) -> bool {
        matches!(self.phase, Phase::Resting) && now >= self.moment
    }

    fn is_broken(&self) -> bool {
        matches!(self.phase, Phase::Broken(_))
    }

    fn rest(&mut self, now: Instant) {
        self.phase = Phase::Resting;
        self.moment = now + PAUSE * (1 << self.failures.min(4));
        self.failures += 1;
    }

    fn make(&mut self, way: usize, connection: &mut Connection, memory: &Memory) -> Option<()> {
        let rail = (connection.rail + way) % connection.home.rails.len();
        let mut seat =
            connection.home.seat_on(rail).filter(|it| !connection.is_drained(&it.port))?;
        let (pair, offer) = offer(&mut seat, CALLING, connection.peer, memory)?;
        self.number += 1;
        connection.send(Note { turn: self.turn, offer, ..note(CALL, way, self.number) });
        self.turn += 1;
        self.phase = Phase::Calling(pair, offer);
        self.seat = Some(seat);
        Some(())
    }

    fn connect(&mut self, theirs: &Note, peer: usize, memory: &Memory) {
        let (Phase::Calling(pair, ours), Some(seat)) = (&mut self.phase, &self.seat) else {
            return;
        };
        if let Err(failure) = connect(pair, ours, &theirs.offer, seat, peer) {
            self.phase = Phase::Broken(failure.to_string());
        } else if let Phase::Calling(pair, ours) =
            std::mem::replace(&mut self.phase, Phase::Resting)
        {
            let mut queue = ours.queue_to(&theirs.offer, pair, seat.port.clone(), 0);
            let keys = seat.port.keys_of(memory.inbox.id(), Need::Spare).unwrap_or_default();
            let bytes = memory.inbox.span(TRIAL.start, TRIAL.len());
            // SAFETY: nothing looks at these bytes, and the queue pair ends before them.
            unsafe { queue.add(Verb::Read, bytes, keys.local, queue.inbox.skip(TRIAL.start)) };
            queue.signal();
            self.phase = Phase::Connected { queue, since: theirs.received };
        }
    }
}

fn note(kind: u32, way: usize, call: u32) -> Note {
    Note { kind, way: way as u16, call, ..Note::zeroed() }
}

fn offer(
    seat: &mut Seat,
    depths: Depths,
    peer: usize,
    memory: &Memory,
) -> Option<(QueuePair, Offer)> {
    let inbox = memory.inbox_with(seat.port.keys_of(memory.inbox.id(), Need::Spare)?);
    let made = Offer::make(&seat.port, peer, depths, inbox, memory.slot_size);
    let (pair, offer) = made.inspect_err(|cause| tracing::debug!(%cause, "no stripe")).ok()?;
    seat.queue_pair = Some(pair.number());
    Some((pair, offer))
}

fn connect(
    pair: &mut QueuePair,
    ours: &Offer,
    theirs: &Offer,
    seat: &Seat,
    peer: usize,
) -> Result<(), Error> {
    let port = &seat.port;
    let path = ours.path_to(theirs, &port.choice, &port.options);
    let mut path = path.map_err(|why| port.failure(peer, why))?;
    path.timeout = path.timeout.min(LONGEST_TIMEOUT);
    let outcome = pair.connect(&path);
    seat.note_resolution(outcome.as_ref().is_err_and(|it| it.kind() == ErrorKind::TimedOut));
    outcome.map_err(|cause| port.failure(peer, cause))
}
