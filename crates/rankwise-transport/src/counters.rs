//! How much has gone over each link.
//!
//! A [`Dial`] has one writer at a time, so counting takes no atomic read-modify-write.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// What carries a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Medium {
    /// Shared memory.
    Shm,
    /// A TCP connection.
    Tcp,
    /// RDMA queue pairs.
    Rdma,
}

/// What has gone one way over a link.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// Messages, each of at most one slot.
    pub messages: u64,
    /// Their bytes, without the transport's headers.
    pub bytes: u64,
}

/// What all lanes of one link have carried.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LinkCounters {
    /// What carries the link.
    pub medium: Medium,
    /// To the peer.
    pub sent: Traffic,
    /// From the peer.
    pub received: Traffic,
}

impl Traffic {
    pub(crate) fn sum<'a>(dials: impl Iterator<Item = &'a Dial>) -> Self {
        dials.fold(Self::default(), |sum, dial| Self {
            messages: sum.messages + dial.messages.load(Relaxed),
            bytes: sum.bytes + dial.bytes.load(Relaxed),
        })
    }
}

/// A link's own: those of its stream, and of the puts and gets that take no channel.
#[derive(Default)]
pub(crate) struct Dials {
    pub(crate) sent: Dial,
    pub(crate) received: Dial,
    pub(crate) put: Dial,
    pub(crate) got: Dial,
}

#[derive(Default)]
pub(crate) struct Dial {
    messages: AtomicU64,
    bytes: AtomicU64,
}

impl Dial {
    /// Counts a message. Only one thread at a time may.
    #[inline(always)]
    pub(crate) fn count(&self, len: usize) {
        self.messages.store(self.messages.load(Relaxed) + 1, Relaxed);
        self.bytes.store(self.bytes.load(Relaxed) + len as u64, Relaxed);
    }

    /// The same, for any number of threads.
    #[inline]
    pub(crate) fn count_shared(&self, len: usize) {
        self.messages.fetch_add(1, Relaxed);
        self.bytes.fetch_add(len as u64, Relaxed);
    }
}
