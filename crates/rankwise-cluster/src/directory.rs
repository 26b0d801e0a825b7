//! How a rank that has joined calls another.

use std::io::{self, ErrorKind};
use std::sync::{Arc, Weak};
use std::time::Duration;

use rankwise_platform::Socket;
use rankwise_topology::Topology;

use crate::handshake::{self, Credentials};
use crate::network::Contact;
use crate::switchboard::Inbox;
use crate::{dial, door};

/// How often a peer is called if it hangs up, as it does when strangers crowd its door.
const MOST_CALLS: usize = 8;

pub(crate) struct Directory {
    pub(crate) topology: Topology,
    pub(crate) entries: Entries,
}

pub(crate) enum Entries {
    Processes {
        ours: Credentials,
        contacts: Vec<Contact>,
        one_loopback: bool,
        /// How long a call may take, for a link and for a monitor.
        limits: [Duration; 2],
    },
    Threads {
        inboxes: Arc<[Weak<Inbox>]>,
        network_only: bool,
    },
}

/// Why a call failed.
pub(crate) struct Miss {
    pub(crate) text: String,
    /// If it was refused: whether that proves the peer gone. Between hosts it may as well come from
    /// a firewall.
    pub(crate) refusal: Option<bool>,
}

impl From<Miss> for io::Error {
    fn from(Miss { text, refusal }: Miss) -> Self {
        let kind =
            if refusal == Some(true) { ErrorKind::ConnectionRefused } else { ErrorKind::Other };
        Self::new(kind, format!("could not reach it {text}"))
    }
}

impl From<io::Error> for Miss {
    fn from(cause: io::Error) -> Self {
        Self { text: format!("at all: {cause}"), refusal: None }
    }
}

impl Directory {
    /// Calls `peer` without waiting for it. `done` runs once, maybe before this returns.
    pub(crate) fn dial(
        &self,
        rank: usize,
        peer: usize,
        errand: u64,
        is_monitor: bool,
        done: impl FnOnce(Result<Socket, Miss>) + Clone + Send + 'static,
    ) {
        if peer >= self.topology.size() {
            return done(Err(io::Error::other("there is no such rank").into()));
        }
        let is_near = self.topology.host_of(peer) == self.topology.host_of(rank);
        match &self.entries {
            Entries::Threads { inboxes, network_only } => {
                let gone = || Miss { text: "since it has ended".into(), refusal: Some(true) };
                done(inboxes[peer].upgrade().ok_or_else(gone).and_then(|inbox| {
                    let is_local = is_monitor || is_near && !network_only;
                    let [near, far] =
                        if is_local { Socket::local_pair()? } else { Socket::loopback_pair()? };
                    inbox.admit(rank, errand, far);
                    Ok(near)
                }));
            }
            Entries::Processes { ours, contacts, one_loopback, limits } => {
                let addresses = match contacts[peer].local().filter(|_| is_near) {
                    Some(local) => vec![local],
                    None => contacts[peer].network(),
                };
                let (mut ours, limit) = (ours.clone(), limits[usize::from(is_monitor)]);
                ours.identity.errand = errand;
                let (is_proof, report) = (is_near || *one_loopback, done.clone());
                let started = door::spawn(move || {
                    let call = || dial::call(&addresses, &ours, peer, limit);
                    let outcome = (1..MOST_CALLS).fold(call(), |outcome, _| match outcome {
                        Err(failures) if failures.was_cut_off() => call(),
                        outcome => outcome,
                    });
                    let won = outcome.map_err(|failures| {
                        let refusal = failures.amount_to_refusal(is_proof).then_some(is_proof);
                        Miss { text: failures.to_string(), refusal }
                    });
                    // No second call follows, since the peer may have admitted the first.
                    report(won.and_then(|(mut socket, _)| {
                        handshake::await_welcome(&mut socket, &ours.identity, limit)?;
                        Ok(socket)
                    }));
                });
                started.map_or_else(|cause| done(Err(cause.into())), drop);
            }
        }
    }
}
