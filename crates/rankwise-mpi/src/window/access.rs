//! Puts, gets and accumulations.

use std::ffi::c_int;
use std::ops::Range;

use rankwise::raw::Span;
use rankwise::raw::window::{self, Access, Direction, Update};
use smallvec::SmallVec;

use super::{Part, Win};
use crate::abi::*;
use crate::data::{Buffer, Bytes, Data, Values};
use crate::datatype::{Element, Shape, Type};
use crate::error::{Error, Outcome};
use crate::handle::Handle;
use crate::op::Op;

/// Some of this rank's values, as a call names them.
#[derive(Clone, Copy)]
pub(crate) struct Local {
    pub(crate) buffer: Buffer,
    pub(crate) count: i64,
    pub(crate) datatype: Type,
}

impl Local {
    fn data(self) -> Outcome<Data> {
        Data::new(self.buffer, self.count, self.datatype)
    }
}

/// Some values in a target's part, as a call names them.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub(crate) rank: c_int,
    pub(crate) displacement: isize,
    pub(crate) count: usize,
    pub(crate) datatype: Type,
}

pub(crate) enum Accumulation<'a> {
    By(Handle<Op>),
    ReplaceIf(&'a [u8]),
}

/// The values of a [`Place`], once they are known to be within reach.
struct Target<'a> {
    holder: usize,
    /// Of the first copy, in the holder's part. Its values may begin before or after.
    offset: usize,
    count: usize,
    shape: &'a Shape,
}

impl Target<'_> {
    fn len(&self) -> usize {
        self.count * self.shape.size
    }

    /// Those of the first `len` bytes of their values.
    fn ranges(&self, mut len: usize) -> SmallVec<[Range<usize>; 1]> {
        let mut ranges = SmallVec::new();
        self.shape.each_run(self.offset, self.count, |start, whole| {
            let taken = whole.min(len);
            len -= taken;
            ranges.extend((taken > 0).then_some(start..start + taken));
        });
        ranges
    }
}

fn check_fit(len: usize, room: usize) -> Outcome {
    ensure!(len <= room, ERR_TRUNCATE, "{len} bytes don't fit in {room}");
    Ok(())
}

#[cold]
fn outside(rank: usize, part: &Part, place: Place) -> Error {
    let Place { count, displacement, .. } = place;
    let text = format!(
        "{count} elements from displacement {displacement} leave the {} bytes of rank {rank}",
        part.len
    );
    Error::new(if displacement < 0 { ERR_DISP } else { ERR_RMA_RANGE }, text)
}

impl Win {
    /// Has `access` work on the values at `place`, unless there are none.
    fn at(&self, place: Place, access: impl FnOnce(Target) -> Outcome) -> Outcome {
        let Place { rank, displacement, count, datatype } = place;
        if rank == PROC_NULL {
            return Ok(());
        }
        let rank = self.comm.group.check(rank, ERR_RANK)?;
        ensure!(self.epochs.allow(rank), ERR_RMA_SYNC, "no fence, start or lock opens rank {rank}");
        let shape = &*datatype.committed_for(count)?.shape;
        let len = count.checked_mul(shape.size);
        if len == Some(0) {
            return Ok(());
        }
        let part = &self.parts[rank];
        let limit = if self.attachments.is_some() { isize::MAX } else { part.len as isize };
        let locate = || {
            let (low, high) = shape.reach(count)?;
            let offset = displacement.checked_mul(part.unit as isize)?;
            let is_within = offset.checked_add(low)? >= 0 && offset.checked_add(high)? <= limit;
            len.filter(|_| is_within).map(|_| part.start.wrapping_add_signed(offset))
        };
        let offset = locate().ok_or_else(|| outside(rank, part, place))?;
        // This opens the short cut.
        self.address_of(rank)?;
        let target = Target { holder: part.holder, offset, count, shape };
        if let Some(known) = &self.attachments {
            let ranges = target.ranges(usize::MAX);
            ranges
                .into_iter()
                .try_for_each(|it| self.check_attached(known, rank, it.start, it.len()))?;
        }
        access(target)
    }

