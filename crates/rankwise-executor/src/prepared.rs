//! A call that is checked, has its plan, and is bound to its buffers.
//!
//! Blocking calls, requests and groups all make this value and run it: the first on their own
//! thread, the others wherever the [`Queue`](crate::Queue) is polled.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use rankwise_schedule::Collective;
use rankwise_transport::progress::panic_text;
use rankwise_transport::{self as transport, Lane, Progress};

use crate::cache::{Cache, PlanId};
use crate::call::{Arguments, Buffers, Call, Checked};
use crate::engine::{BoundCall, Engine, Hop, Small};
use crate::error::{Error, Result};
use crate::executor::Executor;
use crate::foreign::OperatorScope;
use crate::observer::Event;

/// An executor has at most one at a time. It is large, so it is filled in place and never moved.
#[derive(Default)]
pub(crate) struct PreparedCall<'a> {
    plan: PlanId,
    /// Without one, the plan's [`Hop`] has all that it needs.
    walk: Option<Walk<'a>>,
}

/// A call that takes the engine's general loop.
struct Walk<'a> {
    call: Checked<'a>,
    bound: BoundCall,
    /// While `bound` only gathers the lengths of an uneven all-to-all: this rank's counts.
    learning: Option<[&'a [usize]; 2]>,
}

impl PreparedCall<'_> {
    /// Does all that can be done now of its present stage.
    ///
    /// # Safety
    /// Its buffers stay borrowed until it has ended, or the lane is cancelled.
    #[inline(always)]
    unsafe fn advance(
        &self,
        cache: &mut Cache,
        engine: &mut Engine,
        lane: &mut Lane,
    ) -> Result<Progress> {
        let cached = &mut cache[self.plan];
        // SAFETY: the contracts are the same, and nothing else has been prepared since.
        unsafe {
            match &self.walk {
                None => cached.hop().expect("it was bound").advance(lane),
                Some(walk) => engine.advance(&walk.bound, cached, lane),
            }
        }
    }
}

impl Executor {
    /// Checks a call, runs it, and waits until this rank's part is done.
    ///
    /// Whatever it returns, nothing touches the buffers afterwards. After an error the output's
    /// contents are unspecified.
    #[inline(always)]
    pub fn run(&mut self, call: &mut Call) -> Result<()> {
        let mut prepared = PreparedCall::default();
        self.prepare(call, &mut prepared)?;
        // SAFETY: `call` borrows the buffers.
        unsafe { self.wait(&mut prepared) }
    }

