//! The float formats, and their conversions to and from the accumulator.

use std::ops::{Add, Div, Mul};

use bytemuck::Pod;

use crate::block::map;
use crate::isa::Isa;
use crate::minifloat::{E4M3, E5M2};
use crate::{F8E4M3, F8E5M2, bf16, f16};

/// A float that the processor computes in.
pub(crate) trait Real:
    Pod + Add<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    fn from_f64(x: f64) -> Self;
    /// Replaces any NaN with the canonical one.
    fn canonical(self) -> Self;
}

/// A float that buffers hold.
pub(crate) trait Float {
    type Stored: Pod;
    type Real: Real;

    fn widen<const N: usize>(isa: impl Isa, block: [Self::Stored; N]) -> [Self::Real; N];
    /// Rounds to nearest, ties to even. Any NaN in the block is the canonical one.
    fn narrow<const N: usize>(isa: impl Isa, block: [Self::Real; N]) -> [Self::Stored; N];
}

macro_rules! real {
    ($real:ty, $nan:literal) => {
        impl Real for $real {
            #[inline(always)]
            fn from_f64(x: f64) -> Self {
                x as Self
            }

            #[inline(always)]
            fn canonical(self) -> Self {
                Self::from_bits(if self.is_nan() { $nan } else { self.to_bits() })
            }
        }

        impl Float for $real {
            type Stored = Self;
            type Real = Self;

            #[inline(always)]
            fn widen<const N: usize>(_: impl Isa, block: [Self; N]) -> [Self; N] {
                block
            }

            #[inline(always)]
            fn narrow<const N: usize>(_: impl Isa, block: [Self; N]) -> [Self; N] {
                block
            }
        }
    };
}

real!(f32, 0x7fc0_0000);
real!(f64, 0x7ff8_0000_0000_0000);

impl Float for f16 {
    type Stored = u16;
    type Real = f32;

    #[inline(always)]
    fn widen<const N: usize>(isa: impl Isa, block: [u16; N]) -> [f32; N] {
        isa.widen_f16(block)
    }

    #[inline(always)]
    fn narrow<const N: usize>(isa: impl Isa, block: [f32; N]) -> [u16; N] {
        isa.narrow_f16(block)
    }
}

impl Float for bf16 {
    type Stored = u16;
    type Real = f32;

    #[inline(always)]
    fn widen<const N: usize>(isa: impl Isa, block: [u16; N]) -> [f32; N] {
        isa.widen_bf16(block)
    }

    #[inline(always)]
    fn narrow<const N: usize>(isa: impl Isa, block: [f32; N]) -> [u16; N] {
        isa.narrow_bf16(block)
    }
}

// The 8-bit floats widen by way of f16, for which there are instructions. They cannot narrow that
// way, because it would round twice.

impl Float for F8E5M2 {
    type Stored = u8;
    type Real = f32;

    #[inline(always)]
    fn widen<const N: usize>(isa: impl Isa, block: [u8; N]) -> [f32; N] {
        isa.widen_f16(map(block, |x| u16::from(x) << 8))
    }

    #[inline(always)]
    fn narrow<const N: usize>(_: impl Isa, block: [f32; N]) -> [u8; N] {
        map(
            block,
            #[inline(always)]
            |x| E5M2.narrow(x) as u8,
        )
    }
}

impl Float for F8E4M3 {
    type Stored = u8;
    type Real = f32;

    #[inline(always)]
    fn widen<const N: usize>(isa: impl Isa, block: [u8; N]) -> [f32; N] {
        // Under a fifth exponent bit of zero, the fields spell an f16 that is 2⁸ times too small.
        // Only NaN's seven ones carry into that bit, which then completes an f16 NaN.
        let halves = map(block, |x| {
            let sign = u16::from(x & 0x80) << 8;
            let magnitude = u16::from(x & 0x7f) << 7;
            sign | magnitude | (magnitude + 0x80) & 0x4000
        });
        map(isa.widen_f16(halves), |x| x * 256.0)
    }

    #[inline(always)]
    fn narrow<const N: usize>(_: impl Isa, block: [f32; N]) -> [u8; N] {
        map(
            block,
            #[inline(always)]
            |x| E4M3.narrow(x) as u8,
        )
    }
}
