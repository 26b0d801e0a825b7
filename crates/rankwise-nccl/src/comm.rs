//! What an `ncclComm_t` stands for.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};
use rankwise::gpu::{Gpu, Memory};
use rankwise::platform::thread::without_signals;
use rankwise::raw::{self, Request, Span};
use rankwise::{Communicator, DataType};

use crate::abi::{ncclComm_t, ncclRemoteError, new_handle};
use crate::device::SavedContext;
use crate::error::{Error, Result, without_panic};
use crate::hold::Hold;
use crate::invitation::Growth;
use crate::log::{Level, log};
use crate::settings;

/// How long an abort lets the calls under way end by themselves, which spares the other ranks.
const GRACE_PERIOD: Duration = Duration::from_millis(500);
/// The same for replays. It must also cover the rest of closing.
const REPLAY_GRACE_PERIOD: Duration = Duration::from_secs(2);

static HANDLES: RwLock<BTreeMap<usize, Arc<Comm>>> = RwLock::new(BTreeMap::new());

pub(crate) struct Comm {
    pub(crate) gpu: Gpu,
    /// By their handles, less those of the built-in operators.
    pub(crate) operators: Mutex<Vec<Option<PreMulSum>>>,
    /// The addresses of the buffers and windows that the program has registered, by their handles.
    pub(crate) registered: Mutex<BTreeMap<usize, usize>>,
    /// In the same order on all ranks.
    pub(crate) windows: Mutex<Vec<Window>>,
    pub(crate) growth: Mutex<Growth>,
    pub(crate) hold: Hold,
    /// It is there before start-up is over, so that an abort can end that.
    inner: OnceLock<Communicator>,
    start_up: OnceLock<Result>,
    /// Calls end in order, so this is the last to.
    latest: Mutex<Option<Request>>,
    may_have_graphs: AtomicBool,
    /// The threads that may be waiting for other ranks.
    callers: AtomicUsize,
    is_aborted: Arc<AtomicBool>,
    has_told_of_fault: AtomicBool,
}

#[derive(Clone, Copy)]
pub(crate) struct PreMulSum {
    pub(crate) data_type: DataType,
    pub(crate) scalar: Scalar,
}

#[derive(Clone, Copy)]
pub(crate) enum Scalar {
    Known(f64),
    OnDevice(Span),
}

/// Memory that the other ranks read in place.
pub(crate) struct Window {
    pub(crate) handle: usize,
    pub(crate) bytes: Span,
    /// It is not freed while they have it mapped.
    pub(crate) _allocation: Arc<Memory>,
}

/// A thread's stay in a call that may wait for other ranks.
pub(crate) struct Entered<'a> {
    pub(crate) inner: &'a Communicator,
    callers: &'a AtomicUsize,
}

impl Drop for Entered<'_> {
    fn drop(&mut self) {
        self.callers.fetch_sub(1, SeqCst);
    }
}

impl Comm {
    /// One that has yet to [start](Self::start), and its handle.
    pub(crate) fn new(gpu: Gpu) -> (Arc<Self>, ncclComm_t) {
        let comm = Arc::new(Self {
            gpu,
            operators: Mutex::default(),
            registered: Mutex::default(),
            windows: Mutex::default(),
            growth: Mutex::default(),
            inner: OnceLock::new(),
            start_up: OnceLock::new(),
            latest: Mutex::default(),
            may_have_graphs: AtomicBool::new(false),
            callers: AtomicUsize::new(0),
            is_aborted: Arc::default(),
            has_told_of_fault: AtomicBool::new(false),
            hold: Hold::default(),
        });
        let handle = new_handle();
        HANDLES.write().insert(handle.addr(), comm.clone());
        (comm, handle)
    }

    pub(crate) fn of(handle: ncclComm_t) -> Result<Arc<Self>> {
        HANDLES.read().get(&handle.addr()).cloned().ok_or_else(|| unknown(handle))
    }

    /// Calls that are using it keep it until they return.
    pub(crate) fn remove(handle: ncclComm_t) -> Result<Arc<Self>> {
        HANDLES.write().remove(&handle.addr()).ok_or_else(|| unknown(handle))
    }

    /// Meets the other ranks by `join`, and sets the GPU up with them.
    pub(crate) fn start(&self, join: impl FnOnce() -> Result<Communicator>) -> Result {
        let start = || {
            let _saved = SavedContext::new()?;
            let is_aborted = self.is_aborted.clone();
            let joined = settings::unless(move || is_aborted.load(SeqCst), join)?;
            let inner = self.inner.get_or_init(|| joined);
            let _entered = self.enter_unready(inner)?;
            raw::device::set_up(inner, &self.gpu)?;
            self.hold.install(inner);
            // Many programs never ask, and would only see a stream that stands still.
            raw::on_fault(inner, |fault| log(Level::Always, fault));
            let (rank, size, gpu) = (inner.rank(), inner.size(), self.gpu.context().ordinal());
            log(Level::Info, format_args!("rank {rank} of {size} has started on GPU {gpu}"));
            Ok(())
        };
        let outcome = without_panic(start);
        self.start_up.get_or_init(|| outcome).clone()
    }

    /// For one whose [`start`](Self::start) will never run.
    pub(crate) fn fail_to_start(&self, error: Error) {
        _ = self.start_up.set(Err(error));
    }

    pub(crate) fn ready(&self) -> Result<&Communicator> {
        match (self.start_up.get(), self.inner.get()) {
            (Some(Ok(())), Some(inner)) => Ok(inner),
            (Some(Err(error)), _) => Err(error.clone()),
            _ => Err(Error::argument(
                "comm",
                "has yet to start; end its group, and wait until ncclCommGetAsyncError gives ncclSuccess",
            )),
        }
    }