    /// Checks a call, selects its plan and binds that. Nothing is sent yet.
    #[inline(always)]
    pub(crate) fn prepare<'a>(
        &mut self,
        call: &Call<'a>,
        prepared: &mut PreparedCall<'a>,
    ) -> Result<()> {
        self.check_health()?;
        if self.prepare_repeat(call, prepared) {
            Ok(())
        } else {
            self.prepare_afresh(call, prepared)
        }
    }

    /// Prepares a call that repeats a small one, and returns whether it does. `prepared` then refers
    /// to its buffers alone. The executor must be [healthy](Self::check_health).
    #[inline(always)]
    pub(crate) fn prepare_repeat(&mut self, call: &Call, prepared: &mut PreparedCall) -> bool {
        let number = self.calls + 1;
        let repeat =
            call.arguments().and_then(|it| self.cache.repeat(call.collective(), it, number));
        let Some((plan, hop)) = repeat else { return false };
        self.calls = number;
        self.recorder.record(hop.start(number, call.addresses()));
        prepared.plan = plan;
        prepared.walk = None;
        true
    }

    #[inline(never)]
    fn prepare_afresh<'a>(
        &mut self,
        call: &Call<'a>,
        prepared: &mut PreparedCall<'a>,
    ) -> Result<()> {
        self.prepare_checked(self.check(call)?, call.arguments(), prepared)
    }

    /// With its `arguments`, a repeat may be quicker.
    #[inline(always)]
    pub(crate) fn prepare_checked<'a>(
        &mut self,
        mut call: Checked<'a>,
        arguments: Option<Arguments>,
        prepared: &mut PreparedCall<'a>,
    ) -> Result<()> {
        call.signature.number = self.calls + 1;
        self.engine.observer.tell(|| Event::entered(&call, false));
        let selected = self.cache.select(&self.selector, &call, self.rank);
        let plan =
            selected.inspect_err(|it| self.engine.observer.tell(|| Event::Left(Some(it))))?;
        self.calls += 1;
        self.recorder.record(call.signature);
        self.engine.observer.tell(|| Event::Planned(&self.cache[plan].template));

        if self.bind_hop(plan, &call, arguments) {
            prepared.plan = plan;
            prepared.walk = None;
            return Ok(());
        }
        let learning = call.counts_to_relay(self.cache[plan].plan.outline().is_direct());
        let bound = match learning {
            None => self.bind(plan, &call).map(|bound| (plan, bound)),
            Some([sent, _]) => self.bind_lengths(&call, sent),
        };
        let (plan, bound) = bound.map_err(|error| self.abandon(error))?;
        *prepared = PreparedCall { plan, walk: Some(Walk { call, bound, learning }) };
        Ok(())
    }

    /// Returns whether the call can take the loop for small calls.
    #[inline(always)]
    fn bind_hop(&mut self, plan: PlanId, call: &Checked, arguments: Option<Arguments>) -> bool {
        // Only the general loop tells of its steps.
        if self.engine.observer.is_present() || call.needs_identity(self.rank) {
            return false;
        }
        let small = Small::of(call).filter(|(small, _)| small.fits(&self.cache[plan]));
        let Some((small, addresses)) = small else { return false };
        let Some(hop) = self.make_hop(plan, call.collective, small) else { return false };
        hop.bind(small, arguments);
        hop.start(call.signature.number, addresses);
        true
    }

    /// The plan's loop for small calls, if it has the shape and its channels can be opened now.
    #[inline(always)]
    fn make_hop(&mut self, plan: PlanId, collective: Collective, call: Small) -> Option<&mut Hop> {
        let cached = &mut self.cache[plan];
        // The general loop will meet any failure again.
        if cached.hop.is_none() && cached.connect(&mut self.lane).is_ok_and(|it| it.is_none()) {
            let hop = Hop::of(&cached.plan, &cached.ports, collective, self.size, call);
            cached.hop = Some(hop.map(Box::new));
        }
        cached.hop()
    }

    #[inline]
    fn bind(&mut self, plan: PlanId, call: &Checked) -> Result<BoundCall> {
        let cached = &mut self.cache[plan];
        cached.bind(call, self.rank, self.size);
        self.engine.start(cached, call);
        self.pool.give(&mut self.scratch);
        self.scratch = self.pool.take(cached.scratch_size(cached.tiles_under_way()))?;
        Ok(BoundCall::new(call, self.scratch.as_mut_ptr()))
    }

    /// Binds an all-gather in place that is a part of call `number`.
    fn bind_gather<T: bytemuck::Pod>(
        &mut self,
        number: u64,
        all: &mut [T],
    ) -> Result<(PlanId, BoundCall)> {
        let gather = Call::moving(Collective::AllGather, Buffers::InPlace(all));
        let mut gather = gather.check(self.rank, self.size)?;
        // It must not pass for an all-gather of the program's.
        gather.signature = gather.signature.numbered(number).including("within");
        let plan = self.cache.select(&self.selector, &gather, self.rank)?;
        Ok((plan, self.bind(plan, &gather)?))
    }

    /// Binds the gathering of all blocks' bytes, for ranks that pass on others' blocks.
    #[cold]
    fn bind_lengths(&mut self, call: &Checked, sent: &[usize]) -> Result<(PlanId, BoundCall)> {
        let mut table = std::mem::take(&mut self.lengths);
        table.resize(self.size * self.size, 0);
        for (entry, len) in table[self.rank * self.size..].iter_mut().zip(sent) {
            *entry = (len * call.scale) as u64;
        }
        let bound = self.bind_gather(call.signature.number, &mut table);
        self.lengths = table;
        bound
    }

    /// Compares the gathered lengths with what this rank expects.
    fn check_lengths(&self, call: &Checked, received: &[usize]) -> Result<()> {
        for (peer, len) in received.iter().enumerate() {
            let ours = (len * call.scale) as u64;
            let theirs = self.lengths[peer * self.size + self.rank];
            if ours != theirs {
                let [ours, theirs] =
                    [ours, theirs].map(|count| call.signature.with_count(count).into());
                return Err(Error::Mismatch { peer, ours, theirs });
            }
        }
        Ok(())
    }

    /// Runs a call to its end, on this thread.
    ///
    /// # Safety
    /// Its buffers are still borrowed.
    #[inline(always)]
    pub(crate) unsafe fn wait(&mut self, call: &mut PreparedCall) -> Result<()> {
        if call.walk.is_some() {
            // SAFETY: the contracts are the same.
            return unsafe { self.walk_to_end(call) };
        }
        let hop = self.cache[call.plan].hop().expect("it was bound");
        let outcome = self.lane.drive(
            #[inline(always)]
            // SAFETY: the contracts are the same.
            |lane| unsafe { hop.advance(lane) },
        );
        outcome.map(|()| self.recorder.complete(self.calls)).map_err(|error| self.abandon(error))
    }

    /// # Safety
    /// As for [`wait`](Self::wait).
    #[inline(never)]
    unsafe fn walk_to_end(&mut self, call: &mut PreparedCall) -> Result<()> {
        loop {
            let outcome = self.guarded(call, |Self { cache, engine, lane, .. }| {
                // SAFETY: the contracts are the same, and each way out but success cancels.
                lane.drive(|lane| unsafe { call.advance(cache, engine, lane) })
            });
            outcome.unwrap_or_else(|panic| resume_unwind(panic))?;
            // SAFETY: as above.
            if unsafe { self.end_stage(call)? } {
                return Ok(());
            }
        }
    }

    /// Does what can be done now. It never unwinds: a panic is an error.
    ///
    /// # Safety
    /// The call's buffers stay borrowed until this gives `Done` or an error, or it is abandoned.
    #[inline(always)]
    pub(crate) unsafe fn poll(&mut self, call: &mut PreparedCall) -> Result<Progress> {
        self.lane.abort_cell().check().map_err(|abort| self.abandon(abort.into()))?;
        // SAFETY: the contracts are the same.
        let advance =
            |it: &mut Self| unsafe { call.advance(&mut it.cache, &mut it.engine, &mut it.lane) };
        let progress = match call.walk {
            None => advance(self).map_err(|error| self.abandon(error))?,
            Some(_) => self.guarded(call, advance).unwrap_or_else(|panic| {
                _ = transport::progress::contain(|| drop(panic));
                Err(self.check_health().expect_err("the panic has failed it"))
            })?,
        };
        Ok(match progress {
            // SAFETY: as above.
            Progress::Done(()) if !unsafe { self.end_stage(call)? } => Progress::Moved,
            progress => progress,
        })
    }

    /// Tries a [repeat](Self::prepare_repeat) for about as long as leaving it for later would cost.
    /// Returns whether it is done.
    ///
    /// # Safety
    /// As for [`poll`](Self::poll).
    #[inline(always)]
    pub(crate) unsafe fn try_repeat(&mut self, call: &PreparedCall) -> Result<bool> {
        self.lane.abort_cell().check().map_err(|abort| self.abandon(abort.into()))?;
        let hop = self.cache[call.plan].hop().expect("it was bound");
        for _ in 0..self.lane.brief_tries() {
            // SAFETY: the contracts are the same.
            match unsafe { hop.advance(&mut self.lane) } {
                Ok(Progress::Done(())) => {
                    self.recorder.complete(self.calls);
                    return Ok(true);
                }
                Ok(_) => {}
                Err(error) => return Err(self.abandon(error)),
            }
        }
        Ok(false)
    }

    /// Runs `work`, in which a user's operator may run. After an error or a panic the executor has
    /// failed, and nothing touches the call's buffers.
    #[inline]
    fn guarded<T>(
        &mut self,
        call: &PreparedCall,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> std::thread::Result<Result<T>> {
        let Walk { call, .. } = call.walk.as_ref().expect("it takes the general loop");
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            let _scope = call.kernel.is_user_op().then(OperatorScope::enter);
            work(self)
        }));
        match outcome {
            Ok(outcome) => Ok(outcome.map_err(|error| self.abandon(error))),
            Err(panic) => {
                let culprit = if call.kernel.is_user_op() { "its operator" } else { "a call" };
                let cause = format!("{culprit} panicked: {}", panic_text(&*panic));
                let failure = self.abandon(transport::Error::Aborted(cause.into()).into());
                self.report(failure);
                Err(panic)
            }
        }
    }

    /// The present stage is done. Returns whether the call is.
    ///
    /// # Safety
    /// Its buffers are still borrowed.
    #[inline(always)]
    unsafe fn end_stage(&mut self, prepared: &mut PreparedCall) -> Result<bool> {
        if let Some(Walk { call, bound, learning }) = &mut prepared.walk {
            if let Some([_, received]) = learning.take() {
                let next = self.bind_relayed(call, received).map_err(|it| self.abandon(it))?;
                (prepared.plan, *bound) = next;
                return Ok(false);
            }
            self.pool.give(&mut self.scratch);
            self.engine.observer.tell(|| Event::Left(None));
            // Now that the channels are open, so that the next call allocates nothing.
            if self.cache[prepared.plan].hop.is_none()
                && let Some((small, _)) = Small::of(call)
            {
                self.make_hop(prepared.plan, call.collective, small);
            }
            if call.needs_identity(self.rank) {
                // SAFETY: the output is borrowed host memory.
                unsafe { fill_with_identity(call) };
            }
        }
        self.recorder.complete(self.calls);
        Ok(true)
    }

    #[cold]
    fn bind_relayed(&mut self, call: &Checked, received: &[usize]) -> Result<(PlanId, BoundCall)> {
        self.check_lengths(call, received)?;
        let plan = self.cache.select(&self.selector, call, self.rank)?;
        let table = std::mem::take(&mut self.lengths);
        let bound = self.bind(plan, &Checked { relayed: &table, ..*call });
        self.lengths = table;
        Ok((plan, bound?))
    }

    /// Ends a call that has begun. Nothing touches its buffers afterwards.
    #[cold]
    pub(crate) fn abandon(&mut self, error: Error) -> Error {
        let failure = self.fail(error);
        self.pool.give(&mut self.scratch);
        self.engine.observer.tell(|| Event::Left(Some(&failure)));
        failure
    }
}

