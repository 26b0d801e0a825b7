//! The collectives that take no operator. A buffer is looked at only on ranks where it counts.

use std::ffi::c_int;

use rankwise::{Arguments, Collective};

use super::{Output, Plan, Role, direct};
use crate::comm::Comm;
use crate::count::Count;
use crate::data::{Blocks, Buffer, Data};
use crate::datatype::Type;
use crate::error::Outcome;
use crate::handle::Handle;
use crate::pointer::Array;

/// Describes a block for each of so many ranks.
pub(super) trait Whole: FnOnce(usize) -> Outcome<Blocks> {}

impl<F: FnOnce(usize) -> Outcome<Blocks>> Whole for F {}

#[inline]
pub(super) fn even(buffer: Buffer, count: impl Count, datatype: Type) -> impl Whole {
    move |ranks: usize| {
        let count = count.count()?.saturating_mul(ranks);
        Data::of(buffer, count, datatype.committed_for(count)?).map(Blocks::Even)
    }
}

pub(super) fn listed<C: Count>(
    buffer: Buffer,
    counts: Array<C>,
    offsets: Array<C>,
    datatype: Type,
) -> impl Whole {
    move |ranks| Data::listed(buffer, counts, offsets, datatype, ranks).map(Blocks::Listed)
}

pub(super) fn typed(
    buffer: Buffer,
    counts: Array<impl Count>,
    offsets: Array<impl Count>,
    types: Array<Type>,
) -> impl Whole {
    move |ranks| Data::typed(buffer, counts, offsets, types, ranks).map(Blocks::Listed)
}

/// A gather, a scatter, or without a root an all-gather.
#[inline(always)]
fn dealing(
    collective: Collective,
    is_uneven: bool,
    (buffer, count, datatype): (Buffer, impl Count, Type),
    whole: impl Whole,
    root: Option<c_int>,
    comm: Handle<Comm>,
) -> Outcome<Plan> {
    let comm = comm.get()?;
    let part = || Data::new(buffer, count, datatype);
    let ranks = comm.peers.size();
    let role = root.map(|it| Role::of(&comm, it)).transpose()?;
    let scatters = collective == Collective::Scatter;
    if comm.is_inter() {
        let (parts, blocks) = match role {
            None => (comm.each(part()?), whole(ranks)?.into_list(ranks)),
            Some(Role::Root) => (Vec::new(), whole(ranks)?.into_list(ranks)),
            Some(Role::Leaf(root)) => (comm.only(root, part()?), Vec::new()),
            Some(Role::Bystander) => Default::default(),
        };
        return if scatters {
            Plan::across(comm, blocks, parts)
        } else {
            Plan::across(comm, parts, blocks)
        };
    }
    let has_whole = role.is_none_or(|it| it == Role::Root);
    let whole = if has_whole { whole(ranks)? } else { Blocks::Even(Data::none()) };
    let mut arguments = Arguments::moving(collective, 1).with_root(root.unwrap_or(0) as usize);
    if is_uneven {
        arguments = arguments.with_counts(whole.lengths().unwrap_or_default());
    }
    let (input, output) = match (has_whole && buffer.is_in_place(), scatters) {
        (true, true) => (None, Output::Read(whole)),
        (true, false) => (None, Output::Updated(whole)),
        (false, true) => (Some(whole), Output::Written(Blocks::Even(part()?))),
        (false, false) => (Some(Blocks::Even(part()?)), Output::Written(whole)),
    };
    Ok(Plan { comm, arguments, input, output })
}

#[inline(always)]
fn all_to_all(
    input: Buffer,
    sent: impl Whole,
    received: impl Whole,
    comm: Handle<Comm>,
) -> Outcome<Plan> {
    let comm = comm.get()?;
    let ranks = comm.peers.size();
    let received = received(ranks)?;
    if comm.is_inter() {
        return Plan::across(comm, sent(ranks)?.into_list(ranks), received.into_list(ranks));
    }
    let input = if input.is_in_place() { None } else { Some(sent(ranks)?) };
    let mut arguments = Arguments::moving(Collective::AllToAll, 1);
    if let (Some(to), Some(from)) =
        (input.as_ref().unwrap_or(&received).lengths(), received.lengths())
    {
        arguments = arguments.with_pair_counts(to, from);
    }
    let output =
        if input.is_some() { Output::Written(received) } else { Output::Updated(received) };
    Ok(Plan { comm, arguments, input, output })
}

