//! The local socket between two ranks, over which their lanes swap rings.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use parking_lot::Mutex;
use rankwise_platform::{Access, Bell, Interest, Process, SharedFile, Sleeper, Span, socket};

use super::channel::ShmChannel;
use super::memory::{PeerMemory, RingMemory};
use crate::{Endpoint, Error, Result};

/// A peer reads this out of our private memory, to learn whether it can.
static PROBE: u64 = u64::from_le_bytes(*b"rankwise");

/// One end's half of a channel. Its ring, heap and bell travel with it.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Offer {
    lane: u32,
    slot_size: u32,
    probe_address: u64,
}

type Half = (Offer, [OwnedFd; 3]);

pub(crate) struct Link {
    pub(super) peer: usize,
    pub(super) process: Process,
    pub(super) socket: UnixStream,
    post: Mutex<Post>,
}

#[derive(Default)]
struct Post {
    arrived: HashMap<u32, Half>,
    /// The lanes that wait for an offer. Another lane may be the one to take it off the socket.
    waiting: HashMap<u32, Arc<Bell>>,
}

impl Link {
    pub(crate) fn new(peer: usize, socket: UnixStream) -> io::Result<Self> {
        Ok(Self { peer, process: Process::behind(&socket)?, socket, post: Mutex::default() })
    }

    fn collect(&self, lane: u32, bell: &Arc<Bell>) -> io::Result<Option<Half>> {
        let mut post = self.post.lock();
        post.waiting.remove(&lane);
        while !post.arrived.contains_key(&lane) {
            let mut offer = Offer::zeroed();
            let note = bytemuck::bytes_of_mut(&mut offer);
            let Some(descriptors) = socket::receive_note(&self.socket, note)? else {
                post.waiting.insert(lane, bell.clone());
                return Ok(None);
            };
            post.arrived.insert(offer.lane, (offer, descriptors));
            post.waiting.remove(&offer.lane).inspect(|bell| bell.ring());
        }
        Ok(post.arrived.remove(&lane))
    }

    fn can_pull(&self, offer: &Offer) -> bool {
        let mut seen = [0u64];
        let ptr = std::ptr::without_provenance_mut(offer.probe_address as usize);
        // SAFETY: the target is our own local.
        let read =
            unsafe { self.process.read(&[Span { ptr, len: 8 }], &[Span::of_mut(&mut seen)]) };
        if let Err(cause) = &read {
            tracing::debug!(peer = self.peer, %cause, "no single-copy reads; using slots");
        }
        read.is_ok() && seen == [PROBE]
    }
}

/// A channel that waits for the peer's half.
pub(crate) struct Opening {
    link: Arc<Link>,
    lane: u32,
    ring: SharedFile,
    offered: bool,
}

impl Opening {
    pub(crate) fn new(link: Arc<Link>, lane: u32, endpoint: &Endpoint) -> Result<Self> {
        let size = RingMemory::size(endpoint.options().slot_size);
        let ring = SharedFile::create(c"rankwise-ring", size);
        let ring = ring.map_err(|cause| Error::link(link.peer, cause))?;
        Ok(Self { link, lane, ring, offered: false })
    }

    pub(crate) fn poll(
        &mut self,
        bell: &Arc<Bell>,
        endpoint: &Endpoint,
    ) -> Result<Option<ShmChannel>> {
        self.swap_halves(bell, endpoint).map_err(|cause| Error::link(self.link.peer, cause))
    }

    pub(crate) fn watch(&self, sleeper: &mut Sleeper) {
        let interest = if self.offered { Interest::Read } else { Interest::Write };
        sleeper.watch(&self.link.socket, interest);
    }

    fn swap_halves(
        &mut self,
        bell: &Arc<Bell>,
        endpoint: &Endpoint,
    ) -> io::Result<Option<ShmChannel>> {
        let slot_size = endpoint.options().slot_size;
        if !self.offered {
            let probe_address = (&raw const PROBE).expose_provenance() as u64;
            let offer = Offer { lane: self.lane, slot_size: slot_size as u32, probe_address };
            let descriptors = [self.ring.as_fd(), endpoint.heap().file().as_fd(), bell.as_fd()];
            let note = bytemuck::bytes_of(&offer);
            self.offered = socket::send_note(&self.link.socket, note, descriptors)?;
            if !self.offered {
                return Ok(None);
            }
        }
        let Some((offer, [ring, heap, bell])) = self.link.collect(self.lane, bell)? else {
            return Ok(None);
        };
        if offer.slot_size as usize != slot_size {
            let sizes = format!("its slots hold {} bytes, and ours {slot_size}", offer.slot_size);
            return Err(io::Error::other(sizes));
        }
        let peer = PeerMemory {
            ring: RingMemory::map(&SharedFile::adopt(ring)?, slot_size)?,
            heap: SharedFile::adopt(heap)?.map(1, Access::Read)?,
            bell: Bell::adopt(bell),
        };
        if endpoint.options().single_copy && self.link.can_pull(&offer) {
            peer.ring.allow_pulls();
        }
        let ring = RingMemory::map(&self.ring, slot_size)?;
        Ok(Some(ShmChannel::new(self.link.clone(), ring, peer, endpoint)))
    }
}
