//! Walks a plan, tile after tile, without ever blocking.
//!
//! Each strand of the plan has a cursor. [`Engine::advance`] moves the cursors as far as the
//! channels let them, and can be called again at any later time and from any thread.

mod action;
mod hop;
#[cfg(test)]
mod tests;

use rankwise_reduce::{Form, Kernel};
use rankwise_transport::{Lane, Progress};

use self::action::{Attempt, Operands};
pub(crate) use self::hop::Hop;
use crate::backend::Backend;
use crate::cache::Prepared;
use crate::call::Checked;
use crate::{Result, Signature};

/// An output beyond this won't be in a cache when the caller reads it, so it is written past them.
const STREAMED_OUTPUT: usize = 8 << 20;

pub(crate) struct Engine<B> {
    backend: B,
    rank: usize,
    size: usize,
    cursors: Vec<Cursor>,
    operands: Operands,
}

/// The call under way.
pub(crate) struct Job {
    kernel: Kernel,
    signature: Signature,
    input: *const u8,
    output: *mut u8,
    scratch: *mut u8,
    streams_output: bool,
    blocks: usize,
}

#[derive(Clone, Copy)]
struct Cursor {
    /// The tile in hand, which is also the number finished.
    tile: usize,
    /// The action in hand, unless the tile has not been started.
    action: Option<usize>,
    /// The back end's mark after that action's work, once that is enqueued.
    enqueued: Option<u64>,
}

impl<B: Backend> Engine<B> {
    pub(crate) fn new(backend: B, rank: usize, size: usize) -> Self {
        Self { backend, rank, size, cursors: Vec::new(), operands: Operands::default() }
    }

    /// Readies a call. Nothing is sent yet.
    #[inline]
    pub(crate) fn start(&mut self, call: &Checked, prepared: &mut Prepared, lane: &Lane) -> Job {
        let Prepared { plan, binding, .. } = prepared;
        let message_size = self.backend.message_size(lane.endpoint().options().slot_size);
        // Sizes are powers of two, and a division would show in a small call's time.
        let room = message_size >> call.kernel.size(Form::Partial).trailing_zeros();
        binding.bind(plan, call, (self.rank, self.size), room);
        self.cursors.clear();
        self.cursors.resize(plan.strands().len(), Cursor { tile: 0, action: None, enqueued: None });
        Job {
            kernel: call.kernel,
            signature: call.signature,
            input: call.input,
            output: call.output,
            scratch: self.backend.scratch(plan.window() * plan.cells() * binding.cell_size),
            blocks: call.collective.blocks(self.size),
            streams_output: !call.in_place && binding.footprint >= STREAMED_OUTPUT,
        }
    }

    /// Does all that can be done now.
    ///
    /// # Safety
    /// `job` and `prepared` are those of the latest [`start`](Self::start). The call's buffers stay
    /// borrowed until this gives `Done`, or until [`cancel`](Self::cancel).
    #[inline]
    pub(crate) unsafe fn advance(
        &mut self,
        job: &Job,
        prepared: &mut Prepared,
        lane: &mut Lane,
    ) -> Result<Progress> {
        if prepared.ports.len() < prepared.plan.peers().len()
            && !connect(prepared, job.blocks, lane)?
        {
            return Ok(Progress::Stuck);
        }
        let (mut moved, mut finished) = (false, true);
        for strand in 0..self.cursors.len() {
            // SAFETY: the contracts are the same.
            moved |= unsafe { self.advance_strand(strand, job, prepared, lane)? };
            finished &= self.cursors[strand].tile == prepared.binding.tiles;
        }
        if finished {
            // Loans must come back, and queued bytes leave, before the buffers are the caller's.
            for &port in &prepared.ports {
                finished &= lane.channel(port).flush()?;
            }
            if finished {
                return Ok(Progress::Done(()));
            }
        }
        lane.push();
        Ok(if moved { Progress::Moved } else { Progress::Stuck })
    }

    /// Ends a failed call. Afterwards nothing reads or writes its buffers.
    pub(crate) fn cancel(&mut self, lane: &mut Lane) {
        let mark = self.backend.mark();
        while !self.backend.has_reached(mark) {
            std::hint::spin_loop();
        }
        lane.cancel();
    }

    /// Returns whether anything moved, or is moving in the back end.
    #[inline]
    unsafe fn advance_strand(
        &mut self,
        strand: usize,
        job: &Job,
        prepared: &Prepared,
        lane: &mut Lane,
    ) -> Result<bool> {
        let (plan, tiles) = (&prepared.plan, prepared.binding.tiles);
        let actions = &plan.strands()[strand].actions;
        let alone = self.cursors.len() == 1;
        let may_start =
            |cursors: &[Cursor]| alone || plan.may_start(strand, tiles, |it| cursors[it].tile);
        let Cursor { tile, action, .. } = self.cursors[strand];
        let Some(first) =
            action.or_else(|| (tile < tiles && may_start(&self.cursors)).then_some(actions.start))
        else {
            return Ok(false);
        };
        let cursor = &mut self.cursors[strand];
        for index in first..actions.end {
            let attempt = Attempt { job, prepared, action: &plan.actions()[index], tile };
            // SAFETY: the caller vouches for the buffers, and the actions before this one are done.
            if !unsafe {
                attempt.run(&mut self.backend, &mut self.operands, &mut cursor.enqueued, lane)?
            } {
                cursor.action = Some(index);
                return Ok(index > first || cursor.enqueued.is_some());
            }
        }
        // One tile at a time, so that the other strands take it up while it is in cache.
        *cursor = Cursor { tile: tile + 1, action: None, enqueued: None };
        Ok(true)
    }
}

/// Opens the plan's channels, all at once since each needs its peer's help.
#[cold]
fn connect(prepared: &mut Prepared, blocks: usize, lane: &mut Lane) -> Result<bool> {
    let peers = prepared.plan.peers();
    for &peer in peers {
        prepared.ports.extend(lane.open(peer)?);
    }
    let all_open = prepared.ports.len() == peers.len();
    if all_open {
        prepared.hop = Hop::of(&prepared.plan, &prepared.ports, blocks);
    } else {
        prepared.ports.clear();
        lane.push();
    }
    Ok(all_open)
}
