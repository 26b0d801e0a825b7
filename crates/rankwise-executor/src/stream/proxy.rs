//! The machine that stands between a communicator's streams and its peers.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Release;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rankwise_platform::host::clock::Instant;
use rankwise_schedule::Collective;
use rankwise_transport::progress::{
    Backlog, Completion, Completions, Handle, Machine, Task, contain,
};
use rankwise_transport::{self as transport, Abort, Lane};

use super::pipeline::Pipeline;
use super::step::{SharedCounters, Step};
use crate::error::{Error, Result};

/// A stream can't wake a thread, so while it works the proxy looks this often.
const NAP: Duration = Duration::from_micros(100);
/// Above every step. A stream compares by the sign of a difference, so not `u64::MAX`.
const FOR_GOOD: u64 = i64::MAX as u64;

/// Why an executor's calls on streams have ended.
#[derive(Debug)]
#[non_exhaustive]
pub struct StreamFailure {
    /// What this rank has seen.
    pub cause: Error,
    /// The oldest call that was under way, if any was. Its output is unspecified.
    pub call: Option<Collective>,
}

type FailureHandler = Arc<dyn Fn(StreamFailure) + Send + Sync>;

/// What is done about failures.
#[derive(Clone, Default)]
pub(crate) struct Watchdog {
    /// The streams are released, and the calls end, only when it has returned.
    pub(crate) handler: Option<FailureHandler>,
    /// Whether a stream may pass a call only once its output is known to be right.
    pub(crate) holds_streams: bool,
}

pub(super) struct Proxy {
    /// There is none after a failure, or a stop.
    pipeline: Option<Pipeline>,
    counters: SharedCounters,
    /// Those that are not over.
    calls: VecDeque<Call>,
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

struct Call {
    collective: Collective,
    last_step: u64,
    completion: Arc<Completion<Result<()>>>,
}

impl Proxy {
    pub(super) fn start(
        lane: Lane,
        counters: SharedCounters,
        failure: Arc<OnceLock<Error>>,
        handler: Option<FailureHandler>,
    ) -> Task<Self> {
        let signal = lane.signal().clone();
        let proxy = Self {
            abort: lane.abort_cell().clone(),
            pipeline: Some(Pipeline::new(lane)),
            counters,
            calls: VecDeque::new(),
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

    /// Takes on a call's steps. After a failure it refuses, since nothing would hold the stream.
    pub(super) fn submit(
        &mut self,
        collective: Collective,
        steps: impl Iterator<Item = Step>,
    ) -> Result<Arc<Completion<Result<()>>>> {
        if let Some(failure) = self.failure.get() {
            return Err(failure.clone());
        }
        let last_step = self.pipeline.as_mut().expect("it has not been stopped").extend(steps);
        let completion = Arc::<Completion<_>>::default();
        self.calls.push_back(Call { collective, last_step, completion: completion.clone() });
        // The stream needn't wait for the worker to wake, for steps that can be granted now.
        self.poll();
        self.has_new_call = true;
        Ok(completion)
    }

    /// Gives up the pipeline, unless something has failed. The calls are over.
    pub(super) fn stop(&mut self) -> Option<Pipeline> {
        self.pipeline.take()
    }

    /// Fails for a cause from outside, which ends the communicator's calls on the host too.
    pub(super) fn abort(&mut self, cause: Error) {
        let reason = cause.to_string();
        self.fail(cause);
        self.abort.raise(&reason);
    }

    #[cold]
    fn fail(&mut self, cause: Error) {
        let Some(mut pipeline) = self.pipeline.take() else { return };
        // The stream is about to overwrite slots out of turn, so the peers must know first.
        pipeline.lane.disarm();
        pipeline.lane.cancel();
        let cause = self.failure.get_or_init(|| cause).clone();
        let call = self.calls.front().map(|call| call.collective);
        let handler = self.handler.take();
        let handle = self.handle.take().expect("it fails once");
        self.completions.push(move || {
            if let Some(handler) = handler {
                _ = contain(|| handler(StreamFailure { cause: cause.clone(), call }));
            }
            if let Some(mut proxy) = handle.lock() {
                proxy.release(&cause);
            }
        });
    }

    fn release(&mut self, cause: &Error) {
        (*self.counters).as_ref().go.store(FOR_GOOD, Release);
        for call in self.calls.drain(..) {
            call.completion.finish(Err(cause.clone()), &mut self.completions);
        }
    }

    /// The pipeline, while it has work.
    fn busy_pipeline(&mut self) -> Option<&mut Pipeline> {
        self.pipeline.as_mut().filter(|_| !self.calls.is_empty())
    }

    fn advance(&mut self) -> Result<bool> {
        let Some(pipeline) = &mut self.pipeline else { return Ok(false) };
        let counters = (*self.counters).as_ref();
        self.abort.check()?;
        let mut moved = pipeline.complete(counters)?;
        if moved {
            // Before the grants, whose failure concerns only later calls.
            let finished = pipeline.finished();
            while let Some(call) = self.calls.pop_front_if(|call| call.last_step <= finished) {
                call.completion.finish(Ok(()), &mut self.completions);
            }
        }
        if pipeline.grant(counters)? {
            moved = true;
            // A thread may be waiting in the stream's place.
            self.completions.wake_waiters();
        }
        pipeline.lane.push();
        Ok(moved)
    }
}

impl Machine for Proxy {
    fn poll(&mut self) -> bool {
        if self.busy_pipeline().is_none() {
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
        let is_idle = self.pipeline.is_none() || self.calls.is_empty();
        if is_idle { Backlog::None } else { Backlog::Heavy }
    }

    fn arm(&mut self) -> bool {
        // A nap is too short to be worth the peers' system calls.
        self.busy_pipeline().is_some_and(|it| !it.awaits_stream() && it.lane.arm())
    }

    fn disarm(&mut self) {
        if let Some(pipeline) = &mut self.pipeline {
            pipeline.lane.disarm();
        }
    }

    fn before_sleep(&mut self) -> Option<Duration> {
        let pipeline = self.pipeline.as_mut().filter(|_| !self.calls.is_empty())?;
        let since = *self.stuck_since.get_or_insert_with(Instant::now);
        let after = pipeline.lane.timeout();
        let limit = if !pipeline.awaits_stream() {
            pipeline.lane.sleep_limit(since).map_err(Error::from)
        } else if since.elapsed() < after {
            Ok(NAP)
        } else {
            Err(Error::Stalled { after })
        };
        limit.map_err(|cause| self.fail(cause)).ok()
    }

    fn completions(&mut self) -> &mut Completions {
        &mut self.completions
    }
}
