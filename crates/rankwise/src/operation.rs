//! Calls that own their buffers, so that they can go on in the background.

use std::fmt;
use std::ops::{Deref, DerefMut};

use bytemuck::{cast_slice, cast_slice_mut};
use rankwise_executor::{Buffers, Call, Letter};

use crate::arguments::buffers;
use crate::messages::filter;
use crate::table::each_collective;
use crate::{Arguments, CallError, Collective, Operator, Pod, Status};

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
    pub(crate) kind: Kind<B>,
    pub(crate) status: Option<Status>,
}

pub(crate) enum Kind<B> {
    Collectives(Arguments, Bind<B>),
    Message(Address, for<'a> fn(&'a mut B, Address) -> Letter<'a>),
}

/// Adds the calls to a list.
type Bind<B> = for<'a> fn(&'a mut B, &'a Arguments, &mut Vec<Call<'a>>) -> Bound;
type Bound = Result<(), CallError>;

#[derive(Clone, Copy, Default)]
pub(crate) struct Address {
    peer: Option<usize>,
    tag: Option<u32>,
    is_synchronous: bool,
    drops_excess: bool,
}

impl Arguments {
    fn add<'a, T: Pod>(&'a self, buffers: Buffers<'a, T>, calls: &mut Vec<Call<'a>>) -> Bound {
        self.call(buffers).map(|call| calls.push(call))
    }
}

impl<B> Operation<B> {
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
        let bind: Bind<(Self, Operation<C>)> =
            |(a, b), _, calls| a.bind(calls).and_then(|()| b.bind(calls));
        let arguments = Arguments::of(self.first_collective());
        Operation::new((self, next), Kind::Collectives(arguments, bind))
    }

    /// What its errors call it.
    pub(crate) fn first_collective(&self) -> Collective {
        match &self.kind {
            Kind::Collectives(arguments, _) => arguments.collective,
            Kind::Message(..) => Collective::Barrier,
        }
    }

    pub(crate) fn bind<'a>(&'a mut self, calls: &mut Vec<Call<'a>>) -> Bound {
        match &self.kind {
            Kind::Collectives(arguments, bind) => bind(&mut self.buffers, arguments, calls),
            Kind::Message(..) => {
                let problem = "has a message, but only collectives can be grouped".into();
                Err(CallError::Argument { name: "group", problem })
            }
        }
    }

    pub(crate) fn letter(&mut self) -> Option<Letter<'_>> {
        let Kind::Message(address, letter) = self.kind else { return None };
        let mut letter = letter(&mut self.buffers, address);
        if address.is_synchronous {
            letter.make_synchronous();
        }
        if address.drops_excess {
            letter.drop_excess();
        }
        Some(letter)
    }
}

impl<B> Operation<Vec<Operation<B>>> {
    /// Collectives that are started as one, and run in order. All ranks must group the same.
    ///
    /// Neighbouring all-reduces of up to 32 KiB with one type and operator travel as a single
    /// call, and so do such broadcasts from one root. If any argument is wrong, none is run.
    pub fn group(collectives: Vec<Operation<B>>) -> Self {
        let bind: Bind<Vec<Operation<B>>> =
            |all, _, calls| all.iter_mut().try_for_each(|it| it.bind(calls));
        let first = collectives.first().map_or(Collective::Barrier, Operation::first_collective);
        Self::new(collectives, Kind::Collectives(Arguments::of(first), bind))
    }
}

impl<I: Deref<Target = [u8]>, O: DerefMut<Target = [u8]>> Operation<(Option<I>, O)> {
    /// [`Communicator::run`](crate::Communicator::run) as an operation.
    pub fn collective(arguments: Arguments, input: Option<I>, output: O) -> Self {
        let bind: Bind<(Option<I>, O)> =
            |(input, output), it, calls| it.add(buffers(input.as_deref(), output), calls);
        Self::new((input, output), Kind::Collectives(arguments, bind))
    }
}

impl Operation<()> {
    /// [`Communicator::barrier`](crate::Communicator::barrier) as an operation.
    pub fn barrier() -> Self {
        let bind: Bind<()> = |(), it, calls| it.add::<u8>(Buffers::InPlace(&mut []), calls);
        Self::new((), Kind::Collectives(Arguments::of(Collective::Barrier), bind))
    }
}

