//! The memory that peers on the host reach in place.
//!
//! All of it lies in one sparse file, which each peer gets when a channel opens. So allocating
//! tells no one, and a message names a buffer by its offset alone.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::{io, process};

use parking_lot::Mutex;
use rankwise_platform::{Access, Mapping, SharedFile, Span, host};

use super::backing::Backing;
use crate::{Error, Result};

/// Buffers start and end on multiples of this.
const GRAIN: usize = 4096;

pub(crate) struct Heap {
    file: SharedFile,
    /// Made on first use, since it takes much address space.
    mapping: OnceLock<Mapping>,
    free: Mutex<FreeList>,
    /// A forked child shares the file, and must not free its parent's buffers.
    owner: u32,
}

impl Heap {
    pub(crate) fn new() -> io::Result<Self> {
        // Twice the machine's memory, so that gaps between buffers don't run it out.
        let size = (2 * host::memory_size()?).min(SharedFile::size_limit()?);
        Ok(Self {
            file: SharedFile::create(c"rankwise-heap", size)?,
            mapping: OnceLock::new(),
            free: Mutex::new(FreeList(BTreeMap::from([(0, size)]))),
            owner: process::id(),
        })
    }

    pub(crate) fn file(&self) -> &SharedFile {
        &self.file
    }

    /// Where `span` starts in the file, if it lies in the heap.
    #[inline]
    pub(crate) fn offset_of(&self, span: Span) -> Option<usize> {
        let mapping = self.mapping.get()?;
        let offset = span.ptr.addr().wrapping_sub(mapping.base().addr());
        (offset < mapping.size()).then_some(offset)
    }

    /// Room for `len` zeroed elements.
    pub(super) fn backing<T>(self: &Arc<Self>, len: usize) -> Result<Arc<Backing>> {
        const { assert!(align_of::<T>() <= GRAIN) };
        let bytes = len.saturating_mul(size_of::<T>());
        let allocation = self.allocate(bytes).map_err(Error::system("allocate shared memory"))?;
        Ok(Arc::new(Backing::in_heap(allocation, bytes)))
    }

    fn allocate(self: &Arc<Self>, bytes: usize) -> io::Result<Allocation> {
        if process::id() != self.owner {
            return Err(io::Error::other("the heap belongs to the process that forked this one"));
        }
        let too_large = || {
            let cause = format!("{bytes} bytes is more than this host has left");
            io::Error::new(io::ErrorKind::OutOfMemory, cause)
        };
        if bytes > host::memory_size()? {
            return Err(too_large());
        }
        let mut free = self.free.lock();
        if self.mapping.get().is_none() {
            let mapping = self.file.map(self.file.size(), Access::Write)?;
            self.mapping.get_or_init(|| mapping);
        }
        let range = free.take(bytes.max(1).next_multiple_of(GRAIN)).ok_or_else(too_large)?;
        drop(free);
        let allocation = Allocation { heap: self.clone(), range, retired: AtomicBool::new(false) };
        self.file.commit(allocation.range.clone()).map(|()| allocation)
    }
}

/// Whole pages of the heap, which go back to it on drop.
pub(super) struct Allocation {
    heap: Arc<Heap>,
    range: Range<usize>,
    retired: AtomicBool,
}

impl Allocation {
    pub(super) fn offset(&self) -> usize {
        self.range.start
    }

    pub(super) fn ptr(&self) -> *mut u8 {
        self.heap
            .mapping
            .get()
            .expect("allocating maps the heap")
            .base()
            .wrapping_add(self.offset())
    }

    /// Its memory will be freed, but its place in the file won't be given out again.
    pub(super) fn retire(&self) {
        self.retired.store(true, Relaxed);
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let (heap, range) = (&self.heap, self.range.clone());
        // A range that wasn't zeroed stays taken: the next buffer would inherit its bytes.
        let zeroed = process::id() == heap.owner && heap.file.discard(range.clone()).is_ok();
        if zeroed && !*self.retired.get_mut() {
            heap.free.lock().give(range);
        }
    }
}

/// The ends of the free ranges, by their starts.
struct FreeList(BTreeMap<usize, usize>);

impl FreeList {
    fn take(&mut self, size: usize) -> Option<Range<usize>> {
        let (&start, &end) = self.0.iter().find(|&(start, end)| end - start >= size)?;
        self.0.remove(&start);
        if start + size < end {
            self.0.insert(start + size, end);
        }
        Some(start..start + size)
    }

    fn give(&mut self, range: Range<usize>) {
        let end = self.0.remove(&range.end).unwrap_or(range.end);
        let before = self.0.range(..range.start).next_back();
        let start = before.filter(|&(_, &end)| end == range.start).map(|(&start, _)| start);
        self.0.insert(start.unwrap_or(range.start), end);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn freed_neighbours_merge() {
        let mut free = FreeList(BTreeMap::from([(0, 30)]));
        let [a, b, c] = [10; 3].map(|size| free.take(size).unwrap());
        assert_eq!(free.take(1), None);
        for range in [a, c, b] {
            free.give(range);
        }
        assert_eq!(free.take(30), Some(0..30));
    }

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
    fn more_than_the_host_has_is_an_error() {
        let refused = Arc::new(Heap::new().unwrap()).allocate(usize::MAX).err().unwrap();
        assert_eq!(refused.kind(), io::ErrorKind::OutOfMemory);
    }
}
