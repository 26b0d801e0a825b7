//! Walks a plan, tile after tile, without ever blocking.
//!
//! Each strand of the plan has a cursor. [`Engine::advance`] moves the cursors as far as the
//! channels let them, and can be called again at any later time and from any thread.

mod action;
mod hop;
mod report;
#[cfg(test)]
mod tests;

use rankwise_schedule::Collective;
use rankwise_transport::{Lane, Progress};

use self::action::Operands;
pub(crate) use self::hop::{Hop, Small};
use crate::cache::Prepared;
use crate::call::Checked;
use crate::job::{Job, Pass};
use crate::observer::Audience;
use crate::{Event, Lack, Result};

/// An output beyond this won't be in a cache when the caller reads it, so it is written past them.
const STREAMED_OUTPUT: usize = 8 << 20;
/// About what a core keeps to itself.
const CORE_CACHE: usize = 1 << 20;
const CACHE_LINE: usize = 64;

pub(crate) struct Engine {
    rank: usize,
    size: usize,
    /// That of the call under way.
    collective: Collective,
    cursors: Vec<Cursor>,
    operands: Operands,
    scratch: Vec<u8>,
    pub(crate) audience: Audience,
}

#[derive(Clone, Copy)]
struct Cursor {
    /// The tile in hand, which is also the number finished.
    tile: usize,
    /// The action in hand, unless the tile has not been started.
    action: Option<usize>,
}

impl Engine {
    pub(crate) fn new(rank: usize, size: usize) -> Self {
        let (cursors, operands, scratch, audience) = Default::default();
        Self { rank, size, collective: Collective::Barrier, cursors, operands, scratch, audience }
    }

    /// Readies a call. Nothing is sent yet.
    #[inline]
    pub(crate) fn start(&mut self, call: &Checked, prepared: &mut Prepared, lane: &Lane) -> Job {
        prepared.bind(call, (self.rank, self.size), lane.endpoint().options().slot_size);
        self.collective = call.collective;
        self.cursors.clear();
        self.cursors.resize(prepared.plan.strands().len(), Cursor { tile: 0, action: None });
        self.operands.streams_output =
            !call.in_place && prepared.binding.footprint >= STREAMED_OUTPUT;
        self.operands.is_hot = call.in_place || prepared.binding.footprint < CORE_CACHE;
        if self.scratch.len() < prepared.scratch_size() + CACHE_LINE {
            self.scratch = vec![0; prepared.scratch_size().next_power_of_two() + CACHE_LINE];
        }
        Job::new(call, self.scratch.as_mut_ptr().map_addr(|it| it.next_multiple_of(CACHE_LINE)))
    }

    /// Does all that can be done now.
    ///
    /// # Safety
    /// `job` and `prepared` are those of the latest [`start`](Self::start). The call's buffers stay
    /// borrowed until this gives `Done`, or until the lane is cancelled.
    #[inline]
    pub(crate) unsafe fn advance(
        &mut self,
        job: &Job,
        prepared: &mut Prepared,
        lane: &mut Lane,
    ) -> Result<Progress> {
        if prepared.ports.len() < prepared.plan.peers().len()
            && !connect(prepared, (self.collective, self.size), lane, &mut self.audience)?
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
            for (&port, &peer) in prepared.ports.iter().zip(prepared.plan.peers()) {
                if !lane.channel(port).flush()? && std::mem::take(&mut finished) {
                    self.audience.tell(|| Event::Stuck {
                        strand: None,
                        lack: Lack::Delivery,
                        peer,
                    });
                }
            }
            if finished {
                return Ok(Progress::Done(()));
            }
        }
        lane.push();
        Ok(if moved { Progress::Moved } else { Progress::Stuck })
    }

    /// Returns whether anything moved.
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
        let Cursor { tile, action } = self.cursors[strand];
        let Some(first) =
            action.or_else(|| (tile < tiles && may_start(&self.cursors)).then_some(actions.start))
        else {
            return Ok(false);
        };
        let cursor = &mut self.cursors[strand];
        for index in first..actions.end {
            let pass = Pass { job, prepared, action: &plan.actions()[index], tile };
            self.audience.with(|observer| pass.announce(strand, observer));
            // SAFETY: the caller vouches for the buffers, and the actions before this one are done.
            let is_done = unsafe { pass.attempt(&mut self.operands, lane)? };
            self.audience.with(|observer| pass.report(strand, is_done, &self.operands, observer));
            if !is_done {
                cursor.action = Some(index);
                return Ok(index > first);
            }
        }
        // One tile at a time, so that the other strands take it up while it is in cache.
        *cursor = Cursor { tile: tile + 1, action: None };
        Ok(true)
    }
}

/// Opens the plan's channels, all at once since each needs its peer's help.
#[cold]
fn connect(
    prepared: &mut Prepared,
    (collective, size): (Collective, usize),
    lane: &mut Lane,
    audience: &mut Audience,
) -> Result<bool> {
    let (peers, mut all_open) = (prepared.plan.peers(), true);
    for &peer in peers {
        let port = lane.open(peer)?;
        if port.is_none() && std::mem::take(&mut all_open) {
            audience.tell(|| Event::Stuck { strand: None, lack: Lack::Channel, peer });
        }
        prepared.ports.extend(port);
    }
    if all_open {
        prepared.hop = Hop::of(&prepared.plan, &prepared.ports, collective, size);
    } else {
        prepared.ports.clear();
        lane.push();
    }
    Ok(all_open)
}
