//! Making a communicator, and the one way by which all its calls go.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rankwise_cluster::{Member, Subject, Watch};
use rankwise_executor::{Call, Executor, Mailroom, Queue};
use rankwise_transport::{Abort, Endpoint, OneSided};

use crate::health::Health;
use crate::start::Dialler;
use crate::trace::Trace;
use crate::{
    CallError, Config, Error, Fault, Loss, Nic, Pod, Result, Selector, SharedBuffer, Signature,
    Topology, Transport, TransportError, network,
};

const COLLECTIVE_LANE: u32 = 0;
const WINDOW_LANES: [u32; 2] = [1, 2];
#[cfg(feature = "cuda")]
const DEVICE_LANE: u32 = 3;
const MESSAGE_LANE: u32 = 4;

/// One rank's membership of a group, through which it makes collective calls and sends messages.
///
/// All ranks must make the same calls in the same order. Calls from several threads take turns. A
/// wrong argument is an error before anything is sent, and does no harm. After any other error
/// the output is unspecified, all ranks are told of the [`Fault`], and each later call gives it.
///
/// Drop it, its subgroups and its windows before the process exits: that waits for requests and for
/// messages to leave, and tells the others that this rank is not lost. A forked child may drop it, and can't use it.
pub struct Communicator {
    rank: usize,
    queue: Arc<Queue>,
    mailroom: Arc<Mailroom>,
    health: Arc<Health>,
    /// For the topology, and for subgroups.
    selector: Selector,
    /// Whether ranks of a host are linked by shared memory.
    shares_memory: bool,
    /// Started by the first window.
    one_sided: Mutex<Option<Arc<OneSided>>>,
    /// After all that makes calls, since its drop tells the peers which was the last.
    watch: Arc<Watch>,
    endpoint: Endpoint,
    pub(crate) trace: Option<Arc<Trace>>,
}

impl Communicator {
    pub(crate) fn assemble(config: &Config, member: Member, nic: Option<Nic>) -> Result<Self> {
        let (rank, layout) = (member.rank(), member.layout());
        let hosts = layout.topology.hosts();
        if let (Transport::Shm, [first, second, ..]) = (config.transport, hosts) {
            let problem =
                format!("it is shm, but ranks {} and {} can't share memory", first[0], second[0]);
            return Err(Error::setting("TRANSPORT", problem));
        }
        let options = config.options_for(layout, nic);
        let selector = config.selector_for(layout, options.slot_size)?;
        let endpoint = Endpoint::new(Dialler(member.clone()), options);
        let endpoint = endpoint.map_err(|cause| Error::Resource { rank, cause })?;
        let (shares_memory, enter) = (!config.transport.is_network(), |it| member.watch(it));
        let comm =
            Self::over(rank, endpoint, selector, shares_memory, enter).map_err(|why| match why {
                CallError::Transport(cause) => Error::Resource { rank, cause },
                other => Error::setting("RANK", other),
            });
        comm?.traced(config, layout)
    }

    /// The communicator of `ranks`, in which this one is `rank`, over their `endpoint`.
    pub(crate) fn among(
        &self,
        ranks: &[usize],
        rank: usize,
        endpoint: Endpoint,
        enter: impl FnOnce(Arc<dyn Subject>) -> Watch,
    ) -> std::result::Result<Self, CallError> {
        Self::over(rank, endpoint, self.selector.among(ranks)?, self.shares_memory, enter)
    }

    fn over(
        rank: usize,
        endpoint: Endpoint,
        selector: Selector,
        shares_memory: bool,
        enter: impl FnOnce(Arc<dyn Subject>) -> Watch,
    ) -> std::result::Result<Self, CallError> {
        let (abort, size) = (Abort::new()?, selector.model().topology.size());
        let lane = |id| endpoint.lane(id, abort.clone());
        let executor = Executor::new(rank, lane(COLLECTIVE_LANE)?, selector.clone())?;
        #[cfg(feature = "cuda")]
        let executor = executor.allowing_devices(DEVICE_LANE, shares_memory);
        let mailroom = Mailroom::new(rank, size, lane(MESSAGE_LANE)?)?;
        let (health, watch) = Health::start(rank, executor.board().clone(), abort, enter);
        let witness = health.clone();
        let mailroom =
            Arc::new(mailroom.reporting_losses(move |it| _ = witness.message_failed(it)));
        let (queue, one_sided) = (Arc::new(Queue::new(executor)), Mutex::default());
        Ok(Self {
            rank,
            queue,
            mailroom,
            health,
            selector,
            shares_memory,
            one_sided,
            watch,
            endpoint,
            trace: None,
        })
    }

