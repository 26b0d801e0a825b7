//! Slices for messages, probes and requests, of which many may be under way at once.

use std::sync::Arc;

use rankwise_executor::{Filter, Letter, Mailroom, Result};

use super::Trace;
use super::recorder::Key;
use super::slice::{Errand, Row, What};
use crate::{CallError, Communicator, Status};

impl Communicator {
    /// Runs a `search` for a message, which is in the timeline if it has a name.
    pub(crate) fn timed<T>(
        &self,
        name: Option<&'static str>,
        Filter { source, tag }: Filter,
        search: impl FnOnce() -> Result<T>,
        status: impl FnOnce(&T) -> Option<Status>,
    ) -> Result<T> {
        let (Some(trace), Some(name)) = (&self.trace, name) else { return search() };
        let (watch, outcome) = (trace.errand(name, source, tag, None), search());
        watch.stop(outcome.as_ref().map(status));
        outcome
    }
}

impl Trace {
    #[cold]
    pub(crate) fn transfer(
        self: &Arc<Self>,
        mailroom: &Mailroom,
        letter: Letter,
    ) -> Result<Status> {
        let (watch, outcome) = (self.letter(&letter), mailroom.transfer(letter));
        watch.stop(outcome.as_ref().copied().map(Some));
        outcome
    }

    /// Each of its messages lasts as long as the batch.
    #[cold]
    pub(crate) fn batch(
        self: &Arc<Self>,
        mailroom: &Mailroom,
        letters: &mut [Letter],
    ) -> Result<Vec<Result<Status>>> {
        let watches: Vec<_> = letters.iter().map(|letter| self.letter(letter)).collect();
        let outcomes = mailroom.batch(letters);
        for (index, watch) in watches.into_iter().enumerate() {
            watch.stop(outcomes.as_ref().and_then(|all| all[index].as_ref().copied().map(Some)));
        }
        outcomes
    }

    pub(crate) fn letter(self: &Arc<Self>, letter: &Letter) -> Stopwatch {
        match *letter {
            Letter::Send { to, tag, bytes, .. } => {
                self.errand("send", Some(to), Some(tag), Some(bytes.len()))
            }
            Letter::Receive { filter, .. } => {
                self.errand("receive", filter.source, filter.tag, None)
            }
        }
    }

    /// A request for collectives, from its start and through its time in the queue.
    pub(crate) fn request(self: &Arc<Self>) -> Stopwatch {
        self.errand("request", None, None, None)
    }

    fn errand(
        self: &Arc<Self>,
        name: &'static str,
        peer: Option<usize>,
        tag: Option<u64>,
        bytes: Option<usize>,
    ) -> Stopwatch {
        let (recorder, group) = (&self.recorder, self.roster.clone());
        let peer = peer.and_then(|peer| group.members.get(peer).copied());
        // Larger tags are the library's own, and no JSON number holds them.
        let tag = tag.and_then(|tag| tag.try_into().ok());
        let what = What::Errand(Errand { name, group, peer, tag, bytes, error: None });
        Stopwatch {
            key: recorder.begin(Row::Free, recorder.clock.now(), what),
            trace: self.clone(),
        }
    }
}

/// Times a message, a probe or a request until it is dropped.
pub(crate) struct Stopwatch {
    trace: Arc<Trace>,
    key: Key,
}

impl Stopwatch {
    pub(crate) fn stop(self, outcome: std::result::Result<Option<Status>, &CallError>) {
        self.trace.recorder.amend(self.key, |what| match (what, outcome) {
            (What::Errand(errand), Err(error)) => errand.error = Some(error.to_string()),
            (What::Errand(errand), Ok(Some(status))) if errand.bytes.is_none() => {
                errand.peer = errand.group.members.get(status.source()).copied();
                errand.tag = errand.tag.or(Some(status.tag()));
                errand.bytes = Some(status.count::<u8>());
            }
            _ => {}
        });
    }
}

impl Drop for Stopwatch {
    fn drop(&mut self) {
        let recorder = &self.trace.recorder;
        if !recorder.is_inherited() {
            recorder.end(self.key, recorder.clock.now(), |_| {});
        }
    }
}
