//! What an active request waits for.

pub(crate) mod general;

use std::ops::ControlFlow::Continue;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use rankwise::raw::{self, Round};

use self::general::{General, Listener};
use crate::error::Outcome;
use crate::status::{Completion, Status};

/// What is left to do when an operation has succeeded. It owns any copies that the operation uses.
pub(crate) type Sequel = Box<dyn FnOnce(Option<rankwise::Status>) -> Outcome + Send + Sync>;
type Adopt = Box<dyn FnOnce(raw::Split) -> Outcome + Send + Sync>;

pub(crate) enum Work {
    Over(Completion),
    Operation(Operation),
    /// Several as one, which has the status of the first.
    All(Vec<Work>),
    /// With what takes the subgroup.
    Split(Box<(raw::Split, Adopt)>),
    General(Box<General>),
}

pub(crate) struct Operation {
    request: raw::Request,
    /// A receive has one: where the ranks that its status names begin.
    first_peer: Option<u32>,
    sequel: Option<Sequel>,
}

impl Operation {
    #[inline(always)]
    fn finish(&mut self) -> Completion {
        let first_peer = self.first_peer.map(|it| it as usize);
        match (self.request.outcome(), first_peer) {
            (Ok(found), _) => Completion {
                status: found.zip(first_peer).map_or(Status::EMPTY, |it| Status::of(it.0, it.1)),
                outcome: self.sequel.take().map_or(Ok(()), |sequel| sequel(found)),
            },
            (Err(error), Some(first_peer)) => Completion::of_failed_receive(error, first_peer),
            (Err(error), None) => Err(error.into()).into(),
        }
    }
}

impl Drop for Operation {
    #[inline]
    fn drop(&mut self) {
        if let Some(sequel) = self.sequel.take() {
            self.request.keep(sequel);
        }
    }
}

impl Work {
    pub(crate) const NONE: Self = Self::Over(Completion::EMPTY);

    /// A send or a collective.
    #[inline(always)]
    pub(crate) fn of(request: raw::Request, sequel: Option<Sequel>) -> Self {
        Self::Operation(Operation { request, first_peer: None, sequel })
    }

    #[inline(always)]
    pub(crate) fn receive(
        request: raw::Request,
        first_peer: usize,
        sequel: Option<Sequel>,
    ) -> Self {
        Self::Operation(Operation { request, first_peer: Some(first_peer as u32), sequel })
    }

    /// Without advancing it.
    #[inline]
    pub(crate) fn is_over(&self) -> bool {
        match self {
            Self::Over(_) => true,
            Self::Operation(it) => it.request.is_over(),
            Self::All(parts) => parts.iter().all(Self::is_over),
            Self::Split(it) => it.0.request().is_over(),
            Self::General(it) => it.is_complete(),
        }
    }

    /// Whether it has succeeded, and leaves no status and nothing to do.
    #[inline(always)]
    pub(crate) fn is_plain_success(&self) -> bool {
        let Self::Operation(Operation { request, first_peer: None, sequel: None }) = self else {
            return false;
        };
        request.is_over() && !request.has_failed()
    }

    /// Advances it, and returns whether it is over.
    #[inline]
    pub(crate) fn test(&self, round: &mut Round) -> bool {
        match self {
            Self::Over(_) => true,
            Self::Operation(it) => round.test(&it.request),
            Self::All(parts) => parts.iter().filter(|part| !part.test(round)).count() == 0,
            Self::Split(it) => round.test(it.0.request()),
            Self::General(it) => {
                let is_complete = it.is_complete();
                if !is_complete {
                    round.expect_other_thread();
                }
                is_complete
            }
        }
    }

    #[inline]
    pub(crate) fn wait(&self) {
        match self {
            Self::Over(_) => {}
            Self::Operation(it) => it.request.wait(),
            Self::All(parts) => {
                for part in parts {
                    part.wait();
                }
            }
            Self::Split(it) => it.0.request().wait(),
            Self::General(_) => Self::wait_for_any(&[self]),
        }
    }

    pub(crate) fn wait_for_any(all: &[&Self]) {
        let mut requests = Vec::with_capacity(all.len());
        for work in all {
            work.visit(&mut |request| requests.push(request), &|general| {
                let waiter = thread::current();
                general.on_completion(Arc::new(move || waiter.unpark()));
            });
        }
        let is_done = || all.iter().any(|work| work.is_over());
        _ = raw::wait_until::<()>(&requests, is_done, || Continue(Duration::MAX));
    }

    /// Has `listener` run at the end of each of its parts.
    pub(crate) fn on_completion(&self, listener: &Listener) {
        let mut listen = |request: &raw::Request| {
            let listener = listener.clone();
            request.on_completion(move || listener());
        };
        self.visit(&mut listen, &|general| general.on_completion(listener.clone()));
    }

    pub(crate) fn has_failed(&self) -> bool {
        let mut has_failed = false;
        self.visit(&mut |request| has_failed |= request.has_failed(), &|_| {});
        has_failed
    }

    fn visit<'a>(&'a self, request: &mut dyn FnMut(&'a raw::Request), general: &dyn Fn(&General)) {
        match self {
            Self::Over(_) => {}
            Self::Operation(it) => request(&it.request),
            Self::All(parts) => {
                for part in parts {
                    part.visit(request, general);
                }
            }
            Self::Split(it) => request(it.0.request()),
            Self::General(it) => general(it),
        }
    }

    pub(crate) fn cancel(&self) -> Outcome {
        match self {
            Self::Operation(it) => it.request.cancel(),
            Self::General(it) => it.cancel()?,
            Self::Over(_) | Self::All(_) | Self::Split(_) => {}
        }
        Ok(())
    }

    /// How it has ended, once it is over. It may be asked again.
    pub(crate) fn completion(&mut self) -> Completion {
        if let Self::General(it) = self {
            return it.query();
        }
        let completion = self.finish();
        *self = Self::Over(completion.clone());
        completion
    }

    /// The same for the last time.
    #[inline(always)]
    pub(crate) fn finish(&mut self) -> Completion {
        if let Self::Operation(it) = self { it.finish() } else { self.finish_other() }
    }

    #[inline(never)]
    fn finish_other(&mut self) -> Completion {
        let join = |first: Completion, next: Completion| Completion {
            outcome: first.outcome.and(next.outcome),
            ..first
        };
        match std::mem::replace(self, Self::NONE) {
            Self::Over(completion) => completion,
            Self::Operation(mut it) => it.finish(),
            Self::All(mut parts) => {
                parts.iter_mut().map(Self::finish).reduce(join).unwrap_or(Completion::EMPTY)
            }
            Self::Split(it) => (it.1)(it.0).into(),
            Self::General(it) => it.finish(),
        }
    }
}
