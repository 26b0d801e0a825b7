//! The thread that stands between a rank's streams and its peers.

use std::collections::{BTreeMap, VecDeque};
use std::process;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rankwise_schedule::Form;
use rankwise_transport::{self as transport, Abort, Lane, Progress, Span};

use super::SharedCounters;
use super::outcome::Outcomes;
use super::post::Post;
use crate::{Error, Result, Signature, background};

/// A stream can't wake a thread. The proxy yields for this long, and then looks between naps.
const YIELDING: Duration = Duration::from_millis(2);
const NAP: Duration = Duration::from_micros(100);
/// Above every step. A stream compares by the sign of a difference, so not `u64::MAX`.
const FOR_GOOD: u64 = i64::MAX as u64;

/// The messages of one pass.
#[derive(Clone, Default)]
pub(super) struct Step {
    pub(super) receives: Vec<Parcel>,
    pub(super) sends: Vec<Parcel>,
    /// In a call's first step, the first message with each peer that no earlier call had.
    firsts: Vec<Parcel>,
}

impl Step {
    pub(super) fn new(receives: Vec<Parcel>, sends: Vec<Parcel>) -> Self {
        Self { receives, sends, firsts: Vec::new() }
    }

    pub(super) fn has_messages(&self) -> bool {
        !(self.receives.is_empty() && self.sends.is_empty())
    }
}

/// A message, and its place in a slot.
#[derive(Clone, Copy)]
pub(super) struct Parcel {
    pub(super) peer: usize,
    pub(super) signature: Signature,
    pub(super) form: Form,
    pub(super) bytes: Span,
    pub(super) staged: bool,
}

/// Dropping it waits until the calls are over, and the peers have read this rank's slots.
pub(super) struct Proxy {
    running: Option<(Sender<Vec<Step>>, JoinHandle<()>)>,
    abort: Abort,
    process: u32,
}

impl Proxy {
    pub(super) fn start(
        lane: Lane,
        counters: SharedCounters,
        outcomes: Arc<Outcomes>,
    ) -> Result<Self> {
        let ((sender, orders), abort) = (mpsc::channel(), lane.abort_cell().clone());
        let serve = move || {
            let (steps, posts, moved_at) = (VecDeque::new(), BTreeMap::new(), Instant::now());
            let work = Work {
                counters,
                outcomes,
                orders,
                steps,
                posts,
                moved_at,
                completed: 0,
                granted: 0,
                arrived: 0,
            };
            Shift { lane, work }.run();
        };
        let thread = background::spawn("rankwise proxy", serve)?;
        Ok(Self { running: Some((sender, thread)), abort, process: process::id() })
    }

    /// Announces a call's steps. One with no messages is added, which ends the call.
    pub(super) fn order(&self, mut steps: Vec<Step>) {
        steps.push(Step::default());
        // If the thread has ended, the outcomes say why.
        self.running.iter().for_each(|(orders, _)| _ = orders.send(std::mem::take(&mut steps)));
    }

    /// Has it notice a failure in the outcomes.
    pub(super) fn wake(&self) {
        self.abort.raise("a call on a stream failed");
        self.order(Vec::new());
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        if self.process != process::id() {
            // The thread is the parent's.
            return std::mem::forget(self.running.take());
        }
        if thread::panicking() {
            self.wake();
        }
        if let Some((orders, thread)) = self.running.take() {
            drop(orders);
            let _ = thread.join();
        }
    }
}

/// The thread's life. However it ends, the streams are let go.
struct Shift {
    lane: Lane,
    work: Work,
}

struct Work {
    counters: SharedCounters,
    outcomes: Arc<Outcomes>,
    orders: Receiver<Vec<Step>>,
    /// Those after the first `completed`. Steps are numbered from 1.
    steps: VecDeque<Step>,
    completed: u64,
    granted: u64,
    /// How many messages have come for the step after those granted.
    arrived: usize,
    posts: BTreeMap<usize, Post>,
    moved_at: Instant,
}

impl Shift {
    fn run(mut self) {
        let Self { lane, work } = &mut self;
        while work.await_order() {
            if let Err(failure) = lane.drive(|lane| work.advance(lane)) {
                return work.outcomes.fail(failure);
            }
        }
        // A peer that is lost or too late by now reads nothing that could be trusted.
        for post in work.posts.values_mut() {
            let _ = lane.wait_for(|lane| Ok(post.is_read(lane)?.then_some(())));
        }
    }
}

