//! Cuts the stream into records, and gives each to a connection.

use std::io;
use std::time::Duration;

use rankwise_platform::Span;
use rankwise_platform::host::clock::Instant;

use super::MultipathPipe;
use super::connection::Connection;
use super::gauge;
use super::record::{Header, LONGEST};
use super::retained::Carrier;

/// Less than this goes on the nearest connection without a look at the others, unless it would wait
/// behind more. The stream is in order, so credit that is late holds up all that follows it.
const BULK: usize = 16 << 10;
/// A receipt goes by itself after so many bytes, unless a record has carried one.
const RECEIPT_DUE: usize = 256 << 10;
/// How long a measurement serves for choosing connections.
const FRESH: Duration = Duration::from_micros(100);

impl MultipathPipe {
    /// Sends as much of `spans` as the connections take, and returns how many bytes that was.
    ///
    /// # Safety
    /// The spans are readable.
    pub(super) unsafe fn send_new(&mut self, spans: &[Span]) -> io::Result<Option<usize>> {
        let pending = Span::total(spans);
        let len = pending.min(LONGEST);
        if self.retained.has_stranded() || self.retained.is_full() {
            return Ok(None);
        }
        let now = Instant::now();
        let Some(chosen) = self.choose(len, pending, now) else { return Ok(None) };
        let mut buffer = self.pool.take(len)?;
        // SAFETY: the caller vouches for the spans, and the buffer is ours.
        unsafe { Span::of_mut(&mut buffer[..len]).gather(spans.iter().copied()) };
        let record = self.retained.push(buffer, len);
        let is_sent = self.send_record(record, chosen, now);
        // A copy delays nothing, and is the only way to learn that a path has become worth using.
        let idle = self.candidates().find(|it| it.1.gauge.is_due_a_probe(now)).map(|it| it.0);
        if let Some(idle) = idle.filter(|_| is_sent && len == LONGEST) {
            self.transmit(idle, Some(record), now);
        }
        if !self.is_watching && (pending >= BULK || self.connections.len() > 1) {
            self.is_watching = true;
            self.setup.signal.defer();
        }
        Ok(Some(len))
    }

    /// Goes on with records that are half written or stranded, and with a receipt that is due.
    pub(super) fn send_backlog(&mut self) {
        let mut place = 0;
        while let Some(connection) = self.connections.get_mut(place) {
            match connection.flush() {
                Ok(()) => place += 1,
                Err(cause) => self.lose(place, cause),
            }
        }
        while let Some(record) = self.retained.first_stranded() {
            let now = Instant::now();
            let len = self.retained.get(record).bytes().len();
            let Some(chosen) = self.choose(len, len, now) else { break };
            self.send_record(record, chosen, now);
        }
        self.send_due_receipt();
    }

    pub(super) fn is_receipt_due(&self) -> bool {
        let is_owed = self.receipts.owed.is_some_and(|place| place <= self.reassembly.received());
        is_owed || self.receipts.must_ask || self.receipts.untold >= RECEIPT_DUE
    }

    pub(super) fn send_due_receipt(&mut self) {
        if !self.is_receipt_due() {
            return;
        }
        let ready = self.candidates().filter(|it| it.1.is_ready());
        if let Some(place) = gauge::nearest(ready.map(|(place, it)| (place, &it.gauge))) {
            self.transmit(place, None, Instant::now());
        }
    }

    /// The connections that may be given records, with their places. A link's first needs no word
    /// of the peer's.
    pub(super) fn candidates(&self) -> impl Iterator<Item = (usize, &Connection)> + Clone {
        let all = self.connections.iter().enumerate();
        let open = all.filter(|(_, it)| it.is_confirmed || it.number == 0);
        let has_healthy = open.clone().any(|(_, it)| it.is_healthy());
        open.filter(move |(_, it)| it.is_healthy() || !has_healthy)
    }

    /// The place of the connection for a record of `len` bytes, the first of `pending` that wait.
    fn choose(&mut self, len: usize, pending: usize, now: Instant) -> Option<usize> {
        let place = gauge::nearest(self.candidates().map(|(place, it)| (place, &it.gauge)))?;
        let nearest = &self.connections[place];
        let is_clear = nearest.is_ready() && nearest.gauge.queued < BULK as u64;
        if self.connections.len() == 1 || pending < BULK && is_clear {
            return nearest.is_ready().then_some(place);
        }
        if now - self.measured > FRESH {
            self.measure(now);
        }
        let gauges = self.candidates().map(|(place, it)| (place, &it.gauge, it.is_ready()));
        gauge::choose(gauges, len, pending)
    }

    pub(super) fn measure(&mut self, now: Instant) {
        self.measured = now;
        for connection in &mut self.connections {
            connection.measure(now);
        }
    }

    /// Returns whether the connection has survived it.
    fn send_record(&mut self, record: usize, place: usize, now: Instant) -> bool {
        let is_sent = self.transmit(place, Some(record), now);
        if is_sent {
            let Connection { number, end, .. } = self.connections[place];
            self.retained.assign(record, Carrier { connection: number, end });
        }
        is_sent
    }

    /// Sends a retained record, or else a receipt, on the connection at `place`, which is ready.
    /// Returns whether that has survived it. If not, all places may have changed.
    pub(super) fn transmit(&mut self, place: usize, record: Option<usize>, now: Instant) -> bool {
        let receipt = self.receipt();
        let (header, bytes) = match record.map(|it| self.retained.get(it)) {
            Some(it) => (
                Header { offset: it.offset, len: it.bytes().len(), asks: false, ..receipt },
                it.bytes(),
            ),
            None => (receipt, &[][..]),
        };
        self.receipts.must_ask &= !header.asks;
        self.receipts.untold = 0;
        self.receipts.owed.take_if(|place| *place <= header.received);
        let sent = self.connections[place].send(header, bytes, now);
        sent.map_err(|cause| self.lose(place, cause)).is_ok()
    }
}
