//! The two widths in which C passes counts.

use std::ffi::c_int;

use crate::abi::*;
use crate::error::{Error, Outcome};

/// `int`, or the `MPI_Count` and `MPI_Aint` that replace it in a large-count form.
pub(crate) trait Count: Copy + Into<i64> + TryFrom<usize> + From<c_int> + 'static {
    const IS_LARGE: bool = size_of::<Self>() == 8;

    #[inline]
    fn count(self) -> Outcome<usize> {
        let count: i64 = self.into();
        count.try_into().map_err(|_| Error::new(ERR_COUNT, format!("a count is {count}")))
    }

    #[inline]
    fn offset(self) -> isize {
        self.into() as isize
    }

    /// What MPI gives for a number that may be missing, or may not fit.
    fn or_undefined(number: impl Into<Option<usize>>) -> Self {
        number.into().and_then(|it| it.try_into().ok()).unwrap_or(UNDEFINED.into())
    }
}

impl Count for c_int {}
impl Count for i64 {}
