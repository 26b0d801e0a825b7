//! The thread that feeds a rank's [`Mind`], and sends what it says.

use std::collections::HashSet;
use std::io;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use rankwise_platform::{Interest, Sleeper};
use rankwise_topology::Topology;

use super::mind::Mind;
use super::note::{GroupId, News, Note};
use super::status::Booth;
use super::wires::{Heard, Wires};
use super::{Limits, Loss};
use crate::door;
use crate::switchboard::{Event, Switchboard};

const TICK: Duration = Duration::from_millis(100);
/// Time counts only up to this between two turns of the loop. Beyond it this rank was not running,
/// which is not its peers' fault.
const LONGEST_TURN: Duration = Duration::from_millis(300);
/// How long start-up waits for the neighbours' first notes. After it, the heartbeats judge them.
const GREETING: Duration = Duration::from_secs(1);
/// How long the last notes may take to leave.
const PARTING: Duration = Duration::from_secs(1);

/// Dropping it tells the peers that this rank has ended its work.
pub(crate) struct Monitor {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

struct Shared {
    /// With whether the thread is to end.
    mind: Mutex<(Mind, bool)>,
    changed: Condvar,
    switchboard: Switchboard,
}

impl Monitor {
    /// `job` tells this job from others on the host, and `first` is the group of all ranks.
    pub(crate) fn start(
        switchboard: Switchboard,
        topology: &Topology,
        limits: Limits,
        (job, first): (u64, GroupId),
    ) -> io::Result<Self> {
        let rank = switchboard.rank();
        let mut mind = Mind::new(rank, topology.clone(), limits);
        mind.expect(first);
        let mind = Mutex::new((mind, false));
        let shared = Arc::new(Shared { mind, changed: Condvar::new(), switchboard });
        let rounds = Rounds {
            shared: shared.clone(),
            wires: Wires::new(limits.silence / 4),
            booth: Booth::open(job, rank, topology.size())?,
        };
        let thread =
            thread::Builder::new().name("rankwise health".into()).spawn(|| rounds.run())?;
        Ok(Self { shared, thread: Some(thread) })
    }

    pub(crate) fn switchboard(&self) -> &Switchboard {
        &self.shared.switchboard
    }

    /// Waits until the neighbours have called. Only then does a death on another host show as one.
    pub(crate) fn await_neighbours(&self) {
        self.wait_for(|mind, waited| {
            (mind.vigil.knows_its_neighbours() || waited >= GREETING).then_some(())
        });
    }

    /// Tells the mind something, and has the thread send what comes of it.
    pub(super) fn tell<T>(&self, act: impl FnOnce(&mut Mind) -> T) -> T {
        let mind = &mut self.shared.mind.lock().0;
        self.act(mind, act)
    }

    /// Repeats `look` whenever the mind may have changed, until it finds something. It is told how
    /// long it has been looking.
    pub(super) fn wait_for<T>(&self, mut look: impl FnMut(&mut Mind, Duration) -> Option<T>) -> T {
        let mut guard = self.shared.mind.lock();
        let start = guard.0.now;
        loop {
            let waited = guard.0.now - start;
            match self.act(&mut guard.0, |mind| look(mind, waited)) {
                Some(found) => return found,
                None => self.shared.changed.wait(&mut guard),
            }
        }
    }

    fn act<T>(&self, mind: &mut Mind, act: impl FnOnce(&mut Mind) -> T) -> T {
        let outcome = act(mind);
        mind.settle();
        if !mind.post.outbox.is_empty() {
            self.shared.switchboard.bell().ring();
        }
        outcome
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        if thread::panicking() {
            self.tell(|mind| mind.post.announce(News::Lost(mind.vigil.rank, Loss::Panicked)));
        }
        self.shared.mind.lock().1 = true;
        self.shared.switchboard.bell().ring();
        self.thread.take().map(JoinHandle::join);
    }
}

/// On a thread of its own, since a subscriber whose pipe is full must not stop the heartbeats.
fn warn(text: String) {
    let _ = door::spawn(move || tracing::warn!("{text}"));
}

struct Rounds {
    shared: Arc<Shared>,
    wires: Wires,
    booth: Booth,
}

impl Rounds {
    fn run(mut self) {
        let (shared, mut sleeper) = (self.shared.clone(), Sleeper::default());
        let (mut last_turn, mut next_tick, mut parting) = (Instant::now(), Duration::ZERO, None);
        let mut told = HashSet::new();
        loop {
            shared.switchboard.bell().silence();
            let (heard, events) = (self.wires.read(), shared.switchboard.take_events());
            let mut guard = shared.mind.lock();
            let (mind, is_ending) = &mut *guard;
            mind.now +=
                std::mem::replace(&mut last_turn, Instant::now()).elapsed().min(LONGEST_TURN);
            self.absorb(mind, heard, events);
            if mind.now >= next_tick {
                next_tick = mind.now + TICK;
                if !*is_ending {
                    let (vigil, now) = (&mind.vigil, mind.now);
                    let awaited = shared.switchboard.review(|rank| vigil.is_long_gone(rank, now));
                    mind.tick(awaited);
                }
            }
            mind.settle();
            self.send(mind);
            if *is_ending {
                parting.get_or_insert(mind.now + PARTING);
                // It still answers, and whoever hears from it must hear this too.
                let uninformed = self.wires.listeners().into_iter().filter(|&it| told.insert(it));
                uninformed.for_each(|peer| mind.post.send(peer, Note::Goodbye));
                self.send(mind);
            }
            let is_flushed = self.wires.backlog().all(|it| mind.vigil.absence(it).is_some());
            if parting.is_some_and(|deadline| is_flushed || mind.now >= deadline) {
                return;
            }
            if self.booth.serve(mind) {
                sleeper.watch(&self.booth, Interest::Read);
            }
            mind.post.warnings.drain(..).for_each(warn);
            let limit = next_tick - mind.now;
            drop(guard);
            shared.changed.notify_all();

            self.wires.watch(&mut sleeper);
            sleeper.watch(shared.switchboard.bell(), Interest::Read);
            if sleeper.sleep(limit).is_err() {
                thread::sleep(limit);
            }
        }
    }

    fn absorb(&mut self, mind: &mut Mind, heard: Vec<(usize, Heard)>, events: Vec<Event>) {
        for (peer, heard) in heard {
            match heard {
                Heard::Note(note) => mind.hear(peer, note),
                Heard::Close => mind.vigil.note_close(peer, &mut mind.post),
            }
        }
        for event in events {
            match event {
                Event::Called(peer, socket) => self.wires.accept(peer, socket),
                Event::Dialled(peer, Ok(socket)) => self.wires.connect(peer, Some(socket)),
                Event::Dialled(peer, Err(miss)) => {
                    tracing::debug!(peer, cause = miss.text, "no connection for heartbeats");
                    self.wires.connect(peer, None);
                    mind.post.doubt_delivery(peer);
                    miss.refusal.inspect(|&proof| mind.vigil.note_refusal(peer, proof, mind.now));
                }
            }
        }
    }

    fn send(&mut self, mind: &mut Mind) {
        mind.post.outbox.drain(..).for_each(|(peer, note)| self.wires.queue(peer, &note));
        let [to_dial, broken] = self.wires.write(mind.now);
        broken.into_iter().for_each(|peer| mind.post.doubt_delivery(peer));
        to_dial.into_iter().for_each(|peer| self.shared.switchboard.dial_monitor(peer));
    }
}
