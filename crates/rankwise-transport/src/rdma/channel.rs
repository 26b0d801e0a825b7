mod renewal;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rankwise_platform::verbs::Verb;
use rankwise_platform::{Sleeper, Span};

use super::connection::Connection;
use super::direct::Accesses;
use super::port::Pinned;
use super::reader::Reader;
use super::wire::{Area, Counts, HEADER, Header, History, MOST_PIECES, Piece, Room, SHORT, Signal};
use crate::channel::{Reach, Watched};
use crate::memory::{Hold, Registry};
use crate::{Channel, Endpoint, Envelope, Error, Message, Result, Rights, Slot};

/// Below this, a copy is quicker than the loan's further round trip.
const LEAST_LENT: usize = 32 << 10;
/// A closing channel looks this often, since another lane may take the news off the socket.
const LINGER_NAP: Duration = Duration::from_millis(10);

/// The peer's credit shows that it has a message, so a room is written again without waiting for
/// the write's completion.
pub(super) struct RdmaChannel {
    /// First, so that the NIC stops before any memory below is let go.
    pub(super) connection: Connection,
    pub(super) registry: Arc<Registry>,
    area: Area,

    outbox: Pinned,
    /// The length for which `reserve` found room.
    reserved: Option<usize>,
    sent: Counts,
    history: History,
    /// Those of them that the peer has released.
    credit: Counts,
    /// A hold on each piece that is out on loan, with the number of its message.
    lent: VecDeque<(u8, Hold)>,
    /// The number of the request that carries the latest message.
    last_write: u64,

    inbox: Pinned,
    arrived: VecDeque<Room>,
    received: Counts,
    released: Counts,
    /// Those of them that the peer has been told of.
    reported: Counts,
    /// The header of the message that `peek` found: checked, and out of the peer's reach.
    peeked: Option<Header>,
    reader: Reader,

    pub(super) accesses: Accesses,
    awaited: bool,
    linger: Duration,
}

impl RdmaChannel {
    pub(super) fn new(
        connection: Connection,
        [inbox, outbox]: [Pinned; 2],
        endpoint: &Endpoint,
    ) -> Self {
        let slot_size = endpoint.options().slot_size;
        let [sent, credit, received, released, reported] = [Counts::default(); 5];
        Self {
            connection,
            registry: endpoint.registry().clone(),
            area: Area { slot_size },
            outbox,
            reserved: None,
            sent,
            history: History::default(),
            credit,
            lent: VecDeque::with_capacity(usize::from(Room::Slot.count()) * MOST_PIECES),
            last_write: 0,
            inbox,
            arrived: VecDeque::with_capacity((Room::Cell.count() + Room::Slot.count()).into()),
            received,
            released,
            reported,
            peeked: None,
            reader: Reader::new(),
            accesses: Accesses::new(slot_size),
            awaited: false,
            linger: endpoint.options().linger,
        }
    }

    /// Posts what is queued, and takes in what has happened.
    pub(super) fn exchange(&mut self) {
        self.connection.post();
        while let Some(immediate) = self.connection.poll() {
            self.take_in(immediate);
        }
        // Completions free places.
        self.connection.post();
    }

    fn take_in(&mut self, immediate: u32) {
        if let Err(what) = self.hear(Signal::decode(immediate)) {
            self.connection.fail(Error::Protocol { peer: self.connection.peer, what });
        }
    }

