//! Where a program enters and drops groups without troubling its monitor.
//!
//! The monitor collects the changes whenever it runs. A group that comes and goes in between costs
//! it nothing, and leaves only a *tombstone*, from which a member that still waits is answered.
//! The monitor holds this lock neither across a system call nor while it walks over the groups.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::entry::Entry;
use super::message::{Destination, GroupId};

/// Half a MiB. They last for the tick within which a member asks, even if a group is dropped every
/// 4 µs.
pub(super) const MOST_TOMBSTONES: usize = 1 << 15;
/// A monitor that ends can't be asked. So it tells of this many drops, of those this recent.
const MOST_UNTOLD: usize = 16;
const RECENTLY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Registry(Mutex<Records>);

#[derive(Default)]
struct Records {
    /// When the monitor last collected.
    now: Duration,
    entered: FxHashMap<GroupId, Arc<Entry>>,
    /// Of the groups that the monitor has collected.
    dropped: Vec<Dropped>,
    /// The latest of those that the other members weren't told of, each with its time.
    untold: VecDeque<(Dropped, Duration)>,
    /// The groups that were dropped last, each with its last call.
    tombstones: VecDeque<(GroupId, u64)>,
    /// The contexts of the subgroups that are being made, and since when.
    expected: FxHashMap<u64, Duration>,
    forming: Vec<Arc<Forming>>,
}

pub(super) struct Dropped {
    pub(super) entry: Arc<Entry>,
    /// The last call that this rank completed.
    pub(super) last: u64,
}

/// A wait for the other members of a subgroup.
pub(super) struct Forming {
    pub(super) parent: GroupId,
    pub(super) tag: u64,
    pub(super) ranks: Arc<[usize]>,
}

pub(super) struct Changes {
    pub(super) entered: FxHashMap<GroupId, Arc<Entry>>,
    pub(super) dropped: Vec<Dropped>,
    /// All that are under way.
    pub(super) forming: Vec<Arc<Forming>>,
}

/// Why the monitor doesn't have a group.
pub(super) enum Missing {
    NotYet,
    /// With its last call, if that is still known.
    Gone(Option<u64>),
}

impl Registry {
    pub(super) fn expect(&self, context: u64) {
        let records = &mut *self.0.lock();
        records.expected.insert(context, records.now);
    }

    pub(super) fn stop_expecting(&self, context: u64) {
        self.0.lock().expected.remove(&context);
    }

    pub(super) fn begin_forming(&self, forming: Arc<Forming>) {
        self.0.lock().forming.push(forming);
    }

    pub(super) fn end_forming(&self, forming: &Arc<Forming>) {
        self.0.lock().forming.retain(|it| !Arc::ptr_eq(it, forming));
    }

    pub(super) fn enter(&self, entry: Arc<Entry>) {
        self.0.lock().entered.insert(entry.id, entry);
    }

    /// The monitor makes no use of the subject afterwards.
    pub(super) fn leave(&self, entry: &Arc<Entry>) {
        // It is held until there is a tombstone, which a monitor that finds no subject looks for.
        let mut guard = entry.subject.lock();
        let Some(subject) = guard.take() else { return };
        let last = subject.completed();
        let mut records = self.0.lock();
        records.add_tombstone(entry.id, last);
        match records.entered.remove(&entry.id) {
            Some(entry) => records.keep_untold(Dropped { entry, last }),
            None => records.dropped.push(Dropped { entry: entry.clone(), last }),
        }
        drop(records);
        drop(guard);
    }

    pub(super) fn collect(&self, now: Duration) -> Changes {
        let mut records = self.0.lock();
        records.now = now;
        while records.untold.pop_front_if(|it| it.1 + RECENTLY < now).is_some() {}
        Changes {
            entered: mem::take(&mut records.entered),
            dropped: mem::take(&mut records.dropped),
            forming: records.forming.clone(),
        }
    }

    pub(super) fn keep_untold(&self, dropped: Dropped) {
        self.0.lock().keep_untold(dropped);
    }

    pub(super) fn take_untold(&self) -> impl Iterator<Item = Dropped> + use<> {
        mem::take(&mut self.0.lock().untold).into_iter().map(|it| it.0)
    }

    pub(super) fn look_up(&self, Destination { group, context }: Destination) -> Missing {
        let records = self.0.lock();
        if records.entered.contains_key(&group)
            || context.is_some_and(|it| records.expected.contains_key(&it))
        {
            return Missing::NotYet;
        }
        Missing::Gone(records.tombstones.iter().rfind(|it| it.0 == group).map(|it| it.1))
    }

    /// Whether a subgroup that is still being made may have existed at `time` on other ranks.
    pub(super) fn expects_since(&self, time: Duration) -> bool {
        self.0.lock().expected.values().any(|&since| since <= time)
    }

    /// The tombstones, and all other records.
    #[cfg(test)]
    pub(super) fn counts(&self) -> (usize, usize) {
        let records = self.0.lock();
        let others = records.entered.len()
            + records.dropped.len()
            + records.untold.len()
            + records.expected.len();
        (records.tombstones.len(), others)
    }
}

impl Records {
    fn add_tombstone(&mut self, group: GroupId, last: u64) {
        if self.tombstones.is_empty() {
            // It never moves, and its pages are touched only as it fills.
            self.tombstones.reserve_exact(MOST_TOMBSTONES);
        } else if self.tombstones.len() == MOST_TOMBSTONES {
            self.tombstones.pop_front();
        }
        self.tombstones.push_back((group, last));
    }

    fn keep_untold(&mut self, dropped: Dropped) {
        if self.untold.len() == MOST_UNTOLD {
            self.untold.pop_front();
        }
        self.untold.push_back((dropped, self.now));
    }
}
