//! The machine that follows a communicator's calls on streams, and ends them.

use std::collections::VecDeque;
use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rankwise_platform::host::clock::Instant;
use rankwise_transport::progress::{
    Backlog, Completion, Completions, Handle, Machine, Task, contain,
};
use rankwise_transport::{self as transport, Abort, Lane};

use super::step::Step;
use crate::error::{Error, Result};
use crate::signature::Signature;

/// A stream can't wake a thread, so while it works the proxy looks this often.
pub(crate) const NAP: Duration = Duration::from_micros(100);

/// Why an executor's calls on streams have ended.
#[derive(Debug)]
#[non_exhaustive]
pub struct StreamFailure {
    /// What this rank has seen.
    pub cause: Error,
    /// The oldest call or message that was under way, if any was. Its output will be NaNs.
    pub call: Option<Signature>,
    /// The streams go on only once it has been dropped.
    pub hold: StreamHold,
}

/// Keeps streams within their failed calls, and lets them through when it is dropped. Until then
/// whatever waits for those streams waits for it, as closing the executor does.
pub struct StreamHold(Handle<Proxy>);

impl Drop for StreamHold {
    fn drop(&mut self) {
        if let Some(mut proxy) = self.0.lock() {
            proxy.open_gate();
        }
    }
}

impl fmt::Debug for StreamHold {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("StreamHold")
    }
}

/// The calls end only when it has returned.
pub(crate) type FailureHandler = Arc<dyn Fn(StreamFailure) + Send + Sync>;

/// What the proxy knows of the streams and the peers. A call is one or more numbered *steps*.
pub(crate) trait Tracker: Send {
    /// The way to the peers, which learn of a failure by its closing.
    fn lane(&mut self) -> &mut Lane;

    /// Takes on a call, and gives the number of its last step. If the stream `has_reached` it, that
    /// has passed all earlier steps, and counts these from 1.
    fn extend(&mut self, steps: &[Step], has_reached: bool) -> u64;

    /// Acts on what the stream has done. Returns whether anything moved.
    fn complete(&mut self) -> Result<bool>;

    /// The last step that, like all before it, needs nothing more of this rank.
    fn finished(&self) -> u64;

    /// Lets the stream go on as far as it can. Returns whether anything moved.
    fn grant(&mut self) -> Result<bool>;

    /// How urgent calls are.
    fn backlog(&self) -> Backlog;

    /// Whether the GPU may be running calls that the proxy has not been told of.
    fn is_on_standby(&self) -> bool {
        false
    }

    /// The one of those that has failed.
    fn failed_call(&self) -> Option<Signature> {
        None
    }

    /// As [`Machine::arm`].
    fn arm(&mut self) -> bool {
        false
    }

    /// How long the proxy may sleep. If it has calls, they have been `stuck_since` then.
    fn sleep_limit(&mut self, stuck_since: Option<Instant>) -> Result<Duration>;

    /// Ends it in good order, after its last call.
    fn close(self: Box<Self>);
}

/// What holds the streams within a call.
pub(crate) trait Gate: Send {
    /// Holds a stream that has [reached](Proxy::reach) a call, until the release.
    fn hold(&self) {}

    /// Lets the streams through, now and from now on. Their calls fail.
    fn release(&self);
}

pub(super) struct Proxy {
    /// There is none after a failure, or a stop.
    tracker: Option<Box<dyn Tracker>>,
    /// There is none after its release.
    gate: Option<Box<dyn Gate>>,
    /// Those that are not over, each with its last step.
    calls: VecDeque<(Call, u64)>,
    /// Those whose steps it has yet to be told.
    announced: VecDeque<Call>,
    /// A call has come since the last poll. That counts as a move, so that the worker doesn't nap yet.
    has_new_call: bool,
    stuck_since: Option<Instant>,
    failure: Arc<OnceLock<Error>>,
    handler: Option<FailureHandler>,
    abort: Abort,
    /// To come back by, after the handler.
    handle: Option<Handle<Self>>,
    completions: Completions,
}

type Outcome = Arc<Completion<Result<()>>>;

struct Call {
    signature: Signature,
    completion: Outcome,
}

impl Proxy {
    pub(super) fn start(
        mut tracker: Box<dyn Tracker>,
        gate: Box<dyn Gate>,
        failure: Arc<OnceLock<Error>>,
        handler: Option<FailureHandler>,
    ) -> Task<Self> {
        let signal = tracker.lane().signal().clone();
        let proxy = Self {
            abort: tracker.lane().abort_cell().clone(),
            tracker: Some(tracker),
            gate: Some(gate),
            calls: VecDeque::new(),
            announced: VecDeque::new(),
            has_new_call: false,
            stuck_since: None,
            failure,
            handler,
            handle: None,
            completions: Completions::default(),
        };
        let task = Task::new(signal, proxy);
        task.lock().handle = Some(task.handle().clone());
        task
    }

    /// Takes on a call, and gives the number of its last step.
    pub(super) fn submit(
        &mut self,
        signature: Signature,
        steps: &[Step],
        completion: Outcome,
    ) -> Result<u64> {
        self.check()?;
        Ok(self.take_on(Call { signature, completion }, steps, false))
    }

