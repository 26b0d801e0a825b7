//! The calls of a [`Case`](crate::Case) on a GPU.

use std::sync::Arc;

use rankwise::gpu::Gpu;
use rankwise::gpu::cudarc::driver::{CudaSlice, CudaStream};

use crate::Scalar;
use crate::buffer::Guarded;

thread_local! {
    static STREAM: Arc<CudaStream> = Gpu::open(0).unwrap().context().new_stream().unwrap();
}

/// This thread's stream on the first GPU.
///
/// # Panics
/// If there is none.
pub fn stream() -> Arc<CudaStream> {
    STREAM.with(Arc::clone)
}

impl<T: Scalar> Guarded<T> {
    /// Runs `work` on a copy on the GPU, guards and all, and copies that back.
    pub(crate) fn on_device<R>(
        &mut self,
        work: impl FnOnce(&mut CudaSlice<T>, std::ops::Range<usize>) -> R,
    ) -> R {
        let stream = stream();
        let range = self.range();
        let mut copy = stream.clone_htod(&*self.with_guards()).unwrap();
        let outcome = work(&mut copy, range);
        stream.memcpy_dtoh(&copy, self.with_guards()).and_then(|()| stream.synchronize()).unwrap();
        outcome
    }
}
