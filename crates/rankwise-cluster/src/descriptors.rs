//! Whether the limit on open files is enough. A job that would meet it halfway doesn't start.

use rankwise_platform::host;

use crate::{Error, Result};

/// Listeners, bells, the shared heap, and calls that are under way.
const BASE: u64 = 32;
/// A monitor has a connection each way with six neighbours, and with those that it asks or answers.
/// In a census or a shrink that may be every peer.
const PER_MONITOR: u64 = 2;
/// What a peer on this host takes beyond its socket: its heap, and a bell each for the lanes of
/// collectives and of messages. While one of them opens, both ends' rings and a copy of the heap
/// may be held too.
const PER_NEIGHBOUR: u64 = 3 + 3;

pub(crate) struct Allowance {
    limit: u64,
    /// The need if no peer shares memory.
    least: u64,
}

impl Allowance {
    /// Checks what can be known before the ranks have met.
    pub(crate) fn for_meeting(size: usize) -> Result<Self> {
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

    /// Checks that there is room for a link to each peer, when so many of them share memory.
    pub(crate) fn check_links(&self, neighbours: usize) -> Result<()> {
        let (need, limit) = (self.least + PER_NEIGHBOUR * neighbours as u64, self.limit);
        if need > limit { Err(Error::OpenFiles { need, limit }) } else { Ok(()) }
    }
}
