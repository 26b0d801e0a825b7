//! A link's own rings as a pipe, and the greeting that sets them up.

use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use rankwise_platform::{Interest, SharedFile, Span, socket};

use super::memory::{Layout, RingMemory, Rings, Way};
use super::neighbour::{MOST_RINGS, Neighbour, PeerMemory};
use super::ring::{ANY, CELLS, Header, INLINE, Reader, SLOTS, Side, Writer};
use crate::message::Envelope;
use crate::pipe::{LaneSet, Pipe};
use crate::progress::Registration;

/// A peer reads this out of our private memory, to learn whether it can.
static PROBE: u64 = u64::from_le_bytes(*b"rankwise");
/// The pause before a greeting is tried again.
const CONGESTION: Duration = Duration::from_millis(5);

/// Each end's first bytes on the socket. Its rings and its heap travel with it.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Greeting {
    probe_address: u64,
    layout: Layout,
    unused: u32,
}

pub(crate) struct ShmPipe {
    neighbour: Arc<Neighbour>,
    registration: Registration,
    is_watched: bool,
    /// The file of our rings, until it has been sent.
    unsent: Option<SharedFile>,
    outgoing: RingMemory,
    writer: Writer,
    incoming: Option<RingMemory>,
    reader: Reader,
    /// How much of the oldest message has been read.
    taken: usize,
    /// The peer's socket has closed. What it wrote before is still good.
    is_gone: bool,
}

impl ShmPipe {
    pub(crate) fn new(
        neighbour: Arc<Neighbour>,
        rings: SharedFile,
        registration: Registration,
    ) -> io::Result<Self> {
        let mut pipe = Self {
            outgoing: neighbour.own_ring(),
            neighbour,
            registration,
            is_watched: false,
            unsent: Some(rings),
            writer: Writer::default(),
            incoming: None,
            reader: Reader::default(),
            taken: 0,
            is_gone: false,
        };
        pipe.greet().map(|()| pipe)
    }

    fn greet(&mut self) -> io::Result<()> {
        let Some(rings) = &self.unsent else { return Ok(()) };
        let Neighbour { socket, heap, .. } = &*self.neighbour;
        let probe_address = (&raw const PROBE).expose_provenance() as u64;
        let greeting = Greeting { probe_address, layout: self.neighbour.rings.layout, unused: 0 };
        let descriptors = [rings.as_fd(), heap.file().as_fd()];
        match socket::send_note(socket, bytemuck::bytes_of(&greeting), descriptors) {
            Ok(false) => {}
            Err(cause) if socket::is_congested(&cause) => {}
            // A peer that has gone may have left messages.
            Ok(true) => self.unsent = None,
            Err(cause) if is_hang_up(&cause) => self.unsent = None,
            Err(cause) => return Err(cause),
        }
        Ok(())
    }

    fn hear_greeting(&mut self) -> io::Result<()> {
        let neighbour = &*self.neighbour;
        let mut greeting = Greeting::zeroed();
        let note = bytemuck::bytes_of_mut(&mut greeting);
        let Some(descriptors) = socket::receive_note::<2>(&neighbour.socket, note)? else {
            return Ok(());
        };
        let [rings, heap] = descriptors.try_into().map_err(|_| ErrorKind::InvalidData)?;
        let theirs = greeting.layout;
        let ours = neighbour.rings.layout.slot_size;
        if theirs.slot_size != ours {
            let sizes = format!("its slots hold {} bytes, and ours {ours}", theirs.slot_size);
            return Err(io::Error::other(sizes));
        } else if theirs.rings as usize > MOST_RINGS || !theirs.roaming.is_power_of_two() {
            return Err(ErrorKind::InvalidData.into());
        }
        let rings = Rings::map(&SharedFile::adopt(rings)?, theirs)?;
        _ = neighbour.theirs.set(PeerMemory::new(rings, SharedFile::adopt(heap)?));
        let incoming = neighbour.peers_ring().expect("it has just been set");
        if neighbour.single_copy && self.can_pull(greeting.probe_address) {
            incoming.allow_pulls();
        }
        self.incoming = Some(incoming);
        Ok(())
    }

    fn can_pull(&self, probe_address: u64) -> bool {
        let Neighbour { peer, process, .. } = &*self.neighbour;
        let mut seen = [0u64];
        let probe = Span { ptr: std::ptr::without_provenance_mut(probe_address as usize), len: 8 };
        // SAFETY: the target is our own local.
        let read = unsafe { process.read(&[probe], &[Span::of_mut(&mut seen)]) };
        if let Err(cause) = &read {
            tracing::debug!(peer, %cause, "no single-copy reads; using slots");
        }
        read.is_ok() && seen == [PROBE]
    }

