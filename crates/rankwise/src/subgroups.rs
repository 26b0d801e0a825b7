//! Communicators for some of a communicator's ranks.

use std::hash::BuildHasher;

use bytemuck::{cast_slice, cast_slice_mut};
use rankwise_executor::{Filter, Letter};
use rankwise_transport::Context;

use crate::{CallError, Communicator, Error, Result};

impl Communicator {
    /// Parts the ranks by `colour`, and orders each part by `key` and then by rank. All ranks call
    /// it, and one without a colour gets `None`.
    ///
    /// A subgroup shares this communicator's links and settings, and may outlive it. Its calls and
    /// messages never meet those of another. Faults name ranks as the whole job does.
    ///
    /// ```
    /// let sums = rankwise::spawn(4, |comm| {
    ///     let row = comm.split(comm.rank() / 2, 0)?.expect("it has a colour");
    ///     let mut sum = [comm.rank() as u32];
    ///     row.all_reduce(&mut sum, rankwise::Op::Sum)?;
    ///     Ok(sum[0])
    /// })?;
    /// assert_eq!(sums, [1, 1, 5, 5]);
    /// # Ok::<(), rankwise::Error>(())
    /// ```
    pub fn split(&self, colour: impl Into<Option<usize>>, key: i64) -> Result<Option<Self>> {
        self.health().check_process()?;
        let (colour, context) = (colour.into(), self.endpoint().new_context());
        let own =
            [colour.is_some().into(), colour.unwrap_or(0) as i64, key, context.number().into()];
        let mut all = vec![own; self.size()];
        self.all_gather_in_place(&mut all)?;
        let mut ranks: Vec<_> = (0..self.size()).filter(|&it| all[it][..2] == own[..2]).collect();
        ranks.sort_by_key(|&rank| all[rank][2]);
        let members: Vec<_> = ranks.into_iter().map(|rank| (rank, all[rank][3] as u32)).collect();
        let subgroup = colour.map(|_| self.child(context, &members)).transpose();
        // A peer must not send in the subgroup before we know of it.
        self.barrier().and(subgroup)
    }

    /// The same ranks, with calls and messages of their own. All ranks call it.
    pub fn duplicate(&self) -> Result<Self> {
        Ok(self.split(0, 0)?.expect("it has a colour"))
    }

    /// The ranks that share this one's host. All ranks call it.
    pub fn split_by_host(&self) -> Result<Self> {
        Ok(self.split(self.topology().host_of(self.rank()), 0)?.expect("it has a colour"))
    }

    /// The communicator of `ranks`, in that order. Only they call it, each with the same list.
    ///
    /// Threads may make subgroups of different lists at once.
    pub fn subgroup(&self, ranks: &[usize]) -> Result<Self> {
        self.tagged_subgroup(ranks, 0)
    }

    /// As [`subgroup`](Self::subgroup), but threads with different tags may have the same list.
    pub fn tagged_subgroup(&self, ranks: &[usize], tag: u64) -> Result<Self> {
        self.health().check_process()?;
        self.check_members(ranks)?;
        let (leader, context) = (ranks[0], self.endpoint().new_context());
        // The same in all processes, and beyond the tags of users.
        let tag = rustc_hash::FxBuildHasher.hash_one((tag, ranks)) | 1 << 63;
        let send = |to, words: &[u32]| self.post_letter(Letter::send(cast_slice(words), to, tag));
        let receive = |source, words: &mut [u32]| {
            let filter = Filter { source: Some(source), tag: Some(tag) };
            self.post_letter(Letter::receive(cast_slice_mut(words), filter))
        };
        let all_gather = |own: u32| -> Result<Vec<u32>> {
            let mut all = vec![own; ranks.len()];
            if self.rank() != leader {
                return send(leader, &[own]).and_then(|_| receive(leader, &mut all)).map(|_| all);
            }
            for (&member, word) in ranks.iter().zip(all.chunks_mut(1)).skip(1) {
                receive(member, word)?;
            }
            ranks[1..].iter().try_for_each(|&member| send(member, &all).map(drop)).map(|()| all)
        };
        let members: Vec<_> = ranks.iter().copied().zip(all_gather(context.number())?).collect();
        let subgroup = self.child(context, &members);
        // As a barrier.
        all_gather(0).and(subgroup)
    }

    fn check_members(&self, ranks: &[usize]) -> Result<()> {
        let mut sorted = ranks.to_vec();
        sorted.sort_unstable();
        let problem = match (sorted.last(), sorted.windows(2).find(|pair| pair[0] == pair[1])) {
            (Some(last), _) if *last >= self.size() => {
                format!("has {last}, but the ranks are 0 to {}", self.size() - 1)
            }
            (_, Some(twins)) => format!("has {} twice", twins[0]),
            _ if !ranks.contains(&self.rank()) => "lacks this rank; only members call".into(),
            _ => return Ok(()),
        };
        Err(Error::Subgroup {
            rank: self.rank(),
            cause: CallError::Argument { name: "ranks", problem },
        })
    }

    /// `members` are ranks of this communicator, each with the number of its context.
    fn child(&self, context: Context, members: &[(usize, u32)]) -> Result<Self> {
        let rank = members.iter().position(|it| it.0 == self.rank()).expect("it is a member");
        let ranks: Vec<_> = members.iter().map(|it| it.0).collect();
        let endpoint = self.endpoint().subgroup(context, rank, members).map_err(CallError::from);
        let job_ranks = ranks.iter().map(|&it| self.job_ranks()[it]).collect();
        let enter = |subject| self.watch().subgroup(job_ranks, members[0].1.into(), subject);
        let child = endpoint.and_then(|endpoint| self.among(&ranks, rank, endpoint, enter));
        let child = child.map(|child| child.traced_like(self, &ranks, members));
        child.map_err(|cause| Error::Subgroup { rank: self.rank(), cause })
    }
}
