//! Gains connections, watches them, and loses them.

use std::io::{self, ErrorKind};
use std::task::{Poll, Waker};
use std::time::Duration;

use rankwise_platform::host::clock::Instant;
use rankwise_platform::{Socket, host, socket};

use super::MultipathPipe;
use super::connection::Connection;
use super::dialling::Supply;
use crate::error::Error;
use crate::pipe::Pipe;
use crate::reconnect::{Action, Event};
use crate::tcp::pipe::{TcpPipe, is_farewell};

/// How often connections are looked at while they have bytes under way.
const WATCHING: Duration = Duration::from_millis(5);
/// What the kernel takes beyond what it can send, if there is a choice of connections. The later a
/// record is given to one, the better the choice.
const MOST_UNSENT: u32 = 256 << 10;

impl MultipathPipe {
    /// The worker's turn. Gives how soon the next is due.
    pub(super) fn supervise(&mut self) -> Option<Duration> {
        let now = Instant::now();
        if self.failure.is_none() {
            self.collect();
        }
        if now >= self.next_tick {
            self.next_tick = now + self.setup.policy.tick();
            self.tick(now);
        } else if self.is_watching {
            self.watch(now);
        }
        let moments = [self.reconnect(), self.dial(now), self.is_watching.then(|| now + WATCHING)];
        let next = moments.into_iter().flatten().fold(self.next_tick, Instant::min);
        self.failure.is_none().then(|| next - now)
    }

    /// Takes the connections that the connector has.
    fn collect(&mut self) {
        self.collect_stripes();
        let peer = self.setup.peer;
        let waker = Waker::from(self.setup.signal.clone());
        if self.is_calling
            && let Poll::Ready(answer) = self.setup.connector.poll_connect(peer, &waker)
        {
            self.take_answer(answer);
        }
    }

    fn collect_stripes(&mut self) {
        let peer = self.setup.peer;
        let waker = Waker::from(self.setup.signal.clone());
        while let Poll::Ready(stripe) = self.setup.connector.poll_stripe(peer, &waker) {
            if let Err(cause) = self.add(stripe, true) {
                tracing::debug!(peer, %cause, "no further connection");
            }
        }
    }

    pub(super) fn take_answer(&mut self, answer: io::Result<Socket>) {
        let peer = self.setup.peer;
        self.is_calling = false;
        let was_answered = answer.is_ok();
        match answer.and_then(|socket| self.add(socket, false)) {
            Ok(()) => {}
            // The peer's call has come first.
            Err(_) if !self.connections.is_empty() => {}
            Err(cause) if was_answered => self.break_off(cause),
            Err(cause) if cause.kind() == ErrorKind::ConnectionRefused => {
                self.fail(Error::link(peer, cause));
            }
            Err(cause) => {
                tracing::debug!(peer, %cause, "no connection");
                self.report(Event::Failed(cause.to_string()));
                self.shortage = host::shortage(&cause).map(|_| Error::link(peer, cause));
            }
        }
    }

    fn report(&mut self, event: Event) {
        self.reconnector.handle(event, Instant::now());
    }

    fn add(&mut self, socket: Socket, is_stripe: bool) -> io::Result<()> {
        let Socket::Network(stream, cipher) = socket else {
            return Err(io::Error::other(
                "a connection within a host can't join those of a network",
            ));
        };
        let Self { setup, .. } = self;
        let is_unwanted = self.connections.iter().filter(|it| !it.is_silent).count()
            >= setup.paths.most_connections
            || stream
                .local_addr()
                .is_ok_and(|it| setup.connector.is_drained(it.ip().to_canonical()));
        if is_stripe && is_unwanted {
            socket::reset(stream);
            return Ok(());
        }
        // No receipts flow before the peer has spoken, and something must, for a silence to show.
        let probe_interval =
            if setup.policy.is_on() { setup.policy.wait / 3 } else { setup.probe_interval };
        let socket = TcpPipe::new(setup.peer, stream, probe_interval, setup.registration.clone())?;
        self.connections.push(Connection::new(self.numbers, socket, cipher)?);
        self.numbers += 1;
        if !self.has_met && !is_stripe {
            self.report(Event::Reached);
        }
        let now = Instant::now();
        self.measure(now);
        if self.connections.len() > 1 {
            for connection in &self.connections {
                // Without it the choice is only made sooner.
                _ = socket::limit_unsent(connection.socket.stream(), MOST_UNSENT);
            }
        }
        self.transmit(self.connections.len() - 1, None, now);
        Ok(())
    }

