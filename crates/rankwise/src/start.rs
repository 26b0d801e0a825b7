//! Joining a job.

use std::io;
use std::task::{Poll, Waker};

use rankwise_cluster::{Layout, Member};
use rankwise_transport::{Connector, InProcess, Route, Socket};

use crate::{Communicator, Config, Error, Result, Topology, network};

/// Lets the transport reach peers through the control plane.
struct Dialler(Member);

impl Connector for Dialler {
    fn poll_connect(&self, peer: usize, waker: &Waker) -> Poll<io::Result<Socket>> {
        self.0.poll_connect(peer, waker)
    }
}

impl Communicator {
    /// Joins the job that the `RANKWISE_*` variables describe. Without them it is a group of one.
    pub fn from_env() -> Result<Self> {
        Self::new(&Config::from_env()?)
    }

    /// Joins the job that `config` describes, and returns once all its ranks have.
    ///
    /// In a job of several ranks this raises the process's soft limit on open files to the hard one.
    pub fn new(config: &Config) -> Result<Self> {
        let &Config { rank, size, .. } = config;
        if rank >= size {
            return Err(Error::setting("RANK", format!("it is {rank}, but the size is {size}")));
        }
        // Wrong settings are refused before the other ranks are waited for.
        let alone = Layout::on_one_machine(Topology::one_host(1), 1.0);
        config.selector_without_rdma(&alone)?;
        let Some(ticket) = config.ticket()? else {
            let connector = InProcess::connectors(1, |_, _| Route::SharedMemory).remove(0);
            return Self::assemble(config, rank, connector, &alone, None);
        };
        // Each peer takes a few descriptors. If the limit stays low, the link that meets it says so.
        let _ = rankwise_platform::host::raise_descriptor_limit();
        let mut attempt = Err(String::new());
        let report = |layout: &Layout| {
            attempt = config.try_rdma(layout, rank, 1);
            network::report(&attempt)
        };
        let joined = Member::join_and_agree(&ticket, report, network::decide);
        let (member, obstacle) = joined.map_err(|cause| Error::Start { rank, cause })?;
        let layout = member.layout().clone();
        let nic = config.conclude(&layout, rank, attempt, &obstacle)?;
        Self::assemble(config, rank, Dialler(member), &layout, nic)
    }
}
