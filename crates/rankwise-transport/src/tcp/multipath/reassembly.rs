//! Puts records back in order, whichever connections they have come by and however often.

use std::collections::{BTreeMap, VecDeque};

use rankwise_platform::Span;

use super::retained::MOST_BYTES;
use crate::pool::Pool;

/// Twice what a sender retains. It bounds both the width of a gap and the buffers behind it.
const MOST_AHEAD: u64 = 2 * MOST_BYTES;

#[derive(Default)]
pub(super) struct Reassembly {
    /// Where the stream ends that has come without a gap.
    received: u64,
    /// The records of that which have yet to be read, each with its length.
    in_order: VecDeque<(Vec<u8>, usize)>,
    /// How much of the first has been read.
    read: usize,
    /// Those behind a gap, by offset.
    early: BTreeMap<u64, (Vec<u8>, usize)>,
    early_bytes: u64,
}

impl Reassembly {
    pub(super) fn received(&self) -> u64 {
        self.received
    }

    pub(super) fn is_readable(&self) -> bool {
        !self.in_order.is_empty()
    }

    /// Takes the first `len` bytes of `buffer`. A record is always sent whole, so its offset tells
    /// whether it has come before. The error is the peer's offence.
    pub(super) fn insert(
        &mut self,
        offset: u64,
        buffer: Vec<u8>,
        len: usize,
        pool: &mut Pool,
    ) -> Result<(), &'static str> {
        if offset < self.received || self.early.contains_key(&offset) {
            pool.give(buffer);
        } else if (offset - self.received).max(self.early_bytes) > MOST_AHEAD {
            return Err("a record lies far beyond its stream");
        } else if offset > self.received {
            self.early_bytes += buffer.len() as u64;
            self.early.insert(offset, (buffer, len));
        } else {
            let mut next = Some((buffer, len));
            while let Some(record) = next {
                self.received += record.1 as u64;
                self.in_order.push_back(record);
                next = self.early.remove(&self.received);
                self.early_bytes -= next.as_ref().map_or(0, |it| it.0.len() as u64);
            }
        }
        Ok(())
    }

    /// Moves bytes of the next record to `spans`, and returns how many.
    ///
    /// # Safety
    /// The spans are writable.
    pub(super) unsafe fn read(&mut self, spans: &[Span], pool: &mut Pool) -> Option<usize> {
        let (buffer, len) = self.in_order.front()?;
        // SAFETY: the caller vouches for the spans.
        let bytes = unsafe { Span::of(&buffer[self.read..*len]).scatter(spans) };
        self.read += bytes;
        if let Some((buffer, _)) = self.in_order.pop_front_if(|(_, len)| *len == self.read) {
            pool.give(buffer);
            self.read = 0;
        }
        Some(bytes)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn records_in_any_order_and_any_number_give_the_stream_once(
            order in Just(Vec::from_iter((0..20usize).chain(5..15))).prop_shuffle(),
            piece in 1..9usize,
        ) {
            let mut pool = Pool::new(64, 0).unwrap();
            let mut reassembly = Reassembly::default();
            let mut stream = Vec::<u8>::new();
            for record in order {
                let bytes = Vec::from_iter((5 * record as u8..).take(5));
                reassembly.insert(5 * record as u64, bytes, 5, &mut pool).unwrap();
                let mut room = vec![0; piece];
                // SAFETY: the room is ours.
                while let Some(len) = unsafe { reassembly.read(&[Span::of_mut(&mut room)], &mut pool) } {
                    stream.extend(&room[..len]);
                }
            }
            prop_assert_eq!(stream, Vec::from_iter(0..100u8));
            prop_assert!(reassembly.early.is_empty());
        }
    }
}
