//! Brings one rank's batches of slices into the file, and its entries into the ledger.

use std::collections::{HashMap, VecDeque};
use std::path::Path;
use std::time::{Duration, Instant};
use std::{io, mem};

use serde_json::json;

use super::file::{LockedFile, TraceFile};
use super::ledger::{Entry, Ledger};
use super::slice::{Line, Row, Slice, What};

/// Beyond this a viewer runs out of memory, so only failures are added.
const MOST_BYTES: u64 = 1 << 30;
/// The room beyond, for those.
const MOST_BYTES_OF_FAILURES: u64 = 1 << 20;
/// The wait for the lock at start-up, when all ranks want it at once.
const JOIN_TIMEOUT: Duration = Duration::from_secs(60);
/// The slices that one step turns into text: some tens of microseconds of work.
const SLICES_PER_STEP: usize = 64;
/// The steps after which a long batch is written in part, so that no write takes long.
const STEPS_PER_WRITE: usize = 128;

/// What a rank has noted since the last batch.
#[derive(Default)]
pub(super) struct Batch {
    pub(super) over: VecDeque<Slice>,
    pub(super) open: Vec<Slice>,
    pub(super) entries: VecDeque<Entry>,
    /// The slices for which there was no room.
    pub(super) lost: u64,
    pub(super) time: u64,
}

/// A batch as text, or a part of one.
#[derive(Default)]
struct Draft {
    /// What still goes in when the file is full.
    vital: Vec<u8>,
    rest: Vec<u8>,
    open: Vec<u8>,
    entries: Vec<Entry>,
    /// By group, when this rank was last in one of its calls.
    busy: HashMap<u64, u64>,
    time: u64,
    steps: usize,
}

pub(super) struct Writer {
    /// Gone after an error.
    file: Option<TraceFile>,
    rank: usize,
    size: usize,
    limit: u64,
    threads: HashMap<Row, usize>,
    /// What is not yet text, and what is not yet in the file.
    batch: Option<Batch>,
    draft: Option<Draft>,
    shows_open: bool,
    /// As this rank last wrote it. It stands in if a rank is killed as it writes the file's.
    ledger: Ledger,
}

impl Writer {
    /// Enters `rank` in the trace `job`, which replaces whatever else is at `path`.
    pub(super) fn join(
        path: &Path,
        job: u64,
        rank: usize,
        size: usize,
        host: &str,
        timeout: Duration,
    ) -> io::Result<Self> {
        let file = TraceFile::new(path, job, size)?;
        let locked = file.lock_first(Instant::now() + timeout.min(JOIN_TIMEOUT))?;
        let mut writer = Self {
            file: Some(file),
            rank,
            size,
            limit: MOST_BYTES,
            threads: HashMap::new(),
            batch: None,
            draft: None,
            shows_open: false,
            ledger: Ledger::default(),
        };
        let mut draft = Draft::default();
        let name = json!({ "name": format!("rank {rank} ({host})") });
        Line::new("M", "process_name", rank, name).write(&mut draft.vital);
        writer.commit(locked, draft).map(|()| writer)
    }

    /// Whether all that it was given has been dealt with.
    pub(super) fn is_idle(&self) -> bool {
        self.batch.is_none() && self.draft.is_none()
    }

    /// Gives an idle writer its next batch.
    pub(super) fn begin(&mut self, batch: Batch) {
        let has_changed = !(batch.over.is_empty() && batch.open.is_empty()) || self.shows_open;
        if has_changed && self.file.is_some() {
            self.shows_open = !batch.open.is_empty();
            self.batch = Some(batch);
        }
    }

    /// Does a short piece of the work. Returns `false` if that needs the file, and it is locked.
    pub(super) fn step(&mut self) -> bool {
        let is_long = self.draft.as_ref().is_some_and(|draft| draft.steps >= STEPS_PER_WRITE);
        if self.batch.is_none() || is_long {
            return self.deliver(Instant::now());
        }
        self.format_some();
        true
    }

    /// Writes what was left over and then the batch that it may `take`. Returns `false` if the file
    /// stayed locked.
    pub(super) fn save(&mut self, take: impl FnOnce() -> Batch, deadline: Instant) -> bool {
        if !self.finish(deadline) {
            return false;
        }
        self.begin(take());
        self.finish(deadline)
    }

