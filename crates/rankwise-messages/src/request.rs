//! Transfers that go on while their caller does something else.

use std::ops::ControlFlow::Continue;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::time::Duration;

use rankwise_transport::Span;
use rankwise_transport::progress::{Completion, Drive, Guard, Handle, Machine, wait_until};

use crate::deadline::{Deadline, Limits};
use crate::error::{Error, Result};
use crate::message::Status;
use crate::state::State;
use crate::transfer::Record;

/// A transfer that was [started](crate::MessageEngine::start). Dropping this doesn't affect it.
#[derive(Clone)]
pub struct Request {
    pub(crate) record: Arc<Record>,
    pub(crate) engine: Handle<State>,
    pub(crate) limits: Limits,
}

impl Request {
    /// Its outcome, and the means to hear of that.
    #[inline]
    pub fn completion(&self) -> &Completion<Result<Status>> {
        &self.record.completion
    }

    /// Does what can be done now, and returns whether it is over.
    pub fn test(&self) -> bool {
        if !self.record.is_done() && !self.advance() && !self.record.is_done() {
            self.engine.yield_if_crowded();
        }
        self.record.is_done()
    }

    /// The same without ever yielding. It returns whether anything moved.
    pub fn advance(&self) -> bool {
        self.engine.lock().is_some_and(|mut state| {
            let moved = state.poll();
            if self.record.is_send && !self.record.is_done() {
                state.buffer_sends();
            }
            moved
        })
    }

    /// Whether this rank shares its core.
    #[inline]
    pub fn is_crowded(&self) -> bool {
        self.engine.is_crowded()
    }

    /// Whether it is a send.
    #[inline]
    pub fn is_send(&self) -> bool {
        self.record.is_send
    }

    /// Waits until it is over, within the time limit.
    pub fn wait(&self) {
        if !self.record.is_done()
            && let Some(state) = self.engine.lock()
        {
            finish(&self.engine, state, self.limits, std::slice::from_ref(&self.record));
        }
    }

    /// What a thread polls that [waits](wait_until) for several things. It should
    /// [`check`](Self::check) the request too.
    pub fn engine(&self) -> &dyn Drive {
        self.engine.as_drive()
    }

    /// Applies the time limit to such a wait, and says how soon to do so again.
    pub fn check(&self, deadline: &mut Deadline) -> Duration {
        deadline.check(&self.engine, self.limits, || self.record.steps(), || Some(&self.record))
    }

    /// Has the worker take it up at once, since no thread is going to poll it.
    pub fn expedite(&self) {
        self.engine.signal().expedite();
    }

    /// Ends a receive with [`Error::Cancelled`], unless a message has matched it. A send goes on.
    pub fn cancel(&self) {
        if !self.record.is_done()
            && let Some(mut state) = self.engine.lock()
        {
            state.cancel(&self.record);
        }
    }

    /// [Cancels](Self::cancel) a receive, or else puts back the message that it has matched. Call it
    /// at most once.
    ///
    /// The message may still be on its way into the receive's buffer. So it gets its place in the
    /// queue back at once, lest a later one overtake it, and its bytes follow.
    pub fn withdraw(&self) -> Option<Withdrawal> {
        let needs_bytes = !self.record.is_send && self.engine.lock()?.withdraw(&self.record);
        needs_bytes
            .then(|| Withdrawal { engine: Some(self.engine.clone()), record: self.record.clone() })
    }
}

impl std::fmt::Debug for Request {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Request").field(&self.record.completion.get()).finish()
    }
}

/// A message that is to be received again, and whose bytes are in the buffer of a withdrawn receive.
#[must_use = "a receive that matches the message waits for `restore`"]
pub struct Withdrawal {
    engine: Option<Handle<State>>,
    record: Arc<Record>,
}

impl Withdrawal {
    /// Gives the message its bytes, once the receive is over.
    ///
    /// # Safety
    /// `buffer` is that of the receive, and is readable.
    pub unsafe fn restore(mut self, buffer: Span) {
        let status = self.record.completion.get().and_then(|outcome| outcome.as_ref().ok());
        // SAFETY: the receive has written that many bytes there.
        let bytes = status.map(|it| unsafe { std::slice::from_raw_parts(buffer.ptr, it.bytes) });
        self.settle(bytes.map(Vec::from));
    }

    fn settle(&mut self, bytes: Option<Vec<u8>>) {
        if let Some(engine) = self.engine.take()
            && let Some(mut state) = engine.lock()
        {
            state.restore(&self.record, bytes);
        }
    }
}

/// Without its bytes, the message's next receive fails as this one has.
impl Drop for Withdrawal {
    fn drop(&mut self) {
        self.settle(None);
    }
}

/// Returns or unwinds only when all `records` are done, since their buffers may be borrowed.
#[inline]
pub(crate) fn finish(
    engine: &Handle<State>,
    mut state: Guard<'_, State>,
    limits: Limits,
    records: &[Arc<Record>],
) {
    let mut open = records;
    let mut is_done = || {
        open = &open[open.iter().take_while(|record| record.is_done()).count()..];
        open.is_empty()
    };
    let waited = catch_unwind(AssertUnwindSafe(|| {
        if is_done() {
            return drop(state);
        }
        // A receiver that keeps up soon has room, and one that didn't last time isn't waited for.
        let stalled =
            |record: &Record| state.known(record.address.source?).filter(|it| it.is_stalled);
        if matches!(records, [only] if only.is_send && stalled(only).is_some()) {
            state.poll();
        } else if state.spin_until(|_| is_done()) {
            return drop(state);
        }
        state.buffer_sends();
        if is_done() {
            drop(state);
            return engine.yield_if_crowded();
        }
        state.stay();
        let mut deadline = Deadline::default();
        let steps = || records.iter().map(|record| record.steps()).sum();
        let first_open = || records.iter().find(|record| !record.is_done()).map(|it| &**it);
        let check = || Continue::<(), _>(deadline.check(engine, limits, steps, first_open));
        _ = wait_until(&[engine.as_drive()], is_done, check);
    }));
    if let Err(panic) = waited {
        if let Some(mut state) = engine.lock() {
            state.fail(Error::aborted("a transfer panicked"));
        }
        resume_unwind(panic);
    }
}
