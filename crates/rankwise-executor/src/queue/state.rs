//! The machine that runs one submission after another.

use std::sync::Arc;
use std::time::Duration;

use rankwise_platform::host::clock::Instant;
use rankwise_transport::progress::{Backlog, Completions, Machine, contain};
use rankwise_transport::{self as transport, Progress};

use super::submission::{HEAVY, Inbox, Submission, Work};
use crate::call::Call;
use crate::error::{Error, Result};
use crate::executor::Executor;
use crate::group::Group;
use crate::prepared::PreparedCall;

/// A caller that only ever tests never sleeps, so the time limit is also looked at this often.
const POLLS_PER_LOOK: u32 = 1024;

pub(super) struct State {
    /// These two are those of `running`. They come first, since they point into it and the executor.
    call: PreparedCall<'static>,
    group: Option<Group<'static>>,
    running: Option<Arc<Submission>>,
    pub(super) executor: Executor,
    inbox: Arc<Inbox>,
    /// A [`Work::Turn`] has come up, and its thread has yet to take it.
    pub(super) is_reserved: bool,
    /// The polls since anything moved, and when the time limit began to run.
    idle: u32,
    stuck_since: Option<Instant>,
    done: Completions,
}

// SAFETY: as for `Work`.
unsafe impl Send for State {}

impl State {
    pub(super) fn new(executor: Executor, inbox: Arc<Inbox>) -> Self {
        Self {
            call: PreparedCall::default(),
            group: None,
            running: None,
            executor,
            inbox,
            is_reserved: false,
            idle: 0,
            stuck_since: None,
            done: Completions::default(),
        }
    }

    #[inline(always)]
    pub(super) fn is_free(&self) -> bool {
        self.running.is_none() && !self.is_reserved && self.inbox.weight() == 0
    }

    /// Begins a call that is next and repeats a small one, and says whether it is done. If it isn't,
    /// [`adopt`](Self::adopt) must follow.
    ///
    /// # Safety
    /// Its buffers stay borrowed until it is finished.
    #[inline(always)]
    pub(super) unsafe fn try_call(&mut self, call: &Call) -> Option<Result<bool>> {
        let is_begun = self.is_free()
            && call.weight() < HEAVY
            && self.executor.check_health().is_ok()
            && self.executor.prepare_repeat(call, &mut self.call);
        // SAFETY: the contracts are the same.
        is_begun.then(|| unsafe { self.executor.try_repeat(&self.call) })
    }

    /// Takes the submission of a call that was [tried](Self::try_call).
    pub(super) fn adopt(&mut self, submission: Arc<Submission>, failure: Option<Error>) {
        self.running = Some(submission);
        if let Some(failure) = failure {
            self.end(Err(failure));
        }
    }

    #[inline(always)]
    pub(super) fn begin(&mut self, submission: Arc<Submission>) {
        // SAFETY: `running` keeps the submission, and nothing uses the borrows after `end`.
        let work: &'static Work = unsafe { &*std::ptr::from_ref(&submission.work) };
        self.running = Some(submission);
        match work {
            Work::One(call) => {
                self.prepare(|it| it.executor.prepare(call, &mut it.call).map(|()| true))
            }
            Work::Group(calls) => self.prepare(|it| {
                it.group = Some(Group::new(&mut it.executor, calls)?);
                it.next_of_group()
            }),
            Work::Timeout(limit) => {
                self.executor.set_timeout(*limit);
                self.end(Ok(()));
            }
            Work::Turn => {
                self.is_reserved = true;
                self.end(Ok(()));
            }
        }
    }

    /// Ends what is running, unless `next` prepares a call of it.
    #[inline(always)]
    fn prepare(&mut self, next: impl FnOnce(&mut Self) -> Result<bool>) {
        // A template may panic, and this thread may not be the caller's.
        let outcome = contain(|| match next(self) {
            Ok(true) => {}
            outcome => self.end(outcome.map(drop)),
        });
        if let Err(text) = outcome {
            let failure = self.panicked(&text);
            self.end(Err(failure));
        }
    }

    fn next_of_group(&mut self) -> Result<bool> {
        let Some(group) = &mut self.group else { return Ok(false) };
        // SAFETY: whoever has started the calls vouches for their buffers.
        unsafe { group.next(&mut self.executor, &mut self.call) }
    }

    #[cold]
    fn panicked(&mut self, text: &str) -> Error {
        let cause = format!("a call panicked: {text}");
        self.executor.abandon(transport::Error::Aborted(cause.into()).into())
    }

    /// Advances what is running, and returns whether that has moved.
    #[inline(always)]
    pub(super) fn advance(&mut self) -> bool {
        if self.running.is_none() {
            return false;
        }
        // SAFETY: whoever has started the call vouches for its buffers until it is finished.
        let progress = unsafe { self.executor.poll(&mut self.call) };
        if let Ok(Progress::Stuck) = progress {
            self.idle = self.idle.wrapping_add(1);
            return self.idle.is_multiple_of(POLLS_PER_LOOK) && self.keep_time().is_none();
        }
        self.note_move();
        match progress {
            Ok(Progress::Done(())) if self.group.is_some() => self.prepare(Self::next_of_group),
            Ok(Progress::Done(())) => self.end(Ok(())),
            Ok(_) => {}
            Err(error) => self.end(Err(error)),
        }
        true
    }

    #[inline(always)]
    fn note_move(&mut self) {
        self.idle = 0;
        if self.stuck_since.take().is_some() {
            self.executor.lane.disarm();
        }
    }

    #[inline(always)]
    fn end(&mut self, outcome: Result<()>) {
        self.group = None;
        let Some(submission) = self.running.take() else { return };
        if let Err(failure) = &outcome
            && self.executor.has_failed()
        {
            self.executor.report(failure.clone());
        }
        submission.completion.finish(outcome, &mut self.done);
        // It may own a user's operator, whose destructor must not run under the lock.
        if let Some(last) = Arc::into_inner(submission) {
            self.done.push(move || drop(last));
        }
    }

    /// How long what is running may still be stuck. If that is over, it fails.
    #[cold]
    fn keep_time(&mut self) -> Option<Duration> {
        let since = *self.stuck_since.get_or_insert_with(Instant::now);
        let limit = self.executor.lane.sleep_limit(since).map_err(|failure| {
            let failure = self.executor.abandon(failure.into());
            self.note_move();
            self.end(Err(failure));
        });
        limit.ok()
    }
}

impl Machine for State {
    #[inline]
    fn poll(&mut self) -> bool {
        if self.running.is_some() || self.is_reserved || self.inbox.weight() == 0 {
            return self.advance();
        }
        if let Some(submission) = self.inbox.pop() {
            self.begin(submission);
            self.advance();
        }
        true
    }

    #[inline(always)]
    fn backlog(&self) -> Backlog {
        match self.running.as_ref().map_or(0, |running| running.weight) + self.inbox.weight() {
            // The thread whose turn it is will hand the rest over.
            _ if self.is_reserved => Backlog::None,
            0 => Backlog::None,
            1..HEAVY => Backlog::Light,
            _ => Backlog::Heavy,
        }
    }

    fn arm(&mut self) -> bool {
        self.running.is_some() && self.executor.lane.arm()
    }

    fn disarm(&mut self) {
        self.executor.lane.disarm();
    }

    fn before_sleep(&mut self) -> Option<Duration> {
        self.running.as_ref()?;
        self.keep_time()
    }

    #[inline(always)]
    fn completions(&mut self) -> &mut Completions {
        &mut self.done
    }
}
