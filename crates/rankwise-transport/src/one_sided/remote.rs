//! An imported region.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;

use bytemuck::Pod;
use rankwise_platform::Span;

use super::attachment::Attachment;
use super::status::Status;
use crate::direct::{Access, Direction};
use crate::error::{Error, Result};
use crate::memory::{Import, Refusal, locate};
use crate::rights::Rights;

/// A region that this rank has [imported](super::OneSided::import). Offsets count elements.
///
/// Its accesses take effect in the order made. One that is out of bounds, or that the
/// owner doesn't allow, is an error and changes nothing. Where accesses of different ranks race,
/// each byte comes from one of them.
pub struct Remote<T> {
    owner: usize,
    len: usize,
    rights: Rights,
    side: Side,
    elements: PhantomData<fn(T) -> T>,
}

/// One access of a [batch](Remote::batch).
#[derive(Debug)]
#[non_exhaustive]
pub enum Transfer<'a, T> {
    /// Stores these elements, from this offset on.
    Put(usize, &'a [T]),
    /// Fills these elements, from this offset on.
    Get(usize, &'a mut [T]),
}

enum Side {
    Own(Import, Arc<Status>),
    Peer(Attachment),
}

impl<T: Pod> Remote<T> {
    pub(super) fn own(rank: usize, import: Import, status: Arc<Status>) -> Self {
        Self::new(rank, import.span().len, import.rights, Side::Own(import, status))
    }

    pub(super) fn of_peer(attachment: Attachment) -> Self {
        Self::new(attachment.owner(), attachment.bytes, attachment.rights, Side::Peer(attachment))
    }

    fn new(owner: usize, bytes: usize, rights: Rights, side: Side) -> Self {
        const { assert!(size_of::<T>() > 0) };
        Self { owner, len: bytes / size_of::<T>(), rights, side, elements: PhantomData }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Stores `elements` from `offset` on. It may return before they have arrived.
    pub fn put(&self, offset: usize, elements: &[T]) -> Result<()> {
        self.batch(&mut [Transfer::Put(offset, elements)])
    }

    /// Fills `elements` from `offset` on.
    pub fn get(&self, offset: usize, elements: &mut [T]) -> Result<()> {
        self.batch(&mut [Transfer::Get(offset, elements)])
    }

    /// A [`put`](Self::put) that ends one [`wait`](super::OneSided::wait) of the owner, once it
    /// has arrived.
    pub fn put_notify(&self, offset: usize, elements: &[T]) -> Result<()> {
        self.put(offset, elements)?;
        match &self.side {
            Side::Own(import, status) => {
                status.notify_own(import, self.owner);
                Ok(())
            }
            Side::Peer(attachment) => attachment.notify(),
        }
    }

    /// Makes the accesses in order, without waiting for one before it starts the next. If any is
    /// out of bounds or not allowed, none is made.
    pub fn batch(&self, transfers: &mut [Transfer<T>]) -> Result<()> {
        let accesses = transfers.iter_mut().map(|transfer| self.access(transfer));
        let accesses = accesses.collect::<Result<smallvec::SmallVec<[_; 8]>>>()?;
        // SAFETY: each is within the region, and `transfers` borrows its local bytes.
        unsafe { self.perform(&accesses) }
    }

    /// Waits until all of this rank's puts to the owner are in its memory.
    #[inline(always)]
    pub fn flush(&self) -> Result<()> {
        // Plain stores may still be on their way out of this core.
        fence(SeqCst);
        match &self.side {
            Side::Own(..) => Ok(()),
            Side::Peer(attachment) => attachment.flush(),
        }
    }

    /// Runs `work` while no one else does so for a region of the owner's [`OneSided`](super::OneSided).
    /// All accesses that it makes to this region then take effect at once, as far as those others can
    /// tell. It must be short, and must not call this again.
    #[inline(always)]
    pub fn exclusively<R>(&self, work: impl FnOnce() -> Result<R>) -> Result<R> {
        self.check_rights(Rights::ReadWrite)?;
        let held = match &self.side {
            Side::Own(_, status) => status.lock.hold(self.owner, || Ok(()))?,
            Side::Peer(attachment) => match attachment.hold_if_mapped()? {
                Some(held) => held,
                None => return attachment.exclusively(work),
            },
        };
        let result = work();
        drop(held);
        result
    }

    /// Where it lies in this process, if it does. That of a peer stays there until this is dropped.
    #[inline]
    pub fn mapped(&self) -> Option<Span> {
        match &self.side {
            Side::Own(import, _) => Some(import.span()),
            Side::Peer(attachment) => attachment.mapped(),
        }
    }

    /// A [`batch`](Self::batch) on pointers.
    ///
    /// # Safety
    /// The local bytes are readable, and for gets writable and unused.
    #[inline]
    pub unsafe fn batch_raw(&self, accesses: &[Access]) -> Result<()> {
        for access in accesses {
            self.check_rights(access.direction.rights())?;
            self.check_bytes(access.offset, access.local.len)?;
        }
        // SAFETY: each is within the region, and the caller vouches for its local bytes.
        unsafe { self.perform(accesses) }
    }

    /// The bytes of `len` elements from `offset` on, if it has those.
    pub fn bytes_of(&self, offset: usize, len: usize) -> Result<Range<usize>> {
        locate::<T>(offset, len, self.len).map(|start| start..start + len * size_of::<T>())
    }

    /// Fails unless it has `len` bytes from `offset` on.
    #[inline]
    pub fn check_bytes(&self, offset: usize, len: usize) -> Result<()> {
        locate::<u8>(offset, len, self.len * size_of::<T>()).map(drop)
    }

    fn access(&self, transfer: &mut Transfer<T>) -> Result<Access> {
        let (direction, offset, len, local) = match transfer {
            Transfer::Put(at, from) => (Direction::Put, at, from.len(), Span::of(from)),
            Transfer::Get(at, to) => (Direction::Get, at, to.len(), Span::of_mut(to)),
        };
        self.check_rights(direction.rights())?;
        Ok(Access { direction, local, offset: locate::<T>(*offset, len, self.len)? })
    }

    #[inline]
    fn check_rights(&self, wanted: Rights) -> Result<()> {
        if self.rights.allow(wanted) {
            return Ok(());
        }
        Err(Error::Forbidden { peer: self.owner, wanted, granted: self.rights })
    }

    /// # Safety
    /// The accesses lie within the region. Their local bytes are readable, and for gets writable
    /// and unused.
    #[inline]
    unsafe fn perform(&self, accesses: &[Access]) -> Result<()> {
        // SAFETY: the caller vouches for both ends of each copy.
        unsafe {
            match &self.side {
                Side::Own(import, _) => {
                    let is_alive = accesses.iter().all(|access| match access.direction {
                        Direction::Put => import.write(access.offset, access.local),
                        Direction::Get => import.read(access.offset, access.local),
                    });
                    if is_alive { Ok(()) } else { Err(Refusal::Stale.by(self.owner)) }
                }
                Side::Peer(attachment) => attachment.perform(accesses),
            }
        }
    }
}

impl<T> fmt::Debug for Remote<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Remote({} elements of rank {}, open to {})", self.len, self.owner, self.rights)
    }
}
