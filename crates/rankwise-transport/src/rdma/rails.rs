//! Opening the ports to fail over to, and the order in which a pair of ranks tries them.

use std::sync::Arc;

use super::port::HcaPort;
use crate::error::Result;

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
