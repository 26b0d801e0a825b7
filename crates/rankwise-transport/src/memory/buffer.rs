use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::{fmt, slice};

use bytemuck::Pod;

use super::backing::Backing;
use super::{Hold, Rights};
use crate::{Endpoint, Result};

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

impl Endpoint {
    /// Allocates `len` zeroed elements that peers read in place. It is a local call.
    ///
    /// If the NIC refuses to register them, that is logged and they travel as copies over RDMA.
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<SharedBuffer<T>> {
        let backing = self.heap().backing::<T>(len)?;
        // SAFETY: the span is the backing, and peers can't change it.
        let hold = unsafe { self.registry().register(&backing, backing.span, Rights::Read) };
        let _hold =
            hold.inspect_err(|cause| tracing::warn!("a buffer isn't zero-copy: {cause}")).ok();
        let ptr = backing.span.ptr.cast();
        Ok(SharedBuffer { _hold, _backing: backing, ptr, len, elements: PhantomData })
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
