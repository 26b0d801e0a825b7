//! Where requests live. Small calls make and end them at such a rate that they get neither an
//! allocation nor a hash: a handle is a slot's number, and above that how often it has been used.

use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use parking_lot::{Mutex, RwLock};

use crate::abi::ERR_NO_MEM;
use crate::error::Outcome;
use crate::handle::NUMBERS;

const FIRST: usize = NUMBERS.start;
/// Each further chunk is twice as long as the last, so that no slot ever moves.
const FIRST_CHUNK: usize = 64;
const CHUNKS: usize = 19;
/// A handle fits an `int`. Since no number is 0, none is MPICH's null.
const GENERATION: usize = 1 << 24;
const HANDLES: usize = 1 << 31;

pub(super) struct Slots<T> {
    chunks: [OnceLock<Box<[Slot<T>]>>; CHUNKS],
    vacancies: Mutex<Vacancies>,
}

struct Vacancies {
    /// The next handle of each slot that has been used.
    handles: Vec<usize>,
    /// The index of the first that hasn't.
    fresh: usize,
}

impl Vacancies {
    #[cold]
    fn take_fresh(&mut self) -> Outcome<usize> {
        let number = FIRST + self.fresh;
        ensure!(number < GENERATION, ERR_NO_MEM, "there are {} requests already", self.fresh);
        self.fresh += 1;
        Ok(number)
    }
}

#[derive(Default)]
pub(crate) struct Slot<T> {
    /// 0 while it is vacant.
    handle: AtomicUsize,
    pub(crate) value: RwLock<T>,
}

impl<T> Slot<T> {
    /// One that is in no table.
    pub(super) fn apart(value: T) -> Self {
        Self { handle: AtomicUsize::new(0), value: RwLock::new(value) }
    }
}

/// The chunk of a slot, and its place there.
#[inline(always)]
fn locate(handle: usize) -> (usize, usize) {
    let place = handle.wrapping_sub(FIRST) % GENERATION + FIRST_CHUNK;
    let chunk = (place.ilog2() - FIRST_CHUNK.ilog2()) as usize;
    (chunk, place - (FIRST_CHUNK << chunk))
}

impl<T: Default> Slots<T> {
    pub(super) const fn new() -> Self {
        let vacancies = Mutex::new(Vacancies { handles: Vec::new(), fresh: 0 });
        Self { chunks: [const { OnceLock::new() }; CHUNKS], vacancies }
    }

    #[inline(always)]
    pub(super) fn insert(&self, value: T) -> Outcome<usize> {
        let mut vacancies = self.vacancies.lock();
        let handle = vacancies.handles.pop().map_or_else(|| vacancies.take_fresh(), Ok)?;
        drop(vacancies);
        let (chunk, place) = locate(handle);
        let make = || (0..FIRST_CHUNK << chunk).map(|_| Slot::default()).collect();
        let slot = &self.chunks[chunk].get_or_init(make)[place];
        *slot.value.write() = value;
        slot.handle.store(handle, Release);
        Ok(handle)
    }

    #[inline(always)]
    fn slot(&self, handle: usize) -> Option<&Slot<T>> {
        let (chunk, place) = locate(handle);
        self.chunks.get(chunk)?.get()?.get(place)
    }

    #[inline(always)]
    pub(super) fn get(&self, handle: usize) -> Option<&Slot<T>> {
        self.slot(handle).filter(|slot| handle != 0 && slot.handle.load(Acquire) == handle)
    }

    /// Has `take` empty a slot or a part of it, and ends the handle if it says so.
    #[inline(always)]
    pub(super) fn remove_if<R>(&self, slot: &Slot<T>, take: impl FnOnce(&mut T) -> (R, bool)) -> R {
        let mut value = slot.value.write();
        let (taken, is_ended) = take(&mut value);
        let handle = slot.handle.load(Relaxed);
        if is_ended && handle != 0 {
            slot.handle.store(0, Relaxed);
            drop(value);
            self.vacancies.lock().handles.push((handle + GENERATION) % HANDLES);
        }
        taken
    }

    /// Ends all handles.
    pub(super) fn drain(&self) -> Vec<T> {
        let slots = self.chunks.iter().filter_map(OnceLock::get).flatten();
        let used = slots.filter(|slot| slot.handle.load(Acquire) != 0);
        used.map(|slot| self.remove_if(slot, |value| (std::mem::take(value), true))).collect()
    }
}
