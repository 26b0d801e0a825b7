use std::collections::HashMap;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use rankwise_platform::{Bell, Interest, Sleeper, Span};

use crate::channel::Watched;
use crate::endpoint::Link;
use crate::{Abort, Channel, Endpoint, Envelope, Error, Message, Progress, Result, shm, tcp};

/// Names one of a lane's open channels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Port(usize);

enum Open {
    Shm(Box<shm::ShmChannel>),
    Other(Box<dyn Watched>),
}

impl Deref for Open {
    type Target = dyn Watched;

    #[inline]
    fn deref(&self) -> &Self::Target {
        match self {
            Self::Shm(channel) => &**channel,
            Self::Other(channel) => &**channel,
        }
    }
}

impl DerefMut for Open {
    #[inline]
    fn deref_mut(&mut self) -> &mut Self::Target {
        match self {
            Self::Shm(channel) => &mut **channel,
            Self::Other(channel) => &mut **channel,
        }
    }
}

/// One user's channels to its peers, and the means to wait on all of them at once.
pub struct Lane {
    id: u32,
    channels: Vec<(usize, Open)>,
    ports: HashMap<usize, Port>,
    /// The ports whose channels may hold bytes that are still to be sent.
    queueing: Vec<Port>,
    /// Channels that were asked for and aren't open: the link is missing, or the peer's half is.
    opening: HashMap<usize, Option<shm::Opening>>,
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
            opening: HashMap::new(),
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
    pub fn abort(&self) -> &Abort {
        &self.abort
    }

    /// Starts or continues opening the channel to `peer`, without blocking. Both ends call this.
    pub fn open(&mut self, peer: usize) -> Result<Option<Port>> {
        if let Some(&port) = self.ports.get(&peer) {
            return Ok(Some(port));
        }
        let half = self.opening.entry(peer).or_default();
        let Some(link) = self.endpoint.link(peer, &Waker::from(self.bell.clone()))? else {
            return Ok(None);
        };
        let channel = match link {
            Link::Tcp(link) => {
                Open::Other(Box::new(tcp::TcpChannel::new(link, self.id, self.bell.clone())))
            }
            Link::Shm(link) => {
                let half = match half {
                    Some(half) => half,
                    None => half.insert(shm::Opening::new(link, self.id, &self.endpoint)?),
                };
                match half.poll(&self.bell, &self.endpoint)? {
                    Some(channel) => Open::Shm(Box::new(channel)),
                    None => return Ok(None),
                }
            }
        };
        let port = Port(self.channels.len());
        if channel.queues() {
            self.queueing.push(port);
        }
        self.channels.push((peer, channel));
        self.ports.insert(peer, port);
        self.opening.remove(&peer);
        self.sleeper.reserve(2 * self.channels.len() + 2);
        // The channel has missed any `arm` so far, and any ring, so the next sleep must not last.
        self.bell.ring();
        Ok(Some(port))
    }

    /// The channel behind a port of this lane.
    #[inline]
    pub fn channel(&mut self, port: Port) -> &mut dyn Channel {
        &mut *self.channels[port.0].1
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
        unsafe {
            match &mut self.channels[port.0].1 {
                Open::Shm(channel) if bytes.len <= shm::INLINE => {
                    channel.send_inline(envelope, bytes)
                }
                other => send_through_slot(&mut **other, envelope, bytes),
            }
        }
    }

    /// [`Channel::peek`], inlined likewise.
    #[inline(always)]
    pub fn peek(&mut self, port: Port) -> Result<Option<Message>> {
        match &mut self.channels[port.0].1 {
            Open::Shm(channel) => channel.peek(),
            Open::Other(channel) => channel.peek(),
        }
    }

    /// [`Channel::release`], inlined likewise.
    #[inline(always)]
    pub fn release(&mut self, port: Port) -> Result<()> {
        match &mut self.channels[port.0].1 {
            Open::Shm(channel) => channel.release(),
            Open::Other(channel) => channel.release(),
        }
    }

    /// Moves queued bytes along. Call it whenever work is stuck: the peer may be waiting for them.
    #[inline]
    pub fn push(&mut self) {
        for port in &self.queueing {
            self.channels[port.0].1.push();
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
        self.channels.iter_mut().for_each(|(_, channel)| channel.arm());
    }

    pub(crate) fn disarm(&mut self) {
        self.channels.iter_mut().for_each(|(_, channel)| channel.disarm());
    }

    /// Sleeps until something happens on what was awaited since [`arm`](Self::arm).
    pub(crate) fn sleep(&mut self, limit: Duration) -> Result<()> {
        self.sleeper.watch(&*self.bell, Interest::Read).watch(self.abort.bell(), Interest::Read);
        self.channels.iter().for_each(|(_, channel)| channel.watch(&mut self.sleeper));
        self.opening.values().flatten().for_each(|half| half.watch(&mut self.sleeper));
        let slept = self.sleeper.sleep(limit);
        self.bell.silence();
        slept.map_err(Error::system("sleep"))
    }

    /// The peers that were awaited since [`arm`](Self::arm).
    pub(crate) fn awaited(&self) -> Vec<usize> {
        let open = self.channels.iter().filter(|(_, channel)| channel.is_awaited());
        let mut peers: Vec<_> = open.map(|(peer, _)| peer).chain(self.opening.keys()).collect();
        peers.sort_unstable();
        peers.into_iter().copied().collect()
    }
}

/// # Safety
/// The bytes are readable.
unsafe fn send_through_slot(
    channel: &mut dyn Watched,
    envelope: Envelope,
    bytes: Span,
) -> Result<bool> {
    let Some(slot) = channel.reserve(bytes.len)? else { return Ok(false) };
    // SAFETY: the slot has room for the bytes, and is ours until it is posted.
    unsafe { slot.ptr.copy_from_nonoverlapping(bytes.ptr, bytes.len) };
    channel.post(envelope).map(|()| true)
}
