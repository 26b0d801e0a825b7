//! One random call, whose exact result each rank can work out by itself.

use std::ops::{DerefMut, Range};
use std::thread;

use anyhow::ensure;
use fastrand::Rng;
use rankwise::{Communicator, Op, Operation, Request, Result};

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
    TaggedRequests,
    Barrier,
}

#[derive(Debug)]
pub(crate) struct Call {
    kind: Kind,
    /// The elements of one rank's block. Buffers hold a block for each rank.
    block: usize,
    root: usize,
    salt: u32,
    /// Whether requests are tested until they are over, before they are waited for.
    polls: bool,
}

/// The buffers of a call that has returned.
pub(crate) struct Spent(Vec<Buffer>);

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
            AllReduceRequest,
            AllGather,
            ReduceScatter,
            AllToAll,
            Broadcast,
            Reduce,
            Scan,
            SendReceive,
            TaggedRequests,
            TaggedRequests,
            Barrier,
        ];
        let kind = kinds[rng.usize(..kinds.len())];
        let magnitude = rng.u32(..18);
        Self {
            kind,
            block: rng.usize(..1 << magnitude),
            root: rng.usize(..size),
            salt: rng.u32(..),
            polls: rng.bool(),
        }
    }

    /// The same with `extra` more elements, as a collective that has a count.
    pub(crate) fn with_more(self, extra: usize) -> Self {
        let has_count =
            !matches!(self.kind, Kind::SendReceive | Kind::TaggedRequests | Kind::Barrier);
        Self {
            kind: if has_count { self.kind } else { Kind::Reduce },
            block: self.block + extra,
            ..self
        }
    }

    /// Gives the call's outcome and its buffers, or fails if its result is wrong.
    pub(crate) fn make(&self, comm: &Communicator) -> anyhow::Result<(Result<()>, Spent)> {
        let rank = comm.rank();
        let len = self.block * comm.size();
        let buffer = |bit: usize| -> Result<Buffer> {
            let is_shared = self.salt >> ((2 * rank + bit) % 32) & 1 == 1;
            Ok(if is_shared { Box::new(comm.alloc::<u32>(len)?) } else { Box::new(vec![0; len]) })
        };
        let mut input = buffer(0)?;
        let mut output = buffer(1)?;
        for (at, element) in input.iter_mut().enumerate() {
            *element = self.value(rank, at);
        }
        let mut spent = Vec::new();
        let outcome = self.run(comm, &input, &mut output, &mut spent);
        if outcome.is_ok() {
            let is_wrong = |&at: &usize| {
                self.expected(rank, comm.size(), at).is_some_and(|it| it != output[at])
            };
            let wrong = (0..len).find(is_wrong);
            ensure!(wrong.is_none(), "{self:?} has a wrong element at {wrong:?}");
        }
        // A peer that still read the input would now get a wrong result.
        spent.extend([input, output]);
        for buffer in &mut spent {
            buffer.fill(CANARY);
        }
        Ok((outcome, Spent(spent)))
    }

    /// Requests have buffers of their own, which it adds to `spent`.
    fn run(
        &self,
        comm: &Communicator,
        input: &[u32],
        output: &mut [u32],
        spent: &mut Vec<Buffer>,
    ) -> Result<()> {
        let &Self { block, root, .. } = self;
        let next = (comm.rank() + root) % comm.size();
        let previous = (comm.rank() + comm.size() - root) % comm.size();
        match self.kind {
            Kind::AllReduce => comm.all_reduce_into(input, output, Op::Sum),
            Kind::AllReduceInPlace => {
                output.copy_from_slice(input);
                comm.all_reduce(output, Op::Sum)
            }
            Kind::AllReduceRequest => {
                self.finish(comm.start(Operation::all_reduce(input.to_vec(), Op::Sum)), spent)?;
                output.copy_from_slice(&spent[0]);
                Ok(())
            }
            Kind::AllGather => comm.all_gather(&input[..block], output),
            Kind::ReduceScatter => comm.reduce_scatter(input, &mut output[..block], Op::Sum),
            Kind::AllToAll => comm.all_to_all(input, output),
            Kind::Broadcast => comm.broadcast_into(input, output, root),
            Kind::Reduce => comm.reduce_into(input, output, Op::Sum, root),
            Kind::Scan => comm.scan_into(input, output, Op::Sum),
            Kind::SendReceive => comm.send_recv(input, next, output, previous, 0).map(drop),
            Kind::TaggedRequests => {
                // The receives are posted in the other order than the sends.
                let (head, tail) = input.split_at(block / 2);
                let requests = [
                    comm.start(Operation::receive(vec![0; head.len()], previous, 1)),
                    comm.start(Operation::send(tail.to_vec(), next, 2)),
                    comm.start(Operation::send(head.to_vec(), next, 1)),
                    comm.start(Operation::receive(vec![0; tail.len()], previous, 2)),
                ];
                let outcomes = requests.map(|request| self.finish(request, spent));
                output[..head.len()].copy_from_slice(&spent[0]);
                output[head.len()..].copy_from_slice(&spent[3]);
                outcomes.into_iter().collect()
            }
            Kind::Barrier => comm.barrier(),
        }
    }

    fn finish(&self, request: Request<Vec<u32>>, spent: &mut Vec<Buffer>) -> Result<()> {
        while self.polls && !request.test() {
            thread::yield_now();
        }
        let (outcome, operation) = match request.wait() {
            Ok(operation) => (Ok(()), operation),
            Err(failed) => (Err(failed.error), failed.operation.expect("it is over")),
        };
        spent.push(Box::new(operation.into_buffers()));
        outcome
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
            Kind::SendReceive | Kind::TaggedRequests => {
                Some(self.value((rank + size - root) % size, at))
            }
            Kind::Barrier => None,
        }
    }
}
