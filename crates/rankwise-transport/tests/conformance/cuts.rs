//! A network between two ranks, whose connections a test can reset and whose calls it can fail.

use std::io;
use std::net::{IpAddr, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};
use std::thread;
use std::time::Duration;

use rankwise_transport::{
    Cipher, Connector, Endpoint, InProcess, Options, Path, Paths, Route, Socket,
};

use crate::relay::{Harm, relayed};

/// Rank 0's addresses on the two paths. Rank 1 has the first on both.
const ADDRESSES: [[u8; 4]; 2] = [[127, 0, 0, 1], [127, 0, 0, 2]];

#[derive(Default)]
pub(crate) struct Network {
    /// Whether each connection is reset soon after it is made.
    is_stormy: bool,
    is_encrypted: bool,
    is_striped: bool,
    /// By rank, the stripes that wait to be collected and whom to wake for the next.
    stripes: Mutex<[(Vec<Socket>, Option<Waker>); 2]>,
    has_lost_a_rank: AtomicBool,
    is_relayed: bool,
    /// What the relay does to the first connection, and all that it has passed.
    harm: Mutex<Option<Harm>>,
    pub(crate) seen: Arc<Mutex<Vec<u8>>>,
    /// Whether rank 1's calls fail.
    pub(crate) is_down: AtomicBool,
    /// How often rank 1 has asked for a connection.
    pub(crate) calls: AtomicU64,
    /// The copies of rank 1's sockets that a storm has yet to reset.
    pub(crate) pending_resets: AtomicU64,
    /// A copy of rank 1's latest socket.
    latest: Mutex<Option<TcpStream>>,
}

/// The last field is its rank.
struct Plug(InProcess, Arc<Network>, usize);

/// Closes the stripes that its rank never collected.
impl Drop for Plug {
    fn drop(&mut self) {
        self.1.has_lost_a_rank.store(true, Relaxed);
        self.1.stripes.lock().unwrap()[self.2] = Default::default();
    }
}

impl Network {
    pub(crate) fn calm() -> Arc<Self> {
        Arc::default()
    }

    pub(crate) fn stormy() -> Arc<Self> {
        Arc::new(Self { is_stormy: true, ..Self::default() })
    }

    pub(crate) fn striped() -> Arc<Self> {
        Arc::new(Self { is_encrypted: true, is_striped: true, ..Self::default() })
    }

    pub(crate) fn relayed(is_encrypted: bool, harm: Option<Harm>) -> Arc<Self> {
        Arc::new(Self { is_encrypted, is_relayed: true, harm: harm.into(), ..Self::default() })
    }

    /// Ranks 0 and 1, with retry on.
    pub(crate) fn endpoints(self: &Arc<Self>, mut options: Options) -> [Endpoint; 2] {
        if options.retries == 0 {
            // Few, since a rank that leaves sits them out if a reset takes the peer's last answer.
            options.retries = 3;
            options.retry_wait = Duration::from_secs(1);
        }
        self.endpoints_with([options.clone(), options])
    }

    pub(crate) fn endpoints_with(self: &Arc<Self>, options: [Options; 2]) -> [Endpoint; 2] {
        let route = if self.is_encrypted { Route::Encrypted } else { Route::Network };
        let mut connectors = InProcess::connectors(2, move |_, _| route);
        options.map(|options| {
            let rank = 2 - connectors.len();
            Endpoint::new(Plug(connectors.remove(0), self.clone(), rank), options).unwrap()
        })
    }

    pub(crate) fn reset(&self) {
        reset(&self.latest.lock().unwrap().take().expect("there is a connection"));
    }
}

impl Connector for Plug {
    fn poll_connect(&self, peer: usize, waker: &Waker) -> Poll<io::Result<Socket>> {
        let Self(inner, network, _) = self;
        if peer == 1 {
            return inner.poll_connect(peer, waker);
        }
        let call = network.calls.fetch_add(1, Relaxed);
        if network.is_down.load(Relaxed) {
            return Poll::Ready(Err(io::Error::other("the network is down")));
        }
        let answer = inner.poll_connect(peer, waker);
        if network.is_relayed {
            return answer.map_ok(|socket| {
                let Socket::Network(stream, cipher) = socket else { return socket };
                let harm = network.harm.lock().unwrap().take();
                Socket::Network(relayed(stream, harm, network.seen.clone()), cipher)
            });
        } else if let Poll::Ready(Ok(Socket::Network(stream, _))) = &answer
            && !network.is_striped
        {
            let copy = stream.try_clone().unwrap();
            if network.is_stormy {
                network.pending_resets.fetch_add(1, Relaxed);
                let network = network.clone();
                thread::spawn(move || {
                    // From 0.1 ms, which cuts into greetings, to 25 ms, which lets long frames by.
                    thread::sleep(Duration::from_micros(100 << (call * 4 % 9)));
                    reset(&copy);
                    network.pending_resets.fetch_sub(1, Relaxed);
                });
            } else {
                *network.latest.lock().unwrap() = Some(copy);
            }
        }
        answer
    }

    fn poll_accept(&self, waker: &Waker) -> Poll<usize> {
        self.0.poll_accept(waker)
    }

    fn paths(&self, peer: usize) -> Paths {
        let mut paths = Paths::default();
        let [first, second] = ADDRESSES.map(IpAddr::from);
        let [local, remote] = if peer == 0 { [first, second] } else { [second, first] };
        if self.1.is_striped {
            paths.pairs = vec![Path { local: first, remote: first }, Path { local, remote }];
            paths.dials_first = peer == 0;
            paths.most_connections = 2;
        }
        paths
    }

    fn dial_stripe(&self, peer: usize, path: Path) {
        let mut stripes = self.1.stripes.lock().unwrap();
        if peer == 1 || self.1.has_lost_a_rank.load(Relaxed) {
            return;
        }
        let listener = TcpListener::bind((path.remote, 0)).unwrap();
        let near = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let ends = [listener.accept().unwrap().0, near].into_iter().zip(Cipher::pair().unwrap());
        for ((waiting, waker), (end, cipher)) in stripes.iter_mut().zip(ends) {
            waiting.push(Socket::Network(end, cipher));
            waker.iter().for_each(Waker::wake_by_ref);
        }
    }

    fn poll_stripe(&self, peer: usize, waker: &Waker) -> Poll<Socket> {
        let (waiting, known) = &mut self.1.stripes.lock().unwrap()[1 - peer];
        *known = Some(waker.clone());
        waiting.pop().map_or(Poll::Pending, Poll::Ready)
    }
}

/// Both ends get `ECONNRESET`, and what the kernel holds for sending is lost.
pub(crate) fn reset(stream: &TcpStream) {
    let nowhere = libc::sockaddr { sa_family: libc::AF_UNSPEC as _, sa_data: [0; 14] };
    // SAFETY: the address has the stated length.
    let status = unsafe { libc::connect(stream.as_raw_fd(), &nowhere, size_of_val(&nowhere) as _) };
    assert_eq!(status, 0, "{}", io::Error::last_os_error());
}
