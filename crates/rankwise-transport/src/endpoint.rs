use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use parking_lot::Mutex;
use rankwise_platform::{Socket, socket};

use crate::context::{self, Contexts, View};
use crate::counters::Meters;
use crate::keeper::{Keeper, Policy};
use crate::link::Link;
use crate::memory::{Heap, Registry};
use crate::nic::Registrar;
use crate::tcp::{self, Mender, Upkeep};
use crate::{Abort, Connector, Error, Lane, Nic, Result, shm};

const LEAST_SLOT: usize = 4 << 10;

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
    /// What a lane runs at least ten times a second while it sleeps for a peer.
    pub while_waiting: Option<fn()>,
    /// How long dropping a lane or the endpoint waits for sent messages to arrive, and never longer
    /// than `timeout`. Nothing waits for those of a lane that was aborted or cancelled.
    pub linger: Duration,
    /// How long a network link may be idle before it is probed, at least a second. Nothing else shows
    /// a receiver that the sender's end was reset. A silent host is borne for 127 times as long.
    pub probe_interval: Duration,
    /// How often a broken network link is tried anew before it fails. 0 switches retry off, which
    /// all ranks must do or none.
    pub retries: u32,
    /// With retry on, how long a peer's host may be silent before a connection counts as broken,
    /// and how far apart the tries start.
    pub retry_wait: Duration,
    /// The port that carries network links by RDMA. Without one they are TCP.
    pub nic: Option<Nic>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            slot_size: 256 << 10,
            single_copy: true,
            crowded: false,
            timeout: Duration::from_secs(1800),
            while_waiting: None,
            linger: Duration::from_secs(60),
            probe_interval: Duration::from_secs(1),
            retries: 0,
            retry_wait: Duration::from_secs(2),
            nic: None,
        }
    }
}

impl Options {
    /// The defaults, with slots small enough that a rank which talks to `peers` peers at once
    /// holds no more than about 16 MiB of them, or 128 KiB for each peer beyond 128.
    pub fn for_peers(peers: usize) -> Self {
        let share = ((2 << 20) / peers.max(1)).max(16 << 10);
        let options = Self::default();
        Self { slot_size: options.slot_size.min(1 << share.ilog2()), ..options }
    }

    /// The defaults for a rank whose `peers` peers are all reached by TCP. A message costs a socket
    /// far more than it does a ring, so slots are larger where there are few.
    pub fn for_tcp_peers(peers: usize) -> Self {
        let options = Self::default();
        let share = ((1 << 20) / peers.max(2)).max(options.slot_size);
        Self { slot_size: 1 << share.ilog2(), ..options }
    }
}

/// One rank's links to its peers, and its memory that they can reach.
///
/// Clones share the links, which close with the last clone and lane. A forked child may drop what
/// it has inherited of this crate, which harms no one, and must not use it.
#[derive(Clone)]
pub struct Endpoint {
    shared: Arc<Shared>,
    view: Option<Arc<View>>,
}

struct Shared {
    /// Taken by `drop`.
    connections: Mutex<Option<Connections>>,
    meters: Arc<Meters>,
    heap: Arc<Heap>,
    registry: Arc<Registry>,
    contexts: Arc<Contexts>,
    options: Options,
}

struct Connections {
    /// First, since they linger over the links.
    keepers: Option<Keepers>,
    links: HashMap<usize, Result<Arc<dyn Link>>>,
    connector: Arc<dyn Connector>,
}

/// The threads that retry takes.
struct Keepers {
    /// With a NIC. It has a thread of its own because connecting a queue pair blocks.
    of_channels: Option<Keeper>,
    of_links: Keeper,
    policy: Policy,
}

impl Keepers {
    fn start(options: &Options) -> Result<Option<Self>> {
        let Some(policy) = Policy::of(options) else { return Ok(None) };
        let of_channels =
            options.nic.as_ref().map(|_| Keeper::start(options.linger)).transpose()?;
        Ok(Some(Self { of_channels, of_links: Keeper::start(options.linger)?, policy }))
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if self.registry.is_inherited() {
            std::mem::forget(self.connections.get_mut().take());
        }
    }
}

impl Endpoint {
    /// An endpoint with no link open yet.
    pub fn new(connector: impl Connector + 'static, mut options: Options) -> Result<Self> {
        options.slot_size = options.slot_size.clamp(LEAST_SLOT, 8 << 20).next_power_of_two();
        options.linger = options.linger.min(options.timeout);
        let heap = Arc::new(Heap::new().map_err(Error::system("make the shared heap"))?);
        // With retry on, a NIC touches only the channels' own memory.
        let registrar = options.nic.clone().filter(|_| options.retries == 0);
        let registry = Registry::new(registrar.map(|nic| nic.0 as Arc<dyn Registrar>))?;
        let keepers = Keepers::start(&options)?;
        let connections =
            Connections { keepers, links: HashMap::new(), connector: Arc::new(connector) };
        let connections = Mutex::new(Some(connections));
        let (contexts, meters) = (Contexts::new(), Meters::new());
        let shared = Shared { connections, meters, heap, registry, contexts, options };
        Ok(Self { shared: Arc::new(shared), view: None })
    }

