//! Where owners wait to be told of their transfers' ends, until the desk is unlocked.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use super::transfer::{Owner, Status};
use crate::{Error, Result};

/// Hears of a failure that has swallowed messages whose senders have gone on.
pub(super) type Witness = Arc<dyn Fn(Error) + Send + Sync>;

/// The desk shares it with its transfers, and the desk's lock orders all that they do with it.
#[derive(Default)]
pub(super) struct Tray {
    ended: Mutex<Ended>,
    holds_any: AtomicBool,
}

#[derive(Default)]
#[must_use]
pub(super) struct Ended {
    transfers: Vec<(Box<dyn Owner>, Result<Status>)>,
    losses: Vec<(Witness, Error)>,
}

impl Tray {
    pub(super) fn put(&self, owner: Box<dyn Owner>, outcome: Result<Status>) {
        self.ended.lock().transfers.push((owner, outcome));
        self.holds_any.store(true, Relaxed);
    }

    pub(super) fn put_loss(&self, witness: Witness, failure: Error) {
        self.ended.lock().losses.push((witness, failure));
        self.holds_any.store(true, Relaxed);
    }

    #[inline]
    pub(super) fn holds_any(&self) -> bool {
        self.holds_any.load(Relaxed)
    }

    pub(super) fn take(&self) -> Ended {
        self.holds_any.store(false, Relaxed);
        std::mem::take(&mut self.ended.lock())
    }
}

impl Ended {
    pub(super) fn tell(self) {
        // No panic may unwind through a caller whose own buffers are still out.
        for (witness, failure) in self.losses {
            let _ = catch_unwind(AssertUnwindSafe(|| witness(failure)));
        }
        for (owner, outcome) in self.transfers {
            let _ = catch_unwind(AssertUnwindSafe(|| owner.finish(outcome)));
        }
    }
}
