//! Who polls a machine next: a thread that waits for it, or else the worker.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::{Arc, OnceLock, Weak};
use std::task::{Wake, Waker};
use std::time::Duration;

use smallvec::SmallVec;

use super::backoff::WaitPolicy;
use crate::sync::{self, AtomicBool, Mutex, Thread, fence};

/// What a machine still has to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Backlog {
    /// Nothing, unless its signal is woken.
    None,
    /// So little that waking a thread for it would cost more than a delay of milliseconds.
    Light,
    /// Enough to be worth a thread at once.
    Heavy,
}

/// What the worker runs when a signal is woken.
pub(crate) trait Runnable: Send + Sync {
    /// Never blocks. `may_spin` says that it has moved lately, so that it needn't sleep yet.
    fn run(&self, may_spin: bool) -> Next;
}

/// When a [`Runnable`] is to run again, unless it is woken sooner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Next {
    /// At once, since it has moved.
    Now,
    /// After a yield.
    Soon,
    /// At the worker's next tick, since another thread is at work on it.
    Tick,
    After(Duration),
    WhenWoken,
}

/// Wakes whoever is to poll one machine or lane. As a [`Waker`] it does the same.
pub struct Signal {
    scheduler: Arc<Scheduler>,
    policy: WaitPolicy,
    /// The policy's, or fewer. It orders nothing, so loom needn't know of it.
    spins: std::sync::atomic::AtomicU32,
    runnable: OnceLock<Weak<dyn Runnable>>,
    /// While there are any, the worker leaves the machine alone.
    waiters: Mutex<SmallVec<[Thread; 1]>>,
    has_waiters: AtomicBool,
    /// The waiters were woken, and none has polled since.
    is_notified: AtomicBool,
    /// Whether it is in each of the scheduler's lists.
    is_ready: AtomicBool,
    is_deferred: AtomicBool,
    /// A thread has left light work since the worker's last look, and may well come back to it.
    is_touched: AtomicBool,
    has_backlog: AtomicBool,
}

/// A thread that answers for a signal, until this is dropped.
pub(crate) struct Waiter<'a>(&'a Arc<Signal>);

impl Signal {
    pub(super) fn new(scheduler: Arc<Scheduler>) -> Arc<Self> {
        Arc::new(Self {
            policy: scheduler.policy,
            spins: scheduler.policy.spins.into(),
            scheduler,
            runnable: OnceLock::new(),
            waiters: Mutex::default(),
            has_waiters: AtomicBool::new(false),
            is_notified: AtomicBool::new(false),
            is_ready: AtomicBool::new(false),
            is_deferred: AtomicBool::new(false),
            is_touched: AtomicBool::new(false),
            has_backlog: AtomicBool::new(false),
        })
    }

    /// Gives the worker something to run. Until then, a wake that finds no waiter is dropped.
    pub(crate) fn bind(&self, runnable: Weak<dyn Runnable>) {
        assert!(self.runnable.set(runnable).is_ok(), "a signal serves one task");
    }

    #[inline]
    pub(crate) fn policy(&self) -> &WaitPolicy {
        &self.policy
    }

    /// The tries that a waiter makes before it yields.
    #[inline]
    pub(crate) fn spins(&self) -> u32 {
        self.spins.load(Relaxed)
    }

    pub(crate) fn limit_spins(&self, most: u32) {
        self.spins.fetch_min(most, Relaxed);
    }

    /// Has the machine polled again, by a poll that sees all that this thread did before.
    pub fn notify(self: &Arc<Self>) {
        if !self.notify_waiters() && self.runnable.get().is_some() {
            self.scheduler.make_ready(self);
        }
    }

    /// The same, for work that was left for later and turns out not to have a thread coming back.
    pub fn expedite(self: &Arc<Self>) {
        self.take_touch();
        self.notify();
    }

    /// Whether a thread waits for its machine, beyond spinning.
    pub fn has_waiters(&self) -> bool {
        self.has_waiters.load(Relaxed)
    }