impl Drop for Shift {
    fn drop(&mut self) {
        let Work { outcomes, counters, .. } = &self.work;
        if thread::panicking() {
            outcomes.fail(transport::Error::Aborted("the proxy panicked".into()).into());
        }
        if outcomes.failure().is_some() {
            // The stream is about to overwrite slots out of turn, so the peers must know first.
            self.lane.cancel();
        }
        (**counters).as_ref().go.store(FOR_GOOD, Release);
    }
}

impl Work {
    /// Returns whether there is another call.
    fn await_order(&mut self) -> bool {
        let order = loop {
            match self.orders.try_recv() {
                Err(TryRecvError::Empty) if self.moved_at.elapsed() < YIELDING => {
                    thread::yield_now()
                }
                Err(_) => break self.orders.recv().ok(),
                Ok(order) => break Some(order),
            }
        };
        self.moved_at = Instant::now();
        order.map(|steps| self.accept(steps)).is_some()
    }

    fn accept(&mut self, mut steps: Vec<Step>) {
        let parcels = steps.iter().flat_map(|step| step.receives.iter().chain(&step.sends));
        steps[0].firsts = parcels.filter(|it| Post::add(&mut self.posts, it)).copied().collect();
        self.steps.extend(steps);
    }

    fn advance(&mut self, lane: &mut Lane) -> Result<Progress> {
        lane.abort_cell().check()?;
        while let Ok(steps) = self.orders.try_recv() {
            self.accept(steps);
        }
        let mut moved = self.complete(lane)?;
        for post in self.posts.values_mut() {
            moved |= post.push(lane)?;
        }
        let unsent = self.posts.values().filter_map(Post::oldest_unsent).min();
        let finished = unsent.map_or(self.completed, |step| step - 1);
        if moved {
            self.outcomes.finish(finished);
        }
        moved |= self.grant(lane)?;
        lane.push();

        if moved {
            self.moved_at = Instant::now();
        }
        if self.steps.is_empty() && unsent.is_none() {
            Ok(Progress::Done(()))
        } else if moved {
            Ok(Progress::Moved)
        } else if self.granted > self.completed {
            self.await_stream(lane.timeout()).map(|()| Progress::Moved)
        } else {
            Ok(Progress::Stuck)
        }
    }

    /// Acts on the steps that the stream has done.
    fn complete(&mut self, lane: &mut Lane) -> Result<bool> {
        // Acquires what the stream has written to staged slots.
        let done = (*self.counters).as_ref().done.load(Acquire).min(self.granted);
        let any = self.completed < done;
        for Step { receives, sends, .. } in self.steps.drain(..(done - self.completed) as usize) {
            self.completed += 1;
            for parcel in receives {
                Post::of(&mut self.posts, &parcel).consumed(self.completed, lane)?;
            }
            for parcel in sends {
                Post::of(&mut self.posts, &parcel).send(self.completed, parcel);
            }
        }
        Ok(any)
    }

    /// Lets the stream go on as far as messages and room allow.
    fn grant(&mut self, lane: &mut Lane) -> Result<bool> {
        let mut moved = false;
        while let Some(step) = self.steps.get((self.granted - self.completed) as usize) {
            // All of a call's at once, since each channel needs its peer's help to open.
            let mut ready = true;
            for parcel in &step.firsts {
                ready &= Post::of(&mut self.posts, parcel).open(lane)?;
            }
            while ready && let Some(parcel) = step.receives.get(self.arrived) {
                let progress = Post::of(&mut self.posts, parcel).receive(parcel, lane)?;
                (ready, moved) =
                    (progress == Progress::Done(()), moved || progress != Progress::Stuck);
                self.arrived += usize::from(ready);
            }
            for parcel in &step.sends {
                ready = ready && Post::of(&mut self.posts, parcel).has_room(lane)?;
            }
            if !ready {
                break;
            }
            step.sends.iter().for_each(|parcel| Post::of(&mut self.posts, parcel).take_room());
            (self.granted, self.arrived, moved) = (self.granted + 1, 0, true);
            // Publishes the bytes in staged slots.
            (*self.counters).as_ref().go.store(self.granted, Release);
        }
        Ok(moved)
    }

    fn await_stream(&self, limit: Duration) -> Result<()> {
        match self.moved_at.elapsed() {
            waited if waited < YIELDING => thread::yield_now(),
            waited if waited < limit => thread::sleep(NAP),
            _ => return Err(Error::Stalled { after: limit }),
        }
        Ok(())
    }
}
