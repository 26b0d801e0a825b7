//! Slices for messages, probes and requests, of which many may be under way at once.

use std::sync::Arc;

use rankwise_messages::{Error, Filter, Message, MessageEngine, Result, Status};

use super::Trace;
use super::recorder::Key;
use super::slice::{Operation, Row, What};

/// Runs a `search` for a message, which is in the timeline if it has a name.
#[inline]
pub(crate) fn timed<T>(
    trace: &Option<Arc<Trace>>,
    name: Option<&'static str>,
    Filter { source, tag }: Filter,
    search: impl FnOnce() -> Result<T>,
    status: impl FnOnce(&T) -> Option<Status>,
) -> Result<T> {
    let (Some(trace), Some(name)) = (trace, name) else { return search() };
    let stopwatch = trace.operation(name, source, tag, None);
    let outcome = search();
    stopwatch.stop(outcome.as_ref().map(status));
    outcome
}

impl Trace {
    #[cold]
    pub(crate) fn transfer(
        self: &Arc<Self>,
        engine: &MessageEngine,
        message: Message,
    ) -> Result<Status> {
        let watch = self.message(&message);
        let outcome = engine.transfer(message);
        watch.stop(outcome.as_ref().copied().map(Some));
        outcome
    }

    /// Each of its messages lasts as long as the batch.
    #[cold]
    pub(crate) fn batch(
        self: &Arc<Self>,
        engine: &MessageEngine,
        messages: &mut [Message],
    ) -> Result<Vec<Result<Status>>> {
        let watches: Vec<_> = messages.iter().map(|message| self.message(message)).collect();
        let outcomes = engine.batch(messages);
        for (index, watch) in watches.into_iter().enumerate() {
            watch.stop(outcomes.as_ref().and_then(|all| all[index].as_ref().copied().map(Some)));
        }
        outcomes
    }

    pub(crate) fn message(self: &Arc<Self>, message: &Message) -> Stopwatch {
        let Filter { source: peer, tag } = message.address();
        if message.is_receive() {
            self.operation("receive", peer, tag, None)
        } else {
            self.operation("send", peer, tag, Some(message.buffer().len))
        }
    }

    /// A request for collectives, from its start and through its time in the queue.
    pub(crate) fn request(self: &Arc<Self>) -> Stopwatch {
        self.operation("request", None, None, None)
    }

    fn operation(
        self: &Arc<Self>,
        name: &'static str,
        peer: Option<usize>,
        tag: Option<u64>,
        bytes: Option<usize>,
    ) -> Stopwatch {
        let recorder = &self.recorder;
        let group = self.roster.clone();
        let peer = peer.and_then(|peer| group.members.get(peer).copied());
        // Larger tags are the library's own, and no JSON number holds them.
        let tag = tag.and_then(|tag| tag.try_into().ok());
        let what = What::Operation(Operation { name, group, peer, tag, bytes, error: None });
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
    pub(crate) fn stop(self, outcome: std::result::Result<Option<Status>, &Error>) {
        self.trace.recorder.amend(self.key, |what| match (what, outcome) {
            (What::Operation(operation), Err(error)) => operation.error = Some(error.to_string()),
            (What::Operation(operation), Ok(Some(status))) if operation.bytes.is_none() => {
                operation.peer = operation.group.members.get(status.source()).copied();
                operation.tag = operation.tag.or(Some(status.tag()));
                operation.bytes = Some(status.count::<u8>());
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
