//! Accepts connections in the background, and passes on those that prove the secret.
//!
//! One thread serves all callers and waits for none of them, so a stranger costs a descriptor and
//! delays no one.

use std::io;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rankwise_platform::{Bell, Interest, Sleeper, Socket};

use crate::handshake::{self, Answering, Credentials, Identity, Next};
use crate::listener::Listener;
use crate::{secret, wire};

/// How long a caller may take to prove the secret.
pub(crate) const HANDSHAKE_LIMIT: Duration = Duration::from_secs(60);
/// How many callers may wait, beyond one for each rank.
const SPARE_PLACES: usize = 64;
/// How many are accepted before those who wait are heard again.
const BATCH: usize = 32;

/// How a call ended.
pub(crate) enum Visit {
    Proven(Identity, Socket),
    /// It claimed this rank, and had another secret.
    Refused(usize),
}

/// The thread that accepts. Dropping it lets go of the listeners.
pub(crate) struct Door {
    closing: Arc<Bell>,
    thread: Option<JoinHandle<()>>,
}

impl Door {
    /// `report` runs on the door's thread, and must not block.
    pub(crate) fn open(
        listeners: Arc<[Listener]>,
        ours: Credentials,
        report: impl Fn(Visit) + Send + 'static,
    ) -> io::Result<Self> {
        let closing = Arc::new(Bell::new()?);
        let bell = closing.clone();
        let mut porch = Porch { ours, callers: Vec::new() };
        let thread = spawn(move || {
            while !Sleeper::is_ready(&*bell, Interest::Read) {
                let accepted = listeners.iter().try_for_each(|listener| porch.accept(listener));
                porch.hear_all(&report);
                if let Err(cause) = accepted.and_then(|()| porch.sleep(&listeners, &bell)) {
                    tracing::warn!(%cause, "could not accept a connection");
                    thread::sleep(Duration::from_millis(200));
                }
            }
        })?;
        Ok(Self { closing, thread: Some(thread) })
    }
}

impl Drop for Door {
    fn drop(&mut self) {
        self.closing.ring();
        self.thread.take().map(JoinHandle::join);
    }
}

/// Starts one of the control plane's threads.
pub(crate) fn spawn(work: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    thread::Builder::new().name("rankwise-door".into()).stack_size(256 << 10).spawn(work)
}

/// The callers that are not yet admitted, oldest first.
struct Porch {
    ours: Credentials,
    callers: Vec<Caller>,
}

struct Caller {
    socket: Socket,
    answering: Answering,
    came: Instant,
}

impl Porch {
    fn accept(&mut self, listener: &Listener) -> io::Result<()> {
        for _ in 0..BATCH {
            let socket = match listener.accept() {
                Ok(socket) => socket,
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => break,
                Err(cause) if cause.kind() == io::ErrorKind::ConnectionAborted => continue,
                // Linux reports a lack of descriptors even when no one calls.
                Err(_) if !Sleeper::is_ready(listener, Interest::Read) => break,
                Err(cause) => return if self.make_room() { Ok(()) } else { Err(cause) },
            };
            if let Err(cause) = handshake::check_user(&socket) {
                tracing::debug!(%cause, "turned a caller away");
                continue;
            }
            if self.callers.len() >= self.ours.identity.size + SPARE_PLACES {
                self.make_room();
            }
            wire::options(&socket).set_nonblocking(true)?;
            let answering = Answering::new(&self.ours, secret::nonce()?);
            self.callers.push(Caller { socket, answering, came: Instant::now() });
        }
        Ok(())
    }

    /// Hangs up on an old caller who is least likely to be a rank. If it is one, it calls again.
    fn make_room(&mut self) -> bool {
        let unproven = self.callers.iter().enumerate().filter(|(_, it)| !it.answering.is_proven());
        // Those of this batch seem silent only because they have not been heard yet.
        let old = unproven.take(SPARE_PLACES - BATCH);
        let least = old.min_by_key(|(_, it)| it.answering.has_greeted()).map(|(at, _)| at);
        least.map(|at| self.callers.remove(at)).is_some()
    }

