//! Takes turns at the desk.
//!
//! One thread at a time *drives*: it holds the [`Desk`] and advances everybody's transfers. The
//! latest caller takes over from whoever drove before, and when none is left a background thread
//! carries on with what is still under way.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::task::Waker;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use rankwise_transport::{self as transport, Lane, Progress};

use super::deadline::{self, Deadline};
use super::desk::Desk;

pub(super) type Post<'a> = MutexGuard<'a, (Lane, Desk)>;

pub(super) struct Driver {
    post: Mutex<(Lane, Desk)>,
    /// The callers that wait for the desk. Whoever drives lets go when there are any.
    callers: AtomicUsize,
    waker: Waker,
    limit: Duration,
}

impl Driver {
    pub(super) fn new(mut lane: Lane, desk: Desk) -> Self {
        let (waker, limit) = (lane.waker(), lane.endpoint().options().timeout);
        // The lane's limit only wakes the caller, which has a deadline of its own.
        lane.set_timeout(deadline::tick(limit));
        Self { post: Mutex::new((lane, desk)), callers: AtomicUsize::new(0), waker, limit }
    }

    pub(super) fn deadline(&self) -> Deadline {
        Deadline::new(self.limit)
    }

    pub(super) fn tick(&self) -> Duration {
        deadline::tick(self.limit)
    }

    #[inline]
    pub(super) fn is_wanted(&self) -> bool {
        self.callers.load(SeqCst) > 0
    }

    #[inline]
    pub(super) fn take_over(&self) -> Post<'_> {
        self.post.try_lock().unwrap_or_else(|| {
            self.callers.fetch_add(1, SeqCst);
            self.waker.wake_by_ref();
            let post = self.post.lock();
            self.callers.fetch_sub(1, SeqCst);
            post
        })
    }

    /// The background thread's work. It has no time limit, since no one may be waiting.
    pub(super) fn serve(&self) {
        loop {
            let mut post = self.post.lock();
            post.0.set_serving(true);
            self.drive(&mut post, |desk, _| desk.is_idle());
            post.0.set_serving(false);
            let is_over = post.1.is_idle() || self.is_wanted();
            release(post);
            if is_over {
                return;
            }
        }
    }

    /// Advances at least once, and until `is_done`, which also learns whether anything moved. It
    /// stops sooner if another caller wants the desk or an owner is to be told, and with `true` if
    /// it was stuck for a tick. After a failure or a panic, no transfer is left.
    #[inline]
    pub(super) fn drive(
        &self,
        post: &mut Post,
        mut is_done: impl FnMut(&Desk, bool) -> bool,
    ) -> bool {
        let (lane, desk) = &mut **post;
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            lane.drive(|lane| {
                let moved = desk.advance(lane);
                let stops = is_done(desk, moved) || self.is_wanted() || desk.tray.holds_any();
                Ok::<_, transport::Error>(match (stops, moved) {
                    (true, _) => Progress::Done(()),
                    (false, true) => Progress::Moved,
                    (false, false) => Progress::Stuck,
                })
            })
        }));
        match outcome {
            Ok(Ok(())) => {}
            Ok(Err(transport::Error::Timeout { .. })) => return true,
            Ok(Err(failure)) => desk.fail(lane, failure.into()),
            Err(panic) => {
                desk.fail(lane, transport::Error::Aborted("a transfer panicked".into()).into());
                let ended = desk.tray.take();
                MutexGuard::unlocked(post, || ended.tell());
                resume_unwind(panic);
            }
        }
        false
    }
}

/// Lets go of the desk, and only then tells owners, whose code may come back for it.
#[inline]
pub(super) fn release(post: Post) {
    if post.1.tray.holds_any() {
        let ended = post.1.tray.take();
        drop(post);
        ended.tell();
    }
}