    pub(super) fn announce(&mut self, signature: Signature, completion: Outcome) -> Result<()> {
        self.check()?;
        self.announced.push_back(Call { signature, completion });
        Ok(())
    }

    /// A stream has got to a replay, or else to the oldest call that was announced.
    pub(super) fn reach(&mut self, signature: Signature, steps: &[Step], is_replay: bool) {
        if self.tracker.is_none() {
            return self.gate.iter().for_each(|gate| gate.hold());
        }
        let announced = if is_replay { None } else { self.announced.pop_front() };
        let call = announced.unwrap_or_else(|| Call { signature, completion: Arc::default() });
        self.take_on(call, steps, true);
    }

    /// After a failure it refuses calls, since nothing would hold the stream.
    fn check(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    fn take_on(&mut self, call: Call, steps: &[Step], has_reached: bool) -> u64 {
        let tracker = self.tracker.as_mut().expect("it has not been stopped");
        let last_step = tracker.extend(steps, has_reached);
        self.calls.push_back((call, last_step));
        // The stream needn't wait for the worker to wake, for steps that can be granted now.
        self.poll();
        self.has_new_call = !steps.is_empty();
        last_step
    }

    /// Gives up the tracker, unless something has failed. The calls are over.
    pub(super) fn stop(&mut self) -> Option<Box<dyn Tracker>> {
        self.open_gate();
        self.tracker.take()
    }

    /// Fails for a cause from outside, which ends the communicator's calls on the host too.
    pub(super) fn abort(&mut self, cause: Error) {
        let reason = cause.to_string();
        self.fail(cause);
        self.abort.raise(&reason);
    }

    #[cold]
    fn fail(&mut self, cause: Error) {
        let Some(mut tracker) = self.tracker.take() else { return };
        tracker.lane().disarm();
        tracker.lane().cancel();
        let cause = self.failure.get_or_init(|| cause).clone();
        let known = self.calls.front().map(|it| &it.0).or(self.announced.front());
        let call = tracker.failed_call().or(known.map(|call| call.signature));
        let handler = self.handler.take();
        let handle = self.handle.take().expect("it fails once");
        self.completions.push(move || {
            let failure =
                StreamFailure { cause: cause.clone(), call, hold: StreamHold(handle.clone()) };
            match handler {
                Some(handler) => _ = contain(|| handler(failure)),
                None => drop(failure),
            }
            if let Some(mut proxy) = handle.lock() {
                proxy.fail_calls(&cause);
            }
        });
    }

    fn open_gate(&mut self) {
        if let Some(gate) = self.gate.take() {
            gate.release();
        }
    }

    fn fail_calls(&mut self, cause: &Error) {
        for call in self.calls.drain(..).map(|it| it.0).chain(self.announced.drain(..)) {
            call.completion.finish(Err(cause.clone()), &mut self.completions);
        }
    }

    fn has_calls(&self) -> bool {
        !(self.calls.is_empty() && self.announced.is_empty())
    }

    /// The tracker, while it has work.
    fn busy_tracker(&mut self) -> Option<&mut Box<dyn Tracker>> {
        let has_calls = self.has_calls();
        self.tracker.as_mut().filter(|it| has_calls || it.is_on_standby())
    }

    fn advance(&mut self) -> Result<bool> {
        let Some(tracker) = &mut self.tracker else { return Ok(false) };
        // A call that is done has succeeded, whatever has happened since.
        let completed = tracker.complete();
        let finished = tracker.finished();
        while let Some((call, _)) = self.calls.pop_front_if(|it| it.1 <= finished) {
            call.completion.finish(Ok(()), &mut self.completions);
        }
        if !(self.calls.is_empty() && self.announced.is_empty()) {
            self.abort.check()?;
        }
        let mut moved = completed?;
        if tracker.grant()? {
            moved = true;
            // A thread may be waiting in the stream's place.
            self.completions.wake_waiters();
        }
        tracker.lane().push();
        Ok(moved)
    }
}

impl Machine for Proxy {
    fn poll(&mut self) -> bool {
        if self.busy_tracker().is_none() {
            return false;
        }
        let outcome = contain(|| self.advance())
            .unwrap_or_else(|_| Err(transport::Error::Aborted("the proxy panicked".into()).into()));
        let moved = outcome.unwrap_or_else(|cause| {
            self.fail(cause);
            true
        });
        if moved {
            self.stuck_since = None;
        }
        std::mem::take(&mut self.has_new_call) || moved
    }

    fn backlog(&self) -> Backlog {
        match &self.tracker {
            Some(tracker) if self.has_calls() || tracker.is_on_standby() => tracker.backlog(),
            _ => Backlog::None,
        }
    }

    fn arm(&mut self) -> bool {
        self.busy_tracker().is_some_and(|tracker| tracker.arm())
    }

    fn disarm(&mut self) {
        if let Some(tracker) = &mut self.tracker {
            tracker.lane().disarm();
        }
    }

    fn before_sleep(&mut self) -> Option<Duration> {
        let since = self.has_calls().then(|| *self.stuck_since.get_or_insert_with(Instant::now));
        let limit = self.busy_tracker()?.sleep_limit(since);
        limit.map_err(|cause| self.fail(cause)).ok()
    }

    fn completions(&mut self) -> &mut Completions {
        &mut self.completions
    }
}
