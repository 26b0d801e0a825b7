//! The thread that feeds a rank's [`MonitorState`], and sends what it says.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use rankwise_platform::host::clock::Instant;
use rankwise_platform::thread::Stack;
use rankwise_platform::{Interest, Socket, host};
use rankwise_topology::Topology;

use super::connections::{Connections, Frame, Received};
use super::fault::Loss;
use super::limits::Limits;
use super::message::{Callback, Gossip, GroupId, Message, Path};
use super::registry::Registry;
use super::relay::Relayed;
use super::state::MonitorState;
use super::status::StatusServer;
use crate::connections::{ConnectionManager, DialError, Event, Purpose};
use crate::readiness::Readiness;

const TICK: Duration = Duration::from_millis(100);
/// How long start-up waits for the neighbours' first messages. After it, the heartbeats judge them.
const GREETING: Duration = Duration::from_secs(1);
/// How long the last messages may take to leave.
const PARTING: Duration = Duration::from_secs(1);

/// Dropping it tells the peers that this rank has ended its work.
pub(crate) struct Monitor {
    shared: Arc<Shared>,
    pub(super) registry: Arc<Registry>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

/// A look for [`Monitor::wait_for`] that no thread waits for.
type Pursuit = Box<dyn FnMut(&mut MonitorState, Duration) -> Option<()> + Send>;

struct Shared {
    /// With whether the thread is to end.
    state: Mutex<(MonitorState, bool)>,
    changed: Condvar,
    /// Each with its start. They are locked after the state.
    pursuits: Mutex<Vec<(Duration, Pursuit)>>,
    manager: Arc<ConnectionManager>,
    /// Until start-up ends: how the latest call to each peer has ended, or `Ok` if it has called.
    first_calls: Mutex<Option<HashMap<usize, Result<(), DialError>>>>,
}

impl Monitor {
    /// `job` tells this job from others on the host, and `first` is the group of all ranks.
    pub(crate) fn start(
        manager: Arc<ConnectionManager>,
        topology: &Topology,
        limits: Limits,
        (job, first): (u64, GroupId),
    ) -> io::Result<Self> {
        let rank = manager.rank();
        let mut state = MonitorState::new(rank, topology.clone(), limits);
        state.expect(first);
        let mut connections = Connections::new(limits.silence / 4);
        // Rank 0 answers in rank order, so the higher of two is the later to start.
        for &peer in &state.detector.first_neighbours {
            if peer > rank && manager.directory().local_address(peer).is_some() {
                connections.expect_call(peer);
            }
        }
        let registry = state.registry.clone();
        let state = Mutex::new((state, false));
        let first_calls = Mutex::new(Some(HashMap::new()));
        let shared = Arc::new(Shared {
            state,
            changed: Condvar::new(),
            pursuits: Mutex::default(),
            manager,
            first_calls,
        });
        let event_loop = EventLoop {
            shared: shared.clone(),
            connections,
            told_goodbye: HashSet::new(),
            to_relay: Vec::new(),
            status_server: StatusServer::open(job, rank, topology.size())?,
        };
        let thread = rankwise_platform::thread::spawn("rankwise health", Stack::Library, || {
            event_loop.run()
        })?;
        Ok(Self { shared, registry, thread: Mutex::new(Some(thread)) })
    }

    pub(crate) fn manager(&self) -> &ConnectionManager {
        &self.shared.manager
    }

    /// Waits until there is a connection to each neighbour, or a call to it has failed. Gives what
    /// happened to those calls, unless this rank is itself short of something.
    pub(crate) fn call_neighbours(&self) -> io::Result<BTreeMap<usize, String>> {
        let shared = self.shared.clone();
        let ended = self.sleep_until(move |state, waited| {
            let mut calls = shared.first_calls.lock();
            let calls = calls.get_or_insert_default();
            let has_ended =
                |peer| calls.get(peer).is_some_and(|it| it.is_ok() || waited >= GREETING);
            state.detector.first_neighbours.iter().all(has_ended).then(|| std::mem::take(calls))
        });
        let misses = ended.into_iter().filter_map(|(peer, outcome)| match outcome.err()? {
            DialError::Shortage(cause) => Some(Err(cause)),
            DialError::NoAnswer { text, .. } => Some(Ok((peer, text))),
        });
        misses.collect()
    }

