//! A rank's slices on their way to the file, and the thread that takes them there.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{io, mem};

use parking_lot::{Condvar, Mutex, MutexGuard};
use rankwise_platform::Birthplace;

use super::clock::Clock;
use super::ledger::{self, Entry};
use super::slice::{Row, Slice, What};
use super::writer::{Batch, Writer};

/// With this many slices the thread is woken early.
const ENOUGH: usize = 1 << 12;
/// Beyond this many, slices are only counted. A call never waits for the disk.
const MOST_KEPT: usize = 1 << 17;
/// The slices under way that a batch shows.
const MOST_OPEN: usize = 256;
/// How long a fault and the last drop wait for the file's lock, which a frozen rank may hold.
const PATIENCE_IN_FAULT: Duration = Duration::from_millis(400);
const PATIENCE_AT_END: Duration = Duration::from_secs(2);

/// Names a slice that is under way. Those of calls sort first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key {
    is_free: bool,
    id: u64,
}

/// All of a rank's communicators share it. Dropping it writes what is left.
pub(super) struct Recorder {
    pub(super) clock: Clock,
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
    birthplace: Birthplace,
}

struct Shared {
    notes: Mutex<Notes>,
    due: Condvar,
    /// Locked before `notes`.
    writer: Mutex<Writer>,
    clock: Clock,
}

#[derive(Default)]
struct Notes {
    batch: Batch,
    open: BTreeMap<Key, Slice>,
    slices: u64,
    /// Which seats are taken.
    seats: Vec<bool>,
    ending: bool,
}

impl Recorder {
    pub(super) fn start(writer: Writer, clock: Clock, size: usize) -> io::Result<Self> {
        let (notes, due) = Default::default();
        let shared = Arc::new(Shared { notes, due, writer: Mutex::new(writer), clock });
        let served = shared.clone();
        let thread = thread::Builder::new().name("rankwise trace".into());
        let thread = Some(thread.spawn(move || served.serve(ledger::period(size)))?);
        Ok(Self { clock, shared, thread, birthplace: Birthplace::here() })
    }

    /// Whether this is a forked child, in which the locks may be held for good.
    pub(super) fn is_inherited(&self) -> bool {
        self.birthplace.is_inherited()
    }

    /// The lowest that is free, so that subgroups which come and go share their rows.
    pub(super) fn take_seat(&self) -> usize {
        let seats = &mut self.shared.notes.lock().seats;
        let seat = seats.iter().position(|taken| !taken).unwrap_or(seats.len());
        seats.resize(seats.len().max(seat + 1), true);
        seats[seat] = true;
        seat
    }

    pub(super) fn leave_seat(&self, seat: usize) {
        // The first stays the whole job's.
        if seat > 0 && !self.is_inherited() {
            self.shared.notes.lock().seats[seat] = false;
        }
    }

    pub(super) fn begin(&self, row: Row, start: u64, what: What) -> Key {
        let mut notes = self.shared.notes.lock();
        if let What::Call(call) = &what
            && notes.batch.entries.len() < MOST_KEPT
        {
            let entry = Entry { group: call.group.clone(), call: call.call, time: start };
            notes.batch.entries.push(entry);
        }
        let key = Key { is_free: row == Row::Free, id: notes.slices };
        notes.slices += 1;
        notes.open.insert(key, Slice { id: key.id, row, start, end: None, what });
        key
    }

    pub(super) fn amend(&self, key: Key, change: impl FnOnce(&mut What)) {
        if let Some(slice) = self.shared.notes.lock().open.get_mut(&key) {
            change(&mut slice.what);
        }
    }

    pub(super) fn end(&self, key: Key, end: u64, change: impl FnOnce(&mut What)) {
        let mut notes = self.shared.notes.lock();
        if let Some(mut slice) = notes.open.remove(&key) {
            change(&mut slice.what);
            self.keep(&mut notes.batch, Slice { end: Some(end), ..slice });
        }
    }

    /// A step or a fault, which is over and needs no id.
    pub(super) fn add(&self, row: Row, start: u64, end: u64, what: What) {
        let slice = Slice { id: 0, row, start, end: Some(end), what };
        self.keep(&mut self.shared.notes.lock().batch, slice);
    }

    fn keep(&self, batch: &mut Batch, slice: Slice) {
        // The room beyond is for failures.
        if batch.over.len() >= MOST_KEPT + if slice.has_failed() { ENOUGH } else { 0 } {
            return batch.lost += 1;
        }
        batch.over.push(slice);
        if batch.over.len() == ENOUGH {
            self.shared.due.notify_one();
        }
    }

    pub(super) fn save_now(&self) {
        self.shared.save(PATIENCE_IN_FAULT);
    }
}

impl Shared {
    fn serve(&self, period: Duration) {
        let mut notes = self.notes.lock();
        while !notes.ending {
            self.due.wait_for(&mut notes, period);
            while !notes.ending
                && MutexGuard::unlocked(&mut notes, || self.save(PATIENCE_IN_FAULT / 2))
                && notes.batch.over.len() >= ENOUGH
            {}
        }
    }

    /// Returns whether all that was noted has been dealt with.
    fn save(&self, patience: Duration) -> bool {
        let deadline = Instant::now() + patience;
        let Some(mut writer) = self.writer.try_lock_until(deadline) else { return false };
        let take = || {
            let mut notes = self.notes.lock();
            let open = notes.open.values().take(MOST_OPEN).cloned().collect();
            Batch { open, time: self.clock.now(), ..mem::take(&mut notes.batch) }
        };
        let is_saved = writer.save(take, deadline);
        // Or the thread could keep a fault out.
        MutexGuard::unlock_fair(writer);
        is_saved
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if self.is_inherited() {
            return mem::forget((thread, self.shared.clone()));
        }
        self.shared.notes.lock().ending = true;
        self.shared.due.notify_one();
        thread.map(JoinHandle::join);
        if !self.shared.save(PATIENCE_AT_END) {
            tracing::warn!("the trace lacks this rank's last calls, since its file stayed locked");
        }
    }
}
