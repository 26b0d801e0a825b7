//! Collective reads and writes, in two phases.
//!
//! Where the ranks' runs are short and interleave, the file is dealt out to them in blocks. Each
//! round, all exchange the pieces that lie in one another's blocks, and each reads or writes its own
//! block in as few system calls as its gaps allow.

use std::ops::Range;

use rankwise::raw::{self, Span};
use rankwise::{Arguments, Collective, Op};

use super::File;
use super::independent::pick;
use super::transfer::{Direction, Transfer};
use crate::data::zeroed;
use crate::datatype::runs::Strip;
use crate::error::Outcome;

/// The most that a rank has of one round. It stays in the cache between the two phases.
const BLOCK: usize = 1 << 20;
const PAGE: usize = 4096;
/// From this length on, a run costs less by a system call of its own than by the exchange.
const LONG_RUN: usize = 32 << 10;

/// What one rank has asked of this one in a round, or all that this one has asked.
#[derive(Default)]
struct Pieces {
    strips: Vec<Strip>,
    /// By rank, how many strips, and their bytes.
    counts: Vec<usize>,
    bytes: Vec<usize>,
}

/// Each function requires that the transfer's memory is readable, and for a read writable and unused.
impl File {
    /// All ranks call it. It gives the bytes moved, or on all ranks the first one's error.
    pub(super) unsafe fn with_others(&self, mut transfer: Transfer) -> Outcome<usize> {
        let Some(span) = self.interleaved_span(&transfer)? else {
            // SAFETY: the contracts are the same.
            return self.comm.agree(unsafe { self.alone(&transfer) });
        };
        if transfer.direction == Direction::Read {
            let size = self.comm.agree(self.size())?;
            transfer.positions.end = transfer.view.position_at(size, transfer.positions.clone());
        }
        let link = self.comm.link()?;
        let len = span.len().div_ceil(link.size()).next_multiple_of(PAGE).min(BLOCK);
        let mut block = self.comm.agree(zeroed(len))?;
        let mut staged = Vec::<u8>::new();
        let mut left = transfer.positions.clone();
        let mut outcome = Ok(());
        loop {
            // A round begins at the first byte that is left, so a hole in the file costs none.
            let offset = (!left.is_empty()).then(|| transfer.view.offset_of(left.start));
            let mut next = [offset.unwrap_or(usize::MAX) as u64];
            link.all_reduce(&mut next, Op::Min)?;
            if next == [u64::MAX] {
                break;
            }
            let origin = next[0] as usize / PAGE * PAGE;
            let first = left.start;
            let mut asked = Pieces::default();
            for rank in 0..link.size() {
                let end = transfer.view.position_at(origin + (rank + 1) * len, left.clone());
                let strips = transfer.view.strips(left.start..end);
                asked.counts.push(strips.len());
                asked.bytes.push(end - left.start);
                asked.strips.extend(strips);
                left.start = end;
            }
            let wanted = self.swap_lists(&asked)?;
            staged.resize(wanted.bytes.iter().sum(), 0);
            let round = Round { wanted: &wanted, origin: origin + link.rank() * len };
            let (own, theirs) = (transfer.part(&(first..left.start)), Span::of_mut(&mut staged));
            // SAFETY: the staged bytes are ours, and the caller vouches for the others.
            unsafe {
                // After a failure it goes on with the exchange, so that no rank waits in vain.
                if transfer.direction == Direction::Write {
                    self.swap_bytes(own, &asked, theirs, &wanted)?;
                    outcome = outcome.and_then(|()| self.write_block(round, &mut block, theirs));
                } else {
                    outcome = outcome.and_then(|()| self.read_block(round, &mut block, theirs));
                    self.swap_bytes(theirs, &wanted, own, &asked)?;
                }
            }
        }
        self.comm.agree(outcome).map(|()| transfer.positions.len())
    }

    /// The offsets that all ranks' transfers span, if they are worth gathering.
    fn interleaved_span(&self, transfer: &Transfer) -> Outcome<Option<Range<usize>>> {
        let link = self.comm.link()?;
        let offsets = transfer.offsets().filter(|_| !self.needs_locks());
        let len = transfer.positions.len();
        let runs = len.div_ceil(transfer.view.run_length().max(1));
        let Range { start, end } = offsets.clone().unwrap_or(0..0);
        let mut all = vec![[start, end, len, runs, offsets.is_some().into()]; link.size()];
        link.all_gather_in_place(&mut all)?;
        let can_all = all.iter().all(|it| it[4] == 1);
        all.retain(|it| it[2] > 0);
        all.sort_unstable();
        let interleave = !all.is_sorted_by(|a, b| a[1] <= b[0]);
        let [len, runs] = [2, 3].map(|field| all.iter().map(|it| it[field]).sum::<usize>());
        let span = || all[0][0]..all.iter().map(|it| it[1]).fold(0, usize::max);
        Ok((can_all && interleave && len / runs < LONG_RUN).then(span))
    }

