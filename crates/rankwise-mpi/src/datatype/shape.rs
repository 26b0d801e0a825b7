//! Where a datatype's values lie. It is a tree, so a vector of a billion blocks is as small as any.

use std::sync::{Arc, OnceLock};

use rankwise::raw::window::Combine;

use super::basic::{Basic, Element};
use super::recipe::Recipe;
use super::runs::List;
use crate::abi::ERR_VALUE_TOO_LARGE;
use crate::error::{Error, Outcome};

#[derive(Default)]
pub(crate) struct Shape {
    /// The bytes of its values.
    pub(crate) size: usize,
    /// The bounds by which copies of it follow one another.
    pub(crate) lower: isize,
    pub(crate) extent: isize,
    /// The bounds of its values.
    pub(crate) true_lower: isize,
    pub(crate) true_extent: isize,
    /// What all its values are, if they are alike.
    pub(crate) element: Option<Element>,
    pub(super) alignment: usize,
    /// Whether the program has set its lower and its upper bound. Each then overrides those of plain
    /// values beside it.
    pub(super) is_marked: [bool; 2],
    /// Whether its values lie end to end, in order.
    pub(super) is_run: bool,
    /// At most so many runs of bytes hold them.
    pub(crate) runs: usize,
    /// Those of one copy, if they aren't many more than its pieces. It is made on its first use.
    pub(super) list: OnceLock<Option<List>>,
    /// The number of basic values, and their bytes in the portable representation.
    pub(super) values: usize,
    pub(crate) external_size: usize,
    /// It is this, or else made of pieces.
    pub(crate) basic: Option<Basic>,
    pub(super) pieces: Vec<Piece>,
    pub(crate) recipe: Recipe,
    /// The operators that windows have used on it, each with its handle and by that one's low bits.
    pub(crate) operators: OnceLock<Box<Operators>>,
}

type Operators = [OnceLock<(usize, Combine)>; 32];

/// `blocks` blocks, `stride` bytes apart, each of `len` copies of a shape.
pub(crate) struct Piece {
    pub(crate) offset: isize,
    pub(crate) blocks: usize,
    pub(crate) stride: isize,
    pub(crate) len: usize,
    pub(crate) of: Arc<Shape>,
}

/// The least and the greatest of some addresses.
type Bounds = (isize, isize);

impl Piece {
    pub(crate) fn block(offset: isize, len: usize, of: &Arc<Shape>) -> Self {
        Self { offset, blocks: 1, stride: 0, len, of: of.clone() }
    }

    fn copies(&self) -> usize {
        self.blocks.saturating_mul(self.len)
    }

    /// The bounds of all its copies, given those of one.
    fn reach(&self, lower: isize, extent: isize) -> Option<Bounds> {
        let span = |count: usize, step: isize| step.checked_mul((count - 1).try_into().ok()?);
        let across = span(self.blocks, self.stride)?;
        let within = span(self.len, self.of.extent)?;
        let sum = |terms: [isize; 4]| terms.into_iter().try_fold(self.offset, isize::checked_add);
        Some((
            sum([lower, 0, across.min(0), within.min(0)])?,
            sum([lower, extent, across.max(0), within.max(0)])?,
        ))
    }

    fn runs(&self) -> usize {
        match self.of.is_dense(self.len) {
            true if self.is_run() => 1,
            true => self.blocks,
            false => self.copies().saturating_mul(self.of.runs),
        }
    }

    fn is_run(&self) -> bool {
        let abuts = self.blocks == 1 || self.stride == (self.len * self.of.size) as isize;
        abuts && self.of.is_dense(self.len)
    }
}

/// The lower bound and the extent of all `reaches`.
fn hull(mut reaches: impl Iterator<Item = Option<Bounds>>) -> Option<(isize, isize)> {
    let first = reaches.next().unwrap_or(Some((0, 0)))?;
    let widen = |all: Bounds, it: Option<Bounds>| it.map(|it| (all.0.min(it.0), all.1.max(it.1)));
    let (low, high) = reaches.try_fold(first, widen)?;
    Some((low, high.checked_sub(low)?))
}

#[inline(always)]
pub(super) fn step(from: usize, steps: usize, by: isize) -> usize {
    from.wrapping_add(steps.wrapping_mul(by as usize))
}

pub(crate) fn too_large() -> Error {
    Error::new(ERR_VALUE_TOO_LARGE, "the datatype is larger than memory can be")
}

impl Shape {
    pub(crate) fn basic(basic: Basic, external_size: usize) -> Self {
        let size = basic.size();
        let alignment = basic.part_size();
        let element = Element::Single(basic);
        Self {
            size,
            extent: size as isize,
            true_extent: size as isize,
            element: Some(element),
            alignment,
            is_run: true,
            runs: 1,
            values: 1,
            external_size,
            basic: Some(basic),
            ..Self::default()
        }
    }

    /// MPI 1's way to set a bound.
    pub(super) fn marker(is_marked: [bool; 2]) -> Self {
        Self { is_marked, alignment: 1, is_run: true, ..Self::default() }
    }

    pub(crate) fn of(pieces: impl IntoIterator<Item = Piece>) -> Outcome<Self> {
        let counts =
            |it: &Piece| it.copies() > 0 && (it.of.size > 0 || it.of.is_marked != [false; 2]);
        Self::measure(pieces.into_iter().filter(counts).collect()).ok_or_else(too_large)
    }

