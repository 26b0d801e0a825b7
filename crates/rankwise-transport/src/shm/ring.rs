//! The protocol of one direction of a channel: who may touch which cell, and who wakes whom.
//!
//! Messages are numbered from 1, and message n uses cell n mod [`CELLS`]. Zeroed memory is an empty
//! ring. Numbers wrap, which is harmless since the two ends are never more than a ring apart.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use super::sync::{AtomicU32, UnsafeCell, fence};
use crate::Envelope;

/// Messages that may be under way.
pub(super) const CELLS: u32 = if cfg!(loom) { 2 } else { 16 };
const LINE: usize = 64;
/// Bytes that share a line with the flag.
const TINY: usize = 32;
/// Bytes that fit in a cell.
pub(crate) const INLINE: usize = 2048;

/// Two cache lines, since processors fetch them in pairs.
#[derive(Default)]
#[repr(C, align(128))]
struct Apart<T>(T);

#[derive(Clone, Copy, Default)]
#[repr(C, packed(4))]
pub(super) struct Header {
    /// The length and the way of travel.
    pub(super) descriptor: u32,
    pub(super) envelope: Envelope,
}

#[repr(C, align(128))]
struct Cell {
    number: AtomicU32,
    header: UnsafeCell<Header>,
    bytes: UnsafeCell<[u8; TINY + INLINE]>,
}

#[cfg(not(loom))]
const _: () = assert!(std::mem::offset_of!(Cell, bytes) + TINY == LINE);

/// Flags that seldom change, so that both ends keep the line in their caches.
#[derive(Default)]
struct Flags {
    /// The ring's owner is about to sleep, and wants to hear of any change to either ring.
    owner_asleep: AtomicU32,
    /// The owner has taken back what it lent, and will send and release no more.
    withdrawn: AtomicU32,
    /// The reader is able to read the owner's private memory.
    reader_pulls: AtomicU32,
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

    /// Where message `number` keeps `len` bytes in its cell.
    #[inline]
    pub(super) fn inline(&self, number: u32, len: usize) -> *mut u8 {
        let offset = if len <= TINY { 0 } else { TINY };
        self.cell(number).bytes.with_mut(|bytes| bytes.cast::<u8>().wrapping_add(offset))
    }

    /// Starts taking the lines of message `number` out of the reader's cache, where its last use
    /// left them, so that writing `len` bytes there won't have to wait for that.
    #[inline]
    pub(super) fn claim(&self, number: u32, len: usize) {
        let cell = std::ptr::from_ref(self.cell(number)).cast::<u8>();
        let bytes = if len <= TINY { LINE } else { LINE + len };
        (0..bytes).step_by(LINE).for_each(|at| prefetch_to_write(cell.wrapping_add(at)));
    }

    /// The owner says that it will sleep unless its next look at both rings finds work.
    pub(super) fn announce_sleep(&self) {
        self.flags.0.owner_asleep.store(1, Relaxed);
        // Pairs with `must_wake`: either the peer sees the flag, or we see what the peer did.
        fence(SeqCst);
    }

    pub(super) fn announce_awake(&self) {
        self.flags.0.owner_asleep.store(0, Relaxed);
    }

    /// The peer asks, after it has published or released a message, whether to ring for the owner.
    #[inline]
    pub(super) fn must_wake(&self) -> bool {
        fence(SeqCst);
        let asleep = &self.flags.0.owner_asleep;
        asleep.load(Relaxed) != 0 && asleep.compare_exchange(1, 0, Relaxed, Relaxed).is_ok()
    }

    /// The owner takes back its loans. It may change their bytes afterwards.
    pub(super) fn withdraw(&self) {
        // Publishes the messages sent before, which the peer may still take.
        self.flags.0.withdrawn.store(1, Release);
        // Pairs with `is_withdrawn`: a reader that saw changed bytes also sees the flag.
        fence(Release);
    }

    /// The reader asks, after it has read a loan, whether the bytes may have changed.
    pub(super) fn is_withdrawn(&self) -> bool {
        fence(Acquire);
        self.flags.0.withdrawn.load(Acquire) != 0
    }

    pub(super) fn allow_pulls(&self) {
        self.flags.0.reader_pulls.store(1, Relaxed);
    }

    pub(super) fn allows_pulls(&self) -> bool {
        self.flags.0.reader_pulls.load(Relaxed) != 0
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
}

/// The owner's place in a ring.
#[derive(Default)]
pub(super) struct Writer {
    published: u32,
    /// The last value seen of the reader's counter. Its line is fetched only when this won't do.
    released: u32,
}

impl Writer {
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

    /// Reads the reader's counter now. Returns whether it has moved.
    #[inline]
    pub(super) fn refresh(&mut self, ring: &Ring) -> bool {
        // Acquires the end of the reader's use of the released messages' bytes.
        let released = ring.released.0.load(Acquire);
        std::mem::replace(&mut self.released, released) != released
    }

