use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::{fmt, slice};

use bytemuck::Pod;

use super::backing::Backing;
use super::heap::Heap;
use super::registry::{Hold, Registry};
use crate::error::Result;
use crate::rights::Rights;

/// A slice that peers read in place, with no copy: on this host through a mapping, and on others
/// by RDMA. So are its sub-slices.
///
/// It takes whole pages, and may outlive its endpoint. A forked child sees the same memory, not a
/// copy of it.
pub struct SharedBuffer<T> {
    _hold: Option<Hold>,
    _backing: Arc<Backing>,
    ptr: *mut T,
    len: usize,
    elements: PhantomData<T>,
}

// SAFETY: the buffer owns its elements as a `Box<[T]>` does.
unsafe impl<T: Send> Send for SharedBuffer<T> {}
// SAFETY: as for `Send`.
unsafe impl<T: Sync> Sync for SharedBuffer<T> {}

impl<T: Pod> SharedBuffer<T> {
    pub(crate) fn new(heap: &Arc<Heap>, registry: &Arc<Registry>, len: usize) -> Result<Self> {
        let backing = Arc::new(Backing::in_heap::<T>(heap, len)?);
        // SAFETY: the span is the backing, and peers can't change it.
        let hold = unsafe { registry.register(&backing, backing.span, Rights::Read) };
        if let Err(cause) = &hold {
            tracing::warn!("a buffer isn't zero-copy: {cause}");
        }
        let ptr = backing.span.ptr.cast();
        Ok(Self { _hold: hold.ok(), _backing: backing, ptr, len, elements: PhantomData })
    }
}

impl<T> Deref for SharedBuffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the range is ours and mapped, peers only read it, and any bytes are a `Pod`.
        unsafe { slice::from_raw_parts(self.ptr, self.len) }
    }
}

impl<T> DerefMut for SharedBuffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as for `deref`, and `&mut self` excludes other references.
        unsafe { slice::from_raw_parts_mut(self.ptr, self.len) }
    }
}

impl<T: fmt::Debug> fmt::Debug for SharedBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.deref().fmt(f)
    }
}
