//! The predefined datatypes.

use std::sync::{Arc, OnceLock};

use self::Basic::*;
use self::Element::{Pair, Single};
use self::Format::*;
use super::Datatype;
use super::recipe::Recipe;
use super::shape::{Piece, Shape};
use crate::abi::*;
use crate::attribute::Name;

/// A kind of floating-point number.
#[derive(Clone, Copy, Hash, PartialEq)]
pub(crate) enum Format {
    Half,
    Float,
    Double,
    /// x87's 80 bits, padded to 16 bytes.
    Extended,
    Quad,
}

/// A value that has no parts. The numbers are its bytes.
#[derive(Clone, Copy, Hash, PartialEq)]
pub(crate) enum Basic {
    Signed(u8),
    Unsigned(u8),
    Logical(u8),
    Real(Format),
    Complex(Format),
    Byte,
}

/// What a predefined operator works on.
#[derive(Clone, Copy, Hash, PartialEq)]
pub(crate) enum Element {
    Single(Basic),
    /// A value and its index.
    Pair(Basic, Basic),
}

pub(crate) const LONG_DOUBLE: Format = if cfg!(target_arch = "x86_64") { Extended } else { Quad };
const INT: Basic = Signed(4);

/// Each with its handle, and its name without `MPI_`.
pub(crate) const TABLE: &[(usize, &str, Element)] = &[
    (0x201, "AINT", Single(Signed(8))),
    (0x202, "COUNT", Single(Signed(8))),
    (0x203, "OFFSET", Single(Signed(8))),
    (0x207, "PACKED", Single(Byte)),
    (0x208, "SHORT", Single(Signed(2))),
    (0x209, "INT", Single(INT)),
    (0x20a, "LONG", Single(Signed(8))),
    (0x20b, "LONG_LONG", Single(Signed(8))),
    (0x20c, "UNSIGNED_SHORT", Single(Unsigned(2))),
    (0x20d, "UNSIGNED", Single(Unsigned(4))),
    (0x20e, "UNSIGNED_LONG", Single(Unsigned(8))),
    (0x20f, "UNSIGNED_LONG_LONG", Single(Unsigned(8))),
    (0x210, "FLOAT", Single(Real(Float))),
    (0x212, "C_FLOAT_COMPLEX", Single(Complex(Float))),
    (0x213, "CXX_FLOAT_COMPLEX", Single(Complex(Float))),
    (0x214, "DOUBLE", Single(Real(Double))),
    (0x216, "C_DOUBLE_COMPLEX", Single(Complex(Double))),
    (0x217, "CXX_DOUBLE_COMPLEX", Single(Complex(Double))),
    (0x218, "LOGICAL", Single(Logical(4))),
    (0x219, "INTEGER", Single(INT)),
    (0x21a, "REAL", Single(Real(Float))),
    (0x21b, "COMPLEX", Single(Complex(Float))),
    (0x21c, "DOUBLE_PRECISION", Single(Real(Double))),
    (0x21d, "DOUBLE_COMPLEX", Single(Complex(Double))),
    (0x21e, "CHARACTER", Single(Unsigned(1))),
    (0x220, "LONG_DOUBLE", Single(Real(LONG_DOUBLE))),
    (0x224, "C_LONG_DOUBLE_COMPLEX", Single(Complex(LONG_DOUBLE))),
    (0x225, "CXX_LONG_DOUBLE_COMPLEX", Single(Complex(LONG_DOUBLE))),
    (0x228, "FLOAT_INT", Pair(Real(Float), INT)),
    (0x229, "DOUBLE_INT", Pair(Real(Double), INT)),
    (0x22a, "LONG_INT", Pair(Signed(8), INT)),
    (0x22b, "2INT", Pair(INT, INT)),
    (0x22c, "SHORT_INT", Pair(Signed(2), INT)),
    (0x22d, "LONG_DOUBLE_INT", Pair(Real(LONG_DOUBLE), INT)),
    (0x230, "2REAL", Pair(Real(Float), Real(Float))),
    (0x231, "2DOUBLE_PRECISION", Pair(Real(Double), Real(Double))),
    (0x232, "2INTEGER", Pair(INT, INT)),
    (0x238, "C_BOOL", Single(Logical(1))),
    (0x239, "CXX_BOOL", Single(Logical(1))),
    (0x23c, "WCHAR", Single(Unsigned(4))),
    (0x240, "INT8_T", Single(Signed(1))),
    (0x241, "UINT8_T", Single(Unsigned(1))),
    (0x243, "CHAR", Single(Signed(1))),
    (0x244, "SIGNED_CHAR", Single(Signed(1))),
    (0x245, "UNSIGNED_CHAR", Single(Unsigned(1))),
    (0x247, "BYTE", Single(Byte)),
    (0x248, "INT16_T", Single(Signed(2))),
    (0x249, "UINT16_T", Single(Unsigned(2))),
    (0x250, "INT32_T", Single(Signed(4))),
    (0x251, "UINT32_T", Single(Unsigned(4))),
    (0x258, "INT64_T", Single(Signed(8))),
    (0x259, "UINT64_T", Single(Unsigned(8))),
    (0x2c0, "LOGICAL1", Single(Logical(1))),
    (0x2c1, "INTEGER1", Single(Signed(1))),
    (0x2c8, "LOGICAL2", Single(Logical(2))),
    (0x2c9, "INTEGER2", Single(Signed(2))),
    (0x2ca, "REAL2", Single(Real(Half))),
    (0x2d0, "LOGICAL4", Single(Logical(4))),
    (0x2d1, "INTEGER4", Single(Signed(4))),
    (0x2d2, "REAL4", Single(Real(Float))),
    (0x2d3, "COMPLEX4", Single(Complex(Half))),
    (0x2d8, "LOGICAL8", Single(Logical(8))),
    (0x2d9, "INTEGER8", Single(Signed(8))),
    (0x2da, "REAL8", Single(Real(Double))),
    (0x2db, "COMPLEX8", Single(Complex(Float))),
    (0x2e0, "LOGICAL16", Single(Logical(16))),
    (0x2e1, "INTEGER16", Single(Signed(16))),
    (0x2e2, "REAL16", Single(Real(Quad))),
    (0x2e3, "COMPLEX16", Single(Complex(Double))),
    (0x2eb, "COMPLEX32", Single(Complex(Quad))),
];

