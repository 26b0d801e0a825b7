//! Gives a plan's chunks their lengths and offsets for one call.

use rankwise_reduce::Form;
use rankwise_schedule::Collective::{AllGather, AllToAll, Gather};
use rankwise_schedule::{self as schedule, Collective, Plan};

use crate::call::{Checked, Lengths};

/// Where a chunk lies. `input` or `output` means nothing if this rank's buffer lacks the chunk.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Extent {
    /// In the kernel's elements.
    pub(crate) len: usize,
    /// In bytes.
    pub(crate) input: usize,
    pub(crate) output: usize,
}

#[derive(Default)]
pub(crate) struct Binding {
    /// One for each of [`Plan::chunks`].
    pub(crate) extents: Vec<Extent>,
    /// The elements of each chunk in a tile.
    pub(crate) tile: usize,
    pub(crate) tiles: usize,
    /// The bytes of a cell of scratch.
    pub(crate) cell_size: usize,
    /// The bytes of all chunks.
    pub(crate) footprint: usize,
    /// The even block length that this was made for, so that a repeated call skips the work.
    block_len: Option<usize>,
    /// Where each listed block starts.
    starts: [Vec<usize>; 2],
}

impl Binding {
    /// `message_size` and the kernel's sizes are the same in all calls of one binding.
    #[inline]
    pub(crate) fn bind(
        &mut self,
        plan: &Plan,
        call: &Checked,
        bound: (usize, usize),
        message_size: usize,
    ) {
        let block_len = call.even_len();
        if block_len.is_none() || block_len != self.block_len {
            self.block_len = block_len;
            self.measure(plan, call, bound, message_size / call.kernel.size(Form::Partial));
        }
    }

    /// `room` is how many elements a message may have.
    fn measure(&mut self, plan: &Plan, call: &Checked, (rank, size): (usize, usize), room: usize) {
        if let Lengths::Listed(lists) = call.lengths {
            for (starts, counts) in self.starts.iter_mut().zip(lists) {
                starts.clear();
                starts.extend(
                    counts.iter().scan(0, |end, count| Some(std::mem::replace(end, *end + count))),
                );
            }
        }
        // The length and start of the `index`-th block of a buffer that holds them all.
        let entry = |list: usize, index: usize| match call.lengths {
            Lengths::Even(len) => (len, index * len),
            Lengths::Own(len) => (len, 0),
            Lengths::Listed(lists) => (lists[list][index], self.starts[list][index]),
        };
        let block = |block: usize| {
            let (to, from) = places(call.collective, block, size);
            let sent = entry(0, to);
            let received = entry(1, from);
            let is_inbound = match call.collective {
                AllToAll => from != rank,
                collective => matches!(collective, AllGather | Gather),
            };
            (if is_inbound { received.0 } else { sent.0 }, sent.1, received.1)
        };

        let outline = plan.outline();
        let element_size = call.kernel.size(Form::Input);
        self.extents.clear();
        self.extents.extend(plan.chunks().iter().map(|chunk| {
            let number = chunk / outline.pieces();
            let piece = chunk % outline.pieces();
            let (len, input, output) = block(number);
            let is_relayed =
                !call.relayed.is_empty() && number / size != rank && number % size != rank;
            let len = if is_relayed { call.relayed[number] as usize } else { len * call.scale };
            let piece = outline.piece(piece, len);
            let bytes = |start: usize| (start * call.scale + piece.start) * element_size;
            Extent { len: piece.len(), input: bytes(input), output: bytes(output) }
        }));
        let longest = self.extents.iter().map(|extent| extent.len).max().unwrap_or(0);
        self.tile = outline.tile(room);
        self.tiles = longest.div_ceil(self.tile).max(1);
        self.cell_size =
            (longest.min(self.tile) * call.kernel.size(Form::Partial)).next_multiple_of(64);
        self.footprint = self.extents.iter().map(|extent| extent.len * element_size).sum();
    }
}

/// Which block of the input and which of the output a collective's `block` is, where it is in them.
pub(crate) fn places(collective: Collective, block: usize, size: usize) -> (usize, usize) {
    match collective {
        AllToAll => (block % size, block / size),
        AllGather | Gather => (0, block),
        _ => (block, 0),
    }
}

/// The kernel's name for a plan's form.
#[inline]
pub(crate) fn for_kernel(form: schedule::Form) -> Form {
    match form {
        schedule::Form::Input => Form::Input,
        schedule::Form::Partial => Form::Partial,
        schedule::Form::Result => Form::Result,
    }
}
