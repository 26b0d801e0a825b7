//! The collectives that take an operator.

use std::ffi::c_int;

use rankwise::Collective::{self, *};
use rankwise::{Arguments, Reduction};

use super::{Fold, Output, Plan, Role, direct};
use crate::comm::Comm;
use crate::count::Count;
use crate::data::{Blocks, Buffer, Data, Values};
use crate::datatype::Type;
use crate::error::Outcome;
use crate::handle::{Handle, Held};
use crate::op::Op;
use crate::pointer::Array;

/// The arguments that all of them have.
struct Call {
    input: Buffer,
    output: Buffer,
    datatype: Type,
    op: Handle<Op>,
    comm: Held<Comm>,
}

/// Which part of a result of `total` elements is this rank's.
#[derive(Clone, Copy)]
struct Share {
    total: usize,
    start: usize,
    count: usize,
}

impl Share {
    #[inline]
    fn all(count: impl Count) -> Outcome<Self> {
        count.count().map(|total| Self { total, start: 0, count: total })
    }
}

impl Call {
    #[inline]
    fn data(&self, buffer: Buffer, count: usize) -> Outcome<Data> {
        Data::of(buffer, count, self.datatype.committed_for(count)?)
    }

    /// `counted` is the number of ranks in this one's result, and `refine` completes the arguments,
    /// given the reduction's elements in one of the datatype.
    #[inline(always)]
    fn plan(
        self,
        collective: Collective,
        share: Share,
        counted: usize,
        refine: impl FnOnce(Arguments, usize) -> Arguments,
    ) -> Outcome<Plan> {
        let is_in_place = self.input.is_in_place()
            && !self.comm.is_inter()
            && (counted > 0 || collective != Reduce);
        let whole = self.data(if is_in_place { self.output } else { self.input }, share.total)?;
        let reduction = self.op.on(self.datatype, whole.shape())?;
        let own = || self.data(self.output, if counted > 0 { share.count } else { 0 });
        if self.comm.is_inter() || reduction.element_size() > Reduction::MAX_ELEMENT_SIZE {
            return gathering(self.comm.clone(), reduction, whole, share.start, own()?, counted);
        }
        let size = whole.shape().size;
        let len = whole.len();
        let scale =
            if size == reduction.element_size() { 1 } else { size / reduction.element_size() };
        let arguments = refine(Arguments::reducing_by(collective, reduction), scale);
        let (input, output) = match (is_in_place, collective) {
            // The first rank of an exclusive scan must be left as it is.
            _ if counted == 0 => {
                (Some(whole), Output::Dropped(if collective == Reduce { 0 } else { len }))
            }
            (false, _) => (Some(whole), Output::Written(Blocks::Even(own()?))),
            (true, ReduceScatter) => (Some(whole), Output::Deferred(own()?)),
            (true, _) => (None, Output::Updated(Blocks::Even(whole))),
        };
        Ok(Plan { comm: self.comm, arguments, input: input.map(Blocks::Even), output })
    }
}

/// For what `rankwise` can't reduce on the way: all contributions come whole, and are folded here.
fn gathering(
    comm: Held<Comm>,
    reduction: Reduction,
    whole: Data,
    start: usize,
    share: Data,
    counted: usize,
) -> Outcome<Plan> {
    let len = whole.len();
    let gathered = comm.peers.size();
    let start = start * whole.shape().size;
    let output = Output::Folded(Box::new(Fold { reduction, len, gathered, counted, start, share }));
    if comm.is_inter() {
        return Plan::across_into(comm.clone(), comm.each(whole), vec![len; gathered], output);
    }
    Ok(Plan {
        comm,
        arguments: Arguments::moving(AllGather, 1),
        input: Some(Blocks::Even(whole)),
        output,
    })
}

fn reduce_across(call: Call, role: Role, count: impl Count) -> Outcome<Plan> {
    let comm = call.comm.clone();
    let gathered = call.comm.peers.size();
    let data = |buffer| call.data(buffer, count.count()?);
    match role {
        Role::Root => {
            let share = data(call.output)?;
            let reduction = call.op.on(call.datatype, share.shape())?;
            let len = share.len();
            let fold = Fold { reduction, len, gathered, counted: gathered, start: 0, share };
            Plan::across_into(comm, Vec::new(), vec![len; gathered], Output::Folded(fold.into()))
        }
        Role::Leaf(root) => Plan::across(comm, call.comm.only(root, data(call.input)?), Vec::new()),
        Role::Bystander => Plan::across(comm, Vec::new(), Vec::new()),
    }
}

