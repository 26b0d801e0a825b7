//! Whether the limit on open files is enough. A job that would meet it halfway doesn't start.

use rankwise_platform::host;

use crate::error::{Error, Result};

/// Listeners, wakers, the shared heap, and calls that are under way.
const BASE: u64 = 32;
/// A monitor has a connection each way with six neighbours, and with those that it asks or answers.
/// In a census or a shrink that may be every peer.
const PER_MONITOR: u64 = 2;
/// What a peer on this host takes beyond its socket: its heap, and while the link opens, the files
/// of both ends' rings.
const PER_NEIGHBOUR: u64 = 1 + 2;
const MOST_CONNECTIONS: u64 = 32;

pub(crate) struct Allowance {
    limit: u64,
    /// The need if no peer shares memory.
    least: u64,
}

impl Allowance {
    /// Checks what can be known before the ranks have met.
    pub(crate) fn for_rendezvous(size: usize) -> Result<Self> {
        let unknown = || Error::system("count this process's open files");
        let limit = host::descriptor_limit().map_err(unknown())?;
        let open = host::open_descriptors().map_err(unknown())?;
        let allowance = Self { limit, least: open + BASE + (1 + PER_MONITOR) * size as u64 };
        if allowance.least > limit {
            // Asks for enough wherever the ranks turn out to be, so that one change will do.
            allowance.check_links(size - 1)?;
        }
        Ok(allowance)
    }

    /// How many connections each link to one of so many `peers` may have. They leave the program half
    /// of what is spare.
    pub(crate) fn connections_per_link(&self, peers: usize, neighbours: usize) -> usize {
        let spare = self.limit.saturating_sub(self.least + PER_NEIGHBOUR * neighbours as u64);
        (1 + spare / 2 / peers.max(1) as u64).min(MOST_CONNECTIONS) as usize
    }

    /// Checks that there is room for a link to each peer, when so many of them share memory.
    pub(crate) fn check_links(&self, neighbours: usize) -> Result<()> {
        let need = self.least + PER_NEIGHBOUR * neighbours as u64;
        let limit = self.limit;
        if need > limit { Err(Error::OpenFiles { need, limit }) } else { Ok(()) }
    }
}
