//! The memory that a port has pinned or will need to, against the process's limit.
//!
//! Links open on first use. Without a reserve for them, a buffer could take the last of the
//! limit, and a later call would fail for good.

use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rankwise_platform::host;

use crate::error::{Error, Result};

#[derive(Debug, Default)]
pub(super) struct Budget {
    bytes: AtomicU64,
    /// A privileged process isn't held to the limit, and only trying tells.
    is_exempt: OnceLock<bool>,
}

impl Budget {
    /// Counts `bytes` more, if they fit. `can_pin` tries to pin some bytes for a moment.
    pub(super) fn take(&self, bytes: usize, can_pin: impl FnOnce(usize) -> bool) -> Result<()> {
        let need = self.bytes.fetch_add(bytes as u64, Relaxed) + bytes as u64;
        match host::memlock_limit() {
            Ok(Some(limit))
                if need > limit && !self.is_exempt.get_or_init(|| can_pin(limit as usize + 1)) =>
            {
                self.give(bytes);
                Err(Error::LockedMemory { need, limit })
            }
            _ => Ok(()),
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
