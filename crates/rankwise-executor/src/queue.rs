//! One executor for many threads, with calls that go on in the background.

use std::collections::VecDeque;
use std::ops::DerefMut;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use parking_lot::{Mutex, MutexGuard};

use crate::background::Background;
use crate::{Executor, Result};

/// Calls that wait for their turn. They get the executor, or else why they never will.
///
/// What they give is run once the executor is unlocked, so it may queue more. Its thread may be the
/// one that runs the queue, so it must not wait.
pub type Errand = Box<dyn FnOnce(Result<&mut Executor>) -> Box<dyn FnOnce()> + Send>;

/// Runs calls in the order in which they were issued, whether or not their callers wait.
///
/// Whoever holds the executor runs what is queued: a background thread, or a caller that needs its
/// own turn. Dropping it waits for the queue.
pub struct Queue {
    /// First, so that it has ended when the executor is dropped.
    background: Background,
    shared: Arc<Shared>,
}

struct Shared {
    executor: Mutex<Executor>,
    errands: Mutex<VecDeque<Errand>>,
    /// Whether there are any, so that a blocking call needn't take the second lock.
    has_errands: AtomicBool,
}

impl Queue {
    /// No thread is started until a call is [queued](Self::push).
    pub fn new(executor: Executor) -> Self {
        let (errands, has_errands) = Default::default();
        let shared = Arc::new(Shared { executor: Mutex::new(executor), errands, has_errands });
        let served = shared.clone();
        // One at a time, so that a caller who wants to help gets the chance.
        let serve = move || while served.run_next(served.executor.lock()) {};
        Self { background: Background::new("rankwise progress", serve), shared }
    }

    /// The executor, once all that was queued before has run.
    #[inline(always)]
    pub fn turn(&self) -> impl DerefMut<Target = Executor> {
        let executor = self.shared.executor.lock();
        if self.shared.has_errands.load(Acquire) {
            return self.shared.catch_up(executor);
        }
        executor
    }

    /// Queues `errand`, and returns at once.
    pub fn push(&self, errand: Errand) {
        // Held until the errand is queued, so that the thread can't look too soon.
        let mut errands = self.shared.errands.lock();
        match self.background.wake() {
            Ok(()) => errands.push_back(errand),
            Err(refusal) => {
                drop(errands);
                return errand(Err(refusal))();
            }
        }
        self.shared.has_errands.store(true, Release);
    }

    /// Whether a [`turn`](Self::turn) would come at once.
    pub fn is_idle(&self) -> bool {
        !self.shared.has_errands.load(Acquire) && !self.shared.executor.is_locked()
    }

    /// Waits until all that is queued has run.
    pub fn drain(&self) {
        drop(self.turn());
    }

    /// Runs queued calls on this thread until `is_done`, unless another thread is running them.
    pub fn help(&self, is_done: impl Fn() -> bool) {
        while !is_done()
            && let Some(executor) = self.shared.executor.try_lock()
            // It may have ended meanwhile, and the next call may wait for what the caller does next.
            && !is_done()
            && self.shared.run_next(executor)
        {}
    }
}

impl Shared {
    /// Calls that other threads queue meanwhile come later, so this can't be starved.
    #[cold]
    fn catch_up<'a>(&'a self, mut executor: MutexGuard<'a, Executor>) -> MutexGuard<'a, Executor> {
        let due = self.errands.lock().len();
        for _ in 0..due {
            let was_any = self.run_next(executor);
            executor = self.executor.lock();
            if !was_any {
                break;
            }
        }
        executor
    }

    fn run_next(&self, mut executor: MutexGuard<Executor>) -> bool {
        let mut errands = self.errands.lock();
        let Some(errand) = errands.pop_front() else { return false };
        self.has_errands.store(!errands.is_empty(), Release);
        drop(errands);
        // A panic has been printed, and must not strand the errands behind this one.
        _ = catch_unwind(AssertUnwindSafe(move || {
            let sequel = errand(Ok(&mut executor));
            drop(executor);
            sequel();
        }));
        true
    }
}
