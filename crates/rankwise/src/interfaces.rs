//! Takes a network interface out of a running job, and puts it back.

use crate::{Communicator, Error, Result};

impl Communicator {
    /// Has this rank's TCP links leave `interface`, within a quarter of
    /// [`Config::retry_wait`](crate::Config::retry_wait). Calls go on meanwhile. A link that has no
    /// other way keeps it.
    ///
    /// It holds for all of this rank's communicators of the job. The other ranks take no part in it.
    pub fn drain_interface(&self, interface: &str) -> Result<()> {
        self.set_drained(interface, true)
    }

    /// Undoes [`drain_interface`](Self::drain_interface).
    pub fn restore_interface(&self, interface: &str) -> Result<()> {
        self.set_drained(interface, false)
    }

    fn set_drained(&self, interface: &str, is_drained: bool) -> Result<()> {
        self.health().check_usable()?;
        let outcome = self.watch().member().drain(interface, is_drained);
        outcome.map_err(|cause| Error::Interface { rank: self.rank(), cause })
    }
}