    /// The peer's first record has come on the connection at `place`.
    pub(super) fn confirm(&mut self, place: usize) {
        self.connections[place].is_confirmed = true;
        self.dialling.note_working(self.connections[place].path);
        self.has_met = true;
        self.has_heard_farewell = false;
        self.shortage = None;
        self.report(Event::Established);
        self.setup.signal.notify();
    }

    /// Moves the records of connections that have stalled to those that haven't.
    fn watch(&mut self, now: Instant) {
        self.measure(now);
        if self.connections.iter().any(|it| it.is_confirmed && it.is_healthy()) {
            for stalled in self.connections.iter().filter(|it| !it.is_healthy()) {
                self.retained.strand(stalled.number, stalled.gauge.acknowledged, false);
            }
        }
        self.send_backlog();
        self.is_watching = self.connections.iter().any(|it| it.is_healthy() && it.gauge.queued > 0);
    }

    fn tick(&mut self, now: Instant) {
        // Only then is there something to be done about a silence.
        let is_supervised = self.setup.policy.is_on() || self.setup.paths.pairs.len() > 1;
        if is_supervised || self.is_watching || !self.retained.is_empty() {
            self.watch(now);
        }
        let mut place = 0;
        while let Some(connection) = self.connections.get(place) {
            // Even with nothing new to tell, since only what is sent can go unanswered.
            let sends = is_supervised || self.receipts.untold > 0;
            if sends
                && connection.is_ready()
                && !connection.is_silent
                && !self.transmit(place, None, now)
            {
                continue;
            }
            match self.examine(place, is_supervised, now) {
                Ok(()) => place += 1,
                Err(cause) => self.lose(place, cause),
            }
        }
        self.repeat_if_stuck();
    }

    /// A record from which bytes were cut fails its check only once others have taken their place.
    /// Repeats get ever rarer, since the peer may only be stopped.
    fn repeat_if_stuck(&mut self) {
        let covered = self.retained.receipted();
        let is_stuck = std::mem::replace(&mut self.receipts.covered, covered) == covered
            && !self.retained.is_empty();
        let ticks = if is_stuck { self.receipts.stuck_ticks.saturating_add(1) } else { 0 };
        self.receipts.stuck_ticks = ticks;
        if ticks > 2
            && ticks.is_power_of_two()
            && self.connections.iter().any(Connection::is_encrypted)
        {
            self.retained.repeat_oldest(self.arrival_test());
        }
    }

    /// Fails if the connection at `place` is to be given up.
    ///
    /// A black hole gives no reset. A peer that is slow to read, or even stopped, isn't silent: its
    /// kernel answers for it. With retry off a silent connection is kept until its path has another,
    /// or else the two ends of a link might each give up the one that the other has kept.
    fn examine(&mut self, place: usize, is_supervised: bool, now: Instant) -> io::Result<()> {
        let Self { setup, connections, .. } = self;
        let this = &connections[place];
        let mut others = connections
            .iter()
            .filter(|it| it.number != this.number && it.is_confirmed && it.is_healthy());
        let is_replaced = others.clone().any(|it| it.path == this.path && it.number > this.number);
        let is_unused = !this.is_confirmed && now - this.opened > setup.policy.wait;
        let is_spare = others.any(|it| !setup.connector.is_drained(it.path.local));
        if is_spare && setup.connector.is_drained(this.path.local) {
            return Err(io::Error::other("its interface is drained"));
        } else if is_unused && this.number > 0 && self.reconnector.is_up() {
            return Err(io::Error::other("the peer has not taken up its new connection"));
        } else if !is_supervised {
            return Ok(());
        }
        let silence = socket::silence(this.socket.stream())?.filter(|&it| it >= setup.policy.wait);
        let Some(silence) = silence else {
            connections[place].is_silent = false;
            return Ok(());
        };
        let text =
            format!("its host gave no answer for {silence:.1?}, so the connection timed out");
        if setup.policy.is_on() || is_replaced || self.has_heard_farewell {
            return Err(io::Error::new(ErrorKind::TimedOut, text));
        }
        if is_spare {
            self.note_failover(place, &text);
        }
        self.connections[place].is_silent = true;
        Ok(())
    }

    fn note_failover(&mut self, place: usize, cause: &str) {
        let Connection { path, is_confirmed, is_silent, .. } = &self.connections[place];
        if *is_confirmed && !is_silent {
            self.failovers += 1;
            let peer = self.setup.peer;
            tracing::warn!(
                "the link to rank {peer} goes on without its connection {path}: {cause}"
            );
        }
    }

