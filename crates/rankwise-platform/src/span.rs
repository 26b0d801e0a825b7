/// A run of bytes that something else owns. It has the layout of `iovec`.
///
/// A span promises nothing by itself: each function that follows one is `unsafe` and says how long
/// the bytes must live.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Span {
    /// The first byte.
    pub ptr: *mut u8,
    /// The number of bytes.
    pub len: usize,
}

// SAFETY: a span is an address and a length; using the bytes takes `unsafe` on any thread.
unsafe impl Send for Span {}

impl Span {
    /// No bytes.
    pub const EMPTY: Self = Self { ptr: std::ptr::dangling_mut(), len: 0 };

    /// The most spans that one vectored system call takes.
    pub(crate) const MOST_PER_CALL: usize = libc::UIO_MAXIOV as usize;

    /// The bytes of a slice, to be read.
    #[inline]
    pub fn of<T>(slice: &[T]) -> Self {
        Self { ptr: slice.as_ptr().cast_mut().cast(), len: size_of_val(slice) }
    }

    /// The bytes of a slice, to be read or written.
    #[inline]
    pub fn of_mut<T>(slice: &mut [T]) -> Self {
        Self { len: size_of_val(slice), ptr: slice.as_mut_ptr().cast() }
    }

    /// The number of bytes in all of `spans`.
    #[inline]
    pub fn total(spans: &[Self]) -> usize {
        spans.iter().map(|span| span.len).sum()
    }

    /// What follows the first `bytes` bytes.
    #[inline]
    pub fn skip(self, bytes: usize) -> Self {
        Self { ptr: self.ptr.wrapping_add(bytes), len: self.len - bytes }
    }

    /// Takes the first `bytes` bytes off the front of `spans`, and returns the spans that remain.
    pub fn advance(spans: &mut [Self], mut bytes: usize) -> &mut [Self] {
        let mut used = 0;
        for span in spans.iter_mut() {
            let taken = bytes.min(span.len);
            *span = span.skip(taken);
            bytes -= taken;
            if span.len > 0 {
                break;
            }
            used += 1;
        }
        &mut spans[used..]
    }

    /// Copies these bytes into `targets`, as far as they hold, and returns how many went.
    ///
    /// # Safety
    /// `self` is readable, `targets` are writable, and they don't overlap.
    pub unsafe fn scatter(self, targets: &[Self]) -> usize {
        let mut rest = self;
        for target in targets {
            let bytes = target.len.min(rest.len);
            // SAFETY: `bytes` is within both spans, for which the caller vouches.
            unsafe { copy(rest.ptr, target.ptr, bytes) };
            rest = rest.skip(bytes);
        }
        self.len - rest.len
    }

    /// Copies `sources` into these bytes, end to end and as far as they hold.
    ///
    /// # Safety
    /// `self` is writable, `sources` are readable, and they don't overlap.
    pub unsafe fn gather(mut self, sources: impl IntoIterator<Item = Self>) {
        for source in sources {
            if self.len == 0 {
                break;
            }
            // SAFETY: the contracts are the same.
            self = self.skip(unsafe { source.scatter(&[self]) });
        }
    }
}

/// On Zen 3 and 4, `rep movsb` slows twentyfold if its target lies a few bytes further into its page
/// than its source. `memcpy` doesn't use that instruction for pieces this short.
const SHORT_PIECE: usize = 2048;

unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    let would_stall = (1..32).contains(&(to.addr().wrapping_sub(from.addr()) % 4096));
    let piece = if would_stall { SHORT_PIECE } else { len };
    let mut done = 0;
    while done < len {
        // SAFETY: the caller vouches for `len` bytes at both ends.
        unsafe { to.add(done).copy_from_nonoverlapping(from.add(done), piece.min(len - done)) };
        done += piece;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_is_exact_at_each_distance_within_a_page() {
        const LEN: usize = 5000;
        for shift in 0..40 {
            let mut bytes: Vec<u8> = (0..16384).map(|at| (at % 251) as u8).collect();
            let mut expected = bytes.clone();
            expected.copy_within(..LEN, 8192 + shift);
            let (from, to) = bytes.split_at_mut(8192 + shift);
            // SAFETY: the two are borrowed, and apart.
            assert_eq!(unsafe { Span::of(&from[..LEN]).scatter(&[Span::of_mut(to)]) }, LEN);
            assert_eq!(bytes, expected);
        }
    }

    #[test]
    fn advancing_drops_spent_and_empty_spans() {
        let bytes = [0u8; 10];
        let mut spans = [&bytes[..3], &bytes[..0], &bytes[3..]].map(Span::of);
        assert_eq!(Span::advance(&mut spans, 3), [Span::of(&bytes[3..])]);
        assert_eq!(Span::advance(&mut spans, 2), [Span::of(&bytes[5..])]);
        assert_eq!(Span::advance(&mut spans, 5), []);
    }
}
