//! Bytes that a Python object owns.

use std::borrow::Cow;
use std::ffi::{CStr, c_int, c_void};
use std::ptr;

use pyo3::buffer::ElementType;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyMemoryView;
use rankwise::SharedBuffer;
use rankwise::raw::Span;

use crate::error;

/// Contiguous memory, which lives as long as this does.
#[pyclass(frozen, module = "rankwise._native")]
pub(crate) struct Memory {
    pub(crate) address: usize,
    #[pyo3(get, name = "nbytes")]
    pub(crate) len: usize,
    /// The size of its elements, and the name that NumPy gives their type, or else their format.
    #[pyo3(get)]
    element: (usize, Cow<'static, str>),
    is_read_only: bool,
    _owner: Py<PyAny>,
}

#[pymethods]
impl Memory {
    #[new]
    fn new(buffer: &Bound<PyAny>) -> PyResult<Self> {
        // The view holds the export, and unlike that may be let go of without the GIL.
        let view = PyMemoryView::from(buffer)?;
        let mut raw = ffi::Py_buffer::new();
        // SAFETY: `raw` is ours to fill.
        if unsafe { ffi::PyObject_GetBuffer(view.as_ptr(), &mut raw, ffi::PyBUF_FULL_RO) } != 0 {
            return Err(PyErr::fetch(view.py()));
        }
        // SAFETY: it is filled.
        let is_contiguous = unsafe { ffi::PyBuffer_IsContiguous(&raw, b'C' as _) } != 0;
        // SAFETY: it has a format, since we asked for one.
        let format = unsafe { CStr::from_ptr(raw.format) }.to_owned();
        // SAFETY: it is filled, and is released once.
        unsafe { ffi::PyBuffer_Release(&mut raw) };
        // The names of a record's fields stand between colons.
        let mut codes = format.to_bytes().split(|&it| it == b':').step_by(2);
        if !is_contiguous {
            return Err(error::argument(
                "a buffer is not C-contiguous; see `numpy.ascontiguousarray`",
            ));
        } else if codes.any(|it| it.contains(&b'O')) {
            return Err(error::argument(
                "a buffer holds Python objects, which mean nothing to another rank",
            ));
        }
        let element = (raw.itemsize as usize, type_name(&format, raw.itemsize).into());
        let whole =
            Self::at(view.into_any().unbind(), raw.buf.expose_provenance(), raw.len as usize);
        Ok(Self { element, is_read_only: raw.readonly != 0, ..whole })
    }

    /// The caller vouches that `owner` keeps these bytes.
    #[staticmethod]
    fn at(owner: Py<PyAny>, address: usize, len: usize) -> Self {
        Self { address, len, element: (1, "uint8".into()), is_read_only: false, _owner: owner }
    }
}

fn type_name(format: &CStr, size: isize) -> String {
    let foreign: &[char] = if cfg!(target_endian = "little") { &['>', '!'] } else { &['<'] };
    let text = format.to_string_lossy();
    let kind = match ElementType::from_format(format) {
        _ if text.starts_with(foreign) => return format!("{text:?}, of the other byte order"),
        ElementType::Bool => return "bool".into(),
        ElementType::SignedInteger { .. } => "int",
        ElementType::UnsignedInteger { .. } => "uint",
        ElementType::Float { .. } => "float",
        ElementType::Unknown if text.ends_with("Zf") || text.ends_with("Zd") => "complex",
        ElementType::Unknown => return format!("{text:?}"),
    };
    format!("{kind}{}", 8 * size)
}

/// A [`Memory`] that an operation holds.
pub(crate) struct Bytes(Py<Memory>);

impl Bytes {
    pub(crate) fn readable(memory: Py<Memory>) -> Self {
        Self(memory)
    }

    pub(crate) fn writable(memory: Py<Memory>) -> PyResult<Self> {
        if memory.get().is_read_only {
            return Err(error::argument("a buffer to be written is read-only"));
        }
        Ok(Self(memory))
    }

    /// A call's input, unless it works in place, and its output.
    pub(crate) fn pair(
        input: Option<Py<Memory>>,
        output: Py<Memory>,
    ) -> PyResult<(Option<Self>, Self)> {
        let to = output.get();
        let overlaps = |from: &Memory| {
            from.address.max(to.address) < (from.address + from.len).min(to.address + to.len)
        };
        if input.as_ref().is_some_and(|it| overlaps(it.get())) {
            return Err(error::argument(
                "the input and the output overlap; to work in place, pass one buffer",
            ));
        }
        Ok((input.map(Self), Self::writable(output)?))
    }

    pub(crate) fn memory(&self) -> &Memory {
        self.0.get()
    }

    /// It is valid as long as this lives. As with any call that releases the GIL, the program must
    /// leave the bytes alone while they are in use.
    pub(crate) fn span(&self) -> Span {
        let &Memory { address, len, .. } = self.memory();
        let ptr =
            if len == 0 { ptr::dangling_mut() } else { ptr::with_exposed_provenance_mut(address) };
        Span { ptr, len }
    }
}

/// Bytes that peers read in place, as a Python buffer.
#[pyclass(frozen, module = "rankwise._native")]
pub(crate) struct Shared {
    address: usize,
    buffer: SharedBuffer<u8>,
}

impl Shared {
    pub(crate) fn new(mut buffer: SharedBuffer<u8>) -> Self {
        Self { address: buffer.as_mut_ptr().expose_provenance(), buffer }
    }
}

#[pymethods]
impl Shared {
    unsafe fn __getbuffer__(
        this: Bound<Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let start = ptr::with_exposed_provenance_mut::<c_void>(this.get().address);
        let len = this.get().buffer.len();
        // SAFETY: Python gives a view to fill, which keeps this object and so its memory.
        let status =
            unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), start, len as isize, 0, flags) };
        if status == 0 { Ok(()) } else { Err(PyErr::fetch(this.py())) }
    }
}
