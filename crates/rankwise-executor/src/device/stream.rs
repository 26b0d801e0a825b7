//! A CUDA stream, and the counters that it shares with the proxy.

use std::ptr;
use std::sync::atomic::AtomicU64;

use rankwise_gpu::cudarc::driver::{CudaStream, sys};
use rankwise_gpu::{Gpu, Memory};
use rankwise_reduce::{Destination, Kernel, Source};

use crate::error::Result;
use crate::stream::{Counters, Stream};

pub(super) struct GpuStream<'a> {
    pub(super) gpu: &'a Gpu,
    pub(super) stream: &'a CudaStream,
}

impl Stream for GpuStream<'_> {
    unsafe fn wait(&mut self, counter: &AtomicU64, value: u64) -> Result<()> {
        let at_least = sys::CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_GEQ as u32;
        let stream = self.stream.cu_stream();
        // SAFETY: the counter is pinned, and the caller vouches for its life.
        Ok(unsafe { sys::cuStreamWaitValue64_v2(stream, address(counter), value, at_least) }
            .result()?)
    }

    unsafe fn write(&mut self, counter: &AtomicU64, value: u64) -> Result<()> {
        let after_a_fence = sys::CUstreamWriteValue_flags::CU_STREAM_WRITE_VALUE_DEFAULT as u32;
        let stream = self.stream.cu_stream();
        // SAFETY: as above.
        Ok(unsafe { sys::cuStreamWriteValue64_v2(stream, address(counter), value, after_a_fence) }
            .result()?)
    }

    unsafe fn fold(
        &mut self,
        kernel: &Kernel,
        from: &[Source],
        to: &[Destination],
        count: usize,
    ) -> Result<()> {
        // SAFETY: the contracts are the same.
        unsafe { self.gpu.fold_raw(self.stream, kernel, from, to, count) }.map_err(Into::into)
    }
}

impl GpuStream<'_> {
    /// Writes `count` copies of `element`: the first by bytes, and the rest by doubling.
    ///
    /// # Safety
    /// `to` is device memory of that length, until the stream has passed this.
    pub(super) unsafe fn fill(&mut self, to: *mut u8, element: &[u8], count: usize) -> Result<()> {
        let stream = self.stream.cu_stream();
        let to = to.addr() as u64;
        let bytes = count * element.len();
        for (&byte, at) in element.iter().take(bytes).zip(to..) {
            // SAFETY: the byte lies within the first element.
            unsafe { sys::cuMemsetD8Async(at, byte, 1, stream) }.result()?;
        }
        let mut filled = element.len();
        while filled < bytes {
            let len = filled.min(bytes - filled);
            // SAFETY: both ranges lie within the memory, and apart.
            unsafe { sys::cuMemcpyDtoDAsync_v2(to + filled as u64, to, len, stream) }.result()?;
            filled += len;
        }
        Ok(())
    }
}

fn address(counter: &AtomicU64) -> u64 {
    ptr::from_ref(counter).addr() as u64
}

/// Counters that a stream can wait for and write.
pub(crate) struct PinnedCounters(Memory);

impl PinnedCounters {
    pub(crate) fn new(gpu: &Gpu) -> Result<Self> {
        let memory = Memory::pinned(gpu.context(), size_of::<Counters>())?;
        // SAFETY: the memory is new, aligned to a page, and long enough.
        unsafe { memory.span().ptr.cast::<Counters>().write(Counters::default()) };
        Ok(Self(memory))
    }
}

impl AsRef<Counters> for PinnedCounters {
    fn as_ref(&self) -> &Counters {
        // SAFETY: `new` wrote them, and only their atomics change.
        unsafe { &*self.0.span().ptr.cast() }
    }
}
