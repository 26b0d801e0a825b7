//! The portable representation, `external32`: big-endian, with IEEE floats.

use rankwise::raw::Span;
use rustc_apfloat::ieee::{Quad, X87DoubleExtended};
use rustc_apfloat::{Float, FloatConvert};

use super::Shape;
use super::basic::{Basic, Format};
use crate::abi::{COMBINER_CONTIGUOUS, COMBINER_DUP};
use crate::pointer::memory;

impl Shape {
    /// Moves `count` copies at `address` to or from `packed`, which has them in this representation,
    /// as far as that goes. Gives the bytes that those values have in memory.
    ///
    /// # Safety
    /// The two are apart, and may be read or written as the direction requires.
    pub(crate) unsafe fn translate(
        &self,
        address: usize,
        count: usize,
        mut packed: Span,
        is_leaving: bool,
    ) -> usize {
        /// A complex number of two 128-bit floats.
        const LARGEST: usize = 32;
        let mut moved = 0;
        self.each_value(address, count, &mut |value, address| {
            let Some(basic) = value.basic.filter(|_| value.external_size <= packed.len) else {
                packed = Span::EMPTY;
                return;
            };
            moved += value.size;
            let native = memory(address, value.size);
            let portable = Span { len: value.external_size, ..packed };
            let (from, to) = if is_leaving { (native, portable) } else { (portable, native) };
            let before = &mut [0; LARGEST][..from.len];
            let after = &mut [0; LARGEST][..to.len];
            // SAFETY: the caller vouches for both.
            unsafe {
                from.ptr.copy_to(before.as_mut_ptr(), from.len);
                convert(basic, before, after, is_leaving);
                to.ptr.copy_from(after.as_ptr(), to.len);
            }
            packed = packed.skip(portable.len);
        });
        moved
    }

    /// Whether it has no gaps in this representation, where pairs lose their padding.
    pub(crate) fn is_portably_dense(&self) -> bool {
        match (self.recipe.combiner, &self.recipe.types[..]) {
            (_, []) => true,
            (COMBINER_CONTIGUOUS | COMBINER_DUP, [part]) => part.is_portably_dense(),
            _ => false,
        }
    }

    /// Whether all the predefined types in it have the same extent in this representation.
    pub(crate) fn keeps_its_layout(&self) -> bool {
        match &self.recipe.types[..] {
            [] => self.external_size as isize == self.extent,
            parts => parts.iter().all(|part| part.keeps_its_layout()),
        }
    }
}

/// Converts one value that is in `from`'s representation, and has its length, to the other.
fn convert(basic: Basic, from: &[u8], to: &mut [u8], is_leaving: bool) {
    let parts = basic.size() / basic.part_size();
    for (from, to) in from.chunks(from.len() / parts).zip(to.chunks_mut(to.len() / parts)) {
        let is_big = |is_external| is_external || cfg!(target_endian = "big");
        let push = |bits: u128, &byte: &u8| bits << 8 | u128::from(byte);
        let bits = if is_big(!is_leaving) {
            from.iter().fold(0, push)
        } else {
            from.iter().rfold(0, push)
        };
        let spare = 128 - 8 * from.len();
        let bits = match basic {
            Basic::Signed(_) => ((bits << spare) as i128 >> spare) as u128,
            Basic::Real(Format::Extended) | Basic::Complex(Format::Extended) if is_leaving => {
                recode::<X87DoubleExtended, Quad>(bits & ((1 << 80) - 1))
            }
            Basic::Real(Format::Extended) | Basic::Complex(Format::Extended) => {
                recode::<Quad, X87DoubleExtended>(bits)
            }
            _ => bits,
        };
        to.copy_from_slice(&bits.to_le_bytes()[..to.len()]);
        if is_big(is_leaving) {
            to.reverse();
        }
    }
}

fn recode<A: FloatConvert<B>, B: Float>(bits: u128) -> u128 {
    A::from_bits(bits).convert(&mut false).value.to_bits()
}
