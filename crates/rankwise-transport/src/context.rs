//! Contexts, which keep the lanes of communicators apart on the links that they share.
//!
//! Each member of a communicator reserves a number of its own before it tells the others, and frames
//! carry the receiver's. So a frame never comes too early: one for a number that isn't reserved is
//! for a communicator that is gone.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::progress::Signal;

/// The lanes that a context has.
pub(crate) const LANES: u32 = 8;
/// Lanes from here up are the contexts'.
pub(crate) const FIRST_LANE: u32 = 1 << 31;
const NUMBERS: u32 = FIRST_LANE / LANES;

/// The first lane of the context `number`.
pub(crate) fn first_lane(number: u32) -> u32 {
    FIRST_LANE + number % NUMBERS * LANES
}

#[derive(Debug, Default)]
pub(crate) struct Contexts(Mutex<Table>);

#[derive(Debug, Default)]
struct Table {
    reserved: FxHashSet<u32>,
    /// Numbers are given in turn, so that nothing of a freed one is still under way when it is reused.
    next: u32,
    /// Until the first is given, a peer may know it in advance.
    has_begun: bool,
    /// By lane.
    callers: FxHashMap<u32, Callers>,
}

/// The peers that have hailed a lane, and whom to tell.
#[derive(Debug, Default)]
struct Callers {
    peers: Vec<usize>,
    listener: Option<(Arc<Signal>, Arc<AtomicBool>)>,
}

impl Callers {
    fn tell(&self) {
        if let Some((signal, has_callers)) =
            self.listener.as_ref().filter(|_| !self.peers.is_empty())
        {
            has_callers.store(true, Relaxed);
            signal.notify();
        }
    }
}

impl Table {
    fn is_live(&self, lane: u32) -> bool {
        lane < FIRST_LANE
            || !self.has_begun
            || self.reserved.contains(&((lane - FIRST_LANE) / LANES))
    }

    fn take_number(&mut self, numbers: u32) -> u32 {
        self.has_begun = true;
        loop {
            let number = self.next % numbers;
            self.next = number + 1;
            if self.reserved.insert(number) {
                return number;
            }
        }
    }
}

impl Contexts {
    pub(crate) fn reserve(&self) -> u32 {
        self.0.lock().take_number(NUMBERS)
    }

    pub(crate) fn free(&self, number: u32) {
        let mut table = self.0.lock();
        table.reserved.remove(&number);
        let first = first_lane(number);
        for lane in first..=first + (LANES - 1) {
            table.callers.remove(&lane);
        }
    }

    /// Whether what peers send to `lane` may still be wanted.
    pub(crate) fn is_live(&self, lane: u32) -> bool {
        self.0.lock().is_live(lane)
    }

    /// A lane that `is_open` and doesn't listen never will.
    pub(crate) fn note_caller(&self, lane: u32, peer: usize, is_open: bool) {
        let mut table = self.0.lock();
        if table.is_live(lane) && (!is_open || table.callers.contains_key(&lane)) {
            let callers = table.callers.entry(lane).or_default();
            if !callers.peers.contains(&peer) {
                callers.peers.push(peer);
            }
            callers.tell();
        }
    }

    /// From here on, a caller of `lane` sets `has_callers` and wakes `signal`.
    pub(crate) fn listen(&self, lane: u32, signal: Arc<Signal>, has_callers: Arc<AtomicBool>) {
        let mut table = self.0.lock();
        let callers = table.callers.entry(lane).or_default();
        callers.listener = Some((signal, has_callers));
        callers.tell();
    }

    pub(crate) fn take_callers(&self, lane: u32) -> Vec<usize> {
        let mut table = self.0.lock();
        let Some(callers) = table.callers.get_mut(&lane) else { return Vec::new() };
        if let Some((_, has_callers)) = &callers.listener {
            has_callers.store(false, Relaxed);
        }
        std::mem::take(&mut callers.peers)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn freed_numbers_come_round_again_and_those_in_use_do_not() {
        let mut table = Table::default();
        assert_eq!([(); 4].map(|()| table.take_number(4)), [0, 1, 2, 3]);
        table.reserved.retain(|&number| number % 2 == 0);
        assert_eq!([(); 2].map(|()| table.take_number(4)), [1, 3]);
    }
}
