//! Free ranges, given out by best fit in logarithmic time.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::key::Key;

#[derive(Default)]
pub(super) struct FreeList {
    /// The end of each range.
    by_start: BTreeMap<usize, usize>,
    /// The length and the start of each.
    by_len: BTreeSet<Key>,
}

impl FreeList {
    /// Cuts `len` from the start of the shortest range that has as much.
    pub(super) fn take(&mut self, len: usize) -> Option<Range<usize>> {
        let &Key(_, start) = self.by_len.range(Key(len, 0)..).next()?;
        let end = self.remove(start)?;
        self.insert(start + len..end);
        Some(start..start + len)
    }

    /// Takes the first range that starts in `bounds`.
    pub(super) fn take_within(&mut self, bounds: Range<usize>) -> Option<Range<usize>> {
        let (&start, _) = self.by_start.range(bounds).next()?;
        Some(start..self.remove(start)?)
    }

    /// Adds `range`, and merges it with its neighbours.
    pub(super) fn give(&mut self, range: Range<usize>) {
        self.give_within(range, 0..usize::MAX);
    }

    /// The same, but it merges with nothing beyond `bounds`.
    pub(super) fn give_within(&mut self, mut range: Range<usize>, bounds: Range<usize>) {
        if range.end < bounds.end
            && let Some(end) = self.remove(range.end)
        {
            range.end = end;
        }
        if let Some((&start, &end)) = self.by_start.range(bounds.start..range.start).next_back()
            && end == range.start
        {
            self.remove(start);
            range.start = start;
        }
        self.insert(range);
    }

    fn insert(&mut self, range: Range<usize>) {
        if !range.is_empty() {
            self.by_start.insert(range.start, range.end);
            self.by_len.insert(Key(range.len(), range.start));
        }
    }

    /// Gives the end of the range that started there.
    fn remove(&mut self, start: usize) -> Option<usize> {
        let end = self.by_start.remove(&start)?;
        self.by_len.remove(&Key(end - start, start));
        Some(end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn freed_neighbours_merge() {
        let mut free = FreeList::default();
        free.give(0..30);
        let [a, b, c] = [10; 3].map(|len| free.take(len).unwrap());
        assert_eq!(free.take(1), None);
        for range in [a, c, b] {
            free.give(range);
        }
        assert_eq!(free.take(30), Some(0..30));
    }

    #[test]
    fn the_shortest_range_that_fits_is_taken_and_none_crosses_its_bounds() {
        let mut free = FreeList::default();
        for range in [0..30, 50..55, 30..50] {
            free.give_within(range.clone(), range);
        }
        assert_eq!(free.take(31), None);
        assert_eq!(free.take(10), Some(30..40));
        assert_eq!(free.take(4), Some(50..54));
    }
}