    #[inline(never)]
    pub(crate) fn transfer(&self, direction: Direction, origin: Local, place: Place) -> Outcome {
        self.at(place, |target| {
            let origin = origin.data()?;
            let (len, room, mut bytes) = match direction {
                Direction::Put => (origin.len(), target.len(), origin.contents()?),
                Direction::Get => (target.len(), origin.len(), origin.room()?),
            };
            check_fit(len, room)?;
            // SAFETY: see `Buffer`, and a copy outlives the call.
            unsafe { self.copy(direction, Span { len, ..bytes.span() }, &target)? };
            if let (Direction::Get, Some(copy)) = (direction, bytes.into_copy()) {
                origin.unpack(&copy[..len]);
            }
            Ok(())
        })
    }

    /// # Safety
    /// `local` is readable, and for a get writable and as long as the target's values.
    unsafe fn copy(&self, direction: Direction, local: Span, target: &Target) -> Outcome {
        if let Some(memory) = window::mapped(&self.data, target.holder)? {
            let address = memory.ptr.expose_provenance().wrapping_add(target.offset);
            // SAFETY: the values lie within the part, and the caller vouches for the rest.
            unsafe {
                match direction {
                    Direction::Put => target.shape.unpack(address, target.count, local),
                    Direction::Get => target.shape.pack(address, target.count, local),
                }
            }
            return Ok(());
        }
        let mut rest = local;
        let accesses = Vec::from_iter(target.ranges(local.len).into_iter().map(|range| {
            let local = Span { len: range.len(), ..rest };
            rest = rest.skip(local.len);
            Access { direction, local, offset: range.start }
        }));
        // SAFETY: the contracts are the same.
        unsafe { window::batch(&self.data, target.holder, &accesses) }.map_err(Into::into)
    }

    #[inline(never)]
    pub(crate) fn accumulate(
        &self,
        origin: Local,
        result: Option<Local>,
        place: Place,
        accumulation: Accumulation,
    ) -> Outcome {
        self.at(place, |target| {
            let has_origin = !matches!(accumulation, Accumulation::By(op) if op.number() == NO_OP);
            let origin = has_origin.then(|| origin.data()).transpose()?;
            let result = result.map(Local::data).transpose()?;
            let (origin, result) = (origin.as_ref(), result.as_ref());
            let len = origin.map_or(target.len(), Data::len);
            check_fit(len, target.len())?;
            if let Some(result) = result {
                check_fit(target.len(), result.len())?;
            }
            let size = target.shape.element.map_or(target.shape.size, Element::size);
            let update = match accumulation {
                Accumulation::ReplaceIf(expected) => Update::ReplaceIf(expected),
                Accumulation::By(op) if op.number() == REPLACE => Update::Replace(size),
                Accumulation::By(op) if op.number() == NO_OP => Update::Keep(size),
                Accumulation::By(op) => {
                    let is_alike =
                        origin.is_none_or(|it| it.shape().element == target.shape.element);
                    let combine = op.prepare_on(target.shape)?;
                    let is_whole = is_alike || len.is_multiple_of(combine.element_size());
                    ensure!(is_whole, ERR_TYPE, "the origin has other elements than the target");
                    Update::Combine(combine)
                }
            };
            let mut fetched = result.map(Data::room).transpose()?;
            let whole = fetched.as_mut().map(|it| Span { len: target.len(), ..it.span() });
            let apart = |it: &Data| it.contents_apart_from(whole.unwrap_or(Span::EMPTY));
            let mut operands = origin.map_or(Ok(Bytes::NONE), apart)?;
            let mut apply = |update, len| {
                let previous = whole.map(|it| Span { len, ..it });
                // SAFETY: see `Buffer`. The two are apart, and any copies outlive the call.
                unsafe {
                    window::update(
                        &self.data,
                        target.holder,
                        &target.ranges(len),
                        update,
                        operands.span(),
                        previous,
                    )
                }
            };
            // The result gets all of the target, even where the origin is shorter.
            if result.is_some() && len < target.len() {
                apply(Update::Keep(size), target.len())?;
            }
            apply(update, len)?;
            if let (Some(result), Some(copy)) = (result, fetched.and_then(Bytes::into_copy)) {
                result.unpack(&copy[..target.len()]);
            }
            Ok(())
        })
    }
}
