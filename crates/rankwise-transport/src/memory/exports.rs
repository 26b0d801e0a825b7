//! Which extents peers may import, and which they have.

use std::collections::HashMap;
use std::ops::Deref;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Weak};
use std::task::Waker;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use parking_lot::{Condvar, Mutex};
use rankwise_platform::ForkGuard;

use super::backing::Backing;
use super::extent::Extent;
use crate::error::{Error, Result};

/// Names a [`Region`](crate::Region) to a peer. It is plain bytes, to be sent in any way, and holds
/// no address or key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Descriptor {
    /// Random, and the same for all of an endpoint's regions.
    pub(crate) token: u64,
    /// Counted from 1, and never used twice.
    pub(crate) number: u64,
}

pub(crate) struct Exports {
    token: u64,
    table: ForkGuard<Mutex<Table>>,
    released: Condvar,
}

#[derive(Default)]
struct Table {
    by_number: HashMap<u64, Export>,
    made: u64,
    servers: Vec<Weak<Evictions>>,
}

struct Export {
    extent: Weak<Extent>,
    /// The address of the extent's backing.
    backing: usize,
    /// A peer's rank, once for each of its imports.
    importers: Vec<usize>,
    /// Its handle is gone or its scope is ending, so it takes no new imports, and ends with the last.
    closing: bool,
}

/// Tells a server that a scope has ended while some peer still imports it.
pub(crate) struct Evictions {
    happened: AtomicBool,
    waker: Waker,
}

impl Evictions {
    /// Whether one has happened since the last call.
    pub(crate) fn take(&self) -> bool {
        // Acquires the end of the scope.
        self.happened.swap(false, Acquire)
    }
}

/// One import by one peer. It keeps the extent, and so its registration and its memory.
pub(crate) struct Import {
    exports: Arc<Exports>,
    extent: Arc<Extent>,
    number: u64,
    peer: usize,
}

/// Why a descriptor can't be imported.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    Foreign,
    Stale,
}

impl Refusal {
    pub(crate) fn by(self, owner: usize) -> Error {
        match self {
            Self::Foreign => Error::ForeignDescriptor { peer: owner },
            Self::Stale => Error::StaleDescriptor { peer: owner },
        }
    }
}

impl Exports {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let token =
            getrandom::u64().map_err(|cause| Error::system("draw a token")(cause.into()))?;
        Ok(Arc::new(Self { token, table: ForkGuard::default(), released: Condvar::new() }))
    }

    pub(super) fn export(&self, extent: &Arc<Extent>) -> Descriptor {
        let number = *extent.number.get_or_init(|| {
            let backing = Arc::as_ptr(&extent.backing).addr();
            let extent = Arc::downgrade(extent);
            let table = &mut *self.table.lock();
            table.made += 1;
            let export = Export { extent, backing, importers: Vec::new(), closing: false };
            table.by_number.insert(table.made, export);
            table.made
        });
        Descriptor { token: self.token, number }
    }

    pub(crate) fn import(
        self: &Arc<Self>,
        Descriptor { token, number }: Descriptor,
        peer: usize,
    ) -> std::result::Result<Import, Refusal> {
        let mut table = self.table.lock();
        if token != self.token || !(1..=table.made).contains(&number) {
            return Err(Refusal::Foreign);
        }
        let export = table.by_number.get_mut(&number).filter(|export| !export.closing);
        let export = export.ok_or(Refusal::Stale)?;
        let extent = export.extent.upgrade().ok_or(Refusal::Stale)?;
        export.importers.push(peer);
        Ok(Import { exports: self.clone(), extent, number, peer })
    }

    /// Makes the descriptor stale. Its imports stay good.
    pub(super) fn close(&self, number: u64) {
        self.update(number, |export| export.closing = true);
    }

    /// Changes an export, and forgets it if nothing can use it any more. A forked child does neither.
    fn update(&self, number: u64, change: impl FnOnce(&mut Export)) {
        if self.is_inherited() {
            return;
        }
        let mut table = self.table.lock();
        let Some(export) = table.by_number.get_mut(&number) else { return };
        change(export);
        if export.closing && export.importers.is_empty() {
            table.by_number.remove(&number);
        }
        self.released.notify_all();
    }

    pub(super) fn is_inherited(&self) -> bool {
        self.table.is_inherited()
    }

    /// How often `peer` has imported the export `number`.
    pub(super) fn count(&self, number: u64, peer: usize) -> usize {
        let table = self.table.lock();
        let importers = table.by_number.get(&number).into_iter().flat_map(|it| &it.importers);
        importers.filter(|&&importer| importer == peer).count()
    }

    /// Has `waker` woken at each eviction.
    pub(crate) fn watch_evictions(&self, waker: Waker) -> Arc<Evictions> {
        let evictions = Arc::new(Evictions { happened: AtomicBool::new(false), waker });
        let servers = &mut self.table.lock().servers;
        servers.retain(|server| server.strong_count() > 0);
        servers.push(Arc::downgrade(&evictions));
        evictions
    }

    /// Has the servers cut off the peers that still import `backing`, which is no longer alive.
    pub(super) fn evict(&self, backing: &Arc<Backing>) {
        let mut table = self.table.lock();
        if !table.close(backing).is_empty() {
            for server in table.servers.iter().filter_map(Weak::upgrade) {
                server.happened.store(true, Release);
                server.waker.wake_by_ref();
            }
        }
    }

    /// Refuses new imports of `backing`, and waits for the present ones to end.
    pub(super) fn drain(&self, backing: &Arc<Backing>, limit: Duration) -> Result<()> {
        let mut table = self.table.lock();
        self.released.wait_while_for(&mut table, |table| !table.close(backing).is_empty(), limit);
        match table.close(backing) {
            peers if peers.is_empty() => Ok(()),
            peers => Err(Error::Timeout { peers, after: limit }),
        }
    }
}

impl Table {
    /// Refuses new imports of `backing`, and gives the peers that still have some.
    fn close(&mut self, backing: &Arc<Backing>) -> Vec<usize> {
        let own = |export: &&mut Export| export.backing == Arc::as_ptr(backing).addr();
        let mut peers = Vec::new();
        for export in self.by_number.values_mut().filter(own) {
            export.closing = true;
            peers.extend(&export.importers);
        }
        peers.sort_unstable();
        peers.dedup();
        peers
    }
}

impl Deref for Import {
    type Target = Extent;

    fn deref(&self) -> &Extent {
        &self.extent
    }
}

impl Drop for Import {
    fn drop(&mut self) {
        self.exports.update(self.number, |export| {
            if let Some(place) = export.importers.iter().position(|&peer| peer == self.peer) {
                export.importers.swap_remove(place);
            }
        });
    }
}
