//! The calls on groups.

use std::ffi::c_int;

use crate::abi::*;
use crate::count::Count;
use crate::error::Outcome;
use crate::group::Group;
use crate::handle::Handle;
use crate::pointer::{Array, Out};

type GroupOut = Out<Handle<Group>>;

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
    ensure!(!chosen.has_repeats(), ERR_RANK, "a rank is named twice");
    if includes {
        give(chosen.members.clone(), out)
    } else {
        give(group.filter(&chosen, false), out)
    }
}

fn listed(count: c_int, ranks: Array<c_int>) -> Outcome<impl Iterator<Item = i64>> {
    Ok(ranks.values(count.count()?)?.map(i64::from))
}

fn ranged(count: c_int, ranges: Array<[c_int; 3]>) -> Outcome<impl Iterator<Item = i64>> {
    let ranges = ranges.first(count.count()?)?;
    ensure!(ranges.iter().all(|range| range[2] != 0), ERR_ARG, "a stride is 0");
    Ok(ranges.into_iter().map(|range| range.map(i64::from)).flat_map(|[first, last, stride]| {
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
        let from = from.get()?;
        let to = to.get()?;
        let translate = |rank| match rank {
            PROC_NULL => Ok(PROC_NULL),
            _ => Ok(c_int::or_undefined(to.rank_of(from.members[from.check(rank, ERR_RANK)?]))),
        };
        out.fill(ranks.values(count.count()?)?.map(translate).collect::<Outcome<Vec<_>>>()?)
    }

    fn MPI_Group_compare(first: Handle<Group>, second: Handle<Group>, out: Out<c_int>) -> Outcome {
        out.set(first.get()?.compare(&*second.get()?))
    }

    fn MPI_Group_union(first: Handle<Group>, second: Handle<Group>, out: GroupOut) -> Outcome {
        let first = first.get()?;
        let second = second.get()?;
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
        select(group, listed(count, ranks)?, true, out)
    }

    fn MPI_Group_excl(
        group: Handle<Group>,
        count: c_int,
        ranks: Array<c_int>,
        out: GroupOut,
    ) -> Outcome {
        select(group, listed(count, ranks)?, false, out)
    }

    fn MPI_Group_range_incl(
        group: Handle<Group>,
        count: c_int,
        ranges: Array<[c_int; 3]>,
        out: GroupOut,
    ) -> Outcome {
        select(group, ranged(count, ranges)?, true, out)
    }

    fn MPI_Group_range_excl(
        group: Handle<Group>,
        count: c_int,
        ranges: Array<[c_int; 3]>,
        out: GroupOut,
    ) -> Outcome {
        select(group, ranged(count, ranges)?, false, out)
    }

    /// Programs free what a constructor has given them, and that may be the empty group.
    fn MPI_Group_free(group: GroupOut) -> Outcome {
        if group.get()?.number() == GROUP_EMPTY { group.set(Handle::null()) } else { group.free() }
    }
);