/// By the low byte of the handle. Each is made on its first use.
static MADE: [OnceLock<Option<Arc<Datatype>>>; 256] = [const { OnceLock::new() }; 256];

#[inline]
pub(super) fn find(handle: usize) -> Option<&'static Arc<Datatype>> {
    MADE.get(handle.wrapping_sub(DATATYPE_NULL))?.get_or_init(|| make(handle)).as_ref()
}

#[cfg(test)]
pub(crate) fn predefined() -> impl Iterator<Item = (usize, &'static str)> {
    TABLE.iter().map(|it| (it.0, it.1))
}

fn make(handle: usize) -> Option<Arc<Datatype>> {
    let &(_, name, element) = TABLE.iter().find(|it| it.0 == handle)?;
    // The portable representation gives these half their bytes.
    let is_halved = ["LONG", "UNSIGNED_LONG", "LONG_INT", "WCHAR"].contains(&name);
    let first = |basic: Basic| Shape::basic(basic, basic.size() >> u8::from(is_halved));
    let shape = match element {
        Single(basic) => first(basic),
        Pair(value, index) => {
            let place = value.size().next_multiple_of(index.size()) as isize;
            let parts = [(0, first(value)), (place, Shape::basic(index, index.size()))];
            let pieces = parts.map(|(offset, shape)| Piece::block(offset, 1, &shape.into()));
            Shape { element: Some(element), ..Shape::of(pieces).and_then(Shape::padded).ok()? }
        }
    };
    let datatype = Datatype::new(shape.made_by(Recipe::named()), true);
    Some(Arc::new(Datatype { name: Name::new(format!("MPI_{name}")), ..datatype }))
}

impl Format {
    pub(crate) fn size(self) -> usize {
        match self {
            Half => 2,
            Float => 4,
            Double => 8,
            Extended | Quad => 16,
        }
    }
}

impl Basic {
    pub(crate) fn size(self) -> usize {
        if matches!(self, Complex(_)) { 2 * self.part_size() } else { self.part_size() }
    }

    /// Its size, or that of its real part. It is aligned to this.
    pub(super) fn part_size(self) -> usize {
        match self {
            Signed(size) | Unsigned(size) | Logical(size) => size.into(),
            Real(format) | Complex(format) => format.size(),
            Byte => 1,
        }
    }
}
