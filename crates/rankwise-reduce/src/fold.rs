//! The one loop behind every kernel.
//!
//! It takes a *block* of elements at a time: reads it from each source into accumulators, then
//! writes it to each destination. Blocks are arrays of a fixed length, which the compiler keeps in
//! vector registers. So all buffers advance together, and working in place needs no care.
//!
//! Everything here is inlined into one function for each arithmetic, shape and path, and takes
//! its instruction set from there.

use bytemuck::Pod;

use crate::arithmetic::{Arithmetic, Scalars};
use crate::block::{map, zip};
use crate::isa::Isa;
use crate::{Destination, Form, Source};

/// The operands of one call.
pub(crate) struct Operands<'a> {
    pub(crate) first: Source,
    pub(crate) rest: &'a [Source],
    pub(crate) destinations: &'a [Destination],
    pub(crate) scalars: Scalars,
}

/// Folds the operands' elements `start..end`.
///
/// # Safety
///
/// The processor has the routine's path, and `start <= end`. The operands have the routine's [`Shape`],
/// and meets the contract of [`Kernel::run`](crate::Kernel::run) for `end` elements. The caller
/// fences streaming stores.
pub(crate) type Routine = unsafe fn(operands: &Operands, start: usize, end: usize);

/// What a routine knows at compile time about its jobs.
pub(crate) trait Shape {
    /// Passes on the operands, rebuilt so that the compiler sees what is known.
    ///
    /// # Safety
    ///
    /// The operands have this shape.
    unsafe fn reveal(operands: &Operands, then: impl FnOnce(&Operands));
}

/// Any operands.
pub(crate) struct General;

impl Shape for General {
    #[inline(always)]
    unsafe fn reveal(operands: &Operands, then: impl FnOnce(&Operands)) {
        then(operands);
    }
}

/// Two sources and `M` destinations that don't stream. All their addresses stay in registers.
pub(crate) struct Pair<const M: usize>;

impl<const M: usize> Shape for Pair<M> {
    #[inline(always)]
    unsafe fn reveal(operands: &Operands, then: impl FnOnce(&Operands)) {
        // SAFETY: the slices have these lengths.
        let (second, mut destinations) = unsafe {
            (*operands.rest.as_ptr(), *operands.destinations.as_ptr().cast::<[Destination; M]>())
        };
        destinations.iter_mut().for_each(|to| to.streaming = false);
        then(&Operands { rest: &[second], destinations: &destinations, ..*operands });
    }
}

/// The body of every [`Routine`], with the same contract.
#[inline(always)]
pub(crate) unsafe fn fold<A: Arithmetic, S: Shape, I: Isa>(
    isa: I,
    operands: &Operands,
    start: usize,
    end: usize,
) {
    // An array's length cannot be computed from type parameters, so choose among them. Only the
    // chosen one is instantiated.
    macro_rules! by_lanes {
        ($($full:literal),*) => {$(
            if const { I::BLOCK / size_of::<A::Partial>() == $full } {
                // SAFETY: the contract is the same.
                return unsafe {
                    S::reveal(operands, #[inline(always)] |operands| {
                        step_down::<A, I, $full>(isa, operands, start, end)
                    })
                };
            }
        )*};
    }
    by_lanes!(256, 128, 64, 32, 16, 8);
    unreachable!("a block holds 8 to 256 accumulators");
}

/// Covers the range with full blocks, then ever shorter ones.
///
/// A masked access would take fewer steps, but it reaches into the next cache line, which another
/// core may be writing.
#[inline(always)]
unsafe fn step_down<A: Arithmetic, I: Isa, const FULL: usize>(
    isa: I,
    operands: &Operands,
    mut at: usize,
    end: usize,
) {
    macro_rules! blocks_of {
        ($lanes:expr, may_stream: $may_stream:literal) => {
            while end - at >= $lanes {
                // SAFETY: the block lies within the range.
                unsafe { block::<A, I, $lanes, $may_stream>(isa, operands, at) };
                at += $lanes;
                keep_rolled();
            }
        };
    }
    blocks_of!(FULL, may_stream: true);
    if const { FULL > 16 } {
        blocks_of!(16, may_stream: false);
    }
    blocks_of!(4, may_stream: false);
    blocks_of!(1, may_stream: false);
}

/// Stops the compiler from unrolling or vectorising the enclosing loop, at the cost of no
/// instruction. These loops turn a few times, so setting that up would cost more than they do.
#[inline(always)]
fn keep_rolled() {
    std::hint::black_box(());
}

/// Folds the `N` elements from `at`.
#[inline(always)]
unsafe fn block<A: Arithmetic, I: Isa, const N: usize, const MAY_STREAM: bool>(
    isa: I,
    operands: &Operands,
    at: usize,
) {
    // SAFETY: the caller keeps the block within each buffer, and forms decide the types.
    unsafe {
        let mut partial = read::<A, I, N>(isa, operands.first, at, operands.scalars);
        for &source in operands.rest {
            partial = zip(partial, read::<A, I, N>(isa, source, at, operands.scalars), A::combine);
            keep_rolled();
        }
        let partial = map(partial, A::canonical);
        for &to in operands.destinations {
            if A::VERBATIM || to.form == Form::Partial {
                write::<_, I, N, MAY_STREAM>(isa, to, at, partial);
            } else {
                write::<_, I, N, MAY_STREAM>(
                    isa,
                    to,
                    at,
                    A::finish(isa, partial, operands.scalars),
                );
            }
            keep_rolled();
        }
    }
}

#[inline(always)]
unsafe fn read<A: Arithmetic, I: Isa, const N: usize>(
    isa: I,
    from: Source,
    at: usize,
    scalars: Scalars,
) -> [A::Partial; N] {
    // SAFETY: the block is within the source, and any bits are a valid `Pod`.
    unsafe {
        if A::VERBATIM || from.form == Form::Partial {
            from.ptr.cast::<A::Partial>().add(at).cast::<[_; N]>().read_unaligned()
        } else {
            let input = from.ptr.cast::<A::Element>().add(at).cast::<[_; N]>().read_unaligned();
            A::start(isa, input, scalars)
        }
    }
}

#[inline(always)]
unsafe fn write<T: Pod, I: Isa, const N: usize, const MAY_STREAM: bool>(
    isa: I,
    to: Destination,
    at: usize,
    block: [T; N],
) {
    // SAFETY: the block is within the destination.
    unsafe {
        let ptr = to.ptr.cast::<T>().add(at).cast::<[T; N]>();
        if MAY_STREAM && to.streaming { isa.stream(ptr, block) } else { ptr.write_unaligned(block) }
    }
}
