//! One ordered stream of bytes each way, to one peer.

use std::io;
use std::time::Duration;

use rankwise_platform::Span;

/// No method blocks. A pipe wakes its link's signal for what it is armed for, and the worker then
/// [services](Self::service) it.
pub(crate) trait Pipe: Send {
    /// Writes as much of `spans` as fits, and returns how many bytes did.
    ///
    /// # Safety
    /// The spans are readable.
    unsafe fn write(&mut self, spans: &[Span]) -> io::Result<Option<usize>>;

    /// Reads what has arrived into `spans`, and returns how many bytes that was. A peer that has
    /// gone gives an error, after all that it wrote.
    ///
    /// # Safety
    /// The spans are writable, unused, and not all empty.
    unsafe fn read(&mut self, spans: &[Span]) -> io::Result<Option<usize>>;

    /// Asks to be serviced when there is input for `lanes` or the peer's worker is to look, and with
    /// `output` when there is room to write.
    fn arm(&mut self, lanes: LaneSet, output: bool) -> io::Result<()>;

    /// Takes in what has woken the link, which disarms it. Gives how soon to do so again regardless.
    fn service(&mut self) -> io::Result<Option<Duration>>;

    /// Whether any input wakes an armed pipe, even that which a thread is about to read anyway.
    fn wakes_for_all_input(&self) -> bool {
        true
    }

    /// Frames for the peer's `lanes` have been written.
    fn alert(&mut self, _lanes: LaneSet) {}

    /// The peer's end of `lane` has closed.
    fn note_closed(&mut self, _lane: u32) {}

    /// Whether it has bytes of its own that wait to be sent.
    fn is_backlogged(&self) -> bool {
        false
    }

    /// Sends what it can of those. A failure shows to whoever reads or writes.
    fn push(&mut self) {}

    /// There is one if it crosses a network.
    fn round_trip(&self) -> Option<Duration> {
        None
    }

    fn reconnections(&self) -> u64 {
        0
    }

    /// Tells the peer that nothing more will come.
    fn close(&mut self) {}

    /// Whether, of the `written` bytes, the first `owed` would arrive even if this process ended now.
    /// It may add to its backlog what it takes to find out.
    fn has_delivered(&mut self, written: u64, owed: u64) -> bool {
        written >= owed
    }

    /// Fails if, of the `written` bytes, the first `owed` have been stuck in the network for `limit`.
    fn check_delivery(&mut self, _written: u64, _owed: u64, _limit: Duration) -> io::Result<()> {
        Ok(())
    }
}

/// A set of lanes that may hold more than were put in: a bit stands for all that hash to it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct LaneSet(pub(crate) u32);

impl LaneSet {
    /// Stands for the peer's worker, which is to look at the link whether or not a lane sleeps.
    pub(crate) const WORKER: Self = Self(1);

    pub(crate) fn bit(lane: u32) -> usize {
        1 + lane as usize % 31
    }

    pub(crate) fn of(lane: u32) -> Self {
        Self(1 << Self::bit(lane))
    }
}

impl std::ops::BitOr for LaneSet {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}