    /// Returns whether there were any.
    pub(super) fn notify_waiters(&self) -> bool {
        let waiters = self.waiters.lock();
        if !waiters.is_empty() {
            // Pairs with `take_notice`.
            self.is_notified.swap(true, Release);
        }
        waiters.iter().for_each(Thread::unpark);
        !waiters.is_empty()
    }

    /// Tells the other waiters that an operation has ended, which may be theirs.
    #[inline]
    pub(super) fn announce_completion(&self) {
        // Pairs with `attach`: either we see the waiter, or it sees the completion.
        fence(SeqCst);
        if self.has_waiters.load(Relaxed) {
            let own = sync::current().id();
            self.waiters.lock().iter().filter(|it| it.id() != own).for_each(Thread::unpark);
        }
    }

    /// A waiter calls this before it polls.
    #[inline]
    pub(crate) fn take_notice(&self) {
        if self.is_notified.load(Relaxed) {
            self.is_notified.swap(false, Acquire);
        }
    }

    /// Sees that someone takes up what this thread leaves, and returns whether that needs a
    /// [`notify`](Self::notify) after the unlocking. It still holds the machine's lock, so the worker
    /// has either cleared `is_deferred` before that or will poll after it.
    #[inline]
    #[must_use]
    pub(super) fn hand_over(self: &Arc<Self>, backlog: Backlog) -> bool {
        self.has_backlog.store(backlog != Backlog::None, Relaxed);
        let can_wait = backlog == Backlog::Light && !self.has_waiters.load(Relaxed);
        if can_wait {
            self.is_touched.store(true, Relaxed);
            self.defer();
        }
        backlog != Backlog::None && !can_wait
    }

    /// The same where there is nothing to take up.
    #[inline(always)]
    pub(super) fn note_idle(&self) {
        self.has_backlog.store(false, Relaxed);
    }

    /// Whether it was woken, and no waiter has polled since.
    pub(super) fn is_notified(&self) -> bool {
        self.is_notified.load(Relaxed)
    }

    /// Has the worker run it at its next tick. That takes no system call while it is ticking.
    #[inline]
    pub(crate) fn defer(self: &Arc<Self>) {
        if !self.is_deferred.load(Relaxed) {
            self.scheduler.defer(self);
        }
    }

    pub(super) fn take_touch(&self) -> bool {
        self.is_touched.swap(false, Relaxed)
    }

    /// Makes this thread the one that wakes go to.
    pub(crate) fn attach(self: &Arc<Self>) -> Waiter<'_> {
        let mut waiters = self.waiters.lock();
        waiters.push(sync::current());
        self.has_waiters.store(true, Relaxed);
        drop(waiters);
        fence(SeqCst);
        Waiter(self)
    }

    /// For a wait that has become long: it may depend on work that this rank has put off.
    pub(crate) fn expedite_others(&self) {
        self.scheduler.expedite();
    }

    pub(super) fn run(&self, may_spin: bool) -> Next {
        let runnable = self.runnable.get().and_then(Weak::upgrade);
        runnable.map_or(Next::WhenWoken, |runnable| runnable.run(may_spin))
    }
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.notify();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.notify();
    }
}

impl std::fmt::Debug for Signal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Signal")
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        let signal = self.0;
        let own = sync::current().id();
        let mut waiters = signal.waiters.lock();
        if let Some(place) = waiters.iter().position(|it| it.id() == own) {
            waiters.swap_remove(place);
        }
        signal.has_waiters.store(!waiters.is_empty(), Relaxed);
        drop(waiters);
        // A wake that came too late for this thread's last poll goes to someone else.
        if signal.is_notified.swap(false, AcqRel) {
            signal.notify();
        }
    }
}

/// The worker's lists of signals.
pub(super) struct Scheduler {
    lists: Mutex<Lists>,
    has_deferred: AtomicBool,
    policy: WaitPolicy,
}

