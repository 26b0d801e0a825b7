//! The element types, as values and as Rust types.

use std::fmt::{self, Debug, Display};

use crate::{F8E4M3, F8E5M2, bf16, f16};

/// A Rust type that can be reduced: one of each [`DataType`], `usize` or `isize`.
pub trait Element: bytemuck::Pod + Send + Sync + Debug + PartialEq + sealed::Sealed {
    /// The type as a value.
    const TYPE: DataType;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! element {
    ($rust:ty, $data_type:expr) => {
        impl sealed::Sealed for $rust {}
        impl Element for $rust {
            const TYPE: DataType = $data_type;
        }
    };
}

macro_rules! data_types {
    ($($variant:ident: $rust:ty, $name:literal, $doc:literal;)*) => {
        /// The type of a buffer's elements.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DataType {
            $(#[doc = $doc] $variant,)*
        }

        impl DataType {
            /// Every type, in the order of their codes.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The size of an element in bytes.
            #[inline]
            pub const fn size(self) -> usize {
                match self {
                    $(Self::$variant => size_of::<$rust>(),)*
                }
            }

            /// The type's name in lower case, such as `bf16`.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }

        $(element!($rust, DataType::$variant);)*
    };
}

// Codes travel between ranks, so new types go at the end.
data_types! {
    I8: i8, "i8", "A signed 8-bit integer.";
    I16: i16, "i16", "A signed 16-bit integer.";
    I32: i32, "i32", "A signed 32-bit integer.";
    I64: i64, "i64", "A signed 64-bit integer.";
    U8: u8, "u8", "An unsigned 8-bit integer.";
    U16: u16, "u16", "An unsigned 16-bit integer.";
    U32: u32, "u32", "An unsigned 32-bit integer.";
    U64: u64, "u64", "An unsigned 64-bit integer.";
    F16: f16, "f16", "IEEE 754 half precision.";
    Bf16: bf16, "bf16", "bfloat16, the upper half of an `f32`.";
    F32: f32, "f32", "IEEE 754 single precision.";
    F64: f64, "f64", "IEEE 754 double precision.";
    F8E4M3: F8E4M3, "f8e4m3", "An 8-bit float with 4 exponent bits and no infinity.";
    F8E5M2: F8E5M2, "f8e5m2", "An 8-bit float with 5 exponent bits.";
}

element!(usize, if usize::BITS == 64 { DataType::U64 } else { DataType::U32 });
element!(isize, if isize::BITS == 64 { DataType::I64 } else { DataType::I32 });

impl DataType {
    /// A number below 32 that stands for the type in messages.
    #[inline]
    pub const fn code(self) -> u8 {
        self as u8
    }

    /// The type with this [`code`](Self::code), if there is one.
    pub fn from_code(code: u8) -> Option<Self> {
        Self::ALL.get(usize::from(code)).copied()
    }

    #[inline]
    pub(crate) const fn is_integer(self) -> bool {
        use DataType::*;
        matches!(self, I8 | I16 | I32 | I64 | U8 | U16 | U32 | U64)
    }
}

impl Display for DataType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
