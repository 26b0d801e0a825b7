//! Walks a plan, tile after tile, without ever blocking.
//!
//! Each tile that is under way has a cursor. [`Engine::advance`] moves the cursors as far as the
//! channels let them, and can be called again at any later time and from any thread.
//!
//! The oldest tile goes first. Between hosts another starts when all wait for messages, so there are as many
//! under way as it takes to keep the links busy. That changes no result: tiles share no element.

mod action;
mod channels;
mod hop;
mod label;
mod narrowing;
mod pass;
mod plan;
mod report;
#[cfg(test)]
mod tests;

use rankwise_schedule::Collective::AllToAll;
use rankwise_transport::{Lane, Progress};

use self::action::Operands;
use self::channels::Channels;
pub(crate) use self::hop::{Hop, Small};
#[cfg(any(feature = "cuda", test))]
pub(crate) use self::pass::on_the_way;
pub(crate) use self::pass::{BoundCall, Pass};
pub(crate) use self::plan::CachedPlan;
use crate::call::Checked;
use crate::observer::OptionalObserver;
use crate::scratch::ScratchPool;
use crate::{Event, Lack, Result};

/// An output beyond this won't be in a cache when the caller reads it, so it is written past them.
const STREAMED_OUTPUT: usize = 8 << 20;
/// About what a core keeps to itself.
const CORE_CACHE: usize = 1 << 20;

#[derive(Default)]
pub(crate) struct Engine {
    /// The oldest first. None overtakes the one before it.
    cursors: Vec<Cursor>,
    started_tiles: usize,
    /// The shares of scratch that finished tiles have left.
    free_shares: Vec<usize>,
    channels: Channels,
    operands: Operands,
    pub(crate) observer: OptionalObserver,
}

#[derive(Clone, Copy)]
struct Cursor {
    tile: usize,
    /// The action in hand.
    action: usize,
    /// Which share of scratch it has.
    share: usize,
}

impl Engine {
    /// It sets messages aside in memory from `pool`.
    pub(crate) fn new(pool: ScratchPool) -> Self {
        let mut engine = Self::default();
        engine.channels.pool = pool;
        engine
    }

    /// Readies a call to which `cached` is bound. Nothing is sent yet.
    #[inline]
    pub(crate) fn start(&mut self, cached: &CachedPlan, call: &Checked) {
        self.cursors.clear();
        self.free_shares.clear();
        self.started_tiles = 0;
        self.channels.start(cached);
        let (&Checked { collective, in_place, .. }, footprint) = (call, cached.binding.footprint);
        // Only an output that replaces input has just been read into a cache.
        let overwrites_input = in_place && (collective.reduces() || collective == AllToAll);
        self.operands.streams_output = !overwrites_input && footprint >= STREAMED_OUTPUT;
        self.operands.is_hot = in_place || footprint < CORE_CACHE;
    }

    /// Does all that can be done now.
    ///
    /// # Safety
    /// `bound` and `cached` are those of the latest [`start`](Self::start). The call's buffers stay
    /// borrowed until this gives `Done`, or until the lane is cancelled.
    #[inline]
    pub(crate) unsafe fn advance(
        &mut self,
        bound: &BoundCall,
        cached: &mut CachedPlan,
        lane: &mut Lane,
    ) -> Result<Progress> {
        if cached.ports.len() < cached.plan.peers().len()
            && let Some(peer) = cached.connect(lane)?
        {
            self.observer.tell(|| Event::Stuck { strand: None, lack: Lack::Channel, peer });
            lane.push();
            return Ok(Progress::Stuck);
        }
        // SAFETY: the contracts are the same.
        let mut moved = unsafe { self.advance_tiles(bound, cached, lane)? };
        if !moved
            && self.channels.overlaps_tiles()
            && let Some(oldest) = self.cursors.first()
        {
            moved = self.channels.set_aside(lane, &cached.ports, bound.number(), oldest.tile)?;
        }
        let mut finished = self.cursors.is_empty() && self.started_tiles == cached.binding.tiles;
        if finished {
            // Loans must come back, and queued bytes leave, before the buffers are the caller's.
            for (&port, &peer) in cached.ports.iter().zip(cached.plan.peers()) {
                if !lane.channel(port).flush()? && std::mem::take(&mut finished) {
                    self.observer.tell(|| Event::Stuck {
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

    /// One round of tries. Returns whether anything moved.
    #[inline]
    unsafe fn advance_tiles(
        &mut self,
        bound: &BoundCall,
        cached: &CachedPlan,
        lane: &mut Lane,
    ) -> Result<bool> {
        self.channels.begin_round();
        let actions = cached.plan.actions().len();
        let mut moved = false;
        // How far the tile before has come.
        let mut limit = actions;
        let mut place = 0;
        while place < self.cursors.len() || !moved && self.start_tile(cached, limit) {
            let first = self.cursors[place].action;
            // SAFETY: the contracts are the same.
            limit = unsafe { self.advance_tile(place, limit, bound, cached, lane)? };
            moved |= limit > first || limit == actions;
            if limit < actions {
                self.cursors[place].action = limit;
                place += 1;
            } else {
                self.free_shares.push(self.cursors.remove(place).share);
            }
        }
        Ok(moved)
    }

    /// Adds a cursor if one more could get anywhere, when the youngest is at the action `youngest`.
    #[inline]
    fn start_tile(&mut self, cached: &CachedPlan, youngest: usize) -> bool {
        let under_way = self.cursors.len();
        let is_of_use = under_way == 0
            || youngest > 0 && !self.channels.lacks_room && under_way < cached.tiles_under_way();
        if !is_of_use || self.started_tiles == cached.binding.tiles {
            return false;
        }
        let share = self.free_shares.pop().unwrap_or(under_way);
        self.cursors.push(Cursor { tile: self.started_tiles, action: 0, share });
        self.started_tiles += 1;
        true
    }

    /// Tries the actions before `limit` on the tile at `place`. Gives the first that isn't done.
    #[inline]
    unsafe fn advance_tile(
        &mut self,
        place: usize,
        limit: usize,
        bound: &BoundCall,
        cached: &CachedPlan,
        lane: &mut Lane,
    ) -> Result<usize> {
        let Cursor { tile, action: first, share } = self.cursors[place];
        let oldest = self.cursors[0].tile;
        for index in first..limit {
            let pass = Pass { bound, cached, action: &cached.plan.actions()[index], tile, share };
            self.observer.with(|observer| pass.announce(observer));
            // SAFETY: the caller vouches for the buffers, and the actions before this one are done.
            let is_done =
                unsafe { pass.attempt(oldest, &mut self.operands, &mut self.channels, lane)? };
            self.observer.with(|observer| pass.report(is_done, &self.operands, observer));
            if !is_done {
                return Ok(index);
            }
        }
        Ok(limit)
    }
}
