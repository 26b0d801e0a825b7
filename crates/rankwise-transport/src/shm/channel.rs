use std::sync::Arc;
use std::time::Instant;

use rankwise_platform::{Interest, Process, Sleeper, Span};

use super::distance::Distance;
use super::link::Link;
use super::memory::{MOST_PIECES, PeerMemory, RingMemory, SLOTS, Way};
use super::ring::{CELLS, Header, INLINE, Reader, Writer};
use crate::channel::{Reach, Watched};
use crate::memory::Heap;
use crate::{Channel, Endpoint, Envelope, Error, LEAST_LOAN, Message, Result, Slot};

/// Below this, a second copy is quicker than the system call and its pinning of pages.
const LEAST_PULLED: usize = 64 << 10;
/// Below this, non-temporal stores cost more in their fence than they save.
const LEAST_STREAMED: usize = 8 << 10;

pub(crate) struct ShmChannel {
    ring: RingMemory,
    writer: Writer,
    /// The length for which `reserve` found room.
    reserved: Option<usize>,
    /// The number of the last loan, until `flush` has seen it come back.
    last_loan: Option<u32>,
    heap: Arc<Heap>,
    lends_private: bool,
    /// Not kept where ranks share cores, and so move all the time.
    distance: Option<Distance>,

    peer: PeerMemory,
    reader: Reader,
    /// The way and length of the message that `peek` found.
    peeked: Option<(Way, usize)>,
    /// Its pieces, if it is a loan: checked, and copied out of the peer's reach.
    pieces: Vec<Span>,
    /// Holds a fetched loan.
    bounce: Vec<u8>,
    fetched: bool,

    link: Arc<Link>,
    awaited: bool,
    peer_gone: bool,
}

impl ShmChannel {
    pub(super) fn new(
        link: Arc<Link>,
        ring: RingMemory,
        peer: PeerMemory,
        endpoint: &Endpoint,
    ) -> Self {
        Self {
            // Its pages cost nothing until a loan is fetched.
            bounce: vec![0; ring.slot_size],
            ring,
            writer: Writer::default(),
            reserved: None,
            last_loan: None,
            heap: endpoint.heap().clone(),
            lends_private: endpoint.options().single_copy,
            distance: (!endpoint.options().crowded).then(Distance::default),
            peer,
            reader: Reader::default(),
            peeked: None,
            pieces: Vec::with_capacity(MOST_PIECES),
            fetched: false,
            link,
            awaited: false,
            peer_gone: false,
        }
    }

    /// `reserve`, a copy and `post` in one, for a message that fits in its cell.
    ///
    /// # Safety
    /// The bytes are readable, and at most [`INLINE`].
    #[inline(always)]
    pub(crate) unsafe fn send_inline(&mut self, envelope: Envelope, bytes: Span) -> Result<bool> {
        if !self.writer.is_below(&self.ring, CELLS) {
            return self.not_yet();
        }
        let cell = self.ring.inline(self.writer.next(), bytes.len);
        // SAFETY: the cell is free, and has room.
        unsafe { cell.copy_from_nonoverlapping(bytes.ptr, bytes.len) };
        self.reserved = None;
        self.publish(envelope, Way::Cell, bytes.len);
        // In a full ring the peer has yet to read those lines.
        if self.writer.is_below(&self.ring, CELLS) {
            self.ring.claim(self.writer.next(), bytes.len);
        }
        Ok(true)
    }

    pub(crate) fn is_withdrawn(&self) -> bool {
        self.peer.ring.is_withdrawn()
    }

    /// Answers "ask again", unless the peer can no longer change the answer.
    #[inline]
    fn not_yet<T: Default>(&mut self) -> Result<T> {
        self.awaited = true;
        if self.peer_gone { Err(self.lost()) } else { Ok(T::default()) }
    }

    fn lost(&self) -> Error {
        Error::Lost { peer: self.link.peer, was_reset: false }
    }

    #[cold]
    fn protocol(&self, what: &'static str) -> Error {
        Error::Protocol { peer: self.link.peer, what }
    }

    #[inline(always)]
    fn publish(&mut self, envelope: Envelope, way: Way, len: usize) {
        let header = Header { descriptor: (len as u32) << 3 | way as u32, envelope };
        // SAFETY: each caller has found room in the ring.
        unsafe { self.writer.publish(&self.ring, header) };
        self.wake_peer();
    }

    #[inline]
    fn wake_peer(&self) {
        if self.peer.ring.must_wake() {
            self.peer.bell.ring();
        }
    }

    /// Times a read of the peer's counter, which a large message needs anyway.
    #[inline(never)]
    fn sound_distance(&mut self) {
        let Some(distance) = &mut self.distance else { return };
        let [before, start] = [Instant::now(), Instant::now()];
        if self.writer.refresh(&self.ring) {
            // Less what reading the clock takes.
            distance.note(start.elapsed().saturating_sub(start - before));
        }
    }

