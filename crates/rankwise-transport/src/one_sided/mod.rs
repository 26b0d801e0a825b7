//! Puts and gets, in which the memory's owner takes no part.
//!
//! Each rank has a *server*, a machine that grants its peers' imports and passes on their
//! notifications. Data goes the shortest way that the region and the link allow:
//!
//! | Way | When |
//! |---|---|
//! | a plain copy | the region is this rank's, or lies in the shared heap of a peer on this host |
//! | the kernel's copy between processes | it is [foreign memory](Endpoint::region_at) of such a peer, and [that is on](crate::Options::cross_memory) |
//! | RDMA writes and reads | the link is RDMA |
//! | messages, which the server serves | otherwise |
//!
//! Atomic operations are gets and puts [under the owner's lock](Remote::exclusively).

mod attachment;
mod bundle;
mod client;
mod cross_memory;
mod lock;
mod remote;
mod server;
mod session;
mod status;
mod wire;

use std::collections::HashMap;
use std::fmt;
use std::ops::ControlFlow::{Break, Continue};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;

use bytemuck::Pod;
use parking_lot::Mutex;
use rankwise_platform::host::clock::Instant;

use self::attachment::Attachment;
use self::client::Client;
use self::lock::Lock;
pub use self::remote::{Remote, Transfer};
use self::server::Server;
use self::status::Status;
use crate::abort::Abort;
use crate::endpoint::Endpoint;
use crate::error::{Error, Result};
use crate::memory::{Descriptor, Region};
use crate::progress::{Task, wait_until};

/// A rank's means to reach its peers' [regions](Region), and to let them reach its own.
///
/// Dropping it ends the peers' imports of this rank's regions.
///
/// ```
/// use rankwise_transport::{Abort, Endpoint, InProcess, OneSided, Options, Rights, Route};
///
/// let mut ranks = Vec::new();
/// for (rank, connector) in InProcess::connectors(2, |_, _| Route::Network).into_iter().enumerate() {
///     let endpoint = Endpoint::new(connector, Options::default())?;
///     ranks.push((OneSided::new(&endpoint, rank, 2, [0, 1], Abort::new()?)?, endpoint));
/// }
/// let [(owner, endpoint), (peer, _)] = &ranks[..] else { unreachable!() };
///
/// let region = endpoint.region_from_vec(vec![0u32; 4], Rights::Write)?;
/// peer.import::<u32>(0, region.export())?.put_notify(1, &[7, 8])?;
/// owner.wait(&region, 1)?;
/// assert_eq!(region.into_vec(), [0, 7, 8, 0]);
/// # Ok::<(), rankwise_transport::Error>(())
/// ```
pub struct OneSided {
    rank: usize,
    server_lane: u32,
    client_lane: u32,
    endpoint: Endpoint,
    abort: Abort,
    clients: Mutex<HashMap<usize, Arc<Client>>>,
    status: Arc<Status>,
    server: Task<Server>,
}

impl OneSided {
    /// Starts serving the other ranks of a group of `size`, which do likewise. It doesn't block,
    /// and connects to no one.
    ///
    /// It uses the two `lanes`, which must be the same on all ranks.
    pub fn new(
        endpoint: &Endpoint,
        rank: usize,
        size: usize,
        lanes: [u32; 2],
        abort: Abort,
    ) -> Result<Self> {
        check_rank(rank, size)?;
        let [server_lane, client_lane] = lanes;
        // Only to check its number.
        endpoint.own_lane(client_lane)?;
        let lane = endpoint.lane(server_lane, abort.clone())?;
        let signal = lane.signal().clone();
        let lock = Lock::new(endpoint, abort.clone())?;
        let status = Arc::new(Status::new(rank, size, signal.clone(), lock));
        let server = Task::new(signal.clone(), Server::new(lane, client_lane, status.clone()));
        // A peer may have called before there was a task to wake.
        signal.notify();
        let endpoint = endpoint.clone();
        let clients = Mutex::default();
        Ok(Self { rank, server_lane, client_lane, endpoint, abort, clients, status, server })
    }

    /// Gets access to a region that `owner` has [exported](Region::export). That may be this rank.
    ///
    /// The region's bytes are taken as elements of `T`, whatever type the owner gave them.
    pub fn import<T: Pod>(&self, owner: usize, descriptor: Descriptor) -> Result<Remote<T>> {
        check_rank(owner, self.status.size())?;
        if owner == self.rank {
            let import = self.endpoint.exports().import(descriptor, owner);
            let import = import.map_err(|refusal| refusal.by(owner))?;
            return Ok(Remote::own(owner, import, self.status.clone()));
        }
        // Or nothing would tell the users of a mapped region that its owner has died.
        self.watch(owner);
        Attachment::new(self.client(owner)?, descriptor, self.status.clone()).map(Remote::of_peer)
    }

    /// [`Remote::flush`] for all owners. They have then also heard of each import that was dropped.
    pub fn flush(&self) -> Result<()> {
        fence(SeqCst);
        let flush =
            |client: &Arc<Client>| client.flush().and_then(|()| client.check_peer(&self.status));
        self.clients.lock().values().map(flush).fold(Ok(()), Result::and)
    }

    /// Repeats `attempt`, which looks at the memory of `peer`, until it gives `true`. Pauses grow
    /// from a spin to short sleeps. An abort and the time limit end it.
    pub fn poll(&self, peer: usize, attempt: impl FnMut() -> Result<bool>) -> Result<()> {
        self.status.lock.poll(peer, attempt)
    }

    /// Waits for a [`put_notify`](Remote::put_notify) of `peer` to `region`. Each of those ends one
    /// wait. All that `peer` put before it is then in this rank's memory.
    pub fn wait<T>(&self, region: &Region<T>, peer: usize) -> Result<()> {
        check_rank(peer, self.status.size())?;
        if region.extent.take_notification(peer) {
            return Ok(());
        }
        self.watch(peer);
        let start = Instant::now();
        let after = self.endpoint.options().timeout;
        let mut outcome = None;
        let is_done = || {
            if outcome.is_none() {
                // Read first, since all notifications that came before a failure still count.
                let failure = self.status.failure(peer);
                let is_notified = region.extent.take_notification(peer);
                outcome = if is_notified { Some(Ok(())) } else { failure.cloned().map(Err) };
            }
            outcome.is_some()
        };
        let time_left = || after.checked_sub(start.elapsed()).map_or(Break(()), Continue);
        _ = wait_until(&[self.server.handle().as_drive()], is_done, time_left);
        let timeout = || Error::Timeout { peers: vec![self.endpoint.name_of(peer)], after };
        outcome.unwrap_or_else(|| Err(timeout()))
    }

    /// Has the server notice when `peer` dies or leaves.
    fn watch(&self, peer: usize) {
        if self.status.needs_session(peer) {
            self.server.lock().add_session(peer);
        }
    }

    fn client(&self, peer: usize) -> Result<Arc<Client>> {
        let mut clients = self.clients.lock();
        if let Some(client) = clients.get(&peer) {
            return Ok(client.clone());
        }
        let lane = self.endpoint.lane(self.client_lane, self.abort.clone())?;
        let client = Client::new(peer, lane, self.server_lane);
        Ok(clients.entry(peer).or_insert(Arc::new(client)).clone())
    }
}

impl fmt::Debug for OneSided {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "OneSided(rank {} of {})", self.rank, self.status.size())
    }
}

fn check_rank(rank: usize, size: usize) -> Result<()> {
    if rank < size { Ok(()) } else { Err(Error::NoSuchRank { rank, size }) }
}
