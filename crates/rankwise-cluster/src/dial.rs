//! Finds the one of a rank's addresses at which it can be reached.
//!
//! The calls start a moment apart and then race, so an address that swallows packets costs that
//! moment. Only the handshake tells the right address from one that leads to someone else.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::time::Duration;
use std::{fmt, io};

use rankwise_platform::host::clock::Instant;
use rankwise_platform::{Interest, Socket, host, socket};

use crate::address::{self, Address, Target, Traffic};
use crate::handshake::{self, Calling, Credentials, Reply};
use crate::readiness::Readiness;
use crate::secret::{self, Secret};
use crate::wire;

/// How long an address is tried alone before the next joins in.
const HEAD_START: Duration = Duration::from_millis(200);

/// Each address that was tried, and what last happened there.
#[derive(Debug, Default)]
pub(crate) struct Failures(Vec<(String, io::Error)>);

impl Failures {
    fn note(&mut self, place: &impl ToString, cause: io::Error) {
        let place = place.to_string();
        self.0.retain(|(known, _)| *known != place);
        self.0.push((place, cause));
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn include(&self, kind: ErrorKind) -> bool {
        self.0.iter().any(|(_, cause)| cause.kind() == kind)
    }

    /// Whether no one listens for the rank. Between hosts, one refusal may come from a wrong address
    /// while the right one is silent.
    pub(crate) fn amount_to_refusal(&self, is_one_host: bool) -> bool {
        self.include(ErrorKind::ConnectionRefused)
            && (is_one_host || !self.include(ErrorKind::TimedOut))
    }

    /// Takes out a failure that is this rank's own, for want of descriptors or memory.
    pub(crate) fn take_shortage(&mut self) -> Option<io::Error> {
        let place = self.0.iter().position(|(_, cause)| host::shortage(cause).is_some())?;
        Some(self.0.remove(place).1)
    }

    /// Whether someone answered and then hung up.
    pub(crate) fn was_cut_off(&self) -> bool {
        use ErrorKind::*;
        [UnexpectedEof, ConnectionReset, BrokenPipe, Interrupted].iter().any(|&it| self.include(it))
    }
}

impl fmt::Display for Failures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let each: Vec<_> = self.0.iter().map(|(at, cause)| format!("at {at}: {cause}")).collect();
        f.write_str(&if each.is_empty() {
            "at all: it has no address".into()
        } else {
            each.join("; ")
        })
    }
}

/// A connection whose other end has proved the secret. Its socket doesn't block.
pub(crate) struct Proven {
    pub(crate) socket: Socket,
    pub(crate) wire_version: u64,
}

/// Calls rank 0 once at each address, and waits for it. `limit` is as for [`Dial::start`].
pub(crate) fn call_root(
    addresses: &[Address],
    ours: &Credentials,
    limit: Duration,
) -> Result<Proven, Failures> {
    let mut dial = Dial::new(addresses.to_vec(), ours.clone(), 0);
    dial.start(limit);
    dial.finish().ok_or(dial.failures)
}

/// Calls to one rank, as a state machine: [`start`](Self::start), then [`advance`](Self::advance),
/// [`watch`](Self::watch) and sleep in turn.
pub(crate) struct Dial {
    addresses: Vec<Address>,
    ours: Credentials,
    host: usize,
    pub(crate) traffic: Traffic,
    /// A limit on connecting, if that is to have a shorter one than the handshake.
    pub(crate) connect_limit: Duration,
    pub(crate) failures: Failures,
    limit: Duration,
    untried: VecDeque<Target>,
    /// When the latest call's head start ends.
    next_start: Instant,
    calls: Vec<Call>,
}

/// A call to one address.
struct Call {
    target: Target,
    socket: Socket,
    /// `None` until it is connected.
    handshake: Option<Calling>,
    deadline: Instant,
}

impl Dial {
    pub(crate) fn new(addresses: Vec<Address>, ours: Credentials, host: usize) -> Self {
        Self {
            addresses,
            ours,
            host,
            traffic: Traffic::Control,
            connect_limit: Duration::MAX,
            failures: Failures::default(),
            limit: Duration::ZERO,
            untried: VecDeque::new(),
            next_start: Instant::now(),
            calls: Vec::new(),
        }
    }

    pub(crate) fn is_for(&self, addresses: &[Address], secret: &Secret) -> bool {
        self.addresses == addresses && self.ours.secret == *secret
    }

    /// Has each address called at which no call is under way. `limit` is on connecting, and again on
    /// each answer. It blocks only to look a host name up.
    pub(crate) fn start(&mut self, limit: Duration) {
        self.limit = limit;
        self.untried = self.look_up().into();
        self.untried.retain(|target| self.calls.iter().all(|call| call.target != *target));
        self.next_start = Instant::now();
    }

    /// Whether all its calls have failed.
    pub(crate) fn has_failed(&self) -> bool {
        self.untried.is_empty() && self.calls.is_empty()
    }