    fn slot_way(&self) -> Way {
        if self.distance.is_some() { Way::Roaming } else { Way::Slot }
    }

    fn is_far(&self) -> bool {
        self.distance.as_ref().is_some_and(Distance::is_far)
    }

    fn is_in_heap(&self, pieces: &[Span]) -> bool {
        pieces.iter().all(|&piece| self.heap.offset_of(piece).is_some())
    }

    /// Checks a message that isn't in its cell, and gives its bytes if they can be read in place.
    fn peek_beyond_cell(&mut self, way: u32, len: usize) -> Result<Option<*const u8>> {
        let known = [Way::Slot, Way::Roaming, Way::Mapped, Way::Pulled];
        let way = known.into_iter().find(|&it| it as u32 == way && len <= self.ring.slot_size);
        let way = way.ok_or_else(|| self.protocol("a message is longer than its room"))?;
        if matches!(way, Way::Mapped | Way::Pulled) && self.peeked.is_none() {
            self.take_list(way, len)?;
        }
        self.peeked = Some((way, len));
        Ok(self.payload(way, len))
    }

    /// Reads a loan's list into `self.pieces`. A mapped loan's become addresses in this process.
    fn take_list(&mut self, way: Way, len: usize) -> Result<()> {
        let list = self.peer.ring.list(self.reader.next());
        // SAFETY: the cell is ours until the release, and holds `MOST_PIECES + 1` spans.
        let count = unsafe { list.read() }.len.min(MOST_PIECES);
        self.pieces.clear();
        // SAFETY: as above.
        self.pieces.extend((1..=count).map(|index| unsafe { list.add(index).read() }));
        let total = self.pieces.iter().fold(0, |sum: usize, piece| sum.saturating_add(piece.len));
        if total != len {
            return Err(self.protocol("the pieces of a loan don't add up"));
        }
        if way == Way::Mapped {
            let ends = self.pieces.iter().map(|piece| piece.ptr.addr().saturating_add(piece.len));
            let covered = self.peer.heap.cover(ends.max().unwrap_or(0));
            covered.map_err(|cause| Error::link(self.link.peer, cause))?;
            for piece in &mut self.pieces {
                piece.ptr = self.peer.heap.base().wrapping_add(piece.ptr.addr());
            }
        }
        Ok(())
    }

    /// The peeked message's bytes, if they lie in one piece that this process can address.
    #[inline]
    fn payload(&self, way: Way, len: usize) -> Option<*const u8> {
        match (way, &self.pieces[..]) {
            (Way::Cell, _) => Some(self.peer.ring.inline(self.reader.next(), len)),
            (Way::Slot | Way::Roaming, _) => {
                Some(self.peer.ring.slot(self.reader.next(), way, len))
            }
            (Way::Mapped, [piece]) => Some(piece.ptr),
            _ => self.fetched.then_some(self.bounce.as_ptr()),
        }
    }

    /// # Safety
    /// `targets` are writable, unused, and as long as the peeked loan.
    unsafe fn copy_loan(&self, way: Way, targets: &[Span]) -> Result<()> {
        if way == Way::Pulled {
            // SAFETY: the caller vouches for the targets.
            return unsafe { self.link.process.read(&self.pieces, targets) }.map_err(|cause| {
                let left = self.peer.ring.is_withdrawn()
                    || Sleeper::is_ready(&self.link.socket, Interest::Close);
                if left { self.lost() } else { Error::link(self.link.peer, cause) }
            });
        }
        let mut targets = targets.iter().copied();
        let mut target = Span::EMPTY;
        for mut piece in self.pieces.iter().copied() {
            while piece.len > 0 {
                if target.len == 0 {
                    let Some(next) = targets.next() else { return Ok(()) };
                    target = next;
                }
                // SAFETY: the piece is within our mapping, and the caller vouches for the target.
                let copied = unsafe { piece.scatter(&[target]) };
                (piece, target) = (piece.skip(copied), target.skip(copied));
            }
        }
        Ok(())
    }
}

impl crate::channel::sealed::Sealed for ShmChannel {}

impl Channel for ShmChannel {
    fn reserve(&mut self, len: usize) -> Result<Option<Slot>> {
        if len >= LEAST_STREAMED && self.reserved.is_none() {
            self.sound_distance();
        }
        let number = self.writer.next();
        let (limit, ptr) = if len <= INLINE {
            (CELLS, self.ring.inline(number, len))
        } else if len <= self.ring.slot_size {
            (SLOTS, self.ring.slot(number, self.slot_way(), len))
        } else {
            return Err(Error::TooLong { len, limit: self.ring.slot_size });
        };
        if !self.writer.is_below(&self.ring, limit) {
            return self.not_yet();
        }
        self.reserved = Some(len);
        let streaming = len >= LEAST_STREAMED && self.is_far();
        Ok(Some(Slot { ptr, streaming, crosses_caches: self.distance.is_some() }))
    }

