//! What each operator does to each type.

use std::marker::PhantomData;

use bytemuck::Pod;

use crate::block::map;
use crate::float::{Float, Real};
use crate::isa::Isa;
use crate::{F8E4M3, F8E5M2, bf16, f16};

/// The numbers that an operator takes besides its sources.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Scalars {
    /// A scaled sum's factor, or the reciprocal of an average's divisor if that is a power of two.
    pub(crate) factor: f64,
    /// An average's divisor.
    pub(crate) divisor: u32,
    /// The address of a user's operator, or zero.
    pub(crate) combiner: usize,
}

impl Scalars {
    pub(crate) const NONE: Self = Self { factor: 1.0, divisor: 1, combiner: 0 };
}

/// An operator on a type: inputs *start* as partials, which are *combined*, then *finished*.
pub(crate) trait Arithmetic {
    type Element: Pod;
    type Partial: Pod;
    /// Whether starting and finishing change nothing.
    const VERBATIM: bool;

    fn start<const N: usize>(
        isa: impl Isa,
        block: [Self::Element; N],
        scalars: Scalars,
    ) -> [Self::Partial; N];

    fn combine(a: Self::Partial, b: Self::Partial) -> Self::Partial;

    /// Settles the bits that combining leaves to the processor, once all sources are in.
    #[inline(always)]
    fn canonical(partial: Self::Partial) -> Self::Partial {
        partial
    }

    fn finish<const N: usize>(
        isa: impl Isa,
        block: [Self::Partial; N],
        scalars: Scalars,
    ) -> [Self::Element; N];
}

pub(crate) struct Sum<T>(PhantomData<T>);
pub(crate) struct Product<T>(PhantomData<T>);
pub(crate) struct Min<T>(PhantomData<T>);
pub(crate) struct Max<T>(PhantomData<T>);
pub(crate) struct Avg<T>(PhantomData<T>);
pub(crate) struct ScaledSum<T>(PhantomData<T>);
pub(crate) struct And;
pub(crate) struct Or;
pub(crate) struct Xor;

/// Implements an arithmetic that stays in the element type, and at most scales its inputs.
macro_rules! lanewise {
    ($arithmetic:ty: $t:ty, $combine:expr) => {
        lanewise!($arithmetic: $t, $combine, verbatim: true, |block, _| block);
    };
    (
        $arithmetic:ty: $t:ty, $combine:expr,
        verbatim: $verbatim:literal, |$block:ident, $scalars:pat_param| $start:expr
    ) => {
        impl Arithmetic for $arithmetic {
            type Element = $t;
            type Partial = $t;
            const VERBATIM: bool = $verbatim;

            #[inline(always)]
            fn start<const N: usize>(_: impl Isa, $block: [$t; N], $scalars: Scalars) -> [$t; N] {
                $start
            }

            #[inline(always)]
            fn combine(a: $t, b: $t) -> $t {
                $combine(a, b)
            }

            #[inline(always)]
            fn finish<const N: usize>(_: impl Isa, block: [$t; N], _: Scalars) -> [$t; N] {
                block
            }
        }
    };
}

lanewise!(And: u8, std::ops::BitAnd::bitand);
lanewise!(Or: u8, std::ops::BitOr::bitor);
lanewise!(Xor: u8, std::ops::BitXor::bitxor);

/// Wrapping arithmetic gives the same bits whatever the sign, so only unsigned types have it.
macro_rules! wrapping {
    ($($t:ty),*) => {$(
        lanewise!(Sum<$t>: $t, <$t>::wrapping_add);
        lanewise!(Product<$t>: $t, <$t>::wrapping_mul);
        lanewise!(ScaledSum<$t>: $t, <$t>::wrapping_add, verbatim: false, |block, scalars| {
            let factor = scalars.factor as i64 as $t;
            map(block, |x| x.wrapping_mul(factor))
        });
    )*};
}

wrapping!(u8, u16, u32, u64);