    /// # Safety
    /// Fewer than [`CELLS`] messages are under way.
    #[inline]
    pub(super) unsafe fn publish(&mut self, ring: &Ring, header: Header) {
        self.published = self.next();
        let cell = ring.cell(self.published);
        // SAFETY: the reader has released the cell, and looks at it only once it has its number.
        cell.header.with_mut(|place| unsafe { place.write(header) });
        // Publishes the header and the message's bytes.
        cell.number.store(self.published, Release);
    }
}

/// The peer's place in a ring.
#[derive(Default)]
pub(super) struct Reader {
    released: u32,
}

impl Reader {
    #[inline]
    pub(super) fn next(&self) -> u32 {
        self.released.wrapping_add(1)
    }

    #[inline]
    pub(super) fn peek(&self, ring: &Ring) -> Option<Header> {
        let cell = ring.cell(self.next());
        // Acquires the header and the message's bytes.
        let published = cell.number.load(Acquire) == self.next();
        // SAFETY: the writer leaves a published cell alone until we release it.
        published.then(|| cell.header.with(|header| unsafe { header.read() }))
    }

    #[inline]
    pub(super) fn release(&mut self, ring: &Ring) {
        self.released = self.next();
        // Publishes that we have finished with the message's bytes.
        ring.released.0.store(self.released, Release);
    }
}

#[cfg(all(test, loom))]
mod loom_models {
    use loom::sync::{Arc, Notify};
    use loom::thread;

    use super::*;

    // SAFETY: that the protocol guards the cells is what the models check.
    unsafe impl Sync for Ring {}

    fn empty_ring() -> Arc<Ring> {
        let cells = std::array::from_fn(|_| Cell {
            number: AtomicU32::new(0),
            header: UnsafeCell::default(),
            bytes: UnsafeCell::new([0; TINY + INLINE]),
        });
        Arc::new(Ring { released: Apart::default(), flags: Apart::default(), cells })
    }

    /// One end of a channel, as `ShmChannel` and `Lane` drive it.
    struct End {
        own: Arc<Ring>,
        peers: Arc<Ring>,
        bell: Arc<Notify>,
        peers_bell: Arc<Notify>,
    }

    impl End {
        fn pair() -> [Self; 2] {
            let rings = [empty_ring(), empty_ring()];
            let bells = [Arc::new(Notify::new()), Arc::new(Notify::new())];
            [0, 1].map(|end| Self {
                own: rings[end].clone(),
                peers: rings[1 - end].clone(),
                bell: bells[end].clone(),
                peers_bell: bells[1 - end].clone(),
            })
        }

        /// A lost wake-up leaves this asleep for good, which loom reports as a deadlock.
        fn wait_for<T>(&self, mut attempt: impl FnMut() -> Option<T>) -> T {
            let mut found = attempt();
            loop {
                if let Some(value) = found {
                    return value;
                }
                self.own.announce_sleep();
                found = attempt();
                if found.is_none() {
                    self.bell.wait();
                }
                self.own.announce_awake();
            }
        }

        fn wake_peer(&self) {
            if self.peers.must_wake() {
                self.peers_bell.notify();
            }
        }
    }

    #[test]
    fn messages_cross_a_full_ring_in_order_and_no_sleeper_is_forgotten() {
        let mut model = loom::model::Builder::new();
        model.preemption_bound = Some(3);
        model.check(|| {
            let [sender, receiver] = End::pair();
            let sending = thread::spawn(move || {
                let (ring, mut writer) = (&sender.own, Writer::default());
                for descriptor in 1..=CELLS + 1 {
                    sender.wait_for(|| writer.is_below(ring, CELLS).then_some(()));
                    // SAFETY: the ring has room.
                    unsafe {
                        ring.inline(writer.next(), 1).write(descriptor as u8);
                        writer.publish(ring, Header { descriptor, ..Header::default() });
                    }
                    sender.wake_peer();
                }
            });
            let (ring, mut reader) = (&receiver.peers, Reader::default());
            for expected in 1..=CELLS + 1 {
                let Header { descriptor, .. } = receiver.wait_for(|| reader.peek(ring));
                // SAFETY: the message is published and not released.
                let byte = unsafe { ring.inline(reader.next(), 1).read() };
                assert_eq!((descriptor, byte), (expected, expected as u8));
                reader.release(ring);
                receiver.wake_peer();
            }
            sending.join().unwrap();
        });
    }

    #[test]
    fn a_reader_that_saw_a_changed_loan_learns_that_it_was_withdrawn() {
        loom::model(|| {
            let (ring, loan) = (empty_ring(), Arc::new(AtomicU32::new(0)));
            let owner = thread::spawn({
                let (ring, loan) = (ring.clone(), loan.clone());
                move || {
                    ring.withdraw();
                    loan.store(1, Relaxed);
                }
            });
            let changed = loan.load(Relaxed) == 1;
            assert!(!changed || ring.is_withdrawn());
            owner.join().unwrap();
        });
    }
}