    fn post(&mut self, envelope: Envelope) -> Result<()> {
        let len = self.reserved.take().expect("`post` follows `reserve`");
        self.publish(envelope, if len <= INLINE { Way::Cell } else { self.slot_way() }, len);
        Ok(())
    }

    fn borrows(&self, pieces: &[Span]) -> bool {
        let len = Span::total(pieces);
        let pulled = || len >= LEAST_PULLED && self.lends_private && self.ring.allows_pulls();
        len >= LEAST_LOAN && pieces.len() <= MOST_PIECES && (self.is_in_heap(pieces) || pulled())
    }

    unsafe fn lend(&mut self, envelope: Envelope, pieces: &[Span]) -> Result<()> {
        let len = self.reserved.take().expect("`lend` follows `reserve`");
        let way = if self.is_in_heap(pieces) { Way::Mapped } else { Way::Pulled };
        let listed = pieces.iter().map(|&piece| match self.heap.offset_of(piece) {
            Some(offset) if way == Way::Mapped => {
                Span { ptr: std::ptr::without_provenance_mut(offset), ..piece }
            }
            _ => piece,
        });
        let list = self.ring.list(self.writer.next());
        let count = Span { len: pieces.len(), ..Span::EMPTY };
        for (index, entry) in [count].into_iter().chain(listed).enumerate() {
            // SAFETY: the cell is reserved, and `borrows` saw that the list fits.
            unsafe { list.add(index).write(entry) };
        }
        self.last_loan = Some(self.writer.next());
        self.publish(envelope, way, len);
        Ok(())
    }

    fn flush(&mut self) -> Result<bool> {
        let next = self.writer.next();
        if self
            .last_loan
            .is_some_and(|loan| !self.writer.is_below(&self.ring, next.wrapping_sub(loan)))
        {
            return self.not_yet();
        }
        self.last_loan = None;
        Ok(true)
    }

    #[inline(always)]
    fn peek(&mut self) -> Result<Option<Message>> {
        let Some(Header { descriptor, envelope }) = self.reader.peek(&self.peer.ring) else {
            return self.not_yet();
        };
        let len = descriptor as usize >> 3;
        let payload = if descriptor & 7 == Way::Cell as u32 && len <= INLINE {
            self.peeked = Some((Way::Cell, len));
            Some(self.peer.ring.inline(self.reader.next(), len).cast_const())
        } else {
            self.peek_beyond_cell(descriptor & 7, len)?
        };
        Ok(Some(Message { envelope, len, payload }))
    }

    fn fetch(&mut self) -> Result<Option<*const u8>> {
        let (way, len) = self.peeked.expect("`fetch` follows `peek`");
        if self.payload(way, len).is_none() {
            let target = Span::of_mut(&mut self.bounce[..len]);
            // SAFETY: the bounce buffer is ours.
            unsafe { self.copy_loan(way, &[target])? };
            self.fetched = true;
        }
        Ok(self.payload(way, len))
    }

    unsafe fn read_into(&mut self, pieces: &[Span]) -> Result<bool> {
        let (way, len) = self.peeked.expect("`read_into` follows `peek`");
        if pieces.len() > Process::MOST_SPANS {
            self.fetch()?;
        }
        // SAFETY: the caller vouches for the pieces, and the payload lives until the release.
        unsafe {
            match self.payload(way, len) {
                Some(ptr) => _ = Span { ptr: ptr.cast_mut(), len }.scatter(pieces),
                None => self.copy_loan(way, pieces)?,
            }
        }
        Ok(true)
    }

    #[inline(always)]
    fn release(&mut self) -> Result<()> {
        let (way, _) = self.peeked.take().expect("`release` follows `peek`");
        self.fetched = false;
        if matches!(way, Way::Mapped | Way::Pulled) && self.peer.ring.is_withdrawn() {
            return Err(self.lost());
        }
        self.reader.release(&self.peer.ring);
        self.wake_peer();
        Ok(())
    }

    fn cancel(&mut self) {
        self.ring.withdraw();
        self.peer.bell.ring();
    }
}

impl Watched for ShmChannel {
    fn queues(&self) -> bool {
        false
    }

    fn push(&mut self) {}

    fn arm(&mut self) {
        self.awaited = false;
        self.ring.announce_sleep();
    }

    fn is_awaited(&self) -> bool {
        self.awaited
    }

    fn watch(&self, sleeper: &mut Sleeper) {
        if self.awaited {
            sleeper.watch(&self.link.socket, Interest::Close);
        }
    }

    fn disarm(&mut self) {
        self.ring.announce_awake();
        // Noted now and acted on at the next look, which still finds what the peer sent before.
        self.peer_gone |= self.peer.ring.is_withdrawn()
            || self.awaited && Sleeper::is_ready(&self.link.socket, Interest::Close);
    }

    fn reach(&mut self) -> Reach<'_> {
        self.link.heap.get().map_or(Reach::Messages, Reach::Heap)
    }
}

impl Drop for ShmChannel {
    fn drop(&mut self) {
        self.cancel();
    }
}
