//! Calls on a GPU's memory.

use std::collections::BTreeMap;
use std::ptr;

use parking_lot::Mutex;
use pyo3::prelude::*;
use rankwise::gpu::Gpu;
use rankwise::raw::{self, Span};

use crate::call::Call;
use crate::communicator::Core;
use crate::memory::{Bytes, Memory};
use crate::{error, waiting};

/// Each is opened once and kept, since closing one would change the current GPU of some thread.
static GPUS: Mutex<BTreeMap<usize, Gpu>> = Mutex::new(BTreeMap::new());

/// A stream of PyTorch's, and so of a GPU's primary context.
#[pyclass(frozen, module = "rankwise._native")]
pub(crate) struct Stream {
    gpu: Gpu,
    handle: usize,
}

/// A call that has been given to a stream.
#[pyclass(frozen, module = "rankwise._native")]
pub(crate) struct Enqueued(raw::Request);

#[pymethods]
impl Stream {
    /// The caller vouches that `handle` is a `cudaStream_t` of that GPU which is never destroyed.
    #[new]
    fn new(py: Python, device: usize, handle: usize) -> PyResult<Self> {
        let gpu = py.detach(|| open(device));
        let gpu = gpu.map_err(|why| error::exception("Error", why, Vec::new()))?;
        Ok(Self { gpu, handle })
    }

    /// The caller orders other uses of the memory before and after the stream's.
    fn enqueue(
        &self,
        py: Python,
        core: &Core,
        call: &Call,
        input: Option<Py<Memory>>,
        output: Py<Memory>,
    ) -> PyResult<Enqueued> {
        let (input, output) = Bytes::pair(input, output)?;
        let span = |bytes: &Bytes| Span {
            ptr: ptr::with_exposed_provenance_mut(bytes.memory().address),
            len: bytes.memory().len,
        };
        waiting::block(py, core.comm()?, |comm| {
            let input = input.as_ref().map(span);
            let stream = ptr::with_exposed_provenance_mut(self.handle);
            // SAFETY: the caller vouches for the stream and for the memory's life, and `pair` saw
            // that the buffers don't overlap.
            unsafe { raw::device::enqueue(comm, &call.0, input, span(&output), &self.gpu, stream) }
        })
        .map(Enqueued)
    }
}

fn open(device: usize) -> rankwise::gpu::Result<Gpu> {
    let mut gpus = GPUS.lock();
    if let Some(gpu) = gpus.get(&device) {
        return Ok(gpu.clone());
    }
    let gpu = Gpu::open(device)?;
    gpus.insert(device, gpu.clone());
    Ok(gpu)
}

#[pymethods]
impl Enqueued {
    /// Returns whether it has succeeded by now, and raises its error if it has failed.
    fn test(&self, py: Python) -> PyResult<bool> {
        let test = || if self.0.test() { self.0.outcome().map(|_| true) } else { Ok(false) };
        py.detach(test).map_err(error::convert)
    }
}
