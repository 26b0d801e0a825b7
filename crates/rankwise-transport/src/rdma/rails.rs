//! A rank's further ports, for stripes and to fail over to, and the order in which a pair tries them.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rankwise_platform::host::clock::Instant;

use super::port::HcaPort;
use crate::error::Result;

/// Each end of a stripe takes a descriptor, so a rank has no more than this.
const MOST_SEATS: usize = 128;
/// For how long stripes leave a rail alone that can't be opened, or on which an address has failed
/// to resolve. The latter holds a link up for a second, so it doubles with each, up to 256 s.
const SHUNNING: Duration = Duration::from_secs(1);
const MOST_DOUBLINGS: u32 = 8;

#[derive(Debug, Default)]
pub(super) struct Rails {
    /// As `DEVICE:PORT`. The rank's own comes first.
    names: Vec<String>,
    /// By index, the ports that were opened since start-up.
    opened: Mutex<HashMap<usize, Arc<HcaPort>>>,
    seating: Mutex<Seating>,
}

#[derive(Debug, Default)]
struct Seating {
    taken: usize,
    /// By rail, until when it is shunned, and how many addresses in a row have failed to resolve.
    shunned: HashMap<usize, (Instant, u32)>,
}

/// Leave for one end of a stripe to use a rail.
pub(super) struct Seat {
    pub(super) rail: usize,
    pub(super) port: Arc<HcaPort>,
    /// The number of the queue pair that has used it.
    pub(super) queue_pair: Option<u32>,
    home: Arc<HcaPort>,
}

impl Rails {
    pub(super) fn new(names: Vec<String>) -> Self {
        Self { names, ..Self::default() }
    }

    pub(super) fn len(&self) -> usize {
        self.names.len()
    }
}

impl HcaPort {
    /// The first rail that works, going round from `from`, and its index.
    pub(super) fn working_rail(self: &Arc<Self>, from: usize) -> Result<(usize, Arc<Self>)> {
        let count = self.rails.len();
        let rail = |index| Ok((index % count, self.rail(index % count)?));
        (from + 1..from + count).fold(rail(from), |found, index| found.or_else(|_| rail(index)))
    }

    fn rail(self: &Arc<Self>, index: usize) -> Result<Arc<Self>> {
        let mut opened = self.rails.opened.lock();
        let known = opened.get(&index).or((index == 0).then_some(self));
        if let Some(port) = known.filter(|port| port.is_sound()) {
            return Ok(port.clone());
        }
        // Anew, since a port that has come back may have other addresses, or be another device.
        let mut port = self.open_backup(&self.rails.names[index])?;
        port.share_with(self);
        Ok(opened.entry(index).insert_entry(Arc::new(port)).get().clone())
    }

    pub(super) fn seat_on(self: &Arc<Self>, rail: usize) -> Option<Seat> {
        let now = Instant::now();
        let Seating { taken, shunned } = &mut *self.rails.seating.lock();
        let (until, _) = shunned.entry(rail).or_insert((now, 0));
        if now < *until || *taken == MOST_SEATS {
            return None;
        }
        let port = self.rail(rail).inspect_err(|_| *until = now + SHUNNING).ok()?;
        *taken += 1;
        Some(Seat { rail, port, queue_pair: None, home: self.clone() })
    }
}

impl Seat {
    pub(super) fn note_resolution(&self, has_timed_out: bool) {
        let mut seating = self.home.rails.seating.lock();
        let Some((until, misses)) = seating.shunned.get_mut(&self.rail) else { return };
        if has_timed_out {
            *misses = MOST_DOUBLINGS.min(*misses + 1);
            *until = Instant::now() + SHUNNING * (1 << *misses);
        } else {
            *misses = misses.saturating_sub(1);
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        // No link watches for its events, and a later queue pair may get its number.
        if let Some(number) = self.queue_pair {
            self.port.fault_of(number);
        }
        self.home.rails.seating.lock().taken -= 1;
    }
}

/// How many rails further than the last good one an end goes on its `turn`-th try, from 1.
///
/// Both ends go in step at first, since rails may be networks of their own. Once all are through,
/// the end that `drifts` gains one in each round, so that every pair of ports gets its turn.
pub(super) fn stride(turn: usize, rails: usize, drifts: bool) -> usize {
    turn + if drifts { turn.saturating_sub(1) / rails } else { 0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn like_rails_are_tried_first_and_then_every_other_pair() {
        let pair = |turn| [false, true].map(|drifts| stride(turn, 3, drifts) % 3);
        let mut pairs: Vec<_> = (1..=9).map(pair).collect();
        assert_eq!(pairs[..3], [[1, 1], [2, 2], [0, 0]]);
        pairs.sort();
        pairs.dedup();
        assert_eq!(pairs.len(), 9);
    }
}