/// The parts of a call on a stream that run on the host.
#[cfg(feature = "cuda")]
impl Executor {
    /// An all-gather in place that is a part of call `number`.
    pub(crate) fn gather_within<T: bytemuck::Pod>(
        &mut self,
        number: u64,
        all: &mut [T],
    ) -> Result<()> {
        // Its steps are no template's that the program knows of.
        let observer = std::mem::take(&mut self.engine.observer);
        // SAFETY: `all` is borrowed.
        let outcome =
            self.bind_gather(number, all).and_then(|bound| unsafe { self.run_part(bound) });
        self.engine.observer = observer;
        outcome
    }

    /// The bytes of each block of an uneven all-to-all, for ranks that pass on others' blocks.
    pub(crate) fn learn_lengths(
        &mut self,
        call: &Checked,
        [sent, received]: [&[usize]; 2],
    ) -> Result<Vec<u64>> {
        let bound = self.bind_lengths(call, sent)?;
        // SAFETY: the table is ours.
        unsafe { self.run_part(bound)? };
        self.check_lengths(call, received).map_err(|error| self.fail(error))?;
        Ok(std::mem::take(&mut self.lengths))
    }

    /// # Safety
    /// The call's buffers are borrowed.
    unsafe fn run_part(&mut self, (plan, bound): (PlanId, BoundCall)) -> Result<()> {
        let Self { cache, engine, lane, .. } = self;
        // SAFETY: the contracts are the same, and a failure cancels.
        let outcome = lane.drive(|lane| unsafe { engine.advance(&bound, &mut cache[plan], lane) });
        outcome.map_err(|error| self.fail(error))
    }
}

/// Gives rank 0 of an exclusive scan its result. A user's operator has none that we know.
///
/// # Safety
/// The call's output is writable.
#[cold]
unsafe fn fill_with_identity(call: &Checked) {
    let Some(element) = call.identity() else { return };
    for index in 0..call.even_len().unwrap_or(0) {
        // SAFETY: the output has that many elements.
        unsafe {
            call.output.add(index * element.len()).copy_from(element.as_ptr(), element.len())
        };
    }
}
