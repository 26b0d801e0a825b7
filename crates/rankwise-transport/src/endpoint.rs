use std::collections::HashMap;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use bytemuck::Pod;
use parking_lot::Mutex;
use rankwise_platform::Socket;

use crate::heap::Heap;
use crate::{Abort, Connector, Error, Lane, Result, SharedBuffer, shm, tcp};

/// How an endpoint moves bytes and waits.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The longest message, in bytes. It must be the same on all ranks, and is brought to a power
    /// of two from 4 KiB to 8 MiB.
    pub slot_size: usize,
    /// Whether peers on this host may read large messages out of private memory, where the kernel
    /// lets them. That is less work than two copies, but those run side by side on two cores.
    pub single_copy: bool,
    /// Whether ranks outnumber cores, so that spinning would only delay the peer.
    pub crowded: bool,
    /// How long a wait may go without progress.
    pub timeout: Duration,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            slot_size: 256 << 10,
            single_copy: true,
            crowded: false,
            timeout: Duration::from_secs(1800),
        }
    }
}

impl Options {
    /// The defaults, with slots small enough that a rank which talks to `peers` peers at once
    /// holds no more than about 16 MiB of them.
    pub fn for_peers(peers: usize) -> Self {
        let share = ((2 << 20) / peers.max(1)).max(16 << 10);
        let options = Self::default();
        Self { slot_size: options.slot_size.min(1 << share.ilog2()), ..options }
    }
}

/// One rank's links to its peers, and its memory that peers on the host can read.
///
/// Clones share the links, which close with the last clone and lane.
#[derive(Clone)]
pub struct Endpoint(Arc<Shared>);

struct Shared {
    links: Mutex<HashMap<usize, Result<Link>>>,
    connector: Box<dyn Connector>,
    heap: Arc<Heap>,
    options: Options,
}

#[derive(Clone)]
pub(crate) enum Link {
    Shm(Arc<shm::Link>),
    Tcp(Arc<tcp::Link>),
}

impl Endpoint {
    /// An endpoint with no link open yet.
    pub fn new(connector: impl Connector + 'static, mut options: Options) -> Result<Self> {
        options.slot_size = options.slot_size.clamp(4 << 10, 8 << 20).next_power_of_two();
        let heap = Arc::new(Heap::new().map_err(Error::system("make the shared heap"))?);
        let connector = Box::new(connector);
        Ok(Self(Arc::new(Shared { links: Mutex::default(), connector, heap, options })))
    }

    /// Opens the lane `id`, which meets the peers' lanes of that number. Use each number once.
    pub fn lane(&self, id: u32, abort: Abort) -> Result<Lane> {
        Lane::new(self.clone(), id, abort)
    }

    /// Allocates `len` zeroed elements that peers on this host read in place. It is a local call.
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<SharedBuffer<T>> {
        SharedBuffer::new(&self.0.heap, len).map_err(Error::system("allocate a shared buffer"))
    }

    /// The options in force.
    #[inline]
    pub fn options(&self) -> &Options {
        &self.0.options
    }

    pub(crate) fn heap(&self) -> &Arc<Heap> {
        &self.0.heap
    }

    /// The link to `peer`, once it is connected.
    pub(crate) fn link(&self, peer: usize, waker: &Waker) -> Result<Option<Link>> {
        let mut links = self.0.links.lock();
        if let Some(known) = links.get(&peer) {
            return known.clone().map(Some);
        }
        let Poll::Ready(socket) = self.0.connector.poll_connect(peer, waker) else {
            return Ok(None);
        };
        let link = socket.and_then(|socket| {
            tracing::debug!(peer, ?socket, "link opened");
            Ok(match socket {
                Socket::Local(socket) => Link::Shm(Arc::new(shm::Link::new(peer, socket)?)),
                Socket::Network(socket) => {
                    Link::Tcp(Arc::new(tcp::Link::new(peer, socket, self.options())?))
                }
            })
        });
        let link = link.map_err(|cause| Error::link(peer, cause));
        links.insert(peer, link.clone());
        link.map(Some)
    }
}
