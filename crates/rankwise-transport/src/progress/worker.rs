//! The one thread that polls what no other thread waits for.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::sync::{Arc, Weak, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{fmt, io};

use parking_lot::Mutex;
use rankwise_platform::host::clock::{Instant, TICK};
use rankwise_platform::thread::{Stack, spawn};
use rankwise_platform::{Epoll, ForkGuard, Interest, PollWaker};
use rustc_hash::FxHashMap;

use super::backoff::WaitPolicy;
use super::completion::contain;
use super::signal::{Next, Rest, Runnable, Scheduler, Signal};

/// How often deferred work is looked at. Each look takes some microseconds of a core.
const DEFERRAL: Duration = Duration::from_millis(1);
/// The token of the worker's own waker.
const WAKER: u64 = 0;

/// A rank's progress thread. It sleeps in `epoll`, and ends with the last clone.
#[derive(Clone)]
pub struct Worker(Arc<ForkGuard<Running>>);

struct Running {
    scheduler: Arc<Scheduler>,
    reactor: Arc<Reactor>,
    calls: Arc<Calls>,
    thread: Option<JoinHandle<()>>,
}

struct Reactor {
    epoll: Epoll,
    waker: Arc<PollWaker>,
    /// The last token, and the signal of each that is in use.
    tokens: Mutex<(u64, FxHashMap<u64, Arc<Signal>>)>,
}

/// Lets descriptors wake a signal.
pub(crate) struct Registration {
    reactor: Arc<Reactor>,
    token: u64,
}

/// Has a [`Worker`] do what its own thread must not block for, even briefly.
#[derive(Clone, Debug)]
pub struct Caller(Weak<Calls>);

impl Caller {
    /// Runs `work` on the worker's thread, unless that has ended.
    pub fn call(&self, work: impl FnOnce() + Send + 'static) {
        if let Some(calls) = self.0.upgrade() {
            calls.queue.lock().push(Box::new(work));
            calls.signal.notify();
        }
    }
}

struct Calls {
    queue: Mutex<Vec<Box<dyn FnOnce() + Send>>>,
    signal: Arc<Signal>,
}

impl Worker {
    pub(crate) fn start(policy: WaitPolicy) -> io::Result<Self> {
        let waker = Arc::new(PollWaker::new()?);
        let scheduler = Scheduler::new(policy, waker.clone().into());
        let reactor = Arc::new(Reactor { epoll: Epoll::new()?, waker, tokens: Mutex::default() });
        reactor.epoll.arm(&*reactor.waker, &[Interest::Read], WAKER)?;
        let signal = Signal::new(scheduler.clone());
        let calls = Arc::new(Calls { queue: Mutex::default(), signal });
        calls.signal.bind(Arc::<Calls>::downgrade(&calls));
        let rounds = Rounds {
            scheduler: scheduler.clone(),
            reactor: reactor.clone(),
            spinning: policy.yielding,
            busy: FxHashMap::default(),
            timers: Timers::default(),
        };
        let (report, started) = mpsc::sync_channel(1);
        let thread = Some(spawn("rankwise worker", Stack::Program, move || {
            _ = report.send(());
            rounds.run();
        })?);
        // By now it has its share of the allocator's memory, and can still report a later shortage.
        _ = started.recv();
        Ok(Self(Arc::new(ForkGuard::new(Running { scheduler, reactor, calls, thread }))))
    }

    /// A signal for a [`Task`](super::Task) that has no lane.
    pub fn signal(&self) -> Arc<Signal> {
        Signal::new(self.0.scheduler.clone())
    }

    /// The means to have closures run on it, which doesn't keep it alive.
    pub fn caller(&self) -> Caller {
        Caller(Arc::downgrade(&self.0.calls))
    }

    pub(crate) fn register(&self, signal: Arc<Signal>) -> Registration {
        let reactor = self.0.reactor.clone();
        let mut tokens = reactor.tokens.lock();
        tokens.0 += 1;
        let token = tokens.0;
        tokens.1.insert(token, signal);
        drop(tokens);
        Registration { reactor, token }
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Worker")
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.scheduler.stop();
        // A callback may drop the last clone.
        if let Some(thread) = self.thread.take()
            && thread.thread().id() != thread::current().id()
        {
            _ = thread.join();
        }
        self.calls.run(false);
    }
}

impl Runnable for Calls {
    fn run(&self, _: bool) -> Next {
        let queue = std::mem::take(&mut *self.queue.lock());
        for work in queue {
            _ = contain(work);
        }
        Next::WhenWoken
    }
}

impl Registration {
    /// Wakes the signal once, when `fd` is ready for any of `interests`.
    pub(crate) fn arm(&self, fd: impl AsFd, interests: &[Interest]) -> io::Result<()> {
        self.reactor.epoll.arm(fd, interests, self.token)
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.reactor.tokens.lock().1.remove(&self.token);
    }
}

