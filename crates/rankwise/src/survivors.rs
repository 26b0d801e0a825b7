//! Going on after a fault.

use crate::connector::{MemberConnector, whole_group};
use crate::{CallError, Communicator, Error, Fault, Result};

/// What is left of a communicator after [`shrink`](Communicator::shrink). All survivors get the same.
#[derive(Debug)]
#[non_exhaustive]
pub struct Shrunk {
    /// The survivors, in their old order and numbered from 0.
    pub communicator: Communicator,
    /// The ranks of the old communicator that are not among them.
    pub lost: Vec<usize>,
    /// The number of the old communicator's last call that all survivors completed, or 0. Some may
    /// have completed later ones.
    pub completed: u64,
}

impl Communicator {
    /// Agrees with the other survivors of a fault on a smaller communicator. Each of them calls it,
    /// once. If this communicator had no fault, it has one from here on.
    ///
    /// The survivors must be a majority of the ranks that are not known to have exited, so that a
    /// partition never gives two groups. Any other rank gets [`Error::Excluded`]. A rank that is
    /// lost after they have agreed breaks the new communicator, which can be shrunk in turn.
    ///
    /// The new one has links of its own. Buffers from this one's [`alloc`](Self::alloc) work in it
    /// as ordinary ones.
    ///
    /// ```
    /// let sizes = rankwise::spawn(3, |comm| {
    ///     if comm.rank() == 1 {
    ///         return Ok(None);
    ///     }
    ///     assert_eq!(comm.barrier().unwrap_err().fault().unwrap().ranks(), [1]);
    ///     let shrunk = comm.shrink()?;
    ///     assert_eq!(shrunk.lost, [1]);
    ///     shrunk.communicator.barrier()?;
    ///     Ok(Some(shrunk.communicator.size()))
    /// })?;
    /// assert_eq!(sizes, [Some(2), None, Some(2)]);
    /// # Ok::<(), rankwise::Error>(())
    /// ```
    pub fn shrink(&self) -> Result<Shrunk> {
        let rank = self.rank();
        let old = self.job_ranks();
        self.health().check_usable()?;
        let own_fault = Fault::Aborted { rank: old[rank], reason: "it called `shrink`".into() };
        let fault = self.watch().fail(own_fault);
        self.queue().drain();
        let (member, completed) =
            self.watch().shrink().map_err(|cause| Error::Excluded { rank, cause })?;

        // Both lists are in one order.
        let mut rest = member.ranks().iter().peekable();
        let (kept, lost): (Vec<_>, _) =
            (0..old.len()).partition(|&it| rest.next_if_eq(&&old[it]).is_some());
        let own = kept.partition_point(|&it| it < rank);
        let communicator = || -> std::result::Result<_, CallError> {
            let links = self.endpoint().sibling(MemberConnector(member.clone()))?;
            let endpoint = whole_group(&links, member.ranks())?;
            self.among(&kept, own, endpoint, |subject| member.watch(subject))
        };
        let communicator = communicator().map_err(|cause| {
            let shortage = if let CallError::Transport(it) = &cause { it.shortage() } else { None };
            member.give_up(shortage.unwrap_or_else(|| cause.to_string()));
            Error::Subgroup { rank, cause }
        })?;
        // The program has dealt with it, even if no call has given it.
        self.family.known_faults.add(&fault);
        Ok(Shrunk { communicator: communicator.traced_like(self, &kept, ()), lost, completed })
    }
}
