//! Which routines serve which type and operator.

use crate::arithmetic::{And, Arithmetic, Avg, Max, Min, Or, Product, ScaledSum, Sum, Xor};
use crate::fold::{General, Pair};
use crate::path::{Routines, on_each_path};
use crate::{DataType, F8E4M3, F8E5M2, Op, bf16, f16};

/// An [`Arithmetic`] with its types erased.
#[derive(Debug)]
pub(crate) struct Entry {
    pub(crate) general: Routines,
    /// For two sources into one destination and into two, without streaming.
    pub(crate) pairs: [Routines; 2],
    pub(crate) element_size: u8,
    pub(crate) partial_size: u8,
    /// How many of the routines' lanes make an element. Bitwise routines count in bytes.
    pub(crate) lanes: u8,
    pub(crate) verbatim: bool,
}

impl Entry {
    const fn of<A: Arithmetic>() -> Self {
        Self {
            general: on_each_path::<A, General>(),
            pairs: [on_each_path::<A, General>(); 2],
            element_size: size_of::<A::Element>() as u8,
            partial_size: size_of::<A::Partial>() as u8,
            lanes: 1,
            verbatim: A::VERBATIM,
        }
    }

    /// Gives pairs routines of their own. Only sums get them, as each adds to the build's time.
    const fn tuned<A: Arithmetic>() -> Self {
        Self {
            pairs: [on_each_path::<A, Pair<1>>(), on_each_path::<A, Pair<2>>()],
            ..Self::of::<A>()
        }
    }

    const fn bytewise<A: Arithmetic<Element = u8>, T>() -> Self {
        let size = size_of::<T>() as u8;
        Self { element_size: size, partial_size: size, lanes: size, ..Self::of::<A>() }
    }

    #[inline]
    pub(crate) fn find(data_type: DataType, op: Op) -> Option<&'static Self> {
        TABLE[usize::from(data_type.code())][usize::from(op.code())].as_ref()
    }
}

/// A fold of a single source is a copy, whatever the operator.
pub(crate) static COPY: Entry = Entry::of::<Or>();

/// A type's entries, in the order of the operators' codes.
macro_rules! row {
    ($t:ty, wrapping as $unsigned:ty) => {
        row!($t, $unsigned, [Some(Entry::bytewise::<And, $t>()), Some(Entry::bytewise::<Or, $t>()), Some(Entry::bytewise::<Xor, $t>())])
    };
    ($float:ty) => {
        row!($float, $float, [None, None, None])
    };
    ($t:ty, $ring:ty, [$($bitwise:expr),*]) => {[
        Some(Entry::tuned::<Sum<$ring>>()),
        Some(Entry::of::<Product<$ring>>()),
        Some(Entry::of::<Min<$t>>()),
        Some(Entry::of::<Max<$t>>()),
        Some(Entry::of::<Avg<$t>>()),
        Some(Entry::of::<ScaledSum<$ring>>()),
        $($bitwise),*
    ]};
}

/// Indexed by the codes of the type and the operator.
static TABLE: [[Option<Entry>; Op::NAMES.len()]; DataType::ALL.len()] = [
    row!(i8, wrapping as u8),
    row!(i16, wrapping as u16),
    row!(i32, wrapping as u32),
    row!(i64, wrapping as u64),
    row!(u8, wrapping as u8),
    row!(u16, wrapping as u16),
    row!(u32, wrapping as u32),
    row!(u64, wrapping as u64),
    row!(f16),
    row!(bf16),
    row!(f32),
    row!(f64),
    row!(F8E4M3),
    row!(F8E5M2),
];
