//! One user's channels, and waiting on them.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::time::Duration;

use rankwise_platform::host::clock::Instant;
use rankwise_platform::{ForkGuard, Span};
use rustc_hash::FxHashMap;

use crate::abort::Abort;
use crate::channel::{Channel, cancelled};
use crate::counters::Medium;
use crate::endpoint::Endpoint;
use crate::error::{Error, Result};
use crate::message::{Envelope, Message};
use crate::progress::{Backoff, EAGER_SPINS, SPINS_ON_SOCKETS, Signal, spin};

/// It outlasts a busy neighbour's time slice. An abort or a death is noticed that much later.
const SLEEP_ON_RING: Duration = Duration::from_millis(5);

/// Names one of a lane's open channels. Another lane would panic on it, or take it for its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Port(usize);

/// What one try at some work came to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress<T = ()> {
    /// It is finished.
    Done(T),
    /// Some of it was done.
    Moved,
    /// Each part of it waits on a channel of the lane.
    Stuck,
}

/// One user's channels to its peers, and the means to wait on all of them at once.
///
/// A thread may [`drive`](Self::drive) it, or a [`Machine`](crate::progress::Machine) may own it.
pub struct Lane {
    /// Closing one in a forked child would close it for the parent.
    channels: ForkGuard<Vec<Channel>>,
    any_queued: Arc<AtomicBool>,
    spins: u32,
    /// Whether all its channels are in shared memory.
    is_local: bool,
    abort: Abort,
    id: u32,
    ports: FxHashMap<usize, Port>,
    /// The peers, as the connector knows them, whose links it has waited for since it was disarmed.
    connecting: Vec<usize>,
    has_callers: Option<Arc<AtomicBool>>,
    is_cancelled: bool,
    /// Whether the abort cell shows whom it waits for.
    is_shown: bool,
    timeout: Duration,
    signal: Arc<Signal>,
    endpoint: Endpoint,
}

impl Endpoint {
    /// Opens the lane `id`, which meets the peers' lanes of that number. Use each number once,
    /// and below 2³¹.
    pub fn lane(&self, id: u32, abort: Abort) -> Result<Lane> {
        self.own_lane(id)?;
        let signal = self.worker().signal();
        abort.subscribe(&signal);
        Ok(Lane {
            channels: ForkGuard::default(),
            any_queued: Arc::default(),
            spins: signal.spins(),
            is_local: true,
            abort,
            id,
            ports: FxHashMap::default(),
            connecting: Vec::new(),
            has_callers: None,
            is_cancelled: false,
            is_shown: false,
            timeout: self.options().timeout,
            signal,
            endpoint: self.clone(),
        })
    }
}

impl Lane {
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

    /// What its channels and its abort cell wake.
    pub fn signal(&self) -> &Arc<Signal> {
        &self.signal
    }

    /// Ends a sleep of this lane, from any thread.
    pub fn waker(&self) -> Waker {
        self.signal.clone().into()
    }

    /// Starts or continues opening the channel to `peer`, without blocking. The peer's threads take
    /// no part in that, and once there is a link it takes no message.
    pub fn open(&mut self, peer: usize) -> Result<Option<Port>> {
        self.open_as(peer, self.id)
    }

    /// As [`open`](Self::open), but it meets the peer's lane `id`.
    pub(crate) fn open_as(&mut self, peer: usize, id: u32) -> Result<Option<Port>> {
        if let Some(&port) = self.ports.get(&peer) {
            return Ok(Some(port));
        } else if self.is_cancelled {
            return Err(cancelled());
        }
        let (linked, mut lane) = self.endpoint.route(peer, id)?;
        lane.own = self.own_number();
        let Some(link) = self.endpoint.links().connect(linked, &self.signal)? else {
            if !self.connecting.contains(&linked) {
                self.connecting.push(linked);
            }
            return Ok(None);
        };
        self.is_local &= link.neighbour.is_some();
        if link.medium == Medium::Tcp {
            self.signal.limit_spins(SPINS_ON_SOCKETS);
            self.spins = self.signal.spins();
        }
        let port = Port(self.channels.len());
        let channel = Channel::open(link, lane, self.any_queued.clone())?;
        // Most lanes have few, and there may be thousands of lanes.
        let room = self.channels.len().max(1);
        if self.channels.len() == self.channels.capacity() {
            self.channels.reserve_exact(room);
        }
        self.channels.push(channel);
        self.ports.insert(peer, port);
        self.abort.reserve(&self.signal, self.channels.len());
        Ok(Some(port))
    }

