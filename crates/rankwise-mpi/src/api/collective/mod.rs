//! Collective calls. Each becomes one call of `rankwise`'s, and something to do when that is over.

mod across;
mod direct;
mod moving;
mod neighbours;
mod reducing;

use std::ffi::c_int;

use rankwise::{Arguments, Reduction, raw};

use crate::abi::*;
use crate::comm::Comm;
use crate::data::{Blocks, Bytes, Data, Values, zeroed};
use crate::error::Outcome;
use crate::handle::Held;
use crate::op;
use crate::request::Task;
use crate::work::{Sequel, Work};

pub(crate) struct Plan {
    comm: Held<Comm>,
    arguments: Arguments,
    /// Without one, the call works in place.
    input: Option<Blocks>,
    output: Output,
}

/// What the call gets as its output, and what becomes of that.
#[derive(Clone)]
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
#[derive(Clone)]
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

impl Output {
    #[inline]
    fn bytes(&self) -> Outcome<Bytes> {
        let len = match self {
            Self::Written(blocks) => return blocks.room(),
            Self::Updated(blocks) | Self::Read(blocks) => return blocks.contents(),
            Self::Dropped(0) => return Ok(Bytes::NONE),
            Self::Deferred(data) => data.len(),
            Self::Dropped(len) => *len,
            Self::Folded(fold) => fold.len.saturating_mul(fold.gathered),
        };
        zeroed(len).map(Bytes::Copy)
    }

    /// Of a call that had a copy for its output.
    fn finish(&self, copy: &mut [u8]) -> Outcome {
        match self {
            Self::Written(blocks) | Self::Updated(blocks) => blocks.unpack(copy),
            Self::Read(_) | Self::Dropped(_) => {}
            Self::Deferred(data) => data.unpack(copy),
            Self::Folded(fold) => return fold.finish(copy),
        }
        Ok(())
    }
}

impl Plan {
    #[inline]
    fn buffers(&self) -> Outcome<(Option<Bytes>, Bytes)> {
        let mut output = self.output.bytes()?;
        let input = self.input.as_ref().map(|it| it.contents_apart_from(output.span()));
        Ok((input.transpose()?, output))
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
    fn comm(&self) -> &Held<Comm> {
        &self.comm
    }

    #[inline]
    fn run(&self) -> Outcome {
        let link = self.comm.link()?;
        let (mut input, mut output) = self.buffers()?;
        // SAFETY: see `Buffer`. The two are apart, and any copies outlive the call.
        unsafe { raw::run(link, &self.arguments, input.as_mut().map(Bytes::span), output.span())? };
        output.into_copy().map_or(Ok(()), |mut copy| self.output.finish(&mut copy))
    }

    fn isolate(&mut self) -> Outcome {
        if self.comm.link()?.size() > 1 {
            self.comm = Held::Owned(self.comm.private_twin()?.into());
        }
        Ok(())
    }

    fn start(&self) -> Outcome<Work> {
        let link = self.comm.link()?;
        let (mut input, mut output) = self.buffers()?;
        let source = input.as_mut().map(Bytes::span);
        // SAFETY: see `Buffer`. The two are apart, and the request and the work keep any copies.
        let request = unsafe { raw::start(link, &self.arguments, source, output.span()) };
        if let Some(copy) = input.and_then(Bytes::into_copy) {
            request.keep(copy);
        }
        let sequel = output.into_copy().map(|mut copy| -> Sequel {
            let output = self.output.clone();
            Box::new(move |_| output.finish(&mut copy))
        });
        Ok(Work::of(request, sequel))
    }
}