    fn hear(
        &mut self,
        Signal { filled, released }: Signal,
    ) -> std::result::Result<(), &'static str> {
        let in_flight = |credit, room| self.sent.since(credit, room);
        if Room::BOTH.iter().any(|&room| in_flight(released, room) > in_flight(self.credit, room)) {
            return Err("it released a message that wasn't sent");
        }
        self.credit = released;
        let is_back = |(number, _): &mut (u8, Hold)| {
            number.wrapping_sub(released.of(Room::Slot)) >= Room::Slot.count()
        };
        while self.lent.pop_front_if(is_back).is_some() {}
        if let Some(room) = filled {
            if self.received.since(self.released, room) == room.count() {
                return Err("it sent a message without credit");
            }
            self.received.bump(room);
            self.arrived.push_back(room);
        }
        Ok(())
    }

    /// Answers "ask again", unless the peer can no longer change the answer.
    pub(super) fn not_yet<T: Default>(&mut self) -> Result<T> {
        self.awaited = true;
        self.connection.check().map(|()| T::default())
    }

    /// Looks, and if that finds nothing, looks again after an [`exchange`](Self::exchange).
    fn soon(&mut self, look: impl Fn(&Self) -> bool) -> bool {
        look(self) || {
            self.exchange();
            look(self)
        }
    }

    /// The payload of the next message that takes `room`.
    fn outgoing(&self, room: Room, len: usize) -> Span {
        self.outbox.span(self.area.payload(room, self.sent.of(room)), len)
    }

    /// The payload of the oldest message that has arrived.
    fn incoming(&self, len: usize) -> Span {
        let room = self.arrived[0];
        self.inbox.span(self.area.payload(room, self.released.of(room)), len)
    }

    /// Queues the write of `header` and of the `body` bytes that follow it in the next `room`.
    fn write(&mut self, room: Room, header: Header, body: usize) -> Result<()> {
        self.connection.check()?;
        let number = self.sent.bump(room);
        self.history.add(room);
        // SAFETY: the room is free.
        unsafe { self.header_of(room, number).write_unaligned(header) };
        self.transmit(room, number, body);
        self.connection.port.count(|counters| {
            counters.messages += 1;
            counters.bytes_copied += if header.pieces == 0 { body as u64 } else { 0 };
        });
        // Short messages wait, so that a burst of them takes one call of the driver.
        if room == Room::Slot {
            self.connection.post();
        }
        Ok(())
    }

    fn header_of(&self, room: Room, number: u8) -> *mut Header {
        self.outbox.span(self.area.payload(room, number) - HEADER, HEADER).ptr.cast()
    }

    /// Queues the write of a message that has no credit yet, or leaves it to the next queue pair.
    fn transmit(&mut self, room: Room, number: u8, body: usize) {
        let Ok(queue) = self.connection.queue() else { return self.connection.defer() };
        let start = self.area.payload(room, number) - HEADER;
        let signal = Signal { filled: Some(room), released: self.released };
        let (verb, at) = (Verb::WriteWithImmediate(signal.encode()), queue.inbox.skip(start));
        let bytes = self.outbox.span(start, HEADER + body);
        // SAFETY: the room is registered, and stays as it is until its credit is back.
        unsafe { queue.add(verb, bytes, self.outbox.keys().local, at) };
        (self.last_write, self.reported) = (queue.latest(), self.released);
    }

    /// Queues a write that only returns credit, and gives its number.
    fn report(&mut self) -> Option<u64> {
        let queue = self.connection.queue().ok()?;
        let signal = Signal { filled: None, released: self.released };
        // SAFETY: it names no memory.
        unsafe {
            queue.add(Verb::WriteWithImmediate(signal.encode()), Span::EMPTY, 0, queue.inbox)
        };
        self.reported = self.released;
        Some(queue.latest())
    }

    fn check_header(&mut self) -> Option<Header> {
        let payload = self.incoming(0).ptr;
        // SAFETY: a header stands before each payload, and the completion says that it has landed.
        let header = unsafe { payload.sub(HEADER).cast::<Header>().read_unaligned() };
        let (len, pieces) = (header.len as usize, header.pieces as usize);
        let fits = match self.arrived[0] {
            Room::Cell => len <= SHORT && pieces == 0,
            Room::Slot => len <= self.area.slot_size && pieces <= MOST_PIECES,
        };
        self.reader.clear();
        // SAFETY: the least slot holds the longest list.
        let adds_up = fits
            && (pieces == 0 || unsafe { self.reader.take_list(payload.cast(), pieces) } == len);
        adds_up.then_some(header)
    }

    /// Returns whether the peeked loan has been read.
    ///
    /// # Safety
    /// As for [`Reader::start`].
    unsafe fn read_loan(&mut self) -> Result<bool> {
        // SAFETY: the contracts are the same.
        let last_read = unsafe { self.reader.start(self.connection.queue()?) };
        self.await_completion(last_read)
    }

    /// Returns whether request `number` is complete, or else has its completion end a sleep.
    pub(super) fn await_completion(&mut self, number: u64) -> Result<bool> {
        self.connection.queue()?.has_completed(number);
        self.exchange();
        Ok(self.connection.queue()?.has_completed(number) || self.not_yet()?)
    }

    /// What a channel that began to close at `start` should sleep on, and how long, if it must wait
    /// on. Ending the queue pair discards what the peer's NIC doesn't have yet.
    pub(super) fn next_nap(&mut self, start: Instant) -> Option<(Sleeper, Duration)> {
        let left = self.linger.checked_sub(start.elapsed()).filter(|_| !self.is_settled())?;
        self.arm();
        self.exchange();
        let mut sleeper = Sleeper::default();
        self.connection.watch(&mut sleeper);
        (!self.is_settled()).then_some((sleeper, left.min(LINGER_NAP)))
    }

    /// Whether all that was sent has arrived, or never will.
    fn is_settled(&mut self) -> bool {
        match self.connection.queue() {
            Ok(queue) => queue.has_completed(self.last_write),
            Err(_) => {
                self.connection.check().is_err() || self.last_write == 0 || self.sent == self.credit
            }
        }
    }
}