    fn answer_doorbell(&mut self) -> io::Result<()> {
        // SAFETY: the room is ours.
        unsafe { socket::read(&self.neighbour.socket, &[Span::of_mut(&mut [0u8; 64])]) }.map(drop)
    }
}

/// A local socket that is closed with bytes unread gives its peer a reset.
fn is_hang_up(cause: &io::Error) -> bool {
    use ErrorKind::*;
    matches!(cause.kind(), UnexpectedEof | BrokenPipe | ConnectionReset)
}

impl Pipe for ShmPipe {
    unsafe fn write(&mut self, spans: &[Span]) -> io::Result<Option<usize>> {
        let ring = &self.outgoing;
        let total = Span::total(spans);
        let number = self.writer.next();
        let (way, room) = if self.unsent.is_some() {
            return Ok(None);
        } else if total > INLINE && self.writer.is_below(ring, SLOTS) {
            let len = total.min(ring.slot_size);
            (Way::Slot, Span { ptr: ring.slot(number, Way::Slot, len), len })
        } else if self.writer.is_below(ring, CELLS) {
            let len = total.min(INLINE);
            (Way::Cell, Span { ptr: ring.inline(number, len), len })
        } else {
            return Ok(None);
        };
        let mut rest = room;
        for span in spans {
            // SAFETY: the caller vouches for the spans, and the room is free.
            rest = rest.skip(unsafe { span.scatter(&[rest]) });
            if rest.len == 0 {
                break;
            }
        }
        let header = Header { descriptor: way.describe(room.len), envelope: Envelope::default() };
        // SAFETY: the ring has room.
        unsafe { self.writer.publish(ring, header) };
        Ok(Some(room.len))
    }

    unsafe fn read(&mut self, spans: &[Span]) -> io::Result<Option<usize>> {
        let next = self.incoming.and_then(|ring| Some((ring, self.reader.peek(&ring, 0)?)));
        let Some((ring, Header { descriptor, .. })) = next else {
            return if self.is_gone { Err(ErrorKind::UnexpectedEof.into()) } else { Ok(None) };
        };
        let number = self.reader.next();
        let (ptr, len) = match Way::of(descriptor, ring.slot_size) {
            Some((Way::Cell, len)) if len > self.taken => (ring.inline(number, len), len),
            Some((Way::Slot, len)) if len > self.taken => (ring.slot(number, Way::Slot, len), len),
            _ => return Err(ErrorKind::InvalidData.into()),
        };
        // SAFETY: the bytes are ours until the release, and the caller vouches for the spans.
        let bytes = unsafe { Span { ptr, len }.skip(self.taken).scatter(spans) };
        self.taken += bytes;
        if self.taken == len {
            self.taken = 0;
            self.reader.release(&ring);
            if ring.must_wake(Side::Writer, ANY) {
                self.neighbour.ring_doorbell();
            }
        }
        Ok(Some(bytes))
    }

    fn arm(&mut self, lanes: LaneSet, output: bool) -> io::Result<()> {
        if !self.is_watched && !self.is_gone {
            self.registration.arm(&self.neighbour.socket, &[Interest::Read])?;
            self.is_watched = true;
        }
        if let Some(incoming) = &self.incoming {
            incoming.announce_sleep(Side::Reader, (lanes | LaneSet::WORKER).0);
        }
        if output {
            self.outgoing.announce_sleep(Side::Writer, ANY);
            // No lane of the peer's may be reading.
            self.alert(LaneSet::WORKER);
        }
        Ok(())
    }

    fn service(&mut self) -> io::Result<Option<Duration>> {
        self.is_watched = false;
        self.greet()?;
        let heard =
            if self.incoming.is_some() { self.answer_doorbell() } else { self.hear_greeting() };
        match heard {
            Err(cause) if is_hang_up(&cause) => self.is_gone = true,
            heard => heard?,
        }
        Ok(self.unsent.as_ref().map(|_| CONGESTION))
    }

    fn wakes_for_all_input(&self) -> bool {
        false
    }

    fn alert(&mut self, lanes: LaneSet) {
        if self.outgoing.must_wake(Side::Reader, lanes.0) {
            self.neighbour.ring_doorbell();
        }
    }

    fn note_closed(&mut self, lane: u32) {
        self.neighbour.leases.note_closed(lane);
    }
}
