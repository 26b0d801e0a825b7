//! Making a communicator, and the one way by which all its calls go.

use std::fmt;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use rankwise_cluster::Layout;
use rankwise_executor::{Board, Call, Executor};
use rankwise_transport::{Abort, Connector, Endpoint, OneSided};

use crate::{
    Config, Error, Nic, Pod, Result, SharedBuffer, Signature, Topology, Transport, TransportError,
};

const COLLECTIVE_LANE: u32 = 0;
const WINDOW_LANES: [u32; 2] = [1, 2];
#[cfg(feature = "cuda")]
const DEVICE_LANE: u32 = 3;

/// One rank's membership of a group, through which it makes collective calls.
///
/// All ranks must make the same calls in the same order. Calls from several threads take turns. A
/// wrong argument is an error before anything is sent, and does no harm. After any other error
/// the output is unspecified, and each later call gives the same cause.
///
/// Drop it before the process exits: over RDMA, that waits until its last messages have arrived. A
/// forked child may drop it, and must not use it.
pub struct Communicator {
    rank: usize,
    executor: Mutex<Executor>,
    board: Arc<Board>,
    topology: Topology,
    /// Started by the first window.
    one_sided: Mutex<Option<Arc<OneSided>>>,
    /// How many a lane is expected to open.
    network_channels: usize,
    abort: Abort,
    endpoint: Endpoint,
}

impl Communicator {
    pub(crate) fn assemble(
        config: &Config,
        rank: usize,
        connector: impl Connector + 'static,
        layout: &Layout,
        nic: Option<Nic>,
    ) -> Result<Self> {
        let hosts = layout.topology.hosts();
        if let (Transport::Shm, [first, second, ..]) = (config.transport, hosts) {
            let problem =
                format!("it is shm, but ranks {} and {} can't share memory", first[0], second[0]);
            return Err(Error::setting("TRANSPORT", problem));
        }
        let options = config.options_for(layout, nic);
        let selector = config.selector_for(layout, options.slot_size)?;
        let refused = |cause| Error::Resource { rank, cause };
        let endpoint = Endpoint::new(connector, options).map_err(refused)?;
        let abort = Abort::new().map_err(refused)?;
        let lane = endpoint.lane(COLLECTIVE_LANE, abort.clone()).map_err(refused)?;
        let executor =
            Executor::new(rank, lane, selector).map_err(|why| Error::setting("RANK", why))?;
        #[cfg(feature = "cuda")]
        let executor = executor.allowing_devices(DEVICE_LANE, !config.transport.is_network());
        let (board, topology) = (executor.board().clone(), layout.topology.clone());
        let (executor, one_sided) = (Mutex::new(executor), Mutex::default());
        let network_channels = config.channels(layout, rank);
        Ok(Self { rank, executor, board, topology, one_sided, network_channels, abort, endpoint })
    }

    /// This rank, from 0.
    #[inline]
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.topology.size()
    }

    /// Which ranks share a host.
    pub fn topology(&self) -> &Topology {
        &self.topology
    }

    /// The call that this rank is in or made last. Another thread may ask while a call waits.
    pub fn latest_call(&self) -> Option<Signature> {
        self.board.latest()
    }

    /// Ends this rank's calls that wait, and makes all later ones fail, with `reason`. Any thread may
    /// call it, and it never blocks. Peers that wait for those calls find this rank lost.
    pub fn abort(&self, reason: &str) {
        self.abort.raise(reason);
    }

    /// The port over which this rank reaches its peers by RDMA, if the job does.
    pub fn nic(&self) -> Option<&Nic> {
        self.endpoint.options().nic.as_ref()
    }

    /// Allocates `len` zeroed elements that peers read in place, on this host or by RDMA. That saves
    /// a copy in each call that is given them or a part of them. The other ranks take no part in
    /// it, and may use ordinary buffers in the same calls.
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<SharedBuffer<T>> {
        self.endpoint.alloc(len).map_err(|cause| Error::Resource { rank: self.rank, cause })
    }

    #[inline]
    pub(crate) fn executor(&self) -> MutexGuard<'_, Executor> {
        self.executor.lock()
    }

    pub(crate) fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// Fails now if the channels of further lanes would fail for want of locked memory.
    fn reserve_lanes(&self, lanes: usize) -> std::result::Result<(), TransportError> {
        let (channels, slot_size) =
            (lanes * self.network_channels, self.endpoint.options().slot_size);
        self.nic().map_or(Ok(()), |nic| nic.reserve(channels, slot_size))
    }

    pub(crate) fn one_sided(&self) -> std::result::Result<Arc<OneSided>, TransportError> {
        let mut one_sided = self.one_sided.lock();
        if let Some(running) = &*one_sided {
            return Ok(running.clone());
        }
        self.reserve_lanes(WINDOW_LANES.len())?;
        let abort = self.abort.clone();
        let started = OneSided::new(&self.endpoint, self.rank, self.size(), WINDOW_LANES, abort)?;
        Ok(one_sided.insert(Arc::new(started)).clone())
    }

    #[inline]
    pub(crate) fn run(&self, mut call: Call) -> Result<()> {
        let outcome = self.executor().run(&mut call);
        outcome.map_err(|cause| Error::Call {
            rank: self.rank,
            collective: call.collective(),
            cause,
        })
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Communicator(rank {} of {})", self.rank, self.size())
    }
}
