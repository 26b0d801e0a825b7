//! Packing: moving a datatype's values to and from bytes that lie end to end.

use std::ptr;

use rankwise::raw::Span;

use super::Shape;
use super::runs::{Batch, List, Strip};
use super::shape::step;

impl Shape {
    /// Fills `packed`, which has room for exactly `count` copies.
    ///
    /// # Safety
    /// They are readable at `address`, and `packed` is writable.
    pub(crate) unsafe fn pack(&self, address: usize, count: usize, packed: Span) {
        assert!(count * self.size <= packed.len, "there is room");
        let mut cursor = Cursor::<true>(packed.ptr);
        // SAFETY: the caller vouches for each run.
        self.each_batch(address, count, &mut |batch| unsafe { cursor.copy(batch) });
    }

    /// Writes as much of `count` copies as `packed` has.
    ///
    /// # Safety
    /// They are writable at `address`, and `packed` is readable.
    pub(crate) unsafe fn unpack(&self, address: usize, count: usize, packed: Span) {
        let whole = count.min(packed.len / self.size.max(1));
        let mut cursor = Cursor::<false>(packed.ptr);
        // SAFETY: the caller vouches for each run.
        self.each_batch(address, whole, &mut |batch| unsafe { cursor.copy(batch) });
        let mut left = packed.len - whole * self.size;
        if whole < count && left > 0 {
            self.each_run(step(address, whole, self.extent), 1, |start, len| {
                let len = len.min(left);
                left -= len;
                // SAFETY: as above.
                unsafe { cursor.copy_run(start, len) };
            });
        }
    }
}

/// A place in packed bytes, which it writes if it `PACKS` and else reads.
///
/// Each function requires that it has as many bytes ahead as the runs, which are valid and lie apart
/// from those.
pub(crate) struct Cursor<const PACKS: bool>(pub(crate) *mut u8);

/// Runs a loop with `$len` as a constant if it is that of a number or a few, so that a run costs a
/// load and a store.
macro_rules! by_length {
    ($len:ident, $body:expr) => {
        by_length!($len, $body, 1 2 4 8 12 16 24 32)
    };
    ($len:ident, $body:expr, $($constant:literal)*) => {
        match $len {
            $($constant => {
                let $len = $constant;
                $body
            })*
            _ => $body,
        }
    };
}

impl<const PACKS: bool> Cursor<PACKS> {
    #[inline(never)]
    pub(crate) unsafe fn copy(&mut self, batch: Batch) {
        // In a register, since any store of bytes might otherwise change it.
        let mut cursor = Self(self.0);
        // SAFETY: the contracts are the same.
        unsafe {
            match batch {
                Batch::Strip(strip @ Strip { len, .. }) => by_length!(len, {
                    strip.starts().for_each(|start| cursor.copy_run(start, len));
                }),
                Batch::Listed(&List::Even(ref offsets, len), copies) => by_length!(len, {
                    for copy in copies.starts() {
                        for &offset in offsets {
                            cursor.copy_run(copy.wrapping_add_signed(offset), len);
                        }
                    }
                }),
                Batch::Listed(List::Uneven(runs), copies) => {
                    for copy in copies.starts() {
                        for &(offset, len) in runs {
                            cursor.copy_run(copy.wrapping_add_signed(offset), len);
                        }
                    }
                }
            }
        }
        self.0 = cursor.0;
    }

    #[inline(always)]
    unsafe fn copy_run(&mut self, start: usize, len: usize) {
        let run = ptr::with_exposed_provenance_mut(start);
        let (from, to) = if PACKS { (run, self.0) } else { (self.0, run) };
        // SAFETY: the contracts are the same.
        unsafe { copy(from, to, len) };
        self.0 = self.0.wrapping_add(len);
    }
}

/// A short run goes as two words that may overlap, since calling `memmove` would cost more.
///
/// # Safety
/// `len` bytes are readable at `from` and writable at `to`.
#[inline(always)]
unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    macro_rules! both_ends {
        ($word:literal) => {{
            to.copy_from(from, $word);
            if len > $word {
                to.add(len - $word).copy_from(from.add(len - $word), $word);
            }
        }};
    }
    // SAFETY: each word lies within both.
    unsafe {
        match len {
            8..=16 => both_ends!(8),
            17..=32 => both_ends!(16),
            33..=64 => both_ends!(32),
            4..=7 => both_ends!(4),
            2..=3 => both_ends!(2),
            1 => both_ends!(1),
            0 => {}
            _ => to.copy_from(from, len),
        }
    }
}
