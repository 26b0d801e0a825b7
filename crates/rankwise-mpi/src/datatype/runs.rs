//! The runs of bytes that hold a datatype's values, in batches that one tight loop can copy.

use super::Shape;
use super::shape::{Piece, step};

/// A shape with no more runs than this lists them, whatever its pieces.
const FEW: usize = 32;

/// `count` runs of `len` bytes, `stride` apart.
#[derive(Clone, Copy, Debug, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Strip {
    pub(crate) start: usize,
    pub(crate) count: usize,
    pub(crate) stride: isize,
    pub(crate) len: usize,
}

/// The runs of one copy, by their offsets.
pub(crate) enum List {
    /// All of one length.
    Even(Vec<isize>, usize),
    Uneven(Vec<(isize, usize)>),
}

#[derive(Clone, Copy)]
pub(crate) enum Batch<'a> {
    Strip(Strip),
    /// A list's runs from each start of a strip, whose `len` means nothing.
    Listed(&'a List, Strip),
}

impl Strip {
    pub(crate) fn one(start: usize, len: usize) -> Self {
        Self { start, count: 1, stride: 0, len }
    }

    #[inline(always)]
    pub(crate) fn starts(self) -> impl Iterator<Item = usize> {
        (0..self.count).map(move |index| step(self.start, index, self.stride))
    }

    pub(crate) fn bytes(self) -> usize {
        self.count * self.len
    }

    /// Where its last run ends.
    pub(crate) fn end(self) -> usize {
        step(self.start, self.count - 1, self.stride).wrapping_add(self.len)
    }
}

impl Batch<'_> {
    /// Visits its strips in order. Each run of a list is one.
    pub(crate) fn each_strip(self, visit: &mut impl FnMut(Strip)) {
        let (list, copies) = match self {
            Self::Strip(strip) => return visit(strip),
            Self::Listed(list, copies) => (list, copies),
        };
        for copy in copies.starts() {
            let mut run = |offset, len| visit(Strip::one(copy.wrapping_add_signed(offset), len));
            match list {
                List::Even(offsets, len) => offsets.iter().for_each(|&offset| run(offset, *len)),
                List::Uneven(runs) => runs.iter().for_each(|&(offset, len)| run(offset, len)),
            }
        }
    }
}

impl Shape {
    /// Visits, in order, the runs of `count` copies at `address`.
    pub(crate) fn each_batch(&self, address: usize, count: usize, visit: &mut dyn FnMut(Batch)) {
        let copies = Strip { start: address, count, stride: self.extent, len: self.size };
        let start = address.wrapping_add_signed(self.true_lower);
        if count == 0 || self.size == 0 {
            return;
        }
        if self.is_dense(count) {
            visit(Batch::Strip(Strip::one(start, copies.bytes())));
        } else if self.is_run {
            visit(Batch::Strip(Strip { start, ..copies }));
        } else if let Some(list) = self.list.get_or_init(|| self.make_list()) {
            visit(Batch::Listed(list, copies));
        } else {
            copies.starts().for_each(|copy| self.each_of_pieces(copy, visit));
        }
    }

    /// The same by their addresses and lengths.
    pub(crate) fn each_run(
        &self,
        address: usize,
        count: usize,
        mut visit: impl FnMut(usize, usize),
    ) {
        let mut of_strip = |strip: Strip| strip.starts().for_each(|start| visit(start, strip.len));
        self.each_batch(address, count, &mut |batch| batch.each_strip(&mut of_strip));
    }

    fn each_of_pieces(&self, address: usize, visit: &mut dyn FnMut(Batch)) {
        for &Piece { offset, blocks, stride, len, ref of } in &self.pieces {
            let start = address.wrapping_add_signed(offset);
            let strip = Strip { start, count: blocks, stride, len: len * of.size };
            if of.is_dense(len) {
                let start = start.wrapping_add_signed(of.true_lower);
                visit(Batch::Strip(Strip { start, ..strip }));
            } else {
                strip.starts().for_each(|block| of.each_batch(block, len, visit));
            }
        }
    }

    fn make_list(&self) -> Option<List> {
        if self.runs > FEW.max(4 * self.pieces.len()) {
            return None;
        }
        let mut runs: Vec<(isize, usize)> = Vec::with_capacity(self.runs);
        let mut add = |strip: Strip| {
            runs.extend(strip.starts().map(|start| (start as isize, strip.len)));
        };
        self.each_of_pieces(0, &mut |batch| batch.each_strip(&mut add));
        let shortest = runs.iter().map(|it| it.1).min()?;
        let is_even = runs.iter().all(|it| it.1 == shortest);
        let mut joined = runs.clone();
        joined.dedup_by(|next, last| {
            let abuts = last.0.wrapping_add_unsigned(last.1) == next.0;
            last.1 += if abuts { next.1 } else { 0 };
            abuts
        });
        // Runs of one length cost no branch, which is worth having a few times as many.
        Some(if is_even && runs.len() <= 4 * joined.len() {
            List::Even(runs.into_iter().map(|it| it.0).collect(), shortest)
        } else {
            List::Uneven(joined)
        })
    }
}
