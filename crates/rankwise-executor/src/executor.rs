use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::time::Duration;

use bytemuck::Pod;
use rankwise_schedule::Collective;
use rankwise_transport::Lane;

use crate::cache::{Cache, Key, Prepared};
use crate::call::{Arguments, Checked};
use crate::engine::{Engine, Small};
use crate::{Board, Buffers, Call, Error, Event, Result, Selector};

/// Runs one rank's collective calls, in order, over one lane.
pub struct Executor {
    pub(crate) rank: usize,
    pub(crate) lane: Lane,
    pub(crate) selector: Selector,
    pub(crate) cache: Cache,
    pub(crate) engine: Engine,
    pub(crate) calls: u64,
    /// The table of [`learn_lengths`](Self::learn_lengths), kept between calls.
    lengths: Vec<u64>,
    /// Where a group packs its calls, likewise.
    pub(crate) packed: Vec<u8>,
    pub(crate) board: Arc<Board>,
    #[cfg(feature = "cuda")]
    pub(crate) devices: crate::cuda::Devices,
    failure: Option<Error>,
}

impl Executor {
    /// All ranks must have the same `selector`, with the slot size of their endpoints in its model.
    pub fn new(rank: usize, lane: Lane, selector: Selector) -> Result<Self> {
        let (size, modelled) = (selector.model().topology.size(), selector.model().slot_size);
        let actual = lane.endpoint().options().slot_size;
        if rank >= size {
            return Err(Error::argument("rank", format!("is {rank}, but there are {size} ranks")));
        } else if modelled != actual {
            let problem =
                format!("assumes slots of {modelled} bytes, but the lane's hold {actual}");
            return Err(Error::argument("selector", problem));
        }
        let engine = Engine::new(rank, size);
        let (cache, lengths, packed, board) = Default::default();
        Ok(Self {
            rank,
            lane,
            selector,
            cache,
            engine,
            calls: 0,
            lengths,
            packed,
            board,
            #[cfg(feature = "cuda")]
            devices: Default::default(),
            failure: None,
        })
    }

    /// Where the calls are posted as they start.
    pub fn board(&self) -> &Arc<Board> {
        &self.board
    }

    /// Checks a call, runs it, and waits until this rank's part is done.
    ///
    /// Whatever it returns, nothing touches the buffers afterwards. After an error the output's
    /// contents are unspecified.
    pub fn run(&mut self, call: &mut Call) -> Result<()> {
        self.check_health()?;
        let (arguments, number) = (call.arguments(), self.calls + 1);
        let repeat = arguments.and_then(|it| self.cache.repeat(call.collective(), it, number));
        let Some((small, hop)) = repeat else { return self.run_afresh(call, arguments) };
        self.calls = number;
        self.board.post(small.signature.numbered(number));
        // SAFETY: a call with these arguments has passed its check, and `call` borrows the buffers.
        let outcome = unsafe { hop.run(small, number, call.addresses(), &mut self.lane) };
        outcome.map(|()| self.board.complete(number)).map_err(|error| self.fail(error))
    }

    #[inline(never)]
    fn run_afresh(&mut self, call: &Call, arguments: Option<Arguments>) -> Result<()> {
        self.run_checked(self.check(call)?, arguments)
    }

