//! The registrations of one endpoint, and their counts.

use std::ops::Range;
use std::process;
use std::sync::Arc;

use parking_lot::Mutex;
use rankwise_platform::Span;

use super::Rights;
use super::backing::Backing;
use super::exports::Exports;
use crate::Result;
use crate::nic::{Keys, Pin, Registrar};

pub(crate) struct Registry {
    registrar: Option<Arc<dyn Registrar>>,
    table: Mutex<Table>,
    pub(crate) exports: Exports,
    /// A forked child must leave the table alone: another thread may have held its lock.
    process: u32,
}

/// Registrations, in the order of their starts.
#[derive(Default)]
struct Table {
    entries: Vec<Registration>,
    made: u64,
}

struct Registration {
    id: u64,
    range: Range<usize>,
    /// The greatest end among this registration and those before it, which bounds a search.
    reach: usize,
    rights: Rights,
    count: usize,
    /// Before the backing, so that the hardware lets go before the memory is freed.
    pin: Option<Box<dyn Pin>>,
    backing: Arc<Backing>,
}

/// Keeps a registration alive, unless its memory was lent to a scope that ends first.
pub(crate) struct Hold {
    pub(super) registry: Arc<Registry>,
    id: u64,
    start: usize,
    pub(crate) keys: Keys,
}

impl Registry {
    pub(crate) fn new(registrar: Option<Arc<dyn Registrar>>) -> Result<Arc<Self>> {
        let (table, exports) = (Mutex::default(), Exports::new()?);
        Ok(Arc::new(Self { registrar, table, exports, process: process::id() }))
    }

    /// The number of registrations.
    pub(crate) fn len(&self) -> usize {
        self.table.lock().entries.len()
    }

    /// Holds a registration that encloses `span` and [allows](Rights::allow) `wanted`.
    #[cfg_attr(not(any(test, feature = "rdma")), expect(dead_code))]
    pub(crate) fn find(self: &Arc<Self>, span: Span, wanted: Rights) -> Option<Hold> {
        let mut table = self.table.lock();
        table.enclosing(span, |rights| rights.allow(wanted)).map(|entry| self.hold(entry))
    }

    /// Shares a registration that encloses `span`, or else makes one.
    ///
    /// # Safety
    /// `span` lies in `backing`. While the registration lasts, no reference covers bytes that
    /// `rights` let peers change.
    pub(super) unsafe fn register(
        self: &Arc<Self>,
        backing: &Arc<Backing>,
        span: Span,
        rights: Rights,
    ) -> Result<Hold> {
        let mut table = self.table.lock();
        // A key with wider rights would give peers more than the owner asked for. They never
        // learn the key of a local range.
        if let Some(entry) = table.enclosing(span, |it| it == rights || rights == Rights::Local) {
            return Ok(self.hold(entry));
        }
        let registrar = self.registrar.as_ref().filter(|_| span.len > 0);
        // SAFETY: the entry keeps the backing alive, and a scope revokes its own before it ends.
        let pin = registrar.map(|it| unsafe { it.pin(span, rights) }).transpose()?;
        table.made += 1;
        let (id, range, backing) = (table.made, addresses(span), backing.clone());
        let place = table.entries.partition_point(|entry| entry.range.start <= range.start);
        let entry = Registration { id, range, reach: 0, rights, count: 0, pin, backing };
        table.entries.insert(place, entry);
        table.update_reach(place);
        Ok(self.hold(&mut table.entries[place]))
    }

    /// Ends all use of a scope's memory, whatever handles were leaked and whoever still imports it.
    pub(super) fn revoke(&self, backing: &Arc<Backing>) {
        *backing.alive.write() = false;
        self.exports.evict(backing);
        let mut table = self.table.lock();
        table.entries.retain(|entry| !Arc::ptr_eq(&entry.backing, backing));
        table.update_reach(0);
    }

    pub(crate) fn is_inherited(&self) -> bool {
        self.process != process::id()
    }

    fn hold(self: &Arc<Self>, entry: &mut Registration) -> Hold {
        entry.count += 1;
        let keys = entry.pin.as_ref().map_or_else(Keys::default, |pin| pin.keys());
        Hold { registry: self.clone(), id: entry.id, start: entry.range.start, keys }
    }
}

impl Table {
    /// A registration that starts nearer may end too soon, so this looks back as far as any reaches.
    fn enclosing(
        &mut self,
        span: Span,
        suits: impl Fn(Rights) -> bool,
    ) -> Option<&mut Registration> {
        let wanted = addresses(span);
        let before = self.entries.partition_point(|entry| entry.range.start <= wanted.start);
        self.entries[..before]
            .iter_mut()
            .rev()
            .take_while(|entry| entry.reach >= wanted.end)
            // An empty range may lie on the edge of a stranger's memory, and so belongs to none.
            .find(|entry| entry.range.end >= wanted.end && span.len > 0 && suits(entry.rights))
    }

    fn update_reach(&mut self, from: usize) {
        let mut reach = from.checked_sub(1).map_or(0, |before| self.entries[before].reach);
        for entry in &mut self.entries[from..] {
            reach = reach.max(entry.range.end);
            entry.reach = reach;
        }
    }

    /// Lowers a count, and gives the registration if that was the last hold.
    fn release(&mut self, id: u64, start: usize) -> Option<Registration> {
        let first = self.entries.partition_point(|entry| entry.range.start < start);
        let place = first + self.entries[first..].iter().position(|entry| entry.id == id)?;
        self.entries[place].count -= 1;
        let ended = (self.entries[place].count == 0).then(|| self.entries.remove(place))?;
        self.update_reach(place);
        Some(ended)
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if !self.registry.is_inherited() {
            // The pin ends under the lock, or a scope could end while its memory is still pinned.
            let mut table = self.registry.table.lock();
            drop(table.release(self.id, self.start));
        }
    }
}

fn addresses(span: Span) -> Range<usize> {
    span.ptr.addr()..span.ptr.addr() + span.len
}
