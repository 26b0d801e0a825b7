use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use rankwise_schedule::Template;

use crate::{Address, Secret};

/// How ranks exchange bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transport {
    /// Shared memory within a host, and TCP between hosts.
    #[default]
    Auto,
    /// Shared memory alone. Starting fails if the ranks are on several hosts.
    Shm,
    /// TCP, even within a host.
    Tcp,
}

/// The settings of a communicator. Each field is also the variable `RANKWISE_` and its name in
/// capitals; [`Setting::ALL`](crate::Setting::ALL) is the table.
///
/// The default is a group of one.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// This process's rank.
    pub rank: usize,
    /// The number of ranks.
    pub size: usize,
    /// Where rank 0 listens. A job of several ranks needs it.
    pub root: Option<Address>,
    /// What each connection must prove that it knows.
    pub secret: Secret,
    /// Ranks with different names here are treated as on different hosts.
    pub host: String,
    /// Hosts with the same name here form a pod.
    pub pod: String,
    /// The network interface for TCP. Otherwise it is the one that leads to the root.
    pub ifname: Option<String>,
    /// How ranks exchange bytes.
    pub transport: Transport,
    /// Whether peers on this host may read large messages straight out of ordinary buffers.
    /// `None` allows it only where ranks outnumber cores.
    pub single_copy: Option<bool>,
    /// Forces templates, instead of the cheapest for each call.
    pub template: Option<String>,
    /// Whether each reduction goes in the order of a serial loop over the ranks, so that its bits
    /// depend on nothing but the inputs.
    pub reproducible: bool,
    /// A file of link costs, from `rankwise tune`.
    pub tuning: Option<PathBuf>,
    /// A rank table, which gives this rank's `host`, `pod` and network address.
    pub rank_table: Option<PathBuf>,
    /// How long start-up or a call may go without progress.
    pub timeout: Duration,
    /// How much the front ends log. The library itself only emits `tracing` events.
    pub log: tracing::Level,
    templates: Vec<Arc<dyn Template>>,
}

impl Config {
    /// Adds a template, which is then priced like the others and can be forced by its name. It
    /// replaces one of the same name. All ranks must register the same, in the same order.
    ///
    /// Prove it with [`schedule::verify`](crate::schedule::verify) first: a wrong template gives
    /// wrong results.
    pub fn register(&mut self, template: impl Template + 'static) {
        self.templates.retain(|known| known.name() != template.name());
        self.templates.push(Arc::new(template));
    }

    /// The built-in templates, and then the registered ones.
    pub fn templates(&self) -> &[Arc<dyn Template>] {
        &self.templates
    }
}

impl Default for Config {
    fn default() -> Self {
        Self {
            rank: 0,
            size: 1,
            root: None,
            secret: Secret::default(),
            host: String::new(),
            pod: String::new(),
            ifname: None,
            transport: Transport::Auto,
            single_copy: None,
            template: None,
            reproducible: false,
            tuning: None,
            rank_table: None,
            timeout: Duration::from_secs(1800),
            log: tracing::Level::WARN,
            templates: rankwise_templates::built_in(),
        }
    }
}
