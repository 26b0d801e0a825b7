//! Packing: moving a datatype's values to and from bytes that lie end to end.

use rankwise::raw::Span;

use super::Shape;
use crate::pointer::memory;

impl Shape {
    /// Fills `packed`, which has room for exactly `count` copies.
    ///
    /// # Safety
    /// They are readable at `address`, and `packed` is writable.
    pub(crate) unsafe fn pack(&self, address: usize, count: usize, mut packed: Span) {
        self.walk(address, count, &Self::is_dense, &mut |part, address, count| {
            let len = count * part.size;
            assert!(len <= packed.len, "there is room");
            // SAFETY: the caller vouches for each run.
            unsafe { copy(memory(address, len).ptr, packed.ptr, len) };
            packed = packed.skip(len);
        });
    }

    /// Writes as much of `count` copies as `packed` has.
    ///
    /// # Safety
    /// They are writable at `address`, and `packed` is readable.
    pub(crate) unsafe fn unpack(&self, address: usize, count: usize, mut packed: Span) {
        let count = count.min(packed.len.div_ceil(self.size.max(1)));
        self.walk(address, count, &Self::is_dense, &mut |part, address, count| {
            let len = (count * part.size).min(packed.len);
            // SAFETY: the caller vouches for each run.
            unsafe { copy(packed.ptr, memory(address, len).ptr, len) };
            packed = packed.skip(len);
        });
    }
}

/// A column of numbers has runs so short that calling `memmove` would cost more than they do.
///
/// # Safety
/// `len` bytes are readable at `from` and writable at `to`.
#[inline(always)]
pub(crate) unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the contracts are the same.
    unsafe {
        match len {
            4 => to.copy_from(from, 4),
            8 => to.copy_from(from, 8),
            16 => to.copy_from(from, 16),
            _ => to.copy_from(from, len),
        }
    }
}
