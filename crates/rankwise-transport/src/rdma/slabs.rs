//! The pinned memory that all of a rank's links share, for what doesn't fit a room.
//!
//! It grows with use, up to a bound that doesn't depend on the number of peers. Two reserves see to
//! it that every message gets through, whatever stalled lanes hold.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use rankwise_platform::Span;

use super::budget::Need;
use super::layout::Units;
use super::pins::{PinId, Pinned};
use super::port::HcaPort;
use crate::error::Result;
use crate::progress::Signal;
use crate::rights::Rights;
use crate::wire::Room;

const UNITS_IN_A_SLOT: u8 = 16;
const UNITS_IN_A_CHUNK: u8 = 128;
const MOST_CHUNKS: usize = 16;
/// What the first chunk has beside the reserves.
const UNRESERVED: u8 = UNITS_IN_A_CHUNK - 2 * UNITS_IN_A_SLOT;

/// A slot's worth that is only for uses which end without any lane's help.
#[derive(Clone, Copy)]
pub(super) enum Reserve {
    /// For a copy that is announced at once. The peer's progress ends that use.
    Sending,
    /// For a read or a put. The NIC ends that use, so ranks that all send can still read.
    Staging,
}

impl Reserve {
    fn units(self) -> Range<u8> {
        let first = UNRESERVED + self as u8 * UNITS_IN_A_SLOT;
        first..first + UNITS_IN_A_SLOT
    }
}

pub(super) struct Slabs {
    unit: usize,
    state: Mutex<State>,
}

struct State {
    chunks: Vec<(Pinned, Units)>,
    /// It falls when locked memory runs short.
    most_chunks: usize,
    units_in_use: usize,
    /// The links that have been refused since a slab last came back.
    waiters: Vec<Arc<Signal>>,
}

/// Some adjacent units, which drop gives back. No NIC may use them then, here or at a peer.
pub(super) struct Slab {
    slabs: Arc<Slabs>,
    chunk: usize,
    room: Room,
    pub(super) pin: PinId,
    pub(super) span: Span,
}

impl Slabs {
    pub(super) fn chunk_size(slot_size: usize) -> usize {
        const CACHE_LINE: usize = 64;
        let unit = slot_size.div_ceil(UNITS_IN_A_SLOT.into()).next_multiple_of(CACHE_LINE);
        unit * usize::from(UNITS_IN_A_CHUNK)
    }

    pub(super) fn new(port: &HcaPort, slot_size: usize) -> Result<Arc<Self>> {
        let size = Self::chunk_size(slot_size);
        let state = State {
            chunks: vec![(port.alloc(size, Rights::Read, Need::Reserved)?, Units::default())],
            most_chunks: MOST_CHUNKS,
            units_in_use: 0,
            waiters: Vec::new(),
        };
        Ok(Arc::new(Self { unit: size / usize::from(UNITS_IN_A_CHUNK), state: Mutex::new(state) }))
    }

    /// The bytes that one link may have on loan, so that a peer that is stopped leaves most slabs to
    /// the others.
    pub(super) fn share(&self) -> usize {
        let slots = self.state.lock().most_chunks.max(2);
        slots * usize::from(UNITS_IN_A_SLOT) * self.unit
    }

    /// A slab of `len` bytes, which are no more than a slot. Growth is registered with `port`.
    pub(super) fn take(self: &Arc<Self>, len: usize, port: &HcaPort) -> Option<Slab> {
        self.take_unreserved(&mut self.state.lock(), len, port)
    }

    /// The same, or else one from a reserve. If there is none, the next to come back wakes `waiter`.
    pub(super) fn take_or_wait(
        self: &Arc<Self>,
        len: usize,
        port: &HcaPort,
        reserve: Reserve,
        waiter: &Arc<Signal>,
    ) -> Option<Slab> {
        let state = &mut *self.state.lock();
        let slab = self.take_unreserved(state, len, port);
        let slab = slab.or_else(|| self.take_from(state, 0, reserve.units(), len));
        if slab.is_none() && !state.waiters.iter().any(|known| Arc::ptr_eq(known, waiter)) {
            state.waiters.push(waiter.clone());
        }
        slab
    }

    fn take_unreserved(
        self: &Arc<Self>,
        state: &mut State,
        len: usize,
        port: &HcaPort,
    ) -> Option<Slab> {
        for chunk in 0..state.most_chunks {
            if chunk == state.chunks.len() {
                let size = self.unit * usize::from(UNITS_IN_A_CHUNK);
                let Ok(memory) = port.alloc(size, Rights::Read, Need::Spare) else {
                    state.most_chunks = chunk;
                    break;
                };
                state.chunks.push((memory, Units::default()));
            }
            // A link that has moved to another port can do without all but the first.
            if chunk > 0 && port.keys_of(state.chunks[chunk].0.id(), Need::Spare).is_none() {
                continue;
            }
            let end = if chunk == 0 { UNRESERVED } else { UNITS_IN_A_CHUNK };
            if let Some(slab) = self.take_from(state, chunk, 0..end, len) {
                return Some(slab);
            }
        }
        None
    }

    fn take_from(
        self: &Arc<Self>,
        state: &mut State,
        chunk: usize,
        within: Range<u8>,
        len: usize,
    ) -> Option<Slab> {
        let (memory, units) = &mut state.chunks[chunk];
        let room = units.take(len.div_ceil(self.unit).max(1) as u8, within)?;
        state.units_in_use += usize::from(room.count);
        let span = memory.span(usize::from(room.first) * self.unit, len);
        Some(Slab { slabs: self.clone(), chunk, room, pin: memory.id(), span })
    }
}

impl fmt::Debug for Slabs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Slabs(in units of {} bytes)", self.unit)
    }
}

impl Slab {
    /// Whether a message may wait in it for its lane. Such messages get half of all there is.
    pub(super) fn may_be_kept(&self) -> bool {
        let state = self.slabs.state.lock();
        (self.chunk > 0 || self.room.first < UNRESERVED)
            && 2 * state.units_in_use <= state.most_chunks * usize::from(UNITS_IN_A_CHUNK)
    }
}

impl Drop for Slab {
    fn drop(&mut self) {
        let mut state = self.slabs.state.lock();
        state.chunks[self.chunk].1.give(self.room);
        state.units_in_use -= usize::from(self.room.count);
        let waiters = std::mem::take(&mut state.waiters);
        drop(state);
        for waiter in waiters {
            waiter.notify();
        }
    }
}
