//! Each collective as an operation.

use std::ops::{Deref, DerefMut};

use rankwise_executor::Buffers;

use super::{Bind, Kind, Operation};
use crate::Collective::*;
#[cfg(doc)]
use crate::Communicator;
use crate::arguments::{Arguments, buffers};
use crate::{Operator, Pod};

impl<T: Pod, B: DerefMut<Target = [T]>> Operation<B> {
    #[inline]
    fn in_place(buffer: B, arguments: Arguments) -> Self {
        let bind: Bind<B> = |buffer, arguments| arguments.call(Buffers::InPlace(buffer));
        Self::new(buffer, Kind::Collective(arguments, bind))
    }

    /// [`Communicator::all_reduce`] as an operation.
    pub fn all_reduce(buffer: B, op: impl Operator<T>) -> Self {
        Self::in_place(buffer, Arguments::of(AllReduce).with_op(op))
    }

    /// [`Communicator::reduce`] as an operation.
    pub fn reduce(buffer: B, op: impl Operator<T>, root: usize) -> Self {
        Self::in_place(buffer, Arguments::of(Reduce).with_op(op).with_root(root))
    }

    /// [`Communicator::broadcast`] as an operation.
    pub fn broadcast(buffer: B, root: usize) -> Self {
        Self::in_place(buffer, Arguments::of(Broadcast).with_root(root))
    }

    /// [`Communicator::scan`] as an operation.
    pub fn scan(buffer: B, op: impl Operator<T>) -> Self {
        Self::in_place(buffer, Arguments::of(Scan).with_op(op))
    }

    /// [`Communicator::exclusive_scan`] as an operation.
    pub fn exclusive_scan(buffer: B, op: impl Operator<T>) -> Self {
        Self::in_place(buffer, Arguments::of(ExclusiveScan).with_op(op))
    }

    /// [`Communicator::all_gather_in_place`] as an operation.
    pub fn all_gather_in_place(buffer: B) -> Self {
        Self::in_place(buffer, Arguments::of(AllGather))
    }

    /// [`Communicator::reduce_scatter_in_place`] as an operation.
    pub fn reduce_scatter_in_place(buffer: B, op: impl Operator<T>) -> Self {
        Self::in_place(buffer, Arguments::of(ReduceScatter).with_op(op))
    }

    /// [`Communicator::all_to_all_in_place`] as an operation.
    pub fn all_to_all_in_place(buffer: B) -> Self {
        Self::in_place(buffer, Arguments::of(AllToAll))
    }

    /// [`Communicator::gather_in_place`] as an operation.
    pub fn gather_in_place(buffer: B, root: usize) -> Self {
        Self::in_place(buffer, Arguments::of(Gather).with_root(root))
    }

    /// [`Communicator::scatter_in_place`] as an operation.
    pub fn scatter_in_place(buffer: B, root: usize) -> Self {
        Self::in_place(buffer, Arguments::of(Scatter).with_root(root))
    }

    /// [`Communicator::all_gather_v_in_place`] as an operation.
    pub fn all_gather_v_in_place(buffer: B, counts: &[usize]) -> Self {
        Self::in_place(buffer, Arguments::of(AllGather).with_counts(counts.to_vec()))
    }

    /// [`Communicator::reduce_scatter_v_in_place`] as an operation.
    pub fn reduce_scatter_v_in_place(buffer: B, counts: &[usize], op: impl Operator<T>) -> Self {
        Self::in_place(
            buffer,
            Arguments::of(ReduceScatter).with_counts(counts.to_vec()).with_op(op),
        )
    }

    /// [`Communicator::all_to_all_v_in_place`] as an operation.
    pub fn all_to_all_v_in_place(buffer: B, counts: &[usize]) -> Self {
        Self::in_place(buffer, Arguments::of(AllToAll).with_counts(counts.to_vec()))
    }

    /// [`Communicator::gather_v_in_place`] as an operation.
    pub fn gather_v_in_place(buffer: B, counts: &[usize], root: usize) -> Self {
        Self::in_place(buffer, Arguments::of(Gather).with_counts(counts.to_vec()).with_root(root))
    }

    /// [`Communicator::scatter_v_in_place`] as an operation.
    pub fn scatter_v_in_place(buffer: B, counts: &[usize], root: usize) -> Self {
        Self::in_place(buffer, Arguments::of(Scatter).with_counts(counts.to_vec()).with_root(root))
    }
}

impl<T: Pod, I: Deref<Target = [T]>, O: DerefMut<Target = [T]>> Operation<(I, O)> {
    #[inline]
    fn apart(input: I, output: O, arguments: Arguments) -> Self {
        let bind: Bind<(I, O)> = |(input, output), it| it.call(Buffers::Apart(input, output));
        Self::new((input, output), Kind::Collective(arguments, bind))
    }

