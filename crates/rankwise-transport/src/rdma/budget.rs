//! The memory that a port has pinned or will need to, against the process's limit.
//!
//! Links open on first use. Without a reserve for them, a buffer could take the last of the
//! limit, and a later call would fail for good.

use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rankwise_platform::host;

use crate::error::{Error, Result};

/// How much a registration is needed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Need {
    /// It was counted at start-up.
    Reserved,
    Firm,
    /// It only adds speed, and so leaves half the limit to the program.
    Spare,
}

#[derive(Debug, Default)]
pub(super) struct Budget {
    bytes: AtomicU64,
    /// A privileged process isn't held to the limit, and only trying tells.
    is_exempt: OnceLock<bool>,
}

impl Budget {
    /// Counts `bytes` more if they fit, and gives what it has counted. `can_pin` tries to pin some
    /// bytes for a moment.
    pub(super) fn take(
        &self,
        bytes: usize,
        need: Need,
        can_pin: impl FnOnce(usize) -> bool,
    ) -> Result<usize> {
        if need == Need::Reserved {
            return Ok(0);
        }
        let total = self.bytes.fetch_add(bytes as u64, Relaxed) + bytes as u64;
        let weight = if need == Need::Spare { 2 } else { 1 };
        match host::memlock_limit() {
            Ok(Some(limit))
                if total > limit / weight
                    && !self.is_exempt.get_or_init(|| can_pin(limit as usize + 1)) =>
            {
                self.give(bytes);
                Err(Error::LockedMemory { need: total, limit })
            }
            _ => Ok(bytes),
        }
    }

    pub(super) fn give(&self, bytes: usize) {
        self.bytes.fetch_sub(bytes as u64, Relaxed);
    }

    /// The error for the kernel's refusal of `bytes`, as when others in the process pin memory too.
    pub(super) fn shortage(&self, bytes: usize) -> Option<Error> {
        let counted = self.bytes.load(Relaxed);
        let limit = host::memlock_limit().ok()??;
        Some(Error::LockedMemory { need: counted.max(limit + bytes as u64), limit })
    }
}
