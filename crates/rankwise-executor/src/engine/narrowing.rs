//! A pass of a call whose buffers hold `f32`, while its kernel and its messages have a 16-bit type.
//!
//! The kernel sees rounded copies of the caller's buffers, a block at a time. So the call gives the
//! bits of one on the narrow type, and all that is proved of that holds for it.

use rankwise_reduce::{Destination, Form, Kernel, Op, Source};
use rankwise_schedule::{Operand, Segment};

use super::pass::Pass;

/// So many elements stay in the first-level cache.
const BLOCK: usize = 2048;

impl Pass<'_> {
    /// Runs the kernel on a segment's `sources`, and on its `destinations` and then any others. It
    /// overwrites both lists.
    ///
    /// # Safety
    /// As for [`Kernel::run`], except that the caller's buffers hold `f32`.
    #[inline(never)]
    pub(super) unsafe fn run_narrowed(
        &self,
        segment: &Segment,
        sources: &mut [Source],
        destinations: &mut [Destination],
    ) {
        let kernel = &self.bound.kernel;
        // Its partials are `f32`, so with one source it only converts.
        let cast = Kernel::new(kernel.data_type(), Op::Sum, 1).expect("all types have a sum");
        let mut blocks = [[0_u16; BLOCK]; 2];
        let [input, output] = blocks.each_mut().map(|it| it.as_mut_ptr().cast::<u8>());
        let stored = segment.destinations().iter().position(|&it| it == Operand::Output);
        if let Some(stored) = stored {
            destinations[stored] = Destination::new(output, Form::Result);
        }
        let count = self.count(segment);
        for start in (0..count).step_by(BLOCK) {
            let len = BLOCK.min(count - start);
            let wide =
                |buffer| self.locate(segment, buffer).0.wrapping_add(start * size_of::<f32>());
            for (source, &operand) in sources.iter_mut().zip(segment.sources()) {
                let block = match operand {
                    Operand::Input => input,
                    Operand::Output => output,
                    _ => continue,
                };
                let from = Source { ptr: wide(operand), form: Form::Partial };
                // SAFETY: the caller's buffer and the block each have `len` elements here.
                unsafe { cast.run(&[from], &[Destination::new(block, Form::Result)], len) };
                source.ptr = block;
            }
            // SAFETY: the caller vouches for all operands but the blocks, which overlap only
            // themselves.
            unsafe { kernel.run(sources, destinations, len) };
            if stored.is_some() {
                let from = Source { ptr: output, form: Form::Input };
                let to = Destination::new(wide(Operand::Output), Form::Partial);
                // SAFETY: as for the sources.
                unsafe { cast.run(&[from], &[to], len) };
            }
            for source in &mut *sources {
                source.ptr = source.ptr.wrapping_add(len * kernel.size(source.form));
            }
            for to in destinations.iter_mut().filter(|to| to.ptr != output) {
                to.ptr = to.ptr.wrapping_add(len * kernel.size(to.form));
            }
        }
    }
}
