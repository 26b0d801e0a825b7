//! One random call, whose exact result each rank can work out by itself.

use std::ops::{DerefMut, Range};

use anyhow::ensure;
use fastrand::Rng;
use rankwise::{Communicator, Op, Operation, Result};

/// Fills a buffer once its call has returned.
const CANARY: u32 = 0xdead_beef;

type Buffer = Box<dyn DerefMut<Target = [u32]> + Send>;

#[derive(Clone, Copy, Debug)]
enum Kind {
    AllReduce,
    AllReduceInPlace,
    AllReduceRequest,
    AllGather,
    ReduceScatter,
    AllToAll,
    Broadcast,
    Reduce,
    Scan,
    SendReceive,
    Barrier,
}

#[derive(Debug)]
pub(crate) struct Call {
    kind: Kind,
    /// The elements of one rank's block. Buffers hold a block for each rank.
    block: usize,
    root: usize,
    salt: u32,
}

/// The buffers of a call that has returned.
pub(crate) struct Spent([Buffer; 2]);

impl Spent {
    pub(crate) fn check_untouched(&self) -> anyhow::Result<()> {
        let is_intact = self.0.iter().all(|buffer| buffer.iter().all(|&it| it == CANARY));
        ensure!(is_intact, "something wrote to a buffer after its call had returned");
        Ok(())
    }
}

impl Call {
    /// All ranks pass the same `rng`.
    pub(crate) fn draw(rng: &mut Rng, size: usize) -> Self {
        use Kind::*;
        let kinds = [
            AllReduce,
            AllReduceInPlace,
            AllReduceRequest,
            AllGather,
            ReduceScatter,
            AllToAll,
            Broadcast,
            Reduce,
            Scan,
            SendReceive,
            Barrier,
        ];
        let (kind, magnitude) = (kinds[rng.usize(..kinds.len())], rng.u32(..18));
        Self {
            kind,
            block: rng.usize(..1 << magnitude),
            root: rng.usize(..size),
            salt: rng.u32(..),
        }
    }

    /// The same with `extra` more elements, as a collective that has a count.
    pub(crate) fn with_more(self, extra: usize) -> Self {
        let has_count = !matches!(self.kind, Kind::SendReceive | Kind::Barrier);
        Self {
            kind: if has_count { self.kind } else { Kind::Reduce },
            block: self.block + extra,
            ..self
        }
    }

    /// Gives the call's outcome and its buffers, or fails if its result is wrong.
    pub(crate) fn make(&self, comm: &Communicator) -> anyhow::Result<(Result<()>, Spent)> {
        let (rank, len) = (comm.rank(), self.block * comm.size());
        let buffer = |bit: usize| -> Result<Buffer> {
            let is_shared = self.salt >> ((2 * rank + bit) % 32) & 1 == 1;
            Ok(if is_shared { Box::new(comm.alloc::<u32>(len)?) } else { Box::new(vec![0; len]) })
        };
        let (mut input, mut output) = (buffer(0)?, buffer(1)?);
        input.iter_mut().enumerate().for_each(|(at, it)| *it = self.value(rank, at));
        let outcome = self.run(comm, &input, &mut output);
        if outcome.is_ok() {
            let is_wrong = |&at: &usize| {
                self.expected(rank, comm.size(), at).is_some_and(|it| it != output[at])
            };
            let wrong = (0..len).find(is_wrong);
            ensure!(wrong.is_none(), "{self:?} has a wrong element at {wrong:?}");
        }
        // A peer that still read the input would now get a wrong result.
        input.fill(CANARY);
        output.fill(CANARY);
        Ok((outcome, Spent([input, output])))
    }

    fn run(&self, comm: &Communicator, input: &[u32], output: &mut [u32]) -> Result<()> {
        let (&Self { block, root, .. }, rank, size) = (self, comm.rank(), comm.size());
        match self.kind {
            Kind::AllReduce => comm.all_reduce_into(input, output, Op::Sum),
            Kind::AllReduceInPlace => {
                output.copy_from_slice(input);
                comm.all_reduce(output, Op::Sum)
            }
            Kind::AllReduceRequest => {
                let done = comm.start(Operation::all_reduce(input.to_vec(), Op::Sum)).wait()?;
                output.copy_from_slice(done.buffers());
                Ok(())
            }
            Kind::AllGather => comm.all_gather(&input[..block], output),
            Kind::ReduceScatter => comm.reduce_scatter(input, &mut output[..block], Op::Sum),
            Kind::AllToAll => comm.all_to_all(input, output),
            Kind::Broadcast => comm.broadcast_into(input, output, root),
            Kind::Reduce => comm.reduce_into(input, output, Op::Sum, root),
            Kind::Scan => comm.scan_into(input, output, Op::Sum),
            Kind::SendReceive => {
                let (next, previous) = ((rank + root) % size, (rank + size - root) % size);
                comm.send_recv(input, next, output, previous, 0).map(drop)
            }
            Kind::Barrier => comm.barrier(),
        }
    }

    fn value(&self, rank: usize, at: usize) -> u32 {
        (self.salt ^ at as u32).wrapping_mul(2 * rank as u32 + 3)
    }

    /// `None` where the call says nothing of the output.
    fn expected(&self, rank: usize, size: usize, at: usize) -> Option<u32> {
        let &Self { block, root, .. } = self;
        let sum =
            |ranks: Range<usize>, at| ranks.map(|it| self.value(it, at)).fold(0, u32::wrapping_add);
        match self.kind {
            Kind::AllReduce | Kind::AllReduceInPlace | Kind::AllReduceRequest => {
                Some(sum(0..size, at))
            }
            Kind::AllGather => Some(self.value(at / block, at % block)),
            Kind::ReduceScatter => (at < block).then(|| sum(0..size, rank * block + at)),
            Kind::AllToAll => Some(self.value(at / block, rank * block + at % block)),
            Kind::Broadcast => Some(self.value(root, at)),
            Kind::Reduce => (rank == root).then(|| sum(0..size, at)),
            Kind::Scan => Some(sum(0..rank + 1, at)),
            Kind::SendReceive => Some(self.value((rank + size - root) % size, at)),
            Kind::Barrier => None,
        }
    }
}
