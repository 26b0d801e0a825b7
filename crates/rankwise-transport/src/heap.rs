//! Buffers that peers on the host read in place.
//!
//! All of a rank's buffers lie in one sparse file, which each peer gets when a channel opens. So
//! allocating tells no one, and a message names a buffer by its offset alone.

use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, Range};
use std::sync::{Arc, OnceLock};
use std::{fmt, io, process, slice};

use bytemuck::Pod;
use parking_lot::Mutex;
use rankwise_platform::{Access, Mapping, SharedFile, Span, host};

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

    fn allocate(&self, bytes: usize) -> io::Result<(*mut u8, Range<usize>)> {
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
        let mapping = match self.mapping.get() {
            Some(mapping) => mapping,
            None => {
                let mapping = self.file.map(self.file.size(), Access::Write)?;
                self.mapping.get_or_init(|| mapping)
            }
        };
        let range = free.take(bytes.max(1).next_multiple_of(GRAIN)).ok_or_else(too_large)?;
        drop(free);
        self.file.commit(range.clone()).inspect_err(|_| self.release(range.clone()))?;
        Ok((mapping.base().wrapping_add(range.start), range))
    }

    fn release(&self, range: Range<usize>) {
        // A range that wasn't zeroed stays taken: the next buffer would inherit its bytes.
        if process::id() == self.owner && self.file.discard(range.clone()).is_ok() {
            self.free.lock().give(range);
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

/// A slice that peers on the host read in place, with no copy. So are its sub-slices.
///
/// It takes whole pages, and may outlive its endpoint. A forked child sees the same memory, not a
/// copy of it.
pub struct SharedBuffer<T> {
    heap: Arc<Heap>,
    range: Range<usize>,
    ptr: *mut T,
    len: usize,
    elements: PhantomData<T>,
}

// SAFETY: the buffer owns its elements as a `Box<[T]>` does.
unsafe impl<T: Send> Send for SharedBuffer<T> {}
// SAFETY: as for `Send`.
unsafe impl<T: Sync> Sync for SharedBuffer<T> {}

impl<T: Pod> SharedBuffer<T> {
    pub(crate) fn new(heap: &Arc<Heap>, len: usize) -> io::Result<Self> {
        const { assert!(align_of::<T>() <= GRAIN) };
        let (ptr, range) = heap.allocate(len.saturating_mul(size_of::<T>()))?;
        Ok(Self { heap: heap.clone(), range, ptr: ptr.cast(), len, elements: PhantomData })
    }
}

impl<T> Deref for SharedBuffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the range is ours and mapped, peers map it read-only, and any bytes are a `Pod`.
        unsafe { slice::from_raw_parts(self.ptr, self.len) }
    }
}

impl<T> DerefMut for SharedBuffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as for `deref`, and `&mut self` excludes other references.
        unsafe { slice::from_raw_parts_mut(self.ptr, self.len) }
    }
}

impl<T> Drop for SharedBuffer<T> {
    fn drop(&mut self) {
        self.heap.release(self.range.clone());
    }
}

impl<T: fmt::Debug> fmt::Debug for SharedBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.deref().fmt(f)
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
    fn reused_memory_is_zero_again() {
        let heap = Arc::new(Heap::new().unwrap());
        let mut first = SharedBuffer::<u32>::new(&heap, 5000).unwrap();
        first.fill(7);
        let address = first.as_ptr();
        drop(first);
        let second = SharedBuffer::<u32>::new(&heap, 5000).unwrap();
        assert_eq!(second.as_ptr(), address);
        assert!(second.iter().all(|&element| element == 0));
    }

    #[test]
    fn more_than_the_host_has_is_an_error() {
        let heap = Arc::new(Heap::new().unwrap());
        let refused = SharedBuffer::<u64>::new(&heap, usize::MAX).unwrap_err();
        assert_eq!(refused.kind(), io::ErrorKind::OutOfMemory);
    }
}
