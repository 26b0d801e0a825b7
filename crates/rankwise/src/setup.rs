//! Turns a [`Config`] into what each layer below needs.

use std::net::SocketAddr;
use std::time::Duration;

use rankwise_cluster::{Layout, Limits, Network, Root, Ticket};
use rankwise_executor::Selector;
use rankwise_schedule::Model;
use rankwise_topology::{Costs, RankEntry, RankTable};
use rankwise_transport::Options;

use crate::{Config, Elastic, Error, Nic, Result, Topology, Transport};

/// Where rank 0 listens if its rank table gives it an address and no port.
const TABLE_PORT: u16 = 29512;
/// The monitor looks ten times a second, and must have had a few answers' time.
const LEAST_SILENCE: Duration = Duration::from_secs(1);

impl Config {
    /// The selector that a job with these settings would have on a cluster of real hosts, with a
    /// core for each rank. It connects to nothing.
    pub fn selector(&self, topology: Topology) -> Result<Selector> {
        let mut layout = Layout::on_one_machine(topology, 1.0);
        layout.one_machine = false;
        layout.one_loopback = false;
        self.selector_without_rdma(&layout)
    }

    /// The selector that a job with these settings has when its hosts are pretend ones on one
    /// machine of `cores` cores.
    pub fn selector_on_one_machine(&self, topology: Topology, cores: usize) -> Result<Selector> {
        let crowding = topology.size() as f64 / cores.max(1) as f64;
        self.selector_without_rdma(&Layout::on_one_machine(topology, crowding))
    }

    pub(crate) fn selector_without_rdma(&self, layout: &Layout) -> Result<Selector> {
        self.selector_for(layout, self.options_for(layout, None).slot_size)
    }

    fn selector_for(&self, layout: &Layout, slot_size: usize) -> Result<Selector> {
        self.tuned_selector(layout, slot_size, self.tuned_costs()?)
    }

    pub(crate) fn tuned_selector(
        &self,
        layout: &Layout,
        slot_size: usize,
        tuned: Option<Costs>,
    ) -> Result<Selector> {
        let mut model = Model::new(layout.topology.clone(), slot_size);
        model.crowding = layout.crowding;
        let untuned = if layout.one_loopback { Costs::one_machine() } else { Costs::default() };
        model.costs = tuned.unwrap_or(untuned);
        if self.transport.is_network() {
            model.costs = model.costs.without_shared_memory();
        }
        let mut selector = Selector::new(model, self.templates().to_vec());
        let forced = selector.force(self.template.as_deref().unwrap_or_default());
        forced.map_err(|why| Error::setting("TEMPLATE", why))?;
        if self.reproducible {
            selector.make_reproducible();
        }
        Ok(selector)
    }

    pub(crate) fn options_for(&self, layout: &Layout, nic: Option<Nic>) -> Options {
        let largest_host = layout.topology.hosts().iter().map(Vec::len).max().unwrap_or(1);
        let mut options = match self.transport {
            Transport::Tcp => Options::for_tcp_peers(layout.topology.size() - 1),
            Transport::Auto if largest_host == 1 && nic.is_none() => {
                Options::for_tcp_peers(layout.topology.size() - 1)
            }
            _ => Options::for_peers(largest_host - 1),
        };
        options.nic = nic;
        options.crowded = layout.crowding > 1.0;
        options.throttled = layout.throttled;
        // Pinning pages costs more than a second copy, but less than waiting for a server's turn on a core.
        options.single_copy = self.single_copy.unwrap_or(false);
        options.cross_memory = self.single_copy.unwrap_or(options.crowded);
        (options.timeout, options.while_waiting) = (self.timeout, self.while_waiting);
        options.linger = self.limits().silence;
        // So an outage is for the heartbeats to judge, and idle links cost little.
        options.probe_interval = self.limits().silence / 10;
        (options.retries, options.retry_wait) = (self.retries, self.retry_wait);
        options
    }

