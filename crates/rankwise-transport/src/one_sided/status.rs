//! What the server has found out, for threads that don't hold its lock.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use super::lock::Lock;
use crate::error::Error;
use crate::memory::Import;
use crate::progress::Signal;

pub(super) struct Status {
    peers: Box<[Peer]>,
    /// Why the server has stopped.
    stopped: OnceLock<Error>,
    /// The server's.
    signal: Arc<Signal>,
    pub(super) lock: Lock,
}

#[derive(Default)]
struct Peer {
    /// Whether it has had a session. None has two.
    is_known: AtomicBool,
    /// What ended that.
    failure: OnceLock<Error>,
}

impl Status {
    pub(super) fn new(rank: usize, size: usize, signal: Arc<Signal>, lock: Lock) -> Self {
        // A rank needs no session with itself.
        let peer = |it| Peer { is_known: AtomicBool::new(it == rank), ..Peer::default() };
        Self { peers: (0..size).map(peer).collect(), stopped: OnceLock::new(), signal, lock }
    }

    pub(super) fn size(&self) -> usize {
        self.peers.len()
    }

    pub(super) fn needs_session(&self, peer: usize) -> bool {
        self.peers.get(peer).is_some_and(|peer| !peer.is_known.load(Relaxed))
    }

    pub(super) fn note_session(&self, peer: usize) {
        self.peers[peer].is_known.store(true, Relaxed);
    }

    pub(super) fn note_failure(&self, peer: usize, failure: Error) {
        _ = self.peers[peer].failure.set(failure);
    }

    pub(super) fn note_stop(&self, failure: Error) {
        _ = self.stopped.set(failure);
    }

    pub(super) fn has_stopped(&self) -> bool {
        self.stopped.get().is_some()
    }

    /// Why no more notifications will come from `peer`.
    pub(super) fn failure(&self, peer: usize) -> Option<&Error> {
        self.peers[peer].failure.get().or(self.stopped.get())
    }

    /// Whether `peer` has died or left. Its memory shows nothing of that.
    #[inline]
    pub(super) fn is_gone(&self, peer: usize) -> bool {
        matches!(self.peers[peer].failure.get(), Some(Error::Lost { .. }))
    }

    /// A notification from `rank` to itself, which doesn't pass through the server.
    pub(super) fn notify_own(&self, import: &Import, rank: usize) {
        import.add_notification(rank);
        self.signal.notify();
    }
}
