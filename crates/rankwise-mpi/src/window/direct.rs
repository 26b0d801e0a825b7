//! A short cut for accesses with one predefined type, where the general checks would
//! take longer than a small access itself.
//!
//! Each gives `None` for all that needs more thought, errors included, and has then done nothing. A
//! fault shows at the flush.

use std::slice;
use std::sync::atomic::Ordering::Relaxed;

use rankwise::raw::Span;
use rankwise::raw::window::{self, Direction, Update, copy_racy};

use super::{Local, Part, Place, Win};
use crate::data::overlap;
use crate::datatype::Shape;
use crate::error::Outcome;
use crate::handle::Handle;
use crate::op::Op;
use crate::pointer::memory;

/// The bytes of `local`, if it names the same values as `place`.
#[inline(always)]
fn alike(local: Local, place: Place, len: usize) -> Option<Span> {
    let is_alike =
        local.datatype.number() == place.datatype.number() && local.count as usize == place.count;
    local.buffer.plain_address().filter(|_| is_alike).map(|address| memory(address, len))
}

impl Win {
    /// The part of `place`, its shape, and its offset there and length.
    #[inline(always)]
    fn find_directly(&self, place: Place) -> Option<(&Part, &'static Shape, usize, usize)> {
        let rank = place.rank as usize;
        let part = self.parts.get(rank).filter(|_| self.epochs.allow(rank))?;
        let shape = place.datatype.plain()?;
        let offset = (place.displacement as usize).checked_mul(part.unit)?;
        let len = place.count.checked_mul(shape.size)?;
        (len <= part.len.checked_sub(offset)?).then_some((part, shape, offset, len))
    }

    #[inline(always)]
    pub(crate) fn transfer_directly(
        &self,
        direction: Direction,
        origin: Local,
        place: Place,
    ) -> Option<()> {
        let (part, _, offset, len) = self.find_directly(place)?;
        let ours = alike(origin, place, len)?.ptr;
        let start = Some(part.address.load(Relaxed)).filter(|&it| it != 0)?;
        let theirs = memory(start + offset, len).ptr;
        let (from, to) = if direction == Direction::Put { (ours, theirs) } else { (theirs, ours) };
        // SAFETY: see `Buffer`, and the others lie in a part that is mapped while the window lives.
        unsafe { copy_racy(from, to, len) };
        Some(())
    }

    #[inline(always)]
    pub(crate) fn accumulate_directly(
        &self,
        origin: Local,
        result: Option<Local>,
        place: Place,
        op: Handle<Op>,
    ) -> Option<Outcome> {
        let (part, shape, offset, len @ 1..) = self.find_directly(place)? else { return None };
        let operands = alike(origin, place, len)?;
        let previous = match result {
            Some(result) => Some(alike(result, place, len).filter(|&it| !overlap(it, operands))?),
            None => None,
        };
        let update = Update::Combine(op.prepared_on(shape)?);
        let range = part.start + offset..part.start + offset + len;
        let ranges = slice::from_ref(&range);
        // SAFETY: see `Buffer`. The two are apart.
        let outcome =
            unsafe { window::update(&self.data, part.holder, ranges, update, operands, previous) };
        Some(outcome.map_err(Into::into))
    }
}
