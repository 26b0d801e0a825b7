//! A send or a receive, and the ways in which it tells of its end.

use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use rankwise_transport::Span;

use super::tray::Tray;
use crate::{Error, Result};

/// A send or a receive, with its buffer.
#[derive(Debug)]
pub enum Letter<'a> {
    /// Sends `bytes`.
    #[non_exhaustive]
    Send {
        /// The receiving rank, which may be this one.
        to: usize,
        /// What a receive may ask for.
        tag: u64,
        /// The message.
        bytes: &'a [u8],
        /// Whether it waits for its receive, however small it is.
        is_synchronous: bool,
    },
    /// Receives into the start of `bytes`.
    #[non_exhaustive]
    Receive {
        /// Which message.
        filter: Filter,
        /// Room for it. A message that is too long is an error.
        bytes: &'a mut [u8],
        /// Whether such a message is dropped. Otherwise it stays to be received.
        drops_excess: bool,
    },
}

impl<'a> Letter<'a> {
    /// A send that returns early if it is small.
    #[inline]
    pub fn send(bytes: &'a [u8], to: usize, tag: u64) -> Self {
        Self::Send { to, tag, bytes, is_synchronous: false }
    }

    /// A receive that leaves a message which is too long.
    #[inline]
    pub fn receive(bytes: &'a mut [u8], filter: Filter) -> Self {
        Self::Receive { filter, bytes, drops_excess: false }
    }

    /// Sets `is_synchronous`, if it is a send.
    #[inline]
    pub fn make_synchronous(&mut self) {
        if let Self::Send { is_synchronous, .. } = self {
            *is_synchronous = true;
        }
    }

    /// Sets `drops_excess`, if it is a receive.
    #[inline]
    pub fn drop_excess(&mut self) {
        if let Self::Receive { drops_excess, .. } = self {
            *drops_excess = true;
        }
    }
}

/// Which messages a receive or a probe takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Filter {
    /// The sender, or any.
    pub source: Option<usize>,
    /// The tag, or any that fits in 32 bits. The larger ones are for a library's own messages.
    pub tag: Option<u64>,
}

impl Filter {
    #[inline]
    pub(super) fn passes(self, status: &Status) -> bool {
        self.source.is_none_or(|source| source == status.source)
            && self.tag.map_or(status.tag <= u32::MAX.into(), |tag| tag == status.tag)
    }
}

/// What is known of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status {
    pub(super) source: usize,
    pub(super) tag: u64,
    pub(super) bytes: usize,
}

impl Status {
    /// The rank that sent it.
    pub fn source(&self) -> usize {
        self.source
    }

    /// Its tag.
    pub fn tag(&self) -> u32 {
        self.tag as u32
    }

    /// How many whole elements of `T` it has.
    pub fn count<T>(&self) -> usize {
        self.bytes.checked_div(size_of::<T>()).unwrap_or(0)
    }
}

/// Owns the buffer of a transfer that goes on in the background.
pub trait Owner: Send {
    /// The transfer. Its buffer stays borrowed until [`finish`](Self::finish).
    fn letter(&mut self) -> Letter<'_>;

    /// The transfer is over. This may start others, but its thread may be the one that drives
    /// them, so it must not wait.
    fn finish(self: Box<Self>, outcome: Result<Status>);
}

/// Where a thread waits for a transfer.
#[derive(Debug, Default)]
pub(super) struct Ticket {
    outcome: OnceLock<Result<Status>>,
    pieces: AtomicU64,
    sleep: Mutex<()>,
    done: Condvar,
}

impl Ticket {
    pub(super) fn new() -> Arc<Self> {
        Arc::default()
    }

    pub(super) fn is_done(&self) -> bool {
        self.outcome.get().is_some()
    }

    /// A count that grows as the transfer advances.
    pub(super) fn steps(&self) -> u64 {
        self.pieces.load(Relaxed) + u64::from(self.is_done())
    }

    /// Sleeps until it is done, for `most` at most.
    pub(super) fn wait(&self, most: Duration) {
        self.done.wait_while_for(&mut self.sleep.lock(), |()| !self.is_done(), most);
    }

    pub(super) fn outcome(&self) -> Result<Status> {
        self.outcome.get().expect("it is done").clone()
    }

