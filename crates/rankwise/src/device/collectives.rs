//! [`OnStream`]'s collectives.

use rankwise_executor::{Call, DeviceBuffers};
use rankwise_gpu::cudarc::driver::{DevicePtr, DevicePtrMut};

use super::{OnStream, Pending};
use crate::Collective::*;
#[cfg(doc)]
use crate::Communicator;
use crate::{Arguments, Element, Op, Pod, Result};

impl OnStream<'_> {
    /// [`Communicator::all_reduce`] in the stream's order.
    pub fn all_reduce<T: Element>(
        &self,
        buffer: &mut impl DevicePtrMut<T>,
        op: Op,
    ) -> Result<Pending> {
        let buffers = DeviceBuffers::in_place(self.stream, buffer);
        self.enqueue(Call::reducing(AllReduce, op, buffers.lend()), buffers)
    }

    /// [`Communicator::all_reduce_into`] in the stream's order.
    pub fn all_reduce_into<T: Element>(
        &self,
        input: &impl DevicePtr<T>,
        output: &mut impl DevicePtrMut<T>,
        op: Op,
    ) -> Result<Pending> {
        let buffers = DeviceBuffers::apart(self.stream, input, output);
        self.enqueue(Call::reducing(AllReduce, op, buffers.lend()), buffers)
    }

    /// [`Communicator::reduce`] in the stream's order.
    pub fn reduce<T: Element>(
        &self,
        buffer: &mut impl DevicePtrMut<T>,
        op: Op,
        root: usize,
    ) -> Result<Pending> {
        let buffers = DeviceBuffers::in_place(self.stream, buffer);
        self.enqueue(Call::reducing(Reduce, op, buffers.lend()).with_root(root), buffers)
    }

    /// [`Communicator::reduce_into`] in the stream's order.
    pub fn reduce_into<T: Element>(
        &self,
        input: &impl DevicePtr<T>,
        output: &mut impl DevicePtrMut<T>,
        op: Op,
        root: usize,
    ) -> Result<Pending> {
        let buffers = DeviceBuffers::apart(self.stream, input, output);
        self.enqueue(Call::reducing(Reduce, op, buffers.lend()).with_root(root), buffers)
    }

    /// [`Communicator::broadcast`] in the stream's order.
    pub fn broadcast<T: Pod>(
        &self,
        buffer: &mut impl DevicePtrMut<T>,
        root: usize,
    ) -> Result<Pending> {
        let buffers = DeviceBuffers::in_place(self.stream, buffer);
        self.enqueue(Call::moving(Broadcast, buffers.lend()).with_root(root), buffers)
    }

    /// [`Communicator::broadcast_into`] in the stream's order.
    pub fn broadcast_into<T: Pod>(
        &self,
        input: &impl DevicePtr<T>,
        output: &mut impl DevicePtrMut<T>,
        root: usize,
    ) -> Result<Pending> {
        let buffers = DeviceBuffers::apart(self.stream, input, output);
        self.enqueue(Call::moving(Broadcast, buffers.lend()).with_root(root), buffers)
    }

    /// [`Communicator::scan`] in the stream's order.
    pub fn scan<T: Element>(&self, buffer: &mut impl DevicePtrMut<T>, op: Op) -> Result<Pending> {
        let buffers = DeviceBuffers::in_place(self.stream, buffer);
        self.enqueue(Call::reducing(Scan, op, buffers.lend()), buffers)
    }

    /// [`Communicator::scan_into`] in the stream's order.
    pub fn scan_into<T: Element>(
        &self,
        input: &impl DevicePtr<T>,
        output: &mut impl DevicePtrMut<T>,
        op: Op,
    ) -> Result<Pending> {
        let buffers = DeviceBuffers::apart(self.stream, input, output);
        self.enqueue(Call::reducing(Scan, op, buffers.lend()), buffers)
    }

    /// [`Communicator::exclusive_scan`] in the stream's order.
    pub fn exclusive_scan<T: Element>(
        &self,
        buffer: &mut impl DevicePtrMut<T>,
        op: Op,
    ) -> Result<Pending> {
        let buffers = DeviceBuffers::in_place(self.stream, buffer);
        self.enqueue(Call::reducing(ExclusiveScan, op, buffers.lend()), buffers)
    }

    /// [`Communicator::exclusive_scan_into`] in the stream's order.
    pub fn exclusive_scan_into<T: Element>(
        &self,
        input: &impl DevicePtr<T>,
        output: &mut impl DevicePtrMut<T>,
        op: Op,
    ) -> Result<Pending> {
        let buffers = DeviceBuffers::apart(self.stream, input, output);
        self.enqueue(Call::reducing(ExclusiveScan, op, buffers.lend()), buffers)
    }

    /// [`Communicator::all_gather`] in the stream's order.
    pub fn all_gather<T: Pod>(
        &self,
        input: &impl DevicePtr<T>,
        output: &mut impl DevicePtrMut<T>,
    ) -> Result<Pending> {
        let buffers = DeviceBuffers::apart(self.stream, input, output);
        self.enqueue(Call::moving(AllGather, buffers.lend()), buffers)
    }

    /// [`Communicator::all_gather_in_place`] in the stream's order.
    pub fn all_gather_in_place<T: Pod>(
        &self,
        buffer: &mut impl DevicePtrMut<T>,
    ) -> Result<Pending> {
        let buffers = DeviceBuffers::in_place(self.stream, buffer);
        self.enqueue(Call::moving(AllGather, buffers.lend()), buffers)
    }

    /// [`Communicator::reduce_scatter`] in the stream's order.
    pub fn reduce_scatter<T: Element>(
        &self,
        input: &impl DevicePtr<T>,
        output: &mut impl DevicePtrMut<T>,
        op: Op,
    ) -> Result<Pending> {
        let buffers = DeviceBuffers::apart(self.stream, input, output);
        self.enqueue(Call::reducing(ReduceScatter, op, buffers.lend()), buffers)
    }

    /// [`Communicator::reduce_scatter_in_place`] in the stream's order.
    pub fn reduce_scatter_in_place<T: Element>(
        &self,
        buffer: &mut impl DevicePtrMut<T>,
        op: Op,
    ) -> Result<Pending> {
        let buffers = DeviceBuffers::in_place(self.stream, buffer);
        self.enqueue(Call::reducing(ReduceScatter, op, buffers.lend()), buffers)
    }

    /// [`Communicator::all_to_all`] in the stream's order.
    pub fn all_to_all<T: Pod>(
        &self,
        input: &impl DevicePtr<T>,
        output: &mut impl DevicePtrMut<T>,
    ) -> Result<Pending> {
        let buffers = DeviceBuffers::apart(self.stream, input, output);
        self.enqueue(Call::moving(AllToAll, buffers.lend()), buffers)
    }

    /// [`Communicator::all_to_all_in_place`] in the stream's order.
    pub fn all_to_all_in_place<T: Pod>(
        &self,
        buffer: &mut impl DevicePtrMut<T>,
    ) -> Result<Pending> {
        let buffers = DeviceBuffers::in_place(self.stream, buffer);
        self.enqueue(Call::moving(AllToAll, buffers.lend()), buffers)
    }

    /// [`Communicator::gather`] in the stream's order.
    pub fn gather<T: Pod>(
        &self,
        input: &impl DevicePtr<T>,
        output: &mut impl DevicePtrMut<T>,
        root: usize,
    ) -> Result<Pending> {
        let buffers = DeviceBuffers::apart(self.stream, input, output);
        self.enqueue(Call::moving(Gather, buffers.lend()).with_root(root), buffers)
    }

    /// [`Communicator::gather_in_place`] in the stream's order.
    pub fn gather_in_place<T: Pod>(
        &self,
        buffer: &mut impl DevicePtrMut<T>,
        root: usize,
    ) -> Result<Pending> {
        let buffers = DeviceBuffers::in_place(self.stream, buffer);
        self.enqueue(Call::moving(Gather, buffers.lend()).with_root(root), buffers)
    }

    /// [`Communicator::scatter`] in the stream's order.
    pub fn scatter<T: Pod>(
        &self,
        input: &impl DevicePtr<T>,
        output: &mut impl DevicePtrMut<T>,
        root: usize,
    ) -> Result<Pending> {
        let buffers = DeviceBuffers::apart(self.stream, input, output);
        self.enqueue(Call::moving(Scatter, buffers.lend()).with_root(root), buffers)
    }

    /// [`Communicator::scatter_in_place`] in the stream's order.
    pub fn scatter_in_place<T: Pod>(
        &self,
        buffer: &mut impl DevicePtrMut<T>,
        root: usize,
    ) -> Result<Pending> {
        let buffers = DeviceBuffers::in_place(self.stream, buffer);
        self.enqueue(Call::moving(Scatter, buffers.lend()).with_root(root), buffers)
    }

    /// [`Communicator::all_gather_v`] in the stream's order.
    pub fn all_gather_v<T: Pod>(
        &self,
        input: &impl DevicePtr<T>,
        output: &mut impl DevicePtrMut<T>,
        counts: &[usize],
    ) -> Result<Pending> {
        let buffers = DeviceBuffers::apart(self.stream, input, output);
        let call = Call::moving(AllGather, buffers.lend());
        self.enqueue(call.with_counts(counts), buffers)
    }

    /// [`Communicator::all_gather_v_in_place`] in the stream's order.
    pub fn all_gather_v_in_place<T: Pod>(
        &self,
        buffer: &mut impl DevicePtrMut<T>,
        counts: &[usize],
    ) -> Result<Pending> {
        let buffers = DeviceBuffers::in_place(self.stream, buffer);
        let call = Call::moving(AllGather, buffers.lend());
        self.enqueue(call.with_counts(counts), buffers)
    }

    /// [`Communicator::reduce_scatter_v`] in the stream's order.
    pub fn reduce_scatter_v<T: Element>(
        &self,
        input: &impl DevicePtr<T>,
        output: &mut impl DevicePtrMut<T>,
        counts: &[usize],
        op: Op,
    ) -> Result<Pending> {
        let buffers = DeviceBuffers::apart(self.stream, input, output);
        let call = Call::reducing(ReduceScatter, op, buffers.lend());
        self.enqueue(call.with_counts(counts), buffers)
    }

    /// [`Communicator::reduce_scatter_v_in_place`] in the stream's order.
    pub fn reduce_scatter_v_in_place<T: Element>(
        &self,
        buffer: &mut impl DevicePtrMut<T>,
        counts: &[usize],
        op: Op,
    ) -> Result<Pending> {
        let buffers = DeviceBuffers::in_place(self.stream, buffer);
        let call = Call::reducing(ReduceScatter, op, buffers.lend());
        self.enqueue(call.with_counts(counts), buffers)
    }

    /// [`Communicator::all_to_all_v_in_place`] in the stream's order.
    pub fn all_to_all_v_in_place<T: Pod>(
        &self,
        buffer: &mut impl DevicePtrMut<T>,
        counts: &[usize],
    ) -> Result<Pending> {
        let buffers = DeviceBuffers::in_place(self.stream, buffer);
        let call = Call::moving(AllToAll, buffers.lend());
        self.enqueue(call.with_counts(counts), buffers)
    }

    /// [`Communicator::gather_v`] in the stream's order.
    pub fn gather_v<T: Pod>(
        &self,
        input: &impl DevicePtr<T>,
        output: &mut impl DevicePtrMut<T>,
        counts: &[usize],
        root: usize,
    ) -> Result<Pending> {
        let buffers = DeviceBuffers::apart(self.stream, input, output);
        let call = Call::moving(Gather, buffers.lend());
        self.enqueue(call.with_counts(counts).with_root(root), buffers)
    }

    /// [`Communicator::gather_v_in_place`] in the stream's order.
    pub fn gather_v_in_place<T: Pod>(
        &self,
        buffer: &mut impl DevicePtrMut<T>,
        counts: &[usize],
        root: usize,
    ) -> Result<Pending> {
        let buffers = DeviceBuffers::in_place(self.stream, buffer);
        let call = Call::moving(Gather, buffers.lend());
        self.enqueue(call.with_counts(counts).with_root(root), buffers)
    }

    /// [`Communicator::scatter_v`] in the stream's order.
    pub fn scatter_v<T: Pod>(
        &self,
        input: &impl DevicePtr<T>,
        output: &mut impl DevicePtrMut<T>,
        counts: &[usize],
        root: usize,
    ) -> Result<Pending> {
        let buffers = DeviceBuffers::apart(self.stream, input, output);
        let call = Call::moving(Scatter, buffers.lend());
        self.enqueue(call.with_counts(counts).with_root(root), buffers)
    }

    /// [`Communicator::scatter_v_in_place`] in the stream's order.
    pub fn scatter_v_in_place<T: Pod>(
        &self,
        buffer: &mut impl DevicePtrMut<T>,
        counts: &[usize],
        root: usize,
    ) -> Result<Pending> {
        let buffers = DeviceBuffers::in_place(self.stream, buffer);
        let call = Call::moving(Scatter, buffers.lend());
        self.enqueue(call.with_counts(counts).with_root(root), buffers)
    }

    /// [`Communicator::all_to_all_v`] in the stream's order.
    pub fn all_to_all_v<T: Pod>(
        &self,
        input: &impl DevicePtr<T>,
        send_counts: &[usize],
        output: &mut impl DevicePtrMut<T>,
        receive_counts: &[usize],
    ) -> Result<Pending> {
        let buffers = DeviceBuffers::apart(self.stream, input, output);
        let call = Call::moving(AllToAll, buffers.lend());
        self.enqueue(call.with_pair_counts(send_counts, receive_counts), buffers)
    }

    /// Holds the stream until all ranks' streams have reached their barriers.
    pub fn barrier(&self) -> Result<Pending> {
        let buffers = DeviceBuffers::<u8>::none(self.stream);
        self.enqueue(Call::moving(Barrier, buffers.lend()), buffers)
    }

    /// [`Communicator::run`] in the stream's order.
    pub fn run(
        &self,
        arguments: &Arguments,
        input: Option<&impl DevicePtr<u8>>,
        output: &mut impl DevicePtrMut<u8>,
    ) -> Result<Pending> {
        let buffers = match input {
            Some(input) => DeviceBuffers::apart(self.stream, input, output),
            None => DeviceBuffers::in_place(self.stream, output),
        };
        let call = arguments.call(buffers.lend());
        let call = call.map_err(|it| self.comm.health().call_failed(arguments.collective, it))?;
        self.enqueue(call, buffers)
    }
}