    pub(crate) fn has_fault(&self) -> bool {
        self.inner.get().is_some_and(|it| it.fault().is_some())
    }

    pub(crate) fn is_aborted(&self) -> bool {
        self.is_aborted.load(SeqCst)
    }

    pub(crate) fn enter(&self) -> Result<Entered<'_>> {
        self.enter_unready(self.ready()?)
    }

    fn enter_unready<'a>(&'a self, inner: &'a Communicator) -> Result<Entered<'a>> {
        // Either this sees the abort, or the abort sees this.
        self.callers.fetch_add(1, SeqCst);
        let entered = Entered { inner, callers: &self.callers };
        if self.is_aborted() {
            return Err(Error::argument("comm", "has been aborted"));
        }
        Ok(entered)
    }

    pub(crate) fn note_enqueued(&self, request: Request) {
        // A captured call is over at once, and may follow one that is not.
        if request.is_over() && !request.has_failed() {
            return self.may_have_graphs.store(true, Relaxed);
        }
        *self.latest.lock() = Some(request);
    }

    /// What `ncclCommGetAsyncError` gives.
    pub(crate) fn state(&self) -> Result {
        self.start_up.get().ok_or_else(Error::in_progress)?.clone()?;
        // A call may fail before the ranks have found the fault behind it.
        let failure = match &*self.latest.lock() {
            Some(latest) if latest.test() => latest.outcome().err(),
            _ => None,
        };
        let fault = || self.inner.get()?.fault().as_ref().map(Error::of_fault);
        let Some(error) = failure.map(Error::from).or_else(fault) else { return Ok(()) };
        self.has_told_of_fault.store(true, Relaxed);
        Err(error)
    }

    /// Waits for its calls. It fails over a fault that the program has not heard of.
    pub(crate) fn close(&self) -> Result {
        if matches!(self.start_up.get(), Some(Err(_))) {
            return Ok(());
        }
        let entered = self.enter()?;
        let _saved = SavedContext::new()?;
        self.hold.end();
        match raw::close(entered.inner) {
            Err(error) if error.fault().is_some() && self.has_told_of_fault.load(Relaxed) => Ok(()),
            closed => Ok(closed?),
        }
    }

    /// Ends start-up and all calls, and refuses later ones. Programs abort after a good run too, when
    /// the other ranks may still be in their last call. So only calls that don't end break it.
    pub(crate) fn abort(&self) {
        const REASON: &str = "it called ncclCommAbort";
        self.is_aborted.store(true, SeqCst);
        self.hold.end();
        let Some(inner) = self.inner.get() else { return };
        raw::on_fault(inner, |_| ());
        if !self.calls_end(inner, || self.callers.load(SeqCst) > 0) {
            inner.abort(REASON);
        } else if self.may_have_graphs.load(Relaxed) {
            // Only closing shows whether a replay is under way.
            let (closing, closed) = mpsc::channel::<()>();
            thread::scope(|scope| {
                let watch = move || {
                    if closed.recv_timeout(REPLAY_GRACE_PERIOD) == Err(RecvTimeoutError::Timeout) {
                        inner.abort(REASON);
                    }
                };
                without_signals(|| scope.spawn(watch));
                let (_saved, _closing) = (SavedContext::new(), closing);
                _ = inner.close();
            });
        }
    }

    /// Breaks it on all ranks, unless this one is known to have no calls that won't end.
    pub(crate) fn end_calls(&self, reason: &str) -> Result {
        let inner = self.ready()?;
        if self.may_have_graphs.load(Relaxed) || !self.calls_end(inner, || false) {
            self.hold.end();
            raw::on_fault(inner, |_| ());
            inner.abort(reason);
        }
        Ok(())
    }

    /// Whether the calls that were not captured succeed within the grace period.
    fn calls_end(&self, inner: &Communicator, has_callers: impl Fn() -> bool) -> bool {
        let start = Instant::now();
        while has_callers() || self.latest.lock().as_ref().is_some_and(|it| !it.test()) {
            if inner.fault().is_some() || start.elapsed() > GRACE_PERIOD {
                return false;
            }
            thread::sleep(Duration::from_millis(1));
        }
        !self.latest.lock().as_ref().is_some_and(Request::has_failed)
    }
}

impl Drop for Comm {
    fn drop(&mut self) {
        let _saved = SavedContext::new();
        self.hold.end();
        drop(self.latest.get_mut().take());
        // The other ranks close their mappings before the memory is freed.
        drop(self.inner.take());
        self.windows.get_mut().clear();
    }
}

/// Runs `work`, which may wait for the streams of `comms`. If one goes on past a failed call, it fails.
pub(crate) fn on_streams<'a, T>(
    comms: impl Iterator<Item = &'a Comm> + Clone,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    comms.clone().for_each(|comm| comm.hold.enter());
    let mut outcome = without_panic(work);
    for comm in comms {
        let is_cut_short = comm.hold.leave(outcome.is_err() && comm.has_fault());
        if is_cut_short && outcome.is_ok() {
            let unexplained = || Error::new(ncclRemoteError, "an earlier call has failed");
            outcome = Err(comm.state().err().unwrap_or_else(unexplained));
        }
    }
    outcome
}

fn unknown(handle: ncclComm_t) -> Error {
    let problem = if handle.is_null() { "is null" } else { "has been destroyed, or never was one" };
    Error::argument("comm", problem)
}
