//! Finds the one of a rank's addresses at which it can be reached.
//!
//! The calls start a moment apart and then race, so an address that swallows packets costs that
//! moment. Only the handshake tells the right address from one that leads to someone else.

use std::io::ErrorKind;
use std::sync::mpsc;
use std::time::Duration;
use std::{fmt, io};

use rankwise_platform::{Socket, host};

use crate::address::Target;
use crate::handshake::{self, Credentials};
use crate::{Address, door};

/// How long an address is tried alone before the next joins in.
const HEAD_START: Duration = Duration::from_millis(200);

/// Each address that was tried, and what happened there.
#[derive(Debug, Default)]
pub(crate) struct Failures(Vec<(String, io::Error)>);

impl Failures {
    pub(crate) fn include(&self, kind: ErrorKind) -> bool {
        self.0.iter().any(|(_, cause)| cause.kind() == kind)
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

/// Calls the rank `host`, and gives a proven socket and the wire version at its other end.
/// `limit` is on connecting to each address, and again on the handshake there.
pub(crate) fn call(
    addresses: &[Address],
    ours: &Credentials,
    host: usize,
    limit: Duration,
) -> Result<(Socket, u64), Failures> {
    let (mut targets, mut failures) = (Vec::new(), Failures::default());
    for address in addresses {
        match address.targets() {
            Ok(found) => targets.extend(found),
            Err(cause) => failures.0.push((address.to_string(), cause)),
        }
    }
    let is_race = targets.len() > 1;
    if is_race {
        // An address that this host has too, as that of `docker0`, leads to no other host.
        let own = host::addresses().unwrap_or_default();
        targets.sort_by_key(|target| own.iter().any(|&(_, ip)| target.ip() == Some(ip)));
    }

    let (finish, finished) = mpsc::channel();
    let mut settle = |(target, outcome): (Target, io::Result<(Socket, u64)>)| {
        let kept = outcome.and_then(|mut won| handshake::stay(&mut won.0).map(|()| won));
        kept.map_err(|cause| failures.0.push((target.to_string(), cause))).ok()
    };
    for target in targets {
        let (tried, ours, done) = (target.clone(), ours.clone(), finish.clone());
        let attempt = move || {
            let outcome = tried.connect(limit).and_then(|mut socket| {
                handshake::call(&mut socket, &ours, host, limit).map(|version| (socket, version))
            });
            // If another address has won, this closes the socket.
            let _ = done.send((tried, outcome));
        };
        if !is_race {
            attempt();
        } else if let Err(cause) = door::spawn(attempt) {
            let _ = finish.send((target, Err(cause)));
        }
        if let Some(won) = finished.recv_timeout(HEAD_START).ok().and_then(&mut settle) {
            return Ok(won);
        }
    }
    drop(finish);
    finished.into_iter().find_map(settle).ok_or(failures)
}
