//! A CUDA stream, as the relay uses one.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Acquire;
use std::time::{Duration, Instant};
use std::{ptr, thread};

use rankwise_gpu::Gpu;
use rankwise_gpu::cudarc::driver::{CudaStream, sys};
use rankwise_reduce::{Destination, Kernel, Source};

use crate::Result;
use crate::stream::Stream;

pub(super) struct Queue<'a> {
    pub(super) gpu: &'a Gpu,
    pub(super) stream: &'a CudaStream,
    /// Streams of one context may share a hardware queue, and much that a thread does waits for
    /// the whole context. So where ranks share one, a stream that waited for a peer could hold up
    /// that very peer, and the calling thread waits in its place.
    pub(super) waits_on_host: bool,
}

impl Stream for Queue<'_> {
    unsafe fn wait(&mut self, counter: &AtomicU64, value: u64) -> Result<()> {
        let start = Instant::now();
        // The proxy ends this at its time limit.
        while counter.load(Acquire) < value {
            match start.elapsed() {
                _ if !self.waits_on_host => {
                    let at_least = sys::CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_GEQ as u32;
                    let (stream, address) = (self.stream.cu_stream(), address(counter));
                    // SAFETY: the counter is pinned, and the caller vouches for its life.
                    let status =
                        unsafe { sys::cuStreamWaitValue64_v2(stream, address, value, at_least) };
                    return Ok(status.result()?);
                }
                waited if waited < Duration::from_millis(2) => thread::yield_now(),
                _ => thread::sleep(Duration::from_micros(100)),
            }
        }
        Ok(())
    }

    unsafe fn write(&mut self, counter: &AtomicU64, value: u64) -> Result<()> {
        let after_a_fence = sys::CUstreamWriteValue_flags::CU_STREAM_WRITE_VALUE_DEFAULT as u32;
        let (stream, address) = (self.stream.cu_stream(), address(counter));
        // SAFETY: as above.
        Ok(unsafe { sys::cuStreamWriteValue64_v2(stream, address, value, after_a_fence) }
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

impl Queue<'_> {
    /// Writes `count` copies of `element`: the first by bytes, and the rest by doubling.
    ///
    /// # Safety
    /// `to` is device memory of that length, until the stream has passed this.
    pub(super) unsafe fn fill(&mut self, to: *mut u8, element: &[u8], count: usize) -> Result<()> {
        let (stream, to, bytes) =
            (self.stream.cu_stream(), to.addr() as u64, count * element.len());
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
