//! What a message says of its tile, so that tiles may overtake one another on a channel.

use rankwise_transport::Envelope;

/// The most tiles that a rank has under way.
pub(super) const MOST_TILES: usize = 1 << LEAD_BITS;

const LEAD_BITS: u32 = 8;
/// Enough to tell apart all tiles whose messages can be at the front of a channel or set aside.
const TILE_BITS: u32 = 12;
/// It lies over the top of the call's number, which both ends know.
const SHIFT: u32 = u64::BITS - TILE_BITS - LEAD_BITS;

/// A tile's number, and its *lead*: how far it was ahead of its sender's oldest unfinished tile.
/// That of a call's first tile changes no envelope.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Label(u64);

impl Label {
    #[inline]
    pub(super) fn new(tile: usize, oldest: usize) -> Self {
        Self((wrapped(tile) << LEAD_BITS | (tile - oldest)) as u64)
    }

    #[inline]
    pub(super) fn attach(self, Envelope([number, count, shape]): Envelope) -> Envelope {
        Envelope([number ^ self.0 << SHIFT, count, shape])
    }

    /// Undoes [`attach`](Self::attach) for a receiver that is in call `number`.
    #[inline]
    pub(super) fn detach(envelope: Envelope, number: u64) -> (Self, Envelope) {
        let label = Self((envelope.0[0] ^ number) >> SHIFT);
        (label, label.attach(envelope))
    }

    #[inline]
    pub(super) fn is_of(self, tile: usize) -> bool {
        self.tile() == wrapped(tile)
    }

    /// Whether its sender had yet to finish `tile`, so that a message of that may follow it.
    pub(super) fn precedes_end_of(self, tile: usize) -> bool {
        let senders_oldest = self.tile().wrapping_sub(self.0 as usize % MOST_TILES);
        wrapped(tile.wrapping_sub(senders_oldest)) < 1 << (TILE_BITS - 1)
    }

    #[inline]
    fn tile(self) -> usize {
        (self.0 >> LEAD_BITS) as usize
    }
}

#[inline]
fn wrapped(tile: usize) -> usize {
    tile % (1 << TILE_BITS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_survives_any_call_number_and_the_wrapping_of_tiles() {
        for number in [1, 1 << SHIFT, u64::MAX] {
            for oldest in [0, 4000, 4095, 1 << 33] {
                let tile = oldest + MOST_TILES - 1;
                let envelope = Envelope([number, 2, 3]);
                let labelled = Label::new(tile, oldest).attach(envelope);
                let (label, plain) = Label::detach(labelled, number);
                assert_eq!(plain, envelope);
                assert!(label.is_of(tile) && !label.is_of(oldest));
                assert!(label.precedes_end_of(oldest) && label.precedes_end_of(tile));
                assert!(!label.precedes_end_of(oldest.wrapping_sub(1)));
            }
        }
    }
}
