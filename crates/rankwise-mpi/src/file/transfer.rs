//! Reads and writes of a program's data, by way of packed bytes.

use std::ops::Range;

use rankwise::raw::Span;

use super::{File, Pointer, View};
use crate::abi::*;
use crate::data::{Bytes, Data, Values, zeroed};
use crate::error::Outcome;
use crate::status::Status;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Direction {
    Read,
    Write,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Manner {
    Independent,
    /// All ranks make the call, and it may wait for them.
    Collective,
}

/// Some positions of a view, and as many bytes of memory.
pub(super) struct Transfer<'a> {
    pub(super) view: &'a View,
    pub(super) direction: Direction,
    pub(super) positions: Range<usize>,
    pub(super) packed: Span,
}

impl Transfer<'_> {
    /// The memory of some of its positions.
    pub(super) fn part(&self, positions: &Range<usize>) -> Span {
        Span { len: positions.len(), ..self.packed.skip(positions.start - self.positions.start) }
    }

    /// From its first byte's offset to its last one's, if they rise.
    pub(super) fn offsets(&self) -> Option<Range<usize>> {
        let Range { start, end } = self.positions;
        let bounds = || self.view.offset_of(start)..self.view.offset_of(end - 1) + 1;
        self.view.rises(&self.positions).then(|| if start < end { bounds() } else { 0..0 })
    }
}

impl File {
    /// Gives the status. A collective one that fails on any rank does so on all.
    pub(crate) fn transfer(
        &self,
        direction: Direction,
        pointer: Pointer,
        manner: Manner,
        data: Outcome<Data>,
    ) -> Outcome<Status> {
        let view = &*self.view();
        let staged = data.and_then(|data| Ok((self.stage(view, direction, &data)?, data)));
        let placed = |(mut bytes, data): (Bytes, Data)| {
            let len = bytes.span().len;
            let first = self.advance(pointer, (len / view.unit) as u64)?;
            Ok((view.positions(first, len)?, bytes, data))
        };
        let is_ordered = matches!(pointer, Pointer::Ordered);
        let placed = if is_ordered { self.comm.agree(staged) } else { staged }.and_then(placed);
        let is_collective = manner == Manner::Collective;
        let (positions, mut bytes, data) =
            if is_collective { self.comm.agree(placed) } else { placed }?;

        let transfer = Transfer { view, direction, positions, packed: bytes.span() };
        // SAFETY: see `Buffer`, and a copy outlives the call.
        let moved = unsafe {
            if is_collective { self.with_others(transfer)? } else { self.alone(&transfer)? }
        };
        let len = match (direction, bytes.into_copy()) {
            (Direction::Write, _) => data.len(),
            // SAFETY: see `Buffer`.
            (Direction::Read, Some(copy)) if view.is_external() => unsafe {
                data.shape().translate(data.address, data.count, Span::of(&copy[..moved]), false)
            },
            (Direction::Read, copy) => {
                copy.inspect(|copy| data.unpack(&copy[..moved]));
                moved
            }
        };
        Ok(Status::new(ANY_SOURCE, ANY_TAG, len))
    }

    /// The data as the file has it, or room for that.
    fn stage(&self, view: &View, direction: Direction, data: &Data) -> Outcome<Bytes> {
        self.check_direction(direction)?;
        let len =
            if view.is_external() { data.count * data.shape().external_size } else { data.len() };
        ensure!(
            len.is_multiple_of(view.unit),
            ERR_TYPE,
            "{len} bytes are no whole elements of the view"
        );
        if !view.is_external() {
            return if direction == Direction::Read { data.room() } else { data.contents() };
        }
        let mut copy = zeroed(len)?;
        if direction == Direction::Write {
            // SAFETY: see `Buffer`. The copy has the room.
            unsafe {
                data.shape().translate(data.address, data.count, Span::of_mut(&mut copy), true)
            };
        }
        Ok(Bytes::Copy(copy))
    }

    /// Makes it without the other ranks, and gives the bytes moved.
    ///
    /// # Safety
    /// Its memory is readable, and for a read writable and unused.
    pub(super) unsafe fn alone(&self, transfer: &Transfer) -> Outcome<usize> {
        // SAFETY: the contracts are the same.
        let run = || unsafe { transfer.run(&self.descriptor) };
        if transfer.positions.is_empty() || !self.needs_locks() {
            return run();
        }
        // An empty range stands for the whole file.
        let range = transfer.offsets().unwrap_or(0..0);
        self.descriptor.locked(range, transfer.direction == Direction::Write, run)
    }
}
