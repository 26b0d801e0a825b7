//! What a program learns of a message.

use std::ffi::c_int;
use std::mem::offset_of;

use rankwise::CallError;

use crate::abi::*;
use crate::error::Outcome;
use crate::pointer::Out;

#[derive(Clone, Copy)]
#[repr(C, packed(4))]
pub(crate) struct Status {
    pub(crate) source: c_int,
    pub(crate) tag: c_int,
    pub(crate) error: c_int,
    pub(crate) bytes: usize,
    pub(crate) is_cancelled: c_int,
    unused: [c_int; 2],
}

impl Status {
    pub(crate) const EMPTY: Self = Self::new(ANY_SOURCE, ANY_TAG, 0);
    pub(crate) const OF_NO_PROCESS: Self = Self::new(PROC_NULL, ANY_TAG, 0);
    pub(crate) const CANCELLED: Self = Self { is_cancelled: 1, ..Self::EMPTY };

    #[inline(always)]
    pub(crate) const fn new(source: c_int, tag: c_int, bytes: usize) -> Self {
        Self { source, tag, error: SUCCESS, bytes, is_cancelled: 0, unused: [0; 2] }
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
        _ = self.field(offset_of!(Status, is_cancelled)).set(status.is_cancelled);
        _ = self.set_bytes(status.bytes);
    }

    #[inline(always)]
    pub(crate) fn set_bytes(self, bytes: usize) -> Outcome {
        self.field(offset_of!(Status, bytes)).set(bytes.to_ne_bytes())
    }

    pub(crate) fn error(self) -> Out<c_int> {
        self.field(offset_of!(Status, error))
    }
}
