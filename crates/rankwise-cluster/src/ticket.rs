use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use crate::{Address, Secret};

/// What a rank needs in order to join a job.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Ticket {
    /// This rank.
    pub rank: usize,
    /// The number of ranks.
    pub size: usize,
    /// Where rank 0 listens.
    pub root: Address,
    /// What each connection must prove that it knows.
    pub secret: Secret,
    /// Ranks with different names here are treated as on different hosts, wherever they are.
    pub host: String,
    /// Hosts with the same name here form a pod.
    pub pod: String,
    /// Whether ranks on one host connect over the network too.
    pub network_only: bool,
    /// The network interface to listen on.
    pub interface: Option<String>,
    /// The address to listen on, if no interface is named. Otherwise it is the one that leads to
    /// the root.
    pub address: Option<IpAddr>,
    /// How long to wait for the other ranks.
    pub timeout: Duration,
    /// Settings that must be the same on all ranks, by name.
    pub terms: BTreeMap<String, String>,
}

impl Ticket {
    /// A ticket with no secret, that waits for five minutes.
    pub fn new(rank: usize, size: usize, root: Address) -> Self {
        Self {
            rank,
            size,
            root,
            secret: Secret::default(),
            host: String::new(),
            pod: String::new(),
            network_only: false,
            interface: None,
            address: None,
            timeout: Duration::from_secs(300),
            terms: BTreeMap::new(),
        }
    }
}
