//! Which routines serve which type and operator.

use crate::arithmetic::{And, Arithmetic, Avg, Max, Min, Or, Product, ScaledSum, Sum, Xor};
use crate::fold::{General, Pair};
use crate::path::{Routines, on_each_path, on_portable_path};
use crate::{DataType, F8E4M3, F8E5M2, Op, bf16, combiner, f16};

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
    /// Whether its routines may compute with floats.
    pub(crate) depends_on_mode: bool,
}

impl Entry {
    const fn new<A: Arithmetic>(general: Routines) -> Self {
        Self {
            general,
            pairs: [general; 2],
            element_size: size_of::<A::Element>() as u8,
            partial_size: size_of::<A::Partial>() as u8,
            lanes: 1,
            verbatim: A::VERBATIM,
            depends_on_mode: false,
        }
    }

    const fn of<A: Arithmetic>() -> Self {
        Self::new::<A>(on_each_path::<A, General>())
    }

    /// Gives pairs routines of their own. These slow the build, so only common sums have them.
    const fn tuned<A: Arithmetic>() -> Self {
        Self {
            pairs: [on_each_path::<A, Pair<1>>(), on_each_path::<A, Pair<2>>()],
            ..Self::of::<A>()
        }
    }

    /// A bitwise operator on `T`, for which the routines on bytes will do.
    const fn bytewise<A: Arithmetic<Element = u8>, T>() -> Self {
        let size = size_of::<T>() as u8;
        Self { element_size: size, partial_size: size, lanes: size, ..Self::of::<A>() }
    }

    const fn on_floats(self) -> Self {
        Self { depends_on_mode: true, ..self }
    }

    #[inline]
    pub(crate) fn find(data_type: DataType, op: Op) -> Option<&'static Self> {
        TABLE[usize::from(data_type.code())][usize::from(op.code())].as_ref()
    }
}

/// A fold of a single source is a copy, whatever the operator.
pub(crate) static COPY: Entry = Entry::of::<Or>();

/// Its sizes stand for those of the operator, which the kernel has.
pub(crate) static USERS: Entry = Entry::new::<Or>([combiner::fold; _]).on_floats();

/// An integer type's entries, in the order of the operators' codes.
macro_rules! integer {
    ($t:ty, wrapping as $unsigned:ty) => {
        [
            Some(Entry::tuned::<Sum<$unsigned>>()),
            Some(Entry::of::<Product<$unsigned>>()),
            Some(Entry::of::<Min<$t>>()),
            Some(Entry::of::<Max<$t>>()),
            // No path can divide integers in vectors.
            Some(Entry::new::<Avg<$t>>(on_portable_path::<Avg<$t>, General>())),
            Some(Entry::of::<ScaledSum<$unsigned>>()),
            Some(Entry::bytewise::<And, $t>()),
            Some(Entry::bytewise::<Or, $t>()),
            Some(Entry::bytewise::<Xor, $t>()),
        ]
    };
}

/// A float type's entries, likewise.
macro_rules! float {
    ($t:ty, sum: $sum:ident) => {
        [
            Some(Entry::$sum::<Sum<$t>>().on_floats()),
            Some(Entry::of::<Product<$t>>().on_floats()),
            Some(Entry::of::<Min<$t>>().on_floats()),
            Some(Entry::of::<Max<$t>>().on_floats()),
            Some(Entry::of::<Avg<$t>>().on_floats()),
            Some(Entry::of::<ScaledSum<$t>>().on_floats()),
            None,
            None,
            None,
        ]
    };
}

/// Indexed by the codes of the type and the operator.
static TABLE: [[Option<Entry>; Op::NAMES.len()]; DataType::ALL.len()] = [
    integer!(i8, wrapping as u8),
    integer!(i16, wrapping as u16),
    integer!(i32, wrapping as u32),
    integer!(i64, wrapping as u64),
    integer!(u8, wrapping as u8),
    integer!(u16, wrapping as u16),
    integer!(u32, wrapping as u32),
    integer!(u64, wrapping as u64),
    float!(f16, sum: tuned),
    float!(bf16, sum: tuned),
    float!(f32, sum: tuned),
    float!(f64, sum: tuned),
    float!(F8E4M3, sum: of),
    float!(F8E5M2, sum: of),
];