struct Lists {
    ready: Vec<Arc<Signal>>,
    deferred: Vec<Arc<Signal>>,
    rest: Rest,
    /// Ends the worker's sleep. There is none once it has been stopped.
    waker: Option<Waker>,
}

/// What the worker does until its next round.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Rest {
    None,
    /// It sleeps until its next tick, when the deferred signals are due.
    UntilTick,
    UntilWoken,
}

impl Lists {
    fn wake_worker(&mut self) {
        if std::mem::replace(&mut self.rest, Rest::None) != Rest::None
            && let Some(waker) = &self.waker
        {
            waker.wake_by_ref();
        }
    }
}

impl Scheduler {
    pub(super) fn new(policy: WaitPolicy, waker: Waker) -> Arc<Self> {
        // Room, so that a warm call allocates nothing.
        let list = || Vec::with_capacity(64);
        let lists = Lists { ready: list(), deferred: list(), rest: Rest::None, waker: Some(waker) };
        Arc::new(Self { lists: Mutex::new(lists), has_deferred: AtomicBool::new(false), policy })
    }

    fn make_ready(&self, signal: &Arc<Signal>) {
        // Pairs with `take_due`, whose run is still to come if this finds the flag set.
        if signal.is_ready.swap(true, AcqRel) {
            return;
        }
        let mut lists = self.lists.lock();
        if lists.waker.is_some() {
            lists.ready.push(signal.clone());
            lists.wake_worker();
        }
    }

    #[inline(never)]
    fn defer(&self, signal: &Arc<Signal>) {
        let mut lists = self.lists.lock();
        if lists.waker.is_some() && !signal.is_deferred.swap(true, Relaxed) {
            lists.deferred.push(signal.clone());
            self.has_deferred.store(true, Relaxed);
            if lists.rest == Rest::UntilWoken {
                lists.wake_worker();
            }
        }
    }

    fn expedite(&self) {
        if !self.has_deferred.load(Relaxed) {
            return;
        }
        let lists = &mut *self.lists.lock();
        for signal in &lists.deferred {
            let is_left = signal.has_backlog.load(Relaxed) && !signal.has_waiters.load(Relaxed);
            if is_left && signal.take_touch() && !signal.is_ready.swap(true, AcqRel) {
                lists.ready.push(signal.clone());
            }
        }
        if !lists.ready.is_empty() {
            lists.wake_worker();
        }
    }

    /// Adds the signals that are to run now. Returns `false` once the worker is to stop.
    pub(super) fn take_due(&self, is_tick: bool, due: &mut Vec<Arc<Signal>>) -> bool {
        let mut lists = self.lists.lock();
        lists.rest = Rest::None;
        for signal in lists.ready.drain(..) {
            signal.is_ready.swap(false, AcqRel);
            due.push(signal);
        }
        if is_tick {
            self.has_deferred.store(false, Relaxed);
            for signal in lists.deferred.drain(..) {
                signal.is_deferred.store(false, Relaxed);
                due.push(signal);
            }
        }
        lists.waker.is_some()
    }

    /// How long the worker may sleep. Whatever shortens that from here on wakes it.
    pub(super) fn begin_rest(&self, is_busy: bool) -> Rest {
        let mut lists = self.lists.lock();
        lists.rest = if is_busy || !lists.ready.is_empty() || lists.waker.is_none() {
            Rest::None
        } else if lists.deferred.is_empty() {
            Rest::UntilWoken
        } else {
            Rest::UntilTick
        };
        lists.rest
    }

    /// The worker has woken by itself, so what it makes ready needn't wake it.
    pub(super) fn end_rest(&self) {
        self.lists.lock().rest = Rest::None;
    }

    pub(super) fn stop(&self) {
        let mut lists = self.lists.lock();
        lists.wake_worker();
        lists.waker = None;
        // Each signal keeps the scheduler alive.
        lists.ready.clear();
        lists.deferred.clear();
    }
}
