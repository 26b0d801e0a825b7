//! An executor's calls on device memory, which it checks and gives to its [`device`](crate::device).

mod buffers;
#[cfg(test)]
mod gpu_tests;
mod setup;

use std::sync::Arc;

use rankwise_gpu::Gpu;
use rankwise_gpu::cudarc::driver::{CudaStream, sys};
use rankwise_platform::ForkGuard;

pub use self::buffers::DeviceBuffers;
use crate::call::Checked;
use crate::device::Settings;
use crate::stream::{StreamFailure, Watchdog};
use crate::{Call, Error, Event, Executor, Pending, Result};

impl Executor {
    /// Allows [`enqueue`](Self::enqueue), which will use the endpoint's lane number `lane`.
    ///
    /// With `peer_access` this rank may read the device memory of others on its host, and they its
    /// own. That needs them to be linked by shared memory.
    pub fn allowing_devices(mut self, lane: u32, peer_access: bool) -> Self {
        self.devices.settings = Some(Settings { lane, peer_access });
        self
    }

    /// Has `handler` hear when the calls on streams fail or the GPU does, on the thread that finds
    /// out. A stream that waits in a call goes on only when it has returned.
    ///
    /// With `holds_streams`, a stream also waits at the end of each call until the output is known
    /// to be right. So no later work sees a wrong one before `handler` has returned.
    pub fn reporting_stream_failures(
        mut self,
        holds_streams: bool,
        handler: impl Fn(StreamFailure) + Send + Sync + 'static,
    ) -> Self {
        self.devices.watchdog = Watchdog { handler: Some(Arc::new(handler)), holds_streams };
        self
    }

    /// Checks a call on what `buffers` have [lent](DeviceBuffers::lend), and gives all its work to
    /// their stream.
    ///
    /// The first call waits for all ranks, and fixes the GPU. Later ones return at once, unless
    /// another rank is in this process. A failure lets the stream go on, with the output
    /// unspecified, and shows on the [`Pending`] and on each later call.
    pub fn enqueue<T>(&mut self, call: &Call, buffers: DeviceBuffers<T>) -> Result<Pending> {
        self.check_health()?;
        buffers.check_lent_to(call)?;
        // SAFETY: `buffers` orders the memory's later uses behind the stream when it is dropped,
        // here or by a panic.
        unsafe { self.enqueue_raw(call, buffers.stream) }
    }

    /// The same for a [raw](Call::raw) call on device memory.
    ///
    /// # Safety
    /// Whatever of the call's buffers is device memory is the call's until `stream` has passed it.
    pub unsafe fn enqueue_raw(&mut self, call: &Call, stream: &CudaStream) -> Result<Pending> {
        self.check_health()?;
        // An idle proxy would learn of it only after the call had been reported as enqueued.
        self.lane.abort_cell().check().map_err(|abort| self.fail(abort.into()))?;
        // SAFETY: the contracts are the same.
        match unsafe { self.check_and_enqueue(call, stream) } {
            Err(Error::Gpu(cause)) if cause.is_sticky() => Err(self.fail_device(Error::Gpu(cause))),
            outcome => outcome,
        }
    }

    /// # Safety
    /// As for [`enqueue_raw`](Self::enqueue_raw).
    unsafe fn check_and_enqueue(&mut self, call: &Call, stream: &CudaStream) -> Result<Pending> {
        let settings = self
            .devices
            .settings
            .ok_or_else(|| Error::argument("stream", "needs `allowing_devices`"))?;
        let gpu = self.gpu_of(stream)?;
        let mut checked = call.check(self.rank, self.size())?;
        if checked.kernel.is_user_op() {
            return Err(Error::argument("op", "is a user's, which runs only on the host"));
        }
        for (name, span) in call.spans() {
            gpu.check_span(name, span.ptr.addr() as u64, span.len)?;
        }
        checked.signature.number = self.calls + 1;
        self.engine.observer.tell(|| Event::entered(&checked, true));
        // SAFETY: the buffers have been checked, and the caller vouches for their life.
        let outcome = unsafe { self.enqueue_checked(checked, gpu, settings, stream) };
        self.engine.observer.tell(|| Event::Left(outcome.as_ref().err()));
        outcome
    }

    /// Fails the calls on streams as well as those on the host.
    fn fail_device(&mut self, error: Error) -> Error {
        if let Some(device) = &self.devices.in_use {
            device.enqueuer.abort(error.clone());
        }
        self.fail(error)
    }

    /// # Safety
    /// The call's buffers are those of `gpu` until `stream` has passed it.
    unsafe fn enqueue_checked(
        &mut self,
        checked: Checked,
        gpu: Gpu,
        settings: Settings,
        stream: &CudaStream,
    ) -> Result<Pending> {
        if self.devices.in_use.is_none() {
            let device = self.set_up_device(gpu, stream, settings, checked.signature.number);
            let device = device.map_err(|error| self.fail(error))?;
            self.devices.in_use = Some(ForkGuard::new(Box::new(device)));
        }
        let device = self.devices.device();
        let plan = device.prepare(&checked, self.rank)?;
        let is_direct = device.cache[plan].plan.outline().is_direct();
        self.engine.observer.tell(|| Event::Planned(&device.cache[plan].template));
        self.calls += 1;
        self.recorder.record(checked.signature);

        let lengths = match checked.counts_to_relay(is_direct) {
            Some(counts) => self.learn_lengths(&checked, counts)?,
            None => Vec::new(),
        };
        let device = self.devices.device();
        // SAFETY: the call has been prepared, and the caller vouches for the buffers.
        let pending = unsafe {
            device.enqueue(plan, &Checked { relayed: &lengths, ..checked }, self.rank, stream)
        };
        let pending = pending.map_err(|error| self.fail_device(error))?;
        self.recorder.complete_with(self.calls, pending.clone());
        Ok(pending)
    }

    fn gpu_of(&self, stream: &CudaStream) -> Result<Gpu> {
        let gpu = match &self.devices.in_use {
            Some(device) if device.gpu.context().cu_ctx() == stream.context().cu_ctx() => {
                device.gpu.clone()
            }
            Some(_) => {
                return Err(Error::argument(
                    "stream",
                    "is of another context than the first call's",
                ));
            }
            None => Gpu::of(stream.context())?,
        };
        if stream.capture_status()? != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE {
            return Err(Error::argument(
                "stream",
                "is being captured, and a graph can't hold a collective",
            ));
        }
        Ok(gpu)
    }
}
