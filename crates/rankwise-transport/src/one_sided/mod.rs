//! Puts and gets, in which the memory's owner takes no part.
//!
//! Each rank has an *agent*, a thread that grants its peers' imports and passes on their
//! notifications. Data goes the shortest way that the region and the link allow:
//!
//! | Way | When |
//! |---|---|
//! | a plain copy | the region is this rank's, or lies in the shared heap of a peer on this host |
//! | RDMA writes and reads | the link is RDMA |
//! | messages, which the agent serves | otherwise |

mod agent;
mod client;
mod remote;
mod wire;

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use bytemuck::Pod;
use parking_lot::{Condvar, Mutex};

use self::agent::Agent;
use self::client::Client;
pub use self::remote::{Remote, Transfer};
use crate::memory::Claim;
use crate::{Abort, Descriptor, Endpoint, Error, Lane, Port, Region, Result};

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
    size: usize,
    lanes: [u32; 2],
    endpoint: Endpoint,
    abort: Abort,
    clients: Mutex<HashMap<usize, Arc<Client>>>,
    news: Arc<News>,
    _agent: Agent,
}

impl OneSided {
    /// Starts serving the other ranks of a group of `size`, which do likewise. It doesn't block.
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
        // Only to check its number.
        endpoint.lane(lanes[1], abort.clone())?;
        let news = Arc::<News>::default();
        let peers = (0..size).filter(|&peer| peer != rank);
        let guests = peers.map(|peer| (peer, lane_between(lanes, peer, rank)));
        let _agent = Agent::start(endpoint.lane(lanes[0], abort.clone())?, guests, news.clone())?;
        let (endpoint, clients) = (endpoint.clone(), Mutex::default());
        Ok(Self { rank, size, lanes, endpoint, abort, clients, news, _agent })
    }

    /// Gets access to a region that `owner` has [exported](Region::export). That may be this rank.
    ///
    /// The region's bytes are taken as elements of `T`, whatever type the owner gave them.
    pub fn import<T: Pod>(&self, owner: usize, descriptor: Descriptor) -> Result<Remote<T>> {
        check_rank(owner, self.size)?;
        if owner == self.rank {
            let import = self.endpoint.registry().exports.import(descriptor, owner);
            let import = import.map_err(|refusal| refusal.by(owner))?;
            return Ok(Remote::own(owner, import, self.news.clone()));
        }
        Remote::import(self.client(owner)?, descriptor)
    }

    /// Waits for a [`put_notify`](Remote::put_notify) of `peer` to `region`. Each of those ends one
    /// wait. All that `peer` put before it is then in this rank's memory.
    pub fn wait<T>(&self, region: &Region<T>, peer: usize) -> Result<()> {
        check_rank(peer, self.size)?;
        let (start, after) = (Instant::now(), self.endpoint.options().timeout);
        let mut failures = self.news.failures.lock();
        loop {
            if let Some(count @ 1..) = region.claim.notices.lock().get_mut(&peer) {
                *count -= 1;
                return Ok(());
            }
            if let Some(failure) = failures.of_peer.get(&peer).or(failures.of_agent.as_ref()) {
                return Err(failure.clone());
            }
            let left = after.checked_sub(start.elapsed());
            let left = left.ok_or_else(|| Error::Timeout {
                peers: vec![self.endpoint.name_of(peer)],
                after,
            })?;
            self.news.changed.wait_for(&mut failures, left);
        }
    }

    fn client(&self, peer: usize) -> Result<Arc<Client>> {
        let mut clients = self.clients.lock();
        if let Some(client) = clients.get(&peer) {
            return Ok(client.clone());
        }
        let id = lane_between(self.lanes, self.rank, peer);
        let client = Client::new(peer, self.endpoint.lane(id, self.abort.clone())?);
        Ok(clients.entry(peer).or_insert(Arc::new(client)).clone())
    }
}

impl fmt::Debug for OneSided {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "OneSided(rank {} of {})", self.rank, self.size)
    }
}

/// The lane on which `client` reaches the agent of `owner`. The other serves the opposite way.
fn lane_between(lanes: [u32; 2], client: usize, owner: usize) -> u32 {
    lanes[usize::from(client > owner)]
}

/// Cancels a failed channel, so that closing it waits for nothing. Where the peer has closed it
/// first there is no need, and the link's other lanes can still close in good order.
fn abandon(lane: &mut Lane, port: Port, failure: &Error) {
    if !matches!(failure, Error::Lost { .. }) {
        lane.channel(port).cancel();
    }
}

fn check_rank(rank: usize, size: usize) -> Result<()> {
    if rank < size { Ok(()) } else { Err(Error::NoSuchRank { rank, size }) }
}

/// What the agent tells the threads that [wait](OneSided::wait).
#[derive(Default)]
struct News {
    failures: Mutex<Failures>,
    changed: Condvar,
}

#[derive(Default)]
struct Failures {
    of_peer: HashMap<usize, Error>,
    of_agent: Option<Error>,
}

impl News {
    fn notify(&self, claim: &Claim, peer: usize) {
        self.tell(|_| *claim.notices.lock().entry(peer).or_default() += 1);
    }

    fn tell(&self, change: impl FnOnce(&mut Failures)) {
        change(&mut self.failures.lock());
        self.changed.notify_all();
    }
}