    /// Does what needs no waiting. The host has been told that a connection which this gives is kept.
    pub(crate) fn advance(&mut self, readiness: &Readiness) -> Option<Proven> {
        let now = Instant::now();
        for call in std::mem::take(&mut self.calls) {
            let is_queueing = call.handshake.is_none() && matches!(call.socket, Socket::Local(_));
            if !is_queueing && now < call.deadline && !readiness.is_ready(&call.socket) {
                self.calls.push(call);
            } else if let Some(proven) = self.advance_call(call, now) {
                return Some(proven);
            }
        }
        while now >= self.next_start
            && let Some(target) = self.untried.pop_front()
        {
            let socket = match target.socket(self.traffic) {
                Ok(socket) => socket,
                Err(cause) => {
                    self.failures.note(&target, cause);
                    continue;
                }
            };
            self.next_start = now + HEAD_START;
            let deadline = now + self.limit.min(self.connect_limit);
            // It has yet to greet, so it can't be proven.
            self.advance_call(Call { target, socket, handshake: None, deadline }, now);
        }
        None
    }

    pub(crate) fn watch(&self, readiness: &mut Readiness) {
        for call in &self.calls {
            match call.handshake {
                Some(_) => readiness.watch(&call.socket, Interest::Read),
                None => address::watch_connect(&call.socket, readiness),
            }
            readiness.wake_at(call.deadline);
        }
        if !self.untried.is_empty() {
            readiness.wake_at(self.next_start);
        }
    }

    /// Waits until each address has had its head start.
    pub(crate) fn try_each(&mut self) -> Option<Proven> {
        self.block_until(|dial| dial.untried.is_empty().then_some(dial.next_start))
    }

    /// Waits for the calls that are under way.
    pub(crate) fn finish(&mut self) -> Option<Proven> {
        self.block_until(|_| None)
    }

    /// Runs on this thread until a call succeeds, all have failed, or the `end` has come.
    pub(crate) fn block_until(&mut self, end: impl Fn(&Self) -> Option<Instant>) -> Option<Proven> {
        let mut readiness = Readiness::default();
        loop {
            if let Some(proven) = self.advance(&readiness) {
                return Some(proven);
            }
            let end = end(self);
            if self.has_failed() || end.is_some_and(|end| Instant::now() >= end) {
                return None;
            }
            if let Some(end) = end {
                readiness.wake_at(end);
            }
            self.watch(&mut readiness);
            readiness.sleep();
        }
    }

    /// Keeps `call` unless it ends.
    fn advance_call(&mut self, mut call: Call, now: Instant) -> Option<Proven> {
        let cause = match self.exchange(&mut call, now) {
            Ok(Some(wire_version)) => return Some(Proven { socket: call.socket, wire_version }),
            Ok(None) if now < call.deadline => {
                self.calls.push(call);
                return None;
            }
            Ok(None) => ErrorKind::TimedOut.into(),
            Err(cause) => cause,
        };
        self.failures.note(&call.target, cause);
        self.next_start = now;
        None
    }

    /// Takes a call a step further. Once it is proven, this gives the host's wire version.
    fn exchange(&self, call: &mut Call, now: Instant) -> io::Result<Option<u64>> {
        let Some(calling) = &mut call.handshake else {
            if call.target.poll_connect(&call.socket)? {
                handshake::check_user(&call.socket)?;
                if let Socket::Network(stream, _) = &call.socket {
                    // The host's end may be reset with nothing of ours under way. Only a probe tells.
                    socket::keep_alive(stream, Duration::from_secs(1))?;
                }
                let is_network = matches!(call.socket, Socket::Network(..));
                let calling = Calling::new(&self.ours, self.host, secret::nonce()?, is_network);
                wire::write_few(&call.socket, calling.greeting())?;
                call.handshake = Some(calling);
                call.deadline = now + self.limit;
            }
            return Ok(None);
        };
        let mut bytes = [0; handshake::MOST_WANTED];
        let Some(heard) = wire::try_read(&mut call.socket, &mut bytes[..calling.wanted()])? else {
            return Ok(None);
        };
        match calling.hear(heard, &self.ours)? {
            Reply::Say(proof) if proof.is_empty() => Ok(None),
            Reply::Say(proof) => {
                call.deadline = now + self.limit;
                wire::write_few(&call.socket, &proof).map(|()| None)
            }
            Reply::Proven(wire_version, cipher) => {
                call.socket.set_cipher(cipher);
                if matches!(call.socket, Socket::Network(..)) && !self.ours.identity.is_welcomed() {
                    wire::options(&call.socket).set_keepalive(false)?;
                }
                wire::write_few(&call.socket, &[handshake::STAY]).map(|()| Some(wire_version))
            }
        }
    }

    /// The likeliest first.
    fn look_up(&mut self) -> Vec<Target> {
        let mut targets = Vec::new();
        let mut unknown = Vec::new();
        for address in &self.addresses {
            match address.targets() {
                Ok(found) => targets.extend(found),
                Err(cause) => unknown.push((address, cause)),
            }
        }
        // A name may have come to exist, or to lead elsewhere.
        self.failures.0.retain(|(place, _)| targets.iter().any(|it| it.to_string() == *place));
        for (address, cause) in unknown {
            self.failures.note(address, cause);
        }
        if targets.len() > 1 {
            // An address that this host has too, as that of `docker0`, leads to no other host.
            let own = host::addresses().unwrap_or_default();
            targets.sort_by_key(|target| own.iter().any(|it| target.ip() == Some(it.ip)));
        }
        targets
    }
}
