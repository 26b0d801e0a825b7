//! What a program learns of a message.

use std::ffi::c_int;
use std::mem::offset_of;

use rankwise::CallError;

use crate::abi::*;
use crate::error::Outcome;
use crate::pointer::Out;

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Status {
    #[cfg(mpich)]
    count: Count,
    pub(crate) source: c_int,
    pub(crate) tag: c_int,
    pub(crate) error: c_int,
    #[cfg(not(mpich))]
    count: Count,
    #[cfg(not(mpich))]
    unused: [c_int; 3],
}

/// The bytes, and in the top bit whether it was cancelled.
type Count = [u8; 8];
const IS_CANCELLED: usize = 1 << 63;

impl Status {
    pub(crate) const EMPTY: Self = Self::new(ANY_SOURCE, ANY_TAG, 0);
    pub(crate) const OF_NO_PROCESS: Self = Self::new(PROC_NULL, ANY_TAG, 0);
    pub(crate) const CANCELLED: Self = Self::new(ANY_SOURCE, ANY_TAG, IS_CANCELLED);

    #[inline(always)]
    pub(crate) const fn new(source: c_int, tag: c_int, bytes: usize) -> Self {
        Self {
            source,
            tag,
            error: SUCCESS,
            count: bytes.to_ne_bytes(),
            #[cfg(not(mpich))]
            unused: [0; 3],
        }
    }

    pub(crate) fn bytes(&self) -> usize {
        usize::from_ne_bytes(self.count) & !IS_CANCELLED
    }

    pub(crate) fn is_cancelled(&self) -> bool {
        usize::from_ne_bytes(self.count) & IS_CANCELLED != 0
    }

    /// The peers' ranks begin at `first_peer` of the link's.
    #[inline(always)]
    pub(crate) fn of(found: rankwise::Status, first_peer: usize) -> Self {
        Self::new((found.source() - first_peer) as c_int, found.tag() as c_int, found.count::<u8>())
    }
}

/// How a call has ended. It has a status even after an error.
#[derive(Clone)]
pub(crate) struct Completion {
    pub(crate) status: Status,
    pub(crate) outcome: Outcome,
}

impl Completion {
    pub(crate) const EMPTY: Self = Self::of(Status::EMPTY);

    pub(crate) const fn of(status: Status) -> Self {
        Self { status, outcome: Ok(()) }
    }

    #[cold]
    pub(crate) fn of_failed_receive(error: rankwise::Error, first_peer: usize) -> Self {
        let status = match error {
            rankwise::Error::Message { cause: CallError::Cancelled, .. } => {
                return Self::of(Status::CANCELLED);
            }
            rankwise::Error::Message { cause: CallError::TooLong { peer, tag, .. }, .. } => {
                Status::new((peer - first_peer) as c_int, tag as c_int, 0)
            }
            _ => Status::EMPTY,
        };
        Self { status, outcome: Err(error.into()) }
    }

    #[inline(always)]
    pub(crate) fn report(self, status: Out<Status>) -> Outcome {
        status.report(self.status);
        self.outcome
    }
}

impl From<Outcome> for Completion {
    fn from(outcome: Outcome) -> Self {
        Self { status: Status::EMPTY, outcome }
    }
}

impl Out<Status> {
    /// Writes a status unless it is ignored. MPI has the error's field left alone.
    #[inline(always)]
    pub(crate) fn report(self, status: Status) {
        if self.is_null() {
            return;
        }
        _ = self.field(offset_of!(Status, source)).set([status.source, status.tag]);
        _ = self.field(offset_of!(Status, count)).set(status.count);
    }

    pub(crate) fn set_count(self, bytes: usize, is_cancelled: bool) -> Outcome {
        let count = if is_cancelled { bytes | IS_CANCELLED } else { bytes & !IS_CANCELLED };
        self.field(offset_of!(Status, count)).set(count.to_ne_bytes())
    }

    pub(crate) fn error(self) -> Out<c_int> {
        self.field(offset_of!(Status, error))
    }
}