export!(
    #[form(collective, MPI_Iallreduce, direct::all_reduce)]
    fn MPI_Allreduce<C>(
        input: Buffer,
        output: Buffer,
        count: C,
        datatype: Type,
        op: Handle<Op>,
        comm: Handle<Comm>,
    ) -> Outcome<Plan> {
        let call = Call { input, output, datatype, op, comm: comm.get()? };
        let counted = call.comm.peers.size();
        call.plan(AllReduce, Share::all(count)?, counted, |it, _| it)
    }

    #[form(collective, MPI_Ireduce, direct::reduce)]
    fn MPI_Reduce<C>(
        input: Buffer,
        output: Buffer,
        count: C,
        datatype: Type,
        op: Handle<Op>,
        root: c_int,
        comm: Handle<Comm>,
    ) -> Outcome<Plan> {
        let call = Call { input, output, datatype, op, comm: comm.get()? };
        let role = Role::of(&call.comm, root)?;
        if call.comm.is_inter() {
            return reduce_across(call, role, count);
        }
        let counted = if role == Role::Root { call.comm.peers.size() } else { 0 };
        call.plan(Reduce, Share::all(count)?, counted, |it, _| it.with_root(root as usize))
    }

    #[form(collective, MPI_Iscan)]
    fn MPI_Scan<C>(
        input: Buffer,
        output: Buffer,
        count: C,
        datatype: Type,
        op: Handle<Op>,
        comm: Handle<Comm>,
    ) -> Outcome<Plan> {
        let call = Call { input, output, datatype, op, comm: comm.get()? };
        let counted = call.comm.intra()?.rank + 1;
        call.plan(Scan, Share::all(count)?, counted, |it, _| it)
    }

    #[form(collective, MPI_Iexscan)]
    fn MPI_Exscan<C>(
        input: Buffer,
        output: Buffer,
        count: C,
        datatype: Type,
        op: Handle<Op>,
        comm: Handle<Comm>,
    ) -> Outcome<Plan> {
        let call = Call { input, output, datatype, op, comm: comm.get()? };
        let counted = call.comm.intra()?.rank;
        call.plan(ExclusiveScan, Share::all(count)?, counted, |it, _| it)
    }

    #[form(collective, MPI_Ireduce_scatter_block, direct::reduce_scatter)]
    fn MPI_Reduce_scatter_block<C>(
        input: Buffer,
        output: Buffer,
        count: C,
        datatype: Type,
        op: Handle<Op>,
        comm: Handle<Comm>,
    ) -> Outcome<Plan> {
        let comm = comm.get()?;
        let count = count.count()?;
        let [total, start] = [comm.group.size(), comm.rank].map(|it| it.saturating_mul(count));
        let counted = comm.peers.size();
        let call = Call { input, output, datatype, op, comm };
        call.plan(ReduceScatter, Share { total, start, count }, counted, |it, _| it)
    }

    #[form(collective, MPI_Ireduce_scatter)]
    fn MPI_Reduce_scatter<C>(
        input: Buffer,
        output: Buffer,
        counts: Array<C>,
        datatype: Type,
        op: Handle<Op>,
        comm: Handle<Comm>,
    ) -> Outcome<Plan> {
        let comm = comm.get()?;
        let counts = counts.values(comm.group.size())?.map(Count::count);
        let counts = counts.collect::<Outcome<Vec<_>>>()?;
        let sum = |ranks: usize| counts[..ranks].iter().copied().fold(0, usize::saturating_add);
        let share =
            Share { total: sum(counts.len()), start: sum(comm.rank), count: counts[comm.rank] };
        let counted = comm.peers.size();
        let call = Call { input, output, datatype, op, comm };
        let refine =
            |it: Arguments, scale| it.with_counts(counts.iter().map(|it| it * scale).collect());
        call.plan(ReduceScatter, share, counted, refine)
    }
);
