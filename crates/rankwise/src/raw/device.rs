//! Collectives and messages on device pointers, in the order of a raw CUDA stream.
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

mod group;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ffi::c_int;
use std::sync::LazyLock;

use parking_lot::Mutex;
use rankwise_executor::Call;
use rankwise_gpu::cudarc::driver::sys;
pub use rankwise_gpu::cudarc::driver::sys::CUstream;
use rankwise_gpu::{self as gpu, DeviceHandle, Gpu};
use rankwise_transport::Span;

pub use self::group::Group;
use crate::health::Consent;
use crate::request::raw::Request;
use crate::turn::{self, Purpose};
use crate::{Arguments, Communicator, Result};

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
    turn::enqueue(comm, Some(arguments.collective), |executor| unsafe {
        let call = arguments.complete(Call::raw(arguments.collective, input, output))?;
        executor.enqueue_raw(&call, &gpu.context().wrap_borrowed_stream(stream))
    })
}

/// Does what the communicator's first call on a stream otherwise does: it waits for all ranks, and
/// ties it to the context of `gpu`. Ranks that will begin with messages among some of them call it first.
pub fn set_up(comm: &Communicator, gpu: &Gpu) -> Result<()> {
    turn::take(comm, Purpose::Gpu, |executor| executor.set_up(gpu))
}

/// Has a failed call hold its stream until `consent` is true, for a front end whose programs take a
/// stream's progress for success. [`gpu_watchdog`](crate::Config::gpu_watchdog) comes first, if it is set.
///
/// Another thread asks `consent`, from the failure on. It must be true while `comm` is closed or dropped,
/// and while a call is being enqueued. If it stays false for 30 s, or for the time limit if that is less, the
/// watchdog ends the process.
pub fn hold_failed_streams(comm: &Communicator, consent: impl Fn() -> bool + Send + 'static) {
    if comm.health().check_usable().is_ok() {
        *comm.health().consent.lock() = Some(Consent(Box::new(consent)));
    }
}

/// [`OnStream::device_handle`](crate::OnStream::device_handle).
pub fn handle(comm: &Communicator, gpu: &Gpu) -> Result<DeviceHandle> {
    turn::take(comm, Purpose::Gpu, |executor| executor.device_handle(gpu))
}

/// Lets peers in other processes read `bytes` in place, as if they were from
/// [`alloc_on`](Communicator::alloc_on). All ranks call it, each with its own. Memory that is not from
/// `cuMemAlloc` goes on being copied.
///
/// # Safety
/// They stay allocated until they are [deregistered](deregister), or all ranks have closed.
pub unsafe fn register(comm: &Communicator, bytes: Span, gpu: &Gpu) -> Result<()> {
    // SAFETY: the contracts are the same.
    turn::take(comm, Purpose::Gpu, |executor| unsafe { executor.register(gpu, bytes) })
}

/// Undoes [`register`] once the calls under way have ended. All ranks call it, with bytes that they
/// have registered together. Destroy the graphs that use them first.
pub fn deregister(comm: &Communicator, bytes: Span) -> Result<()> {
    turn::take(comm, Purpose::Gpu, |executor| executor.deregister(bytes))
}

/// The GPU of this number, in its primary context. Each is opened once and kept, since closing one
/// would change the current GPU of some thread.
pub fn open(ordinal: usize) -> gpu::Result<Gpu> {
    static GPUS: Mutex<BTreeMap<usize, Gpu>> = Mutex::new(BTreeMap::new());
    Ok(match GPUS.lock().entry(ordinal) {
        Entry::Occupied(known) => known.get().clone(),
        Entry::Vacant(place) => place.insert(Gpu::open(ordinal)?).clone(),
    })
}

/// The number of the GPU whose memory has this address.
pub fn ordinal_of(address: *const u8) -> gpu::Result<usize> {
    // It fails where there is no driver to ask.
    static DRIVER: LazyLock<gpu::Result<()>> = LazyLock::new(|| gpu::devices().map(drop));
    DRIVER.clone()?;
    let attribute = sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL;
    let mut ordinal: c_int = 0;
    // SAFETY: this attribute is an `int`, and the address is only looked up.
    unsafe {
        sys::cuPointerGetAttribute((&raw mut ordinal).cast(), attribute, address.addr() as _)
    }
    .result()?;
    Ok(ordinal as usize)
}

/// Copies `from` to `to` in the order of `stream`, and waits for that. Either may be on the host, so
/// it serves to stage a message.
///
/// # Safety
/// The stream is as for [`enqueue`]. `from` is readable, and `to` has room for it.
pub unsafe fn copy(from: Span, to: *mut u8, gpu: &Gpu, stream: CUstream) -> gpu::Result<()> {
    gpu.context().bind_to_thread()?;
    let address = |pointer: *mut u8| pointer.expose_provenance() as sys::CUdeviceptr;
    // SAFETY: the caller vouches for the memory and the stream.
    unsafe {
        if from.len > 0 {
            sys::cuMemcpyAsync(address(to), address(from.ptr), from.len, stream).result()?;
        }
        Ok(sys::cuStreamSynchronize(stream).result()?)
    }
}
