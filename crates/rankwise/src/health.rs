//! Joins a communicator to its rank's monitor, so that each error names the first cause.

use std::sync::{Arc, OnceLock, Weak};

use rankwise_cluster::{CallWords, Clue, Subject, Watch};
use rankwise_executor::Board;
use rankwise_platform::Birthplace;
use rankwise_transport::Abort;

use crate::trace::Trace;
use crate::{CallError, Collective, Error, Fault, Result, Signature, TransportError};

/// What the monitor sees of a communicator, and what its calls and requests keep to explain errors.
#[derive(Debug)]
pub(crate) struct Health {
    rank: usize,
    board: Arc<Board>,
    abort: Abort,
    fault: OnceLock<Fault>,
    /// The communicator owns it, so that the peers hear at once when that is dropped.
    watch: OnceLock<Weak<Watch>>,
    birthplace: Birthplace,
    pub(crate) trace: OnceLock<Weak<Trace>>,
}

impl Subject for Health {
    fn calls(&self) -> Vec<CallWords> {
        self.board.recent().into_iter().map(Signature::to_words).collect()
    }

    fn completed(&self) -> u64 {
        self.board.completed()
    }

    fn describe(&self, call: CallWords) -> String {
        Signature::from_words(call).to_string()
    }

    fn awaited(&self) -> Vec<usize> {
        self.abort.awaited()
    }

    fn stop(&self, fault: &Fault) {
        self.abort.raise(&self.fault.get_or_init(|| fault.clone()).to_string());
    }
}

impl Health {
    /// `enter` has the monitor watch it.
    pub(crate) fn start(
        rank: usize,
        board: Arc<Board>,
        abort: Abort,
        enter: impl FnOnce(Arc<dyn Subject>) -> Watch,
    ) -> (Arc<Self>, Arc<Watch>) {
        let ((fault, watch, trace), birthplace) = (Default::default(), Birthplace::here());
        let health = Arc::new(Self { rank, board, abort, fault, watch, birthplace, trace });
        let watch = Arc::new(enter(health.clone()));
        health.watch.get_or_init(|| Arc::downgrade(&watch));
        (health, watch)
    }

    pub(crate) fn rank(&self) -> usize {
        self.rank
    }

    pub(crate) fn board(&self) -> &Board {
        &self.board
    }

    pub(crate) fn abort(&self) -> &Abort {
        &self.abort
    }

    /// It comes before any lock is taken, since a thread of the parent's may have held that.
    #[inline]
    pub(crate) fn check_process(&self) -> Result<()> {
        if self.birthplace.is_inherited() { Err(Error::Forked { rank: self.rank }) } else { Ok(()) }
    }

    /// The error of a collective call. Unless it was refused before it began, all ranks are told.
    #[cold]
    pub(crate) fn call_failed(&self, collective: Collective, cause: CallError) -> Error {
        match cause {
            CallError::Mismatch { .. } | CallError::Stalled { .. } | CallError::Transport(_) => {
                self.call_broke(collective, cause)
            }
            _ => Error::Call { rank: self.rank, collective, cause },
        }
    }

    /// The same for a call that is known to have begun.
    pub(crate) fn call_broke(&self, collective: Collective, cause: CallError) -> Error {
        let fault = self.watch().map(|watch| self.blame(&watch, &cause));
        match fault.or_else(|| self.fault.get().cloned()) {
            Some(fault) => self.broken(Some(collective), fault),
            None => Error::Call { rank: self.rank, collective, cause },
        }
    }

    /// The error of a message. A peer that has left needn't concern the others.
    #[cold]
    pub(crate) fn message_failed(&self, cause: CallError) -> Error {
        let fault = match &cause {
            CallError::Transport(TransportError::Timeout { peers, after }) => {
                self.watch().map(|watch| {
                    let (rank, peers) = (watch.ranks()[self.rank], peers.clone());
                    watch.fail(Fault::Stalled { rank, peers, after: *after })
                })
            }
            CallError::Transport(cause) => self.fault_behind(cause),
            _ => None,
        };
        fault.map_or(Error::Message { rank: self.rank, cause }, |it| self.broken(None, it))
    }

