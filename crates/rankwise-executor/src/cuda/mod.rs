//! Calls on device memory: what CUDA adds to [`stream`](crate::stream).

mod buffers;
mod memory;
mod queue;
mod setup;

use std::sync::Arc;

use rankwise_gpu::Gpu;
use rankwise_gpu::cudarc::driver::{CudaEvent, CudaStream, sys};
use rankwise_schedule::Collective;

pub use self::buffers::{DeviceBuffers, DeviceLoan};
use self::memory::Memory;
use self::queue::Queue;
use crate::cache::{Cache, Key, Prepared};
use crate::call::Checked;
use crate::job::Job;
use crate::stream::{self, Relay, SLOTS, Slots};
use crate::{Call, Error, Event, Executor, Pending, Result, Selector};

/// An executor's means to use a GPU, and the one that it has come to use.
#[derive(Default)]
pub(crate) struct Devices {
    wiring: Option<Wiring>,
    in_use: Option<Box<Device>>,
}

impl Devices {
    #[inline]
    pub(crate) fn failure(&self) -> Option<&Error> {
        self.in_use.as_ref()?.relay.failure()
    }

    fn device(&mut self) -> &mut Device {
        self.in_use.as_mut().expect("it has been set up")
    }
}

#[derive(Clone, Copy)]
struct Wiring {
    lane: u32,
    shares_memory: bool,
}

/// All that a rank keeps for its calls on one GPU.
struct Device {
    /// The first three drop in this order: the calls end, the streams pass them, the memory goes.
    relay: Relay,
    last_call: LastCall,
    memory: Vec<Arc<Memory>>,
    scratch: Option<Memory>,
    gpu: Gpu,
    selector: Selector,
    cache: Cache,
    shares_context: bool,
}

/// Marks the end of the latest call in its stream. Dropping it waits for that.
struct LastCall {
    event: Option<CudaEvent>,
    process: u32,
}

impl Executor {
    /// Allows [`enqueue`](Self::enqueue), which will use the endpoint's lane number `lane`.
    /// `shares_memory` says whether ranks of a host are linked by shared memory, and so may read one
    /// another's device memory. All ranks must pass the same.
    pub fn allowing_devices(mut self, lane: u32, shares_memory: bool) -> Self {
        self.devices.wiring = Some(Wiring { lane, shares_memory });
        self
    }

    /// Checks a call on [`DeviceBuffers`], and gives all its work to `stream`.
    ///
    /// The first call waits for all ranks, and fixes the GPU. Later ones return at once, unless
    /// another rank shares this one's CUDA context. A failure lets the stream go on, with the
    /// output unspecified, and shows on the [`Pending`] and on each later call.
    pub fn enqueue(&mut self, call: &mut Call, stream: &CudaStream) -> Result<Pending> {
        self.check_health()?;
        let wiring = self
            .devices
            .wiring
            .ok_or_else(|| Error::argument("stream", "needs `allowing_devices`"))?;
        if call.stream.is_some_and(|it| it != stream.cu_stream().addr()) {
            return Err(Error::argument("stream", "is not that of the buffers"));
        }
        let gpu = self.gpu_of(stream)?;
        let mut checked = call.check(self.rank, self.size())?;
        if checked.kernel.is_user_op() {
            return Err(Error::argument("op", "is a user's, which runs only on the host"));
        }
        for (name, span) in call.spans() {
            gpu.check_span(name, span.ptr.addr() as u64, span.len)?;
        }
        checked.signature.number = self.calls + 1;
        self.engine.audience.tell(|| Event::entered(&checked, true));
        // SAFETY: the buffers have been checked, and cudarc orders their later uses on the stream.
        let outcome = unsafe { self.enqueue_checked(checked, gpu, wiring, stream) };
        self.engine.audience.tell(|| Event::Left(outcome.as_ref().err()));
        outcome
    }

