//! What has been issued, and waits for its turn.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use parking_lot::Mutex;
use rankwise_transport::progress::Completion;

use crate::call::Call;
use crate::error::Result;

/// Work of this weight is worth waking the worker for.
pub(super) const HEAVY: usize = 64 << 10;

/// It never moves, since a user's operator is reached through its call.
pub(super) struct Submission {
    pub(super) work: Work,
    pub(super) weight: usize,
    pub(super) completion: Completion<Result<()>>,
}

pub(super) enum Work {
    One(Call<'static>),
    Group(Vec<Call<'static>>),
    /// The time limit of the calls after it.
    Timeout(Duration),
    /// A thread wants the executor when all before this have run.
    Turn,
}

// SAFETY: whoever has started the calls vouches for their buffers, and only the thread that holds the
// executor follows the pointers. Operators are `Send` and `Sync`.
unsafe impl Send for Work {}
// SAFETY: as above.
unsafe impl Sync for Work {}

/// What has yet to begin. It has a lock of its own, since a blocking call keeps the executor's.
#[derive(Default)]
pub(super) struct Inbox {
    submissions: Mutex<VecDeque<Arc<Submission>>>,
    /// Their sum, to which each adds at least 1.
    weight: AtomicUsize,
}

impl Work {
    #[inline]
    fn weight(&self) -> usize {
        match self {
            Self::One(call) => call.weight().clamp(1, HEAVY),
            Self::Group(calls) => {
                calls.iter().map(|it| it.weight().min(HEAVY)).sum::<usize>().max(1)
            }
            Self::Timeout(_) | Self::Turn => 1,
        }
    }
}

impl Submission {
    #[inline(always)]
    pub(super) fn new(work: Work) -> Arc<Self> {
        Self::of_weight(work.weight(), work)
    }

    /// One that doesn't wake the worker, whatever its size.
    #[inline(always)]
    pub(super) fn light(work: Work) -> Arc<Self> {
        Self::of_weight(1, work)
    }

    #[inline(always)]
    fn of_weight(weight: usize, work: Work) -> Arc<Self> {
        Arc::new(Self { weight, work, completion: Completion::default() })
    }
}

impl Inbox {
    pub(super) fn push(&self, submission: Arc<Submission>) {
        let mut submissions = self.submissions.lock();
        self.weight.fetch_add(submission.weight, Release);
        submissions.push_back(submission);
    }

    pub(super) fn pop(&self) -> Option<Arc<Submission>> {
        let submission = self.submissions.lock().pop_front()?;
        self.weight.fetch_sub(submission.weight, Relaxed);
        Some(submission)
    }

    #[inline(always)]
    pub(super) fn weight(&self) -> usize {
        self.weight.load(Acquire)
    }
}
