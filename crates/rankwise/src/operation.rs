//! Calls that own their buffers, so that they can go on in the background.

mod collectives;

use std::fmt;
use std::ops::{Deref, DerefMut};

use bytemuck::{cast_slice, cast_slice_mut};
use rankwise_executor::Call;
use rankwise_messages::{Excess, Filter, Message};

use crate::messages::filter;
use crate::{Arguments, CallError, Collective, Pod, Status};

/// A collective or a message together with its buffers, to be [started](crate::Communicator::start).
///
/// A buffer is anything that owns a slice: a `Vec`, a `Box`, a [`SharedBuffer`](crate::SharedBuffer),
/// or for an input an `Arc`. `B` is the buffer, or a pair of the input and the output.
///
/// Its [`Request`](crate::Request) hands it back, and it can be started again any number of times.
/// Only the first start plans it.
///
/// ```
/// use rankwise::{Op, Operation};
///
/// rankwise::spawn(2, |comm| {
///     let mut sum = Operation::all_reduce(vec![0u32; 1000], Op::Sum);
///     for step in 1..4 {
///         sum.buffers_mut().fill(step);
///         let request = comm.start(sum);
///         // It advances while this thread computes.
///         sum = request.wait()?;
///         assert_eq!(sum.buffers()[0], 2 * step);
///     }
///     Ok(())
/// })?;
/// # Ok::<(), rankwise::Error>(())
/// ```
pub struct Operation<B> {
    buffers: B,
    kind: Kind<B>,
    pub(crate) status: Option<Status>,
}

enum Kind<B> {
    Collective(Arguments, Bind<B>),
    /// With its first collective, which is what its errors call it.
    Group(Collective, BindAll<B>),
    Message(Address, for<'a> fn(&'a mut B, Filter) -> Message<'a>),
}

type Bind<B> = for<'a> fn(&'a mut B, &'a Arguments) -> Result<Call<'a>, CallError>;
/// Adds the calls to a list.
type BindAll<B> = for<'a> fn(&'a mut B, &mut Vec<Call<'a>>) -> Result<(), CallError>;

struct Address {
    filter: Filter,
    is_synchronous: bool,
    drops_excess: bool,
}