    /// The tries within which peers that keep in step answer: some 300 ns. It is 1 unless all are on
    /// this host and have a core each.
    #[inline]
    pub fn brief_tries(&self) -> u32 {
        if self.is_local && self.spins > 0 { EAGER_SPINS } else { 1 }
    }

    /// The channel behind a port of this lane.
    #[inline(always)]
    pub fn channel(&mut self, port: Port) -> &mut Channel {
        &mut self.channels[port.0]
    }

    /// [`Channel::send_copy`].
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
        unsafe { self.channel(port).send_copy(envelope, bytes) }
    }

    /// [`Channel::peek`].
    #[inline(always)]
    pub fn peek(&mut self, port: Port) -> Result<Option<Message>> {
        self.channel(port).peek()
    }

    /// [`Channel::release`].
    #[inline(always)]
    pub fn release(&mut self, port: Port) -> Result<()> {
        self.channel(port).release()
    }

    /// From here on, a peer that [hails](Channel::hail) this lane wakes its signal, even on a channel
    /// that isn't open. So does one that has hailed before, or that first sleeps on its channel.
    /// Call it before opening any.
    pub fn listen(&mut self) {
        let has_callers = self.has_callers.get_or_insert_default().clone();
        self.endpoint.contexts().listen(self.own_number(), self.signal.clone(), has_callers);
    }

    /// The peers that have hailed it since the last call, if it [listens](Self::listen).
    #[inline]
    pub fn take_callers(&mut self) -> Vec<usize> {
        if !self.has_callers.as_ref().is_some_and(|any| any.load(Relaxed)) {
            return Vec::new();
        }
        let callers = self.endpoint.contexts().take_callers(self.own_number());
        callers.into_iter().filter_map(|linked| self.endpoint.rank_of(linked)).collect()
    }

    fn own_number(&self) -> u32 {
        self.endpoint.own_lane(self.id).expect("it was checked")
    }

    /// Moves queued bytes along. Call it whenever work is stuck: the peer may be waiting for them.
    #[inline(always)]
    pub fn push(&mut self) {
        if self.any_queued.load(Relaxed) {
            self.push_queued();
        }
    }

    #[inline(never)]
    fn push_queued(&mut self) {
        let any_left = self.channels.iter_mut().fold(false, |any, channel| channel.push() | any);
        self.any_queued.store(any_left, Relaxed);
    }

    /// [Flushes](Channel::flush) all channels, provided that nothing was lent.
    #[inline]
    pub fn flush_queues(&mut self) -> Result<bool> {
        let mut flushed = true;
        if self.any_queued.load(Relaxed) {
            for channel in self.channels.iter_mut() {
                flushed &= channel.flush_queue()?;
            }
            self.any_queued.store(!flushed, Relaxed);
        }
        Ok(flushed)
    }

    /// Takes back all memory that any channel was given. The lane is useless afterwards.
    pub fn cancel(&mut self) {
        self.is_cancelled = true;
        self.channels.iter_mut().for_each(Channel::cancel);
    }

    /// Ends it in good order: the peers get what was flushed, and are then told that no more follows.
    pub fn close(&mut self) {
        if self.abort.check().is_err() {
            // So that nothing waits for its messages to arrive.
            self.cancel();
        }
        self.is_cancelled = true;
        for channel in self.channels.iter_mut() {
            channel.close(true);
        }
    }

    /// Has the signal woken by whatever the channels have lacked since [`disarm`](Self::disarm).
    /// Returns whether that is more than at the last call: then try the work again, and arm again.
    pub fn arm(&mut self) -> bool {
        self.channels.iter_mut().fold(false, |any, channel| channel.arm(&self.signal) | any)
    }

    /// Undoes [`arm`](Self::arm), and forgets what was lacked.
    pub fn disarm(&mut self) {
        self.channels.iter_mut().for_each(Channel::disarm);
        self.connecting.clear();
        if std::mem::take(&mut self.is_shown) {
            self.abort.show_awaited(&self.signal, std::iter::empty());
        }
    }

    /// For a wait that is armed and has been stuck `since`: how long it may sleep. It fails if the
    /// lane is aborted, its time limit has passed, or a link has stopped delivering.
    ///
    /// Until the lane is disarmed, the abort cell [shows](Abort::awaited) whom it waits for.
    pub fn sleep_limit(&mut self, since: Instant) -> Result<Duration> {
        self.abort.check()?;
        let now = Instant::now();
        let after = self.timeout;
        let Some(left) = after.checked_sub(now - since) else {
            let mut peers: Vec<_> = self.awaited().collect();
            peers.sort_unstable();
            return Err(Error::Timeout { peers, after });
        };
        self.is_shown = true;
        self.abort.show_awaited(&self.signal, self.awaited());
        let is_member = |peer| self.endpoint.rank_of(peer).is_some();
        Ok(left.min(self.endpoint.links().check_delivery(now, is_member)?))
    }

    fn awaited(&self) -> impl Iterator<Item = usize> {
        let open = self.channels.iter().filter(|channel| channel.is_awaited());
        open.map(|channel| channel.link().peer).chain(self.connecting.iter().copied())
    }

    /// How long a wait may be stuck.
    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// Sets how long a wait may be stuck, in place of the endpoint's time limit.
    pub fn set_timeout(&mut self, limit: Duration) {
        self.timeout = limit;
    }

    /// Repeats `attempt` until it is done, it fails, the lane is aborted, or it has been stuck for
    /// the lane's time limit.
    ///
    /// A wait that ends while spinning makes no system call and doesn't read the clock.
    #[inline(always)]
    pub fn drive<T, E: From<Error>>(
        &mut self,
        mut attempt: impl FnMut(&mut Self) -> std::result::Result<Progress<T>, E>,
    ) -> std::result::Result<T, E> {
        self.abort.check()?;
        let mut idle = 0;
        loop {
            let mut progress = attempt(self)?;
            if matches!(progress, Progress::Stuck) && idle >= self.spins {
                progress = self.rest(&mut attempt)?;
            }
            match progress {
                Progress::Done(value) => return Ok(value),
                Progress::Moved => idle = 0,
                Progress::Stuck => {
                    spin(idle);
                    idle += 1;
                }
            }
        }
    }

    /// Gives up the core between tries, until one is not stuck.
    #[inline(never)]
    fn rest<T, E: From<Error>>(
        &mut self,
        attempt: &mut dyn FnMut(&mut Self) -> std::result::Result<Progress<T>, E>,
    ) -> std::result::Result<Progress<T>, E> {
        let mut backoff = Backoff::after_spinning();
        while self.signal.pause(&mut backoff) {
            self.abort.check()?;
            match attempt(self)? {
                Progress::Stuck => {}
                progress => return Ok(progress),
            }
        }
        if backoff.yields() == 0 {
            self.disarm();
            match attempt(self)? {
                Progress::Stuck => self.sleep_on_ring()?,
                progress => return Ok(progress),
            }
            match attempt(self)? {
                Progress::Stuck => {}
                progress => return Ok(progress),
            }
        }
        let signal = self.signal.clone();
        let _waiter = signal.attach();
        let outcome = self.sleep_between(attempt);
        self.disarm();
        outcome
    }

    /// For a rank that may not yield, and lacks one message. The peer then wakes this very thread,
    /// which costs a third of the way through the worker.
    fn sleep_on_ring(&self) -> Result<()> {
        let mut awaited = self.channels.iter().filter(|channel| channel.is_awaited());
        if let (Some(only), None) = (awaited.next(), awaited.next())
            && let Some(ring) = only.awaited_ring()
            && self.connecting.is_empty()
            && !self.any_queued.load(Relaxed)
        {
            // Before the sleep, so that a message which ends it still counts.
            self.signal.attend();
            self.abort.check()?;
            ring.sleep(SLEEP_ON_RING);
        }
        Ok(())
    }

    fn sleep_between<T, E: From<Error>>(
        &mut self,
        attempt: &mut dyn FnMut(&mut Self) -> std::result::Result<Progress<T>, E>,
    ) -> std::result::Result<Progress<T>, E> {
        let since = Instant::now();
        loop {
            self.signal.take_notice();
            self.disarm();
            // Whatever the peers do after `arm` ends the sleep; `attempt` sees what they did before.
            loop {
                match attempt(self)? {
                    Progress::Stuck if self.arm() => {}
                    Progress::Stuck => break,
                    progress => return Ok(progress),
                }
            }
            let limit = self.sleep_limit(since)?;
            self.signal.sleep(limit);
        }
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
        let message = self.wait_for(|lane| lane.peek(port))?;
        let payload = self.wait_for(|lane| lane.channel(port).fetch())?;
        let mut bytes = vec![0; message.len];
        // SAFETY: the payload has the message's length, and lives until the release.
        unsafe { Span::of_mut(&mut bytes).ptr.copy_from_nonoverlapping(payload, message.len) };
        self.release(port)?;
        Ok((message.envelope, bytes))
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        if !self.channels.is_inherited() {
            self.close();
        }
    }
}
