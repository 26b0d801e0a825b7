//! The float formats, and their conversions to and from the accumulator.
//!
//! The conversions are selections among values that are always computed, so they vectorise. None
//! does arithmetic on a subnormal, which some processors are slow at.

use std::ops::{Add, Div, Mul};

use bytemuck::Pod;

use crate::fold::map;
use crate::path::Isa;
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
            let (sign, magnitude) = (u16::from(x & 0x80) << 8, u16::from(x & 0x7f) << 7);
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

/// A format with less range than `f32`. The last three fields are bit patterns without a sign.
#[derive(Clone, Copy)]
pub(crate) struct Minifloat {
    exponent_bits: u32,
    fraction_bits: u32,
    infinity: Option<u32>,
    /// What a finite value out of range becomes.
    overflow: u32,
    nan: u32,
}

pub(crate) const HALF: Minifloat = Minifloat {
    exponent_bits: 5,
    fraction_bits: 10,
    infinity: Some(0x7c00),
    overflow: 0x7c00,
    nan: 0x7e00,
};
const E5M2: Minifloat = Minifloat {
    exponent_bits: 5,
    fraction_bits: 2,
    infinity: Some(0x7c),
    overflow: 0x7b,
    nan: 0x7e,
};
const E4M3: Minifloat =
    Minifloat { exponent_bits: 4, fraction_bits: 3, infinity: None, overflow: 0x7e, nan: 0x7f };

const F32_FRACTION_BITS: u32 = 23;
const F32_SIGN: u32 = 1 << 31;
const F32_INFINITY: u32 = f32::INFINITY.to_bits();

impl Minifloat {
    #[inline(always)]
    pub(crate) fn widen(self, bits: u32) -> f32 {
        let sign = (bits << self.sign_shift()) & F32_SIGN;
        let magnitude = bits & (!F32_SIGN >> self.sign_shift());
        let normal = (magnitude << self.fraction_shift()) + self.rebias();
        let pivot = self.pivot();
        let subnormal = (f32::from_bits(pivot + magnitude) - f32::from_bits(pivot)).to_bits();
        let finite = if magnitude < 1 << self.fraction_bits { subnormal } else { normal };
        let special = magnitude >= self.infinity.unwrap_or(self.nan);
        f32::from_bits(sign | if special { normal | F32_INFINITY } else { finite })
    }

    #[inline(always)]
    pub(crate) fn narrow(self, x: f32) -> u32 {
        let sign = (x.to_bits() & F32_SIGN) >> self.sign_shift();
        let magnitude = x.abs().to_bits();
        let normal = round_off(magnitude.wrapping_sub(self.rebias()), self.fraction_shift());
        let subnormal =
            (x.abs() + f32::from_bits(self.pivot())).to_bits().wrapping_sub(self.pivot());
        let least_normal = self.rebias() + (1 << F32_FRACTION_BITS);
        let finite = if magnitude < least_normal { subnormal } else { normal };
        let special = match self.infinity {
            Some(infinity) if magnitude == F32_INFINITY => sign | infinity,
            _ => self.nan,
        };
        if magnitude < F32_INFINITY { sign | finite.min(self.overflow) } else { special }
    }

    /// How far the sign lies below that of an `f32`.
    #[inline(always)]
    fn sign_shift(self) -> u32 {
        31 - self.exponent_bits - self.fraction_bits
    }

    /// How many more fraction bits an `f32` has.
    #[inline(always)]
    fn fraction_shift(self) -> u32 {
        F32_FRACTION_BITS - self.fraction_bits
    }

    /// The difference of the exponent biases, in the exponent field of an `f32`.
    #[inline(always)]
    fn rebias(self) -> u32 {
        (128 - (1 << (self.exponent_bits - 1))) << F32_FRACTION_BITS
    }

    /// The bits of the power of two whose last place is worth this format's least subnormal.
    /// Adding it to a tiny value leaves the subnormal's bits, rounded, in the last places.
    #[inline(always)]
    fn pivot(self) -> u32 {
        self.rebias() + ((1 + self.fraction_shift()) << F32_FRACTION_BITS)
    }
}

/// Shifts out the low `places` bits, rounding to nearest, ties to even.
#[inline(always)]
pub(crate) fn round_off(bits: u32, places: u32) -> u32 {
    let odd = (bits >> places) & 1;
    bits.wrapping_add((1 << (places - 1)) - 1 + odd) >> places
}
