//! How the two ends of a channel connect their queue pairs.
//!
//! Each sends an [`Offer`], connects to the peer's, and then says that it is ready. Neither writes
//! before the other is, since packets to a queue pair that isn't connected use up retries. With
//! retry on, a [`Mender`] does that.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use parking_lot::Mutex;
use rankwise_platform::verbs::QueuePair;
use rankwise_platform::{Bell, Sleeper};

use super::channel::RdmaChannel;
use super::connection::Connection;
use super::guarded::Guarded;
use super::mender::Mender;
use super::offer::{Offer, receive, send};
use super::port::{Pinned, Port};
use super::wire::Area;
use crate::channel::Watched;
use crate::keeper::{Desk, Policy};
use crate::link::{Link, Open, Opening};
use crate::tcp::{self, TcpChannel};
use crate::{Endpoint, Result, Rights};

pub(super) struct RdmaLink {
    pub(super) port: Arc<Port>,
    control: Arc<tcp::Link>,
    /// With retry on, where its channels' menders go.
    keeper: Option<(Arc<Desk>, Policy)>,
    /// The rail on which a queue pair last came up, and so where a new channel starts.
    pub(super) good_rail: AtomicUsize,
    pub(super) reconnections: AtomicU64,
}

/// The queue pair comes first, to stop before its memory goes.
struct Parts {
    pair: QueuePair,
    boxes: [Pinned; 2],
    control: TcpChannel,
}

struct Handshake {
    peer: usize,
    port: Arc<Port>,
    endpoint: Endpoint,
    parts: Option<Parts>,
    ours: Offer,
    theirs: Option<Offer>,
}

impl RdmaLink {
    pub(super) fn new(
        port: Arc<Port>,
        control: Arc<tcp::Link>,
        keeper: Option<(Arc<Desk>, Policy)>,
    ) -> Self {
        Self { port, control, keeper, good_rail: 0.into(), reconnections: 0.into() }
    }

    pub(super) fn peer(&self) -> usize {
        self.control.peer
    }

    /// The channel opens at once, and holds its messages until its mender has connected it.
    fn open_guarded(
        self: &Arc<Self>,
        (keeper, policy): &(Arc<Desk>, Policy),
        lane: u32,
        bell: &Arc<Bell>,
        endpoint: &Endpoint,
    ) -> Result<Guarded> {
        let control = TcpChannel::new(self.control.clone(), lane, keeper.bell.clone())?;
        let rail = self.port.working_rail(self.good_rail.load(Relaxed));
        let port = rail.map_or_else(|_| self.port.clone(), |(_, port)| port);
        let boxes = boxes(&port, endpoint)?;
        let connection = Connection::suspended(self.peer(), port, control, keeper.bell.clone());
        let channel = Arc::new(Mutex::new(RdmaChannel::new(connection, boxes, endpoint)));
        keeper.adopt(Box::new(Mender::new(channel.clone(), self.clone(), bell.clone(), *policy)));
        Ok(Guarded(channel))
    }
}

/// A channel's inbox and outbox.
fn boxes(port: &Port, endpoint: &Endpoint) -> Result<[Pinned; 2]> {
    let size = Area::size(endpoint.options().slot_size);
    Ok([port.alloc(size, Rights::Write)?, port.alloc(size, Rights::Local)?])
}

impl Link for RdmaLink {
    fn open(
        self: Arc<Self>,
        lane: u32,
        bell: &Arc<Bell>,
        endpoint: &Endpoint,
    ) -> Result<Box<dyn Opening>> {
        if let Some(keeper) = &self.keeper {
            let channel = self.open_guarded(keeper, lane, bell, endpoint)?;
            return Ok(Box::new(Some(Open::Other(Box::new(channel)))));
        }
        let (port, peer) = (self.port.clone(), self.peer());
        // First, so that dropping it tells the peer if the rest fails.
        let mut control = TcpChannel::new(self.control.clone(), lane, bell.clone())?;
        let boxes = boxes(&port, endpoint)?;
        let (pair, ours) = Offer::make(&port, peer, &boxes[0], endpoint.options().slot_size)?;
        send(&mut control, peer, bytemuck::bytes_of(&ours))?;
        let (parts, endpoint) = (Some(Parts { pair, boxes, control }), endpoint.clone());
        Ok(Box::new(Handshake { peer, port, endpoint, parts, ours, theirs: None }))
    }

    fn forget(&self, lanes: RangeInclusive<u32>) {
        self.control.forget(lanes);
    }

    fn reconnections(&self) -> u64 {
        self.control.reconnections() + self.reconnections.load(Relaxed)
    }
}

impl Opening for Handshake {
    fn poll(&mut self) -> Result<Option<Open>> {
        let Self { peer, ref port, ref ours, .. } = *self;
        let Parts { pair, control, .. } = self.parts.as_mut().expect("it is still opening");
        control.arm();
        let theirs = match self.theirs {
            Some(theirs) => theirs,
            None => {
                let Some(theirs) = receive::<Offer>(control, peer)? else { return Ok(None) };
                let path = ours.path_to(&theirs, &port.choice, &port.options);
                let path = path.map_err(|why| port.failure(peer, why))?;
                pair.connect(&path).map_err(|cause| port.failure(peer, cause))?;
                tracing::debug!(peer, port = port.name, ?path, "queue pair connected");
                send(control, peer, &[])?;
                *self.theirs.insert(theirs)
            }
        };
        let Some(Parts { pair, boxes, control }) =
            receive::<()>(control, peer)?.and_then(|()| self.parts.take())
        else {
            return Ok(None);
        };
        let queue = ours.queue_to(&theirs, pair, port.clone());
        let connection = Connection::new(peer, port.clone(), queue, control);
        Ok(Some(Open::Other(Box::new(RdmaChannel::new(connection, boxes, &self.endpoint)))))
    }

    fn watch(&self, sleeper: &mut Sleeper) {
        self.parts.iter().for_each(|parts| parts.control.watch(sleeper));
    }
}
