//! One of a call's buffers, and what its length must be.

use crate::{Error, Result};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Buffer {
    pub(crate) name: &'static str,
    pub(crate) ptr: *mut u8,
    pub(crate) len: usize,
}

impl Buffer {
    /// The same bytes in elements of `size`, which were of `old_size`.
    #[inline(always)]
    pub(super) fn recounted(self, old_size: usize, size: usize) -> Result<Self> {
        let bytes = self.len * old_size;
        // A division would be a tenth of a small call.
        let len = if size.is_power_of_two() { bytes >> size.ilog2() } else { bytes / size.max(1) };
        if size == 0 || len * size != bytes {
            return Err(no_elements(self.name, bytes, size));
        }
        Ok(Self { len, ..self })
    }

    #[inline(always)]
    pub(super) fn expect(&self, len: usize, reason: impl FnOnce() -> String) -> Result<()> {
        if self.len == len {
            return Ok(());
        }
        let problem = format_args!("has {} elements but needs {len}, {}", self.len, reason());
        Err(Error::argument(self.name, problem))
    }

    pub(super) fn divided_among(&self, size: usize) -> Result<usize> {
        if self.len.is_multiple_of(size) {
            return Ok(self.len / size);
        }
        let problem =
            format_args!("has {} elements, which {size} ranks can't share evenly", self.len);
        Err(Error::argument(self.name, problem))
    }

    pub(super) fn expect_counts(
        &self,
        name: &'static str,
        counts: &[usize],
        size: usize,
    ) -> Result<()> {
        if counts.len() != size {
            let problem = format_args!("has {} entries but needs {size}, one a rank", counts.len());
            return Err(Error::argument(name, problem));
        }
        let sum = counts.iter().try_fold(0, |sum: usize, &count| sum.checked_add(count));
        let sum =
            sum.ok_or_else(|| Error::argument(name, "adds up to more than a buffer can hold"))?;
        self.expect(sum, || format!("the sum of `{name}`"))
    }
}

#[cold]
fn no_elements(name: &'static str, bytes: usize, size: usize) -> Error {
    Error::argument(name, format_args!("has {bytes} bytes, which are no elements of {size}"))
}
