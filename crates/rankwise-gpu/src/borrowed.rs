//! One of cudarc's slices, while work on it is being enqueued.

use std::sync::Arc;

use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, SyncOnDrop};

/// Making it orders a stream behind the slice's earlier uses. Dropping it orders the slice's later
/// uses, and its release, behind that stream. Whoever enqueues the work must own it meanwhile.
///
/// Any type may implement cudarc's traits, so the address and the length are yet to be checked.
#[derive(Debug)]
pub struct Borrowed<'a> {
    address: u64,
    count: usize,
    stream: &'a CudaStream,
    /// The slice's own stream, if cudarc doesn't order it.
    untracked: Option<Arc<CudaStream>>,
    _tracked: SyncOnDrop<'a>,
}

impl<'a> Borrowed<'a> {
    /// For work on `stream` that only reads it.
    pub fn to_read<T>(slice: &'a impl DevicePtr<T>, stream: &'a CudaStream) -> Self {
        let untracked = join_untracked(slice, stream);
        let count = slice.len();
        let (address, _tracked) = slice.device_ptr(stream);
        Self { address, count, stream, untracked, _tracked }
    }

    /// For work on `stream` that may write it.
    pub fn to_write<T>(slice: &'a mut impl DevicePtrMut<T>, stream: &'a CudaStream) -> Self {
        let untracked = join_untracked(slice, stream);
        let count = slice.len();
        let (address, _tracked) = slice.device_ptr_mut(stream);
        Self { address, count, stream, untracked, _tracked }
    }

    /// Where its first element is.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The number of its elements.
    pub fn count(&self) -> usize {
        self.count
    }
}

/// cudarc orders streams only while a context has one besides its default ones, and counts that for
/// each `CudaContext`. Two of those may stand for one context, as after two calls of `Gpu::open`.
fn join_untracked<T>(slice: &impl DeviceSlice<T>, stream: &CudaStream) -> Option<Arc<CudaStream>> {
    let own = slice.stream();
    let contexts = [own.context(), stream.context()];
    // A program that has switched tracking off has promised to order its streams itself.
    let is_ordered = **own == *stream
        || !is_default(own) && contexts.iter().all(|it| it.is_in_multi_stream_mode())
        || contexts.iter().any(|it| !it.is_event_tracking());
    if is_ordered {
        return None;
    }
    stream.context().record_err(stream.join(own));
    Some(own.clone())
}

/// A slice of such a stream's doesn't keep that count up, so it may be freed without a wait.
fn is_default(stream: &CudaStream) -> bool {
    // Null, `CU_STREAM_LEGACY` and `CU_STREAM_PER_THREAD`.
    stream.cu_stream().addr() <= 2
}

impl Drop for Borrowed<'_> {
    fn drop(&mut self) {
        if let Some(own) = &self.untracked {
            own.context().record_err(own.join(self.stream));
        }
    }
}
