//! Accepts connections, and passes on those that prove the secret.
//!
//! It waits for no caller, so a stranger costs a descriptor and delays no one.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use rankwise_platform::host::clock::Instant;
use rankwise_platform::{Interest, Poller, Socket};

use crate::handshake::{self, Answering, Credentials, HANDSHAKE_LIMIT, Identity, Next};
use crate::listener::Listener;
use crate::readiness::Readiness;
use crate::{secret, wire};

/// How many handshakes may be pending, beyond one for each rank.
const SPARE_PLACES: usize = 64;
/// How many callers are accepted before those who wait are heard again.
const BATCH: usize = 32;
/// How long the listeners are left alone after accepting has failed.
const PAUSE: Duration = Duration::from_millis(200);

/// How a handshake ended.
pub(crate) enum Accepted {
    Proven(Identity, Socket),
    /// The caller claimed this rank, and had another secret.
    Refused(usize),
}

/// A state machine: [`watch`](Self::watch), sleep, [`advance`](Self::advance).
pub(crate) struct Acceptor {
    listeners: Arc<[Listener]>,
    ours: Credentials,
    /// Oldest first.
    pending: Vec<PendingHandshake>,
    /// The end of the latest pause, if there has been one.
    resumes: Option<Instant>,
}

struct PendingHandshake {
    socket: Socket,
    answering: Answering,
    deadline: Instant,
    is_new: bool,
}

impl Acceptor {
    pub(crate) fn new(listeners: Arc<[Listener]>, ours: Credentials) -> Self {
        Self { listeners, ours, pending: Vec::new(), resumes: None }
    }

    pub(crate) fn watch(&self, readiness: &mut Readiness) {
        if let Some(end) = self.resumes.filter(|&end| Instant::now() < end) {
            readiness.wake_at(end);
        } else {
            for listener in &*self.listeners {
                readiness.watch(listener, Interest::Read);
            }
        }
        for pending in &self.pending {
            readiness.watch(&pending.socket, Interest::Read);
            readiness.wake_at(pending.deadline);
        }
    }

    /// Does what needs no waiting, and reports the handshakes that have ended.
    pub(crate) fn advance(&mut self, readiness: &Readiness, mut report: impl FnMut(Accepted)) {
        let now = Instant::now();
        for listener in self.listeners.clone().iter().filter(|it| readiness.is_ready(it)) {
            if let Err(cause) = self.accept(listener)
                && self.resumes.replace(now + PAUSE).is_none()
            {
                tracing::warn!(%cause, "could not accept a connection");
            }
        }
        for mut pending in std::mem::take(&mut self.pending) {
            let next = if pending.is_new || readiness.is_ready(&pending.socket) {
                pending.hear(&self.ours)
            } else {
                Ok(Next::Say(Vec::new()))
            };
            match next {
                Ok(Next::Admit(identity)) => report(Accepted::Proven(identity, pending.socket)),
                Ok(Next::Refuse(_, rank)) => {
                    tracing::debug!(socket = ?pending.socket, rank, "a caller has another secret");
                    report(Accepted::Refused(rank));
                }
                Ok(Next::Say(_)) if now < pending.deadline => self.pending.push(pending),
                _ => tracing::debug!(socket = ?pending.socket, "a caller left or was turned away"),
            }
        }
    }

    fn accept(&mut self, listener: &Listener) -> io::Result<()> {
        for _ in 0..BATCH {
            let socket = match listener.accept() {
                Ok(socket) => socket,
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => break,
                Err(cause) if cause.kind() == io::ErrorKind::ConnectionAborted => continue,
                // Linux reports a lack of descriptors even when no one calls.
                Err(_) if !Poller::is_ready(listener, Interest::Read) => break,
                Err(cause) => return if self.make_room() { Ok(()) } else { Err(cause) },
            };
            if let Err(cause) = handshake::check_user(&socket) {
                tracing::debug!(%cause, "turned a caller away");
                continue;
            }
            if self.pending.len() >= self.ours.identity.size + SPARE_PLACES {
                self.make_room();
            }
            wire::set_nonblocking(&socket, true)?;
            let is_network = matches!(socket, Socket::Network(..));
            let answering = Answering::new(&self.ours, secret::nonce()?, is_network);
            let deadline = Instant::now() + HANDSHAKE_LIMIT;
            self.pending.push(PendingHandshake { socket, answering, deadline, is_new: true });
        }
        Ok(())
    }

    /// Hangs up on an old caller who is least likely to be a rank. If it is one, it calls again.
    fn make_room(&mut self) -> bool {
        let unproven = self.pending.iter().enumerate().filter(|(_, it)| !it.answering.is_proven());
        // Those of this batch seem silent only because they have not been heard yet.
        let old = unproven.take(SPARE_PLACES - BATCH);
        let least = old.min_by_key(|(_, it)| it.answering.has_greeted()).map(|(at, _)| at);
        least.map(|at| self.pending.remove(at)).is_some()
    }
}

impl PendingHandshake {
    /// Reads what has come, and answers it.
    fn hear(&mut self, ours: &Credentials) -> io::Result<Next> {
        self.is_new = false;
        let mut bytes = [0; handshake::MOST_WANTED];
        let next = match wire::try_read(&mut self.socket, &mut bytes[..self.answering.wanted()])? {
            Some(heard) => self.answering.hear(heard, ours),
            None => Next::Say(Vec::new()),
        };
        match &next {
            Next::Say(answer) | Next::Refuse(answer, _) => wire::write_few(&self.socket, answer)?,
            Next::Admit(_) => {
                self.socket.set_cipher(std::mem::take(&mut self.answering.cipher));
                wire::set_nonblocking(&self.socket, false)?;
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
        let listener = Listener::network(Some(Ipv4Addr::LOCALHOST.into()), 0).unwrap();
        let place = (Ipv4Addr::LOCALHOST, listener.port().unwrap());
        let mut acceptor = Acceptor::new([listener].into(), ticket.credentials(Secret::default()));
        let greet = || {
            let mut stream = TcpStream::connect(place).unwrap();
            stream.write_all(&b"rankwise".repeat(7)).map(|()| stream).unwrap()
        };
        let mut is_challenged = |stream: &mut TcpStream| {
            while !Poller::is_ready(&*stream, Interest::Read) {
                let mut readiness = Readiness::default();
                acceptor.watch(&mut readiness);
                readiness.watch(&*stream, Interest::Read);
                readiness.sleep();
                acceptor.advance(&readiness, drop);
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
