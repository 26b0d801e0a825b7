//! Lossy sums of `f32`, which cross hosts as a narrower type.

use std::str::FromStr;

use crate::{DataType, Op};

/// The type as which the inputs and the result of an `f32` sum or average cross hosts.
///
/// With a narrow one, each input is rounded to it, the sum accumulates in `f32`, and the result is
/// rounded to it once. All ranks get the same bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum WireType {
    /// Nothing is rounded.
    #[default]
    F32,
    /// 8 significant bits, and the range of `f32`.
    Bf16,
    /// 11 significant bits, from 2⁻¹⁴ to 65,504.
    F16,
}

impl WireType {
    /// The type of the elements that travel.
    #[inline]
    pub fn data_type(self) -> DataType {
        match self {
            Self::F32 => DataType::F32,
            Self::Bf16 => DataType::Bf16,
            Self::F16 => DataType::F16,
        }
    }
}

/// It takes NumPy's and PyTorch's names too, in any case.
impl FromStr for WireType {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name.to_lowercase().as_str() {
            "f32" | "fp32" | "float32" => Ok(Self::F32),
            "bf16" | "bfloat16" => Ok(Self::Bf16),
            "f16" | "fp16" | "float16" | "half" => Ok(Self::F16),
            _ => Err("write one of f32, bf16, f16"),
        }
    }
}

/// An [`Operator`](crate::Operator) on `f32`, from [`Op::on_wire`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct OnWire {
    pub(crate) op: Op,
    pub(crate) wire_type: WireType,
}

impl Op {
    /// The same operator on `f32`, for a call with a [`WireType`] other than its communicator's.
    pub const fn on_wire(self, wire_type: WireType) -> OnWire {
        OnWire { op: self, wire_type }
    }
}
