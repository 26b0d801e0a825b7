use std::cmp::Ordering;

/// A pair by which the maps of an allocation are sorted. Tests count its comparisons.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Key(pub(super) usize, pub(super) usize);

#[cfg(test)]
thread_local!(pub(super) static COMPARISONS: std::cell::Cell<usize> = const { std::cell::Cell::new(0) });

impl Ord for Key {
    fn cmp(&self, other: &Self) -> Ordering {
        #[cfg(test)]
        COMPARISONS.set(COMPARISONS.get() + 1);
        (self.0, self.1).cmp(&(other.0, other.1))
    }
}

impl PartialOrd for Key {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}
