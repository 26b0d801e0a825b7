//! The operators.

use std::fmt::{self, Display};

use crate::{DataType, Element};

/// See [`Kernel::MAX_AVERAGED`](crate::Kernel::MAX_AVERAGED).
pub(crate) const MAX_AVERAGED: usize = 1 << 24;

/// How the contributions to an element are combined.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Op {
    /// The sum. Integers wrap.
    Sum,
    /// The product. Integers wrap.
    Product,
    /// The least value, or NaN if there is one. −0 is below +0.
    Min,
    /// The greatest value, or NaN if there is one. +0 is above −0.
    Max,
    /// The sum divided by the number of contributions. Integers truncate, and never overflow.
    Avg,
    /// The sum of the inputs, each first multiplied by this factor, like NCCL's `PreMulSum`.
    ///
    /// Ranks may have different factors. The multiplication is in the accumulator's type. For
    /// integers the factor must be a whole number that fits `i64`, and the arithmetic wraps.
    ScaledSum(f64),
    /// Bitwise and, of integers.
    And,
    /// Bitwise or, of integers.
    Or,
    /// Bitwise exclusive or, of integers.
    Xor,
}

impl Op {
    /// Indexed by code.
    pub(crate) const NAMES: [&str; 9] =
        ["sum", "prod", "min", "max", "avg", "scaled_sum", "and", "or", "xor"];

    /// A number below 16 that stands for the operator in messages. It leaves out the factor.
    #[inline]
    pub const fn code(self) -> u8 {
        match self {
            Self::Sum => 0,
            Self::Product => 1,
            Self::Min => 2,
            Self::Max => 3,
            Self::Avg => 4,
            Self::ScaledSum(_) => 5,
            Self::And => 6,
            Self::Or => 7,
            Self::Xor => 8,
        }
    }

    /// The operator's name in lower case, such as `prod`.
    pub const fn name(self) -> &'static str {
        Self::NAMES[self.code() as usize]
    }

    /// The name of the operator with this [`code`](Self::code), if there is one.
    pub fn name_of(code: u8) -> Option<&'static str> {
        Self::NAMES.get(usize::from(code)).copied()
    }

    /// The reduction of no values, which rank 0 gets from an exclusive scan.
    ///
    /// It is zero for [`Avg`](Self::Avg) and [`ScaledSum`](Self::ScaledSum), and infinite for the
    /// minimum and maximum of a type that has infinities.
    pub fn identity<T: Element>(self) -> T {
        let bits = self.identity_bits(T::TYPE);
        let low_bytes = if cfg!(target_endian = "big") { 8 - size_of::<T>() } else { 0 };
        bytemuck::pod_read_unaligned(&bits.to_ne_bytes()[low_bytes..][..size_of::<T>()])
    }

    /// A word whose low bits are the [`identity`](Self::identity) in `data_type`.
    pub fn identity_bits(self, data_type: DataType) -> u64 {
        let (least, one, greatest) = landmarks(data_type);
        match self {
            Self::Sum | Self::Avg | Self::ScaledSum(_) | Self::Or | Self::Xor => 0,
            Self::Product => one,
            Self::Min => greatest,
            Self::Max => least,
            Self::And => u64::MAX,
        }
    }
}

/// The bits of a type's least value, of its one, and of its greatest value.
fn landmarks(data_type: DataType) -> (u64, u64, u64) {
    use DataType::*;
    let sign = 1 << (8 * data_type.size() - 1);
    let float = |one, greatest| (sign | greatest, one, greatest);
    match data_type {
        I8 | I16 | I32 | I64 => (sign, 1, sign - 1),
        U8 | U16 | U32 | U64 => (0, 1, u64::MAX),
        F16 => float(0x3c00, 0x7c00),
        Bf16 => float(0x3f80, 0x7f80),
        F32 => float(1f32.to_bits().into(), f32::INFINITY.to_bits().into()),
        F64 => float(1f64.to_bits(), f64::INFINITY.to_bits()),
        F8E4M3 => float(0x38, 0x7e),
        F8E5M2 => float(0x3c, 0x7c),
    }
}

impl Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
