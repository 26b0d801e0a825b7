//! The timeline of `RANKWISE_TRACE`.
//!
//! Each rank notes slices in its [`Recorder`], and its worker adds them to the job's one file under
//! a lock. The file also holds the ledger that finds the straggler. So after start-up no rank needs
//! another, and any of them may die.

mod calls;
mod clock;
mod file;
mod ledger;
mod recorder;
mod requests;
mod slice;
mod start;
mod writer;

use std::hash::{BuildHasher, Hash};
use std::sync::{Arc, Once};

use rankwise_executor::Observer;
use rustc_hash::FxBuildHasher;

use self::calls::Calls;
use self::recorder::Recorder;
pub(crate) use self::requests::{Stopwatch, timed};
use self::slice::{Roster, Row, What};
use crate::Fault;

/// One communicator's part in the timeline.
pub(crate) struct Trace {
    recorder: Arc<Recorder>,
    roster: Arc<Roster>,
    /// Sets its rows apart from those of the rank's other communicators.
    slot: usize,
    fault: Once,
}

impl Trace {
    fn new(recorder: Arc<Recorder>, roster: Roster) -> Self {
        let slot = recorder.take_slot();
        Self { recorder, roster: Arc::new(roster), slot, fault: Once::new() }
    }

    /// The part of a subgroup that has `ranks` of this communicator, which are `job_ranks` of the job.
    /// All members pass the same `mark`, which sets it apart from this one's other subgroups.
    pub(crate) fn subgroup(&self, ranks: &[usize], job_ranks: &[usize], mark: impl Hash) -> Self {
        let id = FxBuildHasher.hash_one((self.roster.id, ranks, mark));
        Self::new(self.recorder.clone(), Roster::subgroup(id, job_ranks.into()))
    }

    /// What notes the communicator's collectives.
    pub(crate) fn observer(self: Arc<Self>) -> impl Observer {
        Calls::new(self)
    }

    /// Saves the timeline with the first cause, since the process may now end at any moment.
    pub(crate) fn note_fault(&self, fault: &Fault) {
        self.fault.call_once(|| {
            let now = self.recorder.clock.now();
            let group = self.roster.name.clone();
            self.recorder.add(Row::Free, now, now, What::Fault { group, error: fault.to_string() });
            self.recorder.save_now();
        });
    }
}

impl Drop for Trace {
    fn drop(&mut self) {
        self.recorder.free_slot(self.slot);
    }
}
