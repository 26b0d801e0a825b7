//! A thread that waits, and polls meanwhile.

use std::ops::ControlFlow::{self, Continue};
use std::time::Duration;

use rankwise_platform::host::clock::TICK;
use smallvec::SmallVec;

use super::backoff::Backoff;
use super::signal::{Signal, Waiter};
use super::task::Drive;
use crate::sync;

/// The polls between two checks of a waiter that others' operations keep awake.
const POLLS_PER_CHECK: u64 = 64;
/// The yields after which a wait counts as long.
const YIELDS_OF_LONG_WAIT: u32 = 8;

/// Polls `tasks` on this thread until `is_done`, which only one of their
/// [`Completions`](super::Completions) can bring about. Once it is true it must stay so.
///
/// `check` runs before each sleep, and now and then while the tasks keep moving. It says how long
/// the sleep may be, or ends the wait. It runs at least ten times a second, with no lock held.
pub fn wait_until<B>(
    tasks: &[&dyn Drive],
    mut is_done: impl FnMut() -> bool,
    mut check: impl FnMut() -> ControlFlow<B, Duration>,
) -> ControlFlow<B> {
    let attached =
        Attached { tasks, waiters: tasks.iter().map(|it| it.signal().attach()).collect() };
    let signal = tasks.first().expect("there is something to wait for").signal();
    let mut backoff = Backoff::default();
    let mut moves = 0;
    while !is_done() {
        if !attached.poll() {
            if signal.pause(&mut backoff) {
                continue;
            }
            if let Some(limit) = attached.prepare_sleep() {
                if !is_done() {
                    let limit = limit.min(check()?);
                    // The check may have ended an operation.
                    if !is_done() {
                        signal.sleep(limit);
                    }
                }
                continue;
            }
        }
        backoff = Backoff::default();
        moves += 1;
        if moves % POLLS_PER_CHECK == 0 && !is_done() {
            check()?;
        }
    }
    Continue(())
}

/// Hands the tasks over when the wait ends, even by a panic.
struct Attached<'a> {
    tasks: &'a [&'a dyn Drive],
    waiters: SmallVec<[Waiter<'a>; 2]>,
}

impl Attached<'_> {
    fn poll(&self) -> bool {
        self.tasks.iter().fold(false, |moved, task| task.poll() | moved)
    }

    fn prepare_sleep(&self) -> Option<Duration> {
        self.tasks
            .iter()
            .try_fold(Duration::MAX, |limit, task| Some(task.prepare_sleep()?.min(limit)))
    }
}

impl Drop for Attached<'_> {
    fn drop(&mut self) {
        self.waiters.clear();
        for task in self.tasks {
            task.leave();
        }
    }
}

impl Signal {
    /// Spins or yields once, or returns `false` if it is time to sleep.
    #[inline]
    pub(crate) fn pause(&self, backoff: &mut Backoff) -> bool {
        let goes_on = backoff.pause(self.policy(), self.spins());
        if !goes_on || backoff.yields() == YIELDS_OF_LONG_WAIT {
            self.expedite_others();
        }
        goes_on
    }

    /// Parks a thread that is attached. It looks for itself at each tick of the clock, since the
    /// worker may be held up by a user's operator.
    pub(crate) fn sleep(&self, limit: Duration) {
        sync::park_timeout(limit.min(TICK));
        self.attend();
    }

    /// Runs the program's own code for waits.
    pub(crate) fn attend(&self) {
        if let Some(attend) = self.policy().while_waiting {
            // Only an abort ends an operation.
            _ = attend();
        }
    }
}
