//! The collectives on device memory.

use rankwise_executor::{Buffers, Call, DeviceBuffers};
use rankwise_gpu::cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut};

use crate::Collective::{self, *};
use crate::{CallError, Communicator, Element, Error, Op, Pod, Result};

/// A communicator's collectives on device memory, in the order of one stream.
///
/// Each takes the arguments of its namesake on [`Communicator`], with cudarc's slices or views as
/// buffers, and returns once its work is enqueued. All ranks must make such a call on devices.
///
/// The first one waits for all ranks, and ties the communicator to the stream's context. Where ranks
/// share a context, as threads on one GPU do, each waits until its peers have made the call too.
///
/// A failure lets the stream go on, with the output unspecified. It shows on the [`Pending`] and
/// on each later call of the communicator.
///
/// ```no_run
/// use rankwise::{Communicator, Op, gpu::Gpu};
///
/// let comm = Communicator::from_env()?;
/// let stream = Gpu::open(0)?.context().new_stream()?;
/// let mut gradients = stream.clone_htod(&[comm.rank() as f32; 1000])?;
/// let pending = comm.on(&stream).all_reduce(&mut gradients, Op::Avg)?;
/// let averages = stream.clone_dtoh(&gradients)?;
/// pending.wait()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct OnStream<'a> {
    comm: &'a Communicator,
    stream: &'a CudaStream,
}

/// A call that has been given to a stream. Dropping this doesn't affect the call.
#[derive(Clone, Debug)]
pub struct Pending {
    rank: usize,
    collective: Collective,
    call: rankwise_executor::Pending,
}

impl Communicator {
    /// The collectives on device memory, in the order of `stream`.
    pub fn on<'a>(&'a self, stream: &'a CudaStream) -> OnStream<'a> {
        OnStream { comm: self, stream }
    }
}

impl Pending {
    /// Whether the call has succeeded by now.
    pub fn test(&self) -> Result<bool> {
        self.call.test().map_err(failed(self.rank, self.collective))
    }

    /// Waits until the call has succeeded or failed.
    pub fn wait(&self) -> Result<()> {
        self.call.wait().map_err(failed(self.rank, self.collective))
    }
}

fn failed(rank: usize, collective: Collective) -> impl FnOnce(CallError) -> Error {
    move |cause| Error::Call { rank, collective, cause }
}

/// Writes a method for each line. `$buffers` stands for those that come first.
macro_rules! calls {
    ($buffers:ident; $($name:ident<$bound:ident>($($buffer:ident),+; $($argument:ident: $type:ty),*) $call:expr;)*) => {$(
        calls!(@ $buffers, $name, $bound, [$($buffer)+], [$($argument: $type),*], $call);
    )*};
    (@ $buffers:ident, $name:ident, $bound:ident, [$both:ident], [$($rest:tt)*], $call:expr) => {
        #[doc = concat!("[`Communicator::", stringify!($name), "`] in the stream's order.")]
        pub fn $name<T: $bound>(&self, $both: &mut impl DevicePtrMut<T>, $($rest)*) -> Result<Pending> {
            let mut borrowed = DeviceBuffers::in_place(self.stream, $both);
            let $buffers = borrowed.lend();
            self.enqueue($call)
        }
    };
    (@ $buffers:ident, $name:ident, $bound:ident, [$input:ident $output:ident], [$($rest:tt)*], $call:expr) => {
        #[doc = concat!("[`Communicator::", stringify!($name), "`] in the stream's order.")]
        pub fn $name<T: $bound>(
            &self,
            $input: &impl DevicePtr<T>,
            $output: &mut impl DevicePtrMut<T>,
            $($rest)*
        ) -> Result<Pending> {
            let mut borrowed = DeviceBuffers::apart(self.stream, $input, $output);
            let $buffers = borrowed.lend();
            self.enqueue($call)
        }
    };
}

