//! What an active request waits for.

use std::ops::ControlFlow::{self, Break, Continue};
use std::task::Waker;
use std::time::Duration;

use rankwise::Operation;

use crate::error::Outcome;
use crate::pointer::Out;
use crate::status::Status;

/// As [`rankwise::Request::watch`] gives.
pub(crate) type Watch<'a> = Box<dyn FnMut(&Waker) -> ControlFlow<(), Option<Duration>> + 'a>;

pub(crate) trait Work: Send + Sync {
    fn is_over(&self) -> bool;
    fn watch(&self) -> Watch<'_>;
    /// How it has ended, once it is over.
    fn completion(&mut self) -> Completion;

    /// Waits until it is over.
    fn settle(&self) {
        rankwise::park_until(self.watch());
    }

    fn cancel(&self) -> Outcome {
        Ok(())
    }

    fn release(mut self: Box<Self>) -> Completion {
        self.completion()
    }
}

#[derive(Clone)]
pub(crate) struct Completion {
    pub(crate) status: Status,
    pub(crate) outcome: Outcome,
}

impl Completion {
    pub(crate) const EMPTY: Self = Self::of(Status::EMPTY);

    pub(crate) const fn of(status: Status) -> Self {
        Self { status, outcome: Ok(()) }
    }

    #[inline(always)]
    pub(crate) fn report(self, status: Out<Status>) -> Outcome {
        status.report(self.status);
        self.outcome
    }
}

impl From<Outcome> for Completion {
    fn from(outcome: Outcome) -> Self {
        Self { outcome, ..Self::EMPTY }
    }
}

/// Work that was over when it began.
impl Work for Completion {
    fn is_over(&self) -> bool {
        true
    }

    fn watch(&self) -> Watch<'_> {
        Box::new(|_| Break(()))
    }

    fn completion(&mut self) -> Completion {
        self.clone()
    }
}

struct Underway<B, F> {
    running: Option<(rankwise::Request<B>, F)>,
    completion: Completion,
}

/// A request of `rankwise`'s, with what is left to do when that is over.
pub(crate) fn underway<B: Send + 'static>(
    request: rankwise::Request<B>,
    sequel: impl FnOnce(rankwise::Result<Operation<B>>) -> Completion + Send + Sync + 'static,
) -> Box<dyn Work> {
    let (running, completion) = (Some((request, sequel)), Completion::EMPTY);
    Box::new(Underway { running, completion })
}

impl<B: Send, F> Work for Underway<B, F>
where
    F: FnOnce(rankwise::Result<Operation<B>>) -> Completion + Send + Sync,
{
    fn is_over(&self) -> bool {
        self.running.as_ref().is_none_or(|it| it.0.test())
    }

    fn watch(&self) -> Watch<'_> {
        self.running.as_ref().map_or_else(|| self.completion.watch(), |it| Box::new(it.0.watch()))
    }

    fn completion(&mut self) -> Completion {
        if let Some((request, sequel)) = self.running.take() {
            self.completion = sequel(request.wait().map_err(Into::into));
        }
        self.completion.clone()
    }

    fn settle(&self) {
        self.running.iter().for_each(|it| it.0.settle());
    }

    fn cancel(&self) -> Outcome {
        self.running.iter().for_each(|it| it.0.cancel());
        Ok(())
    }
}

/// Several as one, which has the status of the first.
pub(crate) struct All(pub(crate) Vec<Box<dyn Work>>);

impl Work for All {
    fn is_over(&self) -> bool {
        self.0.iter().all(|part| part.is_over())
    }

    fn watch(&self) -> Watch<'_> {
        let mut watches = Vec::from_iter(self.0.iter().map(|part| part.watch()));
        Box::new(move |waker| {
            let first_open = watches.iter_mut().find_map(|watch| watch(waker).continue_value());
            first_open.map_or(Break(()), Continue)
        })
    }

    fn completion(&mut self) -> Completion {
        let join = |first: Completion, next: Completion| Completion {
            outcome: first.outcome.and(next.outcome),
            ..first
        };
        self.0.iter_mut().map(|part| part.completion()).reduce(join).unwrap_or(Completion::EMPTY)
    }

    fn settle(&self) {
        self.0.iter().for_each(|part| part.settle());
    }
}
