use std::net::IpAddr;
use std::ops::{ControlFlow, RangeInclusive};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use rankwise_cluster::Launcher;
use rankwise_schedule::Template;
use rankwise_transport::RdmaOptions;

use crate::{Address, Elastic, Secret, WireType};

/// How ranks exchange bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transport {
    /// Shared memory within a host. Between hosts RDMA if all ranks have it, and else TCP.
    #[default]
    Auto,
    /// Shared memory alone. Starting fails if the ranks are on several hosts.
    Shm,
    /// TCP, even within a host.
    Tcp,
    /// RDMA, even within a host. Starting fails if some rank doesn't have it.
    Rdma,
}

impl Transport {
    /// Whether even ranks of one host go through the network.
    pub(crate) fn is_network(self) -> bool {
        matches!(self, Self::Tcp | Self::Rdma)
    }
}

/// The settings of a communicator. Each field is also the variable `RANKWISE_` and its name in
/// capitals; `docs/settings.md` has the table.
///
/// The default is a group of one.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// This process's rank.
    pub rank: usize,
    /// The number of ranks.
    pub size: usize,
    /// Whether the job can [admit](crate::Communicator::admit) newcomers, and how this process gets into it.
    pub elastic: Elastic,
    /// Where rank 0 listens. Without it, ranks meet by their launcher's means or by `rank_table`.
    pub root: Option<Address>,
    /// What each connection must prove that it knows. If it is empty, a job on a network takes its
    /// launcher's, or else the one in `~/.rankwise-secret`.
    pub secret: Secret,
    /// Whether TCP between hosts is encrypted. All ranks must agree.
    pub encryption: bool,
    /// Ranks with different names here are treated as on different hosts.
    pub host: String,
    /// A host's ranks with the same name here form a domain. Without any, caches or NUMA nodes decide.
    pub domain: String,
    /// Hosts with the same name here form a pod.
    pub pod: String,
    /// The network interface for TCP, or several with commas. Otherwise all that work are used.
    pub ifname: Option<String>,
    /// The one address at which peers are told to call this rank.
    pub address: Option<IpAddr>,
    /// The TCP ports that this rank may listen on.
    pub ports: Option<RangeInclusive<u16>>,
    /// How ranks exchange bytes.
    pub transport: Transport,
    /// Whether peers on this host reach ordinary buffers by the kernel's copies, for large messages and
    /// for windows. `None` allows it only for windows, and only where ranks outnumber cores.
    pub single_copy: Option<bool>,
    /// The RDMA ports to choose from, each written `DEVICE` or `DEVICE:PORT`. Empty allows all.
    pub rdma_device: Vec<String>,
    /// The entry of the port's GID table to send from, instead of a routable one or the LID.
    pub rdma_gid_index: Option<u8>,
    /// The entry of the port's table of partition keys, instead of the first with full membership.
    pub rdma_pkey: Option<u16>,
    /// An RDMA packet is sent again after 4.096 µs times 2 to this power, which is from 1 to 31.
    pub rdma_timeout: u8,
    /// How often an RDMA packet is sent again before the link fails, from 0 to 7.
    pub rdma_retries: u8,
    /// On RoCE v2, the IP header's DSCP and ECN bits.
    pub rdma_traffic_class: u8,
    /// The priority of RDMA packets on the link, from 0 to 15.
    pub rdma_service_level: u8,
    /// Whether peers on this host read this rank's device memory directly.
    pub gpu_peer_access: bool,
    /// Whether ranks' kernels wait for one another. `None` has them do so wherever they run at the same
    /// time, which those of processes that share a GPU don't.
    pub gpu_plan_kernel: Option<bool>,
    /// Whether a fault in a call on a GPU's stream ends the process. `None` leaves that to the front
    /// end: PyTorch's has it on, NCCL's holds the stream for a while first, and in Rust it is off.
    pub gpu_watchdog: Option<bool>,
    /// How often a broken network link is tried anew before its calls fail. 0 switches retry off.
    pub retries: u32,
    /// How long a connection may be silent before it counts as broken, and how long each try has.
    pub retry_wait: Duration,
    /// Forces templates, instead of the cheapest for each call.
    pub template: Option<String>,
    /// Whether each reduction goes in the order of a serial loop over the ranks, so that its bits
    /// depend on nothing but the inputs.
    pub reproducible: bool,
    /// The type as which sums and averages of `f32` cross hosts. A narrow one is lossy.
    pub wire_type: WireType,
    /// A file of link costs, from `rankwise tune`.
    pub tuning: Option<PathBuf>,
    /// A rank table, which gives this rank's `host`, `pod` and network address.
    pub rank_table: Option<PathBuf>,
    /// How long start-up or a call may go without progress.
    pub timeout: Duration,
    /// How long start-up or a call may wait for other ranks before a warning names them.
    pub warn_after: Duration,
    /// How long a rank may answer no heartbeat before it is lost.
    pub heartbeat_timeout: Duration,
    /// How much the front ends log. The library itself only emits `tracing` events.
    pub log: crate::LogLevel,
    /// Where the ranks write a timeline of their calls, for Perfetto. All or none must have one.
    pub trace: Option<PathBuf>,
    templates: Vec<Arc<dyn Template>>,
    pub(crate) launcher: Option<Launcher>,
    /// `root` as it was read. Another is the program's own, for a group of its own.
    pub(crate) root_from_env: Option<Address>,
    pub(crate) while_waiting: Option<fn() -> ControlFlow<()>>,
}

