//! Groups: ordered sets of the job's ranks.

use std::ffi::c_int;
use std::sync::{Arc, LazyLock};

use rustc_hash::FxHashMap;

use crate::abi::*;
use crate::error::{Error, Outcome};
use crate::handle::object;
use crate::process;

pub(crate) struct Group {
    /// By their ranks in `MPI_COMM_WORLD`.
    pub(crate) members: Vec<usize>,
    ranks: FxHashMap<usize, usize>,
}

object!(Group, "group", GROUP_NULL, ERR_GROUP, predefined);

fn predefined(handle: usize) -> Option<&'static Arc<Group>> {
    static EMPTY: LazyLock<Arc<Group>> = LazyLock::new(|| Group::of([]));
    if handle == GROUP_EMPTY { Some(&EMPTY) } else { None }
}

impl Group {
    pub(crate) fn of(members: impl IntoIterator<Item = usize>) -> Arc<Self> {
        let members = Vec::from_iter(members);
        Arc::new(Self { ranks: members.iter().copied().zip(0..).collect(), members })
    }

    #[inline]
    pub(crate) fn size(&self) -> usize {
        self.members.len()
    }

    pub(crate) fn has_repeats(&self) -> bool {
        self.ranks.len() != self.size()
    }

    pub(crate) fn rank_of(&self, member: usize) -> Option<usize> {
        self.ranks.get(&member).copied()
    }

    pub(crate) fn own_rank(&self) -> Option<usize> {
        self.rank_of(*process::RANK.get()?)
    }

    /// Gives an error of `class` unless it has that rank.
    #[inline]
    pub(crate) fn check(&self, rank: impl Into<i64>, class: c_int) -> Outcome<usize> {
        let rank = rank.into();
        let size = self.size();
        ensure!((rank as usize) < size, class, "there is no rank {rank} among {size}");
        Ok(rank as usize)
    }

    /// The ranks here of a subgroup's members.
    pub(crate) fn ranks_of(&self, part: &Self) -> Outcome<Vec<usize>> {
        let ranks: Option<_> = part.members.iter().map(|&it| self.rank_of(it)).collect();
        ranks
            .ok_or_else(|| Error::new(ERR_GROUP, "the group has ranks that the communicator lacks"))
    }

    pub(crate) fn compare(&self, other: &Self) -> c_int {
        if self.members == other.members {
            IDENT
        } else if self.size() == other.size() && self.filter(other, false).next().is_none() {
            SIMILAR
        } else {
            UNEQUAL
        }
    }

    /// The members that are, or aren't, in `other`.
    pub(crate) fn filter<'a>(
        &'a self,
        other: &'a Self,
        is_in: bool,
    ) -> impl Iterator<Item = usize> + 'a {
        self.members.iter().copied().filter(move |&it| other.rank_of(it).is_some() == is_in)
    }
}
