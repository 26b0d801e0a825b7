//! An open device, and the memory that is registered with it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use super::context::{Context, DeviceList};
use super::event::Event;
use super::library::refused;
use super::owned::{Owned, set_nonblocking};
use super::sys;
use super::sysfs;
use crate::Span;

/// The PCI vendor of Azure's MANA.
const MICROSOFT: u32 = 0x1414;
/// What Soft-RoCE gives as its vendor.
const SOFT_ROCE: u32 = 0xff_ffff;

/// An open device with one protection domain, so each of its keys works on each of its queue pairs.
///
/// Its descriptor is readable while [`next_event`](Self::next_event) has something.
#[derive(Debug)]
pub struct Device {
    name: String,
    /// MANA grants any inline size, and then ignores the flag and reads by the key.
    pub(super) can_inline: bool,
    pub(super) limits: sys::ibv_device_attr,
    pub(super) domain: Owned<sys::ibv_pd>,
    pub(super) context: Context,
}

impl Device {
    /// Opens one of the [`devices`](super::devices).
    pub fn open(name: &str) -> io::Result<Arc<Self>> {
        let list = DeviceList::get()?;
        let listed = list.iter().find(|device| device.name() == name).ok_or_else(|| {
            io::Error::new(io::ErrorKind::NotFound, format!("ibv_get_device_list: no `{name}`"))
        })?;
        let context = listed.open()?;
        let library = context.library;
        library.check_fork_safety()?;
        set_nonblocking(context.as_fd())?;
        let limits = context.limits()?;
        // SAFETY: the context is open, and outlives the new domain.
        let domain = unsafe {
            let make = || (library.ibv_alloc_pd)(context.as_ptr());
            Owned::new("ibv_alloc_pd", make, library.ibv_dealloc_pd)
        }?;
        // Its first drivers leave the vendor out, and udev may rename a device.
        let is_mana = limits.vendor_id == MICROSOFT
            || name.starts_with("mana")
            || sysfs::attribute(listed.folder(), "device/vendor")
                == Some(format!("{MICROSOFT:#x}"));
        Ok(Arc::new(Self { name: name.to_owned(), can_inline: !is_mana, limits, domain, context }))
    }

    /// Whether a read that has brought nothing can complete as a success. Then only the success of a
    /// later request shows that a read's bytes are there.
    ///
    /// Soft-RoCE does this when its responder could not send a packet, as when a queue of the network
    /// is full. The next has the wrong opcode, and the requester fails the queue pair but not the read.
    pub fn misreports_reads(&self) -> bool {
        self.limits.vendor_id == SOFT_ROCE || self.name.starts_with("rxe")
    }

    /// The name by which it was opened.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether the link of `port` is up now.
    pub fn is_active(&self, port: u8) -> bool {
        self.context.port(port).is_ok_and(|port| port.state == sys::IBV_PORT_ACTIVE)
    }

    /// Takes the oldest event, if there is one. Never blocks. Each event goes to one caller only.
    pub fn next_event(&self) -> io::Result<Option<Event>> {
        Event::take(&self.context)
    }

    /// Pins `span` and lets the device read and write it. Peers that know the key get `rights`.
    ///
    /// The span must not be empty, and its pages must be writable. `OutOfMemory` most often means
    /// that the [`memlock_limit`](crate::host::memlock_limit) is reached.
    ///
    /// # Safety
    /// The bytes stay mapped until the region is dropped. Meanwhile peers may use their rights at
    /// any moment, so no reference may cover bytes that they could be changing.
    pub unsafe fn register(
        self: &Arc<Self>,
        span: Span,
        rights: RemoteAccess,
        order: WriteOrder,
    ) -> io::Result<MemoryRegion> {
        // Drivers differ on this, and some go by the address.
        if span.len == 0 {
            return Err(refused("ibv_reg_mr", "the range is empty"));
        }
        let library = self.context.library;
        let domain = self.domain.as_ptr();
        let flags = rights.flags() | sys::IBV_ACCESS_LOCAL_WRITE;
        // SAFETY: the caller vouches for the bytes, and the new region keeps the domain alive.
        unsafe {
            let make = || match library.ibv_reg_mr_iova2 {
                Some(register) if order == WriteOrder::Relaxed => {
                    let address = span.ptr.addr() as u64;
                    register(
                        domain,
                        span.ptr.cast(),
                        span.len,
                        address,
                        flags | sys::IBV_ACCESS_RELAXED_ORDERING,
                    )
                }
                _ => (library.ibv_reg_mr)(domain, span.ptr.cast(), span.len, flags as _),
            };
            let owned = Owned::new("ibv_reg_mr", make, library.ibv_dereg_mr)?;
            let raw = owned.as_ptr();
            let _device = self.clone();
            Ok(MemoryRegion { lkey: (*raw).lkey, rkey: (*raw).rkey, _raw: owned, _device })
        }
    }
}

impl AsFd for Device {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.context.as_fd()
    }
}

/// The order in which a device's writes reach a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WriteOrder {
    /// That of the requests.
    Strict,
    /// Any, which is far quicker on some hosts. A completion still shows that all earlier writes
    /// have landed. Where the system lacks this, the order is strict.
    Relaxed,
}

/// What peers may do to a region. The default is nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RemoteAccess {
    /// They may read it.
    pub read: bool,
    /// They may write it.
    pub write: bool,
}

impl RemoteAccess {
    pub(super) fn flags(self) -> u32 {
        let flag = |wanted, flag| if wanted { flag } else { 0 };
        flag(self.read, sys::IBV_ACCESS_REMOTE_READ)
            | flag(self.write, sys::IBV_ACCESS_REMOTE_WRITE)
    }
}

/// Registered memory, which requests name by its address in this process. Drop ends the
/// registration, and a device may then give the same keys to another.
#[derive(Debug)]
pub struct MemoryRegion {
    lkey: u32,
    rkey: u32,
    _raw: Owned<sys::ibv_mr>,
    _device: Arc<Device>,
}

impl MemoryRegion {
    /// The key for this process's requests.
    #[inline]
    pub fn lkey(&self) -> u32 {
        self.lkey
    }

    /// The key for peers' requests.
    #[inline]
    pub fn rkey(&self) -> u32 {
        self.rkey
    }
}
