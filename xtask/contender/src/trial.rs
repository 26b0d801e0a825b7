//! One collective on given buffers: how it is called, and what must come out.

use std::fmt;

use clap::ValueEnum;
use rankwise::{Communicator, Element, Op, Result, bf16};

const ROOT: usize = 0;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub(crate) enum Collective {
    AllReduce,
    AllGather,
    ReduceScatter,
    AllToAll,
    Broadcast,
    Reduce,
    Barrier,
    /// A round trip between ranks 0 and 1.
    PingPong,
}

impl fmt::Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().expect("no variant is skipped").get_name())
    }
}

/// Element `i` of a rank's input. Small whole numbers sum exactly in any order, and those of
/// four ranks even in bf16.
pub(crate) fn value(rank: usize, i: usize) -> f32 {
    ((rank * 7 + i) % 61) as f32
}

/// What is summed.
pub(crate) trait Number: Element + PartialEq {
    fn nearest(value: f32) -> Self;
}

impl Number for f32 {
    fn nearest(value: f32) -> Self {
        value
    }
}

impl Number for bf16 {
    fn nearest(value: f32) -> Self {
        Self::from_f32(value)
    }
}

/// The two buffers have one length, and each collective uses as much of them as it needs.
pub(crate) struct Trial<'a, T = f32> {
    pub comm: &'a Communicator,
    pub collective: Collective,
    /// `output` is the input too.
    pub in_place: bool,
    pub input: &'a mut [T],
    pub output: &'a mut [T],
}

impl<T: Number> Trial<'_, T> {
    pub(crate) fn refill(&mut self, data: &[T]) {
        let source = if self.in_place { &mut *self.output } else { &mut *self.input };
        source.copy_from_slice(data);
    }

    pub(crate) fn call(&mut self) -> Result<()> {
        let (comm, input, output) = (self.comm, &mut *self.input, &mut *self.output);
        let count = input.len();
        // Only the collectives that need the division pay for it.
        let part = || count / comm.size();
        let whole = || part() * comm.size();
        match self.collective {
            Collective::AllReduce if self.in_place => comm.all_reduce(output, Op::Sum),
            Collective::AllReduce => comm.all_reduce_into(input, output, Op::Sum),
            Collective::AllGather => comm.all_gather(&input[..part()], &mut output[..whole()]),
            Collective::ReduceScatter => {
                comm.reduce_scatter(&input[..whole()], &mut output[..part()], Op::Sum)
            }
            Collective::AllToAll => comm.all_to_all(&input[..whole()], &mut output[..whole()]),
            Collective::Broadcast if comm.rank() == ROOT => comm.broadcast(input, ROOT),
            Collective::Broadcast => comm.broadcast(output, ROOT),
            Collective::Reduce => comm.reduce_into(input, output, Op::Sum, ROOT),
            Collective::Barrier => comm.barrier(),
            Collective::PingPong => match comm.rank() {
                0 => comm.send(input, 1, 0).and_then(|()| comm.receive(output, 1, 0).map(drop)),
                1 => comm.receive(output, 0, 0).and_then(|_| comm.send(input, 0, 0)),
                _ => Ok(()),
            },
        }
    }

    /// Whether the output holds the result of one call.
    pub(crate) fn is_right(&self) -> bool {
        let (rank, ranks) = (self.comm.rank(), self.comm.size());
        let part = self.output.len() / ranks;
        let whole = part * ranks;
        let sum = |i| (0..ranks).map(|rank| value(rank, i)).sum();
        let expected = |i| match self.collective {
            Collective::AllReduce => Some(sum(i)),
            Collective::AllGather => (i < whole).then(|| value(i / part, i % part)),
            Collective::ReduceScatter => (i < part).then(|| sum(rank * part + i)),
            Collective::AllToAll => (i < whole).then(|| value(i / part, rank * part + i % part)),
            Collective::Broadcast => (rank != ROOT).then(|| value(ROOT, i)),
            Collective::Reduce => (rank == ROOT).then(|| sum(i)),
            Collective::Barrier => None,
            Collective::PingPong => (rank < 2).then(|| value(1 - rank, i)),
        };
        self.output
            .iter()
            .enumerate()
            .all(|(i, &found)| expected(i).is_none_or(|it| T::nearest(it) == found))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_check_passes_after_a_call_and_not_before() {
        for &collective in Collective::value_variants() {
            let ranks = rankwise::spawn(3, |comm| {
                let input = &mut Vec::from_iter((0..100).map(|i| value(comm.rank(), i)));
                let output = &mut [-1.0; 100];
                let mut trial = Trial { comm, collective, in_place: false, input, output };
                let before = trial.is_right();
                trial.call()?;
                Ok((before, trial.is_right()))
            });
            let (before, after): (Vec<_>, Vec<_>) = ranks.unwrap().into_iter().unzip();
            assert_eq!(before.contains(&false), collective != Collective::Barrier, "{collective}");
            assert_eq!(after, [true; 3], "{collective}");
        }
    }
}