    /// Opens the lane `id`, which meets the peers' lanes of that number. Use each number once,
    /// and below 2³¹.
    pub fn lane(&self, id: u32, abort: Abort) -> Result<Lane> {
        let limit = if self.view.is_some() { context::LANES } else { context::FIRST_LANE };
        if id >= limit {
            return Err(Error::NoSuchLane { id, limit });
        }
        Lane::new(self.clone(), id, abort)
    }

    /// The options in force.
    #[inline]
    pub fn options(&self) -> &Options {
        &self.shared.options
    }

    /// How often a broken connection to `peer` has been replaced, for any lane or subgroup.
    pub fn reconnections(&self, peer: usize) -> u64 {
        let link = self.seat(peer).ok().and_then(|(linked, _)| self.open_link(linked));
        link.map_or(0, |link| link.reconnections())
    }

    pub(crate) fn meters(&self) -> &Arc<Meters> {
        &self.shared.meters
    }

    pub(crate) fn heap(&self) -> &Arc<Heap> {
        &self.shared.heap
    }

    pub(crate) fn registry(&self) -> &Arc<Registry> {
        &self.shared.registry
    }

    /// Whether this process is a forked child of the one that made the endpoint.
    pub(crate) fn is_inherited(&self) -> bool {
        self.shared.registry.is_inherited()
    }

    pub(crate) fn contexts(&self) -> &Arc<Contexts> {
        &self.shared.contexts
    }

    /// The same links, as a subgroup or as the connector sees them.
    pub(crate) fn through(&self, view: Option<Arc<View>>) -> Self {
        Self { shared: self.shared.clone(), view }
    }

    /// The rank by which the connector knows `peer`, and the first of our lanes to it.
    pub(crate) fn seat(&self, peer: usize) -> Result<(usize, u32)> {
        let Some(View { seats, .. }) = self.view.as_deref() else { return Ok((peer, 0)) };
        seats.get(peer).copied().ok_or(Error::NoSuchRank { rank: peer, size: seats.len() })
    }

    /// The rank by which errors name `peer`: that for the connector.
    pub fn name_of(&self, peer: usize) -> usize {
        self.seat(peer).map_or(peer, |(linked, _)| linked)
    }

    /// As [`link`](Self::link), but it connects to no one.
    pub(crate) fn open_link(&self, peer: usize) -> Option<Arc<dyn Link>> {
        self.shared.connections.lock().as_ref()?.links.get(&peer)?.clone().ok()
    }

    /// The link to the connector's `peer`, once it is connected.
    pub(crate) fn link(&self, peer: usize, waker: &Waker) -> Result<Option<Arc<dyn Link>>> {
        let mut connections = self.shared.connections.lock();
        let connections = connections.as_mut().expect("it isn't dropped");
        if let Some(known) = connections.links.get(&peer) {
            return known.clone().map(Some);
        }
        let Poll::Ready(socket) = connections.connector.poll_connect(peer, waker) else {
            return Ok(None);
        };
        let link = self.link_over(peer, socket, connections).map_err(|it| Error::link(peer, it));
        connections.links.insert(peer, link.clone());
        link.map(Some)
    }

    fn link_over(
        &self,
        peer: usize,
        socket: io::Result<Socket>,
        Connections { keepers, connector, .. }: &Connections,
    ) -> io::Result<Arc<dyn Link>> {
        tracing::debug!(peer, ?socket, "link opened");
        let Options { slot_size, linger, probe_interval, ref nic, .. } = *self.options();
        let contexts = self.contexts().clone();
        let stream = match socket {
            Ok(Socket::Local(it)) => return Ok(Arc::new(shm::Link::new(peer, it, contexts)?)),
            Ok(Socket::Network(stream)) => Ok(stream),
            Err(cause) if is_final(&cause) => return Err(cause),
            Err(cause) => Err(cause),
        };
        let slot_size = if nic.is_some() { LEAST_SLOT } else { slot_size };
        let link = |stream, upkeep| tcp::Link::new(peer, stream, slot_size, upkeep, contexts);
        let (link, of_channels) = match keepers {
            None => {
                let stream = stream?;
                socket::keep_alive(&stream, probe_interval)?;
                (Arc::new(link(Some(stream), Upkeep::Linger(linger))?), None)
            }
            Some(Keepers { of_channels, of_links, policy }) => {
                let desk = &of_links.desk;
                let link = Arc::new(link(None, Upkeep::Retry(desk.bell.clone()))?);
                let (connector, waker) = (connector.clone(), desk.bell.clone().into());
                desk.adopt(Box::new(Mender::new(link.clone(), stream, connector, *policy, waker)));
                (link, of_channels.as_ref().map(|keeper| (keeper.desk.clone(), *policy)))
            }
        };
        Ok(match nic {
            None => link,
            Some(nic) => nic.0.clone().link(link, of_channels),
        })
    }
}

/// Whether a connector would give the same error again.
fn is_final(cause: &io::Error) -> bool {
    matches!(cause.kind(), ErrorKind::ConnectionRefused | ErrorKind::InvalidInput)
}
