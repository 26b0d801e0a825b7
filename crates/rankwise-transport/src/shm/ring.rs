//! The protocol of one direction of a channel: who may touch which cell, and who wakes whom.
//!
//! Messages are numbered from 1, and message n uses cell n mod [`CELLS`]. Zeroed memory is an empty
//! ring. Numbers wrap, which is harmless since the two ends are never more than a ring apart.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::Duration;

use rankwise_platform::futex;

use crate::message::{Envelope, LEAST_LOAN};
use crate::sync::{AtomicU32, UnsafeCell, fence};

/// Messages that may be under way.
pub(super) const CELLS: u32 = if cfg!(loom) { 2 } else { 16 };
/// Messages too long for a cell that may be under way.
pub(super) const SLOTS: u32 = if cfg!(loom) { 2 } else { 4 };
const LINE: usize = 64;
/// Bytes that share a line with the flag.
const TINY: usize = 32;
/// Bytes that fit in a cell: all that is too short to lend. A model's ring is made on a small stack.
pub(crate) const INLINE: usize = if cfg!(loom) { LINE } else { LEAST_LOAN - 1 };

/// Two cache lines, since processors fetch them in pairs.
#[derive(Default)]
#[repr(C, align(128))]
pub(super) struct Apart<T>(pub(super) T);

#[derive(Clone, Copy, Default)]
pub(super) struct Header {
    /// The length and the way of travel.
    pub(super) descriptor: u32,
    pub(super) envelope: Envelope,
}

#[repr(C, align(128))]
struct Cell {
    number: AtomicU32,
    descriptor: UnsafeCell<u32>,
    envelope: UnsafeCell<Envelope>,
    bytes: UnsafeCell<[u8; TINY + INLINE]>,
}

#[cfg(not(loom))]
const _: () = assert!(std::mem::offset_of!(Cell, bytes) + TINY == LINE);
const _: () = assert!(INLINE.div_ceil(LINE) <= u8::MAX as usize);

/// Flags that seldom change, so that both ends keep the line in their caches.
#[derive(Default)]
struct Flags {
    /// By [`Side`], the events for which it is about to sleep, a bit each.
    asleep: [AtomicU32; 2],
    /// The number of the ring's present lease, which is even, and one more once that has ended.
    lease: AtomicU32,
    /// The owner has taken back what it lent.
    withdrawn: AtomicU32,
    /// In a link's own ring: whether the reader can read the owner's private memory: zero, [`ABLE`] or [`DENIED`].
    reader_pulls: AtomicU32,
    /// For each slot, the [`lap`] of the last loan that the owner has copied into it.
    copied: [AtomicU32; SLOTS as usize],
}

#[derive(Clone, Copy)]
pub(super) enum Side {
    Writer,
    Reader,
}

/// Every event.
pub(super) const ANY: u32 = u32::MAX;
/// A leased ring has one lane, so its reader's bits say how that is to be woken.
pub(super) const BY_DOORBELL: u32 = 1;
pub(super) const BY_FUTEX: u32 = 2;

const ABLE: u32 = 1;
/// It was able, and is no longer. It needs a copy of each loan that is still out.
const DENIED: u32 = 2;

/// Tells message `number` from the others of its slot, and is never zero.
fn lap(number: u32) -> u32 {
    number / SLOTS + 1
}

/// The lines beyond the flag's that so many bytes take in a cell.
#[inline]
fn further_lines(inline: usize) -> usize {
    if inline <= TINY { 0 } else { inline.div_ceil(LINE) }
}

/// The shared state of one direction. Its owner writes messages, and the peer reads them.
#[repr(C)]
pub(super) struct Ring {
    released: Apart<AtomicU32>,
    flags: Apart<Flags>,
    cells: [Cell; CELLS as usize],
}

impl Ring {
    #[inline]
    fn cell(&self, number: u32) -> &Cell {
        &self.cells[(number % CELLS) as usize]
    }

    /// How many messages the reader has released. Acquires the end of its use of their bytes.
    #[inline]
    pub(super) fn released(&self) -> u32 {
        self.released.0.load(Acquire)
    }

    /// Where message `number` keeps `len` bytes in its cell.
    #[inline]
    pub(super) fn inline(&self, number: u32, len: usize) -> *mut u8 {
        let offset = if len <= TINY { 0 } else { TINY };
        self.cell(number).bytes.with_mut(|bytes| bytes.cast::<u8>().wrapping_add(offset))
    }

    /// One side says that it will sleep for `events`, unless its next look at the ring finds work.
    ///
    /// Only the other side takes that back, when it wakes it. So no one can undo another's word.
    pub(super) fn announce_sleep(&self, side: Side, events: u32) {
        self.flags.0.asleep[side as usize].fetch_or(events, Relaxed);
        // Pairs with `must_wake`: either the peer sees the flag, or we see what the peer did.
        fence(SeqCst);
    }

