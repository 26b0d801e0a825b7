//! Temporary device memory in stream order, for folds too wide for one launch.

use std::sync::{Mutex, PoisonError};
use std::{mem, ptr};

use cudarc::driver::CudaStream;
use cudarc::driver::sys::{self, CUmemPool_attribute as Attribute};
use rankwise_platform::above_stdio;

use crate::Result;

/// A memory pool that is made on first use and keeps what it has held.
#[derive(Default)]
pub(crate) struct Pool(Mutex<Option<Handle>>);

#[derive(Clone, Copy)]
struct Handle(sys::CUmemoryPool);

// SAFETY: the driver's handles may be used on any thread.
unsafe impl Send for Handle {}

impl Pool {
    /// Lends `bytes` to the work that `enqueue` puts on `stream`, whose context must be current.
    pub(crate) fn lend(
        &self,
        stream: &CudaStream,
        bytes: usize,
        enqueue: impl FnOnce(u64) -> Result<()>,
    ) -> Result<()> {
        let Handle(pool) = self.handle(stream.context().ordinal())?;
        let mut address = 0;
        // SAFETY: the pool is never destroyed.
        unsafe { sys::cuMemAllocFromPoolAsync(&mut address, bytes, pool, stream.cu_stream()) }
            .result()?;
        let outcome = enqueue(address);
        // SAFETY: all that uses the memory is ahead of this on the stream.
        let freed = unsafe { sys::cuMemFreeAsync(address, stream.cu_stream()) };
        outcome?;
        Ok(freed.result()?)
    }

    fn handle(&self, ordinal: usize) -> Result<Handle> {
        let mut handle = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(handle) = *handle {
            return Ok(handle);
        }
        let mut pool = ptr::null_mut();
        let mut kept_bytes = u64::MAX;
        let mut no = 0i32;
        // SAFETY: zero is valid for each field, and each value has its attribute's type.
        unsafe {
            let mut properties: sys::CUmemPoolProps = mem::zeroed();
            properties.allocType = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
            properties.location.type_ = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
            properties.location.id = ordinal as i32;
            above_stdio(|| sys::cuMemPoolCreate(&mut pool, &properties)).result()?;
            let threshold = Attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
            sys::cuMemPoolSetAttribute(pool, threshold, (&raw mut kept_bytes).cast()).result()?;
            // Or the driver could make one stream wait for another, which may be waiting for it.
            let may_wait = Attribute::CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES;
            sys::cuMemPoolSetAttribute(pool, may_wait, (&raw mut no).cast()).result()?;
        }
        Ok(*handle.insert(Handle(pool)))
    }
}
