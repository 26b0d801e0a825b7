//! How an endpoint reaches its peers.

use std::collections::HashMap;
use std::io;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::task::{Poll, Waker};

use parking_lot::Mutex;
use rankwise_platform::Socket;

/// Supplies one connected socket for each peer.
pub trait Connector: Send + Sync {
    /// Starts or continues connecting to `peer`, without blocking. Both ends call this.
    ///
    /// After `Pending`, `waker` is woken when it is worth asking again. It isn't asked again after
    /// it has given the socket.
    fn poll_connect(&self, peer: usize, waker: &Waker) -> Poll<io::Result<Socket>>;
}

/// The transport between two ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Route {
    /// Rings in shared memory.
    SharedMemory,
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

struct Ends {
    /// The far ends of connections, by the rank that is to collect them and its peer.
    waiting: HashMap<(usize, usize), Socket>,
    present: Vec<bool>,
}

impl InProcess {
    /// One connector for each of `size` ranks. `route` gets the two ranks of a pair.
    pub fn connectors(
        size: usize,
        route: impl Fn(usize, usize) -> Route + Send + Sync + 'static,
    ) -> Vec<Self> {
        let state = Mutex::new(Ends { waiting: HashMap::new(), present: vec![true; size] });
        let exchange = Arc::new(Exchange { route: Box::new(route), state });
        (0..size).map(|rank| Self { rank, exchange: exchange.clone() }).collect()
    }

    fn connect(&self, peer: usize) -> io::Result<Socket> {
        let mut ends = self.exchange.state.lock();
        if let Some(socket) = ends.waiting.remove(&(self.rank, peer)) {
            return Ok(socket);
        }
        let present = *ends.present.get(peer).ok_or_else(|| io::Error::other("no such rank"))?;
        if !present {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        let [near, far] = match (self.exchange.route)(self.rank.min(peer), self.rank.max(peer)) {
            Route::SharedMemory => <[_; 2]>::from(UnixStream::pair()?).map(Socket::Local),
            Route::Network => loopback_pair()?.map(Socket::Network),
        };
        ends.waiting.insert((peer, self.rank), far);
        Ok(near)
    }
}

impl Connector for InProcess {
    fn poll_connect(&self, peer: usize, _: &Waker) -> Poll<io::Result<Socket>> {
        Poll::Ready(self.connect(peer))
    }
}

/// Closes the ends that this rank never collected, which tells their peers that it has gone.
impl Drop for InProcess {
    fn drop(&mut self) {
        let mut ends = self.exchange.state.lock();
        ends.present[self.rank] = false;
        ends.waiting.retain(|&(collector, _), _| collector != self.rank);
    }
}

fn loopback_pair() -> io::Result<[TcpStream; 2]> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let near = TcpStream::connect(listener.local_addr()?)?;
    loop {
        let (far, origin) = listener.accept()?;
        if origin == near.local_addr()? {
            return Ok([near, far]);
        }
    }
}