    /// Waits until the neighbours have spoken. Only then does a death on another host show as one.
    pub(crate) fn await_neighbours(&self) {
        self.sleep_until(|state, waited| {
            (state.detector.knows_its_neighbours() || waited >= GREETING).then_some(())
        });
        *self.shared.first_calls.lock() = None;
    }

    /// Acts at once on the groups that have been entered and dropped.
    pub(super) fn catch_up(&self) {
        self.tell(|_| ());
    }

    /// Tells the state something, and has the thread send what comes of it.
    pub(super) fn tell<T>(&self, act: impl FnOnce(&mut MonitorState) -> T) -> T {
        let state = &mut self.shared.state.lock().0;
        self.act(state, act)
    }

    /// Repeats `look` whenever the state may have changed, until it finds something. It is told how
    /// long it has been looking.
    pub(super) fn wait_for<T>(
        &self,
        mut look: impl FnMut(&mut MonitorState, Duration) -> Option<T>,
    ) -> T {
        let mut guard = self.shared.state.lock();
        let start = guard.0.now;
        loop {
            let waited = guard.0.now - start;
            match self.act(&mut guard.0, |state| look(state, waited)) {
                Some(found) => return found,
                None => self.shared.changed.wait(&mut guard),
            }
        }
    }

    /// As [`wait_for`](Self::wait_for), but gives `None` if the program interrupts it.
    pub(super) fn wait_interruptibly<T>(
        &self,
        limits: &Limits,
        mut look: impl FnMut(&mut MonitorState, Duration) -> Option<T>,
    ) -> Option<T> {
        let start = self.shared.state.lock().0.now;
        while !limits.is_interrupted() {
            let mut guard = self.shared.state.lock();
            let waited = guard.0.now - start;
            if let Some(found) = self.act(&mut guard.0, |state| look(state, waited)) {
                return Some(found);
            }
            self.shared.changed.wait_for(&mut guard, TICK);
        }
        None
    }

    /// As [`wait_for`](Self::wait_for), but after the first look the monitor's thread takes over.
    pub(super) fn pursue(
        &self,
        mut look: impl FnMut(&mut MonitorState, Duration) -> Option<()> + Send + 'static,
    ) {
        self.tell(|state| {
            if look(state, Duration::ZERO).is_none() {
                self.shared.pursuits.lock().push((state.now, Box::new(look)));
            }
        });
    }

    /// As [`wait_for`](Self::wait_for), but this thread is woken only once.
    fn sleep_until<T: Send + 'static>(
        &self,
        mut look: impl FnMut(&mut MonitorState, Duration) -> Option<T> + Send + 'static,
    ) -> T {
        let (sender, found) = mpsc::sync_channel(1);
        self.pursue(move |state, waited| look(state, waited).map(|it| _ = sender.send(it)));
        found.recv().expect("a pursuit is kept until it ends")
    }

    /// Says goodbye to the peers, and ends the thread.
    pub(super) fn end(&self) {
        self.shared.state.lock().1 = true;
        self.shared.manager.waker().notify();
        if let Some(thread) = self.thread.lock().take() {
            let _ = thread.join();
        }
    }

    fn act<T>(&self, state: &mut MonitorState, act: impl FnOnce(&mut MonitorState) -> T) -> T {
        state.collect();
        let outcome = act(state);
        state.settle();
        if !state.outbox.queue.is_empty() {
            self.shared.manager.waker().notify();
        }
        outcome
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        if thread::panicking() {
            self.tell(|state| {
                state.outbox.announce(Gossip::Lost(state.detector.rank, Loss::Panicked))
            });
        }
        self.end();
    }
}

struct EventLoop {
    shared: Arc<Shared>,
    connections: Connections,
    status_server: StatusServer,
    told_goodbye: HashSet<usize>,
    /// Other ranks' messages that are to go on, after the gossip that came with them.
    to_relay: Vec<Relayed>,
}

