//! The memory that peers on the host reach in place.
//!
//! All of it lies in one sparse file, which each peer gets when a channel opens. So allocating
//! tells no one, and a message names a buffer by its offset alone.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use parking_lot::{RwLock, RwLockWriteGuard};
use rankwise_platform::{Access, ForkGuard, Mapping, SharedFile, Span, host};

use super::free_list::FreeList;

/// Buffers start and end on multiples of this.
pub(super) const GRAIN: usize = 4096;
/// Small buffers share a mapping of this size, since a process may have only so many.
const LEAST_SEGMENT: usize = 16 << 20;

pub(crate) struct Heap {
    file: SharedFile,
    /// A forked child shares the file, and must not free its parent's buffers.
    space: ForkGuard<RwLock<Space>>,
    /// It changes before the segments do, and no other heap has had it. Until the first, it is 0.
    version: AtomicU64,
}

static VERSIONS: AtomicU64 = AtomicU64::new(1);

/// The addresses of one segment, or all between two.
#[derive(Clone, Copy)]
struct Interval {
    version: u64,
    start: usize,
    end: usize,
    /// Where it starts in the file, if it is a segment.
    offset: Option<usize>,
}

thread_local! {
    /// The one that this thread looked up last, so that a large message takes no lock.
    static LATEST: Cell<Interval> =
        const { Cell::new(Interval { version: 0, start: 0, end: 0, offset: None }) };
}

/// Only the parts of the file that are in use are mapped, since address space may be limited.
#[derive(Default)]
struct Space {
    /// By address.
    segments: BTreeMap<usize, Segment>,
    /// The free addresses of all segments.
    holes: FreeList,
    /// Places in the file.
    unmapped: FreeList,
}

struct Segment {
    mapping: Mapping,
    /// Where it starts in the file.
    offset: usize,
    allocations: usize,
}

impl Heap {
    pub(crate) fn new() -> io::Result<Self> {
        // Twice the machine's memory, so that gaps between buffers don't run it out.
        let size = (2 * host::memory_size()?).min(SharedFile::size_limit()?);
        let mut space = Space::default();
        space.unmapped.give(0..size);
        Ok(Self {
            file: SharedFile::create(c"rankwise-heap", size)?,
            space: ForkGuard::new(RwLock::new(space)),
            version: AtomicU64::new(0),
        })
    }

    pub(crate) fn file(&self) -> &SharedFile {
        &self.file
    }

    /// Where `span` starts in the file, if it lies in the heap.
    #[inline]
    pub(crate) fn offset_of(&self, span: Span) -> Option<usize> {
        let version = self.version.load(Relaxed);
        if version == 0 {
            return None;
        }
        let address = span.ptr.addr();
        let mut interval = LATEST.get();
        if interval.version != version || !(interval.start..interval.end).contains(&address) {
            interval = self.look_up(address);
        }
        // Two buffers that are joined into one span may lie in two segments.
        let offset = interval.offset.filter(|_| span.len <= interval.end - address)?;
        Some(offset + (address - interval.start))
    }

    #[inline(never)]
    fn look_up(&self, address: usize) -> Interval {
        let space = self.space.read();
        let version = self.version.load(Relaxed);
        let interval = match space.segments.range(..=address).next_back() {
            Some((&start, segment)) if address < segment.addresses().end => {
                let end = segment.addresses().end;
                Interval { version, start, end, offset: Some(segment.offset) }
            }
            before => {
                let start = before.map_or(0, |(_, segment)| segment.addresses().end);
                let end = space.segments.range(address..).next().map_or(usize::MAX, |it| *it.0);
                Interval { version, start, end, offset: None }
            }
        };
        LATEST.set(interval);
        interval
    }

    /// A thread that has a buffer has got it after this, so it sees the version.
    fn edit(&self) -> RwLockWriteGuard<'_, Space> {
        let space = self.space.write();
        self.version.store(VERSIONS.fetch_add(1, Relaxed), Relaxed);
        space
    }

    /// Room for as many zeroed bytes.
    pub(crate) fn allocate(self: &Arc<Self>, bytes: usize) -> io::Result<Allocation> {
        if self.space.is_inherited() {
            return Err(io::Error::other("the heap belongs to the process that forked this one"));
        }
        // Asking the cgroups takes longer than making a small buffer.
        let allowance = if bytes >= LEAST_SEGMENT { host::memory_allowance() } else { None };
        if bytes > host::memory_size()? || allowance.is_some_and(|left| bytes as u64 > left) {
            return Err(too_large(bytes));
        }
        let (span, range) = self.edit().take(&self.file, bytes.max(1).next_multiple_of(GRAIN))?;
        let allocation =
            Allocation { heap: self.clone(), span, range, retired: AtomicBool::new(false) };
        self.file.commit(allocation.range.clone()).map(|()| allocation)
    }
}

fn too_large(bytes: usize) -> io::Error {
    io::Error::new(
        io::ErrorKind::OutOfMemory,
        format!("{bytes} bytes is more than this host has left, or its cgroup allows"),
    )
}

impl Space {
    /// Gives the address of `size` bytes, and their place in the file.
    fn take(&mut self, file: &SharedFile, size: usize) -> io::Result<(Span, Range<usize>)> {
        let addresses = match self.holes.take(size) {
            Some(addresses) => addresses,
            None => {
                self.add_segment(file, size)?;
                self.holes.take(size).expect("the new segment has room")
            }
        };
        let segment = segment_at(&mut self.segments, addresses.start);
        segment.allocations += 1;
        let ptr = segment.mapping.base().with_addr(addresses.start);
        Ok((Span { ptr, len: size }, segment.in_file(addresses)))
    }