impl<T: Pod, B: Deref<Target = [T]>> Operation<B> {
    /// [`Communicator::send`](crate::Communicator::send) as an operation.
    pub fn send(buffer: B, destination: usize, tag: u32) -> Self {
        let letter: for<'a> fn(&'a mut B, Address) -> Letter<'a> =
            |buffer, Address { peer, tag, .. }| {
                Letter::send(
                    cast_slice(buffer),
                    peer.unwrap_or_default(),
                    tag.unwrap_or_default().into(),
                )
            };
        Self::new(
            buffer,
            Kind::Message(
                Address { peer: Some(destination), tag: Some(tag), ..Address::default() },
                letter,
            ),
        )
    }
}

macro_rules! constructor {
    ($name:ident, reducing [$($buffer:ident)+] [$($counts:ident)?] $collective:ident $($root:ident)?) => {
        constructor!(@ $name [$($buffer)+] [$($counts)?] [op] $collective $($root)?);
    };
    ($name:ident, moving [$($buffer:ident)+] [$($counts:ident)?] $collective:ident $($root:ident)?) => {
        constructor!(@ $name [$($buffer)+] [$($counts)?] [] $collective $($root)?);
    };
    (@ $name:ident [$both:ident] $($rest:tt)*) => {
        impl<T: Pod, B: DerefMut<Target = [T]>> Operation<B> {
            constructor!(@@ $name [$both: B] in_place [$both] $($rest)*);
        }
    };
    (@ $name:ident [$input:ident $output:ident] $($rest:tt)*) => {
        impl<T: Pod, I: Deref<Target = [T]>, O: DerefMut<Target = [T]>> Operation<(I, O)> {
            constructor!(@@ $name [$input: I, $output: O] apart [($input, $output)] $($rest)*);
        }
    };
    (@@ $name:ident [$($parameters:tt)+] $make:ident [$buffers:expr] [$($counts:ident)?] [$($op:ident)?] $collective:ident $($root:ident)?) => {
        #[doc = concat!("[`Communicator::", stringify!($name), "`](crate::Communicator::", stringify!($name), ") as an operation.")]
        pub fn $name($($parameters)+, $($counts: &[usize],)? $($op: impl Operator<T>,)? $($root: usize)?) -> Self {
            #[allow(clippy::needless_update)]
            let arguments = Arguments {
                $(counts: Some([$counts.to_vec(), $counts.to_vec()]),)?
                $(reduction: Some($op.reduction()),)?
                $(root: $root,)?
                ..Arguments::of(Collective::$collective)
            };
            Self::$make($buffers, arguments)
        }
    };
}

each_collective!(constructor);

impl<T: Pod, B: DerefMut<Target = [T]>> Operation<B> {
    /// [`Communicator::receive`](crate::Communicator::receive) as an operation.
    pub fn receive(
        buffer: B,
        source: impl Into<Option<usize>>,
        tag: impl Into<Option<u32>>,
    ) -> Self {
        let letter: for<'a> fn(&'a mut B, Address) -> Letter<'a> =
            |buffer, Address { peer, tag, .. }| {
                Letter::receive(cast_slice_mut(buffer), filter(peer, tag))
            };
        Self::new(
            buffer,
            Kind::Message(
                Address { peer: source.into(), tag: tag.into(), ..Address::default() },
                letter,
            ),
        )
    }

    fn in_place(buffer: B, arguments: Arguments) -> Self {
        let bind: Bind<B> = |buffer, it, calls| it.add(Buffers::InPlace(buffer), calls);
        Self::new(buffer, Kind::Collectives(arguments, bind))
    }
}

impl<T: Pod, I: Deref<Target = [T]>, O: DerefMut<Target = [T]>> Operation<(I, O)> {
    /// [`Communicator::all_to_all_v`](crate::Communicator::all_to_all_v) as an operation.
    pub fn all_to_all_v(
        input: I,
        send_counts: &[usize],
        output: O,
        receive_counts: &[usize],
    ) -> Self {
        let counts = Some([send_counts.to_vec(), receive_counts.to_vec()]);
        Self::apart((input, output), Arguments { counts, ..Arguments::of(Collective::AllToAll) })
    }

    fn apart(buffers: (I, O), arguments: Arguments) -> Self {
        let bind: Bind<(I, O)> =
            |(input, output), it, calls| it.add(Buffers::Apart(input, output), calls);
        Self::new(buffers, Kind::Collectives(arguments, bind))
    }
}

impl<B> fmt::Debug for Operation<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Operation").field("status", &self.status).finish_non_exhaustive()
    }
}
