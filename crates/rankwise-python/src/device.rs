//! Arrays on a GPU. All work on them goes to the legacy default stream.

#[cfg(not(feature = "cuda"))]
pub(crate) use self::missing::{copy, enqueue, find};
#[cfg(feature = "cuda")]
pub(crate) use self::present::{copy, enqueue, find};

#[cfg(feature = "cuda")]
mod present {
    use std::ptr;
    use std::sync::Arc;

    use pyo3::prelude::*;
    use rankwise::raw::{self, Span, device};
    use rankwise::{Arguments, Communicator, gpu};

    use crate::{error, waiting};

    fn convert(cause: gpu::Error) -> PyErr {
        error::exception("Error", cause, Vec::new())
    }

    pub(crate) fn find(address: usize, stream: Option<usize>) -> PyResult<usize> {
        // An empty array has no address.
        let ordinal = (address != 0).then(|| device::ordinal_of(ptr::without_provenance(address)));
        let ordinal = ordinal.unwrap_or(Ok(0)).map_err(convert)?;
        if let Some(stream) = stream {
            let gpu = device::open(ordinal).map_err(convert)?;
            let stream = ptr::with_exposed_provenance_mut(stream);
            // SAFETY: the array's library vouches for the stream, and nothing is copied.
            unsafe { device::copy(Span::EMPTY, ptr::null_mut(), &gpu, stream) }.map_err(convert)?;
        }
        Ok(ordinal)
    }

    /// # Safety
    /// As for [`device::copy`].
    pub(crate) unsafe fn copy(from: Span, to: *mut u8, gpu: usize) -> PyResult<()> {
        let gpu = device::open(gpu).map_err(convert)?;
        // SAFETY: the contracts are the same.
        unsafe { device::copy(from, to, &gpu, ptr::null_mut()) }.map_err(convert)
    }

    /// # Safety
    /// As for [`device::enqueue`].
    pub(crate) unsafe fn enqueue(
        py: Python,
        comm: Arc<Communicator>,
        arguments: &Arguments,
        spans: impl FnOnce() -> (Option<Span>, Span) + Send,
        gpu: usize,
    ) -> PyResult<raw::Request> {
        let gpu = py.detach(|| device::open(gpu)).map_err(convert)?;
        waiting::block(py, comm, |comm| {
            let (input, output) = spans();
            // SAFETY: the contracts are the same.
            unsafe { device::enqueue(comm, arguments, input, output, &gpu, ptr::null_mut()) }
        })
    }
}

#[cfg(not(feature = "cuda"))]
mod missing {
    use std::sync::Arc;

    use pyo3::prelude::*;
    use rankwise::raw::{self, Span};
    use rankwise::{Arguments, Communicator};

    fn refuse<T>() -> PyResult<T> {
        let text = "this rankwise was built without the feature `cuda`";
        Err(crate::error::exception("Error", text, Vec::new()))
    }

    pub(crate) fn find(_: usize, _: Option<usize>) -> PyResult<usize> {
        refuse()
    }

    pub(crate) unsafe fn copy(_: Span, _: *mut u8, _: usize) -> PyResult<()> {
        refuse()
    }

    pub(crate) unsafe fn enqueue(
        _: Python,
        _: Arc<Communicator>,
        _: &Arguments,
        _: impl FnOnce() -> (Option<Span>, Span),
        _: usize,
    ) -> PyResult<raw::Request> {
        refuse()
    }
}
