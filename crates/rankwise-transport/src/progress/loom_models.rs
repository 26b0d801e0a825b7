//! The hand-over between a waiter and the worker. A lost wake-up shows as a deadlock.

use std::ops::ControlFlow::Continue;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::task::Wake;
use std::time::Duration;

use loom::sync::Notify;
use loom::thread::{self, JoinHandle};

use super::signal::{Rest, Scheduler};
use super::{Backlog, Completions, Machine, Next, Signal, Task, WaitPolicy, wait_until};
use crate::sync::{AtomicUsize, Mutex};

struct Epoll(Notify);

impl Wake for Epoll {
    fn wake(self: Arc<Self>) {
        self.0.notify();
    }
}

/// A channel: the messages that have come, and whom the next one wakes.
type Wire = Arc<Mutex<(usize, Option<Arc<Signal>>)>>;

fn deliver(wire: &Wire) {
    let mut wire = wire.lock();
    wire.0 += 1;
    if let Some(signal) = wire.1.take() {
        signal.notify();
    }
}

/// Receives, of which each message ends one.
struct Receives {
    posted: usize,
    weight: Backlog,
    ended: Arc<AtomicUsize>,
    /// Told of each end, as by a callback.
    listener: Arc<Notify>,
    wire: Wire,
    signal: Arc<Signal>,
    is_armed: bool,
    completions: Completions,
}

impl Machine for Receives {
    fn poll(&mut self) -> bool {
        let ended = self.ended.load(Relaxed);
        let moves = ended < self.posted && ended < self.wire.lock().0;
        if moves {
            self.ended.store(ended + 1, Release);
            let listener = self.listener.clone();
            self.completions.push(move || listener.notify());
        }
        moves
    }

    fn backlog(&self) -> Backlog {
        if self.ended.load(Relaxed) < self.posted { self.weight } else { Backlog::None }
    }

    fn arm(&mut self) -> bool {
        let arms = !self.is_armed && self.backlog() != Backlog::None;
        if arms {
            self.is_armed = true;
            self.wire.lock().1 = Some(self.signal.clone());
        }
        arms
    }

    fn disarm(&mut self) {
        if std::mem::take(&mut self.is_armed) {
            self.wire.lock().1 = None;
        }
    }

    fn completions(&mut self) -> &mut Completions {
        &mut self.completions
    }
}

struct Rank {
    task: Task<Receives>,
    ended: Arc<AtomicUsize>,
    listener: Arc<Notify>,
    wire: Wire,
    scheduler: Arc<Scheduler>,
}

impl Rank {
    fn start(weight: Backlog) -> (Self, JoinHandle<()>) {
        let epoll = Arc::new(Epoll(Notify::new()));
        let scheduler = Scheduler::new(WaitPolicy::new(true, true, None), epoll.clone().into());
        let signal = Signal::new(scheduler.clone());
        let machine = Receives {
            posted: 0,
            weight,
            ended: Arc::new(AtomicUsize::new(0)),
            listener: Arc::new(Notify::new()),
            wire: Wire::default(),
            signal: signal.clone(),
            is_armed: false,
            completions: Completions::default(),
        };
        let rank = Self {
            ended: machine.ended.clone(),
            listener: machine.listener.clone(),
            wire: machine.wire.clone(),
            task: Task::new(signal, machine),
            scheduler: scheduler.clone(),
        };
        (rank, thread::spawn(move || work(&scheduler, &epoll)))
    }

    fn has_ended(&self, count: usize) -> bool {
        self.ended.load(Acquire) >= count
    }

    fn wait(&self, count: usize) {
        let tasks = [self.task.handle().as_drive()];
        _ = wait_until::<()>(&tasks, || self.has_ended(count), || Continue(Duration::MAX));
    }

    /// Waits without polling, as a task of an asynchronous runtime does.
    fn listen(&self, count: usize) {
        while !self.has_ended(count) {
            self.listener.wait();
        }
    }
}

/// The worker's rounds, with a yield for a tick.
fn work(scheduler: &Scheduler, epoll: &Epoll) {
    let mut due = Vec::new();
    while scheduler.take_due(true, &mut due) {
        let mut again = Vec::new();
        for signal in due.drain(..) {
            match signal.run(false) {
                Next::Now | Next::Soon => again.push(signal),
                Next::Tick => signal.defer(),
                Next::After(_) | Next::WhenWoken => {}
            }
        }
        due = again;
        match scheduler.begin_rest(!due.is_empty()) {
            Rest::UntilWoken => epoll.0.wait(),
            Rest::None | Rest::UntilTick => thread::yield_now(),
        }
    }
}

/// Runs `program` on a rank to which a peer sends `messages`.
fn model(weight: Backlog, messages: usize, program: fn(&Arc<Rank>)) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(2);
    model.max_branches = 10_000;
    model.check(move || {
        let (rank, worker) = Rank::start(weight);
        let wire = rank.wire.clone();
        let peer = thread::spawn(move || (0..messages).for_each(|_| deliver(&wire)));
        let rank = Arc::new(rank);
        program(&rank);
        peer.join().unwrap();
        rank.scheduler.stop();
        worker.join().unwrap();
    });
}

#[test]
fn work_that_a_thread_leaves_is_ended_by_the_worker() {
    for weight in [Backlog::Light, Backlog::Heavy] {
        model(weight, 1, |rank| {
            rank.task.lock().posted += 1;
            rank.listen(1);
        });
    }
}

#[test]
fn a_waiter_takes_over_from_the_worker() {
    for weight in [Backlog::Light, Backlog::Heavy] {
        model(weight, 1, |rank| {
            rank.task.lock().posted += 1;
            rank.wait(1);
        });
    }
}

#[test]
fn a_waiter_hands_what_is_left_back_to_the_worker() {
    model(Backlog::Light, 2, |rank| {
        rank.task.lock().posted += 2;
        rank.wait(1);
        rank.listen(2);
    });
}

#[test]
fn a_waiter_takes_up_what_another_thread_leaves() {
    model(Backlog::Light, 0, |rank| {
        deliver(&rank.wire);
        let other = rank.clone();
        let poster = thread::spawn(move || other.task.lock().posted += 1);
        rank.wait(1);
        poster.join().unwrap();
    });
}
