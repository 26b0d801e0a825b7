//! Which lane has which of a link's rings.
//!
//! A lane *claims* its ring while it writes a message. At other times another lane may take the ring
//! over, once all of its messages are released. So an idle lane needn't do anything to give it up.
//!
//! A claim costs a small call a twentieth of its time, and most programs have one or two busy lanes.
//! So the first quarter of the rings is *pinned*: their lanes keep the claim until they close.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use parking_lot::Mutex;

use crate::counters::Dial;
use crate::message::Envelope;
use crate::sync::AtomicU64;

/// What a lane knows of its lease, and tells the peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Lease {
    pub(super) ring: usize,
    /// Even, and higher with each lease of the ring.
    pub(super) number: u32,
    /// The ring's messages before the lease's first.
    pub(super) start: u32,
}

impl Lease {
    pub(super) fn encode(self) -> Envelope {
        Envelope([self.ring as u64, self.number.into(), self.start.into()])
    }

    pub(super) fn decode(Envelope([ring, number, start]): Envelope) -> Self {
        Self { ring: ring as usize, number: number as u32, start: start as u32 }
    }
}

/// All that a send writes of this process's memory, besides its channel.
#[repr(align(128))]
pub(super) struct Tenancy {
    /// The number of a ring's lease, which is odd once that has ended, and above it the number of
    /// the ring's last message. Or else [`CLAIMED`].
    state: AtomicU64,
    /// Counted under the claim.
    pub(super) sent: Dial,
}

/// No lease has this number.
const CLAIMED: u64 = u64::MAX;
const MOST_LEASES: u32 = 1 << 31;

#[inline(always)]
fn word(number: u32, published: u32) -> u64 {
    u64::from(published) << 32 | u64::from(number)
}

impl Tenancy {
    /// Returns whether the ring is still the lane's. It then is until [`unclaim`](Self::unclaim).
    #[inline(always)]
    pub(super) fn claim(&self, number: u32, published: u32) -> bool {
        self.state.compare_exchange(word(number, published), CLAIMED, Acquire, Relaxed).is_ok()
    }

    /// An odd `number` ends the lease.
    #[inline(always)]
    pub(super) fn unclaim(&self, number: u32, published: u32) {
        self.state.store(word(number, published), Release);
    }

    /// Whether a lane that has no claim still has its lease.
    pub(super) fn is_held(&self, number: u32, published: u32) -> bool {
        // Acquires what the lane that took over has seen: the release of our messages.
        self.state.load(Acquire) == word(number, published)
    }
}

pub(super) struct Leases {
    tenancies: Box<[Tenancy]>,
    tenants: Mutex<Tenants>,
}

struct Tenants {
    /// By ring, its last lane, until the peer has closed that and so will read it no more.
    lanes: Vec<Option<u32>>,
    /// Where the search for an idle lane's ring goes on, so that all take turns.
    hand: usize,
}

impl Leases {
    pub(super) fn new(rings: usize) -> Self {
        let free = |_| Tenancy { state: AtomicU64::new(word(1, 0)), sent: Dial::default() };
        let tenancies = (0..rings).map(free).collect();
        Self { tenancies, tenants: Mutex::new(Tenants { lanes: vec![None; rings], hand: 0 }) }
    }

    #[inline(always)]
    pub(super) fn tenancy(&self, ring: usize) -> &Tenancy {
        &self.tenancies[ring]
    }

    pub(super) fn is_pinned(&self, ring: usize) -> bool {
        ring < self.tenancies.len() / 4
    }

    pub(super) fn sent(&self) -> impl Iterator<Item = &Dial> {
        self.tenancies.iter().map(|tenancy| &tenancy.sent)
    }

    /// Gives `lane` a ring, claimed: the first that is free, and else an idle lane's. `released`
    /// tells how many of a ring's messages are.
    pub(super) fn take(&self, lane: u32, released: impl Fn(usize) -> u32) -> Option<Lease> {
        let tenants = &mut *self.tenants.lock();
        let rings = self.tenancies.len();
        let free = (0..rings).map(|ring| (ring, true));
        let idle = (0..rings).map(|step| ((tenants.hand + step) % rings, false));
        let lease = free.chain(idle).find_map(|(ring, must_have_ended)| {
            let seen = self.tenancies[ring].state.load(Relaxed);
            let number = seen as u32;
            let published = (seen >> 32) as u32;
            let has_ended = number % 2 == 1;
            let is_taken = seen != CLAIMED
                && has_ended == must_have_ended
                && (released(ring) == published || has_ended && tenants.lanes[ring].is_none())
                && self.tenancies[ring].claim(number, published);
            let number = (number | 1).wrapping_add(1) % MOST_LEASES;
            is_taken.then_some(Lease { ring, number, start: published })
        })?;
        tenants.lanes[lease.ring] = Some(lane);
        tenants.hand = lease.ring + 1;
        Some(lease)
    }

    /// The peer will read no more of `lane`'s rings.
    pub(super) fn note_closed(&self, lane: u32) {
        for tenant in &mut self.tenants.lock().lanes {
            tenant.take_if(|tenant| *tenant == lane);
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_ring_is_taken_over_only_when_it_is_unclaimed_and_all_is_released() {
        let leases = Leases::new(1);
        let first = leases.take(10, |_| 0).unwrap();
        assert_eq!(leases.take(11, |_| 0), None);
        leases.tenancy(0).unclaim(first.number, 3);
        assert_eq!(leases.take(11, |_| 2), None);
        let second = leases.take(11, |_| 3).unwrap();
        assert_eq!(second, Lease { ring: 0, number: first.number + 2, start: 3 });
        leases.tenancy(0).unclaim(second.number, 3);
        assert!(!leases.tenancy(0).claim(first.number, 3));
    }

    #[test]
    fn unread_messages_keep_a_ring_until_both_ends_have_closed() {
        let leases = Leases::new(1);
        let lease = leases.take(10, |_| 0).unwrap();
        leases.tenancy(0).unclaim(lease.number | 1, 3);
        assert_eq!(leases.take(11, |_| 0), None);
        leases.note_closed(10);
        assert_eq!(leases.take(11, |_| 0).unwrap().start, 3);
    }
}
