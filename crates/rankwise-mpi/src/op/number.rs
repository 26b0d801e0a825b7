//! Arithmetic on MPI's basic values, for those that `rankwise` has no kernel for.

use std::cmp::Ordering;

use rankwise::{Pod, f16};
use rustc_apfloat::Float;
use rustc_apfloat::ieee::{Quad, X87DoubleExtended};

pub(super) trait Number: Copy + PartialOrd + 'static {
    const SIZE: usize = size_of::<Self>();

    fn read(bytes: &[u8]) -> Self;
    fn write(self, bytes: &mut [u8]);
    fn plus(self, other: Self) -> Self;
    fn minus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
}

macro_rules! numbers {
    ([$plus:path, $minus:path, $times:path] $($type:ty)*) => {$(
        impl Number for $type {
            fn read(bytes: &[u8]) -> Self {
                plain(bytes)
            }

            fn write(self, bytes: &mut [u8]) {
                bytes[..Self::SIZE].copy_from_slice(bytemuck::bytes_of(&self));
            }

            fn plus(self, other: Self) -> Self {
                $plus(self, other)
            }

            fn minus(self, other: Self) -> Self {
                $minus(self, other)
            }

            fn times(self, other: Self) -> Self {
                $times(self, other)
            }
        }
    )*};
}

numbers!([Self::wrapping_add, Self::wrapping_sub, Self::wrapping_mul] i16 i32 i64 i128);
numbers!([std::ops::Add::add, std::ops::Sub::sub, std::ops::Mul::mul] f16 f32 f64);

fn plain<T: Pod>(bytes: &[u8]) -> T {
    bytemuck::pod_read_unaligned(&bytes[..size_of::<T>()])
}

/// A float that Rust lacks, computed in software.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Soft<F>(F);

pub(super) type SoftExtended = Soft<X87DoubleExtended>;
pub(super) type SoftQuad = Soft<Quad>;

impl<F: Float> PartialOrd for Soft<F> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        self.0.partial_cmp(&other.0)
    }
}

impl<F: Float + 'static> Number for Soft<F> {
    const SIZE: usize = 16;

    fn read(bytes: &[u8]) -> Self {
        // Padding may hold anything.
        Self(F::from_bits(plain::<u128>(bytes) & (u128::MAX >> (128 - F::BITS))))
    }

    fn write(self, bytes: &mut [u8]) {
        bytes[..16].copy_from_slice(&self.0.to_bits().to_ne_bytes());
    }

    fn plus(self, other: Self) -> Self {
        Self((self.0 + other.0).value)
    }

    fn minus(self, other: Self) -> Self {
        Self((self.0 - other.0).value)
    }

    fn times(self, other: Self) -> Self {
        Self((self.0 * other.0).value)
    }
}