impl Config {
    /// The launcher from which [`from_env`](Self::from_env) took the rank and the size, such as
    /// `torchrun`, `Open MPI`, `PMIx`, `PMI` or `Slurm`.
    pub fn launcher(&self) -> Option<&'static str> {
        self.launcher.as_ref().map(Launcher::name)
    }

    /// Adds a template, which is then priced like the others and can be forced by its name. It
    /// replaces one of the same name. All ranks must register the same, in the same order.
    ///
    /// Prove it with [`schedule::verify`](crate::schedule::verify) first: a wrong template gives
    /// wrong results.
    pub fn register(&mut self, template: impl Template + 'static) {
        self.templates.retain(|known| known.name() != template.name());
        self.templates.push(Arc::new(template));
    }

    /// Has each thread that sleeps for a peer run `attend` at least ten times a second, as an
    /// interpreter must to handle signals. It may [`abort`](crate::Communicator::abort), and must not
    /// use the communicator otherwise.
    ///
    /// `Break` ends the waits that an abort doesn't, with an error: those of start-up, of
    /// [`shrink`](crate::Communicator::shrink), and for delivery when closing. The last also runs at
    /// the process's exit, when thread-local storage may have gone.
    pub fn call_while_waiting(&mut self, attend: fn() -> ControlFlow<()>) {
        self.while_waiting = Some(attend);
    }

    /// The built-in templates, and then the registered ones.
    pub fn templates(&self) -> &[Arc<dyn Template>] {
        &self.templates
    }
}

impl Default for Config {
    fn default() -> Self {
        let rdma = RdmaOptions::default();
        Self {
            rank: 0,
            size: 1,
            elastic: Elastic::Off,
            root: None,
            secret: Secret::default(),
            encryption: true,
            host: String::new(),
            domain: String::new(),
            pod: String::new(),
            ifname: None,
            address: None,
            ports: None,
            transport: Transport::Auto,
            single_copy: None,
            rdma_device: rdma.devices,
            rdma_gid_index: rdma.gid_index,
            rdma_pkey: None,
            rdma_timeout: rdma.timeout,
            rdma_retries: rdma.retries,
            rdma_traffic_class: rdma.traffic_class,
            rdma_service_level: rdma.service_level,
            gpu_peer_access: true,
            gpu_plan_kernel: None,
            gpu_watchdog: None,
            retries: 0,
            retry_wait: Duration::from_secs(2),
            template: None,
            reproducible: false,
            wire_type: WireType::F32,
            tuning: None,
            rank_table: None,
            timeout: Duration::from_secs(1800),
            warn_after: Duration::from_secs(60),
            heartbeat_timeout: Duration::from_secs(30),
            log: crate::LogLevel::WARN,
            trace: None,
            templates: rankwise_templates::built_in(),
            launcher: None,
            root_from_env: None,
            while_waiting: None,
        }
    }
}