    /// In one write, since the lock may be hard to get.
    fn finish(&mut self, deadline: Instant) -> bool {
        while self.batch.is_some() {
            self.format_some();
        }
        self.deliver(deadline)
    }

    fn deliver(&mut self, deadline: Instant) -> bool {
        let (Some(file), Some(draft)) = (&self.file, self.draft.take()) else { return true };
        match file.lock(deadline) {
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => self.draft = Some(draft),
            locked => {
                if let Err(cause) = locked.and_then(|locked| self.commit(locked, draft)) {
                    tracing::warn!("rank {} stops tracing: {cause}", self.rank);
                    self.file = None;
                    self.batch = None;
                }
            }
        }
        self.draft.is_none()
    }

    /// Moves the front of the batch to the draft. Slices under way come last.
    fn format_some(&mut self) {
        let Some(mut batch) = self.batch.take() else { return };
        let mut draft = self.draft.take().unwrap_or_default();
        draft.time = batch.time;
        draft.steps += 1;
        draft.entries.extend(batch.entries.drain(..batch.entries.len().min(SLICES_PER_STEP)));
        for slice in batch.over.drain(..batch.over.len().min(SLICES_PER_STEP)) {
            self.format(&slice, &mut draft);
        }
        if batch.over.is_empty() && batch.entries.is_empty() {
            for slice in &batch.open {
                self.format(slice, &mut draft);
            }
            if batch.lost > 0 {
                let lost = json!({ "slices": batch.lost });
                let note = Line::new("i", "slices lost", self.rank, lost);
                note.at("note", batch.time).write(&mut draft.rest);
            }
        } else {
            self.batch = Some(batch);
        }
        self.draft = Some(draft);
    }

    fn format(&mut self, slice: &Slice, draft: &mut Draft) {
        let thread = self.thread_of(slice.row, &mut draft.vital);
        if let What::Call(call) = &slice.what {
            draft.busy.insert(call.group.id, slice.end.unwrap_or(draft.time));
        }
        match slice.end {
            None => slice.write(self.rank, thread, &mut draft.open),
            Some(_) if slice.has_failed() => slice.write(self.rank, thread, &mut draft.vital),
            Some(_) if self.ledger.full_since.is_some() => {}
            Some(_) => slice.write(self.rank, thread, &mut draft.rest),
        }
    }

    /// Numbers and names a row when it is first used. No two ranks have the same numbers.
    fn thread_of(&mut self, row: Row, text: &mut Vec<u8>) -> Option<usize> {
        let Row::Strand { slot, strand } = row else { return None };
        let next = (self.threads.len() + 1) * (self.size + 1) + self.rank + 1;
        let thread = *self.threads.entry(row).or_insert(next);
        if thread == next {
            let name = match (slot, strand) {
                (0, 0) => "calls".into(),
                (0, _) => format!("calls, strand {strand}"),
                (_, 0) => format!("subgroup {slot}"),
                _ => format!("subgroup {slot}, strand {strand}"),
            };
            Line::new("M", "thread_name", self.rank, json!({ "name": name }))
                .on(thread)
                .write(text);
        }
        Some(thread)
    }

    fn commit(&mut self, mut file: LockedFile, mut draft: Draft) -> io::Result<()> {
        let mut ledger = file.ledger().unwrap_or_else(|| mem::take(&mut self.ledger));
        ledger.report(self.rank, draft.time, String::from_utf8_lossy(&draft.open).into());
        for entry in &draft.entries {
            ledger.enter(self.rank, entry, &mut draft.rest);
        }
        for (&group, &time) in &draft.busy {
            ledger.note_busy(group, time);
        }

        if file.len() > self.limit + MOST_BYTES_OF_FAILURES {
            draft.vital.clear();
        }
        let fits =
            ledger.full_since.is_none() && file.len() + draft.rest.len() as u64 <= self.limit;
        // A full disk counts as a full file.
        if !fits || file.write(&[&draft.vital, &draft.rest], &ledger).is_err() {
            if ledger.full_since.is_none() {
                tracing::warn!("the trace is full, so only failures and the straggler are added");
            }
            ledger.full_since.get_or_insert(draft.time);
            file.write(&[&draft.vital], &ledger)?;
        }
        self.ledger = ledger;
        Ok(())
    }
}

#[cfg(test)]
mod tests;
