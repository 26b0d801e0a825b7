//! The safe interface, on cudarc's slices and views.

use cudarc::driver::{DevicePtr, DevicePtrMut, DeviceSlice};
use rankwise_reduce::{Destination, Element, Form, Kernel, Op, Source};
use smallvec::SmallVec;

use crate::queue::Call;
use crate::span::check_alignment;
use crate::{Error, Queue, Result, Scan};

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
        let count = output.len();
        self.check_slice("output", output, count)?;
        sources.iter().try_for_each(|source| self.check_slice("source", *source, count))?;

        let stream = self.stream();
        let reads: SmallVec<[_; INLINE_SOURCES]> =
            sources.iter().map(|source| source.device_ptr(stream)).collect();
        let from: SmallVec<[_; INLINE_SOURCES]> =
            reads.iter().map(|read| Source { ptr: read.0 as _, form: Form::Input }).collect();
        let (output, _write) = output.device_ptr_mut(stream);
        let to = Destination::new(output as _, Form::Result);
        // SAFETY: the slices are equally long, the exclusive borrow overlaps none of the others,
        // and the guards order their later uses after this one.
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
        let count = input.len();
        self.check_slice("input", input, count)?;
        self.check_slice("output", output, 1)?;
        let (input, _read) = input.device_ptr(self.stream());
        let (output, _write) = output.device_ptr_mut(self.stream());
        // SAFETY: the lengths are checked, and the guards order later uses after this one.
        unsafe { self.enqueue_reduce(call::<T>(op, input, output, count)?) }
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
        let (count, stream) = (input.len(), self.stream().clone());
        self.check_slice("input", input, count)?;
        self.check_slice("output", output, count)?;
        let (input, _read) = input.device_ptr(&stream);
        let (output, _write) = output.device_ptr_mut(&stream);
        // SAFETY: as for a reduce, and the exclusive borrow doesn't overlap the other.
        unsafe { self.enqueue_scan(scan, call::<T>(op, input, output, count)?) }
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
        let (count, stream) = (data.len(), self.stream().clone());
        self.check_slice("data", data, count)?;
        let (data, _write) = data.device_ptr_mut(&stream);
        // SAFETY: as for a reduce, and the buffers are the same.
        unsafe { self.enqueue_scan(scan, call::<T>(op, data, data, count)?) }
    }

    fn check_slice<T>(
        &self,
        name: &'static str,
        slice: &impl DeviceSlice<T>,
        expected: usize,
    ) -> Result<()> {
        self.gpu.check_ordinal(name, slice.stream().context().ordinal())?;
        let found = slice.len();
        if found == expected { Ok(()) } else { Err(Error::Length { name, found, expected }) }
    }
}

fn call<T: Element>(op: Op, input: u64, output: u64, count: usize) -> Result<Call> {
    check_alignment("input", input, size_of::<T>())?;
    check_alignment("output", output, size_of::<T>())?;
    Ok(Call { data_type: T::TYPE, op, input, output, count })
}
