//! A rank's slices on their way to the file, and the machine that takes them there.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use rankwise_platform::ForkGuard;
use rankwise_transport::progress::{Backlog, Completions, Machine, Task, Worker};

use super::clock::Clock;
use super::ledger::{self, Entry};
use super::slice::{Row, Slice, What};
use super::writer::{Batch, Writer};

/// With this many slices a batch is taken early.
const ENOUGH: usize = 1 << 12;
/// Beyond this many, slices are only counted. A call never waits for the disk.
const MOST_KEPT: usize = 1 << 17;
/// The slices under way that a batch shows.
const MOST_OPEN: usize = 256;
/// How long a fault and the last drop wait for the file's lock, which a frozen rank may hold.
const TIMEOUT_IN_FAULT: Duration = Duration::from_millis(400);
const TIMEOUT_AT_END: Duration = Duration::from_secs(2);
/// The pause before the worker tries a lock again.
const RETRY: Duration = Duration::from_millis(1);

/// Names a slice that is under way. Those of calls sort first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key {
    is_free: bool,
    id: u64,
}

/// All of a rank's communicators share it. Dropping it writes what is left.
pub(super) struct Recorder {
    pub(super) clock: Clock,
    flusher: Task<Flusher>,
    shared: ForkGuard<Arc<Shared>>,
    /// The recorder may outlive the rank's endpoints.
    _worker: Worker,
}

/// Gives the writer its batches and its steps, on the worker.
struct Flusher {
    shared: Arc<Shared>,
    period: Duration,
    next_batch: Instant,
    /// When to try again, if the last step found a lock taken.
    retry: Option<Instant>,
    completions: Completions,
}

struct Shared {
    notes: Mutex<Notes>,
    /// Locked before `notes`. It lies outside the machine, so that a fault's wait for it can end.
    writer: Mutex<Writer>,
    clock: Clock,
}

#[derive(Default)]
struct Notes {
    batch: Batch,
    open: BTreeMap<Key, Slice>,
    slices: u64,
    /// Which slots are taken.
    slots: Vec<bool>,
}

impl Recorder {
    pub(super) fn start(writer: Writer, clock: Clock, size: usize, worker: &Worker) -> Self {
        let shared =
            Arc::new(Shared { notes: Mutex::default(), writer: Mutex::new(writer), clock });
        let period = ledger::period(size);
        let flusher = Flusher {
            shared: shared.clone(),
            period,
            next_batch: Instant::now() + period,
            retry: None,
            completions: Completions::default(),
        };
        let flusher = Task::new(worker.signal(), flusher);
        // Its first poll sets its timer.
        flusher.handle().signal().notify();
        Self { clock, flusher, shared: ForkGuard::new(shared), _worker: worker.clone() }
    }

    /// Whether this is a forked child, in which the locks may be held for good.
    pub(super) fn is_inherited(&self) -> bool {
        self.shared.is_inherited()
    }

    /// The lowest that is free, so that subgroups which come and go share their rows.
    pub(super) fn take_slot(&self) -> usize {
        let slots = &mut self.shared.notes.lock().slots;
        let slot = slots.iter().position(|taken| !taken).unwrap_or(slots.len());
        slots.resize(slots.len().max(slot + 1), true);
        slots[slot] = true;
        slot
    }

    pub(super) fn free_slot(&self, slot: usize) {
        // The first stays the whole job's.
        if slot > 0 && !self.is_inherited() {
            self.shared.notes.lock().slots[slot] = false;
        }
    }

    pub(super) fn begin(&self, row: Row, start: u64, what: What) -> Key {
        let mut notes = self.shared.notes.lock();
        if let What::Call(call) = &what
            && notes.batch.entries.len() < MOST_KEPT
        {
            let entry = Entry { group: call.group.clone(), call: call.call, time: start };
            notes.batch.entries.push_back(entry);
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
            batch.lost += 1;
            return;
        }
        batch.over.push_back(slice);
        if batch.over.len() == ENOUGH {
            self.flusher.handle().signal().notify();
        }
    }

    pub(super) fn save_now(&self) {
        self.shared.save(TIMEOUT_IN_FAULT);
    }
}

impl Machine for Flusher {
    fn poll(&mut self) -> bool {
        let now = Instant::now();
        if self.retry.is_some_and(|retry| now < retry) {
            return false;
        }
        self.retry = Some(now + RETRY);
        let Some(mut writer) = self.shared.writer.try_lock() else { return false };
        if writer.is_idle()
            && (now >= self.next_batch || self.shared.notes.lock().batch.over.len() >= ENOUGH)
        {
            self.next_batch = now + self.period;
            writer.begin(self.shared.take_batch());
        }
        let is_idle = writer.is_idle();
        let moved = !is_idle && writer.step();
        if is_idle || moved {
            self.retry = None;
        }
        // Or the worker could keep a fault out.
        MutexGuard::unlock_fair(writer);
        moved
    }

    /// It never waits for anything but its timer.
    fn backlog(&self) -> Backlog {
        Backlog::None
    }

    fn before_sleep(&mut self) -> Option<Duration> {
        Some(self.retry.unwrap_or(self.next_batch).saturating_duration_since(Instant::now()))
    }

    fn completions(&mut self) -> &mut Completions {
        &mut self.completions
    }
}

impl Shared {
    fn take_batch(&self) -> Batch {
        let mut notes = self.notes.lock();
        let open = notes.open.values().take(MOST_OPEN).cloned().collect();
        Batch { open, time: self.clock.now(), ..mem::take(&mut notes.batch) }
    }

    /// Writes all that was noted, on this thread. Returns `false` if a lock stayed taken.
    fn save(&self, timeout: Duration) -> bool {
        let deadline = Instant::now() + timeout;
        let Some(mut writer) = self.writer.try_lock_until(deadline) else { return false };
        writer.save(|| self.take_batch(), deadline)
    }
}

/// The recorder has dropped its task by now, so this runs on the thread that drops the recorder.
impl Drop for Shared {
    fn drop(&mut self) {
        if !self.save(TIMEOUT_AT_END) {
            tracing::warn!("the trace lacks this rank's last calls, since its file stayed locked");
        }
    }
}
