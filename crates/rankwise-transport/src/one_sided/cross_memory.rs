//! Puts and gets by the kernel's copies between processes.

use std::io::ErrorKind;
use std::ptr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rankwise_platform::{Process, Span};
use smallvec::SmallVec;

use crate::direct::{Access, Direction};
use crate::error::{Error, Result};

/// So that one system call has under 2 GiB, which is all that it moves.
const LONGEST_SPAN: usize = (1 << 30) / Process::MOST_SPANS;

/// A region in the address space of a peer on this host.
pub(super) struct CrossMemory {
    process: Process,
    address: usize,
    is_forbidden: AtomicBool,
}

impl CrossMemory {
    pub(super) fn new(process: Process, address: usize) -> Self {
        Self { process, address, is_forbidden: AtomicBool::new(false) }
    }

    /// The kernel pins pages for each span. For many short ones, waking the owner's server costs less.
    pub(super) fn is_slow_for(accesses: &[Access]) -> bool {
        let len = || accesses.iter().map(|access| access.local.len).sum::<usize>();
        accesses.len() >= 256 && len() < 256 * accesses.len()
    }

    /// Makes `accesses`. Gives those that are left if the kernel forbids that, which is for good.
    ///
    /// # Safety
    /// They lie within the region. Their local bytes are readable, and for gets writable and unused.
    pub(super) unsafe fn perform<'a>(
        &self,
        accesses: &'a [Access],
        lost: impl Fn() -> Error,
    ) -> Result<impl Iterator<Item = Access> + Clone + 'a> {
        let mut left = accesses.iter().flat_map(|access| access.pieces(LONGEST_SPAN)).peekable();
        while let Some(&Access { direction, .. }) = left.peek()
            && !self.is_forbidden.load(Relaxed)
        {
            let mut rest = left.clone();
            let mut theirs = SmallVec::<[Span; 4]>::new();
            let mut ours = SmallVec::<[Span; 4]>::new();
            while ours.len() < Process::MOST_SPANS
                && let Some(access) = rest.next_if(|it| it.direction == direction)
            {
                let ptr = ptr::without_provenance_mut(self.address + access.offset);
                theirs.push(Span { ptr, len: access.local.len });
                ours.push(access.local);
            }
            // SAFETY: the caller vouches for ours, and the owner for its region.
            let outcome = unsafe {
                match direction {
                    Direction::Put => self.process.write(&theirs, &ours),
                    Direction::Get => self.process.read(&theirs, &ours),
                }
            };
            match outcome.map_err(|cause| (cause.kind(), cause)) {
                Ok(()) => left = rest,
                Err((ErrorKind::PermissionDenied | ErrorKind::Unsupported, _)) => {
                    self.is_forbidden.store(true, Relaxed);
                }
                Err((ErrorKind::UnexpectedEof, _)) => return Err(lost()),
                Err((_, cause)) => return Err(Error::system("reach a peer's memory")(cause)),
            }
        }
        Ok(left)
    }
}
