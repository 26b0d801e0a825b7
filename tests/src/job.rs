//! Where a test's ranks are, and their settings.

use std::time::Duration;

use rankwise::{Communicator, Config, Topology, Transport};

use crate::{Case, check};

/// Ranks and their settings. No `RANKWISE_*` variable has a say in them.
#[derive(Clone, Debug)]
pub struct Job {
    /// The settings of all ranks.
    pub config: Config,
    /// The pretend hosts and pods.
    pub topology: Topology,
}

impl Job {
    /// Turns a hang into a failure, and is far beyond any honest wait on a busy machine.
    pub const TIME_LIMIT: Duration = Duration::from_secs(60);

    /// Ranks in the notation of `--hosts`, such as `5`, `2,3` or `2x2/2x2`.
    pub fn on(hosts: impl ToString) -> Self {
        Self::new(hosts.to_string().parse().unwrap())
    }

    /// Ranks in any layout.
    pub fn new(topology: Topology) -> Self {
        let mut config = Config::default();
        config.timeout = Self::TIME_LIMIT;
        // Or which paths are tested would depend on the number of cores.
        config.single_copy = Some(true);
        Self { config, topology }
    }

    /// `size` ranks on one host, first over shared memory and then over TCP.
    pub fn on_each_transport(size: usize) -> [Self; 2] {
        [Transport::Shm, Transport::Tcp].map(|transport| Self::on(size).over(transport))
    }

    /// The same over another transport.
    pub fn over(mut self, transport: Transport) -> Self {
        self.config.transport = transport;
        self
    }

    /// The same with `template` for each call that it suits.
    pub fn forcing(mut self, template: &str) -> Self {
        self.config.template = Some(template.to_owned());
        self
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.topology.size()
    }

    /// The most elements of a chunk in one tile, if partial results have `partial_size` bytes.
    pub fn tile(&self, partial_size: usize) -> usize {
        self.config.selector(self.topology.clone()).unwrap().model().slot_size / partial_size
    }

    /// Runs `work` on a thread for each rank, and gives the results in rank order.
    ///
    /// # Panics
    /// If a rank fails.
    #[track_caller]
    pub fn run<T: Send>(
        &self,
        work: impl Fn(&Communicator) -> rankwise::Result<T> + Sync,
    ) -> Vec<T> {
        self.announce();
        match rankwise::spawn_with(&self.config, &self.topology, work) {
            Ok(results) => results,
            Err(error) => panic!("{error}"),
        }
    }

    /// Has each rank [`check()`] `cases`.
    #[track_caller]
    pub fn check(&self, cases: &[Case]) {
        self.run(|comm| {
            check(comm, cases);
            Ok(())
        });
    }

    /// The last such line in a failed test's output tells which of its jobs failed.
    pub(crate) fn announce(&self) {
        let Config { transport, template, .. } = &self.config;
        let (hosts, pods) = (self.topology.hosts(), self.topology.pods());
        println!("hosts {hosts:?}, pods {pods:?}, {transport:?}, template {template:?}");
    }
}
