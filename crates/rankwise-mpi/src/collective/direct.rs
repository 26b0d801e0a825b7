//! A short cut for blocking calls on predefined types, where making a [`Plan`](super::Plan) would
//! take as long as a small call itself.
//!
//! Each makes the call that the plan would. It gives `None` for all that needs more thought, errors
//! included, and has then done nothing.

use std::ffi::c_int;
use std::mem::ManuallyDrop;

use rankwise::Arguments;
use rankwise::Collective::{self, *};

use super::moving::Type;
use crate::comm::Comm;
use crate::data::{Buffer, memory};
use crate::datatype::{Datatype, Shape};
use crate::error::Outcome;
use crate::export::Count;
use crate::handle::{Handle, Object};
use crate::op::Op;

/// An address and a length.
type Run = (usize, usize);

#[inline(always)]
fn plain(datatype: Type) -> Option<&'static Shape> {
    Some(&*Datatype::predefined(datatype.0)?.shape).filter(|it| it.is_dense(2))
}

#[inline(always)]
fn run(buffer: Buffer, count: impl Count, shape: &Shape, blocks: usize) -> Option<Run> {
    let len = isize::try_from(count.into()).ok()?.checked_mul((shape.size * blocks) as isize)?;
    Some((buffer.plain_address()?, len.try_into().ok()?))
}

/// Gives `then` the communicator and the root, if it has that rank and is no intercommunicator.
#[inline(always)]
fn within(
    comm: Handle<Comm>,
    root: c_int,
    then: impl FnOnce(&Comm, usize) -> Option<Outcome>,
) -> Option<Outcome> {
    let (comm, root) = (comm.get().ok()?, root as usize);
    if comm.is_inter() || root >= comm.peers.size() { None } else { then(&comm, root) }
}

#[inline(always)]
fn call(comm: &Comm, arguments: Arguments, input: Option<Run>, (to, room): Run) -> Option<Outcome> {
    // They own nothing, and without a destructor they stay in registers.
    let arguments = ManuallyDrop::new(arguments);
    if input.is_some_and(|(from, len)| from < to.wrapping_add(room) && to < from.wrapping_add(len))
    {
        return None;
    }
    // SAFETY: see `Buffer`. The two don't overlap.
    let (input, output) =
        unsafe { (input.map(|(from, len)| &*memory(from, len)), &mut *memory(to, room)) };
    Some(comm.link().ok()?.run(&arguments, input, output).map_err(Into::into))
}

#[inline(always)]
fn reducing(collective: Collective, op: Handle<Op>, shape: &Shape) -> Option<Arguments> {
    Some(Arguments::reducing_by(collective, op.native(shape)?))
}

#[inline(always)]
pub(super) fn barrier(comm: Handle<Comm>) -> Option<Outcome> {
    let comm = comm.get().ok()?;
    call(&comm, Arguments::moving(Barrier, 1), None, (0, 0))
}

#[inline(always)]
pub(super) fn broadcast(
    buffer: Buffer,
    count: impl Count,
    datatype: Type,
    root: c_int,
    comm: Handle<Comm>,
) -> Option<Outcome> {
    let both = run(buffer, count, plain(datatype)?, 1)?;
    within(
        comm,
        root,
        #[inline(always)]
        |comm, root| call(comm, Arguments::moving(Broadcast, 1).with_root(root), None, both),
    )
}

#[inline(always)]
pub(super) fn all_reduce(
    input: Buffer,
    output: Buffer,
    count: impl Count,
    datatype: Type,
    op: Handle<Op>,
    comm: Handle<Comm>,
) -> Option<Outcome> {
    let shape = plain(datatype)?;
    let output = run(output, count, shape, 1)?;
    let input = if input.is_in_place() { None } else { Some((input.plain_address()?, output.1)) };
    within(
        comm,
        0,
        #[inline(always)]
        |comm, _| call(comm, reducing(AllReduce, op, shape)?, input, output),
    )
}

#[inline(always)]
pub(super) fn reduce(
    input: Buffer,
    output: Buffer,
    count: impl Count,
    datatype: Type,
    op: Handle<Op>,
    root: c_int,
    comm: Handle<Comm>,
) -> Option<Outcome> {
    let shape = plain(datatype)?;
    let input = run(input, count, shape, 1)?;
    within(
        comm,
        root,
        #[inline(always)]
        |comm, root| {
            let output =
                if root == comm.rank { (output.plain_address()?, input.1) } else { (0, 0) };
            call(comm, reducing(Reduce, op, shape)?.with_root(root), Some(input), output)
        },
    )
}

#[inline(always)]
pub(super) fn reduce_scatter(
    input: Buffer,
    output: Buffer,
    count: impl Count,
    datatype: Type,
    op: Handle<Op>,
    comm: Handle<Comm>,
) -> Option<Outcome> {
    let shape = plain(datatype)?;
    within(
        comm,
        0,
        #[inline(always)]
        |comm, _| {
            let (whole, part) =
                (run(input, count, shape, comm.peers.size())?, run(output, count, shape, 1)?);
            call(comm, reducing(ReduceScatter, op, shape)?, Some(whole), part)
        },
    )
}

/// An all-gather, or with `TO_ALL` an all-to-all.
#[inline(always)]
pub(super) fn exchange<const TO_ALL: bool>(
    input: Buffer,
    input_count: impl Count,
    input_type: Type,
    output: Buffer,
    count: impl Count,
    datatype: Type,
    comm: Handle<Comm>,
) -> Option<Outcome> {
    within(
        comm,
        0,
        #[inline(always)]
        |comm, _| {
            let ranks = comm.peers.size();
            let (collective, sent) = if TO_ALL { (AllToAll, ranks) } else { (AllGather, 1) };
            let input = run(input, input_count, plain(input_type)?, sent)?;
            let output = run(output, count, plain(datatype)?, ranks)?;
            call(comm, Arguments::moving(collective, 1), Some(input), output)
        },
    )
}