    /// `None` for a group of one, which meets no one. `root` overrides the settings. A rank that is
    /// `resumed` has that number in its job.
    pub(crate) fn ticket(
        &self,
        root: Option<Root>,
        resumed: Option<usize>,
    ) -> Result<Option<Ticket>> {
        if let Some(launcher) = self.launcher.as_ref().filter(|_| self.size == 1 && root.is_none())
        {
            launcher.check_size().map_err(|cause| Error::Launcher { cause })?;
        }
        let starts = resumed.is_none() && matches!(self.elastic, Elastic::Off | Elastic::On);
        let table = if starts { self.fitting_rank_table() } else { self.read_rank_table() }?;
        // An id has listeners, which the meeting closes.
        let is_elastic = self.elastic != Elastic::Off;
        if self.size == 1 && !is_elastic && resumed.is_none() && !matches!(root, Some(Root::Id(_)))
        {
            return Ok(None);
        }
        // A group that the program has put together may have ranks of several launches.
        let is_launchers_job = root.is_none() && self.root == self.root_from_env;
        let needs = if is_elastic { "the ranks of an elastic job" } else { "several ranks" };
        let missing =
            || Error::setting("ROOT", format!("it is not set, and {needs} need it to meet"));
        let root = root.or_else(|| self.root_by(table.as_ref())).ok_or_else(missing)?;
        let mut ticket = Ticket::new(self.rank, self.size, root);
        ticket.secret = self.secret.clone();
        ticket.elastic = self.elastic;
        // A replacement is a later attempt.
        if let Some(launcher) = self.launcher.as_ref().filter(|_| !is_elastic) {
            ticket.next_attempt = launcher.next_attempt();
            if is_launchers_job && launcher.size() == self.size {
                ticket.attempt = launcher.attempt().into();
            }
        }
        ticket.domain = self.domain.clone();
        (ticket.host, ticket.pod) = (self.host.clone(), self.pod.clone());
        let entry = table
            .as_ref()
            .filter(|_| self.elastic != Elastic::Join)
            .and_then(|table| table.ranks().get(resumed.unwrap_or(self.rank)));
        if let Some(entry) = entry {
            (ticket.host, ticket.pod) = (entry.host.clone(), entry.pod.clone().unwrap_or_default());
        }
        ticket.network_only = self.transport.is_network();
        ticket.shared_memory_only = self.transport == Transport::Shm;
        ticket.encryption = self.encryption;
        ticket.network = self.network(entry);
        ticket.limits = self.limits();

        // All that the choice of a template depends on.
        let names: Vec<_> = self.templates().iter().map(|template| template.name()).collect();
        let terms = [
            ("the version of rankwise", env!("CARGO_PKG_VERSION").into()),
            ("the templates", names.join(", ")),
            ("RANKWISE_TRANSPORT", format!("{:?}", self.transport).to_lowercase()),
            ("RANKWISE_RETRIES", self.retries.to_string()),
            ("RANKWISE_RETRY_WAIT", self.retry_wait.as_secs_f64().to_string()),
            ("RANKWISE_TEMPLATE", self.template.clone().unwrap_or_default()),
            ("RANKWISE_TRACE", if self.trace.is_some() { "a file" } else { "" }.into()),
            ("RANKWISE_REPRODUCIBLE", if self.reproducible { "on" } else { "off" }.into()),
            ("RANKWISE_WIRE_TYPE", self.wire_type.data_type().to_string()),
            (
                "RANKWISE_TUNING",
                self.tuned_costs()?.map(|it| format!("{it:?}")).unwrap_or_default(),
            ),
        ];
        ticket.terms.extend(terms.map(|(name, value)| (name.to_owned(), value)));
        Ok(Some(ticket))
    }

    pub(crate) fn limits(&self) -> Limits {
        let mut limits = Limits::default();
        limits.timeout = self.timeout;
        limits.silence = self.heartbeat_timeout.max(LEAST_SILENCE);
        limits.warning = self.warn_after;
        limits.outage = self.outage();
        limits.while_waiting = self.while_waiting;
        limits
    }

    /// How long a broken link is tried anew.
    fn outage(&self) -> Duration {
        self.retry_wait.saturating_mul(if self.retries > 0 {
            self.retries.saturating_add(2)
        } else {
            0
        })
    }

    pub(crate) fn tuned_costs(&self) -> Result<Option<Costs>> {
        self.tuning
            .as_ref()
            .map(Costs::read)
            .transpose()
            .map_err(|why| Error::setting("TUNING", why))
    }

    /// The first way to meet that there is. A launcher that has none comes last, and says why.
    fn root_by(&self, table: Option<&RankTable>) -> Option<Root> {
        let listed = || {
            let first = &table?.ranks()[0];
            let address = SocketAddr::new(first.address?, first.host_port.unwrap_or(TABLE_PORT));
            address.to_string().parse().ok().map(Root::Address)
        };
        match (&self.root, &self.launcher) {
            (Some(address), _) => Some(Root::Address(address.clone())),
            (None, Some(launcher)) if launcher.can_meet() => Some(Root::Launcher(launcher.clone())),
            (None, launcher) => listed().or_else(|| launcher.clone().map(Root::Launcher)),
        }
    }

    /// Where this rank listens, if the rank table has this `entry` for it.
    pub(crate) fn network(&self, entry: Option<&RankEntry>) -> Network {
        let listed = entry.and_then(|entry| entry.address).filter(|_| self.ifname.is_none());
        let mut network = Network::default();
        (network.interface, network.ports) = (self.ifname.clone(), self.ports.clone());
        network.address = self.address.or(listed);
        if let Some(entry) = entry.filter(|_| self.retries > 0 && self.address.is_none()) {
            network.backups = entry.device_addresses.clone();
        }
        network
    }

    pub(crate) fn read_rank_table(&self) -> Result<Option<RankTable>> {
        let table = self.rank_table.as_ref().map(RankTable::read).transpose();
        table.map_err(|why| Error::setting("RANK_TABLE", why))
    }

    fn fitting_rank_table(&self) -> Result<Option<RankTable>> {
        match (self.read_rank_table()?, &self.rank_table) {
            (Some(table), Some(path)) if table.ranks().len() != self.size => {
                let path = path.display();
                let listed = table.ranks().len();
                let size = self.size;
                let problem = format!("{path} lists {listed} ranks, but the size is {size}");
                Err(Error::setting("RANK_TABLE", problem))
            }
            (table, _) => Ok(table),
        }
    }
}