    /// [`Communicator::all_reduce_into`] as an operation.
    pub fn all_reduce_into(input: I, output: O, op: impl Operator<T>) -> Self {
        Self::apart(input, output, Arguments::of(AllReduce).with_op(op))
    }

    /// [`Communicator::reduce_into`] as an operation.
    pub fn reduce_into(input: I, output: O, op: impl Operator<T>, root: usize) -> Self {
        Self::apart(input, output, Arguments::of(Reduce).with_op(op).with_root(root))
    }

    /// [`Communicator::broadcast_into`] as an operation.
    pub fn broadcast_into(input: I, output: O, root: usize) -> Self {
        Self::apart(input, output, Arguments::of(Broadcast).with_root(root))
    }

    /// [`Communicator::scan_into`] as an operation.
    pub fn scan_into(input: I, output: O, op: impl Operator<T>) -> Self {
        Self::apart(input, output, Arguments::of(Scan).with_op(op))
    }

    /// [`Communicator::exclusive_scan_into`] as an operation.
    pub fn exclusive_scan_into(input: I, output: O, op: impl Operator<T>) -> Self {
        Self::apart(input, output, Arguments::of(ExclusiveScan).with_op(op))
    }

    /// [`Communicator::all_gather`] as an operation.
    pub fn all_gather(input: I, output: O) -> Self {
        Self::apart(input, output, Arguments::of(AllGather))
    }

    /// [`Communicator::reduce_scatter`] as an operation.
    pub fn reduce_scatter(input: I, output: O, op: impl Operator<T>) -> Self {
        Self::apart(input, output, Arguments::of(ReduceScatter).with_op(op))
    }

    /// [`Communicator::all_to_all`] as an operation.
    pub fn all_to_all(input: I, output: O) -> Self {
        Self::apart(input, output, Arguments::of(AllToAll))
    }

    /// [`Communicator::gather`] as an operation.
    pub fn gather(input: I, output: O, root: usize) -> Self {
        Self::apart(input, output, Arguments::of(Gather).with_root(root))
    }

    /// [`Communicator::scatter`] as an operation.
    pub fn scatter(input: I, output: O, root: usize) -> Self {
        Self::apart(input, output, Arguments::of(Scatter).with_root(root))
    }

    /// [`Communicator::all_gather_v`] as an operation.
    pub fn all_gather_v(input: I, output: O, counts: &[usize]) -> Self {
        Self::apart(input, output, Arguments::of(AllGather).with_counts(counts.to_vec()))
    }

    /// [`Communicator::reduce_scatter_v`] as an operation.
    pub fn reduce_scatter_v(input: I, output: O, counts: &[usize], op: impl Operator<T>) -> Self {
        Self::apart(
            input,
            output,
            Arguments::of(ReduceScatter).with_counts(counts.to_vec()).with_op(op),
        )
    }

    /// [`Communicator::gather_v`] as an operation.
    pub fn gather_v(input: I, output: O, counts: &[usize], root: usize) -> Self {
        Self::apart(
            input,
            output,
            Arguments::of(Gather).with_counts(counts.to_vec()).with_root(root),
        )
    }

    /// [`Communicator::scatter_v`] as an operation.
    pub fn scatter_v(input: I, output: O, counts: &[usize], root: usize) -> Self {
        Self::apart(
            input,
            output,
            Arguments::of(Scatter).with_counts(counts.to_vec()).with_root(root),
        )
    }

    /// [`Communicator::all_to_all_v`] as an operation.
    pub fn all_to_all_v(
        input: I,
        send_counts: &[usize],
        output: O,
        receive_counts: &[usize],
    ) -> Self {
        let all_to_all = Arguments::of(AllToAll);
        Self::apart(
            input,
            output,
            all_to_all.with_pair_counts(send_counts.to_vec(), receive_counts.to_vec()),
        )
    }
}

impl<I: Deref<Target = [u8]>, O: DerefMut<Target = [u8]>> Operation<(Option<I>, O)> {
    /// [`Communicator::run`] as an operation.
    pub fn collective(arguments: Arguments, input: Option<I>, output: O) -> Self {
        let bind: Bind<(Option<I>, O)> =
            |(input, output), it| it.call(buffers(input.as_deref(), output));
        Self::new((input, output), Kind::Collective(arguments, bind))
    }
}

impl Operation<()> {
    /// [`Communicator::barrier`] as an operation.
    pub fn barrier() -> Self {
        let bind: Bind<()> = |(), arguments| arguments.call::<u8>(Buffers::InPlace(&mut []));
        Self::new((), Kind::Collective(Arguments::of(Barrier), bind))
    }
}
