//! Making a subgroup without blocking.

use crate::subgroups::{Choice, Reservation};
use crate::{Communicator, Operation, Result};

/// A [`Communicator::split`] that is under way.
#[must_use = "the other ranks will take this one to have dropped the subgroup"]
pub struct Split {
    exchange: crate::Request<Vec<Choice>>,
    reservation: Reservation,
}

/// Starts a [`split`](Communicator::split), in its place among the communicator's collectives.
pub fn start_split(comm: &Communicator, colour: Option<usize>, key: i64) -> Result<Split> {
    let reservation = comm.reserve_subgroup()?;
    let choices = vec![reservation.choice(colour, key); comm.size()];
    Ok(Split { exchange: comm.start(Operation::all_gather_in_place(choices)), reservation })
}

impl Split {
    /// It is over when [`finish`](Self::finish) would not wait.
    pub fn request(&self) -> &super::Request {
        self.exchange.as_raw()
    }

    /// Waits for it, and gives this rank's subgroup. `parent` is the communicator that started it.
    ///
    /// # Panics
    /// If `parent` has another size.
    pub fn finish(self, parent: &Communicator) -> Result<Option<Communicator>> {
        let choices = self.exchange.wait()?.into_buffers();
        assert_eq!(choices.len(), parent.size(), "a split is finished by its own communicator");
        parent.part(self.reservation, &choices)
    }
}

impl std::fmt::Debug for Split {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Split").field(self.request()).finish()
    }
}
