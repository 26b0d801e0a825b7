//! Links over RDMA verbs.
//!
//! A link has one reliable queue pair and one set of pinned rooms, which all its lanes share. Its
//! ends meet over a TCP connection, which afterwards tells when the peer has gone.
//!
//! | A message travels | When | Work requests | Copies |
//! |---|---|---|---|
//! | as a write into a room | usually; inline if the device takes it | 1 | 1, and read in place |
//! | as a loan, which the peer reads | from 32 KiB, in registered memory | 2, and 1 for each piece | 0 |
//! | through the overflow | when stalled lanes hold the rooms | 1 | 3 |
//!
//! A room stays as it is until the peer frees it. So after a failure, what the peer lacks is written
//! again from there, over a new queue pair.

mod budget;
mod choice;
mod connection;
mod control;
mod inbox;
mod layout;
mod link;
mod offer;
mod outbox;
mod pins;
mod port;
mod probe;
mod rails;
mod transfers;
mod wire;
mod work_queue;

use std::sync::Arc;

use rankwise_platform::Span;

use self::choice::Choice;
use self::layout::Area;
use self::link::RdmaLink;
pub(crate) use self::port::HcaPort;

use crate::adapter::{Adapter, Alternative, LinkParts, RdmaCounters, Swap};
use crate::error::{Error, Result};
use crate::registrar::{Pin, Registrar};
use crate::rights::Rights;
use crate::wire::Wire;

/// Allows for a queue pair's own queues, which most drivers pin too.
const QUEUE_BYTES: usize = 128 << 10;

impl Registrar for HcaPort {
    unsafe fn pin(&self, span: Span, rights: Rights) -> Result<Box<dyn Pin>> {
        // SAFETY: the contracts are the same.
        Ok(Box::new(unsafe { self.pins.add(span, rights, self.pin_counted(span, rights)?) }))
    }
}

impl Adapter for HcaPort {
    fn name(&self) -> &str {
        &self.name
    }

    fn networks(&self) -> Vec<&'static str> {
        self.choice.networks()
    }

    fn reserve(&self, links: usize, slot_size: usize) -> Result<()> {
        let area = Area::new(slot_size);
        self.afford(links.saturating_mul(area.inbox_size() + area.outbox_size() + QUEUE_BYTES))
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
