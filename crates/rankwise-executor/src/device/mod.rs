//! What an executor keeps on a GPU: what CUDA adds to [`stream`](crate::stream).

mod neighbours;
mod stream;

use rankwise_gpu::cudarc::driver::{CudaEvent, CudaStream, sys};
use rankwise_gpu::{FaultWatch, Gpu, Memory, PeerAccessTest};
use rankwise_platform::ForkGuard;
use rankwise_schedule::Collective;

pub(crate) use self::neighbours::Neighbours;
use self::stream::GpuStream;
pub(crate) use self::stream::PinnedCounters;
use crate::cache::{Cache, Key, PlanId};
use crate::call::Checked;
use crate::engine::BoundCall;
use crate::error::{Error, Result};
use crate::selector::Selector;
use crate::stream::{Enqueuer, Pending, SLOTS, Slots, Watchdog, needs_forms, received_forms};

/// An executor's means to use a GPU, and the one that it has come to use.
#[derive(Default)]
pub(crate) struct Devices {
    pub(crate) settings: Option<Settings>,
    pub(crate) watchdog: Watchdog,
    /// A forked child has neither the context nor the threads.
    pub(crate) in_use: Option<ForkGuard<Box<Device>>>,
    /// Has this rank announce another nonce than it has written.
    #[cfg(test)]
    pub(crate) spoils_nonce: bool,
}

impl Devices {
    #[inline]
    pub(crate) fn failure(&self) -> Option<&Error> {
        self.in_use.as_ref()?.enqueuer.failure()
    }

    /// Waits for the calls, and frees what they have used.
    pub(crate) fn close(mut self) -> Result<()> {
        if let Some(device) = &mut self.in_use {
            device.enqueuer.wait();
        }
        self.failure().cloned().map_or(Ok(()), Err)
    }

    pub(crate) fn device(&mut self) -> &mut Device {
        self.in_use.as_mut().expect("it has been set up")
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Settings {
    pub(crate) lane: u32,
    pub(crate) peer_access: bool,
}

/// All that a rank keeps for its calls on one GPU.
pub(crate) struct Device {
    pub(crate) enqueuer: Enqueuer,
    /// Marks the end of the latest call in its stream.
    pub(crate) last_call: CudaEvent,
    pub(crate) _faults: FaultWatch,
    pub(crate) neighbours: Neighbours,
    /// Kept, since freeing its memory would wait for the whole context.
    pub(crate) _access_test: PeerAccessTest,
    pub(crate) pinned: Vec<Memory>,
    pub(crate) scratch: Option<Memory>,
    pub(crate) gpu: Gpu,
    pub(crate) selector: Selector,
    pub(crate) cache: Cache,
}

impl Device {
    /// Selects the call's plan, and readies what a stream needs for it.
    pub(crate) fn prepare(&mut self, call: &Checked, rank: usize) -> Result<PlanId> {
        let key = Key::of(call);
        let plan = self.cache.select(&self.selector, call, rank)?;
        let cached = &mut self.cache[plan];
        if needs_forms(&call.kernel) && cached.received_forms.is_empty() {
            // What a rank sends doesn't depend on whether it works in place.
            let (_, senders) = self.selector.plans(&key.query(), cached.plan.peers(), false)?;
            cached.received_forms = received_forms(&cached.plan, rank, &senders);
        }
        self.gpu.prepare_fold(&call.kernel)?;
        Ok(plan)
    }

    /// # Safety
    /// The call has been prepared, and its buffers are this GPU's until `stream` has passed it.
    pub(crate) unsafe fn enqueue(
        &mut self,
        plan: PlanId,
        call: &Checked,
        rank: usize,
        stream: &CudaStream,
    ) -> Result<Pending> {
        let model = self.selector.model();
        let context = self.gpu.context();
        let cached = &mut self.cache[plan];
        let ring = SLOTS * model.slot_size;
        let last_call = &self.last_call;
        cached.bind(call, rank, model.topology.size());
        for &peer in cached.plan.peers() {
            if !self.enqueuer.reaches(peer) {
                let both = Memory::pinned(context, 2 * ring)?;
                let slots =
                    Slots { send: both.part(0, ring), receive: both.part(1, ring), staged: true };
                // SAFETY: the memory is kept until the device's drop has waited for the streams.
                unsafe { self.enqueuer.connect(peer, slots) };
                self.pinned.push(both);
            }
        }
        let needed = cached.scratch_size(cached.plan.window());
        let scratch = match &self.scratch {
            Some(scratch) if scratch.span().len >= needed => scratch.span(),
            _ => {
                last_call.synchronize()?;
                self.scratch = None;
                let larger = Memory::on_device(context, needed.next_power_of_two())?;
                self.scratch.insert(larger).span()
            }
        };

        // Calls share slots and scratch, whatever their streams.
        stream.wait(last_call)?;
        let mut queue = GpuStream { gpu: &self.gpu, stream };
        let epilogue = |queue: &mut GpuStream| match (call.collective, rank) {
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
            let bound = BoundCall::new(call, scratch.ptr);
            self.enqueuer.enqueue(call.collective, &bound, cached, &mut queue, epilogue)
        };
        last_call.record(stream)?;
        pending
    }
}

/// The calls end, the streams pass them, and only then the memory goes.
impl Drop for Device {
    fn drop(&mut self) {
        let lane = self.enqueuer.finish();
        // Not through cudarc, which would give an error that it keeps instead of waiting.
        // SAFETY: the event keeps its context alive. The wait fails only where nothing runs any more.
        unsafe {
            sys::cuCtxSetCurrent(self.last_call.context().cu_ctx());
            sys::cuEventSynchronize(self.last_call.cu_event());
        }
        self.neighbours.unmap(lane);
    }
}
