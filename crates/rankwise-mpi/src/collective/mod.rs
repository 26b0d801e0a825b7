//! Collective calls. Each becomes one call of `rankwise`'s, and something to do when that is over.

mod across;
mod direct;
mod moving;
mod neighbours;
mod reducing;

use std::ffi::c_int;
use std::sync::Arc;

use rankwise::{Arguments, Operation, Reduction};

use crate::abi::*;
use crate::comm::Comm;
use crate::data::{Blocks, Bytes, Data, Values};
use crate::error::Outcome;
use crate::handle::Held;
use crate::op;
use crate::request::{Task, Work, underway};

pub(crate) struct Plan {
    comm: Held<Comm>,
    arguments: Arguments,
    /// Without one, the call works in place.
    input: Option<Blocks>,
    output: Output,
}

/// What the call gets as its output, and what becomes of that.
enum Output {
    Written(Blocks),
    /// In place.
    Updated(Blocks),
    /// In place, on a root that only sends.
    Read(Blocks),
    /// Written only at the end, since it lies on the input.
    Deferred(Data),
    /// So many bytes, which no one wants.
    Dropped(usize),
    Folded(Box<Fold>),
}

/// A reduction that is done here, of whole contributions that the call has gathered.
struct Fold {
    reduction: Reduction,
    /// The bytes of each, how many come, and how many of the first count.
    len: usize,
    gathered: usize,
    counted: usize,
    /// The part of the result from this byte on is wanted.
    start: usize,
    share: Data,
}

/// This rank's part in a call that has a root.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Root,
    /// With the root's rank among the peers.
    Leaf(usize),
    /// It is in the root's group of an intercommunicator.
    Bystander,
}

impl Role {
    #[inline]
    fn of(comm: &Comm, root: c_int) -> Outcome<Self> {
        Ok(match (comm.is_inter(), root) {
            (true, ROOT) => Self::Root,
            (true, PROC_NULL) => Self::Bystander,
            (false, _) if root as usize == comm.rank => Self::Root,
            _ => Self::Leaf(comm.peers.check(root, ERR_ROOT)?),
        })
    }
}

impl Plan {
    #[inline]
    fn buffers(&self) -> Outcome<(Option<Bytes>, Bytes)> {
        let output = match &self.output {
            Output::Written(blocks) => blocks.room()?,
            Output::Updated(blocks) | Output::Read(blocks) => blocks.contents()?,
            Output::Deferred(data) => Bytes::zeroed(data.len())?,
            Output::Dropped(0) => Bytes::NONE,
            Output::Dropped(len) => Bytes::zeroed(*len)?,
            Output::Folded(fold) => Bytes::zeroed(fold.len.saturating_mul(fold.gathered))?,
        };
        Ok((self.input.as_ref().map(|it| it.contents_apart_from(&output)).transpose()?, output))
    }

    #[inline]
    fn finish(&self, output: &mut Bytes) -> Outcome {
        match &self.output {
            Output::Written(blocks) | Output::Updated(blocks) => blocks.store(output, output.len()),
            Output::Read(_) | Output::Dropped(_) => {}
            Output::Deferred(data) => data.unpack(output),
            Output::Folded(fold) => return fold.finish(output),
        }
        Ok(())
    }
}

impl Fold {
    fn finish(&self, gathered: &mut [u8]) -> Outcome {
        let parts = gathered.chunks_mut(self.len.max(1)).take(self.counted);
        let mut parts = parts.map(|it| &mut it[self.start..][..self.share.len()]).rev();
        let Some(result) = parts.next() else { return Ok(()) };
        parts.try_for_each(|left| op::combine(&self.reduction, left, result))?;
        self.share.unpack(result);
        Ok(())
    }
}

impl Task for Plan {
    fn comm(&self) -> &Arc<Comm> {
        &self.comm
    }

    #[inline]
    fn run(&self) -> Outcome {
        let (input, mut output) = self.buffers()?;
        self.comm.link()?.run(&self.arguments, input.as_deref(), &mut output)?;
        self.finish(&mut output)
    }

    fn isolate(&mut self) -> Outcome {
        if self.comm.link()?.size() > 1 {
            self.comm = Held::Owned(self.comm.private_twin()?.into());
        }
        Ok(())
    }

    fn start(self: Arc<Self>) -> Outcome<Box<dyn Work>> {
        let (input, output) = self.buffers()?;
        let request =
            self.comm.link()?.start(Operation::collective(self.arguments.clone(), input, output));
        Ok(underway(request, move |outcome| {
            outcome.map_err(Into::into).and_then(|it| self.finish(&mut it.into_buffers().1)).into()
        }))
    }
}
