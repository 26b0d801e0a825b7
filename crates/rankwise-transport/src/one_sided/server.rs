//! The machine that answers peers' requests for this rank's regions.

use std::sync::Arc;

use super::session::Session;
use super::status::Status;
use crate::lane::Lane;
use crate::memory::Evictions;
use crate::progress::{Backlog, Completions, Machine};

/// It has a session with each peer that has called, and with each whose death it is to notice.
pub(super) struct Server {
    /// Before the sessions, so that peers are told before their imports end.
    lane: Lane,
    sessions: Vec<Session>,
    /// The number of the lane from which peers call.
    client_lane: u32,
    evictions: Arc<Evictions>,
    status: Arc<Status>,
    completions: Completions,
}

impl Server {
    pub(super) fn new(mut lane: Lane, client_lane: u32, status: Arc<Status>) -> Self {
        lane.listen();
        let evictions = lane.endpoint().exports().watch_evictions(lane.waker());
        let completions = Completions::default();
        Self { lane, sessions: Vec::new(), client_lane, evictions, status, completions }
    }

    /// Begins a session with `peer`, unless it has had one.
    pub(super) fn add_session(&mut self, peer: usize) {
        if self.status.needs_session(peer) && !self.status.has_stopped() {
            self.status.note_session(peer);
            self.sessions.push(Session::new(peer, self.client_lane, self.status.clone()));
        }
    }

    /// Deals with a request of each session, and ends those that fail.
    fn serve(&mut self) -> bool {
        let Self { lane, status, completions, .. } = self;
        let has_evictions = self.evictions.take();
        let mut moved = false;
        self.sessions.retain_mut(|session| {
            let checked = if has_evictions { session.check_imports() } else { Ok(()) };
            match checked.and_then(|()| session.serve(lane, completions)) {
                Ok(served) => {
                    moved |= served;
                    true
                }
                Err(failure) => {
                    session.abandon(lane, &failure);
                    status.note_failure(session.peer, failure);
                    completions.wake_waiters();
                    // Another session may be waiting for the lock that this one had.
                    moved = true;
                    false
                }
            }
        });
        moved
    }
}

impl Machine for Server {
    fn poll(&mut self) -> bool {
        if self.status.has_stopped() {
            return false;
        }
        if let Err(failure) = self.lane.abort_cell().check() {
            self.lane.cancel();
            self.sessions.clear();
            self.status.note_stop(failure);
            self.completions.wake_waiters();
            return true;
        }
        for peer in self.lane.take_callers() {
            self.add_session(peer);
        }
        let moved = self.serve();
        self.lane.push();
        moved
    }

    /// A session's peer may ask at any moment, and then waits. So the worker must take over at once.
    fn backlog(&self) -> Backlog {
        if self.sessions.is_empty() { Backlog::None } else { Backlog::Heavy }
    }

    fn arm(&mut self) -> bool {
        self.lane.arm()
    }

    fn disarm(&mut self) {
        self.lane.disarm();
    }

    fn completions(&mut self) -> &mut Completions {
        &mut self.completions
    }
}

/// A linked peer that has yet to call finds its channel closed, and doesn't wait for an answer.
impl Drop for Server {
    fn drop(&mut self) {
        self.status.lock.set_served(false);
        for peer in 0..self.status.size() {
            let endpoint = self.lane.endpoint();
            if endpoint.links().get(endpoint.name_of(peer)).is_some() {
                _ = self.lane.open_as(peer, self.client_lane);
            }
        }
    }
}