impl EventLoop {
    fn run(mut self) {
        let shared = self.shared.clone();
        let mut readiness = Readiness::default();
        let start = Instant::now();
        let mut next_tick = Duration::ZERO;
        let mut parting = None;
        loop {
            if readiness.is_ready(shared.manager.waker()) {
                shared.manager.waker().clear();
            }
            let now = start.elapsed();
            let heard = self.connections.read(now, &readiness);
            let events = shared.manager.take_events();
            let mut guard = shared.state.lock();
            let (state, is_ending) = &mut *guard;
            state.now = now;
            state.collect();
            for (peer, received) in heard {
                self.hear(state, peer, received);
            }
            for event in events {
                self.absorb(state, event);
            }
            for (peer, group, callback) in state.callbacks.drain(..) {
                match callback {
                    Callback::Wanted { has_failed } => {
                        shared.manager.call_back(group, peer, has_failed);
                    }
                    Callback::Failed(text) => {
                        shared.manager.note_failed_callback(group, peer, text);
                    }
                }
            }
            if state.now >= next_tick {
                next_tick = state.now + TICK;
                if !*is_ending {
                    let awaited =
                        shared.manager.review(|rank| state.detector.is_long_gone(rank, now));
                    state.tick(awaited);
                }
            }
            state.settle();
            shared.pursuits.lock().retain_mut(|(start, look)| look(state, now - *start).is_none());
            state.settle();
            self.send(state);
            if *is_ending {
                parting.get_or_insert(state.now + PARTING);
                state.announce_untold_drops();
                self.send(state);
                // It still answers, and whoever hears from it must hear this too.
                for peer in self.connections.listeners() {
                    if self.told_goodbye.insert(peer) {
                        state.outbox.send(peer, Message::Goodbye);
                    }
                }
                self.send(state);
            }
            let is_flushed =
                self.connections.backlog().all(|it| state.detector.absence(it).is_some());
            if parting.is_some_and(|deadline| is_flushed || state.now >= deadline) {
                return;
            }
            if !readiness.is_ready(&self.status_server)
                || self.status_server.serve(state, &shared.manager)
            {
                readiness.watch(&self.status_server, Interest::Read);
            }
            drop(guard);
            shared.changed.notify_all();

            self.connections.watch(&mut readiness);
            readiness.watch(shared.manager.waker(), Interest::Read);
            readiness.wake_at(start + next_tick);
            readiness.sleep();
        }
    }

    fn hear(&mut self, state: &mut MonitorState, peer: usize, heard: Received) {
        match heard {
            Received::Frame(Frame::Message(message)) => state.hear(peer, message, Path::Direct),
            Received::Frame(Frame::Relayed(it)) if it.from.max(it.to) >= state.detector.size() => {}
            Received::Frame(Frame::Relayed(it)) if it.to == state.detector.rank => {
                state.hear(it.from, it.message, Path::Relayed);
            }
            Received::Frame(Frame::Relayed(it)) => self.to_relay.push(it),
            Received::Close => state.detector.note_close(peer, &mut state.outbox),
        }
    }

    fn absorb(&mut self, state: &mut MonitorState, event: Event) {
        match event {
            Event::Called(peer, purpose, socket) => {
                self.connect(state, peer, socket, purpose == Purpose::Listen);
            }
            Event::Dialled(peer, Purpose::Tell, Ok(socket)) => {
                self.connect(state, peer, socket, true);
                self.connections.end_dial(peer, Purpose::Tell);
            }
            Event::Dialled(peer, Purpose::Tell, Err(miss)) => self.miss(state, peer, miss),
            Event::Dialled(peer, Purpose::Listen, outcome) => {
                self.connections.end_dial(peer, Purpose::Listen);
                match outcome {
                    Ok(socket) => self.connect(state, peer, socket, false),
                    Err(DialError::Shortage(cause)) => self.lack(state, peer, &cause),
                    Err(DialError::NoAnswer { .. }) => {}
                }
            }
            Event::Dialled(peer, Purpose::Link(group), outcome) => match outcome.err() {
                Some(DialError::Shortage(cause)) => state.note_shortage(describe(&cause)),
                Some(DialError::NoAnswer { text, .. }) => {
                    state.outbox.send(peer, Message::Callback(group, Callback::Failed(text)));
                }
                None => {}
            },
            Event::Dialled(_, Purpose::Stripe(_), _) => unreachable!("the manager keeps stripes"),
            Event::WantsCallback { peer, group, has_failed } => {
                state.outbox.send(peer, Message::Callback(group, Callback::Wanted { has_failed }));
            }
        }
    }

