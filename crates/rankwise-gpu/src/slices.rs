//! The safe interface, on cudarc's slices and views.

use cudarc::driver::sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE;
use cudarc::driver::{DevicePtr, DevicePtrMut};
use rankwise_reduce::{Destination, Element, Form, Kernel, Op, Source};
use smallvec::SmallVec;

use crate::queue::Call;
use crate::span::{check_alignment, check_overlap};
use crate::{Borrowed, Error, Queue, Result, Scan};

/// The sources that a fold lists without allocating.
const INLINE_SOURCES: usize = 32;

impl Queue {
    /// Reduces the sources, element by element and from left to right, into `output`, with the bits
    /// of [`rankwise_reduce::reduce`]. More than 32 sources cost an allocation on the host.
    ///
    /// # Errors
    ///
    /// If there is no source, one is not as long as the output, a slice is on another GPU, the
    /// operator doesn't apply to `T`, or the kernel cannot be loaded or launched.
    pub fn fold<T: Element>(
        &mut self,
        op: Op,
        sources: &[&impl DevicePtr<T>],
        output: &mut impl DevicePtrMut<T>,
    ) -> Result<()> {
        if sources.is_empty() {
            return Err(Error::Length { name: "sources", found: 0, expected: 1 });
        }
        let kernel = Kernel::new(T::TYPE, op, sources.len())?;
        let stream = self.stream();
        let output = Borrowed::to_write(output, stream);
        let count = output.count();
        self.check_slice::<T>("output", &output, count)?;
        let sources: SmallVec<[_; INLINE_SOURCES]> =
            sources.iter().map(|source| Borrowed::to_read(*source, stream)).collect();
        for source in &sources {
            self.check_slice::<T>("source", source, count)?;
            check_overlap(source.address(), output.address(), count * size_of::<T>())?;
        }
        let from: SmallVec<[_; INLINE_SOURCES]> =
            sources.iter().map(|it| Source { ptr: it.address() as _, form: Form::Input }).collect();
        let to = Destination::new(output.address() as _, Form::Result);
        // SAFETY: the slices are checked, and the borrows order their later uses after this one.
        unsafe { self.gpu.fold_raw(stream, &kernel, &from, &[to], count) }
    }

    /// Reduces all of `input` into `output`, which has one element, in a single launch.
    ///
    /// No input gives the operator's [identity](Op::identity), and an average divides by the
    /// input's length. Floats are combined in an order that depends only on the length.
    ///
    /// # Errors
    ///
    /// If the output's length is not 1, a slice is on another GPU, the operator doesn't apply to
    /// `T`, or the kernel cannot be loaded or launched.
    pub fn reduce<T: Element>(
        &mut self,
        op: Op,
        input: &impl DevicePtr<T>,
        output: &mut impl DevicePtrMut<T>,
    ) -> Result<()> {
        let input = Borrowed::to_read(input, self.stream());
        let output = Borrowed::to_write(output, self.stream());
        self.check_slice::<T>("input", &input, input.count())?;
        self.check_slice::<T>("output", &output, 1)?;
        // SAFETY: the slices are checked, and the borrows order their later uses after this one.
        unsafe { self.enqueue_reduce(call::<T>(op, &input, &output)) }
    }

    /// Writes the running reductions of `input` to `output`, in one pass over memory.
    ///
    /// An average divides each by the number of elements that it covers. Floats are combined in an
    /// order that depends only on the index.
    ///
    /// # Errors
    ///
    /// If the lengths differ, a slice is on another GPU, the operator doesn't apply to `T`, or the
    /// kernel cannot be loaded or launched.
    pub fn scan<T: Element>(
        &mut self,
        scan: Scan,
        op: Op,
        input: &impl DevicePtr<T>,
        output: &mut impl DevicePtrMut<T>,
    ) -> Result<()> {
        let stream = self.stream().clone();
        let input = Borrowed::to_read(input, &stream);
        let output = Borrowed::to_write(output, &stream);
        self.check_slice::<T>("input", &input, input.count())?;
        self.check_slice::<T>("output", &output, input.count())?;
        check_overlap(input.address(), output.address(), input.count() * size_of::<T>())?;
        // SAFETY: as for a reduce, and the buffers are apart or the same.
        unsafe { self.enqueue_scan(scan, call::<T>(op, &input, &output)) }
    }

    /// [`scan`](Self::scan), where the output replaces the input.
    ///
    /// # Errors
    ///
    /// As for [`scan`](Self::scan).
    pub fn scan_in_place<T: Element>(
        &mut self,
        scan: Scan,
        op: Op,
        data: &mut impl DevicePtrMut<T>,
    ) -> Result<()> {
        let stream = self.stream().clone();
        let data = Borrowed::to_write(data, &stream);
        self.check_slice::<T>("data", &data, data.count())?;
        // SAFETY: as for a reduce, and the buffers are the same.
        unsafe { self.enqueue_scan(scan, call::<T>(op, &data, &data)) }
    }

    fn check_slice<T: Element>(
        &self,
        name: &'static str,
        slice: &Borrowed,
        expected: usize,
    ) -> Result<()> {
        if slice.count() != expected {
            return Err(Error::Length { name, found: slice.count(), expected });
        }
        match self.check_buffer(name, slice.address(), T::TYPE, expected) {
            // What a graph allocates is not there until the graph runs.
            Err(Error::NotDeviceMemory { .. }) if self.captures_slices()? => {
                check_alignment(name, slice.address(), size_of::<T>())
            }
            outcome => outcome,
        }
    }

    /// To capture calls on slices, a program must have switched tracking off, which is `unsafe`.
    fn captures_slices(&self) -> Result<bool> {
        let stream = self.stream();
        Ok(!stream.context().is_event_tracking()
            && stream.capture_status()? == CU_STREAM_CAPTURE_STATUS_ACTIVE)
    }
}

fn call<T: Element>(op: Op, input: &Borrowed, output: &Borrowed) -> Call {
    Call {
        data_type: T::TYPE,
        op,
        input: input.address(),
        output: output.address(),
        count: input.count(),
    }
}
