//! How much has gone over each link.
//!
//! Each channel has a [`Meter`] that only its own thread writes, so counting takes no lock and no
//! atomic read-modify-write. A reader adds up a link's meters.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use rankwise_platform::Birthplace;

use crate::Endpoint;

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

impl Endpoint {
    /// The counters of the link to `peer`, once a channel has opened on it. Subgroups share them.
    /// It waits for no lane.
    pub fn counters(&self, peer: usize) -> Option<LinkCounters> {
        let (linked, _) = self.seat(peer).ok()?;
        let links = self.meters().links.lock();
        let Account { mut closed, ref open } = *links.get(&linked)?;
        open.iter().for_each(|dials| dials.add_to(&mut closed));
        Some(closed)
    }
}

/// An endpoint's meters, by the connector's ranks.
pub(crate) struct Meters {
    links: Mutex<HashMap<usize, Account>>,
    birthplace: Birthplace,
}

struct Account {
    /// The sum of the meters that have been dropped.
    closed: LinkCounters,
    open: Vec<Arc<Dials>>,
}

impl Meters {
    pub(crate) fn new() -> Arc<Self> {
        Arc::new(Self { links: Mutex::default(), birthplace: Birthplace::here() })
    }

    pub(crate) fn install(self: &Arc<Self>, peer: usize, medium: Medium) -> Meter {
        let (dials, sent, received) = <(Arc<Dials>, _, _)>::default();
        let unused = Account { closed: LinkCounters { medium, sent, received }, open: Vec::new() };
        self.links.lock().entry(peer).or_insert(unused).open.push(dials.clone());
        Meter { dials, peer, medium, meters: self.clone() }
    }
}

/// One share of a link's counters, which outlast it.
pub(crate) struct Meter {
    pub(crate) dials: Arc<Dials>,
    peer: usize,
    medium: Medium,
    meters: Arc<Meters>,
}

impl Meter {
    /// Another on the same link.
    pub(crate) fn sibling(&self) -> Self {
        self.meters.install(self.peer, self.medium)
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        // In a forked child, the lock may be held by a thread of the parent's.
        if !self.meters.birthplace.is_inherited()
            && let Some(Account { closed, open }) = self.meters.links.lock().get_mut(&self.peer)
        {
            self.dials.add_to(closed);
            open.retain(|dials| !Arc::ptr_eq(dials, &self.dials));
        }
    }
}

/// It has a cache line to itself, since ranks may be threads.
#[derive(Default)]
#[repr(align(64))]
pub(crate) struct Dials {
    pub(crate) sent: Dial,
    pub(crate) received: Dial,
}

impl Dials {
    fn add_to(&self, sum: &mut LinkCounters) {
        for (dial, sum) in [(&self.sent, &mut sum.sent), (&self.received, &mut sum.received)] {
            sum.messages += dial.messages.load(Relaxed);
            sum.bytes += dial.bytes.load(Relaxed);
        }
    }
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
    pub(crate) fn count_shared(&self, len: usize) {
        self.messages.fetch_add(1, Relaxed);
        self.bytes.fetch_add(len as u64, Relaxed);
    }
}