    /// # Safety
    /// The call's buffers are those of `gpu` until `stream` has passed it.
    unsafe fn enqueue_checked(
        &mut self,
        checked: Checked,
        gpu: Gpu,
        wiring: Wiring,
        stream: &CudaStream,
    ) -> Result<Pending> {
        if self.devices.in_use.is_none() {
            let device = self.set_up_device(gpu, wiring, checked.signature.number);
            self.devices.in_use = Some(Box::new(device.map_err(|error| self.fail(error))?));
        }
        let device = self.devices.device();
        let is_direct = device.prepare(&checked, self.rank)?;
        self.engine.audience.tell(|| Event::Planned(&device.cache.current().template));
        self.calls += 1;
        self.board.post(checked.signature);

        let lengths = match checked.counts_to_relay(is_direct) {
            Some(counts) => self.learn_lengths(&checked, counts)?,
            None => Vec::new(),
        };
        let device = self.devices.device();
        // SAFETY: the call has been prepared, and the caller vouches for the buffers.
        let pending =
            unsafe { device.enqueue(&Checked { relayed: &lengths, ..checked }, self.rank, stream) };
        let note = |pending: &Pending| self.board.complete_with(self.calls, pending.clone());
        pending.inspect(note).map_err(|error| {
            self.devices.device().relay.fail(error.clone());
            self.fail(error)
        })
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

impl Device {
    fn new(
        gpu: Gpu,
        relay: Relay,
        memory: Vec<Arc<Memory>>,
        selector: Selector,
        shares_context: bool,
    ) -> Result<Self> {
        let last_call =
            LastCall { event: Some(gpu.context().new_event(None)?), process: std::process::id() };
        let (scratch, cache) = Default::default();
        Ok(Self { relay, last_call, memory, scratch, gpu, selector, cache, shares_context })
    }

    /// Makes the call's plan the cache's current one, and returns whether it is direct.
    fn prepare(&mut self, call: &Checked, rank: usize) -> Result<bool> {
        let key = Key::of(call);
        let plan = || Prepared::select(&self.selector, key, rank);
        let prepared = self.cache.get_or_make(key, call.signature.number, plan)?;
        if stream::needs_forms(&call.kernel) && prepared.received_forms.is_empty() {
            // What a rank sends doesn't depend on whether it works in place.
            let (_, senders) = self.selector.plans(&key.query(), prepared.plan.peers(), false)?;
            prepared.received_forms = stream::received_forms(&prepared.plan, rank, &senders);
        }
        self.gpu.prepare_fold(&call.kernel)?;
        Ok(prepared.plan.outline().is_direct())
    }

    /// # Safety
    /// The call has been prepared, and its buffers are this GPU's until `stream` has passed it.
    unsafe fn enqueue(
        &mut self,
        call: &Checked,
        rank: usize,
        stream: &CudaStream,
    ) -> Result<Pending> {
        let (model, context) = (self.selector.model(), self.gpu.context());
        let (prepared, ring) = (self.cache.current(), SLOTS * model.slot_size);
        let last_call = self.last_call.event.as_ref().expect("it isn't dropped");
        prepared.bind(call, (rank, model.topology.size()), model.slot_size);
        for &peer in prepared.plan.peers() {
            if !self.relay.reaches(peer) {
                let both = Memory::pinned(context, 2 * ring)?;
                let slots =
                    Slots { outbox: both.part(0, ring), inbox: both.part(1, ring), staged: true };
                // SAFETY: the memory is kept, and dropped last.
                unsafe { self.relay.connect(peer, slots) };
                self.memory.push(Arc::new(both));
            }
        }
        let scratch = match &self.scratch {
            Some(scratch) if scratch.span().len >= prepared.scratch_size() => scratch.span(),
            _ => {
                last_call.synchronize()?;
                self.scratch = None;
                let larger =
                    Memory::on_device(context, prepared.scratch_size().next_power_of_two())?;
                self.scratch.insert(larger).span()
            }
        };

        // Calls share slots and scratch, whatever their streams.
        stream.wait(last_call)?;
        let mut queue = Queue { gpu: &self.gpu, stream, waits_on_host: self.shares_context };
        let epilogue = |queue: &mut Queue| match (call.collective, rank) {
            (Collective::ExclusiveScan, 0) => {
                let identity = &call.identity().unwrap_or_default();
                // SAFETY: the output has that many elements.
                unsafe { queue.fill(call.output, identity, call.even_len().unwrap_or(0)) }
            }
            _ => Ok(()),
        };
        // SAFETY: the plan is bound and connected, the stream waits for the last call, and the
        // caller vouches for the buffers.
        let pending = unsafe {
            self.relay.enqueue(&Job::new(call, scratch.ptr), prepared, &mut queue, epilogue)
        };
        last_call.record(stream)?;
        pending
    }
}

impl Drop for LastCall {
    fn drop(&mut self) {
        match self.event.take() {
            Some(event) if self.process == std::process::id() => _ = event.synchronize(),
            // A forked child has no context.
            inherited => std::mem::forget(inherited),
        }
    }
}
