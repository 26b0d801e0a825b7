//! Waiting: spin, then yield, then sleep.

use std::time::{Duration, Instant};
use std::{hint, thread};

use crate::{Error, Lane, Options, Result};

/// Tries before the first yield: some tens of microseconds, which covers a peer's tile.
const SPINS: u32 = 1000;
/// How long to yield before sleeping. Waking costs the peer a system call, and us tens of
/// microseconds, which is small only beside a wait of this length.
const YIELDING: Duration = Duration::from_millis(2);
/// The longest sleep where there is [something to run](Options::while_waiting) between sleeps.
const ATTENDING: Duration = Duration::from_millis(100);
/// Yields between two readings of the clock.
const YIELDS_PER_READING: u32 = 16;

/// What one try at some work came to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress<T = ()> {
    /// It is finished.
    Done(T),
    /// Some of it was done.
    Moved,
    /// Each part of it waits on a channel of the lane.
    Stuck,
}

/// How long a lane spins, and how long it waits.
pub(crate) struct Patience {
    spins: u32,
    limit: Duration,
    /// Its lane only serves, and so holds no one up and never times out.
    pub(crate) serves: bool,
}

impl Patience {
    pub(crate) fn of(options: &Options) -> Self {
        let spins = if options.crowded { 0 } else { SPINS };
        Self { spins, limit: options.timeout, serves: false }
    }
}

impl Lane {
    /// Suits the lane to a thread that serves: it leaves the core to others, and never times out.
    pub(crate) fn wait_in_background(&mut self) {
        (self.patience.spins, self.patience.serves) = (0, true);
    }

    /// Says whether its waits are those of a thread that serves. Those have no time limit, aren't
    /// shown as [awaited](crate::Abort::awaited), and don't run [`Options::while_waiting`].
    pub fn set_serving(&mut self, serves: bool) {
        self.patience.serves = serves;
    }

    /// How long [`drive`](Self::drive) may be stuck.
    pub fn timeout(&self) -> Duration {
        self.patience.limit
    }

    /// Sets how long [`drive`](Self::drive) may be stuck, in place of the endpoint's time limit.
    pub fn set_timeout(&mut self, limit: Duration) {
        self.patience.limit = limit;
    }

    /// Repeats `attempt` until it is done, it fails, the lane is aborted, or it has been stuck for
    /// the lane's time limit.
    ///
    /// A wait that ends while spinning makes no system call and doesn't read the clock.
    #[inline(always)]
    pub fn drive<T, E: From<Error>>(
        &mut self,
        mut attempt: impl FnMut(&mut Self) -> std::result::Result<Progress<T>, E>,
    ) -> std::result::Result<T, E> {
        self.abort_cell().check()?;
        let mut idle = 0;
        loop {
            let mut progress = attempt(self)?;
            if matches!(progress, Progress::Stuck) && idle >= self.patience.spins {
                progress = self.rest(&mut attempt)?;
            }
            match progress {
                Progress::Done(value) => return Ok(value),
                Progress::Moved => idle = 0,
                Progress::Stuck => {
                    idle += 1;
                    hint::spin_loop();
                }
            }
        }
    }

    /// Gives up the core between tries, until one is not stuck.
    #[inline(never)]
    fn rest<T, E: From<Error>>(
        &mut self,
        attempt: &mut dyn FnMut(&mut Self) -> std::result::Result<Progress<T>, E>,
    ) -> std::result::Result<Progress<T>, E> {
        let mut since = None;
        let since = loop {
            for _ in 0..YIELDS_PER_READING {
                self.abort_cell().check()?;
                thread::yield_now();
                match attempt(self)? {
                    Progress::Stuck => {}
                    progress => return Ok(progress),
                }
            }
            let since = *since.get_or_insert_with(Instant::now);
            if since.elapsed() >= YIELDING {
                break since;
            }
        };
        loop {
            // Whatever the peers do after `arm` ends the sleep; `attempt` sees what they did before.
            self.arm();
            let progress = attempt(self);
            let stuck = matches!(progress, Ok(Progress::Stuck));
            let slept = if stuck { self.sleep_within_limit(since) } else { Ok(()) };
            self.disarm();
            slept?;
            if !stuck {
                return progress;
            }
        }
    }

    fn sleep_within_limit(&mut self, since: Instant) -> Result<()> {
        self.abort_cell().check()?;
        let after = if self.patience.serves { Duration::MAX } else { self.patience.limit };
        match after.checked_sub(since.elapsed()) {
            Some(left) => match self.endpoint().options().while_waiting {
                Some(attend) if !self.patience.serves => {
                    self.sleep(left.min(ATTENDING)).map(|()| attend())
                }
                _ => self.sleep(left),
            },
            None => Err(Error::Timeout { peers: self.awaited(), after }),
        }
    }
}
