//! Operations that are under way.

use std::fmt;
use std::ops::ControlFlow::{self, Break, Continue};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use parking_lot::Mutex;
use rankwise_executor::{Executor, Letter, Mailroom, Owner, Queue, Receipt};
use rankwise_platform::Birthplace;

use crate::health::Health;
use crate::operation::Kind;
use crate::parking::park_until;
use crate::trace::Stopwatch;
use crate::{CallError, Communicator, Error, Operation, Result, Status, TransportError};

/// An [`Operation`] that is under way. It advances in the background until it is over.
///
/// [`wait`](Self::wait) for it, or `.await` it on any runtime. Requests may be waited for in any
/// order. Dropping or forgetting one is safe: the operation goes on, and then drops its buffers.
///
/// A message has a time limit only while a thread waits for it. A task that awaits one needs a
/// timer of its runtime's.
#[must_use = "its buffers and any error come back through it"]
pub struct Request<B> {
    slot: Arc<Slot<B>>,
    driver: Driver,
    birthplace: Birthplace,
    rank: usize,
}

/// A failed operation, which keeps its buffers. `?` turns it into its error.
#[non_exhaustive]
pub struct Failed<B> {
    /// Why it failed.
    pub error: Error,
    /// The operation. A forked child doesn't get its parent's, which a thread may have been using.
    pub operation: Option<Operation<B>>,
}

type Outcome<B> = std::result::Result<Operation<B>, Box<Failed<B>>>;

struct Slot<B>(Mutex<State<B>>);

enum State<B> {
    /// With those who wait for it.
    UnderWay(Vec<Waker>),
    Over(Outcome<B>),
    Taken,
}

/// What a waiting thread can lend a hand to.
enum Driver {
    Queue(Weak<Queue>),
    Mailroom(Weak<Mailroom>, Receipt),
}

impl Communicator {
    /// Starts `operation`, and returns at once.
    ///
    /// Collectives run in the order in which they were started or called, whether or not they block.
    pub fn start<B: Send + 'static>(&self, mut operation: Operation<B>) -> Request<B> {
        let slot = Arc::new(Slot(Mutex::new(State::UnderWay(Vec::new()))));
        let (health, theirs) = (self.health().clone(), slot.clone());
        let (birthplace, rank) = (Birthplace::here(), self.rank());
        operation.status = None;
        if let Err(forked) = health.check_process() {
            theirs.fill(operation, Err(forked))();
            return Request { slot, driver: Driver::Queue(Weak::new()), birthplace, rank };
        }
        let driver = match operation.kind {
            Kind::Message(..) => {
                let watch =
                    self.trace.as_ref().and_then(|it| Some(it.letter(&operation.letter()?)));
                let message = Message { health, operation, slot: theirs, watch };
                let receipt = self.mailroom().start(Box::new(message));
                Driver::Mailroom(Arc::downgrade(self.mailroom()), receipt)
            }
            Kind::Collectives(..) => {
                let watch = self.trace.as_ref().map(|trace| trace.request());
                self.queue().push(Box::new(move |executor| {
                    let outcome = run(&health, &mut operation, executor);
                    drop(watch);
                    Box::new(theirs.fill(operation, outcome))
                }));
                Driver::Queue(Arc::downgrade(self.queue()))
            }
        };
        Request { slot, driver, birthplace, rank }
    }
}

fn run<B>(
    health: &Health,
    operation: &mut Operation<B>,
    executor: std::result::Result<&mut Executor, CallError>,
) -> Result<()> {
    let collective = operation.first_collective();
    // A user's operator may panic, and this thread may not be the caller's.
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        let mut calls = Vec::new();
        operation.bind(&mut calls)?;
        executor?.run_group(&mut calls)
    }));
    let panicked = || TransportError::Aborted("a call panicked".into()).into();
    outcome
        .unwrap_or_else(|_| Err(panicked()))
        .map_err(|cause| health.call_failed(collective, cause))
}

struct Message<B> {
    health: Arc<Health>,
    operation: Operation<B>,
    slot: Arc<Slot<B>>,
    watch: Option<Stopwatch>,
}

impl<B: Send> Owner for Message<B> {
    fn letter(&mut self) -> Letter<'_> {
        self.operation.letter().expect("it is a message")
    }

    fn finish(self: Box<Self>, outcome: std::result::Result<Status, CallError>) {
        let Self { health, mut operation, slot, watch } = *self;
        watch.into_iter().for_each(|watch| watch.stop(outcome.as_ref().copied().map(Some)));
        let outcome = outcome.map(|status| operation.status = Some(status));
        let wake = slot.fill(operation, outcome.map_err(|cause| health.message_failed(cause)));
        wake();
    }
}

impl<B> Slot<B> {
    /// Gives what is left to do, which runs the user's code: the waker, and the buffers' destructors
    /// if the request is gone.
    fn fill(self: Arc<Self>, operation: Operation<B>, outcome: Result<()>) -> impl FnOnce() {
        let outcome = match outcome {
            Ok(()) => Ok(operation),
            Err(error) => Err(Box::new(Failed { error, operation: Some(operation) })),
        };
        let before = std::mem::replace(&mut *self.0.lock(), State::Over(outcome));
        move || {
            if let State::UnderWay(wakers) = before {
                wakers.into_iter().for_each(Waker::wake);
            }
            drop(self);
        }
    }