impl OnStream<'_> {
    calls! {
        it;
        all_reduce<Element>(buffer; op: Op) Call::reducing(AllReduce, op, it);
        all_reduce_into<Element>(input, output; op: Op) Call::reducing(AllReduce, op, it);
        reduce<Element>(buffer; op: Op, root: usize) Call::reducing(Reduce, op, it).with_root(root);
        reduce_into<Element>(input, output; op: Op, root: usize)
            Call::reducing(Reduce, op, it).with_root(root);
        broadcast<Pod>(buffer; root: usize) Call::moving(Broadcast, it).with_root(root);
        broadcast_into<Pod>(input, output; root: usize) Call::moving(Broadcast, it).with_root(root);
        scan<Element>(buffer; op: Op) Call::reducing(Scan, op, it);
        scan_into<Element>(input, output; op: Op) Call::reducing(Scan, op, it);
        exclusive_scan<Element>(buffer; op: Op) Call::reducing(ExclusiveScan, op, it);
        exclusive_scan_into<Element>(input, output; op: Op) Call::reducing(ExclusiveScan, op, it);

        all_gather<Pod>(input, output;) Call::moving(AllGather, it);
        all_gather_in_place<Pod>(buffer;) Call::moving(AllGather, it);
        reduce_scatter<Element>(input, output; op: Op) Call::reducing(ReduceScatter, op, it);
        reduce_scatter_in_place<Element>(buffer; op: Op) Call::reducing(ReduceScatter, op, it);
        all_to_all<Pod>(input, output;) Call::moving(AllToAll, it);
        all_to_all_in_place<Pod>(buffer;) Call::moving(AllToAll, it);
        gather<Pod>(input, output; root: usize) Call::moving(Gather, it).with_root(root);
        gather_in_place<Pod>(buffer; root: usize) Call::moving(Gather, it).with_root(root);
        scatter<Pod>(input, output; root: usize) Call::moving(Scatter, it).with_root(root);
        scatter_in_place<Pod>(buffer; root: usize) Call::moving(Scatter, it).with_root(root);

        all_gather_v<Pod>(input, output; counts: &[usize])
            Call::moving(AllGather, it).with_counts(counts);
        all_gather_v_in_place<Pod>(buffer; counts: &[usize])
            Call::moving(AllGather, it).with_counts(counts);
        reduce_scatter_v<Element>(input, output; counts: &[usize], op: Op)
            Call::reducing(ReduceScatter, op, it).with_counts(counts);
        reduce_scatter_v_in_place<Element>(buffer; counts: &[usize], op: Op)
            Call::reducing(ReduceScatter, op, it).with_counts(counts);
        all_to_all_v_in_place<Pod>(buffer; counts: &[usize])
            Call::moving(AllToAll, it).with_counts(counts);
        gather_v<Pod>(input, output; counts: &[usize], root: usize)
            Call::moving(Gather, it).with_counts(counts).with_root(root);
        gather_v_in_place<Pod>(buffer; counts: &[usize], root: usize)
            Call::moving(Gather, it).with_counts(counts).with_root(root);
        scatter_v<Pod>(input, output; counts: &[usize], root: usize)
            Call::moving(Scatter, it).with_counts(counts).with_root(root);
        scatter_v_in_place<Pod>(buffer; counts: &[usize], root: usize)
            Call::moving(Scatter, it).with_counts(counts).with_root(root);
    }

    /// [`Communicator::all_to_all_v`] in the stream's order.
    pub fn all_to_all_v<T: Pod>(
        &self,
        input: &impl DevicePtr<T>,
        send_counts: &[usize],
        output: &mut impl DevicePtrMut<T>,
        receive_counts: &[usize],
    ) -> Result<Pending> {
        let mut borrowed = DeviceBuffers::apart(self.stream, input, output);
        let call = Call::moving(AllToAll, borrowed.lend());
        self.enqueue(call.with_pair_counts(send_counts, receive_counts))
    }

    /// Holds the stream until all ranks' streams have reached their barriers.
    pub fn barrier(&self) -> Result<Pending> {
        self.enqueue(Call::moving::<u8>(Barrier, Buffers::InPlace(&mut [])))
    }

    fn enqueue(&self, mut call: Call) -> Result<Pending> {
        let (rank, collective) = (self.comm.rank(), call.collective());
        let call = self.comm.executor().enqueue(&mut call, self.stream);
        Ok(Pending { rank, collective, call: call.map_err(failed(rank, collective))? })
    }
}
