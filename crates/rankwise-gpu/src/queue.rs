//! Device-wide reduce and scan on raw pointers, and the scratch memory that they need.

use std::sync::Arc;

use cudarc::driver::{CudaSlice, CudaStream, DevicePtr};
use rankwise_platform::above_stdio;
use rankwise_reduce::{DataType, Kernel, Op};

use crate::fold::factor;
use crate::geometry::{REDUCE_THREADS, SCAN_THREADS, SCRATCH_BYTES, reduce_blocks, scan_launches};
use crate::program::{Family, Program};
use crate::span::{check_alignment, check_overlap};
use crate::{Error, Gpu, Result};

/// Which elements a scan's output at an index covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scan {
    /// Those up to and including that index.
    Inclusive,
    /// Those before it. The first output is the operator's [identity](Op::identity).
    Exclusive,
}

/// A stream, and the 1 MiB of device memory through which a kernel's blocks cooperate on it.
///
/// The first call for a type and operator loads their kernel, which may wait for all work in the
/// context. Later calls only enqueue, and allocate nothing.
///
/// A graph that has captured a queue's calls uses the queue's memory. So keep the queue as long as
/// the graph, and never let the graph run at the same time as the queue's other work.
#[derive(Debug)]
pub struct Queue {
    pub(crate) gpu: Gpu,
    /// `Scratch` of `scratch.cuh`. It is freed in the order of its stream, which is the queue's.
    scratch: CudaSlice<u64>,
    scratch_address: u64,
}

impl Gpu {
    /// Makes a queue for `stream`. Do so before any capture of the stream begins.
    ///
    /// # Errors
    ///
    /// If memory is short, or the stream is of another context or is the per-thread default one.
    pub fn queue(&self, stream: &Arc<CudaStream>) -> Result<Queue> {
        self.enter(stream)?;
        if stream.cu_stream() == self.context().per_thread_stream().cu_stream() {
            return Err(Error::PerThreadStream);
        }
        let scratch = above_stdio(|| stream.alloc_zeros(SCRATCH_BYTES / size_of::<u64>()))?;
        let (scratch_address, _) = scratch.device_ptr(stream);
        Ok(Queue { gpu: self.clone(), scratch, scratch_address })
    }
}

/// The arguments that reduce and scan share.
#[derive(Clone, Copy)]
pub(crate) struct Call {
    pub(crate) data_type: DataType,
    pub(crate) op: Op,
    pub(crate) input: u64,
    pub(crate) output: u64,
    pub(crate) count: usize,
}

impl Queue {
    /// The stream on which the calls are ordered.
    pub fn stream(&self) -> &Arc<CudaStream> {
        self.scratch.stream()
    }

    /// [`reduce`](Self::reduce) of `count` elements at `input` into one at `output`.
    ///
    /// # Safety
    ///
    /// Until the stream has done the work, both stay allocated, nothing else writes to either, and
    /// nothing else reads the output.
    ///
    /// # Errors
    ///
    /// If a buffer fails [`Gpu::check_span`] or is not aligned to its elements, the operator
    /// doesn't apply, or the kernel cannot be loaded or launched.
    pub unsafe fn reduce_raw(
        &mut self,
        data_type: DataType,
        op: Op,
        input: u64,
        output: u64,
        count: usize,
    ) -> Result<()> {
        self.check_buffer("input", input, data_type, count)?;
        self.check_buffer("output", output, data_type, 1)?;
        // SAFETY: the buffers are checked, and the caller keeps them.
        unsafe { self.enqueue_reduce(Call { data_type, op, input, output, count }) }
    }

    /// [`scan`](Self::scan) of `count` elements from `input` to `output`, which may be the same.
    ///
    /// # Safety
    ///
    /// As for [`reduce_raw`](Self::reduce_raw).
    ///
    /// # Errors
    ///
    /// As for [`reduce_raw`](Self::reduce_raw), and if the buffers overlap in part.
    pub unsafe fn scan_raw(
        &mut self,
        scan: Scan,
        data_type: DataType,
        op: Op,
        input: u64,
        output: u64,
        count: usize,
    ) -> Result<()> {
        self.check_buffer("input", input, data_type, count)?;
        self.check_buffer("output", output, data_type, count)?;
        check_overlap(input, output, count * data_type.size())?;
        // SAFETY: the buffers are checked, and the caller keeps them.
        unsafe { self.enqueue_scan(scan, Call { data_type, op, input, output, count }) }
    }

