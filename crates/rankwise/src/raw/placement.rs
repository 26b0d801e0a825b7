//! Two buffers that may overlap, as one call in place or apart.

use rankwise_transport::Span;

use crate::Collective::{AllGather, Broadcast, Gather, Reduce, ReduceScatter, Scatter};
use crate::{Arguments, CallError, Communicator, Error, Result};

/// A call's buffers as [`run`](super::run) takes them.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Placement {
    /// None if the call works in place.
    pub input: Option<Span>,
    /// The output, or the one buffer.
    pub output: Span,
    /// Whether the call may write to the output on this rank.
    pub is_written: bool,
}

impl Placement {
    /// As in NCCL, a call works in place if its buffers are the same, or if one is this rank's block
    /// of the other. Any other overlap is refused. What only the root uses is ignored elsewhere.
    #[inline]
    pub fn of(
        comm: &Communicator,
        arguments: &Arguments,
        input: Span,
        output: Span,
    ) -> Result<Self> {
        let &Arguments { collective, root, .. } = arguments;
        let apart = |input, output: Span| {
            Ok(Self { input: Some(input), output, is_written: output.len > 0 })
        };
        let in_place =
            |both| Ok(Self { input: None, output: both, is_written: collective != Broadcast });
        let start = |span: Span| span.ptr.addr();
        let end = |span: Span| start(span).saturating_add(span.len);
        match collective {
            Reduce | Gather if comm.rank() != root => apart(input, Span::EMPTY),
            Broadcast | Scatter if comm.rank() != root => apart(Span::EMPTY, output),
            _ if start(input).max(start(output)) >= end(input).min(end(output)) => {
                apart(input, output)
            }
            AllGather | Gather if is_own_block(comm, arguments, input, output) => in_place(output),
            ReduceScatter | Scatter if is_own_block(comm, arguments, output, input) => {
                in_place(input)
            }
            _ if (input.ptr, input.len) == (output.ptr, output.len) => in_place(output),
            _ => {
                let problem = "overlaps the output, and is neither that nor this rank's block";
                let cause = CallError::Argument { name: "input", problem: problem.into() };
                Err(Error::Call { rank: comm.rank(), collective, cause })
            }
        }
    }
}

fn is_own_block(comm: &Communicator, arguments: &Arguments, part: Span, whole: Span) -> bool {
    let bytes = |count: usize| count.saturating_mul(arguments.element_size.unwrap_or(1));
    let (offset, len) = match arguments.counts.as_deref() {
        Some([counts, _]) if counts.len() == comm.size() => {
            let before = counts[..comm.rank()].iter().copied().fold(0, usize::saturating_add);
            (bytes(before), bytes(counts[comm.rank()]))
        }
        _ => (whole.len / comm.size() * comm.rank(), whole.len / comm.size()),
    };
    part.ptr == whole.ptr.wrapping_add(offset) && part.len == len
}