/// The thread's own state.
struct Rounds {
    scheduler: Arc<Scheduler>,
    reactor: Arc<Reactor>,
    /// How long something that has moved is polled between yields.
    spinning: Duration,
    /// What runs in every round, by address, with the time at which it last moved.
    busy: FxHashMap<usize, (Arc<Signal>, Instant)>,
    timers: Timers,
}

impl Rounds {
    fn run(mut self) {
        let mut due = Vec::with_capacity(64);
        let mut tokens = Vec::with_capacity(64);
        let mut next_tick = Instant::now();
        let mut rest = Rest::None;
        loop {
            let now = Instant::now();
            // What has just been deferred gets a whole period.
            let is_tick = rest != Rest::UntilWoken && now >= next_tick;
            if is_tick || rest == Rest::UntilWoken {
                next_tick = now + DEFERRAL;
            }
            if !self.scheduler.take_due(is_tick, &mut due) {
                return;
            }
            self.timers.take_due(now, &mut due);
            due.extend(self.busy.values().map(|(signal, _)| signal.clone()));
            let mut moved = false;
            for signal in due.drain(..) {
                moved |= self.run_one(signal, now);
            }
            if !moved && !self.busy.is_empty() {
                thread::yield_now();
            }

            rest = self.scheduler.begin_rest(!self.busy.is_empty());
            let limit = match rest {
                Rest::None => Duration::ZERO,
                Rest::UntilTick => self.timers.time_left().min(next_tick - Instant::now()),
                Rest::UntilWoken => self.timers.time_left(),
            };
            self.sleep(limit, &mut tokens);
        }
    }

    /// Returns whether it moved.
    fn run_one(&mut self, signal: Arc<Signal>, now: Instant) -> bool {
        let last_move = self.busy.remove(&address(&signal)).map(|(_, moment)| moment);
        let may_spin = last_move.is_some_and(|moment| now - moment < self.spinning);
        // A panic has been printed, and must not strand the others.
        let next = contain(|| signal.run(may_spin)).unwrap_or(Next::WhenWoken);
        match next {
            Next::Now => _ = self.busy.insert(address(&signal), (signal, now)),
            Next::Soon => {
                self.busy.insert(address(&signal), (signal, last_move.unwrap_or(now)));
            }
            Next::Tick => signal.defer(),
            Next::After(time) => self.timers.set(&signal, Instant::now() + time),
            Next::WhenWoken => self.timers.cancel(&signal),
        }
        next == Next::Now
    }

    fn sleep(&self, limit: Duration, tokens: &mut Vec<u64>) {
        let Reactor { epoll, waker, .. } = &*self.reactor;
        let mut slept = epoll.sleep(limit, tokens);
        self.scheduler.end_rest();
        for token in tokens.drain(..) {
            if token == WAKER {
                waker.clear();
                slept = slept.and(epoll.arm(&**waker, &[Interest::Read], WAKER));
            } else if let Some(signal) = self.reactor.tokens.lock().1.get(&token) {
                signal.notify();
            }
        }
        if let Err(cause) = slept {
            tracing::warn!(%cause, "the progress thread could not sleep");
            thread::sleep(TICK);
        }
    }
}

fn address(signal: &Arc<Signal>) -> usize {
    Arc::as_ptr(signal).addr()
}

/// At most one for each signal.
#[derive(Default)]
struct Timers {
    by_time: BTreeMap<(Instant, usize), Weak<Signal>>,
    by_signal: FxHashMap<usize, Instant>,
}

impl Timers {
    fn set(&mut self, signal: &Arc<Signal>, moment: Instant) {
        self.cancel(signal);
        self.by_signal.insert(address(signal), moment);
        self.by_time.insert((moment, address(signal)), Arc::downgrade(signal));
    }

    fn cancel(&mut self, signal: &Arc<Signal>) {
        if let Some(moment) = self.by_signal.remove(&address(signal)) {
            self.by_time.remove(&(moment, address(signal)));
        }
    }

    fn take_due(&mut self, now: Instant, due: &mut Vec<Arc<Signal>>) {
        while let Some(first) = self.by_time.first_entry().filter(|it| it.key().0 <= now) {
            self.by_signal.remove(&first.key().1);
            due.extend(first.remove().upgrade());
        }
    }

    /// At most a tick of the clock, which takes a longer gap between readings for a suspension.
    fn time_left(&self) -> Duration {
        let first = self.by_time.first_key_value();
        first.map_or(Duration::MAX, |(&(moment, _), _)| (moment - Instant::now()).min(TICK))
    }
}