    fn hear_all(&mut self, report: &impl Fn(Visit)) {
        for mut caller in std::mem::take(&mut self.callers) {
            match caller.hear(&self.ours) {
                Ok(Next::Admit(identity)) => report(Visit::Proven(identity, caller.socket)),
                Ok(Next::Refuse(_, rank)) => {
                    tracing::debug!(socket = ?caller.socket, rank, "a caller has another secret");
                    report(Visit::Refused(rank));
                }
                Ok(Next::Say(_)) if caller.came.elapsed() < HANDSHAKE_LIMIT => {
                    self.callers.push(caller);
                }
                _ => tracing::debug!(socket = ?caller.socket, "a caller left or was turned away"),
            }
        }
    }

    fn sleep(&self, listeners: &[Listener], closing: &Bell) -> io::Result<()> {
        let mut sleeper = Sleeper::default();
        listeners.iter().for_each(|listener| _ = sleeper.watch(listener, Interest::Read));
        self.callers.iter().for_each(|caller| _ = sleeper.watch(&caller.socket, Interest::Read));
        let oldest = self.callers.first().map(|caller| caller.came.elapsed());
        let limit = oldest.map_or(Duration::MAX, |age| HANDSHAKE_LIMIT.saturating_sub(age));
        sleeper.watch(closing, Interest::Read).sleep(limit)
    }
}

impl Caller {
    /// Reads what has come, and answers it.
    fn hear(&mut self, ours: &Credentials) -> io::Result<Next> {
        let (stream, mut bytes) = (wire::stream(&mut self.socket), [0; Answering::MOST_WANTED]);
        let next = match stream.read(&mut bytes[..self.answering.wanted()]) {
            Ok(0) => return Err(wire::closed()),
            Ok(count) => self.answering.hear(&bytes[..count], ours),
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => Next::Say(Vec::new()),
            Err(cause) => return Err(cause),
        };
        match &next {
            // A new socket has room for these few bytes.
            Next::Say(answer) | Next::Refuse(answer, _) => stream.write_all(answer)?,
            Next::Admit(caller) => {
                if caller.is_welcomed(&self.socket) {
                    wire::stream(&mut self.socket).write_all(&[1])?;
                }
                wire::options(&self.socket).set_nonblocking(false)?;
            }
            Next::Ignore => {}
        }
        Ok(next)
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::{Ipv4Addr, TcpStream};

    use super::*;
    use crate::{Address, Root, Secret, Ticket};

    #[test]
    fn callers_that_stall_after_a_greeting_make_room_for_all_who_come_at_once() {
        let ticket = Ticket::new(0, 2, Root::Address(Address::local("unused".into())));
        let mut porch = Porch { ours: ticket.credentials(Secret::default()), callers: Vec::new() };
        let listener = Listener::network(Some(Ipv4Addr::LOCALHOST.into()), 0).unwrap();
        let greet = || {
            let place = (Ipv4Addr::LOCALHOST, listener.port().unwrap());
            let mut stream = TcpStream::connect(place).unwrap();
            stream.write_all(&b"rankwise".repeat(7)).map(|()| stream).unwrap()
        };
        let mut is_challenged = |stream: &mut TcpStream| {
            while !Sleeper::is_ready(&*stream, Interest::Read) {
                porch.accept(&listener).unwrap();
                porch.hear_all(&drop);
            }
            stream.read_exact(&mut [0; 32]).is_ok()
        };
        let mut stalled = Vec::new();
        for _ in 0..ticket.size + SPARE_PLACES {
            stalled.push(greet());
            assert!(is_challenged(stalled.last_mut().unwrap()));
        }
        let mut newcomers = [(); BATCH].map(|()| greet());
        assert_eq!(newcomers.each_mut().map(is_challenged), [true; BATCH]);
    }
}
