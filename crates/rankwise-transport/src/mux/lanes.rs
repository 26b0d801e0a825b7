//! What a link knows of each lane, and which of them sleep.

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use crate::error::Error;
use crate::frame::{LanePair, MOST_UNDER_WAY};
use crate::message::Envelope;
use crate::pipe::LaneSet;
use crate::progress::Signal;
use crate::wire::Incoming;

/// What waits for a lane, in the order sent.
pub(super) enum Arrival {
    Message(Incoming),
    Lease(Envelope),
}

#[derive(Default)]
pub(super) struct LaneState {
    /// The peer's number for it.
    pub(super) peers: u32,
    pub(super) arrivals: VecDeque<Arrival>,
    /// The cost of what has arrived and is not released.
    pub(super) held: u32,
    /// What this end has added to its window.
    pub(super) grown: u32,
    /// The latest credit in the peer's frames.
    pub(super) credit: u32,
    /// Where its latest message ends on the wire, unless it was cancelled since.
    pub(super) owed: u64,
    /// Some message of the lane never left.
    pub(super) dropped_output: bool,
    /// Whether this end has had a channel on it, and whether that is over.
    pub(super) is_open: bool,
    pub(super) is_closed: bool,
    /// Why no more will come: the peer has closed its end, or the wire has failed the lane.
    pub(super) failure: Option<Error>,
    /// In the latter case, it may send no more either.
    pub(super) is_broken: bool,
    sleeper: Option<Arc<Signal>>,
}

impl LaneState {
    pub(super) fn push(&mut self, arrival: Arrival, spares: &mut SpareQueues) {
        if self.arrivals.capacity() == 0 {
            self.arrivals =
                spares.0.pop().unwrap_or_else(|| VecDeque::with_capacity(MOST_UNDER_WAY));
        }
        self.arrivals.push_back(arrival);
    }
}

/// A lane has a queue only while something waits for it. So an idle one costs little, and a busy one
/// allocates nothing however the timing falls.
#[derive(Default)]
pub(super) struct SpareQueues(Vec<VecDeque<Arrival>>);

impl SpareQueues {
    const MOST: usize = 8;

    pub(super) fn give(&mut self, queue: VecDeque<Arrival>) {
        if self.0.len() < Self::MOST {
            self.0.push(queue);
        }
    }
}

pub(super) struct Lanes {
    states: FxHashMap<u32, LaneState>,
    /// How many lanes sleep, for each bit of a [`LaneSet`].
    sleepers: [u32; 32],
    /// Those of them that wait for the outbox too, and those that wait for a leased ring.
    senders: FxHashSet<u32>,
    watchers: FxHashSet<u32>,
}

impl Default for Lanes {
    fn default() -> Self {
        // Room, so that a sleep allocates nothing.
        let set = || FxHashSet::with_capacity_and_hasher(7, FxBuildHasher);
        Self { states: FxHashMap::default(), sleepers: [0; 32], senders: set(), watchers: set() }
    }
}

impl Lanes {
    pub(super) fn get(&mut self, id: u32) -> Option<&mut LaneState> {
        self.states.get_mut(&id)
    }

    pub(super) fn entry(&mut self, lane: LanePair) -> &mut LaneState {
        let new = || LaneState { peers: lane.peers, ..LaneState::default() };
        self.states.entry(lane.own).or_insert_with(new)
    }

    pub(super) fn remove(&mut self, id: u32) -> Option<LaneState> {
        self.states.remove(&id)
    }

    pub(super) fn owed(&self) -> u64 {
        self.states.values().map(|lane| lane.owed).max().unwrap_or(0)
    }

    /// Any frame for the lane will wake `signal`.
    pub(super) fn sleep(
        &mut self,
        lane: LanePair,
        signal: &Arc<Signal>,
        sends: bool,
        leases: bool,
    ) {
        if self.entry(lane).sleeper.replace(signal.clone()).is_none() {
            self.sleepers[LaneSet::bit(lane.own)] += 1;
        }
        if sends {
            self.senders.insert(lane.own);
        }
        if leases {
            self.watchers.insert(lane.own);
        }
    }

    /// Undoes [`sleep`](Self::sleep), and gives the signal if the lane was still asleep.
    pub(super) fn rouse(&mut self, id: u32) -> Option<Arc<Signal>> {
        let signal = self.states.get_mut(&id)?.sleeper.take()?;
        self.sleepers[LaneSet::bit(id)] -= 1;
        self.senders.remove(&id);
        self.watchers.remove(&id);
        Some(signal)
    }

    pub(super) fn wake(&mut self, id: u32) {
        if self.sleepers[LaneSet::bit(id)] > 0
            && let Some(signal) = self.rouse(id)
        {
            signal.notify();
        }
    }

    pub(super) fn wake_senders(&mut self) {
        while let Some(&id) = self.senders.iter().next() {
            self.wake(id);
        }
    }

    pub(super) fn wake_watchers(&mut self) {
        while let Some(&id) = self.watchers.iter().next() {
            self.wake(id);
        }
    }

    pub(super) fn wake_all(&mut self) {
        if self.has_sleepers() {
            for id in Vec::from_iter(self.states.keys().copied()) {
                self.wake(id);
            }
        }
    }

    pub(super) fn has_sleepers(&self) -> bool {
        self.sleeping() != LaneSet::default()
    }

    pub(super) fn sleeping(&self) -> LaneSet {
        LaneSet(self.sleepers.iter().rev().fold(0, |set, &count| set << 1 | u32::from(count > 0)))
    }
}
