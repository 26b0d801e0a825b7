//! Joins a communicator to its rank's monitor, so that each error names the first cause.

use std::collections::VecDeque;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use rankwise_cluster::{CallWords, Clue, Subject, Watch};
use rankwise_executor::FlightRecorder;
use rankwise_platform::ForkGuard;
use rankwise_transport::progress::Caller;
use rankwise_transport::{Abort, Endpoint};

use crate::trace::Trace;
use crate::{CallError, Collective, Error, Fault, Result, Signature, TransportError};

/// What the monitor sees of a communicator, and what its calls and requests keep to explain errors.
#[derive(Debug)]
pub(crate) struct Health {
    rank: usize,
    recorder: Arc<FlightRecorder>,
    abort: Abort,
    fault: OnceLock<Fault>,
    /// The communicator owns it, so that the peers hear at once when that is dropped.
    watch: OnceLock<Weak<Watch>>,
    fork_guard: ForkGuard,
    is_closed: AtomicBool,
    /// Whether `admit` has closed it to calls, and it has yet to be closed in full.
    is_retired: AtomicBool,
    worker: Caller,
    /// Taken by whoever has it run.
    on_fault: Mutex<Option<fn(&Fault)>>,
    known: Arc<KnownFaults>,
    /// If a front end has left one, a failed call holds its stream.
    #[cfg(feature = "cuda")]
    pub(crate) consent: Mutex<Option<Consent>>,
    pub(crate) trace: OnceLock<Weak<Trace>>,
}

/// Says whether a held stream may go on.
#[cfg(feature = "cuda")]
pub(crate) struct Consent(pub(crate) Box<dyn Fn() -> bool + Send>);

#[cfg(feature = "cuda")]
impl std::fmt::Debug for Consent {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Consent")
    }
}

/// The latest faults that the program has caused or been given, on any communicator of its job.
#[derive(Debug, Default)]
pub(crate) struct KnownFaults(Mutex<VecDeque<Fault>>);

impl KnownFaults {
    const KEPT: usize = 64;

    pub(crate) fn add(&self, fault: &Fault) {
        let mut faults = self.0.lock();
        faults.retain(|known| known != fault);
        faults.push_front(fault.clone());
        faults.truncate(Self::KEPT);
    }

    pub(crate) fn contains(&self, fault: &Fault) -> bool {
        self.0.lock().contains(fault)
    }
}

impl Subject for Health {
    fn calls(&self) -> Vec<CallWords> {
        self.recorder.recent().into_iter().map(Signature::to_words).collect()
    }

    fn started(&self) -> u64 {
        self.recorder.started()
    }

    fn completed(&self) -> u64 {
        self.recorder.completed()
    }

    fn describe(&self, call: CallWords) -> String {
        Signature::from_words(call).to_string()
    }

    fn awaited(&self) -> Vec<usize> {
        self.abort.awaited()
    }

    fn stop(&self, fault: &Fault) {
        let reason = self.fault.get_or_init(|| fault.clone()).to_string();
        self.abort.raise(&reason);
        self.announce_fault();
    }

    fn warn(&self, text: String) {
        self.worker.call(move || tracing::warn!("{text}"));
    }
}

impl Health {
    /// `enter` has the monitor watch it.
    pub(crate) fn start(
        rank: usize,
        recorder: Arc<FlightRecorder>,
        abort: Abort,
        endpoint: &Endpoint,
        known: Arc<KnownFaults>,
        enter: impl FnOnce(Arc<dyn Subject>) -> Watch,
    ) -> (Arc<Self>, Arc<Watch>) {
        let health = Arc::new(Self {
            rank,
            recorder,
            abort,
            fault: OnceLock::new(),
            watch: OnceLock::new(),
            fork_guard: ForkGuard::default(),
            is_closed: AtomicBool::new(false),
            is_retired: AtomicBool::new(false),
            worker: endpoint.worker().caller(),
            on_fault: Mutex::default(),
            known,
            #[cfg(feature = "cuda")]
            consent: Mutex::default(),
            trace: OnceLock::new(),
        });
        let watch = Arc::new(enter(health.clone()));
        health.watch.get_or_init(|| Arc::downgrade(&watch));
        (health, watch)
    }

