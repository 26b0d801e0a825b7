//! The pointers that C passes. Each is null or as valid as MPI requires, for the length that its
//! call implies. They are only read and written through: no reference is made to what Rust doesn't own.

use std::ffi::c_char;
use std::ptr;

use rankwise::raw::Span;

use crate::abi::ERR_ARG;
use crate::error::{Error, Outcome};

/// One value or several, which may be written and, if the call says so, read.
#[repr(transparent)]
pub(crate) struct Out<T>(*mut T);

/// Values to be read.
#[repr(transparent)]
pub(crate) struct Array<T>(*const T);

/// A string that ends in a zero.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Text(*const c_char);

impl<T> Clone for Out<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Out<T> {}

impl<T> Clone for Array<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Array<T> {}

#[cold]
fn null() -> Error {
    Error::new(ERR_ARG, "a pointer is null")
}

impl<T: Copy> Out<T> {
    pub(crate) const NULL: Self = Self(ptr::null_mut());

    /// One value of our own, for a function that neither keeps the pointer nor takes it for an array.
    pub(crate) fn lend(mut value: T, function: impl FnOnce(Self) -> Outcome) -> Outcome {
        function(Self(&mut value))
    }

    /// MPICH's `MPI_STATUS_IGNORE` is 1.
    #[inline]
    pub(crate) fn is_null(self) -> bool {
        self.0.addr() <= 1
    }

    /// For a call that must not begin unless it can give its result.
    #[inline]
    pub(crate) fn checked(self) -> Outcome<Self> {
        if self.is_null() { Err(null()) } else { Ok(self) }
    }

    #[inline]
    pub(crate) fn get(self) -> Outcome<T> {
        // SAFETY: see the module.
        Ok(unsafe { self.checked()?.0.read() })
    }

    #[inline]
    pub(crate) fn set(self, value: T) -> Outcome {
        // SAFETY: see the module.
        self.checked().map(|it| unsafe { it.0.write(value) })
    }

    /// An element of an array. Those of a null array are null.
    #[inline]
    pub(crate) fn at(self, index: usize) -> Self {
        if self.is_null() { self } else { Self(self.0.wrapping_add(index)) }
    }

    /// The field at a byte offset, which has the type `F`.
    #[inline]
    pub(crate) fn field<F>(self, offset: usize) -> Out<F> {
        Out(if self.is_null() { self.0 } else { self.0.wrapping_byte_add(offset) }.cast())
    }

    pub(crate) fn fill(self, values: impl IntoIterator<Item = T>) -> Outcome {
        values.into_iter().enumerate().try_for_each(|(index, value)| self.at(index).set(value))
    }

    pub(crate) fn as_array(self) -> Array<T> {
        Array(self.0)
    }
}

impl Out<u8> {
    /// Writes what fits in `room` bytes with a closing zero, and gives its length.
    pub(crate) fn set_text(self, text: &[u8], room: usize) -> Outcome<usize> {
        let len = text.len().min(room.saturating_sub(1));
        self.fill(text[..len].iter().copied().chain([0]).take(room)).map(|()| len)
    }
}

impl<T: Copy> Array<T> {
    pub(crate) fn is_at(self, address: usize) -> bool {
        self.0.addr() == address
    }

    /// The first `len`, which are to be read during the call.
    pub(crate) fn values(self, len: usize) -> Outcome<impl Iterator<Item = T>> {
        if len > 0 && self.0.is_null() {
            return Err(null());
        }
        // SAFETY: see the module.
        Ok((0..len).map(move |index| unsafe { self.0.add(index).read() }))
    }

    /// A copy of them.
    pub(crate) fn first(self, len: usize) -> Outcome<Vec<T>> {
        self.values(len).map(Vec::from_iter)
    }
}

impl Text {
    /// A copy, without the zero.
    pub(crate) fn bytes(self) -> Outcome<Vec<u8>> {
        if self.0.is_null() {
            return Err(null());
        }
        // SAFETY: see the module.
        Array(self.0.cast()).first(unsafe { libc::strlen(self.0) })
    }
}

#[inline(always)]
pub(crate) fn memory(address: usize, len: usize) -> Span {
    if len == 0 {
        Span::EMPTY
    } else {
        Span { ptr: ptr::with_exposed_provenance_mut(address), len }
    }
}
