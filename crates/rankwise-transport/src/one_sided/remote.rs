//! An imported region.

use std::marker::PhantomData;
use std::sync::Arc;
use std::{fmt, io};

use bytemuck::Pod;
use rankwise_platform::{self as platform, Mapping, Span};

use super::client::Client;
use super::status::Status;
use super::wire::{Grant, Request};
use crate::counters::Dials;
use crate::direct::{Access, Direction, Reach, Target};
use crate::error::{Error, Result};
use crate::memory::{Descriptor, Import, Refusal, copy_racy, locate};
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
    Peer(Attachment, Way),
}

/// An import at a peer's server, which drop releases.
struct Attachment {
    client: Arc<Client>,
    region: u64,
    dials: Arc<Dials>,
    status: Arc<Status>,
}

enum Way {
    Mapped(Mapping),
    Direct(Target),
    Served,
}

impl<T: Pod> Remote<T> {
    pub(super) fn own(rank: usize, import: Import, status: Arc<Status>) -> Self {
        Self::new(rank, import.span().len, import.rights, Side::Own(import, status))
    }

    pub(super) fn import(
        client: Arc<Client>,
        descriptor: Descriptor,
        status: Arc<Status>,
    ) -> Result<Self> {
        let owner = client.peer;
        let (verdict, grant) = client.with(|connection| connection.import(descriptor))?;
        verdict.map_err(|refusal| refusal.by(owner))?;
        let dials = client.with(|connection| Ok(connection.dials()))?;
        let attachment = Attachment { client, region: descriptor.number, dials, status };
        let rights = Rights::ALL.get(grant.rights as usize).copied().unwrap_or(Rights::Local);
        let way =
            attachment.client.with(|connection| Ok(Way::of(&grant, rights, connection.reach())))?;
        let way = way.map_err(Error::system("map a peer's region"))?;
        Ok(Self::new(owner, grant.bytes as usize, rights, Side::Peer(attachment, way)))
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
            Side::Peer(attachment, _) => {
                attachment.ask(Request::Notify { region: attachment.region })
            }
        }
    }

    /// Makes the accesses in order, without waiting for one before it starts the next. If any is
    /// out of bounds or not allowed, none is made.
    pub fn batch(&self, transfers: &mut [Transfer<T>]) -> Result<()> {
        let accesses = transfers.iter_mut().map(|transfer| self.check(transfer));
        let accesses = accesses.collect::<Result<smallvec::SmallVec<[_; 8]>>>()?;
        // SAFETY: each is within the region, and `transfers` borrows its local bytes.
        unsafe { self.perform(&accesses) }
    }

    /// Waits until all of this rank's puts to the owner are in its memory.
    pub fn flush(&self) -> Result<()> {
        match &self.side {
            Side::Own(..) => Ok(()),
            // A round trip even after plain stores, which tells that the owner is still there.
            Side::Peer(attachment, _) => attachment.ask(Request::Flush),
        }
    }

    fn check(&self, transfer: &mut Transfer<T>) -> Result<Access> {
        let (direction, wanted, offset, len, local) = match transfer {
            Transfer::Put(at, from) => {
                (Direction::Put, Rights::Write, at, from.len(), Span::of(from))
            }
            Transfer::Get(at, to) => (Direction::Get, Rights::Read, at, to.len(), Span::of_mut(to)),
        };
        if !self.rights.allow(wanted) {
            return Err(Error::Forbidden { peer: self.owner, wanted, granted: self.rights });
        }
        Ok(Access { direction, local, offset: locate::<T>(*offset, len, self.len)? })
    }

    /// # Safety
    /// The accesses lie within the region. Their local bytes are readable, and for gets writable
    /// and unused.
    unsafe fn perform(&self, accesses: &[Access]) -> Result<()> {
        let mut accesses = accesses.iter().copied();
        // SAFETY: the caller vouches for both ends of each copy.
        unsafe {
            match &self.side {
                Side::Own(import, _) => {
                    let alive =
                        accesses.all(|Access { direction, local, offset }| match direction {
                            Direction::Put => import.write(offset, local),
                            Direction::Get => import.read(offset, local),
                        });
                    if alive { Ok(()) } else { Err(Refusal::Stale.by(self.owner)) }
                }
                Side::Peer(attachment, Way::Mapped(mapping)) => {
                    attachment.check_owner()?;
                    for Access { direction, local, offset } in
                        accesses.inspect(|it| attachment.count(it))
                    {
                        let theirs = mapping.base().add(offset);
                        match direction {
                            Direction::Put => copy_racy(local.ptr, theirs, local.len),
                            Direction::Get => copy_racy(theirs, local.ptr, local.len),
                        }
                    }
                    Ok(())
                }
                Side::Peer(attachment, Way::Direct(target)) => {
                    // Its key may be gone, and the NIC would fail the link for all lanes.
                    attachment.check_owner()?;
                    attachment.client.with(|connection| {
                        let left = connection.directly(*target, accesses.clone())?;
                        if left.clone().next().is_some() {
                            return connection.through_server(attachment.region, left);
                        }
                        // What the server serves travels as messages, which are counted already.
                        accesses.for_each(|access| attachment.count(&access));
                        Ok(())
                    })
                }
                Side::Peer(attachment, Way::Served) => attachment
                    .client
                    .with(|connection| connection.through_server(attachment.region, accesses)),
            }
        }
    }
}

impl<T> fmt::Debug for Remote<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Remote({} elements of rank {}, open to {})", self.len, self.owner, self.rights)
    }
}

impl Way {
    fn of(grant: &Grant, rights: Rights, reach: Reach) -> io::Result<Self> {
        Ok(match reach {
            _ if grant.place == Grant::NOWHERE => Self::Served,
            Reach::Heap(heap) => {
                let writes = rights.allow(Rights::Write);
                let access = if writes { platform::Access::Write } else { platform::Access::Read };
                Self::Mapped(heap.map_part(grant.place as usize, grant.bytes as usize, access)?)
            }
            Reach::Direct(_) => Self::Direct(Target { address: grant.place, key: grant.key }),
            Reach::Messages => Self::Served,
        })
    }
}

impl Attachment {
    fn check_owner(&self) -> Result<()> {
        let Client { peer, ref endpoint, .. } = *self.client;
        if self.status.is_gone(peer) {
            return Err(Error::Lost { peer: endpoint.name_of(peer), was_reset: false });
        }
        Ok(())
    }

    fn count(&self, access: &Access) {
        match access.direction {
            Direction::Put => self.dials.put.count_shared(access.local.len),
            Direction::Get => self.dials.got.count_shared(access.local.len),
        }
    }

    fn ask(&self, request: Request) -> Result<()> {
        self.client.with(|connection| connection.ask(request))
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        if !self.client.endpoint.is_inherited() {
            // If the channel has failed, the owner has ended the import already.
            let _ = self.ask(Request::Release { region: self.region });
        }
    }
}