    fn swap_lists(&self, asked: &Pieces) -> Outcome<Pieces> {
        let link = self.comm.link()?;
        let mut sizes =
            Vec::from_iter(asked.counts.iter().zip(&asked.bytes).map(|(&a, &b)| [a, b]));
        link.all_to_all_in_place(&mut sizes)?;
        let (counts, bytes): (Vec<_>, Vec<_>) = sizes.into_iter().map(<(_, _)>::from).unzip();
        let mut strips = vec![Strip::one(0, 0); counts.iter().sum()];
        link.all_to_all_v(&asked.strips, &asked.counts, &mut strips, &counts)?;
        Ok(Pieces { strips, counts, bytes })
    }

    unsafe fn swap_bytes(
        &self,
        input: Span,
        sent: &Pieces,
        output: Span,
        received: &Pieces,
    ) -> Outcome {
        let arguments = Arguments::moving(Collective::AllToAll, 1)
            .with_pair_counts(sent.bytes.clone(), received.bytes.clone());
        // SAFETY: the contracts are the same, and the two are apart.
        unsafe { raw::run(self.comm.link()?, &arguments, Some(input), output) }.map_err(Into::into)
    }

    unsafe fn write_block(&self, round: Round, block: &mut [u8], staged: Span) -> Outcome {
        let Round { wanted, origin } = round;
        // SAFETY: each rank has cut its strips to this block, and sent their bytes.
        unsafe { pick::<false>(&wanted.strips, Span::of_mut(block), origin, staged) };
        let mut covered = Coverage::new(block.len());
        for strip in &wanted.strips {
            strip
                .starts()
                .for_each(|start| covered.add(start - origin..start - origin + strip.len));
        }
        // SAFETY: the block is ours.
        let write = |run: Range<usize>| unsafe {
            self.descriptor.write(Span::of(&block[run.clone()]), origin + run.start)
        };
        covered.runs().try_for_each(write)
    }

    unsafe fn read_block(&self, round: Round, block: &mut [u8], staged: Span) -> Outcome {
        let Round { wanted, origin } = round;
        let hulls = wanted.strips.iter().map(|strip| strip.start..strip.end());
        let Some(all) = hulls.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)) else {
            return Ok(());
        };
        let needed = &mut block[all.start - origin..all.end - origin];
        // SAFETY: the block is ours, each rank has cut its strips to it, and there is room for them.
        unsafe {
            let len = self.descriptor.read(Span::of_mut(needed), all.start)?;
            // The file has shrunk meanwhile.
            needed[len..].fill(0);
            pick::<true>(&wanted.strips, Span::of(block), origin, staged);
        }
        Ok(())
    }
}

#[derive(Clone, Copy)]
struct Round<'a> {
    wanted: &'a Pieces,
    /// The offset of this rank's block.
    origin: usize,
}

/// A bit for each byte of a block that some rank has written.
struct Coverage(Vec<u64>);

impl Coverage {
    fn new(len: usize) -> Self {
        // The last bit stays clear, and so ends any run.
        Self(vec![0; len / 64 + 1])
    }

    #[inline]
    fn add(&mut self, bytes: Range<usize>) {
        let (first, last) = (bytes.start / 64, (bytes.end - 1) / 64);
        let from_start = u64::MAX << (bytes.start % 64);
        let to_end = u64::MAX >> (63 - (bytes.end - 1) % 64);
        if first == last {
            self.0[first] |= from_start & to_end;
        } else {
            self.0[first] |= from_start;
            self.0[first + 1..last].fill(u64::MAX);
            self.0[last] |= to_end;
        }
    }

    /// The first byte from `start` on that is covered, or that isn't.
    fn find(&self, start: usize, is_covered: bool) -> Option<usize> {
        let mut words = self.0.iter().enumerate().skip(start / 64);
        words.find_map(|(index, &word)| {
            let hidden = if index == start / 64 { start % 64 } else { 0 };
            let matches = if is_covered { word } else { !word } & u64::MAX << hidden;
            (matches != 0).then(|| 64 * index + matches.trailing_zeros() as usize)
        })
    }

    fn runs(&self) -> impl Iterator<Item = Range<usize>> {
        let after =
            |end| self.find(end, true).and_then(|start| Some(start..self.find(start, false)?));
        std::iter::successors(after(0), move |run| after(run.end))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn coverage_joins_what_touches_and_keeps_each_gap() {
        let mut covered = Coverage::new(512);
        for bytes in [70..300, 0..1, 2..64, 64..65, 299..301, 448..512] {
            covered.add(bytes);
        }
        assert_eq!(Vec::from_iter(covered.runs()), [0..1, 2..65, 70..301, 448..512]);
    }
}
