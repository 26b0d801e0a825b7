use std::collections::HashMap;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use rankwise_platform::{Bell, Interest, Sleeper, Span};

use crate::channel::{MOST_WATCHED, Reach};
use crate::counters::Meter;
use crate::link::{Open, Opening};
use crate::metered::Metered;
use crate::wait::Patience;
use crate::{Abort, Channel, Endpoint, Envelope, Error, Message, Progress, Result};

/// Names one of a lane's open channels. Another lane would panic on it, or take it for its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Port(usize);

/// A channel that was asked for and isn't open.
#[derive(Default)]
enum Pending {
    #[default]
    Link,
    Peer(Box<dyn Opening>),
    Failed(Error),
}

/// One user's channels to its peers, and the means to wait on all of them at once.
pub struct Lane {
    id: u32,
    channels: Vec<(usize, Metered)>,
    ports: HashMap<usize, Port>,
    /// The ports whose channels may hold bytes that are still to be sent.
    queueing: Vec<Port>,
    pending: HashMap<usize, Pending>,
    pub(crate) patience: Patience,
    bell: Arc<Bell>,
    sleeper: Sleeper,
    abort: Abort,
    endpoint: Endpoint,
}

impl Lane {
    pub(crate) fn new(endpoint: Endpoint, id: u32, abort: Abort) -> Result<Self> {
        Ok(Self {
            id,
            channels: Vec::new(),
            ports: HashMap::new(),
            queueing: Vec::new(),
            pending: HashMap::new(),
            patience: Patience::of(endpoint.options()),
            bell: Arc::new(Bell::new().map_err(Error::system("make an event descriptor"))?),
            sleeper: Sleeper::default(),
            abort,
            endpoint,
        })
    }

    /// The endpoint whose links this lane uses.
    #[inline]
    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// The cell that ends this lane's waits.
    #[inline]
    pub fn abort_cell(&self) -> &Abort {
        &self.abort
    }

    /// Starts or continues opening the channel to `peer`, without blocking. Both ends call this.
    pub fn open(&mut self, peer: usize) -> Result<Option<Port>> {
        self.open_as(peer, self.id)
    }

    /// As [`open`](Self::open), but it meets the peer's lane `id`.
    pub(crate) fn open_as(&mut self, peer: usize, id: u32) -> Result<Option<Port>> {
        if let Some(&port) = self.ports.get(&peer) {
            return Ok(Some(port));
        }
        let polled = self.poll_pending(peer, id).inspect_err(|failure| {
            self.pending.insert(peer, Pending::Failed(failure.clone()));
        });
        let Some(channel) = polled? else { return Ok(None) };
        let port = Port(self.channels.len());
        if channel.queues() {
            self.queueing.push(port);
        }
        self.channels.push((peer, Metered::new(channel, peer, &self.endpoint)));
        self.ports.insert(peer, port);
        self.pending.remove(&peer);
        self.sleeper.reserve(MOST_WATCHED * self.channels.len() + 2);
        self.abort.reserve(self.channels.len());
        // The channel has missed any `arm` so far, and any ring, so the next sleep must not last.
        self.bell.ring();
        Ok(Some(port))
    }

    fn poll_pending(&mut self, peer: usize, id: u32) -> Result<Option<Open>> {
        let (linked, first_lane) = self.endpoint.seat(peer)?;
        let pending = self.pending.entry(peer).or_default();
        if matches!(pending, Pending::Link)
            && let Some(link) = self.endpoint.link(linked, &self.bell.clone().into())?
        {
            *pending = Pending::Peer(link.open(first_lane + id, &self.bell, &self.endpoint)?);
        }
        match pending {
            Pending::Link => Ok(None),
            Pending::Peer(opening) => opening.poll(),
            Pending::Failed(failure) => Err(failure.clone()),
        }
    }