impl crate::channel::sealed::Sealed for RdmaChannel {}

impl Channel for RdmaChannel {
    fn reserve(&mut self, len: usize) -> Result<Option<Slot>> {
        if len > self.area.slot_size {
            return Err(Error::TooLong { len, limit: self.area.slot_size });
        }
        let room = Room::for_len(len);
        if !self.soon(|it| it.sent.since(it.credit, room) < room.count()) {
            return self.not_yet();
        }
        self.reserved = Some(len);
        Ok(Some(Slot {
            ptr: self.outgoing(room, len).ptr,
            streaming: false,
            crosses_caches: false,
        }))
    }

    fn post(&mut self, envelope: Envelope) -> Result<()> {
        let len = self.reserved.take().expect("`post` follows `reserve`");
        self.write(Room::for_len(len), Header { envelope, len: len as u32, pieces: 0 }, len)
    }

    fn borrows(&self, pieces: &[Span]) -> bool {
        Span::total(pieces) >= LEAST_LENT.min(self.area.slot_size)
            && pieces.len() <= MOST_PIECES
            && pieces.iter().all(|&piece| self.registry.find(piece, Rights::Read).is_some())
    }

    unsafe fn lend(&mut self, envelope: Envelope, pieces: &[Span]) -> Result<()> {
        let len = self.reserved.take().expect("`lend` follows `reserve`");
        let (list, number) = (self.outgoing(Room::Slot, 0).ptr, self.sent.of(Room::Slot));
        for (index, &span) in pieces.iter().enumerate() {
            let hold = self.registry.find(span, Rights::Read).expect("a loan stays registered");
            let (address, key) = (span.ptr.addr() as u64, hold.keys.remote);
            let piece = Piece { address, len: span.len as u32, key };
            // SAFETY: the slot is reserved, and `borrows` saw that the list fits.
            unsafe { list.cast::<Piece>().add(index).write_unaligned(piece) };
            self.lent.push_back((number, hold));
        }
        let header = Header { envelope, len: len as u32, pieces: pieces.len() as u32 };
        self.write(Room::Slot, header, size_of::<Piece>() * pieces.len())
    }

