//! Groups: ordered sets of the job's ranks.

use std::ffi::c_int;
use std::sync::{Arc, LazyLock};

use rustc_hash::FxHashMap;

use crate::abi::*;
use crate::error::{Error, Outcome};
use crate::export::Count;
use crate::handle::{Handle, object};
use crate::pointer::{Array, Out};
use crate::process;

pub(crate) struct Group {
    /// By their ranks in `MPI_COMM_WORLD`.
    pub(crate) members: Vec<usize>,
    ranks: FxHashMap<usize, usize>,
}

type GroupOut = Out<Handle<Group>>;

object!(Group, "group", GROUP_NULL, ERR_GROUP, "MPI_Group", predefined);

fn predefined(handle: usize) -> Option<&'static Arc<Group>> {
    static EMPTY: LazyLock<Arc<Group>> = LazyLock::new(|| Group::of([]));
    (handle == GROUP_EMPTY).then(|| &*EMPTY)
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

    pub(crate) fn rank_of(&self, member: usize) -> Option<usize> {
        self.ranks.get(&member).copied()
    }

    pub(crate) fn own_rank(&self) -> Option<usize> {
        self.rank_of(process::world()?.rank)
    }

    /// Gives an error of `class` unless it has that rank.
    #[inline]
    pub(crate) fn check(&self, rank: impl Into<i64>, class: c_int) -> Outcome<usize> {
        let (rank, size) = (rank.into(), self.size());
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

fn give(members: impl IntoIterator<Item = usize>, out: GroupOut) -> Outcome {
    let group = Group::of(members);
    if group.size() == 0 { out.set(Handle::at(GROUP_EMPTY)) } else { out.create(group) }
}

/// Gives the group of `ranks`, or of all others.
fn select(
    group: Handle<Group>,
    ranks: impl Iterator<Item = i64>,
    includes: bool,
    out: GroupOut,
) -> Outcome {
    let group = group.get()?;
    let members =
        ranks.take(group.size() + 1).map(|it| Ok(group.members[group.check(it, ERR_RANK)?]));
    let chosen = Group::of(members.collect::<Outcome<Vec<_>>>()?);
    ensure!(chosen.ranks.len() == chosen.size(), ERR_RANK, "a rank is named twice");
    if includes {
        give(chosen.members.clone(), out)
    } else {
        give(group.filter(&chosen, false), out)
    }
}

fn listed(count: c_int, ranks: &Array<c_int>) -> Outcome<impl Iterator<Item = i64>> {
    Ok(ranks.first(count.count()?)?.iter().map(|&rank| rank.into()))
}

fn ranged(count: c_int, ranges: &Array<[c_int; 3]>) -> Outcome<impl Iterator<Item = i64>> {
    let ranges = ranges.first(count.count()?)?;
    ensure!(ranges.iter().all(|range| range[2] != 0), ERR_ARG, "a stride is 0");
    Ok(ranges.iter().map(|range| range.map(i64::from)).flat_map(|[first, last, stride]| {
        let ranks = (0..).map(move |step| first + step * stride);
        ranks.take_while(move |rank| (last - rank) * stride.signum() >= 0)
    }))
}

export!(
    fn MPI_Group_size(group: Handle<Group>, size: Out<c_int>) -> Outcome {
        size.set(group.get()?.size() as c_int)
    }

    fn MPI_Group_rank(group: Handle<Group>, rank: Out<c_int>) -> Outcome {
        rank.set(c_int::or_undefined(group.get()?.own_rank()))
    }

    fn MPI_Group_translate_ranks(
        from: Handle<Group>,
        count: c_int,
        ranks: Array<c_int>,
        to: Handle<Group>,
        out: Out<c_int>,
    ) -> Outcome {
        let (from, to) = (from.get()?, to.get()?);
        let translate = |&rank| match rank {
            PROC_NULL => Ok(PROC_NULL),
            _ => Ok(c_int::or_undefined(to.rank_of(from.members[from.check(rank, ERR_RANK)?]))),
        };
        out.fill(ranks.first(count.count()?)?.iter().map(translate).collect::<Outcome<Vec<_>>>()?)
    }

    fn MPI_Group_compare(first: Handle<Group>, second: Handle<Group>, out: Out<c_int>) -> Outcome {
        out.set(first.get()?.compare(&*second.get()?))
    }

    fn MPI_Group_union(first: Handle<Group>, second: Handle<Group>, out: GroupOut) -> Outcome {
        let (first, second) = (first.get()?, second.get()?);
        give(first.members.iter().copied().chain(second.filter(&first, false)), out)
    }

    fn MPI_Group_intersection(
        first: Handle<Group>,
        second: Handle<Group>,
        out: GroupOut,
    ) -> Outcome {
        give(first.get()?.filter(&*second.get()?, true), out)
    }

    fn MPI_Group_difference(first: Handle<Group>, second: Handle<Group>, out: GroupOut) -> Outcome {
        give(first.get()?.filter(&*second.get()?, false), out)
    }

    fn MPI_Group_incl(
        group: Handle<Group>,
        count: c_int,
        ranks: Array<c_int>,
        out: GroupOut,
    ) -> Outcome {
        select(group, listed(count, &ranks)?, true, out)
    }

    fn MPI_Group_excl(
        group: Handle<Group>,
        count: c_int,
        ranks: Array<c_int>,
        out: GroupOut,
    ) -> Outcome {
        select(group, listed(count, &ranks)?, false, out)
    }

    fn MPI_Group_range_incl(
        group: Handle<Group>,
        count: c_int,
        ranges: Array<[c_int; 3]>,
        out: GroupOut,
    ) -> Outcome {
        select(group, ranged(count, &ranges)?, true, out)
    }

    fn MPI_Group_range_excl(
        group: Handle<Group>,
        count: c_int,
        ranges: Array<[c_int; 3]>,
        out: GroupOut,
    ) -> Outcome {
        select(group, ranged(count, &ranges)?, false, out)
    }

    /// Programs free what a constructor has given them, and that may be the empty group.
    fn MPI_Group_free(group: GroupOut) -> Outcome {
        if group.get()?.0 == GROUP_EMPTY { group.set(Handle::NULL) } else { group.free() }
    }
);