    pub(crate) fn rank(&self) -> usize {
        self.rank
    }

    pub(crate) fn recorder(&self) -> &FlightRecorder {
        &self.recorder
    }

    #[inline]
    pub(crate) fn abort(&self) -> &Abort {
        &self.abort
    }

    /// It comes before any lock is taken, since a thread of the parent's may have held that.
    #[inline]
    pub(crate) fn check_usable(&self) -> Result<()> {
        if self.is_inherited() {
            Err(Error::Forked { rank: self.rank })
        } else if self.is_closed.load(Relaxed) {
            Err(Error::Closed { rank: self.rank })
        } else {
            Ok(())
        }
    }

    #[inline]
    pub(crate) fn is_inherited(&self) -> bool {
        self.fork_guard.is_inherited()
    }

    pub(crate) fn retire(&self) {
        self.is_retired.store(true, Relaxed);
        self.is_closed.store(true, Relaxed);
    }

    /// Whether this rank still has its part in the communicator, though that may take no more calls.
    pub(crate) fn check_member(&self) -> Result<()> {
        match self.check_usable() {
            Err(Error::Closed { .. }) if self.is_retired.load(Relaxed) => Ok(()),
            usable => usable,
        }
    }

    pub(crate) fn close(&self) {
        self.is_retired.store(false, Relaxed);
        self.is_closed.store(true, Relaxed);
    }

    pub(crate) fn on_fault(&self, handler: fn(&Fault)) {
        *self.on_fault.lock() = Some(handler);
        self.announce_fault();
    }

    fn announce_fault(&self) {
        if let Some(fault) = self.fault.get().cloned()
            && let Some(handler) = self.on_fault.lock().take()
        {
            self.worker.call(move || handler(&fault));
        }
    }

