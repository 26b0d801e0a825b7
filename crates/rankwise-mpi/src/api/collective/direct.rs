//! A short cut for calls on predefined types, where making a [`Plan`](super::Plan) would
//! take as long as a small call itself.
//!
//! Each makes the call that the plan would. It gives `None` for all that needs more thought, errors
//! included, and has then done nothing.

// The arguments are MPI's.
#![allow(clippy::too_many_arguments)]

use std::ffi::c_int;
use std::mem::ManuallyDrop;

use rankwise::Arguments;
use rankwise::Collective::{self, *};
use rankwise::raw::{self, Span};

use crate::comm::Comm;
use crate::count::Count;
use crate::data::{Buffer, overlap};
use crate::datatype::{Shape, Type};
use crate::error::Outcome;
use crate::handle::{Handle, Held};
use crate::op::Op;
use crate::pointer::memory;
use crate::request::{Request, RequestOut};
use crate::work::Work;

/// Where the request goes, unless the call is to block.
type Form = Option<RequestOut>;

#[inline(always)]
fn run(buffer: Buffer, count: impl Count, shape: &Shape, blocks: usize) -> Option<Span> {
    let len = isize::try_from(count.into()).ok()?.checked_mul((shape.size * blocks) as isize)?;
    Some(memory(buffer.plain_address()?, len.try_into().ok()?))
}

/// Gives `then` the communicator and the root, if it has that rank and is no intercommunicator.
#[inline(always)]
fn within(
    comm: Handle<Comm>,
    root: c_int,
    then: impl FnOnce(Held<Comm>, usize) -> Option<Outcome>,
) -> Option<Outcome> {
    let comm = comm.get().ok()?;
    let root = root as usize;
    if comm.is_inter() || root >= comm.peers.size() { None } else { then(comm, root) }
}

#[inline(always)]
fn call(
    comm: Held<Comm>,
    arguments: Arguments,
    input: Option<Span>,
    output: Span,
    form: Form,
) -> Option<Outcome> {
    // They own nothing, and without a destructor they stay in registers.
    let arguments = ManuallyDrop::new(arguments);
    if input.is_some_and(|input| overlap(input, output)) {
        return None;
    }
    let link = comm.link().ok()?;
    let Some(out) = form else {
        // SAFETY: see `Buffer`. The two don't overlap.
        return Some(unsafe { raw::run(link, &arguments, input, output) }.map_err(Into::into));
    };
    let out = out.checked().ok()?;
    // SAFETY: as above.
    let request = unsafe { raw::start(link, &arguments, input, output) };
    Some(Request::give(Some(comm), Work::of(request, None), out))
}

#[inline(always)]
fn reducing(collective: Collective, op: Handle<Op>, shape: &Shape) -> Option<Arguments> {
    Some(Arguments::reducing_by(collective, op.native(shape)?))
}

#[inline(always)]
pub(super) fn barrier(comm: Handle<Comm>, form: Form) -> Option<Outcome> {
    call(comm.get().ok()?, Arguments::moving(Barrier, 1), None, Span::EMPTY, form)
}

#[inline(always)]
pub(super) fn broadcast(
    buffer: Buffer,
    count: impl Count,
    datatype: Type,
    root: c_int,
    comm: Handle<Comm>,
    form: Form,
) -> Option<Outcome> {
    let both = run(buffer, count, datatype.plain()?, 1)?;
    within(
        comm,
        root,
        #[inline(always)]
        |comm, root| call(comm, Arguments::moving(Broadcast, 1).with_root(root), None, both, form),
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
    form: Form,
) -> Option<Outcome> {
    let shape = datatype.plain()?;
    let output = run(output, count, shape, 1)?;
    let input =
        if input.is_in_place() { None } else { Some(memory(input.plain_address()?, output.len)) };
    within(
        comm,
        0,
        #[inline(always)]
        |comm, _| call(comm, reducing(AllReduce, op, shape)?, input, output, form),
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
    form: Form,
) -> Option<Outcome> {
    let shape = datatype.plain()?;
    let input = run(input, count, shape, 1)?;
    within(
        comm,
        root,
        #[inline(always)]
        |comm, root| {
            let output = if root == comm.rank {
                memory(output.plain_address()?, input.len)
            } else {
                Span::EMPTY
            };
            call(comm, reducing(Reduce, op, shape)?.with_root(root), Some(input), output, form)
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
    form: Form,
) -> Option<Outcome> {
    let shape = datatype.plain()?;
    within(
        comm,
        0,
        #[inline(always)]
        |comm, _| {
            let whole = run(input, count, shape, comm.peers.size())?;
            let part = run(output, count, shape, 1)?;
            call(comm, reducing(ReduceScatter, op, shape)?, Some(whole), part, form)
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
    form: Form,
) -> Option<Outcome> {
    within(
        comm,
        0,
        #[inline(always)]
        |comm, _| {
            let ranks = comm.peers.size();
            let collective = if TO_ALL { AllToAll } else { AllGather };
            let sent = if TO_ALL { ranks } else { 1 };
            let input = run(input, input_count, input_type.plain()?, sent)?;
            let output = run(output, count, datatype.plain()?, ranks)?;
            call(comm, Arguments::moving(collective, 1), Some(input), output, form)
        },
    )
}
