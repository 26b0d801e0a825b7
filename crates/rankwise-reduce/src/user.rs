//! Operators that a program defines, and the two kinds of operator as one type.

use std::marker::PhantomData;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::{fmt, ptr};

use bytemuck::Pod;

use crate::fold::Job;
use crate::{DataType, Destination, Element, Form, Kernel, Op, Source, Unsupported};

/// Elements pass through buffers of this size on the stack.
const BLOCK: usize = 4096;

#[repr(align(64))]
struct Block([u8; BLOCK]);

/// An associative operator on any plain type of up to 1,024 bytes, for host memory.
///
/// Ranks must define it alike. It is cheap to clone.
///
/// ```
/// use rankwise_reduce::UserOp;
///
/// // The greatest value, and where it first occurs.
/// let arg_max = UserOp::commutative(|a: [i32; 2], b: [i32; 2]| {
///     std::cmp::max_by_key(a, b, |&[value, place]| (value, -place))
/// });
/// // x ↦ ax + b, and then x ↦ cx + d.
/// let compose = UserOp::ordered(|[a, b]: [f64; 2], [c, d]: [f64; 2]| [c * a, c * b + d]);
/// ```
#[derive(Clone, Debug)]
pub struct UserOp<T> {
    combiner: Arc<Combiner>,
    elements: PhantomData<fn(T) -> T>,
}

type Combine = dyn Fn(&[u8], &mut [u8]) + Send + Sync;

/// A [`UserOp`] with its type erased.
pub struct Combiner {
    pub(crate) size: usize,
    commutes: bool,
    /// Replaces each element on the right with the combination of that on the left and itself.
    combine: Box<Combine>,
}

impl<T: Pod> UserOp<T> {
    /// An operator whose operands may be swapped, which leaves the choice of algorithm open.
    pub fn commutative(combine: impl Fn(T, T) -> T + Send + Sync + 'static) -> Self {
        Self::new(true, combine)
    }

    /// An operator that always gets the lower ranks' share on the left.
    pub fn ordered(combine: impl Fn(T, T) -> T + Send + Sync + 'static) -> Self {
        Self::new(false, combine)
    }

    fn new(commutes: bool, combine: impl Fn(T, T) -> T + Send + Sync + 'static) -> Self {
        const { assert!(size_of::<T>() > 0 && size_of::<T>() <= Reduction::MAX_ELEMENT_SIZE) };
        let combine = Box::new(move |left: &[u8], right: &mut [u8]| {
            let pairs =
                left.chunks_exact(size_of::<T>()).zip(right.chunks_exact_mut(size_of::<T>()));
            for (left, right) in pairs {
                let [a, b] = [left, &*right].map(bytemuck::pod_read_unaligned);
                right.copy_from_slice(bytemuck::bytes_of(&combine(a, b)));
            }
        });
        let combiner = Arc::new(Combiner { size: size_of::<T>(), commutes, combine });
        Self { combiner, elements: PhantomData }
    }
}

impl Combiner {
    /// Whether its operands may be swapped.
    pub fn commutes(&self) -> bool {
        self.commutes
    }
}

impl fmt::Debug for Combiner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Combiner({} bytes, commutes: {})", self.size, self.commutes)
    }
}

/// What can reduce elements of `T`: an [`Op`] if `T` is an [`Element`], or a [`UserOp<T>`] by
/// reference.
pub trait Operator<T>: sealed::Sealed {
    /// The operator, with the type erased.
    fn reduction(self) -> Reduction;
}

/// An operator on a type.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Reduction {
    /// One of the library's.
    BuiltIn(DataType, Op),
    /// A program's own.
    User(Arc<Combiner>),
}

impl Reduction {
    /// The most bytes of an element in a collective call.
    pub const MAX_ELEMENT_SIZE: usize = BLOCK / 4;

    /// A program's own operator on elements whose size is known only at run time.
    ///
    /// `combine(left, right)` gets equally many elements on each side, and replaces those on the
    /// right with the results. In a collective call both are aligned to 64 bytes.
    pub fn of_bytes(
        element_size: NonZeroUsize,
        commutes: bool,
        combine: impl Fn(&[u8], &mut [u8]) + Send + Sync + 'static,
    ) -> Self {
        let (size, combine) = (element_size.get(), Box::new(combine));
        Self::User(Arc::new(Combiner { size, commutes, combine }))
    }

    /// The bytes of an element.
    #[inline]
    pub fn element_size(&self) -> usize {
        match self {
            Self::BuiltIn(data_type, _) => data_type.size(),
            Self::User(combiner) => combiner.size,
        }
    }

    /// Whether the order of its operands is free.
    #[inline]
    pub fn commutes(&self) -> bool {
        !matches!(self, Self::User(combiner) if !combiner.commutes)
    }

    /// Replaces each element on the right with the reduction of that on the left and itself, as far
    /// as both sides have whole elements.
    ///
    /// # Errors
    ///
    /// If the type lacks the operator.
    pub fn combine(&self, left: &[u8], right: &mut [u8]) -> Result<(), Unsupported> {
        let count = left.len().min(right.len()) / self.element_size();
        let len = count * self.element_size();
        match *self {
            Self::User(ref combiner) => (combiner.combine)(&left[..len], &mut right[..len]),
            Self::BuiltIn(data_type, op) => {
                let (kernel, ptr) = (Kernel::new(data_type, op, 2)?, right.as_mut_ptr());
                let sources = [left.as_ptr(), ptr].map(|ptr| Source { ptr, form: Form::Input });
                let result = Destination::new(ptr, Form::Result);
                // SAFETY: both hold `count` elements, and the result lies exactly on a source.
                unsafe { kernel.run(&sources, &[result], count) };
            }
        }
        Ok(())
    }
}

impl<T: Element> Operator<T> for Op {
    #[inline]
    fn reduction(self) -> Reduction {
        Reduction::BuiltIn(T::TYPE, self)
    }
}

impl<T> Operator<T> for &UserOp<T> {
    fn reduction(self) -> Reduction {
        Reduction::User(self.combiner.clone())
    }
}

mod sealed {
    pub trait Sealed {}

    impl Sealed for crate::Op {}
    impl<T> Sealed for &super::UserOp<T> {}
}

/// The [`Routine`](crate::fold::Routine) of every user's operator. The operator sees only copies,
/// since a peer may be changing a source that it has withdrawn.
pub(crate) unsafe fn fold(job: &Job, mut at: usize, end: usize) {
    // SAFETY: the caller of `Kernel::run` vouches that the combiner is alive.
    let combiner = unsafe { &*ptr::with_exposed_provenance::<Combiner>(job.scalars.combiner) };
    let (size, mut blocks) = (combiner.size, [Block([0; BLOCK]), Block([0; BLOCK])]);
    let [mut total, mut next] = blocks.each_mut().map(|block| &mut block.0);
    while at < end {
        let count = (end - at).min(BLOCK / size);
        let (offset, len) = (at * size, count * size);
        // SAFETY: the block lies within each operand.
        unsafe {
            job.first.ptr.add(offset).copy_to_nonoverlapping(total.as_mut_ptr(), len);
            for source in job.rest {
                source.ptr.add(offset).copy_to_nonoverlapping(next.as_mut_ptr(), len);
                (combiner.combine)(&total[..len], &mut next[..len]);
                std::mem::swap(&mut total, &mut next);
            }
            job.destinations
                .iter()
                .for_each(|to| to.ptr.add(offset).copy_from(total.as_ptr(), len));
        }
        at += count;
    }
}
