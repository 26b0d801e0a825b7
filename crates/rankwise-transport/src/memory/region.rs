//! The handle of registered memory, and the ways to get one.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::Pod;
use rankwise_platform::Span;

use super::backing::{Backing, Owner};
use super::{Claim, Descriptor, Registry, Rights};
use crate::{Endpoint, Error, Result};

/// Registered memory that peers may reach through [`OneSided`](crate::OneSided).
///
/// They may do so at any moment, so it gives copies and never slices. A copy that races with a put
/// gets a mixture of old and new bytes.
///
/// Dropping it makes its descriptor stale. The registration and the memory last until the peers
/// have dropped their imports too.
pub struct Region<'memory, T> {
    pub(crate) claim: Arc<Claim>,
    len: usize,
    memory: PhantomData<&'memory mut [T]>,
}

impl Endpoint {
    /// Allocates a region of `len` zeroed elements. Peers on this host reach it with plain loads
    /// and stores.
    pub fn alloc_region<T: Pod>(&self, len: usize, rights: Rights) -> Result<Region<'static, T>> {
        Region::whole(self.registry(), self.heap().backing::<T>(len)?, len, rights)
    }

    /// Makes a region of a vector. [`Region::into_vec`] gives it back.
    pub fn region_from_vec<T: Pod + Send + Sync>(
        &self,
        elements: Vec<T>,
        rights: Rights,
    ) -> Result<Region<'static, T>> {
        let len = elements.len();
        Region::whole(self.registry(), Arc::new(Backing::of_vec(elements)), len, rights)
    }

    /// Lends `elements` to `work` as a region, and then waits until no peer imports it.
    ///
    /// Whatever happens, no peer can change the elements once this has returned. If the time limit
    /// passes first, the error names the peers that held on, and they lose all access to this rank.
    pub fn with_region<T: Pod, R>(
        &self,
        elements: &mut [T],
        rights: Rights,
        work: impl FnOnce(Region<'_, T>) -> R,
    ) -> Result<R> {
        let (registry, len) = (self.registry(), elements.len());
        let scope = Scope::new(registry, Span::of_mut(elements));
        let outcome = work(Region::whole(registry, scope.backing.clone(), len, rights)?);
        registry.exports.drain(&scope.backing, self.options().timeout).map(|()| outcome)
    }

    /// Keeps `elements` registered during `work`, so that over RDMA large messages and one-sided
    /// accesses go straight from and into them. A peer that is sent one may read them until then.
    pub fn with_registered<T: Pod, R>(
        &self,
        elements: &mut [T],
        work: impl FnOnce(&mut [T]) -> R,
    ) -> Result<R> {
        let scope = Scope::new(self.registry(), Span::of_mut(elements));
        // SAFETY: the span is the backing, and peers can't change it.
        let _hold =
            unsafe { self.registry().register(&scope.backing, scope.backing.span, Rights::Read)? };
        Ok(work(elements))
    }

    /// The number of registrations that buffers, regions, imports and operations keep alive.
    #[doc(hidden)]
    pub fn registrations(&self) -> usize {
        self.registry().len()
    }
}

/// Takes lent memory back, on return and on unwinding.
struct Scope<'a> {
    registry: &'a Registry,
    backing: Arc<Backing>,
}

impl<'a> Scope<'a> {
    fn new(registry: &'a Registry, span: Span) -> Self {
        Self { registry, backing: Arc::new(Backing::lent(span)) }
    }
}

impl Drop for Scope<'_> {
    fn drop(&mut self) {
        if !self.registry.is_inherited() {
            self.registry.revoke(&self.backing);
        }
    }
}