    fn connect(&mut self, state: &mut MonitorState, peer: usize, socket: Socket, sends: bool) {
        let was_missed = self.connections.is_stranded(peer, state.now);
        if !self.connections.add(peer, socket, sends, state.now) {
            return;
        }
        if let Some(calls) = &mut *self.shared.first_calls.lock() {
            calls.insert(peer, Ok(()));
        }
        self.told_goodbye.remove(&peer);
        if was_missed {
            // What it was sent meanwhile may have been lost, or be overtaken.
            state.outbox.resend_gossip(peer);
            state.outbox.send(peer, Message::Ping);
        }
    }

    fn miss(&mut self, state: &mut MonitorState, peer: usize, miss: DialError) {
        for message in self.connections.end_dial(peer, Purpose::Tell) {
            if self.relay(state, Relayed::new(state.detector.rank, peer, message)).is_err() {
                state.outbox.resend_gossip(peer);
            }
        }
        if self.connections.is_connected(peer) {
            return;
        }
        let mut first_calls = self.shared.first_calls.lock();
        match miss {
            DialError::Shortage(ref cause) => self.lack(state, peer, cause),
            DialError::NoAnswer { ref text, refusal } => {
                tracing::debug!(peer, cause = text, "no connection for heartbeats");
                // During start-up, a peer behind a firewall may not have begun to call yet.
                if let Some(is_proof) = refusal.filter(|&it| it || first_calls.is_none()) {
                    state.note_refusal(peer, is_proof);
                }
            }
        }
        if let Some(calls) = &mut *first_calls {
            calls.insert(peer, Err(miss));
        }
    }

    /// This rank is too short of something to call `peer`. That is no harm while messages can be
    /// relayed.
    fn lack(&self, state: &mut MonitorState, peer: usize, cause: &io::Error) {
        let can_relay = |&it: &usize| {
            it != peer
                && self.connections.is_connected(it)
                && self.connections.is_answering(it, state.now)
        };
        if state.detector.absence(peer).is_none()
            && !state.detector.neighbours.iter().any(can_relay)
        {
            state.note_shortage(describe(cause));
        }
    }

    /// Sends a message a step on its way, or gives it back.
    fn relay(&mut self, state: &MonitorState, mut relayed: Relayed) -> Result<(), Box<Message>> {
        let is_connected = |peer| self.connections.is_connected(peer);
        let is_answering = |peer| self.connections.is_answering(peer, state.now);
        let Some(next) = relayed.route(&state.detector, is_connected, is_answering) else {
            return Err(Box::new(relayed.message));
        };
        self.connections.relay(next, relayed);
        Ok(())
    }

    fn send(&mut self, state: &mut MonitorState) {
        let now = state.now;
        for (peer, message) in state.outbox.queue.drain(..) {
            self.connections.queue(peer, message, now);
        }
        for relayed in std::mem::take(&mut self.to_relay) {
            // Any message may be lost.
            let _ = self.relay(state, relayed);
        }
        for (peer, message) in self.connections.take_stranded(now) {
            if let Err(message) =
                self.relay(state, Relayed::new(state.detector.rank, peer, message))
            {
                self.connections.queue(peer, *message, now);
            }
        }
        for peer in self.connections.write() {
            state.outbox.resend_gossip(peer);
        }
        let manager = &self.shared.manager;
        let is_direct = |peer| manager.directory().is_direct(peer);
        for (peer, purpose) in self.connections.start_dials(now, is_direct) {
            manager.dial_monitor(peer, purpose);
        }
    }
}

fn describe(shortage: &io::Error) -> String {
    let limit = host::shortage(shortage).unwrap_or_default();
    format!("could not open a connection: {shortage}; {limit}")
}
