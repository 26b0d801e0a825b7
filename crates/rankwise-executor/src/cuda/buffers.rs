use std::marker::PhantomData;

use rankwise_gpu::cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, SyncOnDrop};

use crate::Buffers;
use crate::call::Buffer;

/// Device memory that is borrowed for a call on a stream. Drop it once the call is enqueued, which
/// tells cudarc to order the memory's later uses behind the call.
#[derive(Debug)]
pub struct DeviceBuffers<'a, T> {
    both: [Buffer; 2],
    in_place: bool,
    stream: usize,
    _uses: [Option<SyncOnDrop<'a>>; 2],
    elements: PhantomData<&'a mut [T]>,
}

/// What [`DeviceBuffers::lend`] puts in [`Buffers`].
#[derive(Debug)]
pub struct DeviceLoan<'a, T> {
    pub(crate) both: [Buffer; 2],
    pub(crate) in_place: bool,
    /// The address of the stream on which cudarc orders their later uses.
    pub(crate) stream: usize,
    elements: PhantomData<&'a mut [T]>,
}

impl<'a, T> DeviceBuffers<'a, T> {
    /// As [`Buffers::Apart`].
    pub fn apart(
        stream: &'a CudaStream,
        input: &'a impl DevicePtr<T>,
        output: &'a mut impl DevicePtrMut<T>,
    ) -> Self {
        let lens = [input.len(), output.len()];
        let ((from, reading), (to, writing)) =
            (input.device_ptr(stream), output.device_ptr_mut(stream));
        let both = [buffer("input", from, lens[0]), buffer("output", to, lens[1])];
        Self {
            both,
            in_place: false,
            stream: stream.cu_stream().addr(),
            _uses: [Some(reading), Some(writing)],
            elements: PhantomData,
        }
    }

    /// As [`Buffers::InPlace`].
    pub fn in_place(stream: &'a CudaStream, both: &'a mut impl DevicePtrMut<T>) -> Self {
        let (len, (ptr, writing)) = (both.len(), both.device_ptr_mut(stream));
        let both = [buffer("buffer", ptr, len); 2];
        Self {
            both,
            in_place: true,
            stream: stream.cu_stream().addr(),
            _uses: [Some(writing), None],
            elements: PhantomData,
        }
    }

    /// The buffers of a [`Call`](crate::Call), for [`Executor::enqueue`](crate::Executor::enqueue).
    pub fn lend(&mut self) -> Buffers<'_, T> {
        Buffers::OnDevice(DeviceLoan {
            both: self.both,
            in_place: self.in_place,
            stream: self.stream,
            elements: PhantomData,
        })
    }
}

fn buffer(name: &'static str, address: u64, len: usize) -> Buffer {
    Buffer { name, ptr: super::memory::pointer(address), len }
}
