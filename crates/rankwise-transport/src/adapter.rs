//! An RDMA port, as the rest of the crate sees it whether or not verbs are built in.

use std::fmt;
use std::sync::Arc;

use crate::connector::Connector;
use crate::error::Result;
use crate::memory::Registry;
use crate::progress::{Registration, Signal};
use crate::reconnect::Policy;
use crate::registrar::Registrar;
use crate::wire::Wire;

/// Which port to use, and how its packets travel.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RdmaOptions {
    /// The ports to choose from, each written `DEVICE` or `DEVICE:PORT`. Empty allows all.
    pub devices: Vec<String>,
    /// The entry of the port's GID table to send from, instead of a routable one or the LID.
    pub gid_index: Option<u8>,
    /// The entry of the port's table of partition keys, instead of the first with full membership.
    pub pkey_index: Option<u16>,
    /// A packet is sent again after 4.096 µs × 2<sup>`timeout`</sup>. From 1 to 31.
    pub timeout: u8,
    /// How often a packet is sent again before the link fails. From 0 to 7.
    pub retries: u8,
    /// On RoCE v2, the IP header's DSCP and ECN bits.
    pub traffic_class: u8,
    /// The packets' priority on the link. From 0 to 15.
    pub service_level: u8,
}

impl Default for RdmaOptions {
    fn default() -> Self {
        Self {
            devices: Vec::new(),
            gid_index: None,
            pkey_index: None,
            timeout: 18,
            retries: 7,
            traffic_class: 0,
            service_level: 0,
        }
    }
}

/// What a rank has asked of its port so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RdmaCounters {
    /// Messages sent.
    pub messages: u64,
    /// Work requests posted: writes, reads, and empty writes that free rooms.
    pub requests: u64,
    /// Those whose bytes travelled in the request itself.
    pub inline: u64,
    /// Those that asked for a completion.
    pub signalled: u64,
    /// Calls of the driver that posted them.
    pub posts: u64,
    /// Bytes written to peers, headers included.
    pub bytes_written: u64,
    /// Bytes read from peers.
    pub bytes_read: u64,
    /// Bytes of payload that the processor put into the transport's buffers or copied out of them.
    pub bytes_copied: u64,
}

/// A port in one of its partitions.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Alternative {
    /// Its name and address, as in `mlx5_0:1 (10.0.0.1)`.
    pub label: String,
    /// In Mbit/s.
    pub speed: u32,
    /// See [`Nic::networks`](crate::Nic::networks).
    pub networks: Vec<&'static str>,
}

/// What one end of a probe tells the other, or why it has failed.
pub type ProbeNote = std::result::Result<Vec<u8>, String>;
/// Takes a note from each of a rank's ends, and gives those of the other ends in the same order.
pub type Swap<'a> = &'a mut dyn FnMut(Vec<ProbeNote>) -> Result<Vec<ProbeNote>>;

pub(crate) trait Adapter: Registrar + fmt::Debug {
    fn name(&self) -> &str;

    fn networks(&self) -> Vec<&'static str>;

    fn reserve(&self, links: usize, slot_size: usize) -> Result<()>;

    fn counters(&self) -> RdmaCounters;

    fn alternatives(&self) -> Vec<Alternative>;

    fn reopen_among(&self, alternatives: &[usize], turn: usize) -> Result<Arc<dyn Adapter>>;

    fn probe(self: Arc<Self>, ends: &[(usize, usize)], swap: Swap) -> Result<Vec<Result<()>>>;

    fn wire(self: Arc<Self>, parts: LinkParts) -> Result<Box<dyn Wire>>;
}

/// What a link over RDMA is made of.
#[cfg_attr(not(feature = "rdma"), expect(dead_code))]
pub(crate) struct LinkParts {
    pub(crate) peer: usize,
    /// The TCP connection over which its ends agree.
    pub(crate) control: Box<dyn Wire>,
    pub(crate) connector: Arc<dyn Connector>,
    pub(crate) slot_size: usize,
    pub(crate) policy: Policy,
    pub(crate) registry: Arc<Registry>,
    pub(crate) signal: Arc<Signal>,
    pub(crate) registration: Arc<Registration>,
}
