//! Start-up's time limit and its warnings.

use std::cell::Cell;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;
use rankwise_platform::Interest;
use rankwise_platform::host::clock::{Instant, TICK};
use tracing::subscriber::NoSubscriber;

use crate::error::{Error, Result};
use crate::health::Limits;
use crate::wire;

/// Times a rank's waits for others.
pub(crate) struct WaitPolicy {
    wait: Arc<Mutex<Wait>>,
    limits: Limits,
    is_interrupted: Cell<bool>,
}

/// Look-ups, stores and launchers block the rank's thread, so another must warn and keep the clock
/// going.
pub(crate) struct Warner {
    rank: usize,
    wait: Weak<Mutex<Wait>>,
}

impl Warner {
    /// Warns if that is due. Returns whether start-up is still under way.
    pub(crate) fn tick(&self) -> bool {
        let Some(wait) = self.wait.upgrade() else { return false };
        let warning = wait.lock().tick(Instant::now());
        if let Some(warning) = warning {
            warn(&format!("rank {} {warning}", self.rank));
        }
        true
    }
}

struct Wait {
    start: Instant,
    next_warning: Duration,
    /// Whom it is for, if anyone.
    awaited: Option<String>,
}

impl Wait {
    fn new(next_warning: Duration) -> Self {
        Self { start: Instant::now(), next_warning, awaited: None }
    }

    /// Gives a warning if one is due.
    fn tick(&mut self, now: Instant) -> Option<String> {
        let spent = now - self.start;
        let awaited = self.awaited.as_ref().filter(|_| spent >= self.next_warning)?;
        self.next_warning = spent.saturating_mul(2);
        Some(format!("has waited {spent:.1?} at start-up for {awaited}"))
    }
}

impl WaitPolicy {
    pub(crate) fn new(limits: Limits) -> Self {
        let wait = Arc::new(Mutex::new(Wait::new(limits.warning)));
        Self { wait, limits, is_interrupted: Cell::new(false) }
    }

    pub(crate) fn warner(&self, rank: usize) -> Warner {
        Warner { rank, wait: Arc::downgrade(&self.wait) }
    }

    /// Begins a new wait, for no one yet.
    pub(crate) fn reset(&self) {
        *self.wait.lock() = Wait::new(self.limits.warning);
    }

    /// Says whom warnings are to name, to follow "for".
    pub(crate) fn wait_for(&self, awaited: impl ToString) {
        self.wait.lock().awaited = Some(awaited.to_string());
    }

    /// Brings the next warning forward to at most `delay` from now.
    pub(crate) fn warn_within(&self, delay: Duration) {
        let mut wait = self.wait.lock();
        wait.next_warning = wait.next_warning.min(wait.start.elapsed() + delay);
    }

    pub(crate) fn spent(&self) -> Duration {
        self.wait.lock().start.elapsed()
    }

    /// Fails once the program has asked for an end.
    pub(crate) fn check_interruption(&self) -> Result<()> {
        self.is_interrupted.set(self.is_interrupted.get() || self.limits.is_interrupted());
        if self.is_interrupted.get() { Err(Error::Interrupted) } else { Ok(()) }
    }

    /// What to report for a wait that has failed with `error`.
    pub(crate) fn cause_of(&self, error: Error) -> Error {
        if self.is_interrupted.get() { Error::Interrupted } else { error }
    }

    /// Whether it is time to give up.
    pub(crate) fn is_exhausted(&self) -> bool {
        self.spent() >= self.limits.timeout || self.check_interruption().is_err()
    }

    /// Waits until there is something to read, for the timeout and `grace`.
    pub(crate) fn await_input(&self, source: impl AsFd, grace: Duration) -> io::Result<()> {
        let end = self.wait.lock().start + self.limits.timeout + grace;
        loop {
            match wire::await_ready(&source, Interest::Read, end.min(Instant::now() + TICK)) {
                Err(cause) if cause.kind() == io::ErrorKind::TimedOut => {}
                outcome => return outcome,
            }
            self.check_interruption().map_err(io::Error::other)?;
            if Instant::now() >= end {
                return Err(self.timed_out());
            }
        }
    }

    pub(crate) fn timed_out(&self) -> io::Error {
        io::Error::new(
            io::ErrorKind::TimedOut,
            format!("timed out after {:?}", self.limits.timeout),
        )
    }
}

/// The growing pauses between attempts. The first are short, for ranks that start together.
pub(crate) struct Backoff(Duration);

impl Default for Backoff {
    fn default() -> Self {
        Self(Duration::from_micros(500))
    }
}

impl Backoff {
    pub(crate) fn next_pause(&mut self) -> Duration {
        let pause = self.0;
        self.0 = (pause + pause / 4).min(Duration::from_millis(250));
        pause
    }

    pub(crate) fn sleep(&mut self) {
        thread::sleep(self.next_pause());
    }
}

/// Warns even the user of a program that collects no `tracing` events, as most don't.
pub fn warn(warning: &str) {
    if tracing::dispatcher::get_default(|it| it.is::<NoSubscriber>()) {
        let _ = io::stderr().write_all(format!("rankwise: {warning}\n").as_bytes());
    } else {
        tracing::warn!("{warning}");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn warnings_grow_apart() {
        let mut wait = Wait::new(Duration::from_secs(1));
        wait.awaited = Some("rank 0".into());
        let start = wait.start;
        let warnings: Vec<_> = (1..50).filter_map(|it| wait.tick(start + TICK * it)).collect();
        let expected = [1, 2, 4].map(|it| format!("has waited {it}.0s at start-up for rank 0"));
        assert_eq!(warnings, expected);
    }
}
