//! Collectives on device pointers, in the order of a raw CUDA stream.
//!
//! ```no_run
//! use rankwise::raw::{Span, device};
//! use rankwise::{Arguments, Collective, Communicator, DataType, Op, gpu::Gpu};
//!
//! # fn from_the_framework() -> (Span, device::CUstream) { unimplemented!() }
//! let comm = Communicator::from_env()?;
//! let gpu = Gpu::open(0)?;
//! let (gradients, stream) = from_the_framework();
//! let average = Arguments::reducing(Collective::AllReduce, DataType::F32, Op::Avg);
//! // SAFETY: the framework orders the memory's other uses on the same stream.
//! let request = unsafe { device::enqueue(&comm, &average, None, gradients, &gpu, stream)? };
//! request.wait();
//! request.outcome()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

use rankwise_executor::{self as executor, Call, Executor, check_outside_operator};
use rankwise_gpu::Gpu;
pub use rankwise_gpu::cudarc::driver::sys::CUstream;
use rankwise_transport::Span;

use crate::request::raw::Request;
use crate::{Arguments, CallError, Collective, Communicator, Result};

/// [`OnStream::run`](crate::OnStream::run) on pointers. Without an `input` it works in place.
///
/// It returns once the work is enqueued, and `arguments` may go then. A buffer that doesn't lie in
/// one allocation of the GPU is refused. A request that has failed is over when its stream has been
/// released, and the stream may still use the buffers after that.
///
/// Streams may be waiting for the thread that runs a [callback](Request::on_completion). So a
/// callback must not call CUDA, or this function.
///
/// # Safety
/// `stream` is a live stream of the context of `gpu`, or a default stream. The buffers don't overlap.
/// Until the stream has passed the call they stay allocated, and nothing else changes either or reads
/// the output. That holds after an error too, unless it is a refusal of the arguments.
pub unsafe fn enqueue(
    comm: &Communicator,
    arguments: &Arguments,
    input: Option<Span>,
    output: Span,
    gpu: &Gpu,
    stream: CUstream,
) -> Result<Request> {
    // SAFETY: the contracts are the same, and a borrowed stream is not destroyed.
    submit(comm, arguments.collective, |executor| unsafe {
        let call = arguments.complete(Call::raw(arguments.collective, input, output))?;
        executor.enqueue_raw(&call, &gpu.context().wrap_borrowed_stream(stream))
    })
}

/// Runs `enqueue` in its place among the communicator's collectives.
pub(crate) fn submit(
    comm: &Communicator,
    collective: Collective,
    enqueue: impl FnOnce(&mut Executor) -> std::result::Result<executor::Pending, CallError>,
) -> Result<Request> {
    let health = comm.health();
    health.check_usable()?;
    check_outside_operator().map_err(|cause| health.call_failed(collective, cause))?;
    let mut executor = comm.queue().turn();
    let outcome = enqueue(&mut executor);
    let has_failed = executor.has_failed();
    drop(executor);
    match outcome {
        Ok(pending) => Ok(Request::of_stream(health, pending, collective)),
        Err(cause) if has_failed => Err(health.call_broke(collective, cause)),
        Err(cause) => Err(health.call_failed(collective, cause)),
    }
}
