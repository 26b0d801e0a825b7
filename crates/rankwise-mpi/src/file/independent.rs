//! One rank's own system calls.
//!
//! A read of many short runs takes all between them too, and picks them out. A write can't, since it
//! would put back stale bytes where another rank has written meanwhile.

use std::ops::Range;

use rankwise::raw::Span;

use super::posix::Descriptor;
use super::transfer::{Direction, Transfer};
use crate::data::zeroed;
use crate::datatype::pack::Cursor;
use crate::datatype::runs::{Batch, Strip};
use crate::error::Outcome;

/// The positions whose runs are listed at a time.
const STEP: usize = 1 << 20;
/// The most that is read to pick from, in all and for each run. A system call costs about the latter.
const SIEVE: usize = 4 << 20;
const SIEVE_FOR_RUN: usize = 8 << 10;

/// From the start of the first of some rising strips to the end of the last.
fn hull(strips: &[Strip]) -> Range<usize> {
    strips.first().zip(strips.last()).map_or(0..0, |(first, last)| first.start..last.end())
}

/// Copies between `packed` and the runs of `strips` in `block`, which has a file from `origin` on.
///
/// # Safety
/// The runs lie in the block, and `packed` has as many bytes. Whichever is written is writable.
pub(super) unsafe fn pick<const PACKS: bool>(
    strips: &[Strip],
    block: Span,
    origin: usize,
    packed: Span,
) {
    let shift = block.ptr.expose_provenance().wrapping_sub(origin);
    let mut cursor = Cursor::<PACKS>(packed.ptr);
    for &strip in strips {
        let start = strip.start.wrapping_add(shift);
        // SAFETY: the contracts are the same.
        unsafe { cursor.copy(Batch::Strip(Strip { start, ..strip })) };
    }
}

/// Each function requires that its memory is readable, and for a read writable and unused. They give
/// the bytes moved, which for a read end with the file.
impl Transfer<'_> {
    pub(super) unsafe fn run(&self, file: &Descriptor) -> Outcome<usize> {
        let may_sieve = self.direction == Direction::Read
            && self.view.run_length() < SIEVE_FOR_RUN
            && self.view.rises(&self.positions);
        let most = if self.view.run_length() < STEP { STEP } else { usize::MAX };
        let mut sieve = Vec::new();
        let mut start = self.positions.start;
        while start < self.positions.end {
            let mut end = start.saturating_add(most).min(self.positions.end);
            if may_sieve {
                end = self.view.position_at(self.view.offset_of(start) + SIEVE, start..end);
            }
            let strips = self.view.strips(start..end);
            let runs: usize = strips.iter().map(|it| it.count).sum();
            // SAFETY: the contracts are the same.
            let moved = unsafe {
                if may_sieve && runs > 1 && hull(&strips).len() <= runs * SIEVE_FOR_RUN {
                    self.sieve(file, start..end, hull(&strips), &mut sieve)?
                } else {
                    self.run_by_run(file, &strips, self.part(&(start..end)))?
                }
            };
            start += moved;
            if start < end {
                break;
            }
        }
        Ok(start - self.positions.start)
    }

    unsafe fn run_by_run(
        &self,
        file: &Descriptor,
        strips: &[Strip],
        packed: Span,
    ) -> Outcome<usize> {
        let mut moved = 0;
        for strip in strips {
            for offset in strip.starts() {
                let bytes = Span { len: strip.len, ..packed.skip(moved) };
                // SAFETY: the contracts are the same.
                let len = unsafe {
                    match self.direction {
                        Direction::Read => file.read(bytes, offset)?,
                        Direction::Write => file.write(bytes, offset).map(|()| bytes.len)?,
                    }
                };
                moved += len;
                if len < bytes.len {
                    return Ok(moved);
                }
            }
        }
        Ok(moved)
    }

    unsafe fn sieve(
        &self,
        file: &Descriptor,
        positions: Range<usize>,
        offsets: Range<usize>,
        room: &mut Vec<u8>,
    ) -> Outcome<usize> {
        if room.len() < offsets.len() {
            *room = zeroed(offsets.len())?;
        }
        let block = Span::of_mut(&mut room[..offsets.len()]);
        // SAFETY: the block is ours.
        let end = offsets.start + unsafe { file.read(block, offsets.start)? };
        let found = positions.start..self.view.position_at(end, positions);
        // SAFETY: those positions lie in what was read, and the caller vouches for the rest.
        unsafe {
            pick::<true>(&self.view.strips(found.clone()), block, offsets.start, self.part(&found))
        };
        Ok(found.len())
    }
}
