//! The writing end of a leased ring.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use rankwise_platform::{Span, futex};

use super::distance::Distance;
use super::lease::{Lease, Tenancy};
use super::memory::{RingMemory, Way};
use super::neighbour::Neighbour;
use super::ring::{ANY, BY_DOORBELL, BY_FUTEX, CELLS, Header, INLINE, SLOTS, Side, Writer};
use crate::message::{Envelope, Slot};

/// Dropping it takes back its loans and ends the lease. The peer still gets the other messages.
pub(crate) struct Sender {
    ring: RingMemory,
    writer: Writer,
    lease: Lease,
    /// The ring's, which the neighbour keeps alive.
    tenancy: *const Tenancy,
    /// Whether no other lane can take the ring over. It is set while a message is reserved.
    is_claimed: bool,
    /// Whether it stays so for the whole lease.
    is_pinned: bool,
    /// The length for which `reserve` found room.
    reserved: Option<usize>,
    /// The number of the last loan, until `flush` has seen it come back.
    last_loan: Option<u32>,
    /// The pieces of the loans of private memory that may be out, each with its message's number.
    /// The lists in the cells won't do for copying from, since the peer can write to those.
    private_loans: VecDeque<(u32, Span)>,
    /// Not kept where ranks share cores, and so move all the time.
    distance: Option<Distance>,
    neighbour: Arc<Neighbour>,
}

// SAFETY: a tenancy may be shared.
unsafe impl Send for Sender {}

impl Sender {
    /// Leases a ring to `lane`, if one can be had. The envelope tells the peer of it.
    pub(crate) fn lease(neighbour: &Arc<Neighbour>, lane: u32) -> Option<(Self, Envelope)> {
        // SAFETY: the sender keeps the neighbour.
        let memory = |ring| unsafe { neighbour.rings.for_lease(ring) }.expect("it is one of ours");
        let lease = neighbour.leases.take(lane, |ring| memory(ring).released())?;
        let ring = memory(lease.ring);
        ring.begin_lease(lease.number, lease.start);
        let sender = Self {
            ring,
            writer: Writer::after(lease.start),
            lease,
            tenancy: neighbour.leases.tenancy(lease.ring),
            is_claimed: true,
            is_pinned: neighbour.leases.is_pinned(lease.ring),
            reserved: None,
            last_loan: None,
            private_loans: VecDeque::new(),
            distance: (!neighbour.crowded).then(Distance::default),
            neighbour: neighbour.clone(),
        };
        Some((sender, lease.encode()))
    }

    #[inline(always)]
    fn tenancy(&self) -> &Tenancy {
        // SAFETY: the neighbour is alive.
        unsafe { &*self.tenancy }
    }

    /// Returns whether the ring is still this lane's. If not, all its messages have been released.
    /// Otherwise a send or a reservation must follow.
    #[inline(always)]
    pub(crate) fn claim(&mut self) -> bool {
        if !self.is_claimed {
            self.is_claimed = self.tenancy().claim(self.lease.number, self.writer.published());
        }
        self.is_claimed
    }

    #[inline(always)]
    fn unclaim(&mut self) {
        self.reserved = None;
        if !self.is_pinned {
            self.is_claimed = false;
            self.tenancy().unclaim(self.lease.number, self.writer.published());
        }
    }

    /// `reserve`, a copy and `post` in one. Returns whether there was room.
    ///
    /// # Safety
    /// The ring is claimed. The bytes are readable, and at most [`INLINE`].
    #[inline(always)]
    pub(crate) unsafe fn send_inline(&mut self, envelope: Envelope, bytes: Span) -> bool {
        if !self.writer.is_below(&self.ring, CELLS) {
            self.unclaim();
            return false;
        }
        let cell = self.ring.inline(self.writer.next(), bytes.len);
        // SAFETY: the cell is free, and has room.
        unsafe { cell.copy_from_nonoverlapping(bytes.ptr, bytes.len) };
        self.publish(envelope, Way::Cell, bytes.len);
        true
    }

    #[inline(always)]
    fn publish(&mut self, envelope: Envelope, way: Way, len: usize) {
        let header = Header { descriptor: way.describe(len), envelope };
        // SAFETY: each caller has found room in the ring.
        unsafe { self.writer.publish(&self.ring, header) };
        self.tenancy().sent.count(len);
        self.wake_peer();
        self.writer.prepare_next(&self.ring, if way == Way::Cell { len } else { 0 });
        self.unclaim();
    }

    /// A message of the peer's has been read, and one of this rank's may follow soon.
    #[inline(always)]
    pub(crate) fn expect_answer(&self) {
        self.writer.reclaim_flag(&self.ring);
    }

    #[inline(always)]
    fn wake_peer(&self) {
        let ways = self.ring.take_sleep(Side::Reader, ANY);
        if ways != 0 {
            self.wake_peer_by(ways);
        }
    }

    #[cold]
    fn wake_peer_by(&self, ways: u32) {
        if ways & BY_FUTEX != 0 {
            futex::wake(self.ring.futex());
        }
        if ways & BY_DOORBELL != 0 {
            self.neighbour.ring_doorbell();
        }
    }

    /// Times a read of the peer's counter.
    #[inline(never)]
    fn sound_distance(&mut self) {
        let Some(distance) = &mut self.distance else { return };
        let before = Instant::now();
        let start = Instant::now();
        if self.writer.refresh(&self.ring) {
            // Less what reading the clock takes.
            distance.note(start.elapsed().saturating_sub(start - before));
        }
    }