    fn measure(mut pieces: Vec<Piece>) -> Option<Self> {
        let is_marked = [0, 1].map(|side| pieces.iter().any(|it| it.of.is_marked[side]));
        let [low, high] = [0, 1].map(|side| {
            let bounding = pieces.iter().filter(|it| it.of.is_marked[side] == is_marked[side]);
            hull(bounding.map(|it| it.reach(it.of.lower, it.of.extent)))
        });
        let lower = low?.0;
        let extent = (high?.0 + high?.1).checked_sub(lower)?;

        pieces.retain(|it| it.of.size > 0);
        let reaches = pieces.iter().map(|it| it.reach(it.of.true_lower, it.of.true_extent));
        let (true_lower, true_extent) = hull(reaches.clone())?;
        let total = |of_one: fn(&Self) -> usize| {
            let sum = pieces.iter().map(|it| it.copies().saturating_mul(of_one(&it.of)));
            Some(sum.fold(0, usize::saturating_add)).filter(|&it| it <= isize::MAX as usize)
        };
        let size = total(|it| it.size)?;
        let abuts =
            reaches.clone().zip(reaches.skip(1)).all(|(a, b)| a.map(|it| it.1) == b.map(|it| it.0));
        let is_run = abuts && pieces.iter().all(Piece::is_run);
        let element = pieces.first().and_then(|first| first.of.element);
        Some(Self {
            size,
            lower,
            extent,
            true_lower,
            true_extent,
            element: element.filter(|_| pieces.iter().all(|it| it.of.element == element)),
            alignment: pieces.iter().map(|it| it.of.alignment).max().unwrap_or(1),
            is_marked,
            is_run,
            runs: if is_run {
                1
            } else {
                pieces.iter().map(Piece::runs).fold(0, usize::saturating_add)
            },
            values: total(|it| it.values)?,
            external_size: total(|it| it.external_size)?,
            pieces,
            ..Self::default()
        })
    }

    pub(crate) fn repeated(self: &Arc<Self>, count: usize) -> Outcome<Self> {
        Self::of([Piece::block(0, count, self)])
    }

    /// With the padding that C puts at the end of a struct.
    pub(crate) fn padded(self) -> Outcome<Self> {
        if self.is_marked[1] {
            return Ok(self);
        }
        let extent = (self.extent as usize).next_multiple_of(self.alignment);
        Ok(Self { extent: extent.try_into().map_err(|_| too_large())?, ..self })
    }

    pub(crate) fn resized(self, lower: isize, extent: isize) -> Self {
        Self { lower, extent, is_marked: [true; 2], ..self }
    }

    pub(crate) fn made_by(self, recipe: Recipe) -> Self {
        Self { recipe, ..self }
    }

    /// Whether the values of `count` copies lie end to end, in order.
    #[inline]
    pub(crate) fn is_dense(&self, count: usize) -> bool {
        self.is_run && (self.extent == self.size as isize || count <= 1 || self.size == 0)
    }

    /// Visits, in order, the basic values of `count` copies at `address`.
    pub(crate) fn each_value(
        &self,
        address: usize,
        count: usize,
        visit: &mut impl FnMut(&Self, usize),
    ) {
        for copy in (0..count).map(|index| step(address, index, self.extent)) {
            if self.basic.is_some() {
                visit(self, copy);
            }
            for Piece { offset, blocks, stride, len, of } in &self.pieces {
                for block in 0..*blocks {
                    of.each_value(step(step(copy, 1, *offset), block, *stride), *len, visit);
                }
            }
        }
    }

    /// The bounds of the values of `count` copies, from their address.
    pub(crate) fn reach(&self, count: usize) -> Option<Bounds> {
        let Some(steps) = count.checked_sub(1).filter(|_| self.size > 0) else {
            return Some((0, 0));
        };
        let span = self.extent.checked_mul(steps.try_into().ok()?)?;
        let upper = self.true_lower + self.true_extent;
        Some((self.true_lower.checked_add(span.min(0))?, upper.checked_add(span.max(0))?))
    }

    /// The basic values in the first `bytes` of a message, unless they end within one.
    pub(crate) fn elements_in(&self, bytes: usize) -> Option<usize> {
        self.convert(bytes, |it| it.size, |it| it.values)
    }

    /// The bytes of a message's first `values`.
    pub(crate) fn bytes_of(&self, values: usize) -> Option<usize> {
        self.convert(values, |it| it.values, |it| it.size)
    }

    /// Takes a length from one measure to another.
    fn convert(
        &self,
        len: usize,
        from: fn(&Self) -> usize,
        to: fn(&Self) -> usize,
    ) -> Option<usize> {
        let Some(copies) = len.checked_div(from(self)) else { return Some(0) };
        let mut rest = len % from(self);
        let mut total = copies.checked_mul(to(self))?;
        for piece in &self.pieces {
            let taken = rest.min(piece.copies() * from(&piece.of));
            if taken > 0 {
                rest -= taken;
                total = total.checked_add(piece.of.convert(taken, from, to)?)?;
            }
        }
        (rest == 0).then_some(total)
    }
}
