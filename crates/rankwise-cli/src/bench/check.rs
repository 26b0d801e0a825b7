//! Fills one rank's buffers before a call, and counts what is wrong in them afterwards.

use std::ops::Range;

use super::case::{Case, Content};
use super::pattern::Pattern;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Placement {
    OutOfPlace,
    InPlace,
}

/// The arguments of one call, with the data that they should hold before and after it.
pub(super) struct Trial<'a> {
    /// `None` in place, where the input is in `buffer` too.
    pub(super) input: Option<&'a mut [u8]>,
    pub(super) buffer: &'a mut [u8],
    given: Vec<Block>,
    expected: Vec<Block>,
    element_size: usize,
}

impl<'a> Trial<'a> {
    /// Takes as much of the two buffers as `rank` needs, and fills it. Each round has its own data.
    pub(super) fn new(
        case: &Case,
        rank: usize,
        placement: Placement,
        round: u32,
        [input, buffer]: [&'a mut [u8]; 2],
    ) -> Self {
        let in_place = placement == Placement::InPlace;
        let pattern = Pattern::new(case, 2 * u64::from(round) + u64::from(in_place));
        let given = case.input(rank);
        let expected = case.output(rank);
        let bytes = |blocks: usize| blocks * case.block_bytes();

        let blocks = if in_place { given.len().max(expected.len()) } else { expected.len() };
        let input = (!in_place).then(|| &mut input[..bytes(given.len())]);
        let lay_out = |contents: Vec<Content>| {
            // In place, a part lies in the rank's own block of the whole.
            let first = if in_place && contents.len() < blocks { rank } else { 0 };
            let block = |(at, content)| Block {
                range: bytes(at)..bytes(at + 1),
                period: pattern.period(content),
            };
            (first..).zip(contents).filter(|_| case.count > 0).map(block).collect()
        };
        let mut trial = Self {
            input,
            buffer: &mut buffer[..bytes(blocks)],
            given: lay_out(given),
            expected: lay_out(expected),
            element_size: case.ty.size(),
        };
        trial.fill();
        trial
    }

    fn fill(&mut self) {
        for block in &self.expected {
            // Whatever the call leaves unwritten is then wrong in every bit.
            let poison: Vec<_> = block.period.iter().map(|byte| !byte).collect();
            repeat(&poison, &mut self.buffer[block.range.clone()]);
        }
        let input = self.input.as_deref_mut().unwrap_or(self.buffer);
        for block in &self.given {
            repeat(&block.period, &mut input[block.range.clone()]);
        }
    }

    /// The elements of the result that are wrong, and those of a separate input that have changed.
    pub(super) fn count_wrong(&self) -> u64 {
        let count = |blocks: &[Block], buffer: &[u8]| -> usize {
            blocks.iter().map(|block| block.count_wrong(buffer, self.element_size)).sum()
        };
        let changed = self.input.as_deref().map_or(0, |input| count(&self.given, input));
        (count(&self.expected, self.buffer) + changed) as u64
    }
}

/// A range of a buffer that holds one period over and over.
struct Block {
    range: Range<usize>,
    period: Vec<u8>,
}

impl Block {
    fn count_wrong(&self, buffer: &[u8], element_size: usize) -> usize {
        (buffer[self.range.clone()].chunks(self.period.len()))
            .filter(|found| !self.period.starts_with(found))
            .flat_map(|found| found.chunks(element_size).zip(self.period.chunks(element_size)))
            .filter(|(found, expected)| found != expected)
            .count()
    }
}

/// Fills `buffer` with copies of `period`.
pub(super) fn repeat(period: &[u8], buffer: &mut [u8]) {
    for chunk in buffer.chunks_mut(period.len()) {
        chunk.copy_from_slice(&period[..chunk.len()]);
    }
}

#[cfg(test)]
mod tests {
    use bytemuck::cast_slice_mut;
    use rankwise::{Collective, Op};

    use super::super::element;
    use super::super::pattern::PERIOD;
    use super::super::subject::Subject;
    use super::*;

    const COUNT: usize = 2 * PERIOD + 5;

    /// What rank 0 of two finds wrong after `call`, which gets both inputs and the output.
    fn wrong_after(call: impl Fn(&mut [u32], &[u32], &mut [u32])) -> u64 {
        let subject = Subject::Collective(Collective::AllReduce);
        let ty = element::named("u32");
        let case = Case { subject, ranks: 2, ty, op: Some(Op::Sum), root: None, count: COUNT };
        let mut memory = [(); 4].map(|()| vec![0_u32; COUNT]);
        let [a, b, c, d] = memory.each_mut().map(|words| cast_slice_mut(words));
        let mut ours = Trial::new(&case, 0, Placement::OutOfPlace, 0, [a, b]);
        let theirs = Trial::new(&case, 1, Placement::OutOfPlace, 0, [c, d]);
        call(
            cast_slice_mut(ours.input.as_mut().unwrap()),
            cast_slice_mut(theirs.input.unwrap()),
            cast_slice_mut(ours.buffer),
        );
        ours.count_wrong()
    }

    fn add(ours: &mut [u32], theirs: &[u32], sum: &mut [u32]) {
        for index in 0..COUNT {
            sum[index] = ours[index].wrapping_add(theirs[index]);
        }
    }

    #[test]
    fn each_planted_error_counts_once() {
        assert_eq!(wrong_after(add), 0);
        let planted = wrong_after(|ours, theirs, sum| {
            add(ours, theirs, sum);
            sum[0] ^= 1;
            sum[PERIOD] ^= u32::MAX;
            sum[COUNT - 1] ^= 1 << 31;
            ours[7] ^= 1;
        });
        assert_eq!(planted, 4);
    }

    #[test]
    fn an_unwritten_result_is_all_wrong() {
        assert_eq!(wrong_after(|_, _, _| ()), COUNT as u64);
    }

    #[test]
    fn a_misplaced_tile_is_all_wrong() {
        let misplaced = wrong_after(|ours, theirs, sum| {
            add(ours, theirs, sum);
            sum.copy_within(..4096, 8192);
        });
        assert_eq!(misplaced, 4096);
    }
}
