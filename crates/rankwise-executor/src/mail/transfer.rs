//! A send or a receive, and the ways in which it tells of its end.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::NonNull;
use std::sync::{Arc, OnceLock};

use rankwise_transport::Span;

use crate::Result;

/// A send or a receive, with its buffer.
#[derive(Debug)]
pub enum Letter<'a> {
    /// Sends `bytes`.
    Send {
        /// The receiving rank, which may be this one.
        to: usize,
        /// What a receive may ask for.
        tag: u64,
        /// The message.
        bytes: &'a [u8],
    },
    /// Receives into the start of `bytes`.
    Receive {
        /// Which message.
        filter: Filter,
        /// Room for it. A message that is too long is an error, and stays to be received.
        bytes: &'a mut [u8],
    },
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

    /// The transfer is over. This must not use the mailroom, whose lock is held.
    fn finish(self: Box<Self>, outcome: Result<Status>);
}

/// Where a blocking call waits for its outcome.
#[derive(Default)]
pub(super) struct Ticket(OnceLock<Result<Status>>);

impl Ticket {
    pub(super) fn new() -> Arc<Self> {
        Arc::default()
    }

    pub(super) fn is_done(&self) -> bool {
        self.0.get().is_some()
    }

    pub(super) fn wait(&self) -> Result<Status> {
        self.0.wait().clone()
    }
}

pub(super) enum Waiter {
    Ticket(Arc<Ticket>),
    /// Not a `Box`, whose moves would void the pointers into it.
    Owner(NonNull<dyn Owner>),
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
    waiter: Option<Waiter>,
}

impl Transfer {
    /// # Safety
    /// The bytes are readable, and for a receive writable and unused, until the waiter is told.
    pub(super) unsafe fn new(bytes: Span, waiter: Waiter) -> Self {
        Self { bytes, waiter: Some(waiter) }
    }

    /// Finishes a send, and gives a copy that takes its place.
    pub(super) fn buffered(self, status: Status) -> Self {
        let mut copy = Vec::<u8>::with_capacity(self.bytes.len);
        // SAFETY: the bytes are readable, and the copy has room.
        unsafe { copy.as_mut_ptr().copy_from_nonoverlapping(self.bytes.ptr, self.bytes.len) };
        let bytes = Span { ptr: copy.as_mut_ptr(), len: self.bytes.len };
        self.finish(Ok(status));
        Self { bytes, waiter: Some(Waiter::Copy(copy)) }
    }

    pub(super) fn finish(mut self, outcome: Result<Status>) {
        self.tell(outcome);
    }

    fn tell(&mut self, outcome: Result<Status>) {
        match self.waiter.take() {
            Some(Waiter::Ticket(ticket)) => _ = ticket.0.set(outcome),
            Some(Waiter::Owner(owner)) => {
                // SAFETY: it came from a box, and its buffer is no longer used.
                let owner = unsafe { Box::from_raw(owner.as_ptr()) };
                // Its panic must not unwind through a caller whose own buffers are still out.
                let _ = catch_unwind(AssertUnwindSafe(|| owner.finish(outcome)));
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