/// An operation that borrows its buffers.
pub(crate) enum Bound<'a, 'call> {
    /// It stays where it was made, since moving it would stall a small call.
    Collective(&'call mut Call<'a>),
    Group(Vec<Call<'a>>),
    Message(Message<'a>),
}

impl<B> Operation<B> {
    #[inline]
    fn new(buffers: B, kind: Kind<B>) -> Self {
        Self { buffers, kind, status: None }
    }

    /// The buffers.
    pub fn buffers(&self) -> &B {
        &self.buffers
    }

    /// The buffers, to be filled for another start.
    pub fn buffers_mut(&mut self) -> &mut B {
        &mut self.buffers
    }

    /// The buffers, for good.
    pub fn into_buffers(self) -> B {
        self.buffers
    }

    /// What it has last sent or received, if it is a message and that succeeded.
    pub fn status(&self) -> Option<Status> {
        self.status
    }

    /// As [`Message::synchronous`](crate::Message::synchronous).
    pub fn synchronous(mut self) -> Self {
        if let Kind::Message(address, _) = &mut self.kind {
            address.is_synchronous = true;
        }
        self
    }

    /// As [`Message::dropping_excess`](crate::Message::dropping_excess).
    pub fn dropping_excess(mut self) -> Self {
        if let Kind::Message(address, _) = &mut self.kind {
            address.drops_excess = true;
        }
        self
    }

    /// A [`group`](Operation::group) of two, whose buffers may have different types.
    pub fn and<C>(self, next: Operation<C>) -> Operation<(Self, Operation<C>)> {
        let bind: BindAll<(Self, Operation<C>)> =
            |(first, second), calls| first.add_to(calls).and_then(|()| second.add_to(calls));
        let first = self.first_collective().unwrap_or(Collective::Barrier);
        Operation::new((self, next), Kind::Group(first, bind))
    }

    /// What its errors call it, unless it is a message.
    #[inline]
    pub(crate) fn first_collective(&self) -> Option<Collective> {
        match &self.kind {
            Kind::Collective(arguments, _) => Some(arguments.collective),
            Kind::Group(first, _) => Some(*first),
            Kind::Message(..) => None,
        }
    }

    /// Binds it for `start`. That runs the buffers' own code, which may panic.
    #[inline(always)]
    pub(crate) fn bind<T>(&mut self, start: impl FnOnce(Bound) -> T) -> Result<T, CallError> {
        match &self.kind {
            Kind::Collective(arguments, bind) => match bind(&mut self.buffers, arguments) {
                Ok(ref mut call) => Ok(start(Bound::Collective(call))),
                Err(cause) => Err(cause),
            },
            Kind::Group(_, bind) => {
                let mut calls = Vec::new();
                bind(&mut self.buffers, &mut calls).map(|()| start(Bound::Group(calls)))
            }
            Kind::Message(address, bind) => {
                let mut message = bind(&mut self.buffers, address.filter);
                if address.is_synchronous {
                    message.make_synchronous();
                }
                if address.drops_excess {
                    message.instead_of_leaving(Excess::Drop);
                }
                Ok(start(Bound::Message(message)))
            }
        }
    }

    fn add_to<'a>(&'a mut self, calls: &mut Vec<Call<'a>>) -> Result<(), CallError> {
        match &self.kind {
            Kind::Collective(arguments, bind) => {
                bind(&mut self.buffers, arguments).map(|it| calls.push(it))
            }
            Kind::Group(_, bind) => bind(&mut self.buffers, calls),
            Kind::Message(..) => {
                let problem = "has a message, but only collectives can be grouped".into();
                Err(CallError::Argument { name: "group", problem })
            }
        }
    }

    fn message(
        buffer: B,
        filter: Filter,
        bind: for<'a> fn(&'a mut B, Filter) -> Message<'a>,
    ) -> Self {
        let address = Address { filter, is_synchronous: false, drops_excess: false };
        Self::new(buffer, Kind::Message(address, bind))
    }
}

impl<B> Operation<Vec<Operation<B>>> {
    /// Collectives that are started as one, and run in order. All ranks must group the same.
    ///
    /// Neighbouring all-reduces of up to 32 KiB with one type and operator travel as a single
    /// call, and so do such broadcasts from one root. If any argument is wrong, none is run.
    pub fn group(collectives: Vec<Operation<B>>) -> Self {
        let bind: BindAll<Vec<Operation<B>>> = |all, calls| {
            calls.reserve(all.len());
            all.iter_mut().try_for_each(|operation| operation.add_to(calls))
        };
        let first = collectives.first().and_then(Operation::first_collective);
        Self::new(collectives, Kind::Group(first.unwrap_or(Collective::Barrier), bind))
    }
}

impl<T: Pod, B: Deref<Target = [T]>> Operation<B> {
    /// [`Communicator::send`](crate::Communicator::send) as an operation.
    pub fn send(buffer: B, destination: usize, tag: u32) -> Self {
        Self::message(buffer, filter(destination, tag), |buffer, Filter { source, tag }| {
            Message::send(cast_slice(buffer), source.unwrap_or_default(), tag.unwrap_or_default())
        })
    }
}

impl<T: Pod, B: DerefMut<Target = [T]>> Operation<B> {
    /// [`Communicator::receive`](crate::Communicator::receive) as an operation.
    pub fn receive(
        buffer: B,
        source: impl Into<Option<usize>>,
        tag: impl Into<Option<u32>>,
    ) -> Self {
        Self::message(buffer, filter(source, tag), |buffer, filter| {
            Message::receive(cast_slice_mut(buffer), filter)
        })
    }
}

impl<B> fmt::Debug for Operation<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Operation").field("status", &self.status).finish_non_exhaustive()
    }
}