    fn slot_way(&self) -> Way {
        if self.distance.is_some() { Way::Roaming } else { Way::Slot }
    }

    /// # Safety
    /// The ring is claimed, and `len` is at most a slot.
    pub(crate) unsafe fn reserve(&mut self, len: usize) -> Option<Slot> {
        if len > INLINE
            && self.reserved.is_none()
            && self.distance.as_mut().is_some_and(Distance::is_due)
        {
            self.sound_distance();
        }
        let number = self.writer.next();
        let (limit, ptr) = if len <= INLINE {
            (CELLS, self.ring.inline(number, len))
        } else {
            (SLOTS, self.ring.slot(number, self.slot_way(), len))
        };
        if !self.writer.is_below(&self.ring, limit) {
            self.unclaim();
            return None;
        }
        self.reserved = Some(len);
        let is_far = self.distance.as_ref().is_some_and(Distance::is_far);
        // In a cell, non-temporal stores would cost more in their fence than they save.
        let streaming = len > INLINE && is_far;
        Some(Slot { ptr, streaming, crosses_caches: self.distance.is_some() })
    }

    pub(crate) fn post(&mut self, envelope: Envelope) {
        let len = self.reserved.expect("`post` follows `reserve`");
        self.publish(envelope, if len <= INLINE { Way::Cell } else { self.slot_way() }, len);
    }

    /// # Safety
    /// As for [`Channel::lend`](crate::Channel::lend).
    pub(crate) unsafe fn lend(&mut self, envelope: Envelope, pieces: &[Span]) {
        let len = self.reserved.expect("`lend` follows `reserve`");
        let heap = &self.neighbour.heap;
        let way = if self.neighbour.is_in_heap(pieces) { Way::Mapped } else { Way::Pulled };
        let listed = pieces.iter().map(|&piece| match heap.offset_of(piece) {
            Some(offset) if way == Way::Mapped => {
                Span { ptr: std::ptr::without_provenance_mut(offset), ..piece }
            }
            _ => piece,
        });
        let number = self.writer.next();
        let list = self.ring.list(number);
        let count = Span { len: pieces.len(), ..Span::EMPTY };
        for (index, entry) in [count].into_iter().chain(listed).enumerate() {
            // SAFETY: the cell is reserved, and `borrows` saw that the list fits.
            unsafe { list.add(index).write(entry) };
        }
        self.last_loan = Some(number);
        self.publish(envelope, way, len);
        if way == Way::Pulled {
            self.prune_loans();
            let room = (SLOTS as usize * pieces.len()).saturating_sub(self.private_loans.len());
            self.private_loans.reserve(room);
            self.private_loans.extend(pieces.iter().map(|&piece| (number, piece)));
        }
    }

    /// Whether all loans are back.
    #[inline]
    pub(crate) fn flush(&mut self) -> bool {
        let Some(loan) = self.last_loan else { return true };
        let is_back = self.writer.is_below(&self.ring, self.writer.next().wrapping_sub(loan))
            // The counter means nothing once another lane has taken over.
            || !self.is_claimed && !self.tenancy().is_held(self.lease.number, self.writer.published());
        if is_back {
            self.last_loan = None;
            self.private_loans.clear();
        } else {
            self.heed_denial();
        }
        is_back
    }

    /// Has the peer ring when it next releases a message.
    pub(crate) fn arm(&mut self) {
        self.ring.announce_sleep(Side::Writer, ANY);
        self.heed_denial();
    }

    /// Forgets the loans of private memory that are known to be back.
    fn prune_loans(&mut self) {
        while self.private_loans.pop_front_if(|it| !self.writer.is_out(it.0)).is_some() {}
    }

    /// Whoever waits for its loans, or is about to sleep, sees whether the peer needs copies.
    #[inline]
    fn heed_denial(&mut self) {
        if !self.private_loans.is_empty() && self.neighbour.own_ring().denies_pulls() {
            self.copy_denied_loans();
        }
    }

    /// Copies the loans that the peer can no longer read into their slots, which they left empty.
    #[cold]
    fn copy_denied_loans(&mut self) {
        let was_claimed = self.is_claimed;
        if !self.claim() {
            return self.private_loans.clear();
        }
        self.writer.refresh(&self.ring);
        self.prune_loans();
        for loan in self.private_loans.make_contiguous().chunk_by(|a, b| a.0 == b.0) {
            let number = loan[0].0;
            let len = self.ring.slot_size;
            let mut room = Span { ptr: self.ring.slot(number, Way::Slot, len), len };
            for (_, piece) in loan {
                // SAFETY: the piece is lent until a flush or a drop, which would have forgotten
                // it. The slot was reserved for this message, which is still under way.
                room = room.skip(unsafe { piece.scatter(&[room]) });
            }
            self.ring.publish_copy(number);
        }
        self.private_loans.clear();
        if !was_claimed {
            self.unclaim();
        }
        self.wake_peer();
    }

    /// Whether the peer waits for copies of loans, which only this lane can make.
    pub(crate) fn has_private_loans(&self) -> bool {
        !self.private_loans.is_empty()
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        if self.claim() {
            self.ring.withdraw();
            self.ring.end_lease(self.lease.number);
            self.tenancy().unclaim(self.lease.number | 1, self.writer.published());
            self.wake_peer();
        }
    }
}
