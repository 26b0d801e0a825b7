//! A queue pair that may fail, and the work of telling why.

use std::sync::Arc;
use std::time::Duration;

use rankwise_platform::Sleeper;
use rankwise_platform::verbs::FailureKind;

use super::port::Port;
use super::queue::{Breakage, Queue};
use crate::channel::Watched;
use crate::tcp::TcpChannel;
use crate::{Channel, Error, Result};

/// A dying peer's NIC may refuse a request just before its socket closes. A failure waits this
/// long for that, so as not to blame the network.
const GRACE: Duration = Duration::from_millis(50);

pub(super) struct Connection {
    /// A failure takes the place of the queue pair, so the NIC touches no memory after it.
    queue: Result<Queue>,
    /// Whether a failure has kept some request from being posted.
    dropped_requests: bool,
    control: TcpChannel,
    pub(super) port: Arc<Port>,
    pub(super) peer: usize,
}

impl Connection {
    pub(super) fn new(peer: usize, port: Arc<Port>, queue: Queue, control: TcpChannel) -> Self {
        Self { queue: Ok(queue), dropped_requests: false, control, port, peer }
    }

    pub(super) fn queue(&mut self) -> Result<&mut Queue> {
        self.queue.as_mut().map_err(|failure| failure.clone())
    }

    /// Whether some request has not been posted, and perhaps never will be.
    pub(super) fn is_backlogged(&self) -> bool {
        self.queue.as_ref().map_or(self.dropped_requests, Queue::is_backlogged)
    }

    pub(super) fn post(&mut self) {
        self.attempt(Queue::post);
    }

    /// The next immediate value from the peer.
    pub(super) fn poll(&mut self) -> Option<u32> {
        self.attempt(Queue::poll).flatten()
    }

    /// Has whatever happens from here on end a sleep. Gives what has already ended the connection;
    /// poll before [failing](Self::fail) with that, since the peer's last messages are still good.
    pub(super) fn arm(&mut self) -> Option<Error> {
        self.attempt(Queue::arm)?;
        self.control.arm();
        let fault = self.port.fault_of(self.queue.as_ref().ok()?.number());
        self.control.peek().err().or(fault.map(|fault| self.port.failure(self.peer, fault)))
    }

    pub(super) fn watch(&self, sleeper: &mut Sleeper) {
        if let Ok(queue) = &self.queue {
            queue.watch(sleeper);
            self.control.watch(sleeper);
        }
    }

    pub(super) fn disarm(&mut self) {
        self.control.disarm();
    }

    /// Stops the queue pair, and tells the peer. The first failure stays.
    #[cold]
    pub(super) fn fail(&mut self, failure: Error) {
        if self.queue.is_ok() {
            self.dropped_requests = self.is_backlogged();
            self.queue = Err(failure);
            self.control.cancel();
        }
    }

    #[inline]
    fn attempt<T>(
        &mut self,
        work: fn(&mut Queue) -> std::result::Result<T, Breakage>,
    ) -> Option<T> {
        let queue = self.queue.as_mut().ok()?;
        let number = queue.number();
        let failure = match work(queue) {
            Ok(value) => return Some(value),
            Err(breakage) => self.explain(number, &breakage),
        };
        self.fail(failure);
        None
    }

    #[cold]
    fn explain(&mut self, queue_pair: u32, breakage: &Breakage) -> Error {
        let mut cause = breakage.to_string();
        if let Some(event) = self.port.fault_of(queue_pair) {
            cause += &format!(", after the event \"{event}\"");
        }
        if matches!(breakage, Breakage::Completion(it) if it.kind == FailureKind::RetriesExceeded) {
            cause += "; the peer's port is down or out of reach";
        }
        let mut gone = self.control.peek().err();
        if gone.is_none() {
            let mut sleeper = Sleeper::default();
            self.control.watch(&mut sleeper);
            gone = sleeper.sleep(GRACE).ok().and_then(|()| self.control.peek().err());
        }
        gone.unwrap_or_else(|| self.port.failure(self.peer, cause))
    }
}
