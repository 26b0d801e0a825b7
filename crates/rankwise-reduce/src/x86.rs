//! The AVX2 and AVX-512 paths.

use std::arch::x86_64::*;

use crate::arithmetic::Arithmetic;
use crate::fold::{self, Job};
use crate::path::{Isa, Portable};

pub(crate) fn has_avx2() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c")
}

pub(crate) fn has_avx512() -> bool {
    has_avx2()
        && is_x86_feature_detected!("avx512f")
        && is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512dq")
        && is_x86_feature_detected!("avx512vl")
}

/// The AVX2 [`Routine`](fold::Routine).
#[target_feature(enable = "avx2,f16c")]
pub(crate) unsafe fn avx2<A: Arithmetic>(job: &Job, start: usize, end: usize) {
    // SAFETY: the contract is the same.
    unsafe { fold::fold::<A, _>(Avx2, job, start, end) }
}

/// The AVX-512 [`Routine`](fold::Routine).
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
pub(crate) unsafe fn avx512<A: Arithmetic>(job: &Job, start: usize, end: usize) {
    // SAFETY: the contract is the same.
    unsafe { fold::fold::<A, _>(Avx512, job, start, end) }
}

/// Implements [`Isa`] with one register width, and leaves what doesn't fit it to a narrower set.
macro_rules! isa {
    ($isa:ident, $register:ty, $widen:ident, $narrow:ident, $stream:ident, else $narrower:ident) => {
        #[derive(Clone, Copy)]
        struct $isa;

        impl Isa for $isa {
            const BLOCK: usize = 4 * size_of::<$register>();

            #[inline(always)]
            fn widen_f16<const N: usize>(self, block: [u16; N]) -> [f32; N] {
                const LANES: usize = size_of::<$register>() / size_of::<f32>();
                if const { !N.is_multiple_of(LANES) } {
                    return $narrower.widen_f16(block);
                }
                let mut wide = [0.0; N];
                for (to, from) in
                    wide.as_chunks_mut::<LANES>().0.iter_mut().zip(block.as_chunks::<LANES>().0)
                {
                    // SAFETY: `self` is proof of the instruction.
                    *to = bytemuck::cast(unsafe { $widen(bytemuck::cast(*from)) });
                }
                wide
            }

            #[inline(always)]
            fn narrow_f16<const N: usize>(self, block: [f32; N]) -> [u16; N] {
                const LANES: usize = size_of::<$register>() / size_of::<f32>();
                if const { !N.is_multiple_of(LANES) } {
                    return $narrower.narrow_f16(block);
                }
                let mut narrow = [0; N];
                for (to, from) in
                    narrow.as_chunks_mut::<LANES>().0.iter_mut().zip(block.as_chunks::<LANES>().0)
                {
                    // SAFETY: `self` is proof of the instruction.
                    *to = bytemuck::cast(unsafe {
                        $narrow::<_MM_FROUND_TO_NEAREST_INT>(bytemuck::cast(*from))
                    });
                }
                narrow
            }

            #[inline(always)]
            unsafe fn stream<B: Copy>(self, to: *mut B, block: B) {
                if const { !size_of::<B>().is_multiple_of(size_of::<$register>()) } {
                    return unsafe { $narrower.stream(to, block) };
                }
                let to = to.cast::<$register>();
                // SAFETY: `self` is proof of the instruction, which gets the alignment it needs.
                // The registers cover the block exactly.
                unsafe {
                    if to.is_aligned() {
                        let from = (&raw const block).cast::<$register>();
                        for i in 0..size_of::<B>() / size_of::<$register>() {
                            $stream(to.add(i), from.add(i).read_unaligned());
                        }
                    } else {
                        let spilled = block;
                        stream_unaligned(to.cast(), (&raw const spilled).cast(), size_of::<B>());
                    }
                }
            }
        }
    };
}

isa!(Avx2, __m256i, _mm256_cvtph_ps, _mm256_cvtps_ph, _mm256_stream_si256, else Portable);
isa!(Avx512, __m512i, _mm512_cvtph_ps, _mm512_cvtps_ph, _mm512_stream_si512, else Avx2);

/// Streams `len` bytes, a multiple of 16, to a destination that peeling a head could not align.
#[inline(never)]
unsafe fn stream_unaligned(to: *mut u8, from: *const u8, len: usize) {
    // SAFETY: the caller's promise. Only the 16-byte store needs alignment.
    unsafe {
        if to.cast::<__m128i>().is_aligned() {
            for at in (0..len).step_by(16) {
                _mm_stream_si128(to.add(at).cast(), _mm_loadu_si128(from.add(at).cast()));
            }
        } else {
            for at in (0..len).step_by(8) {
                _mm_stream_si64(to.add(at).cast(), from.add(at).cast::<i64>().read_unaligned());
            }
        }
    }
}