    fn fill(&self, outcome: Result<Status>) {
        _ = self.outcome.set(outcome);
        // A waiter either sees the outcome, or sleeps by now.
        drop(self.sleep.lock());
        self.done.notify_all();
    }
}

pub(super) enum Waiter {
    Ticket(Arc<Ticket>),
    /// Not a `Box`, whose moves would void the pointers into it.
    Owner(NonNull<dyn Owner>, Arc<Ticket>, Arc<Tray>),
    /// A copy of a small message, whose sender has been told already.
    Copy(#[expect(dead_code, reason = "it keeps the bytes")] Vec<u8>),
}

// SAFETY: an owner is `Send`.
unsafe impl Send for Waiter {}

impl From<Arc<Ticket>> for Waiter {
    fn from(ticket: Arc<Ticket>) -> Self {
        Self::Ticket(ticket)
    }
}

/// A buffer that is the mailroom's until it [finishes](Self::finish) this. Dropping it finishes it
/// too, so that no caller waits for ever after a panic.
pub(super) struct Transfer {
    pub(super) bytes: Span,
    pub(super) drops_excess: bool,
    waiter: Option<Waiter>,
}

impl Transfer {
    /// # Safety
    /// The bytes are readable, and for a receive writable and unused, until the waiter is told.
    pub(super) unsafe fn new(bytes: Span, waiter: Waiter) -> Self {
        Self { bytes, drops_excess: false, waiter: Some(waiter) }
    }

    /// Finishes a send, and gives a copy that takes its place.
    pub(super) fn buffered(self, status: Status) -> Self {
        let mut copy = Vec::<u8>::with_capacity(self.bytes.len);
        // SAFETY: the bytes are readable, and the copy has room.
        unsafe { copy.as_mut_ptr().copy_from_nonoverlapping(self.bytes.ptr, self.bytes.len) };
        let bytes = Span { ptr: copy.as_mut_ptr(), len: self.bytes.len };
        self.finish(Ok(status));
        Self { bytes, drops_excess: false, waiter: Some(Waiter::Copy(copy)) }
    }

    /// Gives a receive back if it has room for a message, and else fails it.
    #[inline]
    pub(super) fn with_room_for(self, status: Status) -> Option<Self> {
        let (Status { source: peer, bytes: len, .. }, room) = (status, self.bytes.len);
        if room >= len {
            return Some(self);
        }
        self.finish(Err(Error::TooLong { peer, tag: status.tag(), len, room }));
        None
    }

    /// Finishes a receive with a whole message.
    #[inline]
    pub(super) fn receive(self, status: Status, bytes: &[u8]) {
        if let Some(receive) = self.with_room_for(Status { bytes: bytes.len(), ..status }) {
            // SAFETY: a receive's bytes are writable and unused, and there are enough.
            unsafe { receive.bytes.ptr.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
            receive.finish(Ok(status));
        }
    }

    pub(super) fn has(&self, ticket: &Arc<Ticket>) -> bool {
        matches!(&self.waiter, Some(Waiter::Owner(_, own, _)) if Arc::ptr_eq(own, ticket))
    }

    /// Puts off the deadline of whoever waits for it.
    pub(super) fn note_piece(&self) {
        if let Some(Waiter::Ticket(ticket) | Waiter::Owner(_, ticket, _)) = &self.waiter {
            // Only the thread that holds the desk writes it.
            ticket.pieces.store(ticket.pieces.load(Relaxed) + 1, Relaxed);
        }
    }

    pub(super) fn finish(mut self, outcome: Result<Status>) {
        self.tell(outcome);
    }

    fn tell(&mut self, outcome: Result<Status>) {
        match self.waiter.take() {
            Some(Waiter::Ticket(ticket)) => ticket.fill(outcome),
            Some(Waiter::Owner(owner, ticket, tray)) => {
                // SAFETY: it came from a box, and its buffer is no longer used.
                tray.put(unsafe { Box::from_raw(owner.as_ptr()) }, outcome.clone());
                ticket.fill(outcome);
            }
            Some(Waiter::Copy(_)) | None => {}
        }
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        if self.waiter.is_some() {
            self.tell(Err(rankwise_transport::Error::Aborted(
                "the communicator was dropped".into(),
            )
            .into()));
        }
    }
}
