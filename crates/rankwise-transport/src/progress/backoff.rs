//! Waiting: spin, then yield, then sleep.

use std::cell::Cell;
use std::ops::ControlFlow;
use std::time::{Duration, Instant};
use std::{hint, thread};

/// Tries before the first yield: some tens of microseconds, which covers a peer's tile.
const SPINS: u32 = 1000;
/// The same time, in tries that make system calls. To spin for longer would keep the core from the
/// kernel's and others' work on the network.
pub(crate) const SPINS_ON_SOCKETS: u32 = 24;
/// The first of them follow one another at once. A peer that keeps in step answers within these, and
/// the processor's pause lasts a sixth of a small call.
pub(crate) const EAGER_SPINS: u32 = 64;
/// How long to yield before sleeping. Waking costs the peer a system call, and us tens of
/// microseconds, which is small only beside a wait of this length.
const YIELDING: Duration = Duration::from_millis(2);
/// A yield that lasts this long has given another process a whole time slice.
const SLICE: Duration = Duration::from_micros(700);
/// Two such yields with no more than this between them show a neighbour that never waits.
const RECURRENCE: Duration = Duration::from_micros(100);
/// After this many yields that lost no slice, only one in [`YIELDS_PER_READING`] is timed. Reading the
/// clock is slow after a switch of processes.
const CALM: u32 = 64;
const YIELDS_PER_READING: u32 = 16;
/// About what it costs to try again. Ranks that share a core may look like such a neighbour for a
/// moment, as they do at start-up.
const SHORTEST_BAN: Duration = Duration::from_millis(4);
const LONGEST_BAN: Duration = Duration::from_millis(320);

/// How much processor a rank may spend on waiting.
#[derive(Clone, Copy, Debug)]
pub(crate) struct WaitPolicy {
    pub(crate) spins: u32,
    pub(crate) yielding: Duration,
    /// What a waiter runs after each sleep.
    pub(crate) while_waiting: Option<fn() -> ControlFlow<()>>,
}

impl WaitPolicy {
    pub(crate) fn new(
        crowded: bool,
        throttled: bool,
        while_waiting: Option<fn() -> ControlFlow<()>>,
    ) -> Self {
        let spins = if crowded { 0 } else { SPINS };
        let yielding = if throttled { Duration::ZERO } else { YIELDING };
        Self { spins, yielding, while_waiting }
    }
}

/// Comes between two tries of a wait that has made so many.
#[inline(always)]
pub(crate) fn spin(tries: u32) {
    if tries >= EAGER_SPINS {
        hint::spin_loop();
    }
}

/// How far one wait has come since anything last moved.
#[derive(Default)]
pub(crate) struct Backoff {
    spun: u32,
    yielding_since: Option<Instant>,
    yields: u32,
}

impl Backoff {
    /// For a wait that has done its spinning.
    pub(crate) fn after_spinning() -> Self {
        Self { spun: u32::MAX, ..Self::default() }
    }

    pub(crate) fn yields(&self) -> u32 {
        self.yields
    }

    /// Pauses before the next try, or returns `false` if it is time to sleep.
    #[inline]
    pub(crate) fn pause(&mut self, policy: &WaitPolicy, spins: u32) -> bool {
        if self.spun < spins {
            spin(self.spun);
            self.spun += 1;
            return true;
        }
        !policy.yielding.is_zero() && self.yield_now(policy.yielding)
    }

    #[inline]
    fn yield_now(&mut self, limit: Duration) -> bool {
        let calm = CALM_YIELDS.get();
        if calm >= CALM && !calm.is_multiple_of(YIELDS_PER_READING) {
            CALM_YIELDS.set(calm.wrapping_add(1));
            self.yields += 1;
            thread::yield_now();
            return true;
        }
        self.yield_by_the_clock(limit)
    }

    #[inline(never)]
    fn yield_by_the_clock(&mut self, limit: Duration) -> bool {
        let start = Instant::now();
        let mut core = CORE.get();
        if start - *self.yielding_since.get_or_insert(start) >= limit || core.forbids_yield(start) {
            return false;
        }
        thread::yield_now();
        self.yields += 1;
        let has_lost = core.note_yield(start, Instant::now(), self.yields == 1);
        CALM_YIELDS.set(if has_lost { 0 } else { CALM_YIELDS.get() + 1 });
        CORE.set(core);
        true
    }
}

thread_local! {
    static CORE: Cell<Contention> = const { Cell::new(Contention::NONE) };
    /// Those since one was last seen to lose a slice.
    static CALM_YIELDS: Cell<u32> = const { Cell::new(0) };
}

/// Whether a thread shares its core with a process that never waits. Each yield to that costs a time
/// slice, whereas the kernel lets a thread that wakes from a sleep go first.
#[derive(Clone, Copy)]
struct Contention {
    /// The end of the last yield that lost a slice, or of the ban that followed it.
    lost_until: Option<Instant>,
    ban: Duration,
}

impl Contention {
    const NONE: Self = Self { lost_until: None, ban: Duration::ZERO };

    fn forbids_yield(&self, now: Instant) -> bool {
        self.lost_until.is_some_and(|until| now < until)
    }

    /// Ranks that share a core and work on large messages take slices too, but not so soon after
    /// one another, since this rank has its own share of that work. Returns whether it lost a slice.
    fn note_yield(&mut self, start: Instant, end: Instant, is_first_of_wait: bool) -> bool {
        if end - start < SLICE {
            return false;
        }
        let recurs = self.lost_until.is_some_and(|until| start - until < RECURRENCE);
        self.ban = if recurs && (is_first_of_wait || !self.ban.is_zero()) {
            (4 * self.ban).clamp(SHORTEST_BAN, LONGEST_BAN)
        } else {
            Duration::ZERO
        };
        self.lost_until = Some(end + self.ban);
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The ban after each yield, given as the microseconds of work before it and its own.
    fn bans(yields: &[(u64, u64)]) -> Vec<u128> {
        let mut core = Contention::NONE;
        let mut now = Instant::now();
        let mut bans = Vec::new();
        for &(work, length) in yields {
            let start = core.lost_until.map_or(now, |it| it.max(now)) + Duration::from_micros(work);
            now = start + Duration::from_micros(length);
            core.note_yield(start, now, true);
            bans.push(core.lost_until.map_or(0, |until| (until - now).as_millis()));
        }
        bans
    }

    #[test]
    fn a_neighbour_that_takes_every_yield_bans_yielding_for_longer_each_time() {
        assert_eq!(bans(&[(5, 3000); 8]), [0, 4, 16, 64, 256, 320, 320, 320]);
    }

    #[test]
    fn peers_that_work_as_this_rank_does_and_single_delays_ban_nothing() {
        assert_eq!(bans(&[(500, 1500); 4]), [0; 4]);
        assert_eq!(bans(&[(5, 3000), (5, 200), (5, 3000), (5, 2)]), [0; 4]);
    }
}
