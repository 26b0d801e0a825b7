use std::collections::BTreeMap;
use std::path::PathBuf;

use crate::error::{Error, Result};
use crate::handshake::{Credentials, Identity, WIRE_VERSION};
use crate::health::Limits;
use crate::network::Network;
use crate::root::Root;
use crate::secret::Secret;
use crate::wait_policy::WaitPolicy;

/// What a rank needs in order to join a job.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Ticket {
    /// This rank.
    pub rank: usize,
    /// The number of ranks.
    pub size: usize,
    /// How the others find rank 0.
    pub root: Root,
    /// What each connection must prove that it knows, beside any secret that `root` brings. With
    /// neither, a root on a network takes the one in the user's home.
    pub secret: Secret,
    /// Ranks with different names here refuse one another, as with different secrets.
    pub attempt: String,
    /// Once this path exists, a later attempt has begun, which this rank must not join.
    pub next_attempt: Option<PathBuf>,
    /// Ranks with different names here are treated as on different hosts, wherever they are.
    pub host: String,
    /// Hosts with the same name here form a pod.
    pub pod: String,
    /// Whether ranks on one host connect over the network too.
    pub network_only: bool,
    /// Whether connections that may leave the host are encrypted. It must be the same on all ranks,
    /// and those to rank 0 at start-up always are.
    pub encryption: bool,
    /// Where this rank listens for other hosts.
    pub network: Network,
    /// How long to bear with the other ranks.
    pub limits: Limits,
    /// Settings that must be the same on all ranks, by name.
    pub terms: BTreeMap<String, String>,
    pub(crate) wire_version: u64,
}

impl Ticket {
    /// A ticket with no secret, that waits for five minutes.
    pub fn new(rank: usize, size: usize, root: Root) -> Self {
        Self {
            rank,
            size,
            root,
            secret: Secret::default(),
            attempt: String::new(),
            next_attempt: None,
            host: String::new(),
            pod: String::new(),
            network_only: false,
            encryption: true,
            network: Network::default(),
            limits: Limits::default(),
            terms: BTreeMap::new(),
            wire_version: WIRE_VERSION,
        }
    }

    pub(crate) fn check_attempt(&self) -> Result<()> {
        if self.next_attempt.as_ref().is_some_and(|path| path.exists()) {
            let problem = "it belongs to an earlier attempt, and its launcher has begun another";
            return Err(Error::Conflict(problem.into()));
        }
        Ok(())
    }

    pub(crate) fn wait_policy(&self) -> WaitPolicy {
        WaitPolicy::new(self.limits)
    }

    pub(crate) fn credentials(&self, secret: Secret) -> Credentials {
        let identity =
            Identity { version: self.wire_version, rank: self.rank, size: self.size, purpose: 0 };
        // The ranks have yet to agree on anything else.
        Credentials { identity, secret, encrypts: true }
    }
}
