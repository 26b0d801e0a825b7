//! Where an access begins: at an explicit element, or at one of a file's two pointers.

use std::ffi::c_int;

use rankwise::raw::window::{self, Memory};
use rankwise::{Communicator, Op, Window};

use super::File;
use crate::abi::*;
use crate::error::{Error, Outcome};

#[derive(Clone, Copy)]
pub(crate) enum Pointer {
    Explicit(i64),
    Individual,
    Shared,
    /// The shared one, with all ranks in their order.
    Ordered,
}

/// One word of rank 0's.
pub(super) struct SharedPointer(Window<u64>);

impl SharedPointer {
    pub(super) fn open(link: &Communicator, start: u64) -> Outcome<Self> {
        // SAFETY: none of the memory is ours.
        let word = unsafe { window::open(link, Memory::Allocated(size_of::<u64>()))? };
        word.write(0, &[start])?;
        link.barrier()?;
        Ok(Self(word))
    }

    pub(super) fn close(self, link: &Communicator) -> Outcome {
        Ok(window::close(self.0, link)?)
    }

    /// Gives it, and moves it on by `count`.
    fn advance(&self, count: u64) -> Outcome<u64> {
        let before = self.0.fetch_and_op(0, 0, count, Op::Sum)?;
        self.0.flush(0)?;
        Ok(before)
    }
}

pub(crate) fn check_element(element: i64) -> Outcome<u64> {
    element.try_into().map_err(|_| Error::new(ERR_ARG, format!("the offset is {element}")))
}

impl File {
    /// The first element of an access to `count` of them, past which it moves the pointer.
    pub(crate) fn advance(&self, pointer: Pointer, count: u64) -> Outcome<u64> {
        let is_shared = matches!(pointer, Pointer::Shared | Pointer::Ordered);
        let is_allowed = is_shared || self.mode & MODE_SEQUENTIAL == 0;
        ensure!(
            is_allowed,
            ERR_UNSUPPORTED_OPERATION,
            "a sequential file has only a shared pointer"
        );
        match pointer {
            Pointer::Explicit(element) => check_element(element),
            Pointer::Individual => {
                let mut individual = self.individual.lock();
                let before = *individual;
                *individual = before.saturating_add(count);
                Ok(before)
            }
            Pointer::Shared => self.shared.advance(count),
            Pointer::Ordered => {
                let link = self.comm.link()?;
                let mut counts = vec![count; link.size()];
                link.all_gather_in_place(&mut counts)?;
                let total = |ranks| counts[..ranks].iter().copied().fold(0, u64::saturating_add);
                let mut first = [0];
                if link.rank() == 0 {
                    first = [self.shared.advance(total(link.size()))?];
                }
                link.broadcast(&mut first, 0)?;
                Ok(first[0].saturating_add(total(link.rank())))
            }
        }
    }

    pub(crate) fn seek(&self, offset: i64, whence: c_int) -> Outcome {
        let target = self.sought(self.advance(Pointer::Individual, 0)?, offset, whence)?;
        *self.individual.lock() = target;
        Ok(())
    }

    /// All ranks call it.
    pub(crate) fn seek_shared(&self, offset: i64, whence: c_int) -> Outcome {
        // Each may still be making accesses that count.
        self.comm.link()?.barrier()?;
        self.move_shared(|current| self.sought(current, offset, whence))
    }

    /// All ranks call it, and none is in an access by the shared pointer.
    pub(super) fn move_shared(&self, to: impl FnOnce(u64) -> Outcome<u64>) -> Outcome {
        let word = &self.shared.0;
        let moved = || Ok(word.write(0, &[to(self.shared.advance(0)?)?])?);
        self.comm.agree(if self.comm.rank == 0 { moved() } else { Ok(()) })
    }

    fn sought(&self, current: u64, offset: i64, whence: c_int) -> Outcome<u64> {
        let origin = match whence {
            SEEK_SET => 0,
            SEEK_CUR => current,
            SEEK_END => self.view().end(self.size()?),
            _ => return Err(Error::new(ERR_ARG, format!("{whence} is no place to seek from"))),
        };
        check_element(offset.saturating_add_unsigned(origin))
    }
}
