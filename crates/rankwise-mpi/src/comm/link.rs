//! The `rankwise` communicator that carries an MPI communicator's calls.
//!
//! In MPI a rank that frees a communicator neither waits for the others nor affects their pending
//! calls. So each link lets its ranks leave, and ends in the background if it has more to send.

use std::sync::OnceLock;

use rankwise::{Communicator, raw};

/// It is empty until a non-blocking duplication has ended.
#[derive(Default)]
pub(super) struct Link(OnceLock<Communicator>);

impl Link {
    pub(super) fn of(link: Communicator) -> Self {
        raw::allow_leaving(&link);
        Self(link.into())
    }

    pub(super) fn set(&self, link: Communicator) {
        raw::allow_leaving(&link);
        _ = self.0.set(link);
    }

    #[inline]
    pub(super) fn get(&self) -> Option<&Communicator> {
        self.0.get()
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        if let Some(link) = self.0.take() {
            raw::release(link);
        }
    }
}
