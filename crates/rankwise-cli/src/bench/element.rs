//! The element types as a table, so that the rest of the benchmark works on bytes.

use bytemuck::bytes_of;
use rankwise::{DataType, Element, F8E4M3, F8E5M2, Op, bf16, f16};

use super::call::{self, Reducer};

pub(crate) struct ElementType {
    pub(super) data_type: DataType,
    /// Its other spellings, those of nccl-tests among them.
    aliases: &'static [&'static str],
    pub(super) number: Number,
    /// Stores the operator's identity.
    pub(super) store_identity: fn(Op, &mut [u8]),
    pub(super) reducer: Reducer,
}

#[derive(Clone, Copy)]
pub(super) enum Number {
    Integer {
        signed: bool,
        /// Stores the low bits.
        store: fn(i128, &mut [u8]),
    },
    Float {
        /// The bits of the significand: every integer up to 2 to this power is exact.
        precision: u32,
        /// Stores the nearest value.
        store: fn(f64, &mut [u8]),
    },
}

macro_rules! integer {
    ($rust:ty, $aliases:expr) => {
        ElementType::of::<$rust>(
            &$aliases,
            Number::Integer {
                signed: <$rust>::MIN != 0,
                store: |value, bytes| bytes.copy_from_slice(bytes_of(&(value as $rust))),
            },
        )
    };
}

macro_rules! float {
    ($rust:ty, $aliases:expr, $precision:expr, $round:expr) => {
        ElementType::of::<$rust>(
            &$aliases,
            Number::Float {
                precision: $precision,
                store: |value, bytes| bytes.copy_from_slice(bytes_of::<$rust>(&$round(value as _))),
            },
        )
    };
}

pub(super) static ALL: [ElementType; DataType::ALL.len()] = [
    integer!(i8, ["int8", "char"]),
    integer!(i16, ["int16"]),
    integer!(i32, ["int32", "int"]),
    integer!(i64, ["int64"]),
    integer!(u8, ["uint8"]),
    integer!(u16, ["uint16"]),
    integer!(u32, ["uint32"]),
    integer!(u64, ["uint64"]),
    float!(f16, ["half", "float16"], 11, f16::from_f32),
    float!(bf16, ["bfloat16"], 8, bf16::from_f32),
    float!(f32, ["float", "float32"], 24, std::convert::identity::<f32>),
    float!(f64, ["double", "float64"], 53, std::convert::identity::<f64>),
    float!(F8E4M3, ["fp8_e4m3", "e4m3"], 4, F8E4M3::from_f32),
    float!(F8E5M2, ["fp8_e5m2", "e5m2"], 3, F8E5M2::from_f32),
];

impl ElementType {
    const fn of<T: Element>(aliases: &'static [&'static str], number: Number) -> Self {
        Self {
            data_type: T::TYPE,
            aliases,
            number,
            store_identity: |op, bytes| bytes.copy_from_slice(bytes_of(&op.identity::<T>())),
            reducer: call::reduce::<T>,
        }
    }

    pub(crate) fn name(&self) -> &'static str {
        self.data_type.name()
    }

    pub(crate) fn size(&self) -> usize {
        self.data_type.size()
    }

    /// The bytes of a partial sum. Narrow floats are added up as `f32`.
    pub(crate) fn partial_size(&self) -> usize {
        match self.number {
            Number::Integer { .. } => self.size(),
            Number::Float { .. } => self.size().max(size_of::<f32>()),
        }
    }

    pub(super) fn has(&self, op: Op) -> bool {
        matches!(self.number, Number::Integer { .. }) || !matches!(op, Op::And | Op::Or | Op::Xor)
    }
}

/// Finds a type by any of its spellings.
pub(crate) fn parse(text: &str) -> Result<&'static ElementType, String> {
    let text = &*text.to_ascii_lowercase();
    let known = ALL.iter().find(|ty| ty.name() == text || ty.aliases.contains(&text));
    known.ok_or_else(|| format!("write {}", ALL.each_ref().map(ElementType::name).join(", ")))
}

#[cfg(test)]
pub(super) fn named(name: &str) -> &'static ElementType {
    ALL.iter().find(|ty| ty.name() == name).unwrap()
}