/// The operators for which an integer's sign matters.
macro_rules! ordered {
    ($($t:ty => $wide:ty),*) => {$(
        lanewise!(Min<$t>: $t, Ord::min);
        lanewise!(Max<$t>: $t, Ord::max);

        impl Arithmetic for Avg<$t> {
            type Element = $t;
            type Partial = $wide;
            const VERBATIM: bool = false;

            #[inline(always)]
            fn start<const N: usize>(_: impl Isa, block: [$t; N], _: Scalars) -> [$wide; N] {
                map(block, <$wide>::from)
            }

            // Honest sums fit, but a peer's partial can hold anything.
            #[inline(always)]
            fn combine(a: $wide, b: $wide) -> $wide {
                a.wrapping_add(b)
            }

            #[inline(always)]
            fn finish<const N: usize>(_: impl Isa, block: [$wide; N], scalars: Scalars) -> [$t; N] {
                map(block, |sum| (sum / scalars.divisor as $wide) as $t)
            }
        }
    )*};
}

ordered!(i8 => i32, i16 => i64, i32 => i64, i64 => i128);
ordered!(u8 => u32, u16 => u64, u32 => u64, u64 => u128);

/// A float's minimum and maximum, on its bits: they need neither widening nor rounding.
macro_rules! extremes {
    ($float:ty: $bits:ty, greatest: $greatest:literal, nan: $nan:literal) => {
        extremes!(Min<$float>, $bits, <, $greatest, $nan);
        extremes!(Max<$float>, $bits, >, $greatest, $nan);
    };
    ($arithmetic:ty, $bits:ty, $beats:tt, $greatest:literal, $nan:literal) => {
        lanewise!($arithmetic: $bits, |a: $bits, b: $bits| {
            // Floats order like their bits as signed integers, except that two negatives swap.
            let winner = if (a $beats b) != (a & b < 0) { a } else { b };
            if (a & <$bits>::MAX).max(b & <$bits>::MAX) > $greatest { $nan } else { winner }
        });
    };
}

extremes!(F8E4M3: i8, greatest: 0x7e, nan: 0x7f);
extremes!(F8E5M2: i8, greatest: 0x7c, nan: 0x7e);
extremes!(f16: i16, greatest: 0x7c00, nan: 0x7e00);
extremes!(bf16: i16, greatest: 0x7f80, nan: 0x7fc0);
extremes!(f32: i32, greatest: 0x7f80_0000, nan: 0x7fc0_0000);
extremes!(f64: i64, greatest: 0x7ff0_0000_0000_0000, nan: 0x7ff8_0000_0000_0000);

/// Implements an operator that computes in a float's [`Real`].
macro_rules! rounding {
    ($op:ident, $combine:tt, scales: $scales:literal, divides: $divides:literal) => {
        impl<F: Float> Arithmetic for $op<F> {
            type Element = F::Stored;
            type Partial = F::Real;
            const VERBATIM: bool =
                size_of::<F::Stored>() == size_of::<F::Real>() && !$scales && !$divides;

            #[inline(always)]
            fn start<const N: usize>(
                isa: impl Isa,
                block: [F::Stored; N],
                scalars: Scalars,
            ) -> [F::Real; N] {
                let block = F::widen(isa, block);
                if $scales { scale(block, scalars) } else { block }
            }

            #[inline(always)]
            fn combine(a: F::Real, b: F::Real) -> F::Real {
                a $combine b
            }

            #[inline(always)]
            fn canonical(partial: F::Real) -> F::Real {
                partial.canonical()
            }

            #[inline(always)]
            fn finish<const N: usize>(
                isa: impl Isa,
                block: [F::Real; N],
                scalars: Scalars,
            ) -> [F::Stored; N] {
                F::narrow(isa, if $divides { divide(block, scalars) } else { block })
            }
        }
    };
}

rounding!(Sum, +, scales: false, divides: false);
rounding!(Product, *, scales: false, divides: false);
rounding!(Avg, +, scales: false, divides: true);
rounding!(ScaledSum, +, scales: true, divides: false);

#[inline(always)]
fn scale<R: Real, const N: usize>(block: [R; N], scalars: Scalars) -> [R; N] {
    let factor = R::from_f64(scalars.factor);
    map(block, |x| x * factor)
}

#[inline(always)]
fn divide<R: Real, const N: usize>(block: [R; N], scalars: Scalars) -> [R; N] {
    let divisor = R::from_f64(scalars.divisor.into());
    // Multiplying is faster, but only a power of two has an exact reciprocal.
    let quotients = if scalars.divisor.is_power_of_two() {
        scale(block, scalars)
    } else {
        map(block, |x| x / divisor)
    };
    map(quotients, R::canonical)
}
