//! How an endpoint moves bytes and waits.

use std::ops::ControlFlow;
use std::time::Duration;

use crate::nic::Nic;

/// How an endpoint moves bytes and waits.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The longest message, in bytes. It must be the same on all ranks, and is brought to a power
    /// of two from 8 KiB to 8 MiB.
    pub slot_size: usize,
    /// How much of a slot in shared memory shorter messages spread over, to leave the reader's cache
    /// before they are written again. The rest costs no memory until a longer message needs it.
    pub slot_share: usize,
    /// How many lanes may have a ring of their own to one peer on this host, from 1 to 64. Each
    /// has four slots. Further lanes take over those of idle ones, or share the link's.
    pub leases: usize,
    /// Whether peers on this host may read large messages out of private memory, where the kernel
    /// lets them. That saves a copy, but pins each page.
    pub single_copy: bool,
    /// Whether puts and gets reach such memory by the kernel's copies too, and not by its owner's server.
    pub cross_memory: bool,
    /// Whether ranks outnumber cores, so that spinning would only delay the peer.
    pub crowded: bool,
    /// Whether a CPU quota is too short for the ranks that share it, so that yielding would spend
    /// the time that they need. A spin still costs less of it than a sleep.
    pub throttled: bool,
    /// How long a wait may go without progress.
    pub timeout: Duration,
    /// What a lane runs at least ten times a second while it sleeps for a peer. A flush runs it too,
    /// and ends at a `Break`.
    pub while_waiting: Option<fn() -> ControlFlow<()>>,
    /// How long [flushing](crate::Endpoint::flush) or dropping the endpoint waits for sent messages to arrive, and never longer
    /// than `timeout`. Nothing waits for those of a lane that was aborted or cancelled. A TCP link
    /// fails if the network takes nothing of a message for this long.
    pub linger: Duration,
    /// How long a network link may be idle before it is probed, at least a second. Nothing else shows
    /// a receiver that the sender's end was reset. A silent host is borne for 127 times as long.
    pub probe_interval: Duration,
    /// How often a broken network link is tried anew before it fails. 0 switches retry off, which
    /// all ranks must do or none.
    pub retries: u32,
    /// With retry on or several paths, how long a peer's host may be silent before a connection
    /// counts as broken, and how far apart the tries start.
    pub retry_wait: Duration,
    /// The port that carries network links by RDMA. Without one they are TCP.
    pub nic: Option<Nic>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            slot_size: 256 << 10,
            slot_share: 256 << 10,
            leases: 8,
            single_copy: true,
            cross_memory: true,
            crowded: false,
            throttled: false,
            timeout: Duration::from_secs(1800),
            while_waiting: None,
            linger: Duration::from_secs(60),
            probe_interval: Duration::from_secs(1),
            retries: 0,
            retry_wait: Duration::from_secs(2),
            nic: None,
        }
    }
}

impl Options {
    /// The defaults for a rank with `peers` peers on its host. The more there are, the fewer rings
    /// and the less of each slot a link to one of them takes.
    pub fn for_peers(peers: usize) -> Self {
        let peers = peers.max(1);
        let share = ((2 << 20) / peers).max(16 << 10);
        Self { slot_share: 1 << share.ilog2(), leases: (64 / peers).clamp(2, 8), ..Self::default() }
    }

    /// The defaults for a rank whose `peers` peers are all reached by TCP. A message costs a socket
    /// far more than it does a ring, so slots are larger where there are few.
    pub fn for_tcp_peers(peers: usize) -> Self {
        let options = Self::default();
        let share = ((1 << 20) / peers.max(2)).max(options.slot_size);
        Self { slot_size: 1 << share.ilog2(), ..options }
    }
}
