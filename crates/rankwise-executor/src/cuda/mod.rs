//! An executor's calls on device memory, which it checks and gives to its [`device`](crate::device).

mod buffers;
#[cfg(test)]
mod gpu_tests;
mod placement;
mod registration;
mod setup;

use std::sync::Arc;

use rankwise_gpu::cudarc::driver::CudaStream;
use rankwise_gpu::{DeviceHandle, Gpu, SideStream};
use rankwise_platform::ForkGuard;
use rankwise_reduce::Form;
use rankwise_transport::Span;

pub use self::buffers::DeviceBuffers;
use crate::call::Checked;
use crate::device::{DeviceSettings, Engine, Target};
use crate::stream::{Mode, StreamFailure, Transfer};
use crate::{Call, Error, Event, Executor, Pending, Result};

impl Executor {
    /// Allows [`enqueue`](Self::enqueue) and the other calls on a GPU.
    pub fn allowing_devices(mut self, settings: DeviceSettings) -> Self {
        self.devices.settings = Some(settings);
        self
    }

    /// Has `handler` hear when the calls on streams fail or the GPU does, on the thread that finds
    /// out. A stream whose call has failed goes on only when the failure's `hold` is dropped.
    pub fn reporting_stream_failures(
        mut self,
        handler: impl Fn(StreamFailure) + Send + Sync + 'static,
    ) -> Self {
        self.devices.handler = Some(Arc::new(handler));
        self
    }

    /// Whether it has been [set up](Self::set_up).
    pub fn has_gpu(&self) -> bool {
        self.devices.in_use.is_some()
    }

    /// Whether it is set up to give a stream a call in many steps. The stream takes only so many before
    /// the first must have ended, and so enqueueing may wait for peers after all.
    pub fn goes_in_steps(&self) -> bool {
        self.devices.in_use.as_ref().is_some_and(|it| matches!(it.engine, Engine::Steps(_)))
    }

    /// Ties it to the context of `gpu`, unless that has been done. It waits until all ranks do the same,
    /// by this or by their first call on a stream.
    pub fn set_up(&mut self, gpu: &Gpu) -> Result<()> {
        self.check_health()?;
        // An idle proxy would learn of it only after a call had been reported as enqueued.
        self.lane.abort_cell().check().map_err(|abort| self.fail(abort.into()))?;
        let lacking = || Error::argument("stream", "needs `allowing_devices`");
        let settings = self.devices.settings.ok_or_else(lacking)?;
        match &self.devices.in_use {
            Some(device) if device.gpu.context().cu_ctx() == gpu.context().cu_ctx() => {}
            Some(_) => return Err(other_context()),
            None => {
                let device = self.set_up_device(gpu, settings).map_err(|error| self.fail(error))?;
                self.devices.in_use = Some(ForkGuard::new(Box::new(device)));
            }
        }
        Ok(())
    }

    /// What a user's kernel needs for collectives of its own. It may [set up](Self::set_up).
    pub fn device_handle(&mut self, gpu: &Gpu) -> Result<DeviceHandle> {
        self.set_up(gpu)?;
        match &self.devices.device().engine {
            Engine::Kernel(launcher) => Ok(launcher.handle()),
            Engine::Steps(_) => Err(Error::argument(
                "stream",
                "is on a GPU whose kernels can't wait for the other ranks': that needs one host, \
                 peer access, and no two contexts on one GPU; see RANKWISE_GPU_PLAN_KERNEL",
            )),
        }
    }

    /// A stream of its own, for calls that can't go on their callers'. It may [set up](Self::set_up).
    pub fn side_stream(&mut self, gpu: &Gpu) -> Result<Arc<SideStream>> {
        self.set_up(gpu)?;
        Ok(self.devices.device().order.side_stream()?.clone())
    }