    pub(crate) fn check_buffer(
        &self,
        name: &'static str,
        ptr: u64,
        of: DataType,
        count: usize,
    ) -> Result<()> {
        self.gpu.check_span(name, ptr, count.saturating_mul(of.size()))?;
        check_alignment(name, ptr, of.size())
    }

    /// # Safety
    ///
    /// The buffers are device memory for the call's elements until the work is done.
    pub(crate) unsafe fn enqueue_reduce(&self, call: Call) -> Result<()> {
        let function = self.gpu.module(self.program(Family::Reduce, call)?)?.kernel(0);
        let blocks = reduce_blocks(call.count * call.data_type.size());
        // SAFETY: the stream orders all uses of the scratch, and the caller vouches for the rest.
        unsafe { function.launch(self.stream(), blocks, REDUCE_THREADS, &self.params(call)) }
    }

    /// # Safety
    ///
    /// As for `enqueue_reduce`, and the buffers are apart or the same.
    pub(crate) unsafe fn enqueue_scan(&mut self, scan: Scan, call: Call) -> Result<()> {
        let function = self.gpu.module(self.program(Family::Scan, call)?)?.kernel(scan as usize);
        let size = call.data_type.size();
        scan_launches(call.count, size).try_for_each(|launch| {
            let offset = (launch.preceding * size) as u64;
            let params = Params {
                input: call.input + offset,
                output: call.output + offset,
                count: launch.count as u64,
                preceding: launch.preceding as u64,
                ..self.params(call)
            };
            // SAFETY: as for a reduce, and the exclusive borrow keeps these launches together.
            unsafe { function.launch(self.stream(), launch.tiles, SCAN_THREADS, &params) }
        })
    }

    /// Checks that the operator applies, and makes the context current.
    fn program(&self, family: Family, call: Call) -> Result<Program> {
        Kernel::new(call.data_type, call.op, 1)?;
        self.gpu.enter(self.stream())?;
        Ok(Program::new(family, call.data_type, call.op))
    }

    fn params(&self, call: Call) -> Params {
        Params {
            input: call.input,
            output: call.output,
            count: call.count as u64,
            preceding: 0,
            scratch: self.scratch_address,
            factor: factor(call.op),
            identity: call.op.identity_bits(call.data_type),
        }
    }
}

/// `Params` of `scratch.cuh`.
#[repr(C)]
struct Params {
    input: u64,
    output: u64,
    count: u64,
    preceding: u64,
    scratch: u64,
    factor: f64,
    identity: u64,
}

#[cfg(test)]
mod gpu_tests {
    use super::*;

    #[test]
    #[ignore = "needs a GPU: cargo xtask gpu"]
    fn a_scan_ignores_what_was_posted_a_whole_cycle_of_tags_ago() {
        const LONG: usize = 1 << 24;
        let gpu = Gpu::open(0).unwrap();
        let stream = gpu.context().default_stream();
        let mut queue = gpu.queue(&stream).unwrap();
        let mut scan_as_number = |number: u32, value: u32, count: usize| {
            let tickets = u64::from(number.wrapping_sub(1)) << 32;
            stream.memcpy_htod(&[tickets], &mut queue.scratch.slice_mut(..1)).unwrap();
            let mut data = stream.clone_htod(&vec![value; count]).unwrap();
            queue.scan_in_place(Scan::Inclusive, Op::Sum, &mut data).unwrap();
            let sums = stream.clone_dtoh(&data).unwrap();
            assert!(sums.into_iter().eq((1..=count as u32).map(|n| n * value)), "scan {number}");
        };
        scan_as_number(1, 3, LONG);
        scan_as_number(1 << 30, 5, 1);
        scan_as_number(1, 7, LONG);
        // Renewing the tags spares those of the scan that does it, even as they wrap.
        scan_as_number(0, 11, LONG);
    }
}