    #[inline(always)]
    pub(crate) fn check<'a>(&self, call: &Call<'a>) -> Result<Checked<'a>> {
        if cfg!(feature = "cuda") && call.stream.is_some() {
            return Err(Error::argument("buffers", "are on a GPU, so the call needs a stream"));
        }
        call.check(self.rank, self.size())
    }

    /// The `Call` that was checked is still borrowed. With its `arguments`, a repeat may be quicker.
    #[inline(always)]
    pub(crate) fn run_checked(
        &mut self,
        mut call: Checked,
        arguments: Option<Arguments>,
    ) -> Result<()> {
        let needs_identity = call.collective == Collective::ExclusiveScan && self.rank == 0;
        call.signature.number = self.calls + 1;
        self.engine.audience.tell(|| Event::entered(&call, false));
        let outcome = self.exchange(&call, arguments.filter(|_| !needs_identity));
        self.engine.audience.tell(|| Event::Left(outcome.as_ref().err()));
        outcome?;
        if needs_identity {
            // SAFETY: the output is borrowed host memory.
            unsafe { fill_with_identity(&call) };
        }
        self.board.complete(self.calls);
        Ok(())
    }

    #[inline(always)]
    fn exchange(&mut self, call: &Checked, arguments: Option<Arguments>) -> Result<()> {
        let (number, key) = (call.signature.number, Key::of(call));
        let plan = || Prepared::select(&self.selector, key, self.rank);
        let prepared = self.cache.get_or_make(key, number, plan)?;
        self.calls = number;
        self.board.post(call.signature);
        self.engine.audience.tell(|| Event::Planned(&prepared.template));

        // Only the general loop tells of its steps.
        if let Some(hop) = &mut prepared.hop
            && !self.engine.audience.is_present()
            && let Some((small, addresses)) = Small::of(call)
        {
            // SAFETY: `call` borrows the buffers.
            let outcome = unsafe { hop.run(&small, number, addresses, &mut self.lane) };
            arguments.inspect(|&it| self.cache.remember(call.collective, it, small));
            return outcome.map_err(|error| self.fail(error));
        }
        let Some(counts) = call.counts_to_relay(prepared.plan.outline().is_direct()) else {
            return self.execute(call);
        };
        let table = self.learn_lengths(call, counts)?;
        self.prepare(call)?;
        let outcome = self.execute(&Checked { relayed: &table, ..*call });
        self.lengths = table;
        outcome
    }

    /// Sets how long a call may go without progress. Calls on a GPU keep the limit of their first.
    pub fn set_timeout(&mut self, limit: Duration) {
        self.lane.set_timeout(limit);
    }

    /// Whether a call has failed after it had begun, so that all later ones will.
    pub fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    /// Gives the cause of any earlier failure.
    #[inline(always)]
    pub(crate) fn check_health(&mut self) -> Result<()> {
        #[cfg(feature = "cuda")]
        if let Some(failure) = self.devices.failure() {
            return Err(self.fail(failure.clone()));
        }
        self.failure.as_ref().map_or(Ok(()), |failure| Err(failure.clone()))
    }

    pub(crate) fn size(&self) -> usize {
        self.selector.model().topology.size()
    }

    /// Finds or makes the call's plan, and makes it the cache's current one.
    fn prepare(&mut self, call: &Checked) -> Result<&mut Prepared> {
        let key = Key::of(call);
        let plan = || Prepared::select(&self.selector, key, self.rank);
        self.cache.get_or_make(key, call.signature.number, plan)
    }

    /// An all-gather in place that is a part of call `number`.
    pub(crate) fn gather_within<T: Pod>(&mut self, number: u64, all: &mut [T]) -> Result<()> {
        let gather = Call::moving(Collective::AllGather, Buffers::InPlace(all));
        let mut gather = gather.check(self.rank, self.size())?;
        gather.signature.number = number;
        self.prepare(&gather)?;
        self.execute(&gather)
    }

    /// The bytes of each block of an uneven all-to-all, for ranks that pass on others' blocks.
    #[cold]
    pub(crate) fn learn_lengths(
        &mut self,
        call: &Checked,
        [sent, received]: [&[usize]; 2],
    ) -> Result<Vec<u64>> {
        let (rank, size) = (self.rank, self.size());
        let mut table = std::mem::take(&mut self.lengths);
        table.resize(size * size, 0);
        table[rank * size..]
            .iter_mut()
            .zip(sent)
            .for_each(|(it, len)| *it = (len * call.scale) as u64);
        self.gather_within(call.signature.number, &mut table)?;

        for (peer, len) in received.iter().enumerate() {
            let (ours, theirs) = ((len * call.scale) as u64, table[peer * size + rank]);
            if ours != theirs {
                let [ours, theirs] =
                    [ours, theirs].map(|count| call.signature.with_count(count).into());
                return Err(self.fail(Error::Mismatch { peer, ours, theirs }));
            }
        }
        Ok(table)
    }

    /// Runs a call on the plan that was prepared last.
    #[inline(never)]
    fn execute(&mut self, call: &Checked) -> Result<()> {
        let (lane, engine, prepared) = (&mut self.lane, &mut self.engine, self.cache.current());
        let job = engine.start(call, prepared, lane);
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            // SAFETY: `call` borrows the buffers, and each way out but success cancels below.
            lane.drive(|lane| unsafe { engine.advance(&job, prepared, lane) })
        }));
        match outcome {
            Ok(Ok(())) => Ok(()),
            Ok(Err(error)) => Err(self.fail(error)),
            Err(panic) => {
                self.fail(rankwise_transport::Error::Aborted("a call panicked".into()).into());
                resume_unwind(panic)
            }
        }
    }

    #[cold]
    pub(crate) fn fail(&mut self, error: Error) -> Error {
        if self.failure.is_none() {
            self.lane.cancel();
        }
        self.failure.get_or_insert(error).clone()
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