    /// Gives the connection at `place` up. Those behind it move forward, unless the link fails.
    #[cold]
    pub(super) fn lose(&mut self, place: usize, mut cause: io::Error) {
        let peer = self.setup.peer;
        tracing::debug!(peer, %cause, "a connection has ended");
        // What has arrived is still good, and the peer may not be there to send it again.
        while cause.kind() != ErrorKind::InvalidData {
            match self.receive_on(place) {
                Ok(true) => {}
                Err(later) if later.get_ref().is_some_and(|it| it.is::<Error>()) => {
                    cause = later;
                    break;
                }
                Ok(false) | Err(_) => break,
            }
        }
        // The peer may have opened its end with a stripe, and given this one up.
        if !self.has_met && self.connections.len() == 1 && !is_farewell(&cause) {
            self.collect_stripes();
            if self.failure.is_some() {
                return;
            }
        }
        let is_last = self.connections.len() == 1;
        if is_farewell(&cause) {
            self.has_heard_farewell |= is_last || self.connections[place].is_confirmed;
        } else if !is_last && !self.has_heard_farewell {
            self.note_failover(place, &cause.to_string());
        }
        let connection = self.connections.remove(place);
        self.retained.strand(connection.number, connection.acknowledged(), true);
        connection.socket.reset();
        // It may have had the latest receipt, or the request for one.
        self.receipts.owed.get_or_insert(0);
        self.receipts.wanted = 0;
        self.setup.signal.notify();
        let is_in_use = self.connections.iter().any(|it| it.is_confirmed || it.number == 0);
        match cause.downcast::<Error>() {
            Ok(offence) => self.fail(offence),
            Err(cause) if is_last || self.has_heard_farewell && !is_in_use => self.break_off(cause),
            Err(_) => {}
        }
    }

    /// No connection is left that could carry anything.
    fn break_off(&mut self, cause: io::Error) {
        let peer = self.setup.peer;
        if self.has_heard_farewell {
            self.fail(Error::Lost { peer, was_reset: false });
        } else if !self.setup.policy.is_on() || host::shortage(&cause).is_some() {
            self.fail(Error::link(peer, cause));
        } else {
            self.report(Event::Interrupted(cause.to_string()));
            self.setup.signal.notify();
        }
    }

    /// Ends it for good, and lets the peer know.
    pub(super) fn fail(&mut self, failure: Error) {
        self.failure.get_or_insert(failure);
        let header = self.receipt();
        for mut connection in self.connections.drain(..) {
            self.retained.strand(connection.number, connection.acknowledged(), true);
            if connection.flush().is_ok() && connection.is_ready() {
                // The peer may have gone.
                _ = connection.send(header, &[], Instant::now());
            }
            connection.socket.close();
        }
    }

    /// Does what the reconnector says, and tells when to ask it again.
    fn reconnect(&mut self) -> Option<Instant> {
        let peer = self.setup.peer;
        while self.failure.is_none() {
            match self.reconnector.poll(Instant::now()) {
                Action::Start => {
                    while let Some(unused) = self.connections.pop() {
                        self.retained.strand(unused.number, 0, true);
                        unused.socket.reset();
                    }
                    self.is_calling = true;
                    self.collect();
                }
                Action::Wait(until) => return until,
                Action::Recovered { after, cause } => {
                    let at = self
                        .connections
                        .first()
                        .map_or("?".into(), |it| it.path.remote.to_string());
                    tracing::warn!("reconnected to rank {peer} at {at} after {after:.1?}: {cause}");
                }
                Action::GiveUp(text) => {
                    let verdict = Error::link(peer, io::Error::other(text));
                    let failure = self.shortage.take().unwrap_or(verdict);
                    self.fail(failure);
                }
            }
        }
        None
    }

    /// Asks for the further connections that are due, and tells when the next is.
    fn dial(&mut self, now: Instant) -> Option<Instant> {
        let Self { setup, connections, dialling, .. } = self;
        let live = connections.iter().filter(|it| !it.is_silent);
        // The first may have gone silent before the peer's first record came.
        let is_up = connections.iter().any(|it| it.is_confirmed || it.is_silent)
            && !self.has_heard_farewell;
        if !is_up || live.clone().count() >= setup.paths.most_connections {
            return None;
        }
        let supply = |path| {
            let mut own = live.clone().filter(|it| it.path == path);
            Supply {
                connections: own.clone().filter(|it| it.is_confirmed).count(),
                lacks_buffers: own.all(|it| it.gauge.lacks_buffers),
            }
        };
        dialling.poll(now, supply, |path| {
            if !setup.connector.is_drained(path.local) {
                setup.connector.dial_stripe(setup.peer, path);
            }
        })
    }
}