    pub(crate) fn check_fault(&self) -> Result<()> {
        let fault = self.watch().and_then(|watch| watch.fault());
        fault.map_or(Ok(()), |fault| Err(self.broken(None, fault)))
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

    /// The same for a call that is known to have begun. Without a `collective` it is a message on a stream.
    pub(crate) fn call_broke(
        &self,
        collective: impl Into<Option<Collective>>,
        cause: CallError,
    ) -> Error {
        let fault = self.watch().map(|watch| watch.fail(self.blame(&watch, &cause)));
        match (fault.or_else(|| self.fault.get().cloned()), collective.into()) {
            (Some(fault), collective) => self.broken(collective, fault),
            (None, Some(collective)) => Error::Call { rank: self.rank, collective, cause },
            (None, None) => Error::Message { rank: self.rank, cause },
        }
    }

    /// Has the peers told why a collective has failed, without waiting for anything. Whoever takes
    /// the call's result will get the same fault.
    pub(crate) fn report_call(&self, cause: &CallError) {
        let Some(watch) = self.watch() else { return };
        match self.suspect(&watch, cause) {
            Suspect::Certain(fault) => _ = watch.fail(fault),
            Suspect::Stall(peers, after) => watch.time_out_later(peers, after),
            Suspect::Peer(peer, clue, otherwise) => {
                watch
                    .inquire_later(peer, clue, move |found| Some(verdict(clue, found, &otherwise)));
            }
        }
    }

    /// The same for messages. A peer that has left needn't concern the others.
    pub(crate) fn report_message(&self, cause: &CallError) {
        let (Some(watch), CallError::Transport(cause)) = (self.watch(), cause) else { return };
        let rank = watch.ranks()[self.rank];
        if let TransportError::Timeout { peers, after } = cause {
            watch.fail(Fault::Stalled { rank, peers: peers.clone(), after: *after });
        } else if let Some(cause) = cause.shortage() {
            // The peer may be waiting for a link that will never open.
            watch.fail(Fault::Failed { rank, cause });
        } else if let Some((peer, clue @ Clue::BrokenLink)) = broken_link(cause) {
            let fault = link_fault([rank, peer], cause);
            watch.inquire_later(peer, clue, move |found| found.is_none().then(|| fault.clone()));
        }
    }

    /// The error of a message. A peer that has left needn't concern the others.
    #[cold]
    pub(crate) fn message_failed(&self, cause: CallError) -> Error {
        if let CallError::Transport(TransportError::Timeout { .. }) = cause {
            self.report_message(&cause);
        }
        let fault = match &cause {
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
            // The peer may be waiting for a link that will never open.
            (None, _) => {
                let cause = cause.shortage()?;
                let watch = self.watch()?;
                watch.fail(Fault::Failed { rank: watch.ranks()[self.rank], cause });
            }
        }
        self.watch().and_then(|watch| watch.fault()).or_else(|| self.fault.get().cloned())
    }

    /// What a rank sees is often the wake of another's failure, so it asks before it accuses.
    fn blame(&self, watch: &Watch, cause: &CallError) -> Fault {
        match self.suspect(watch, cause) {
            Suspect::Certain(fault) => fault,
            Suspect::Stall(peers, after) => watch.time_out(peers, after),
            Suspect::Peer(peer, clue, otherwise) => {
                verdict(clue, watch.inquire(peer, clue), &otherwise)
            }
        }
    }

    fn suspect(&self, watch: &Watch, cause: &CallError) -> Suspect {
        let rank = watch.ranks()[self.rank];
        let failed = |cause| Suspect::Certain(Fault::Failed { rank, cause });
        match cause {
            CallError::Mismatch { peer, ours, theirs, .. } => {
                self.mismatch([rank, watch.ranks()[*peer]], **ours, **theirs)
            }
            CallError::Transport(TransportError::Timeout { peers, after }) => {
                Suspect::Stall(peers.clone(), *after)
            }
            CallError::Transport(TransportError::Aborted(why)) => failed(why.to_string()),
            CallError::Transport(error) => match broken_link(error) {
                Some((peer, clue)) => Suspect::Peer(peer, clue, link_fault([rank, peer], error)),
                None => failed(error.shortage().unwrap_or_else(|| cause.to_string())),
            },
            other => failed(other.to_string()),
        }
    }

    fn mismatch(&self, [rank, peer]: [usize; 2], ours: Signature, theirs: Signature) -> Suspect {
        let number = theirs.number();
        // The message may be left from an earlier call, in which this rank expected none.
        let earlier = self.recorder.recent().into_iter().find(|it| it.number() == number);
        let ours = earlier.filter(|&it| number < ours.number() && it != theirs).unwrap_or(ours);
        let mut pair = [(rank, ours), (peer, theirs)];
        pair.sort_by_key(|it| it.0);
        let fault = Fault::Mismatch {
            call: ours.number().min(number),
            ranks: pair.map(|it| it.0),
            calls: pair.map(|it| it.1.to_string()),
        };
        if ours.number() == number {
            Suspect::Certain(fault)
        } else {
            Suspect::Peer(peer, Clue::StrayMessage, fault)
        }
    }

    fn watch(&self) -> Option<Arc<Watch>> {
        self.watch.get()?.upgrade()
    }

    fn broken(&self, collective: Option<Collective>, fault: Fault) -> Error {
        self.trace.get().and_then(Weak::upgrade).inspect(|trace| trace.note_fault(&fault));
        self.known.add(&fault);
        let advice = self.watch().and_then(|watch| watch.advice(&fault)).map(Into::into);
        let rank = self.rank;
        let fault = Box::new(fault);
        let last_calls = self.recorder.recent();
        Error::Broken { rank, collective, fault, advice, last_calls }
    }
}

/// What a failure says before anyone has been asked.
enum Suspect {
    Certain(Fault),
    /// This peer is to be asked, and it is this fault if that knows no better.
    Peer(usize, Clue, Fault),
    /// A call has waited so long for these ranks.
    Stall(Vec<usize>, Duration),
}

/// A stray message can be explained only by another mismatch.
fn verdict(clue: Clue, found: Option<Fault>, otherwise: &Fault) -> Fault {
    let explains = |it: &Fault| clue != Clue::StrayMessage || matches!(it, Fault::Mismatch { .. });
    found.filter(explains).unwrap_or_else(|| otherwise.clone())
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
