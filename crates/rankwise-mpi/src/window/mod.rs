//! Windows. Each is two of `rankwise`'s on a private communicator: the program's memory, and a few
//! words for its locks.
//!
//! Every access has done with the origin's buffer when it returns, so only puts can be under way.

mod access;
mod cache;
mod control;
mod direct;
mod dynamic;
mod epoch;

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use rankwise::Window;
use rankwise::raw::window::{self, Memory};

pub(crate) use self::access::{Accumulation, Local, Place};
use self::control::Control;
use self::dynamic::Attachments;
use self::epoch::Epochs;
use crate::abi::*;
use crate::attribute::{Attributes, Name};
use crate::comm::Comm;
use crate::errhandler::Errhandler;
use crate::error::{Error, Outcome};
use crate::handle::{Handle, Object, object};
use crate::pointer::memory;

pub(crate) struct Win {
    data: Window<u8>,
    control: Control,
    pub(crate) comm: Comm,
    parts: Vec<Part>,
    epochs: Epochs,
    attachments: Option<Attachments>,
    /// The address of this rank's part.
    pub(crate) base: usize,
    pub(crate) flavor: c_int,
    pub(crate) errhandler: Mutex<Arc<Errhandler>>,
    pub(crate) attributes: Attributes,
    pub(crate) name: Name,
}

object!(Win, "window", WIN_NULL, ERR_WIN, cache::find);

/// One rank's memory.
pub(crate) struct Part {
    /// Where it lies: in whose part of the data, and from which byte.
    holder: usize,
    start: usize,
    pub(crate) len: usize,
    /// The bytes by which displacements count.
    pub(crate) unit: usize,
    /// Where it lies in this process, once that is known, and else 0.
    address: AtomicUsize,
}

#[derive(Clone, Copy)]
pub(crate) enum Flavor {
    /// Of the memory at this address.
    Created(usize),
    Allocated,
    /// With all parts end to end, unless they may lie `apart`.
    Shared {
        apart: bool,
    },
    Dynamic,
}

impl Win {
    /// All ranks of `parent` call it. `own` is the length and the unit of this one's part.
    pub(crate) fn open(parent: &Comm, flavor: Flavor, own: Outcome<[usize; 2]>) -> Outcome<Self> {
        let comm = parent.intra()?.private_twin()?;
        let link = comm.link()?;
        let is_shared = matches!(flavor, Flavor::Shared { .. });
        let is_on_one_host = link.topology().hosts().len() == 1;
        ensure!(is_on_one_host || !is_shared, ERR_RMA_SHARED, "its ranks are on several hosts");
        let mut all = vec![comm.agree(own)?; link.size()];
        link.all_gather_in_place(&mut all)?;

        let is_joined = matches!(flavor, Flavor::Shared { apart: false });
        let mut total = 0usize;
        let place = |(rank, [len, unit]): (usize, [usize; 2])| {
            let (holder, start) = if is_joined { (0, total) } else { (rank, 0) };
            total = total.saturating_add(len);
            Part { holder, start, len, unit, address: AtomicUsize::new(0) }
        };
        let parts = Vec::from_iter(all.into_iter().enumerate().map(place));
        let len = parts[comm.rank].len;
        let (memory, code) = match flavor {
            Flavor::Created(base) => (Memory::Lent(memory(base, len)), WIN_FLAVOR_CREATE),
            Flavor::Allocated => (Memory::Allocated(len), WIN_FLAVOR_ALLOCATE),
            Flavor::Shared { apart: true } => (Memory::Allocated(len), WIN_FLAVOR_SHARED),
            Flavor::Shared { apart: false } => {
                (Memory::Allocated(if comm.rank == 0 { total } else { 0 }), WIN_FLAVOR_SHARED)
            }
            Flavor::Dynamic => (Memory::AddressSpace, WIN_FLAVOR_DYNAMIC),
        };
        let lacks_memory = |error: rankwise::Error| match error {
            rankwise::Error::Window { .. } => Error::new(ERR_NO_MEM, error),
            other => other.into(),
        };
        let mut win = Self {
            // SAFETY: MPI requires that the program keeps its memory until it frees the window.
            data: unsafe { window::open(link, memory) }.map_err(lacks_memory)?,
            control: Control::open(link)?,
            epochs: Epochs::new(parts.len()),
            attachments: matches!(flavor, Flavor::Dynamic).then(|| Attachments::new(parts.len())),
            comm,
            parts,
            base: 0,
            flavor: code,
            errhandler: Mutex::new(Errhandler::initial()),
            attributes: Attributes::default(),
            name: Name::default(),
        };
        let base = match flavor {
            Flavor::Created(base) => Ok(base),
            Flavor::Dynamic => Ok(0),
            Flavor::Allocated | Flavor::Shared { .. } => win.find_base(),
        };
        win.base = if is_shared { win.comm.agree(base)? } else { base? };
        Ok(win)
    }

    fn find_base(&self) -> Outcome<usize> {
        let found = self.address_of(self.comm.rank)?.or((self.own().len == 0).then_some(0));
        found.ok_or_else(|| Error::new(ERR_RMA_SHARED, "its ranks talk by a network"))
    }

    /// Gives it a handle.
    pub(crate) fn register(self) -> Handle<Self> {
        let win = Arc::new(self);
        let handle = Handle::of(win.clone());
        cache::add(handle.number(), win);
        handle
    }

    /// Ends the handle, and once all ranks have come, the window.
    pub(crate) fn free(handle: Handle<Self>) -> Outcome {
        cache::remove(handle.number());
        let win = Self::table().remove(handle.number()).and_then(Arc::into_inner);
        let win = win.ok_or_else(|| Error::new(ERR_WIN, "another thread is using the window"))?;
        let link = win.comm.link()?;
        window::close(win.data, link)?;
        win.control.close(link)
    }

    /// Drops those that the program has not freed.
    pub(crate) fn end_all() {
        cache::clear();
        Self::table().drain();
    }

    pub(crate) fn own(&self) -> &Part {
        &self.parts[self.comm.rank]
    }

    pub(crate) fn parts(&self) -> &[Part] {
        &self.parts
    }

    /// Where `rank`'s part lies in this process, if it does.
    pub(crate) fn address_of(&self, rank: usize) -> Outcome<Option<usize>> {
        let part = &self.parts[rank];
        let memory = window::mapped(&self.data, part.holder)?;
        let address =
            memory.map(|it| if it.len == 0 { 0 } else { it.ptr.expose_provenance() + part.start });
        part.address.store(address.unwrap_or(0), Relaxed);
        Ok(address)
    }
}
