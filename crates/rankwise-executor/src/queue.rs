//! One executor for many threads, with calls that go on in the background.

mod state;
mod submission;

use std::ops::ControlFlow::Continue;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::Duration;

use rankwise_transport::progress::{Completion, Drive, Guard, Handle, Machine, Task, wait_until};

use self::state::State;
use self::submission::{HEAVY, Inbox, Submission, Work};
use crate::call::Call;
use crate::error::Result;
use crate::executor::Executor;

/// Runs calls in the order in which they were issued, whether or not their callers wait.
///
/// Dropping it waits for them.
pub struct Queue {
    task: Task<State>,
    inbox: Arc<Inbox>,
}

/// Calls that were [started](Queue::start). Dropping this doesn't affect them.
pub struct Request {
    submission: Arc<Submission>,
    queue: Handle<State>,
}

/// The executor, for one thread alone.
pub struct Turn<'a>(Guard<'a, State>);

impl Queue {
    /// The executor's lane has no other use from here on.
    pub fn new(executor: Executor) -> Self {
        let signal = executor.lane.signal().clone();
        let inbox = Arc::<Inbox>::default();
        let state = State::new(executor, inbox.clone());
        Self { task: Task::new(signal, state), inbox }
    }

    /// [Runs](Executor::run) a call on this thread, in its turn.
    pub fn run(&self, call: &mut Call) -> Result<()> {
        // Not by way of a `Turn`, since moving the guard into that stalls a small call.
        let mut state = self.task.lock();
        let locked = &mut *state;
        if locked.is_free() {
            return locked.executor.run(call);
        }
        drop(state);
        self.run_after_others(call)
    }

    #[cold]
    fn run_after_others(&self, call: &mut Call) -> Result<()> {
        self.turn().run(call)
    }

    /// The executor, once all that was issued before has run.
    #[inline(always)]
    pub fn turn(&self) -> Turn<'_> {
        let state = self.task.lock();
        if state.is_free() { Turn(state) } else { self.wait_for_turn(state) }
    }

    /// Calls that other threads start meanwhile come later, so this can't be starved.
    #[cold]
    fn wait_for_turn(&self, state: Guard<'_, State>) -> Turn<'_> {
        let request = self.request(Submission::new(Work::Turn));
        self.inbox.push(request.submission.clone());
        state.stay();
        request.wait();
        let mut state = self.task.lock();
        state.is_reserved = false;
        Turn(state)
    }

    /// Starts `call`, and returns at once. It gives no request if the call has succeeded already, as
    /// a small one does whose peers are in step.
    ///
    /// # Safety
    /// All that the call borrows stays so until the request is over, and the call isn't used again.
    pub unsafe fn start(&self, call: &mut Call) -> Option<Request> {
        // SAFETY: the contracts are the same.
        unsafe { self.start_as(call, Submission::new) }
    }

    /// The same for a caller that will wait for it at once, so that the worker is left asleep.
    ///
    /// # Safety
    /// As for [`start`](Self::start).
    pub unsafe fn start_awaited(&self, call: &mut Call) -> Option<Request> {
        // SAFETY: the contracts are the same.
        unsafe { self.start_as(call, Submission::light) }
    }

    #[inline(always)]
    unsafe fn start_as(
        &self,
        call: &mut Call,
        submission: impl FnOnce(Work) -> Arc<Submission>,
    ) -> Option<Request> {
        let mut state = self.task.handle().try_lock();
        // SAFETY: the contracts are the same.
        let tried = state.as_mut().and_then(|state| unsafe { state.try_call(call) });
        if let Some(Ok(true)) = tried {
            return None;
        }
        // SAFETY: as above.
        let submission = submission(Work::One(unsafe { call.take() }));
        match (tried, &mut state) {
            (Some(outcome), Some(state)) => state.adopt(submission.clone(), outcome.err()),
            _ => self.submit(state, &submission),
        }
        Some(self.request(submission))
    }

    /// The same for several calls, which are all checked before any is run.
    ///
    /// Each run of small all-reduces with one type and operator, or of small broadcasts from one
    /// root, becomes a single call. So all ranks must group the same calls.
    ///
    /// # Safety
    /// As for [`start`](Self::start).
    pub unsafe fn start_group(&self, calls: Vec<Call>) -> Request {
        // SAFETY: the caller vouches for the longer life.
        let calls = unsafe { std::mem::transmute::<Vec<Call<'_>>, Vec<Call<'static>>>(calls) };
        let submission = Submission::new(Work::Group(calls));
        self.submit(self.task.handle().try_lock(), &submission);
        self.request(submission)
    }

    /// Gives the calls that are issued from here on a time limit. It waits for none.
    pub fn set_timeout(&self, limit: Duration) {
        self.submit(self.task.handle().try_lock(), &Submission::new(Work::Timeout(limit)));
    }

    #[inline(always)]
    fn request(&self, submission: Arc<Submission>) -> Request {
        Request { submission, queue: self.task.handle().clone() }
    }

    fn submit(&self, state: Option<Guard<'_, State>>, submission: &Arc<Submission>) {
        match state {
            // Its first messages leave now, and the caller may well be back for the rest.
            Some(mut state) if submission.weight < HEAVY && state.is_free() => {
                state.begin(submission.clone());
                state.advance();
            }
            Some(_handed_over) => self.inbox.push(submission.clone()),
            None => {
                self.inbox.push(submission.clone());
                self.task.handle().signal().notify();
            }
        }
    }

    /// Whether a [`turn`](Self::turn) would come at once.
    pub fn is_idle(&self) -> bool {
        self.task.handle().try_lock().is_some_and(|state| state.is_free())
    }

    /// Waits until all that has been issued has run.
    pub fn drain(&self) {
        drop(self.turn());
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        if !self.task.is_inherited() {
            self.drain();
        }
    }
}

impl Request {
    /// Its outcome, and the means to hear of that.
    #[inline]
    pub fn completion(&self) -> &Completion<Result<()>> {
        &self.submission.completion
    }

    #[inline]
    fn is_over(&self) -> bool {
        self.completion().get().is_some()
    }

    /// Does what can be done now, and returns whether it is over.
    pub fn test(&self) -> bool {
        self.is_over() || self.queue.test(|| self.is_over())
    }

    /// The same without ever yielding. It returns whether anything moved.
    #[inline]
    pub fn advance(&self) -> bool {
        self.queue.try_lock().is_some_and(|mut state| state.poll())
    }

    /// Whether this rank shares its core.
    #[inline]
    pub fn is_crowded(&self) -> bool {
        self.queue.is_crowded()
    }

    /// Waits until it is over. A collective keeps its own time.
    pub fn wait(&self) {
        if self.is_over() {
            return;
        }
        if let Some(mut state) = self.queue.try_lock() {
            if self.is_over() || state.spin_until(|_| self.is_over()) {
                return;
            }
            state.stay();
        }
        _ = wait_until::<()>(&[self.queue()], || self.is_over(), || Continue(Duration::MAX));
    }

    /// What a thread polls that [waits](wait_until) for several things.
    pub fn queue(&self) -> &dyn Drive {
        self.queue.as_drive()
    }

    /// Has the worker take it up at once, since no thread is going to poll it.
    pub fn expedite(&self) {
        self.queue.signal().expedite();
    }
}

impl Deref for Turn<'_> {
    type Target = Executor;

    #[inline(always)]
    fn deref(&self) -> &Executor {
        &self.0.executor
    }
}

impl DerefMut for Turn<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Executor {
        &mut self.0.executor
    }
}