    /// The other side asks, after it has published or released a message, whether to wake `side`.
    #[inline]
    pub(super) fn must_wake(&self, side: Side, events: u32) -> bool {
        self.take_sleep(side, events) != 0
    }

    /// The same, and gives all that `side` has announced.
    #[inline]
    pub(super) fn take_sleep(&self, side: Side, events: u32) -> u32 {
        fence(SeqCst);
        let asleep = &self.flags.0.asleep[side as usize];
        if asleep.load(Relaxed) & events == 0 { 0 } else { asleep.swap(0, Relaxed) }
    }

    /// The reader sleeps, unless the writer has [taken](Self::take_sleep) its word for that.
    pub(super) fn sleep_on_futex(&self, limit: Duration) {
        let announced = self.flags.0.asleep[Side::Reader as usize].load(Relaxed);
        if announced & BY_FUTEX != 0 {
            futex::wait(self.futex(), announced, limit);
        }
    }

    pub(super) fn futex(&self) -> *const u32 {
        std::ptr::from_ref(&self.flags.0.asleep[Side::Reader as usize]).cast()
    }

    /// The owner gives the ring to a lane. No reader has a use for the first `published` messages.
    pub(super) fn begin_lease(&self, lease: u32, published: u32) {
        self.released.0.store(published, Relaxed);
        self.flags.0.withdrawn.store(0, Relaxed);
        // The lease's first message publishes this, so no earlier reader takes that for its own.
        self.flags.0.lease.store(lease, Release);
    }

    pub(super) fn end_lease(&self, lease: u32) {
        // Publishes the messages sent before, which the peer may still take.
        self.flags.0.lease.store(lease | 1, Release);
    }

    #[inline]
    pub(super) fn lease(&self) -> u32 {
        self.flags.0.lease.load(Acquire)
    }

    /// The owner takes back its loans. It may change their bytes afterwards.
    pub(super) fn withdraw(&self) {
        self.flags.0.withdrawn.store(1, Relaxed);
        // Pairs with `is_withdrawn`: a reader that saw changed bytes also sees the flag.
        fence(Release);
    }

    /// The reader asks, after it has read a loan, whether the bytes may have changed.
    pub(super) fn is_withdrawn(&self) -> bool {
        fence(Acquire);
        self.flags.0.withdrawn.load(Relaxed) != 0
    }

    pub(super) fn allow_pulls(&self) {
        self.flags.0.reader_pulls.store(ABLE, Relaxed);
    }

    pub(super) fn allows_pulls(&self) -> bool {
        self.flags.0.reader_pulls.load(Relaxed) == ABLE
    }

    /// The reader asks for copies. It then wakes the owner, as after a release.
    pub(super) fn deny_pulls(&self) {
        self.flags.0.reader_pulls.store(DENIED, Relaxed);
    }

    pub(super) fn denies_pulls(&self) -> bool {
        self.flags.0.reader_pulls.load(Relaxed) == DENIED
    }

    /// The owner says that the bytes of loan `number` are in its slot.
    pub(super) fn publish_copy(&self, number: u32) {
        self.flags.0.copied[(number % SLOTS) as usize].store(lap(number), Release);
    }

    pub(super) fn has_copy(&self, number: u32) -> bool {
        // Acquires the slot's bytes.
        self.flags.0.copied[(number % SLOTS) as usize].load(Acquire) == lap(number)
    }
}

#[inline(always)]
fn prefetch_to_write(_line: *const u8) {
    // The intrinsic gives a prefetch for reading unless the whole build targets newer processors.
    #[cfg(target_arch = "x86_64")]
    // SAFETY: it is a hint, which never faults, and processors that lack it skip it.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) _line, options(nostack, preserves_flags, readonly));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: it is a hint, which never faults.
    unsafe {
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) _line, options(nostack, preserves_flags, readonly));
    }
}

#[inline(always)]
fn prefetch_to_read(_line: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: it is a hint, which never faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(_line.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: as above.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) _line, options(nostack, preserves_flags, readonly));
    }
}

/// The owner's place in a ring.
#[derive(Default)]
pub(super) struct Writer {
    published: u32,
    /// The last value seen of the reader's counter. Its line is fetched only when this won't do.
    released: u32,
    /// The lines of each cell that its last message took, beyond the flag's.
    lines: [u8; CELLS as usize],
}

impl Writer {
    /// Goes on after `published` messages, all of which are released.
    pub(super) fn after(published: u32) -> Self {
        Self { published, released: published, ..Self::default() }
    }

    #[inline]
    pub(super) fn published(&self) -> u32 {
        self.published
    }

    #[inline]
    pub(super) fn next(&self) -> u32 {
        self.published.wrapping_add(1)
    }