    #[cold]
    pub(crate) fn window_failed(&self, cause: TransportError) -> Error {
        let fault = self.fault_behind(&cause);
        fault.map_or(Error::Window { rank: self.rank, cause }, |it| self.broken(None, it))
    }

    fn fault_behind(&self, cause: &TransportError) -> Option<Fault> {
        match (broken_link(cause), cause) {
            (Some((peer, clue)), _) => {
                let is_unexplained = |watch: &Arc<Watch>| watch.inquire(peer, clue).is_none();
                if let Some(watch) = self.watch().filter(is_unexplained)
                    && clue == Clue::BrokenLink
                {
                    watch.fail(link_fault([watch.ranks()[self.rank], peer], cause));
                }
            }
            (None, TransportError::Aborted(_) | TransportError::Timeout { .. }) => {}
            (None, _) => return None,
        }
        self.watch().and_then(|watch| watch.fault()).or_else(|| self.fault.get().cloned())
    }

    /// What a rank sees is often the wake of another's failure, so it asks before it accuses.
    fn blame(&self, watch: &Watch, cause: &CallError) -> Fault {
        let rank = watch.ranks()[self.rank];
        let fault =
            match cause {
                CallError::Mismatch { peer, ours, theirs, .. } => {
                    let (peer, number) = (watch.ranks()[*peer], theirs.number());
                    // The message may be left from an earlier call, in which this rank expected none.
                    let earlier = self.board.recent().into_iter().find(|it| it.number() == number);
                    let ours = earlier
                        .filter(|it| number < ours.number() && *it != **theirs)
                        .unwrap_or(**ours);
                    let asked = (ours.number() != number)
                        .then(|| watch.inquire(peer, Clue::StrayMessage))
                        .flatten();
                    let mut pair = [(rank, ours), (peer, **theirs)];
                    pair.sort_by_key(|it| it.0);
                    let (ranks, calls) = (pair.map(|it| it.0), pair.map(|it| it.1.to_string()));
                    let call = ours.number().min(number);
                    asked
                        .filter(|it| matches!(it, Fault::Mismatch { .. }))
                        .unwrap_or(Fault::Mismatch { call, ranks, calls })
                }
                CallError::Transport(TransportError::Timeout { peers, after }) => {
                    watch.time_out(peers.clone(), *after)
                }
                CallError::Transport(error) if let Some((peer, clue)) = broken_link(error) => {
                    watch.inquire(peer, clue).unwrap_or_else(|| link_fault([rank, peer], error))
                }
                CallError::Transport(TransportError::Aborted(why)) => {
                    Fault::Failed { rank, cause: why.to_string() }
                }
                other => Fault::Failed { rank, cause: other.to_string() },
            };
        watch.fail(fault)
    }

    fn watch(&self) -> Option<Arc<Watch>> {
        self.watch.get()?.upgrade()
    }

    fn broken(&self, collective: Option<Collective>, fault: Fault) -> Error {
        self.trace.get().and_then(Weak::upgrade).inspect(|trace| trace.note_fault(&fault));
        let (rank, fault, last_calls) = (self.rank, Box::new(fault), self.board.recent());
        Error::Broken { rank, collective, fault, last_calls }
    }
}

/// The peer whose link an error is about, and whether the link itself has failed.
fn broken_link(cause: &TransportError) -> Option<(usize, Clue)> {
    match *cause {
        TransportError::Lost { peer, was_reset: true } | TransportError::Link { peer, .. } => {
            Some((peer, Clue::BrokenLink))
        }
        // A peer that gives up a call destroys its queue pairs.
        TransportError::Lost { peer, .. } | TransportError::Rdma { peer, .. } => {
            Some((peer, Clue::HangUp))
        }
        _ => None,
    }
}

fn link_fault(ranks: [usize; 2], error: &TransportError) -> Fault {
    let cause = match error {
        TransportError::Lost { .. } => "the connection was reset or closed".into(),
        TransportError::Link { cause, .. } => cause.to_string(),
        other => other.to_string(),
    };
    Fault::Link { ranks, cause }
}