    /// Returns whether it is over, and if not has `waker` woken when it is.
    fn watch(&self, waker: &Waker) -> bool {
        let State::UnderWay(wakers) = &mut *self.0.lock() else { return true };
        if !wakers.iter().any(|known| known.will_wake(waker)) {
            wakers.push(waker.clone());
        }
        false
    }

    fn take(&self) -> Outcome<B> {
        match std::mem::replace(&mut *self.0.lock(), State::Taken) {
            State::Over(outcome) => outcome,
            State::UnderWay(_) | State::Taken => panic!("a request was polled after it had ended"),
        }
    }
}

impl<B> Request<B> {
    /// In a forked child it is over, and its lock may be held for good.
    fn is_over_or_wakes(&self, waker: &Waker) -> bool {
        self.birthplace.is_inherited() || self.slot.watch(waker)
    }

    fn take(&self) -> Outcome<B> {
        if self.birthplace.is_inherited() {
            let error = Error::Forked { rank: self.rank };
            return Err(Box::new(Failed { error, operation: None }));
        }
        self.slot.take()
    }

    /// Whether it is over, so that [`wait`](Self::wait) would return at once.
    pub fn test(&self) -> bool {
        self.birthplace.is_inherited() || !matches!(*self.slot.0.lock(), State::UnderWay(_))
    }

    /// Waits until it is over, and gives the operation back.
    pub fn wait(self) -> std::result::Result<Operation<B>, Box<Failed<B>>> {
        self.settle();
        self.take()
    }

    /// Waits until it is over, and keeps the outcome. Another thread may [cancel](Self::cancel) it
    /// meanwhile.
    pub fn settle(&self) {
        if !self.test() {
            self.driver.help(|| self.test());
        }
        park_until(|waker| if self.is_over_or_wakes(waker) { Break(()) } else { Continue(None) });
    }

    /// Ends a receive with [`CallError::Cancelled`], unless a message has matched it. Any other
    /// operation goes on.
    pub fn cancel(&self) {
        if let (false, Driver::Mailroom(mailroom, receipt)) = (self.test(), &self.driver) {
            mailroom.upgrade().inspect(|it| it.cancel(receipt));
        }
    }

    /// For a thread that waits for several things at once, and still wants the time limit.
    ///
    /// It calls the result whenever it wakes. That breaks once the request is over. Until then it
    /// has the waker woken at the end, and may say how long the thread can sleep.
    #[doc(hidden)]
    pub fn watch(&self) -> impl FnMut(&Waker) -> ControlFlow<(), Option<Duration>> + use<'_, B> {
        let mut keep_time = None;
        move |waker| {
            if self.is_over_or_wakes(waker) {
                return Break(());
            }
            Continue(keep_time.get_or_insert_with(|| self.driver.watch()).as_mut().map(|it| it()))
        }
    }

    /// Waits until one of `requests` is over, and gives its index. `None` if there are none.
    pub fn wait_any(requests: &[Self]) -> Option<usize> {
        let mut watches: Vec<_> = requests.iter().map(Self::watch).collect();
        let first_over = |waker: &Waker| {
            watches.iter_mut().enumerate().try_fold(None, |sleep, (index, watch)| {
                Continue(watch(waker).map_break(|()| index)?.into_iter().chain(sleep).min())
            })
        };
        (!requests.is_empty()).then(|| park_until(first_over))
    }

    /// Waits until all are over, and gives their outcomes in order.
    pub fn wait_all(
        requests: impl IntoIterator<Item = Self>,
    ) -> Vec<std::result::Result<Operation<B>, Box<Failed<B>>>> {
        // An iterator may be what starts them.
        let started: Vec<_> = requests.into_iter().collect();
        started.into_iter().map(Self::wait).collect()
    }
}

impl<B> Future for Request<B> {
    type Output = std::result::Result<Operation<B>, Box<Failed<B>>>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        // It is borrowed by no other waiter, and a task may bring a new waker each time.
        if !self.birthplace.is_inherited()
            && let State::UnderWay(wakers) = &mut *self.slot.0.lock()
        {
            wakers.retain(|known| known.will_wake(context.waker()));
        }
        if self.is_over_or_wakes(context.waker()) {
            Poll::Ready(self.take())
        } else {
            Poll::Pending
        }
    }
}

impl Driver {
    fn help(&self, is_done: impl Fn() -> bool) {
        match self {
            Self::Queue(queue) => _ = queue.upgrade().inspect(|queue| queue.help(is_done)),
            Self::Mailroom(mailroom, receipt) => {
                _ = mailroom.upgrade().inspect(|it| it.wait(receipt))
            }
        }
    }

    /// A collective keeps its own time.
    fn watch(&self) -> Option<impl FnMut() -> Duration + use<>> {
        let Self::Mailroom(mailroom, receipt) = self else { return None };
        Some(mailroom.upgrade()?.watch(receipt))
    }
}

impl<B> From<Box<Failed<B>>> for Error {
    fn from(failed: Box<Failed<B>>) -> Self {
        failed.error
    }
}

impl<B> fmt::Debug for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<B> fmt::Display for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<B> std::error::Error for Failed<B> {}

impl<B> fmt::Debug for Request<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("is_over", &self.test()).finish()
    }
}