    fn add_segment(&mut self, file: &SharedFile, least: usize) -> io::Result<()> {
        let roomy = self.unmapped.take(least.max(LEAST_SEGMENT));
        let range = roomy.or_else(|| self.unmapped.take(least)).ok_or_else(|| too_large(least))?;
        let mapping = match file.map_part(range.start, range.len(), Access::Write) {
            Ok(mapping) => mapping,
            Err(cause) => {
                self.unmapped.give(range);
                return Err(cause);
            }
        };
        let segment = Segment { mapping, offset: range.start, allocations: 0 };
        self.holes.give_within(segment.addresses(), segment.addresses());
        self.segments.insert(segment.addresses().start, segment);
        Ok(())
    }

    /// Ends the allocation of `span`.
    fn give(&mut self, span: Span, is_reusable: bool) {
        let start = span.ptr.addr();
        let segment = segment_at(&mut self.segments, start);
        let bounds = segment.addresses();
        if is_reusable {
            self.holes.give_within(start..start + span.len, bounds.clone());
        }
        segment.allocations -= 1;
        if segment.allocations == 0 {
            while let Some(hole) = self.holes.take_within(bounds.clone()) {
                self.unmapped.give(segment.in_file(hole));
            }
            self.segments.remove(&bounds.start);
        }
    }
}

fn segment_at(segments: &mut BTreeMap<usize, Segment>, address: usize) -> &mut Segment {
    segments.range_mut(..=address).next_back().expect("the address is in a segment").1
}

impl Segment {
    fn addresses(&self) -> Range<usize> {
        let base = self.mapping.base().addr();
        base..base + self.mapping.size()
    }

    fn in_file(&self, addresses: Range<usize>) -> Range<usize> {
        let start = self.offset + (addresses.start - self.addresses().start);
        start..start + addresses.len()
    }
}

/// Whole pages of the heap, which go back to it on drop.
pub(crate) struct Allocation {
    heap: Arc<Heap>,
    span: Span,
    range: Range<usize>,
    retired: AtomicBool,
}

impl Allocation {
    pub(crate) fn offset(&self) -> usize {
        self.range.start
    }

    pub(crate) fn ptr(&self) -> *mut u8 {
        self.span.ptr
    }

    /// Its memory will be freed, but its place in the file won't be given out again.
    pub(crate) fn retire(&self) {
        self.retired.store(true, Relaxed);
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if !self.heap.space.is_inherited() {
            // A range that wasn't zeroed stays taken: the next buffer would inherit its bytes.
            let is_zeroed = self.heap.file.discard(self.range.clone()).is_ok();
            self.heap.edit().give(self.span, is_zeroed && !*self.retired.get_mut());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reused_memory_is_zero_again_and_retired_memory_is_not_reused() {
        let heap = Arc::new(Heap::new().unwrap());
        let first = heap.allocate(5000).unwrap();
        // SAFETY: the allocation has that many bytes.
        unsafe { first.ptr().write_bytes(7, 5000) };
        drop(first);
        let second = heap.allocate(5000).unwrap();
        // SAFETY: as above.
        let bytes = unsafe { std::slice::from_raw_parts(second.ptr(), 5000) };
        assert_eq!((second.offset(), bytes), (0, &[0; 5000][..]));
        second.retire();
        drop(second);
        assert_eq!(heap.allocate(5000).unwrap().offset(), 2 * GRAIN);
    }

    #[test]
    fn only_what_is_in_use_is_mapped() {
        let heap = Arc::new(Heap::new().unwrap());
        let mapped = || heap.space.read().segments.values().map(|it| it.mapping.size()).sum();
        let small = [1, 5000].map(|bytes| heap.allocate(bytes).unwrap());
        let large = heap.allocate(LEAST_SEGMENT + GRAIN).unwrap();
        assert_eq!(2 * LEAST_SEGMENT + GRAIN, mapped());
        assert_eq!(heap.offset_of(small[1].span.skip(7)), Some(GRAIN + 7));
        assert_eq!(heap.offset_of(large.span.skip(7)), Some(LEAST_SEGMENT + 7));
        assert_eq!(heap.offset_of(Span { len: large.span.len + 1, ..large.span }), None);
        assert_eq!(heap.offset_of(Span::of(&[0u8])), None);
        drop((small, large));
        assert_eq!(0usize, mapped());
    }

    #[test]
    fn what_a_thread_has_looked_up_holds_for_no_other_heap_and_no_later_segment() {
        let [heap, other] = [(); 2].map(|()| Arc::new(Heap::new().unwrap()));
        let _others = other.allocate(1).unwrap();
        let buffer = heap.allocate(1).unwrap();
        let span = buffer.span;
        assert_eq!(heap.offset_of(span), Some(0));
        assert_eq!(other.offset_of(span), None);
        assert_eq!(heap.offset_of(span), Some(0));
        drop(buffer);
        assert_eq!(heap.offset_of(span), None);
        assert_eq!(heap.offset_of(heap.allocate(1).unwrap().span), Some(0));
    }

    #[test]
    fn more_than_the_host_has_is_an_error() {
        let refused = Arc::new(Heap::new().unwrap()).allocate(usize::MAX).err().unwrap();
        assert_eq!(refused.kind(), io::ErrorKind::OutOfMemory);
    }
}
