use std::marker::PhantomData;

use rankwise_gpu::Borrowed;
use rankwise_gpu::cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut};

use crate::call::{Buffer, DeviceLoan};
use crate::{Buffers, Call, Error, Result};

/// Device memory that is borrowed for a call on a stream.
///
/// [`Executor::enqueue`](crate::Executor::enqueue) takes it along with the call, and orders the
/// memory's later uses behind that. So no call runs on buffers that were dropped or forgotten.
#[derive(Debug)]
pub struct DeviceBuffers<'a, T> {
    both: [Buffer; 2],
    in_place: bool,
    pub(super) stream: &'a CudaStream,
    _uses: [Option<Borrowed<'a>>; 2],
    elements: PhantomData<&'a mut [T]>,
}

impl<'a, T> DeviceBuffers<'a, T> {
    /// As [`Buffers::Apart`].
    pub fn apart(
        stream: &'a CudaStream,
        input: &'a impl DevicePtr<T>,
        output: &'a mut impl DevicePtrMut<T>,
    ) -> Self {
        let input = Borrowed::to_read(input, stream);
        let output = Borrowed::to_write(output, stream);
        Self {
            both: [buffer("input", &input), buffer("output", &output)],
            in_place: false,
            stream,
            _uses: [Some(input), Some(output)],
            elements: PhantomData,
        }
    }

    /// As [`Buffers::InPlace`].
    pub fn in_place(stream: &'a CudaStream, both: &'a mut impl DevicePtrMut<T>) -> Self {
        let both = Borrowed::to_write(both, stream);
        Self { both: [buffer("buffer", &both); 2], _uses: [Some(both), None], ..Self::none(stream) }
    }

    /// For a barrier.
    pub fn none(stream: &'a CudaStream) -> Self {
        Self {
            both: [Buffer { name: "buffer", ptr: std::ptr::null_mut(), len: 0 }; 2],
            in_place: true,
            stream,
            _uses: [None, None],
            elements: PhantomData,
        }
    }

    /// The buffers of a [`Call`], which runs only when it is enqueued together with these.
    pub fn lend(&self) -> Buffers<'a, T> {
        Buffers::OnDevice(DeviceLoan {
            both: self.both,
            in_place: self.in_place,
            stream: self.stream.cu_stream().addr(),
            elements: PhantomData,
        })
    }

    /// Checks that `call` uses just this memory, and writes only what is borrowed for that.
    pub(super) fn check_lent_to(&self, call: &Call) -> Result<()> {
        let extent = |it: Buffer| (it.ptr.addr(), it.len.saturating_mul(size_of::<T>()));
        let [input, output] = self.both.map(extent);
        let own = [output, input].into_iter().take(if self.in_place { 1 } else { 2 });
        if !call.spans().map(|(_, span)| (span.ptr.addr(), span.len)).eq(own) {
            return Err(Error::argument("buffers", "are not those that the call was made with"));
        }
        // Only a false implementation of cudarc's traits brings this about.
        let end = |(start, bytes): (usize, usize)| start.saturating_add(bytes);
        if !self.in_place && input.0.max(output.0) < end(input).min(end(output)) {
            return Err(Error::argument("output", "overlaps `input`"));
        }
        Ok(())
    }
}

fn buffer(name: &'static str, slice: &Borrowed) -> Buffer {
    Buffer {
        name,
        ptr: std::ptr::with_exposed_provenance_mut(slice.address() as usize),
        len: slice.count(),
    }
}
