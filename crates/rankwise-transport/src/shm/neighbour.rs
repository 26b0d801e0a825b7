//! What the lanes of one link share with a peer on this host.

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rankwise_platform::{Access, Mapping, Process, SharedFile, Span, socket};

use super::lease::Leases;
use super::memory::{Layout, MOST_PIECES, RingMemory, Rings};
use super::ring::Apart;
use crate::counters::Dial;
use crate::direct::Reach;
use crate::memory::Heap;
use crate::message::LEAST_LOAN;
use crate::options::Options;
use crate::pool::try_zeroed;

/// Below this, a second copy is quicker than the system call and its pinning of pages.
const LEAST_PULLED: usize = 64 << 10;
/// No peer has more rings for lease.
pub(super) const MOST_RINGS: usize = 64;

pub(crate) struct Neighbour {
    pub(super) peer: usize,
    pub(super) process: Process,
    pub(super) socket: UnixStream,
    pub(super) rings: Rings,
    pub(super) leases: Leases,
    pub(super) heap: Arc<Heap>,
    /// Set once the peer's greeting has come.
    pub(super) theirs: OnceLock<PeerMemory>,
    /// Spare room for loans that are fetched.
    bounces: Mutex<Vec<Vec<u8>>>,
    pub(super) single_copy: bool,
    cross_memory: bool,
    pub(super) crowded: bool,
}

/// What the peer has shared.
pub(super) struct PeerMemory {
    pub(super) rings: Rings,
    /// By ring. Threads count side by side.
    pub(super) received: Box<[Apart<Dial>]>,
    heap: SharedFile,
    /// The start of the heap. Lanes may still be reading from shorter ones.
    mapped_heap: Mutex<Option<Arc<Mapping>>>,
}

impl PeerMemory {
    pub(super) fn new(rings: Rings, heap: SharedFile) -> Self {
        rings.place_near_reader();
        let received = (0..rings.layout.rings).map(|_| Apart::default()).collect();
        Self { rings, received, heap, mapped_heap: Mutex::default() }
    }

    /// A mapping of at least the first `size` bytes of the heap.
    pub(super) fn map_heap(&self, size: usize) -> io::Result<Arc<Mapping>> {
        let mut mapped = self.mapped_heap.lock();
        if let Some(mapping) = mapped.as_mut() {
            if mapping.size() >= size {
                return Ok(mapping.clone());
            } else if let Some(unshared) = Arc::get_mut(mapping) {
                // That keeps the pages which are mapped already.
                return unshared.cover(size).map(|()| mapping.clone());
            }
        }
        let mut mapping = self.heap.map(1, Access::Read)?;
        mapping.cover(size)?;
        Ok(mapped.insert(Arc::new(mapping)).clone())
    }
}

impl Neighbour {
    /// Also gives the file of this end's rings, for the peer.
    pub(crate) fn new(
        peer: usize,
        socket: UnixStream,
        heap: Arc<Heap>,
        options: &Options,
    ) -> io::Result<(Arc<Self>, SharedFile)> {
        let rings = options.leases.clamp(1, MOST_RINGS);
        let layout = Layout {
            slot_size: options.slot_size as u32,
            roaming: options.slot_share.min(options.slot_size).next_power_of_two() as u32,
            rings: rings as u32,
        };
        let file = SharedFile::create(c"rankwise-rings", layout.file_size())?;
        let neighbour = Self {
            peer,
            process: Process::behind(&socket)?,
            socket,
            rings: Rings::map(&file, layout)?,
            leases: Leases::new(rings),
            heap,
            theirs: OnceLock::new(),
            bounces: Mutex::default(),
            single_copy: options.single_copy,
            cross_memory: options.cross_memory,
            crowded: options.crowded,
        };
        Ok((Arc::new(neighbour), file))
    }

    /// The link's own ring that this rank writes. It is good while this lives.
    pub(super) fn own_ring(&self) -> RingMemory {
        // SAFETY: whoever keeps it also keeps the neighbour.
        unsafe { self.rings.of_link() }
    }

    /// The peer's, likewise.
    pub(super) fn peers_ring(&self) -> Option<RingMemory> {
        // SAFETY: as above.
        self.theirs.get().map(|theirs| unsafe { theirs.rings.of_link() })
    }

    /// Wakes the peer's worker.
    #[cold]
    pub(super) fn ring_doorbell(&self) {
        // A full socket wakes it too, and a closed one shows when ours is read.
        _ = socket::write_bytes(&self.socket, &[0]);
    }

    /// The ways to the peer's memory, once its greeting has come.
    pub(crate) fn reach(&self) -> Option<Reach<'_>> {
        let process = Some(self.process).filter(|it| self.cross_memory && it.id() != 0);
        self.theirs.get().map(|theirs| Reach::Host(&theirs.heap, process))
    }

    pub(super) fn is_in_heap(&self, pieces: &[Span]) -> bool {
        pieces.iter().all(|&piece| self.heap.offset_of(piece).is_some())
    }

    pub(crate) fn borrows(&self, pieces: &[Span]) -> bool {
        let len = Span::total(pieces);
        let pulled = || len >= LEAST_PULLED && self.single_copy && self.own_ring().allows_pulls();
        len >= LEAST_LOAN && pieces.len() <= MOST_PIECES && (self.is_in_heap(pieces) || pulled())
    }

    pub(super) fn take_bounce(&self) -> io::Result<Vec<u8>> {
        let spare = self.bounces.lock().pop();
        spare.map_or_else(|| try_zeroed(self.rings.layout.slot_size as usize), Ok)
    }

    pub(super) fn give_bounce(&self, bounce: Vec<u8>) {
        self.bounces.lock().push(bounce);
    }

    /// What its leased rings have carried to the peer.
    pub(crate) fn sent(&self) -> impl Iterator<Item = &Dial> {
        self.leases.sent()
    }

    /// And from the peer.
    pub(crate) fn received(&self) -> impl Iterator<Item = &Dial> {
        self.theirs.get().into_iter().flat_map(|theirs| &theirs.received).map(|dial| &dial.0)
    }
}
