//! Records over one TCP connection.

use std::io;
use std::ops::Range;

use rankwise_platform::host::clock::Instant;
use rankwise_platform::socket::{self, Path};
use rankwise_platform::{Cipher, Span};

use super::gauge::Gauge;
use super::record::{HEADER, Header, LONGEST};
use crate::error::Error;
use crate::frame::SMALL;
use crate::pipe::Pipe;
use crate::pool::{Pool, try_zeroed};
use crate::tcp::TcpPipe;

const SEALED_HEADER: usize = HEADER + Cipher::OVERHEAD;
const SEALED_RECORD: usize = SEALED_HEADER + LONGEST + Cipher::OVERHEAD;

pub(super) struct Connection {
    /// Among those that its link has had.
    pub(super) number: u64,
    pub(super) path: Path,
    pub(super) socket: TcpPipe,
    cipher: Cipher,
    pub(super) gauge: Gauge,
    pub(super) opened: Instant,
    /// Whether a record has come, which shows that the peer uses it.
    pub(super) is_confirmed: bool,
    /// Whether the peer's host has long given no answer on it.
    pub(super) is_silent: bool,
    /// The latest record, and what the kernel has yet to take of it.
    output: Vec<u8>,
    unsent: Range<usize>,
    /// The bytes of all records so far.
    pub(super) end: u64,
    input: Vec<u8>,
    unread: Range<usize>,
    /// That of the record whose bytes are next.
    header: Option<Header>,
}

impl Connection {
    pub(super) fn new(number: u64, socket: TcpPipe, cipher: Cipher) -> io::Result<Self> {
        let now = Instant::now();
        Ok(Self {
            number,
            path: Path::of(socket.stream())?,
            socket,
            cipher,
            gauge: Gauge::new(now),
            opened: now,
            is_confirmed: false,
            is_silent: false,
            output: try_zeroed(SEALED_RECORD)?,
            unsent: 0..0,
            end: 0,
            input: try_zeroed(SEALED_RECORD + SMALL)?,
            unread: 0..0,
            header: None,
        })
    }

    /// Whether it can take a record.
    pub(super) fn is_ready(&self) -> bool {
        self.unsent.is_empty()
    }

    pub(super) fn is_encrypted(&self) -> bool {
        self.cipher.is_on()
    }

    pub(super) fn is_healthy(&self) -> bool {
        !self.gauge.is_stalled && !self.is_silent
    }

    /// It [is ready](Self::is_ready), and `bytes` have the header's length.
    pub(super) fn send(&mut self, header: Header, bytes: &[u8], now: Instant) -> io::Result<()> {
        let mut len = self.cipher.seal(&header.encode(), &mut self.output);
        if !bytes.is_empty() {
            len += self.cipher.seal(bytes, &mut self.output[len..]);
        }
        self.unsent = 0..len;
        self.end += len as u64;
        self.gauge.note_sent(len, now);
        self.flush()
    }

    /// Gives the kernel what it will take of the latest record.
    pub(super) fn flush(&mut self) -> io::Result<()> {
        if !self.is_ready() {
            let rest = Span::of(&self.output[self.unsent.clone()]);
            // SAFETY: the bytes are ours.
            self.unsent.start += unsafe { self.socket.write(&[rest])? }.unwrap_or(0);
        }
        Ok(())
    }

    /// How many of its bytes the peer's host has.
    pub(super) fn acknowledged(&self) -> u64 {
        self.end.saturating_sub((self.unsent.len() + self.socket.unacknowledged()) as u64)
    }

    pub(super) fn measure(&mut self, now: Instant) {
        // A connection that has failed shows that to whoever uses it.
        if let Ok(statistics) = socket::statistics(self.socket.stream()) {
            self.gauge.update(statistics, self.acknowledged(), self.end, now);
        }
    }

    /// The next record, once it is whole and proven. A receipt has an empty buffer.
    pub(super) fn receive(
        &mut self,
        peer: usize,
        pool: &mut Pool,
    ) -> io::Result<Option<(Header, Vec<u8>)>> {
        loop {
            if !self.has_read_ahead() && !self.fill()? {
                return Ok(None);
            }
            let sealed = self.unread.start..self.unread.start + self.wanted();
            if let Some(header) = self.header {
                let mut buffer = pool.take(header.len)?;
                self.cipher.open(&self.input[sealed.clone()], &mut buffer)?;
                self.unread.start = sealed.end;
                self.header = None;
                return Ok(Some((header, buffer)));
            }
            let mut room = [0; SEALED_HEADER];
            self.cipher.open(&self.input[sealed.clone()], &mut room)?;
            self.unread.start = sealed.end;
            let header = Header::decode(*room.first_chunk().expect("it is longer"))
                .map_err(|what| io::Error::other(Error::Protocol { peer, what }))?;
            if header.len == 0 {
                return Ok(Some((header, Vec::new())));
            }
            self.header = Some(header);
        }
    }

    /// Whether it has something to open that the kernel no longer tells of.
    pub(super) fn has_read_ahead(&self) -> bool {
        self.unread.len() >= self.wanted()
    }

    fn wanted(&self) -> usize {
        self.cipher.sealed_len(self.header.map_or(HEADER, |header| header.len))
    }

    /// Returns whether what is wanted has come. It reads so little beyond that, that a short record
    /// takes one system call and a long one is never moved.
    fn fill(&mut self) -> io::Result<bool> {
        if self.unread.start > 0 {
            self.input.copy_within(self.unread.clone(), 0);
            self.unread = 0..self.unread.len();
        }
        let end = self.wanted() + if self.header.is_some() { SEALED_HEADER } else { SMALL };
        let room = Span::of_mut(&mut self.input[self.unread.end..end]);
        // SAFETY: the room is ours.
        self.unread.end += unsafe { self.socket.read(&[room])? }.unwrap_or(0);
        Ok(self.has_read_ahead())
    }
}