    /// Whether fewer than `limit` messages are under way.
    #[inline]
    pub(super) fn is_below(&mut self, ring: &Ring, limit: u32) -> bool {
        let is_below = |it: &Self| it.published.wrapping_sub(it.released) < limit;
        is_below(self) || self.refresh(ring) && is_below(self)
    }

    /// Whether message `number`, which was published, was under way at the last look.
    pub(super) fn is_out(&self, number: u32) -> bool {
        self.published.wrapping_sub(number) < self.published.wrapping_sub(self.released)
    }

    /// Reads the reader's counter now. Returns whether it has moved.
    #[inline]
    pub(super) fn refresh(&mut self, ring: &Ring) -> bool {
        let released = ring.released();
        std::mem::replace(&mut self.released, released) != released
    }

    /// # Safety
    /// Fewer than [`CELLS`] messages are under way.
    #[inline]
    pub(super) unsafe fn publish(&mut self, ring: &Ring, header: Header) {
        self.published = self.next();
        let cell = ring.cell(self.published);
        // SAFETY: the reader has released the cell, and looks at it only once it has its number.
        unsafe {
            cell.descriptor.with_mut(|place| place.write(header.descriptor));
            // Word by word: a wider read of what has just been written would stall, and meanwhile
            // the polling reader would take the line back.
            for (index, word) in header.envelope.0.into_iter().enumerate() {
                cell.envelope.with_mut(|place| place.cast::<u64>().add(index).write_volatile(word));
            }
        }
        // Publishes the header and the message's bytes.
        cell.number.store(self.published, Release);
    }

    /// Follows the publishing of `inline` bytes in a cell. It starts taking those lines of the next
    /// cell out of the reader's cache that its last message left there, so that the next needn't wait.
    #[inline]
    pub(super) fn prepare_next(&mut self, ring: &Ring, inline: usize) {
        self.lines[(self.published % CELLS) as usize] = further_lines(inline) as u8;
        // In a full ring the peer has yet to read those lines.
        if self.is_below(ring, CELLS) {
            let cell = std::ptr::from_ref(ring.cell(self.next())).cast::<u8>();
            for line in 0..1 + usize::from(self.lines[(self.next() % CELLS) as usize]) {
                prefetch_to_write(cell.wrapping_add(line * LINE));
            }
        }
    }

    /// Starts taking the next flag's line back from a reader that polls it. Between far cores that
    /// takes longer than the way from a receive to the next send, which it hides. While a message
    /// of several lines was written, the reader would only take it again.
    #[inline(always)]
    pub(super) fn reclaim_flag(&self, ring: &Ring) {
        if self.lines[(self.published % CELLS) as usize] == 0 {
            prefetch_to_write(std::ptr::from_ref(ring.cell(self.next())).cast());
        }
    }
}

/// The peer's place in a ring.
#[derive(Default)]
pub(super) struct Reader {
    released: u32,
    /// The cells whose last message took one line beyond the flag's, a bit each. The next is likely
    /// to be the same. To poll a longer one's lines would slow its writer.
    two_lined: u32,
}

impl Reader {
    pub(super) fn after(released: u32) -> Self {
        Self { released, two_lined: 0 }
    }

    #[inline]
    pub(super) fn next(&self) -> u32 {
        self.released.wrapping_add(1)
    }

    /// The next message, if it belongs to `lease`.
    #[inline]
    pub(super) fn peek(&self, ring: &Ring, lease: u32) -> Option<Header> {
        let cell = ring.cell(self.next());
        if self.two_lined & 1 << (self.next() % CELLS) != 0 {
            // Both lines then come at once, and not the second after the flag has been seen.
            prefetch_to_read(std::ptr::from_ref(cell).cast::<u8>().wrapping_add(LINE));
        }
        // Acquires the header and the message's bytes.
        let published = cell.number.load(Acquire) == self.next() && ring.lease() & !1 == lease;
        // SAFETY: the writer leaves a published cell alone until we release it.
        published.then(|| unsafe {
            let descriptor = cell.descriptor.with(|place| place.read());
            Header { descriptor, envelope: cell.envelope.with(|place| place.read()) }
        })
    }

    /// Notes that the next message has `inline` bytes in its cell.
    #[inline]
    pub(super) fn note_length(&mut self, inline: usize) {
        let cell = self.next() % CELLS;
        self.two_lined =
            self.two_lined & !(1 << cell) | u32::from(further_lines(inline) == 1) << cell;
    }

    #[inline]
    pub(super) fn release(&mut self, ring: &Ring) {
        self.released = self.next();
        // Publishes that we have finished with the message's bytes.
        ring.released.0.store(self.released, Release);
    }
}

#[cfg(all(test, loom))]
mod loom_models;
