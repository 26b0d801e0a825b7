//! MPI's own operators on each kind of element.

use std::cmp::Ordering;
use std::num::NonZeroUsize;

use rankwise::{DataType, Op, Reduction, f16};

use super::number::{Number, SoftExtended, SoftQuad};
use crate::abi::*;
use crate::datatype::Basic::{self, *};
use crate::datatype::Element::{self, Pair, Single};
use crate::datatype::Format::*;

/// Those that `rankwise` has kernels for.
#[inline(always)]
pub(super) fn native(op: usize, element: Element) -> Option<Reduction> {
    let Single(basic) = element else { return None };
    let (data_type, is_integer) = match basic {
        // A sum of complex numbers is one of twice as many real ones.
        Complex(_) if op != SUM => return None,
        Byte if !matches!(op, BAND | BOR | BXOR) => return None,
        Real(Half) | Complex(Half) => (DataType::F16, false),
        Real(Brain) => (DataType::Bf16, false),
        Real(Float) | Complex(Float) => (DataType::F32, false),
        Real(Double) | Complex(Double) => (DataType::F64, false),
        Signed(1) => (DataType::I8, true),
        Signed(2) => (DataType::I16, true),
        Signed(4) => (DataType::I32, true),
        Signed(8) => (DataType::I64, true),
        Unsigned(1) | Byte => (DataType::U8, true),
        Unsigned(2) => (DataType::U16, true),
        Unsigned(4) => (DataType::U32, true),
        Unsigned(8) => (DataType::U64, true),
        _ => return None,
    };
    let op = match op {
        SUM => Op::Sum,
        PROD => Op::Product,
        MIN => Op::Min,
        MAX => Op::Max,
        BAND if is_integer => Op::And,
        BOR if is_integer => Op::Or,
        BXOR if is_integer => Op::Xor,
        _ => return None,
    };
    Some(Reduction::BuiltIn(data_type, op))
}

/// Calls a function with the Rust type of a basic value, or of its parts.
macro_rules! with_number {
    ($basic:expr, $function:ident $arguments:tt) => {
        match $basic {
            Signed(2) => $function::<i16> $arguments,
            Signed(4) => $function::<i32> $arguments,
            Signed(8) => $function::<i64> $arguments,
            Signed(16) => $function::<i128> $arguments,
            Real(Half) | Complex(Half) => $function::<f16> $arguments,
            Real(Float) | Complex(Float) => $function::<f32> $arguments,
            Real(Double) | Complex(Double) => $function::<f64> $arguments,
            Real(Extended) | Complex(Extended) => $function::<SoftExtended> $arguments,
            Real(Quad) | Complex(Quad) => $function::<SoftQuad> $arguments,
            _ => None,
        }
    };
}

/// The others.
pub(super) fn made(op: usize, element: Element) -> Option<Reduction> {
    match (op, element) {
        (LAND | LOR | LXOR, Single(Signed(size) | Unsigned(size) | Logical(size))) => {
            logical(op, size)
        }
        (BAND, Single(Signed(_))) => each(1, |a, b| b[0] &= a[0]),
        (BOR, Single(Signed(_))) => each(1, |a, b| b[0] |= a[0]),
        (BXOR, Single(Signed(_))) => each(1, |a, b| b[0] ^= a[0]),
        (PROD, Single(basic @ Complex(_))) => with_number!(basic, complex_product()),
        (MIN | MAX, Single(Complex(_))) => None,
        (SUM | PROD | MIN | MAX, Single(basic)) => with_number!(basic, arithmetic(op)),
        (MINLOC | MAXLOC, Pair(value, index)) => with_number!(value, located(op, index)),
        _ => None,
    }
}

fn each(
    size: usize,
    combine: impl Fn(&[u8], &mut [u8]) + Send + Sync + 'static,
) -> Option<Reduction> {
    Some(Reduction::of_bytes(NonZeroUsize::new(size)?, true, move |left, right| {
        for (a, b) in left.chunks_exact(size).zip(right.chunks_exact_mut(size)) {
            combine(a, b);
        }
    }))
}

fn logical(op: usize, size: u8) -> Option<Reduction> {
    let low = if cfg!(target_endian = "big") { usize::from(size) - 1 } else { 0 };
    each(size.into(), move |left, right| {
        let [a, b] = [left, &*right].map(|it| it.iter().any(|&byte| byte != 0));
        right.fill(0);
        right[low] = u8::from(match op {
            LAND => a & b,
            LOR => a | b,
            _ => a ^ b,
        });
    })
}

fn arithmetic<T: Number>(op: usize) -> Option<Reduction> {
    each(T::SIZE, move |left, right| {
        let a = T::read(left);
        let b = T::read(right);
        let result = match op {
            SUM => a.plus(b),
            PROD => a.times(b),
            // As in the native kernels, a NaN wins.
            _ if a.partial_cmp(&a).is_none() => a,
            MIN if a < b => a,
            MAX if a > b => a,
            _ => b,
        };
        result.write(right);
    })
}

fn complex_product<T: Number>() -> Option<Reduction> {
    each(2 * T::SIZE, |left, right| {
        let [[a, b], [c, d]] = [left, &*right].map(|it| [T::read(it), T::read(&it[T::SIZE..])]);
        a.times(c).minus(b.times(d)).write(right);
        a.times(d).plus(b.times(c)).write(&mut right[T::SIZE..]);
    })
}

/// The least or the greatest value, with the lowest index at which it occurs.
fn located<T: Number>(op: usize, index: Basic) -> Option<Reduction> {
    let by_index = with_number!(index, comparison())?;
    let winning = if op == MINLOC { Ordering::Less } else { Ordering::Greater };
    each(T::SIZE + index.size(), move |left, right| {
        let is_first = || by_index(&left[T::SIZE..], &right[T::SIZE..]) == Some(Ordering::Less);
        let order = compare::<T>(left, right);
        if order == Some(winning) || order == Some(Ordering::Equal) && is_first() {
            right.copy_from_slice(left);
        }
    })
}

type Comparison = fn(&[u8], &[u8]) -> Option<Ordering>;

fn comparison<T: Number>() -> Option<Comparison> {
    Some(compare::<T>)
}

fn compare<T: Number>(left: &[u8], right: &[u8]) -> Option<Ordering> {
    T::read(left).partial_cmp(&T::read(right))
}
