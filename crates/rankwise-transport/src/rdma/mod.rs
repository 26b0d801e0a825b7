//! Links over RDMA verbs.
//!
//! A link has one reliable queue pair and a few pinned rooms for its frames, which all its lanes share.
//! Its ends meet over a TCP connection, which afterwards tells when the peer has gone.
//!
//! | A message travels | When | Work requests | Copies |
//! |---|---|---|---|
//! | as a write into a room | up to 8 KiB; inline if the device takes it | 1 | 1, and read in place |
//! | as a loan of a slab, which the peer reads at once | above that | 3 | 1, and read in place |
//! | as a loan of the caller's memory | from 32 KiB, if that is registered | 2, and 1 for each piece | 0 |
//!
//! So the bulk of the bytes are read, from and into [slabs] that all links share. The reader
//! [divides](division) them among the link's [stripes]. On Soft-RoCE an empty write follows the reads,
//! since their own completions can't be trusted.
//!
//! A room stays as it is until the peer frees it, and a loan until the peer returns it. So after a
//! failure, what the peer lacks is written or lent again, over a new queue pair.

mod budget;
mod choice;
mod connection;
mod control;
mod division;
mod inbox;
mod layout;
mod link;
mod loans;
mod offer;
mod outbox;
mod pins;
mod port;
mod probe;
mod rails;
mod reads;
mod slabs;
mod stripes;
mod transfers;
mod wire;
mod work_queue;

use std::sync::Arc;

use self::budget::Need;
use self::choice::Choice;
use self::layout::LINK_BYTES;
use self::link::RdmaLink;
pub(crate) use self::port::HcaPort;
use self::slabs::Slabs;
use crate::adapter::{Adapter, Alternative, LinkParts, RdmaCounters, Swap};
use crate::error::{Error, Result};
use crate::wire::Wire;

/// Allows for a queue pair's own queues, which most drivers pin too.
const QUEUE_BYTES: usize = 128 << 10;

impl Adapter for HcaPort {
    fn name(&self) -> &str {
        &self.name
    }

    fn networks(&self) -> Vec<&'static str> {
        self.choice.networks()
    }

    fn reserve(&self, links: usize, slot_size: usize) -> Result<()> {
        let shared = if links > 0 { Slabs::chunk_size(slot_size) } else { 0 };
        let bytes = links.saturating_mul(LINK_BYTES + QUEUE_BYTES).saturating_add(shared);
        self.afford(bytes, Need::Firm).map(drop)
    }

    fn counters(&self) -> RdmaCounters {
        *self.counters.lock()
    }

    fn alternatives(&self) -> Vec<Alternative> {
        let describe = |it: &Choice| Alternative {
            label: it.label(),
            speed: it.port.speed,
            networks: it.networks(),
        };
        choice::alternatives(&self.candidates, &self.choice).into_iter().map(describe).collect()
    }

    fn reopen_among(&self, alternatives: &[usize], turn: usize) -> Result<Arc<dyn Adapter>> {
        let fit =
            alternatives.iter().map(|&it| self.alternative(it)).collect::<Result<Vec<_>>>()?;
        if fit.is_empty() {
            return Err(Error::NoRdma("there is no port to choose from".into()));
        }
        Ok(Arc::new(Self::choose(fit, &self.candidates, &self.options, turn)?))
    }

    fn probe(self: Arc<Self>, ends: &[(usize, usize)], swap: Swap) -> Result<Vec<Result<()>>> {
        probe::run(&self, ends, swap)
    }

    fn wire(self: Arc<Self>, parts: LinkParts) -> Result<Box<dyn Wire>> {
        Ok(Box::new(RdmaLink::new(self, parts)?))
    }
}
