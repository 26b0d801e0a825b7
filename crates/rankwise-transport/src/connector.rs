//! How an endpoint reaches its peers.

use std::collections::{HashMap, HashSet};
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::task::{Poll, Waker};

use parking_lot::Mutex;
use rankwise_platform::Socket;

/// Supplies connected sockets to peers.
pub trait Connector: Send + Sync {
    /// Starts or continues connecting to `peer`, without blocking. Both ends call this.
    ///
    /// After `Pending`, `waker` is woken when it is worth asking again. `ConnectionRefused` means
    /// that the peer is known to be gone, and `InvalidInput` that there is no such peer.
    ///
    /// Only with [retry](crate::Options::retries) on is it asked again after a socket or an error.
    /// Then one rank of the pair must dial anew, and the other get `Pending` until that call has
    /// come. A newer socket replaces one that wasn't collected.
    fn poll_connect(&self, peer: usize, waker: &Waker) -> Poll<io::Result<Socket>>;
}

/// The transport between two ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Route {
    /// Rings in shared memory.
    Shm,
    /// A TCP connection, or RDMA that is set up over one.
    Network,
}

/// Connects ranks that are threads of one process. TCP goes over loopback.
pub struct InProcess {
    rank: usize,
    exchange: Arc<Exchange>,
}

struct Exchange {
    route: Box<dyn Fn(usize, usize) -> Route + Send + Sync>,
    state: Mutex<Ends>,
}

#[derive(Default)]
struct Ends {
    /// The far ends of connections, by the rank that is to collect them and its peer.
    waiting: HashMap<(usize, usize), Socket>,
    /// The pairs that have had a connection. Either rank makes the first, and the higher the rest.
    met: HashSet<(usize, usize)>,
    /// Lower ranks that wait for a call, keyed like `waiting`.
    wakers: HashMap<(usize, usize), Waker>,
    present: Vec<bool>,
}

impl InProcess {
    /// One connector for each of `size` ranks. `route` gets the two ranks of a pair.
    pub fn connectors(
        size: usize,
        route: impl Fn(usize, usize) -> Route + Send + Sync + 'static,
    ) -> Vec<Self> {
        let state = Mutex::new(Ends { present: vec![true; size], ..Ends::default() });
        let exchange = Arc::new(Exchange { route: Box::new(route), state });
        (0..size).map(|rank| Self { rank, exchange: exchange.clone() }).collect()
    }

    fn connect(&self, peer: usize, waker: &Waker) -> io::Result<Option<Socket>> {
        let mut ends = self.exchange.state.lock();
        if let Some(socket) = ends.waiting.remove(&(self.rank, peer)) {
            return Ok(Some(socket));
        }
        let unknown = || io::Error::new(ErrorKind::InvalidInput, "no such rank");
        if !*ends.present.get(peer).ok_or_else(unknown)? {
            return Err(ErrorKind::ConnectionRefused.into());
        }
        let (lower, higher) = (self.rank.min(peer), self.rank.max(peer));
        if self.rank < peer && ends.met.contains(&(lower, higher)) {
            ends.wakers.insert((self.rank, peer), waker.clone());
            return Ok(None);
        }
        let [near, far] = match (self.exchange.route)(lower, higher) {
            Route::Shm => Socket::local_pair()?,
            Route::Network => Socket::loopback_pair()?,
        };
        ends.met.insert((lower, higher));
        ends.waiting.insert((peer, self.rank), far);
        ends.wakers.remove(&(peer, self.rank)).inspect(|waker| waker.wake_by_ref());
        Ok(Some(near))
    }
}

impl Connector for InProcess {
    fn poll_connect(&self, peer: usize, waker: &Waker) -> Poll<io::Result<Socket>> {
        self.connect(peer, waker).transpose().map_or(Poll::Pending, Poll::Ready)
    }
}

/// Closes the ends that this rank never collected, which tells their peers that it has gone.
impl Drop for InProcess {
    fn drop(&mut self) {
        let mut ends = self.exchange.state.lock();
        ends.present[self.rank] = false;
        ends.waiting.retain(|&(collector, _), _| collector != self.rank);
        ends.wakers.extract_if(|&(_, caller), _| caller == self.rank).for_each(|it| it.1.wake());
    }
}
