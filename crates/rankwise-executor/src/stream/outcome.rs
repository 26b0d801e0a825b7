//! How far the calls on streams have come.

use std::sync::{Arc, OnceLock};

use parking_lot::{Condvar, Mutex};

use crate::{Error, Result};

#[derive(Debug, Default)]
pub(super) struct Outcomes {
    /// The last step that, like all before it, is done and needs nothing more of this rank.
    finished: Mutex<u64>,
    failure: OnceLock<Error>,
    changed: Condvar,
}

impl Outcomes {
    pub(super) fn finish(&self, step: u64) {
        *self.finished.lock() = step;
        self.changed.notify_all();
    }

    /// The first failure stays.
    pub(super) fn fail(&self, failure: Error) {
        let _waiters = self.finished.lock();
        self.failure.get_or_init(|| failure);
        self.changed.notify_all();
    }

    #[inline]
    pub(super) fn failure(&self) -> Option<&Error> {
        self.failure.get()
    }
}

/// A call that has been given to a stream. Dropping this doesn't affect the call.
#[derive(Clone, Debug)]
pub struct Pending {
    outcomes: Arc<Outcomes>,
    last_step: u64,
}

impl Pending {
    pub(super) fn new(outcomes: Arc<Outcomes>, last_step: u64) -> Self {
        Self { outcomes, last_step }
    }

    /// Whether the call has succeeded by now.
    pub fn test(&self) -> Result<bool> {
        self.given(*self.outcomes.finished.lock())
    }

    /// Waits until the call has succeeded or failed.
    pub fn wait(&self) -> Result<()> {
        let mut finished = self.outcomes.finished.lock();
        while !self.given(*finished)? {
            self.outcomes.changed.wait(&mut finished);
        }
        Ok(())
    }

    fn given(&self, finished: u64) -> Result<bool> {
        match self.outcomes.failure() {
            Some(failure) if finished < self.last_step => Err(failure.clone()),
            _ => Ok(finished >= self.last_step),
        }
    }
}
