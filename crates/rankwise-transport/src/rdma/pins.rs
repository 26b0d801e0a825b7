//! Registrations of callers' memory, which follow a link to another device.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rankwise_platform::Span;
use rankwise_platform::verbs::{Device, MemoryRegion};
use rustc_hash::FxHashMap;

use super::budget::Budget;
use crate::registrar::{Keys, Pin};
use crate::rights::Rights;

/// A registration that counts against the budget.
#[derive(Debug)]
pub(super) struct Counted {
    pub(super) region: MemoryRegion,
    pub(super) bytes: usize,
    pub(super) budget: Arc<Budget>,
}

/// What is registered with a rank's own port, by its local key there.
#[derive(Clone, Debug, Default)]
pub(super) struct Pins(Arc<Mutex<FxHashMap<u32, Entry>>>);

#[derive(Debug)]
struct Entry {
    span: Span,
    rights: Rights,
    /// Its registration with each other device that it was wanted on, unless that failed.
    backups: Vec<(Weak<Device>, Option<Counted>)>,
}

/// Ends the registrations with all devices.
pub(super) struct HomePin {
    own: Counted,
    pins: Pins,
}

impl Pins {
    /// # Safety
    /// As for [`Registrar::pin`](crate::registrar::Registrar::pin).
    pub(super) unsafe fn add(&self, span: Span, rights: Rights, own: Counted) -> HomePin {
        self.0.lock().insert(own.region.lkey(), Entry { span, rights, backups: Vec::new() });
        HomePin { own, pins: self.clone() }
    }

    /// The keys on `device` of the memory that has `keys` at home. The first time, `pin` registers it
    /// there. That registration ends with the one at home.
    pub(super) fn keys_on(
        &self,
        device: &Arc<Device>,
        keys: Keys,
        pin: impl FnOnce(Span, Rights) -> Option<Counted>,
    ) -> Option<Keys> {
        let mut entries = self.0.lock();
        let Entry { span, rights, backups } = entries.get_mut(&keys.local)?;
        let known = backups.iter().position(|it| it.0.as_ptr() == Arc::as_ptr(device));
        let place = known.unwrap_or_else(|| {
            backups.push((Arc::downgrade(device), pin(*span, *rights)));
            backups.len() - 1
        });
        backups[place].1.as_ref().map(|counted| keys_of(&counted.region))
    }

    /// Ends the registrations with a device that nothing uses any more.
    pub(super) fn forget(&self, device: &Arc<Device>) {
        for entry in self.0.lock().values_mut() {
            entry.backups.retain(|it| it.0.as_ptr() != Arc::as_ptr(device));
        }
    }
}

pub(super) fn keys_of(region: &MemoryRegion) -> Keys {
    Keys { local: region.lkey(), remote: region.rkey() }
}

impl Pin for HomePin {
    fn keys(&self) -> Keys {
        keys_of(&self.own.region)
    }
}

impl Drop for HomePin {
    fn drop(&mut self) {
        self.pins.0.lock().remove(&self.own.region.lkey());
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.budget.give(self.bytes);
    }
}