impl<T: Pod> Region<'_, T> {
    fn whole(
        registry: &Arc<Registry>,
        backing: Arc<Backing>,
        len: usize,
        rights: Rights,
    ) -> Result<Self> {
        let range = 0..backing.span.len;
        // SAFETY: each caller has given up the memory, for good or until its scope is revoked.
        let claim = unsafe { Claim::new(registry, backing, range, rights)? };
        Ok(Self { claim, len, memory: PhantomData })
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Fills `elements` from `offset` on.
    pub fn read(&self, offset: usize, elements: &mut [T]) -> Result<()> {
        let start = locate::<T>(offset, elements.len(), self.len)?;
        // SAFETY: the elements are borrowed, and fit.
        unsafe { self.claim.read(start, Span::of_mut(elements)) };
        Ok(())
    }

    /// Stores `elements` from `offset` on.
    pub fn write(&self, offset: usize, elements: &[T]) -> Result<()> {
        let start = locate::<T>(offset, elements.len(), self.len)?;
        // SAFETY: the elements are borrowed, and fit.
        unsafe { self.claim.write(start, Span::of(elements)) };
        Ok(())
    }

    /// Registers `len` elements from `offset` on as a further region of the same memory.
    ///
    /// It shares any registration that encloses it and has the same rights; a local one shares
    /// any that encloses it. Otherwise it gets its own.
    pub fn slice(&self, offset: usize, len: usize, rights: Rights) -> Result<Self> {
        let start = self.claim.range.start + locate::<T>(offset, len, self.len)?;
        let (registry, backing) = (&self.claim.hold.registry, self.claim.backing.clone());
        // SAFETY: no reference covers a region's backing.
        let claim =
            unsafe { Claim::new(registry, backing, start..start + len * size_of::<T>(), rights)? };
        Ok(Self { claim, len, memory: PhantomData })
    }

    /// What a peer needs in order to [import](crate::OneSided::import) it. It is always the same.
    pub fn export(&self) -> Descriptor {
        self.claim.hold.registry.exports.export(&self.claim)
    }

    /// How many imports of it `peer` holds.
    pub fn imports(&self, peer: usize) -> usize {
        let exports = &self.claim.hold.registry.exports;
        self.claim.number.get().map_or(0, |&number| exports.count(number, peer))
    }
}

impl<T: Pod> Region<'static, T> {
    /// Drops the handle, and gives the elements. If it was the last user of a registered vector,
    /// this is that vector. Otherwise it is a copy.
    pub fn into_vec(self) -> Vec<T> {
        let (backing, range, len) =
            (self.claim.backing.clone(), self.claim.range.clone(), self.len);
        let is_whole = range.len() == backing.span.len;
        drop(self);
        let backing = match Arc::try_unwrap(backing) {
            Ok(Backing { owner: Owner::Vec(elements), .. }) if is_whole && size_of::<T>() > 0 => {
                return *elements.downcast().expect("a region keeps the type of its vector");
            }
            Ok(backing) => Arc::new(backing),
            Err(shared) => shared,
        };
        let mut copy = vec![T::zeroed(); len];
        let (from, to) = (backing.span.skip(range.start), Span::of_mut(&mut copy));
        // SAFETY: the backing of a `'static` region owns its memory, and the range lies in it.
        unsafe { super::copy_racy(from.ptr, to.ptr, to.len) };
        copy
    }
}

impl<T> Drop for Region<'_, T> {
    fn drop(&mut self) {
        let registry = &self.claim.hold.registry;
        if let Some(&number) = self.claim.number.get().filter(|_| !registry.is_inherited()) {
            registry.exports.close(number);
        }
    }
}

impl<T> fmt::Debug for Region<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Region({} elements, open to {})", self.len, self.claim.rights)
    }
}

/// The byte at which `len` elements from `offset` start, if they lie within `limit` elements.
pub(crate) fn locate<T>(offset: usize, len: usize, limit: usize) -> Result<usize> {
    match offset.checked_add(len) {
        Some(end) if end <= limit => Ok(offset * size_of::<T>()),
        _ => Err(Error::OutOfBounds { offset, len, limit }),
    }
}
