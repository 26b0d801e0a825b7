//! A rank that has joined, and its connections to peers.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::task::{Poll, Waker};

use rankwise_platform::socket::Path;
use rankwise_platform::{ForkGuard, Socket};

use super::drain;
use super::limits::Limits;
use super::message::GroupId;
use super::monitor::Monitor;
use crate::connections::{ConnectionManager, ConnectionThread};
use crate::error::{Error, Result};
use crate::layout::Layout;

/// The group of all ranks.
const JOB: GroupId = 1;

/// One rank's place in a running job, or among its survivors.
///
/// Each of those is an *epoch* with connections of its own. Dropping an epoch's last clone closes
/// those that are opening or wait to be collected. Heartbeats are answered until all epochs have gone.
/// A forked child may drop it, and must not use it.
#[derive(Clone)]
pub struct Member {
    epoch: Arc<Epoch>,
    pub(super) group: GroupId,
    pub(super) ranks: Arc<[usize]>,
    pub(super) limits: Limits,
}

/// What all of a rank's epochs share.
struct Core {
    layout: Layout,
    /// The monitor is dropped first, since its last messages may need a dial.
    threads: ForkGuard<(Monitor, Option<ConnectionThread>)>,
}

struct Epoch {
    id: GroupId,
    core: Arc<Core>,
}

impl Drop for Epoch {
    fn drop(&mut self) {
        if !self.core.threads.is_inherited() {
            self.core.threads.0.manager().end_epoch(self.id);
        }
    }
}

impl Member {
    pub(crate) fn start(
        job: u64,
        layout: Layout,
        connections: Arc<ConnectionManager>,
        thread: Option<ConnectionThread>,
        limits: Limits,
    ) -> Result<Self> {
        let monitor = Monitor::start(connections, &layout.topology, limits, (job, JOB));
        let monitor = monitor.map_err(Error::system("start the health thread"))?;
        let ranks = (0..layout.topology.size()).collect();
        let core = Arc::new(Core { layout, threads: ForkGuard::new((monitor, thread)) });
        Ok(Self { epoch: Arc::new(Epoch { id: JOB, core }), group: JOB, ranks, limits })
    }

    /// This rank, as the whole job numbers it.
    pub fn rank(&self) -> usize {
        self.monitor().manager().rank()
    }

    /// The ranks that this one can connect to: all of the job's, or the survivors.
    pub fn ranks(&self) -> &[usize] {
        &self.ranks
    }

    /// Where the whole job's ranks are.
    pub fn layout(&self) -> &Layout {
        &self.epoch.core.layout
    }

    /// Starts or continues connecting to `peer`, without blocking. After `Pending`, `waker` is woken
    /// when there is an answer.
    ///
    /// Either end alone may ask, and the other learns of it by [`poll_accept`](Self::poll_accept). If
    /// both ask, they get the two ends of one connection. `ConnectionRefused` means that the peer, or
    /// its side of this epoch, has gone.
    ///
    /// Asking again after a socket says that it has broken. Then the higher rank dials anew, and the
    /// lower gets `Pending` until that call has come. A newer socket replaces one that wasn't collected.
    pub fn poll_connect(&self, peer: usize, waker: &Waker) -> Poll<io::Result<Socket>> {
        let rank = self.rank();
        if peer == rank || peer >= self.layout().topology.size() {
            let cause = format!("rank {peer} is no peer of rank {rank}");
            return Poll::Ready(Err(io::Error::new(io::ErrorKind::InvalidInput, cause)));
        }
        self.monitor().manager().poll_connect(self.group, peer, waker)
    }

    /// A peer whose socket waits to be collected with [`poll_connect`](Self::poll_connect), whichever
    /// end has dialled. Each socket is announced once, and not at all if it is collected first.
    ///
    /// After `Pending`, the latest `waker` is woken when there is one.
    pub fn poll_accept(&self, waker: &Waker) -> Poll<usize> {
        self.monitor().manager().poll_accept(self.group, waker)
    }

    /// The pairs of this rank's and `peer`'s interfaces that share a subnet. The peer has the same.
    pub fn paths(&self, peer: usize) -> Vec<Path> {
        self.monitor().manager().directory().paths(peer)
    }

    /// How many connections each link may have, by the limit on open files.
    pub fn connections_per_link(&self) -> usize {
        self.monitor().manager().directory().connections_per_link()
    }

    /// Starts connecting a *stripe*: a further connection to `peer`, on this path. A failure isn't told.
    pub fn dial_stripe(&self, peer: usize, path: Path) {
        self.monitor().manager().dial_stripe(self.group, peer, path);
    }

    /// Gives, once each, the stripes that either end has dialled. The latest `waker` is woken for the next.
    pub fn poll_stripe(&self, peer: usize, waker: &Waker) -> Poll<Socket> {
        self.monitor().manager().poll_stripe(self.group, peer, waker)
    }

    /// Marks the addresses of an interface as ones that links are to leave, or undoes that.
    pub fn drain(&self, interface: &str, is_drained: bool) -> Result<()> {
        self.monitor()
            .manager()
            .drain(interface, is_drained)
            .map_err(drain::failure(interface, is_drained))
    }

    /// Whether this address of ours is [drained](Self::drain).
    pub fn is_drained(&self, address: IpAddr) -> bool {
        self.monitor().manager().is_drained(address)
    }

    /// The same rank in an epoch of its own, for exchanges that end before the job's links open.
    /// Call it at most once.
    pub fn for_start_up(&self) -> Self {
        const START_UP: GroupId = 3;
        self.among(START_UP, self.ranks.clone())
    }

    pub(super) fn among(&self, group: GroupId, ranks: Arc<[usize]>) -> Self {
        let epoch = Arc::new(Epoch { id: group, core: self.epoch.core.clone() });
        Self { epoch, group, ranks, limits: self.limits }
    }

    pub(crate) fn monitor(&self) -> &Monitor {
        &self.epoch.core.threads.0
    }

    pub(super) fn is_inherited(&self) -> bool {
        self.epoch.core.threads.is_inherited()
    }
}
