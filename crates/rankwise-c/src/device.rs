//! Streams of a GPU. Without the feature `cuda`, each use of one is an error.

use std::ffi::{c_int, c_void};

use rankwise::raw::{self, Placement, Span};
use rankwise::{Arguments, Communicator};

use crate::error::{Error, Result};

/// A stream in the primary context of a GPU, as the CUDA runtime's are.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct rankwise_stream {
    /// The GPU's number, as for `cudaSetDevice`.
    pub device: c_int,
    /// A `cudaStream_t`. Null is the default stream.
    pub handle: *mut c_void,
}

// SAFETY: any thread may use a stream.
unsafe impl Send for rankwise_stream {}

#[cfg(feature = "cuda")]
impl rankwise_stream {
    fn gpu(&self) -> Result<rankwise::gpu::Gpu> {
        raw::device::open(crate::pointer::rank("device", self.device)?).map_err(Error::other)
    }

    /// # Safety
    /// As for [`raw::device::enqueue`].
    pub(crate) unsafe fn enqueue(
        &self,
        comm: &Communicator,
        arguments: &Arguments,
        Placement { input, output, .. }: Placement,
    ) -> Result<raw::Request> {
        let (gpu, stream) = (self.gpu()?, self.handle.cast());
        // SAFETY: the contracts are the same.
        Ok(unsafe { raw::device::enqueue(comm, arguments, input, output, &gpu, stream) }?)
    }

    /// # Safety
    /// As for [`raw::device::copy`].
    pub(crate) unsafe fn copy(&self, from: Span, to: *mut u8) -> Result {
        let gpu = self.gpu()?;
        // SAFETY: the contracts are the same.
        unsafe { raw::device::copy(from, to, &gpu, self.handle.cast()) }.map_err(Error::other)
    }
}

#[cfg(not(feature = "cuda"))]
impl rankwise_stream {
    const MISSING: &str = "this rankwise was built without the feature `cuda`";

    pub(crate) unsafe fn enqueue(
        &self,
        _: &Communicator,
        _: &Arguments,
        _: Placement,
    ) -> Result<raw::Request> {
        Err(Error::other(Self::MISSING))
    }

    pub(crate) unsafe fn copy(&self, _: Span, _: *mut u8) -> Result {
        Err(Error::other(Self::MISSING))
    }
}
