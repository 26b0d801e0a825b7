use std::io;
use std::ops::Deref;
use std::sync::Arc;

use rankwise_platform::{Access, Bell, Interest, Mapping, Process, SharedFile, Sleeper, Span};

use super::link::Link;
use super::ring::{CELLS, Header, INLINE, Reader, Ring, Writer};
use crate::channel::Watched;
use crate::heap::Heap;
use crate::{Channel, Endpoint, Envelope, Error, LEAST_LOAN, Message, Result, Slot};

/// Messages too long for a cell that may be under way.
const SLOTS: u32 = if cfg!(loom) { 2 } else { 4 };
/// Below this, a second copy is quicker than the system call and its pinning of pages.
const LEAST_PULLED: usize = 64 << 10;
/// A loan lists its pieces in its cell, after their number.
const MOST_PIECES: usize = INLINE / size_of::<Span>() - 1;

/// How a message travels. It takes the low two bits of a header's descriptor.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Way {
    Cell,
    Slot,
    /// The cell lists offsets in the sender's heap.
    Mapped,
    /// The cell lists addresses in the sender's process.
    Pulled,
}

/// A ring and its slots.
pub(super) struct RingMemory {
    mapping: Mapping,
    slot_size: usize,
}

impl RingMemory {
    const FIRST_SLOT: usize = size_of::<Ring>().next_multiple_of(4096);

    pub(super) fn size(slot_size: usize) -> usize {
        Self::FIRST_SLOT + SLOTS as usize * slot_size
    }

    pub(super) fn map(file: &SharedFile, slot_size: usize) -> io::Result<Self> {
        Ok(Self { mapping: file.map(Self::size(slot_size), Access::Write)?, slot_size })
    }

    fn slot(&self, number: u32) -> *mut u8 {
        let offset = Self::FIRST_SLOT + (number % SLOTS) as usize * self.slot_size;
        self.mapping.base().wrapping_add(offset)
    }

    /// The list of a loan: a span whose length is the number of pieces, and then the pieces. A
    /// list of one piece fits in the flag's line.
    fn list(&self, number: u32) -> *mut Span {
        self.inline(number, 0).cast()
    }
}

impl Deref for RingMemory {
    type Target = Ring;

    fn deref(&self) -> &Ring {
        // SAFETY: the mapping is aligned and long enough, any bytes are a valid ring, and all of a
        // ring's fields may change behind a shared reference.
        unsafe { &*self.mapping.base().cast() }
    }
}

/// What the peer has shared with this lane.
pub(super) struct PeerMemory {
    pub(super) ring: RingMemory,
    pub(super) heap: Mapping,
    pub(super) bell: Bell,
}

pub(crate) struct ShmChannel {
    ring: RingMemory,
    writer: Writer,
    /// The length for which `reserve` found room.
    reserved: Option<usize>,
    /// How many messages were sent after the last loan, while that may still be out.
    since_loan: Option<u32>,
    heap: Arc<Heap>,
    lends_private: bool,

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
            since_loan: None,
            heap: endpoint.heap().clone(),
            lends_private: endpoint.options().single_copy,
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

    /// Answers "ask again", unless the peer can no longer change the answer.
    #[inline]
    fn not_yet<T: Default>(&mut self) -> Result<T> {
        self.awaited = true;
        if self.peer_gone { Err(self.lost()) } else { Ok(T::default()) }
    }

    fn lost(&self) -> Error {
        Error::Lost { peer: self.link.peer }
    }

    #[cold]
    fn protocol(&self, what: &'static str) -> Error {
        Error::Protocol { peer: self.link.peer, what }
    }

    #[inline]
    fn publish(&mut self, envelope: Envelope, way: Way, len: usize) {
        let header = Header { descriptor: (len as u32) << 2 | way as u32, envelope };
        // SAFETY: `len` comes from a reservation, so the ring has room.
        unsafe { self.writer.publish(&self.ring, header) };
        self.wake_peer();
    }

    #[inline]
    fn wake_peer(&self) {
        if self.peer.ring.must_wake() {
            self.peer.bell.ring();
        }
    }

    fn is_in_heap(&self, pieces: &[Span]) -> bool {
        pieces.iter().all(|&piece| self.heap.offset_of(piece).is_some())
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
            (Way::Slot, _) => Some(self.peer.ring.slot(self.reader.next())),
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

impl Channel for ShmChannel {
    fn reserve(&mut self, len: usize) -> Result<Option<Slot>> {
        let number = self.writer.next();
        let (limit, ptr) = if len <= INLINE {
            (CELLS, self.ring.inline(number, len))
        } else if len <= self.ring.slot_size {
            (SLOTS, self.ring.slot(number))
        } else {
            return Err(Error::TooLong { len, limit: self.ring.slot_size });
        };
        if !self.writer.is_below(&self.ring, limit) {
            return self.not_yet();
        }
        self.reserved = Some(len);
        Ok(Some(Slot { ptr, streaming: false }))
    }

    fn post(&mut self, envelope: Envelope) -> Result<()> {
        let len = self.reserved.take().expect("`post` follows `reserve`");
        self.publish(envelope, if len <= INLINE { Way::Cell } else { Way::Slot }, len);
        self.since_loan = self.since_loan.map(|later| later + 1).filter(|&later| later < CELLS);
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
        self.publish(envelope, way, len);
        self.since_loan = Some(0);
        Ok(())
    }

    fn flush(&mut self) -> Result<bool> {
        if self.since_loan.is_some_and(|later| !self.writer.is_below(&self.ring, later + 1)) {
            return self.not_yet();
        }
        self.since_loan = None;
        Ok(true)
    }

    fn peek(&mut self) -> Result<Option<Message>> {
        let Some(Header { descriptor, envelope }) = self.reader.peek(&self.peer.ring) else {
            return self.not_yet();
        };
        let way = [Way::Cell, Way::Slot, Way::Mapped, Way::Pulled][descriptor as usize & 3];
        let len = descriptor as usize >> 2;
        if len > if way == Way::Cell { INLINE } else { self.ring.slot_size } {
            return Err(self.protocol("a message is longer than its room"));
        }
        if matches!(way, Way::Mapped | Way::Pulled) && self.peeked.is_none() {
            self.take_list(way, len)?;
        }
        self.peeked = Some((way, len));
        Ok(Some(Message { envelope, len, payload: self.payload(way, len) }))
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
}

impl Drop for ShmChannel {
    fn drop(&mut self) {
        if self.since_loan.is_some() {
            self.ring.withdraw();
        }
    }
}
