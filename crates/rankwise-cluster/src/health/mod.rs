//! Finds the rank at fault, tells all others, and brings the survivors together.
//!
//! Each rank has a *monitor*: a thread with connections of its own, so that it answers while the
//! rank computes. It trades heartbeats with a few neighbours, over which news reaches all ranks,
//! and compares each group's calls with those of another member.
//!
//! Only [`monitor`], [`wires`] and [`status`] do I/O. The rest is a [`mind::Mind`], which is told
//! the notes and the time.

mod agreement;
mod census;
mod fault;
mod group;
mod mind;
mod monitor;
mod note;
mod post;
mod status;
#[cfg(test)]
mod tests;
mod vigil;
mod watch;
mod wires;

use std::time::Duration;

pub use self::fault::{Fault, Loss};
pub(crate) use self::monitor::Monitor;
pub(crate) use self::note::GroupId;
pub use self::status::{GroupStatus, RankStatus};
pub use self::watch::{Clue, Watch};

/// A call's number, from 1, and two words that must be the same on all ranks that make it.
pub type CallWords = [u64; 3];

/// One rank's side of a group, as its monitor sees it. The monitor is locked meanwhile, so no method
/// may block, panic or call a [`Watch`].
pub trait Subject: Send + Sync {
    /// The last few calls that it has started, oldest first.
    fn calls(&self) -> Vec<CallWords>;

    /// The number of the last call that, like all before it, has succeeded.
    fn completed(&self) -> u64;

    /// Any rank's call, in words.
    fn describe(&self, call: CallWords) -> String;

    /// The ranks that it waits for at this moment.
    fn awaited(&self) -> Vec<usize>;

    /// Ends its waits, now and from here on.
    fn stop(&self, fault: &Fault);
}

/// How long a rank bears with its peers.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Limits {
    /// For the others to arrive at start-up, or to call [`Watch::shrink`].
    pub timeout: Duration,
    /// A rank that answers no heartbeat for this long is lost.
    pub silence: Duration,
    /// A call that has waited this long for other ranks to enter it is logged as a warning.
    pub warning: Duration,
    /// Another host may refuse connections for this long while its ranks still run.
    pub outage: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        let [timeout, silence, warning, outage] = [300, 30, 60, 0].map(Duration::from_secs);
        Self { timeout, silence, warning, outage }
    }
}