    /// This rank, from 0.
    #[inline]
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.topology().size()
    }

    /// For each rank, its number in the whole job as that started. Faults name ranks by these.
    pub fn job_ranks(&self) -> &[usize] {
        self.watch.ranks()
    }

    /// Which ranks share a host.
    pub fn topology(&self) -> &Topology {
        &self.selector.model().topology
    }

    /// The call that this rank is in or made last. Another thread may ask while a call waits.
    pub fn latest_call(&self) -> Option<Signature> {
        self.health.board().latest()
    }

    /// Gives this rank's later collectives a time limit of their own, in place of
    /// [`Config::timeout`]. It waits for those under way. Calls on a GPU keep the limit of their
    /// first, and messages and subgroups that of the settings.
    pub fn set_timeout(&self, timeout: Duration) -> Result<()> {
        self.health.check_process().map(|()| self.queue.turn().set_timeout(timeout))
    }

    /// Whether no collective is running or queued at this moment, so that a call would begin at once.
    #[doc(hidden)]
    pub fn is_idle(&self) -> bool {
        self.health.check_process().is_err() || self.queue.is_idle()
    }

    /// Ends the calls that wait, and makes all later ones fail, with `reason` and on all ranks. Any
    /// thread may call it, and it waits for no one. In a forked child it does nothing.
    pub fn abort(&self, reason: &str) {
        if self.health.check_process().is_ok() {
            self.watch
                .fail(Fault::Aborted { rank: self.job_ranks()[self.rank], reason: reason.into() });
        }
    }

    /// The port over which this rank reaches its peers by RDMA, if the job does.
    pub fn nic(&self) -> Option<&Nic> {
        self.endpoint.options().nic.as_ref()
    }

    /// Allocates `len` zeroed elements that peers can read in place, on this host or by RDMA. That
    /// saves a copy in calls that are given them or a part of them, wherever a loan is the quicker.
    /// The other ranks take no part in it, and may use ordinary buffers in the same calls.
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<SharedBuffer<T>> {
        self.health.check_process()?;
        self.endpoint.alloc(len).map_err(|cause| Error::Resource { rank: self.rank, cause })
    }

    pub(crate) fn queue(&self) -> &Arc<Queue> {
        &self.queue
    }

    #[inline]
    pub(crate) fn mailroom(&self) -> &Arc<Mailroom> {
        &self.mailroom
    }

    #[inline]
    pub(crate) fn health(&self) -> &Arc<Health> {
        &self.health
    }

    pub(crate) fn watch(&self) -> &Watch {
        &self.watch
    }

    pub(crate) fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// Fails now if the channels of further lanes would fail for want of locked memory.
    fn reserve_lanes(&self, lanes: usize) -> std::result::Result<(), TransportError> {
        let channels = lanes * network::channels(self.topology(), self.rank, self.shares_memory);
        let slot_size = self.endpoint.options().slot_size;
        self.nic().map_or(Ok(()), |nic| nic.reserve(channels, slot_size))
    }

    pub(crate) fn one_sided(&self) -> std::result::Result<Arc<OneSided>, TransportError> {
        let mut one_sided = self.one_sided.lock();
        if let Some(running) = &*one_sided {
            return Ok(running.clone());
        }
        self.reserve_lanes(WINDOW_LANES.len())?;
        let abort = self.health.abort().clone();
        let started = OneSided::new(&self.endpoint, self.rank, self.size(), WINDOW_LANES, abort)?;
        Ok(one_sided.insert(Arc::new(started)).clone())
    }

    #[inline(always)]
    pub(crate) fn call(&self, mut call: Call) -> Result<()> {
        self.health.check_process()?;
        let outcome = self.queue.turn().run(&mut call);
        outcome.map_err(|cause| self.health.call_failed(call.collective(), cause))
    }
}

/// Not left to the fields, which a thread that waits for a request keeps alive.
impl Drop for Communicator {
    fn drop(&mut self) {
        if self.health.check_process().is_err() {
            return;
        }
        if std::thread::panicking() {
            // The peers may never join a collective that is under way.
            self.watch.fail(Fault::Lost { rank: self.job_ranks()[self.rank], how: Loss::Panicked });
        }
        self.queue.drain();
        self.mailroom.close();
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Communicator(rank {} of {})", self.rank, self.size())
    }
}