    pub(crate) fn reach(&mut self, port: Port) -> Reach<'_> {
        self.channels[port.0].1.open.reach()
    }

    /// For bytes that take the port's link but not its channel.
    pub(crate) fn new_meter(&self, port: Port) -> Meter {
        self.channels[port.0].1.meter.sibling()
    }

    /// Ends a sleep of this lane, or its next one, from any thread.
    pub fn waker(&self) -> Waker {
        self.bell.clone().into()
    }

    /// The channel behind a port of this lane.
    #[inline]
    pub fn channel(&mut self, port: Port) -> &mut dyn Channel {
        &mut self.channels[port.0].1
    }

    /// Sends a copy of `bytes` if there is room, and returns whether there was.
    ///
    /// This is inlined for shared memory, where a call through a table of methods would be a good
    /// part of a small message's time.
    ///
    /// # Safety
    /// The bytes are readable.
    #[inline(always)]
    pub unsafe fn send_copy(
        &mut self,
        port: Port,
        envelope: Envelope,
        bytes: Span,
    ) -> Result<bool> {
        // SAFETY: the contracts are the same.
        unsafe { self.channels[port.0].1.send_copy(envelope, bytes) }
    }

    /// [`Channel::peek`], inlined likewise.
    #[inline(always)]
    pub fn peek(&mut self, port: Port) -> Result<Option<Message>> {
        self.channels[port.0].1.peek()
    }

    /// [`Channel::release`], inlined likewise.
    #[inline(always)]
    pub fn release(&mut self, port: Port) -> Result<()> {
        self.channels[port.0].1.release()
    }

    /// Whether a peer on this host has cancelled or dropped its lane. Whoever has read memory of
    /// the peer's by other means asks this afterwards, to learn whether it may have changed.
    pub fn is_withdrawn(&self, port: Port) -> bool {
        matches!(&self.channels[port.0].1.open, Open::Shm(channel) if channel.is_withdrawn())
    }

    /// Moves queued bytes along. Call it whenever work is stuck: the peer may be waiting for them.
    #[inline]
    pub fn push(&mut self) {
        for port in &self.queueing {
            self.channels[port.0].1.open.push();
        }
    }

    /// [Flushes](Channel::flush) the channels that queue bytes. If nothing was lent, the others have
    /// no need.
    #[inline]
    pub fn flush_queues(&mut self) -> Result<bool> {
        let mut flushed = true;
        for port in &self.queueing {
            flushed &= self.channels[port.0].1.flush()?;
        }
        Ok(flushed)
    }

    /// Takes back all memory that any channel was given. The lane is useless afterwards.
    pub fn cancel(&mut self) {
        self.channels.iter_mut().for_each(|(_, channel)| channel.cancel());
        let cancelled = Error::Aborted("the lane was cancelled".into());
        self.pending.values_mut().for_each(|it| *it = Pending::Failed(cancelled.clone()));
    }

    /// Sends a copy of `bytes` to `peer`, and waits if the channel is full.
    pub fn send(&mut self, peer: usize, envelope: Envelope, bytes: &[u8]) -> Result<()> {
        let port = self.wait_for(|lane| lane.open(peer))?;
        // SAFETY: the bytes are borrowed.
        let attempt = |lane: &mut Self| unsafe { lane.send_copy(port, envelope, Span::of(bytes)) };
        self.wait_for(|lane| Ok(attempt(lane)?.then_some(())))?;
        self.wait_for(|lane| Ok(lane.channel(port).flush()?.then_some(())))
    }

    /// Waits for the next message from `peer`.
    pub fn receive(&mut self, peer: usize) -> Result<(Envelope, Vec<u8>)> {
        let port = self.wait_for(|lane| lane.open(peer))?;
        let message = self.wait_for(|lane| lane.channel(port).peek())?;
        let payload = self.wait_for(|lane| lane.channel(port).fetch())?;
        let mut bytes = vec![0; message.len];
        // SAFETY: the payload has the message's length, and lives until the release.
        unsafe { Span::of_mut(&mut bytes).ptr.copy_from_nonoverlapping(payload, message.len) };
        self.channel(port).release()?;
        Ok((message.envelope, bytes))
    }

    /// Repeats `attempt` until it gives a value, as [`drive`](Self::drive) does.
    pub fn wait_for<T>(
        &mut self,
        mut attempt: impl FnMut(&mut Self) -> Result<Option<T>>,
    ) -> Result<T> {
        self.drive(|lane| {
            let outcome = attempt(lane)?;
            lane.push();
            Ok(outcome.map_or(Progress::Stuck, Progress::Done))
        })
    }

    pub(crate) fn arm(&mut self) {
        self.channels.iter_mut().for_each(|(_, channel)| channel.open.arm());
    }

    pub(crate) fn disarm(&mut self) {
        self.channels.iter_mut().for_each(|(_, channel)| channel.open.disarm());
    }

    /// Sleeps until something happens on what was awaited since [`arm`](Self::arm).
    pub(crate) fn sleep(&mut self, limit: Duration) -> Result<()> {
        self.sleeper.watch(&*self.bell, Interest::Read).watch(self.abort.bell(), Interest::Read);
        self.channels.iter().for_each(|(_, channel)| channel.open.watch(&mut self.sleeper));
        for pending in self.pending.values() {
            if let Pending::Peer(opening) = pending {
                opening.watch(&mut self.sleeper);
            }
        }
        if !self.patience.serves {
            self.abort.show_awaited(self.id, self.each_awaited());
        }
        let slept = self.sleeper.sleep(limit);
        self.abort.show_awaited(self.id, std::iter::empty());
        self.bell.silence();
        slept.map_err(Error::system("sleep"))
    }

    /// The peers that were awaited since [`arm`](Self::arm).
    pub(crate) fn awaited(&self) -> Vec<usize> {
        let mut peers: Vec<_> = self.each_awaited().collect();
        peers.sort_unstable();
        peers
    }

    fn each_awaited(&self) -> impl Iterator<Item = usize> {
        let open = self.channels.iter().filter(|(_, channel)| channel.open.is_awaited());
        let pending = self.pending.iter().filter(|it| !matches!(it.1, Pending::Failed(_)));
        open.map(|it| it.0).chain(pending.map(|it| *it.0)).map(|it| self.endpoint.name_of(it))
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        // Closing a channel in a forked child would close it for the parent.
        if self.endpoint.is_inherited() {
            std::mem::forget((
                std::mem::take(&mut self.channels),
                std::mem::take(&mut self.pending),
            ));
        } else if self.abort.check().is_err() {
            // So that closing them waits for nothing.
            self.queueing.iter().for_each(|port| self.channels[port.0].1.cancel());
        }
    }
}