    fn flush(&mut self) -> Result<bool> {
        self.connection.post();
        let flushed = self.soon(|it| it.lent.is_empty() && !it.connection.is_backlogged());
        if flushed { Ok(true) } else { self.not_yet() }
    }

    fn peek(&mut self) -> Result<Option<Message>> {
        self.connection.post();
        if !self.soon(|it| !it.arrived.is_empty()) {
            return self.not_yet();
        }
        self.peeked = self.peeked.or_else(|| self.check_header());
        let (peer, what) = (self.connection.peer, "a message doesn't match its room");
        let Header { envelope, len, pieces } = self.peeked.ok_or(Error::Protocol { peer, what })?;
        let payload = (pieces == 0).then(|| self.incoming(0).ptr.cast_const());
        Ok(Some(Message { envelope, len: len as usize, payload }))
    }

    fn fetch(&mut self) -> Result<Option<*const u8>> {
        let Header { len, pieces, .. } = self.peeked.expect("`fetch` follows `peek`");
        let slot = self.incoming(len as usize);
        assert!(!self.reader.is_aimed_at_caller(), "`fetch` doesn't follow `read_into`");
        self.reader.aim_at_slot(slot, self.inbox.keys().local);
        // SAFETY: the slot is ours until the release.
        let whole = pieces == 0 || unsafe { self.read_loan()? };
        Ok(whole.then_some(slot.ptr))
    }

    unsafe fn read_into(&mut self, pieces: &[Span]) -> Result<bool> {
        let header = self.peeked.expect("`read_into` follows `peek`");
        if header.pieces > 0 {
            self.reader.aim_at_caller(pieces, &self.registry);
        }
        if self.reader.is_aimed_at_caller() {
            // SAFETY: the caller vouches for the pieces.
            return unsafe { self.read_loan() };
        }
        if self.fetch()?.is_none() {
            return Ok(false);
        }
        // SAFETY: the caller vouches for the pieces, and the payload lives until the release.
        let copied = unsafe { self.incoming(header.len as usize).scatter(pieces) };
        self.connection.port.count(|counters| counters.bytes_copied += copied as u64);
        Ok(true)
    }

    fn release(&mut self) -> Result<()> {
        let was_loan = self.peeked.take().expect("`release` follows `peek`").pieces > 0;
        let room = self.arrived.pop_front().expect("it was peeked at");
        self.reader.clear();
        self.released.bump(room);
        // Credit rides on our next message, unless the peer may be waiting for it.
        let is_due = was_loan || self.released.since(self.reported, room) >= room.count() / 2;
        if is_due && let Some(report) = self.report() {
            // A lender that never hears of this would take us for lost, so it too must get there.
            self.last_write = if was_loan { report } else { self.last_write };
            self.connection.post();
        }
        Ok(())
    }

    fn cancel(&mut self) {
        self.connection.fail(Error::Aborted("the channel was cancelled".into()));
        self.lent.clear();
        self.reader.clear();
    }
}

impl Watched for RdmaChannel {
    fn queues(&self) -> bool {
        true
    }

    fn push(&mut self) {
        self.connection.post();
        self.soon(|it| !it.connection.is_backlogged());
    }

    fn arm(&mut self) {
        self.awaited = false;
        if let Some(end) = self.connection.arm() {
            self.exchange();
            self.connection.fail(end);
        }
    }

    fn is_awaited(&self) -> bool {
        self.awaited
    }

    fn watch(&self, sleeper: &mut Sleeper) {
        if self.awaited || self.connection.is_backlogged() {
            self.connection.watch(sleeper);
        }
    }

    fn disarm(&mut self) {
        self.connection.disarm();
    }

    fn reach(&mut self) -> Reach<'_> {
        Reach::Direct(self)
    }
}

impl Drop for RdmaChannel {
    fn drop(&mut self) {
        let start = Instant::now();
        let mut naps = std::iter::from_fn(|| self.next_nap(start));
        let _ = naps.try_for_each(|(mut sleeper, limit)| sleeper.sleep(limit));
    }
}