    /// Checks a call on what `buffers` have [lent](DeviceBuffers::lend), and gives all its work to
    /// their stream.
    ///
    /// It may [set up](Self::set_up), and waits until the ranks in this process have made the call
    /// too. A failure lets the stream go on, with all bits of the output set, and shows on the
    /// [`Pending`] and on each later call. The stream may be being captured.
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
        // SAFETY: the contracts are the same.
        self.minding_faults(|it| unsafe { it.enqueue_as(Mode::Plain, call, stream) })
    }

    /// The same without a wait for the ranks in this process, which this thread may be driving too.
    /// [Rehearse](Self::rehearse) all calls of such a group before the first is enqueued.
    ///
    /// # Safety
    /// As for [`enqueue_raw`](Self::enqueue_raw).
    pub unsafe fn enqueue_grouped(&mut self, call: &Call, stream: &CudaStream) -> Result<Pending> {
        // SAFETY: the contracts are the same.
        self.minding_faults(|it| unsafe { it.enqueue_as(Mode::Grouped, call, stream) })
    }

    /// Refuses a call as enqueueing it would. If it is set up, it also loads the call's kernels, which
    /// may wait for all work in the context.
    pub fn rehearse(&mut self, call: &Call, stream: &CudaStream) -> Result<()> {
        self.minding_faults(|executor| {
            let (checked, _) = executor.check_on_device(call, stream)?;
            let Some(device) = &mut executor.devices.in_use else { return Ok(()) };
            device.check(Target::of(stream, Mode::Grouped)?)?;
            device.prepare(&checked, executor.rank).map(drop)
        })
    }

    /// Refuses messages as [`enqueue_transfers`](Self::enqueue_transfers) would.
    pub fn rehearse_transfers(
        &mut self,
        transfers: &[Transfer],
        stream: &CudaStream,
    ) -> Result<()> {
        self.minding_faults(|executor| {
            executor.check_transfers(transfers, stream)?;
            let Some(device) = &executor.devices.in_use else { return Ok(()) };
            device.check(Target::of(stream, Mode::Grouped)?)
        })
    }

    /// Gives `stream` some messages, which advance side by side but for those of one peer and
    /// direction. It may [set up](Self::set_up), and waits for no peer otherwise.
    ///
    /// # Safety
    /// Their bytes are theirs until `stream` has passed them. None that is received overlaps another.
    pub unsafe fn enqueue_transfers(
        &mut self,
        transfers: &[Transfer],
        stream: &CudaStream,
    ) -> Result<Pending> {
        self.minding_faults(|executor| {
            let (copies, gpu) = executor.check_transfers(transfers, stream)?;
            let target = Target::of(stream, Mode::Grouped)?;
            executor.set_up(&gpu)?;
            executor.devices.device().check(target)?;
            let others: Vec<_> =
                transfers.iter().copied().filter(|it| it.peer != executor.rank).collect();
            // SAFETY: the bytes have been checked, and the caller vouches for their life.
            let pending =
                unsafe { executor.devices.device().enqueue_transfers(&others, &copies, target) };
            pending.map_err(|error| executor.fail_device(error))
        })
    }

    /// A fault of the GPU may show in any call of its driver.
    fn minding_faults<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.check_health()?;
        match work(self) {
            Err(Error::Gpu(cause)) if cause.is_sticky() => Err(self.fail_device(Error::Gpu(cause))),
            outcome => outcome,
        }
    }

    /// Fails the calls on streams as well as those on the host.
    fn fail_device(&mut self, error: Error) -> Error {
        if let Some(device) = &self.devices.in_use {
            device.engine.submitter().abort(error.clone());
        }
        self.fail(error)
    }

    fn check_on_device<'a>(
        &self,
        call: &Call<'a>,
        stream: &CudaStream,
    ) -> Result<(Checked<'a>, Gpu)> {
        let gpu = self.gpu_of(stream)?;
        let mut checked = call.check(self.rank, self.size)?;
        if checked.kernel.is_user_op() {
            return Err(Error::argument("op", "is a user's, which runs only on the host"));
        }
        let alignment = checked.kernel.size(Form::Input);
        for (name, Span { ptr, len }) in call.spans() {
            let ptr = ptr.addr() as u64;
            gpu.check_span(name, ptr, len)?;
            if len > 0 && !ptr.is_multiple_of(alignment as u64) {
                return Err(rankwise_gpu::Error::Misaligned { name, ptr, alignment }.into());
            }
        }
        checked.signature.number = self.calls + 1;
        Ok((checked, gpu))
    }

    /// Gives each send to this rank itself, with the address of its receive.
    fn check_transfers(
        &self,
        transfers: &[Transfer],
        stream: &CudaStream,
    ) -> Result<(Vec<(Span, *mut u8)>, Gpu)> {
        let gpu = self.gpu_of(stream)?;
        for &Transfer { peer, bytes, .. } in transfers {
            if peer >= self.size {
                let problem = format_args!("is {peer}, but the ranks are 0 to {}", self.size - 1);
                return Err(Error::argument("peer", problem));
            }
            gpu.check_span("buffer", bytes.ptr.addr() as u64, bytes.len)?;
        }
        let own = |is_outgoing| {
            let own = transfers
                .iter()
                .filter(move |it| it.peer == self.rank && it.is_outgoing == is_outgoing);
            own.map(|it| it.bytes)
        };
        if !own(true).map(|it| it.len).eq(own(false).map(|it| it.len)) {
            let problem =
                "is this rank, so each send needs a receive of its length in the same group";
            return Err(Error::argument("peer", problem));
        }
        Ok((own(true).zip(own(false).map(|it| it.ptr)).collect(), gpu))
    }

    /// # Safety
    /// As for [`enqueue_raw`](Self::enqueue_raw).
    unsafe fn enqueue_as(
        &mut self,
        mode: Mode,
        call: &Call,
        stream: &CudaStream,
    ) -> Result<Pending> {
        let (checked, gpu) = self.check_on_device(call, stream)?;
        let target = Target::of(stream, mode)?;
        self.engine.observer.tell(|| Event::entered(&checked, true));
        // SAFETY: the buffers have been checked, and the caller vouches for their life.
        let outcome =
            self.set_up(&gpu).and_then(|()| unsafe { self.enqueue_checked(checked, target) });
        self.engine.observer.tell(|| Event::Left(outcome.as_ref().err()));
        outcome
    }

    /// # Safety
    /// The call's buffers are those of the GPU until the stream has passed it.
    unsafe fn enqueue_checked(&mut self, checked: Checked, target: Target) -> Result<Pending> {
        let device = self.devices.device();
        device.check(target)?;
        let plan = device.prepare(&checked, self.rank)?;
        let is_direct = device.cache[plan].plan.outline().is_direct();
        self.engine.observer.tell(|| Event::Planned(&device.cache[plan].template));
        self.calls += 1;
        self.recorder.record(checked.signature);

        let lengths = match checked.counts_to_relay(is_direct) {
            Some(counts) => self.learn_lengths(&checked, counts)?,
            None => Vec::new(),
        };
        let call = (&Checked { relayed: &lengths, ..checked }, self.rank);
        // SAFETY: the call has been prepared, and the caller vouches for the buffers.
        let pending = unsafe { self.devices.device().enqueue(plan, call, target, &mut self.lane) };
        let pending = pending.map_err(|error| self.fail_device(error))?;
        self.recorder.complete_with(self.calls, pending.clone());
        Ok(pending)
    }

    fn gpu_of(&self, stream: &CudaStream) -> Result<Gpu> {
        match &self.devices.in_use {
            Some(device) if device.gpu.context().cu_ctx() == stream.context().cu_ctx() => {
                Ok(device.gpu.clone())
            }
            Some(_) => Err(other_context()),
            None => Ok(Gpu::of(stream.context())?),
        }
    }
}

fn other_context() -> Error {
    Error::argument("stream", "is of another context than the first call's")
}
