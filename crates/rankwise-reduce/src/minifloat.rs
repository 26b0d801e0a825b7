//! Floats that are narrower than `f32`, converted by their bits.
//!
//! The conversions are selections among values that are always computed, so they vectorise. None
//! does arithmetic on a subnormal, which some processors are slow at.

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
pub(crate) const E5M2: Minifloat = Minifloat {
    exponent_bits: 5,
    fraction_bits: 2,
    infinity: Some(0x7c),
    overflow: 0x7b,
    nan: 0x7e,
};
pub(crate) const E4M3: Minifloat =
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
