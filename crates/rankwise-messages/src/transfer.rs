//! A send, a receive or a probe that is under way.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use rankwise_transport::Span;
use rankwise_transport::progress::{Completion, Completions};

use crate::error::{Error, Result};
use crate::message::{Arrival, Excess, Filter, Status};

/// What the engine and the caller both know of it.
pub(crate) struct Record {
    pub(crate) completion: Completion<Result<Status>>,
    /// Its peer and its tag.
    pub(crate) address: Filter,
    pub(crate) is_send: bool,
    /// Its place among the engine's operations.
    pub(crate) number: u64,
    /// The message that a receive has matched, and has room for.
    pub(crate) matched: OnceLock<Arrival>,
    pieces: AtomicU64,
}

impl Record {
    #[inline]
    pub(crate) fn new(number: u64, address: Filter, is_send: bool) -> Arc<Self> {
        Arc::new(Self {
            completion: Completion::default(),
            address,
            is_send,
            number,
            matched: OnceLock::new(),
            pieces: AtomicU64::new(0),
        })
    }

    #[inline]
    pub(crate) fn is_done(&self) -> bool {
        self.completion.get().is_some()
    }

    pub(crate) fn outcome(&self) -> Result<Status> {
        self.completion.get().expect("it is done").clone()
    }

    /// A count that grows as it advances.
    pub(crate) fn steps(&self) -> u64 {
        self.pieces.load(Relaxed) + u64::from(self.is_done())
    }
}

/// A buffer that is the engine's until it [finishes](Self::finish) this.
pub(crate) struct Transfer {
    pub(crate) bytes: Span,
    pub(crate) excess: Excess,
    pub(crate) record: Arc<Record>,
}

impl Transfer {
    /// # Safety
    /// The bytes are readable, and for a receive writable and unused, until the record is done.
    #[inline]
    pub(crate) unsafe fn new(bytes: Span, excess: Excess, record: Arc<Record>) -> Self {
        Self { bytes, excess, record }
    }

    /// The bytes of a send.
    pub(crate) fn to_vec(&self) -> Vec<u8> {
        let mut copy = Vec::<u8>::with_capacity(self.bytes.len);
        // SAFETY: the bytes are readable, and the copy has room.
        unsafe {
            copy.as_mut_ptr().copy_from_nonoverlapping(self.bytes.ptr, self.bytes.len);
            copy.set_len(self.bytes.len);
        }
        copy
    }

    /// Gives a receive back if it has room for a message, and else fails it.
    #[inline]
    pub(crate) fn with_room_for(self, status: Status, done: &mut Completions) -> Option<Self> {
        if self.bytes.len >= status.bytes {
            return Some(self);
        }
        let overflow = status.overflow(status.source, self.bytes.len);
        self.finish(Err(Error::TooLong(overflow)), done);
        None
    }

    /// The room that a receive has, if the sender of a message is to learn that this is too little.
    pub(crate) fn rejection_of(&self, status: Status) -> Option<usize> {
        Some(self.bytes.len).filter(|&room| self.excess == Excess::Reject && room < status.bytes)
    }

    /// Finishes a receive with a whole message.
    ///
    /// # Safety
    /// `payload` is readable for the message's length.
    #[inline]
    pub(crate) unsafe fn receive(self, status: Status, payload: *const u8, done: &mut Completions) {
        if let Some(receive) = self.with_room_for(status, done) {
            // SAFETY: a receive's bytes are writable, and there are enough. C may send a buffer to
            // itself.
            unsafe { receive.bytes.ptr.copy_from(payload, status.bytes) };
            receive.finish(Ok(status), done);
        }
    }

    /// Puts off the deadline of whoever waits for it.
    pub(crate) fn note_piece(&self) {
        // Only the thread that holds the engine writes it.
        self.record.pieces.store(self.record.pieces.load(Relaxed) + 1, Relaxed);
    }

    #[inline]
    pub(crate) fn finish(self, outcome: Result<Status>, done: &mut Completions) {
        self.record.completion.finish(outcome, done);
    }
}