export!(
    #[form(collective, MPI_Ibarrier, direct::barrier)]
    fn MPI_Barrier(comm: Handle<Comm>) -> Outcome<Plan> {
        let arguments = Arguments::moving(Collective::Barrier, 1);
        Ok(Plan { comm: comm.get()?, arguments, input: None, output: Output::Dropped(0) })
    }

    #[form(collective, MPI_Ibcast, direct::broadcast)]
    fn MPI_Bcast<C>(
        buffer: Buffer,
        count: C,
        datatype: Type,
        root: c_int,
        comm: Handle<Comm>,
    ) -> Outcome<Plan> {
        let comm = comm.get()?;
        let data = || Data::new(buffer, count, datatype);
        let output = match (Role::of(&comm, root)?, comm.is_inter()) {
            (Role::Root, false) => Output::Read(Blocks::Even(data()?)),
            (_, false) => Output::Written(Blocks::Even(data()?)),
            (Role::Root, true) => {
                return Plan::across(comm.clone(), comm.each(data()?), Vec::new());
            }
            (Role::Leaf(root), true) => {
                return Plan::across(comm.clone(), Vec::new(), comm.only(root, data()?));
            }
            (Role::Bystander, true) => return Plan::across(comm, Vec::new(), Vec::new()),
        };
        let arguments = Arguments::moving(Collective::Broadcast, 1).with_root(root as usize);
        Ok(Plan { comm, arguments, input: None, output })
    }

    #[form(collective, MPI_Igather)]
    fn MPI_Gather<C>(
        input: Buffer,
        input_count: C,
        input_type: Type,
        output: Buffer,
        count: C,
        datatype: Type,
        root: c_int,
        comm: Handle<Comm>,
    ) -> Outcome<Plan> {
        let part = (input, input_count, input_type);
        let whole = even(output, count, datatype);
        dealing(Collective::Gather, false, part, whole, Some(root), comm)
    }

    #[form(collective, MPI_Igatherv)]
    fn MPI_Gatherv<C>(
        input: Buffer,
        input_count: C,
        input_type: Type,
        output: Buffer,
        counts: Array<C>,
        offsets: Array<C>,
        datatype: Type,
        root: c_int,
        comm: Handle<Comm>,
    ) -> Outcome<Plan> {
        let whole = listed(output, counts, offsets, datatype);
        dealing(Collective::Gather, true, (input, input_count, input_type), whole, Some(root), comm)
    }

    #[form(collective, MPI_Iscatter)]
    fn MPI_Scatter<C>(
        input: Buffer,
        input_count: C,
        input_type: Type,
        output: Buffer,
        count: C,
        datatype: Type,
        root: c_int,
        comm: Handle<Comm>,
    ) -> Outcome<Plan> {
        let whole = even(input, input_count, input_type);
        dealing(Collective::Scatter, false, (output, count, datatype), whole, Some(root), comm)
    }

    #[form(collective, MPI_Iscatterv)]
    fn MPI_Scatterv<C>(
        input: Buffer,
        counts: Array<C>,
        offsets: Array<C>,
        input_type: Type,
        output: Buffer,
        count: C,
        datatype: Type,
        root: c_int,
        comm: Handle<Comm>,
    ) -> Outcome<Plan> {
        let whole = listed(input, counts, offsets, input_type);
        dealing(Collective::Scatter, true, (output, count, datatype), whole, Some(root), comm)
    }

    #[form(collective, MPI_Iallgather, direct::exchange::<false>)]
    fn MPI_Allgather<C>(
        input: Buffer,
        input_count: C,
        input_type: Type,
        output: Buffer,
        count: C,
        datatype: Type,
        comm: Handle<Comm>,
    ) -> Outcome<Plan> {
        let part = (input, input_count, input_type);
        let whole = even(output, count, datatype);
        dealing(Collective::AllGather, false, part, whole, None, comm)
    }

    #[form(collective, MPI_Iallgatherv)]
    fn MPI_Allgatherv<C>(
        input: Buffer,
        input_count: C,
        input_type: Type,
        output: Buffer,
        counts: Array<C>,
        offsets: Array<C>,
        datatype: Type,
        comm: Handle<Comm>,
    ) -> Outcome<Plan> {
        let whole = listed(output, counts, offsets, datatype);
        dealing(Collective::AllGather, true, (input, input_count, input_type), whole, None, comm)
    }

    #[form(collective, MPI_Ialltoall, direct::exchange::<true>)]
    fn MPI_Alltoall<C>(
        input: Buffer,
        input_count: C,
        input_type: Type,
        output: Buffer,
        count: C,
        datatype: Type,
        comm: Handle<Comm>,
    ) -> Outcome<Plan> {
        all_to_all(input, even(input, input_count, input_type), even(output, count, datatype), comm)
    }

    #[form(collective, MPI_Ialltoallv)]
    fn MPI_Alltoallv<C>(
        input: Buffer,
        input_counts: Array<C>,
        input_offsets: Array<C>,
        input_type: Type,
        output: Buffer,
        counts: Array<C>,
        offsets: Array<C>,
        datatype: Type,
        comm: Handle<Comm>,
    ) -> Outcome<Plan> {
        let sent = listed(input, input_counts, input_offsets, input_type);
        all_to_all(input, sent, listed(output, counts, offsets, datatype), comm)
    }

    #[form(collective, MPI_Ialltoallw)]
    fn MPI_Alltoallw<C>(
        input: Buffer,
        input_counts: Array<C>,
        input_offsets: Array<C>,
        input_types: Array<Type>,
        output: Buffer,
        counts: Array<C>,
        offsets: Array<C>,
        types: Array<Type>,
        comm: Handle<Comm>,
    ) -> Outcome<Plan> {
        let sent = typed(input, input_counts, input_offsets, input_types);
        all_to_all(input, sent, typed(output, counts, offsets, types), comm)
    }
);
