//! When a rank may access which part: fences, post and start, and locks.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize};

use parking_lot::Mutex;

use super::Win;
use super::control::Lock;
use crate::abi::*;
use crate::error::{Error, Outcome};

/// What this rank may do to one target. `UNCHECKED` is a lock that the program knows to be needless.
const CLOSED: u8 = 0;
const STARTED: u8 = 1;
const SHARED: u8 = 2;
const EXCLUSIVE: u8 = 3;
const UNCHECKED: u8 = 4;

/// The tags of the messages that end a post and a complete.
const POSTED: u32 = 0;
const COMPLETED: u32 = 1;

pub(super) struct Epochs {
    is_fenced: AtomicBool,
    targets: Vec<AtomicU8>,
    /// How many of those are locked, and whether by one call.
    locks: AtomicUsize,
    has_locked_all: AtomicBool,
    /// The targets since a start.
    started: Mutex<Option<Vec<usize>>>,
    /// Since a post, the origins that have yet to complete.
    posted: Mutex<Option<Vec<usize>>>,
}

impl Epochs {
    pub(super) fn new(ranks: usize) -> Self {
        Self {
            is_fenced: AtomicBool::new(false),
            targets: (0..ranks).map(|_| AtomicU8::new(CLOSED)).collect(),
            locks: AtomicUsize::new(0),
            has_locked_all: AtomicBool::new(false),
            started: Mutex::default(),
            posted: Mutex::default(),
        }
    }

    #[inline(always)]
    pub(super) fn allow(&self, rank: usize) -> bool {
        self.targets[rank].load(Relaxed) != CLOSED || self.is_fenced.load(Relaxed)
    }
}

#[cold]
fn out_of_order(text: impl ToString) -> Error {
    Error::new(ERR_RMA_SYNC, text)
}

impl Win {
    /// Fails if a lock, a start or a post has not been ended.
    pub(crate) fn check_idle(&self) -> Outcome {
        self.check_no_access()?;
        ensure!(self.epochs.posted.lock().is_none(), ERR_RMA_SYNC, "a post has had no wait");
        Ok(())
    }

    fn check_no_access(&self) -> Outcome {
        ensure!(self.epochs.locks.load(Relaxed) == 0, ERR_RMA_SYNC, "a lock is still held");
        ensure!(self.epochs.started.lock().is_none(), ERR_RMA_SYNC, "a start has had no complete");
        Ok(())
    }

    pub(crate) fn fence(&self, opens: bool) -> Outcome {
        self.check_idle()?;
        self.data.flush_all()?;
        self.comm.link()?.barrier()?;
        self.epochs.is_fenced.store(opens, Relaxed);
        Ok(())
    }

    pub(crate) fn post(&self, origins: Vec<usize>, is_checked: bool) -> Outcome {
        let mut posted = self.epochs.posted.lock();
        ensure!(posted.is_none(), ERR_RMA_SYNC, "the last post has had no wait");
        for &origin in origins.iter().filter(|_| is_checked) {
            self.comm.link()?.send::<u8>(&[], origin, POSTED)?;
        }
        *posted = Some(origins);
        Ok(())
    }

    pub(crate) fn start(&self, targets: Vec<usize>, is_checked: bool) -> Outcome {
        self.check_no_access()?;
        for &target in &targets {
            if is_checked {
                self.comm.link()?.receive::<u8>(&mut [], target, POSTED)?;
            }
            self.epochs.targets[target].store(STARTED, Relaxed);
        }
        self.epochs.is_fenced.store(false, Relaxed);
        *self.epochs.started.lock() = Some(targets);
        Ok(())
    }

    pub(crate) fn complete(&self) -> Outcome {
        let targets = self.epochs.started.lock().take();
        let targets = targets.ok_or_else(|| out_of_order("there has been no start"))?;
        self.data.flush_all()?;
        for target in targets {
            self.epochs.targets[target].store(CLOSED, Relaxed);
            self.comm.link()?.send::<u8>(&[], target, COMPLETED)?;
        }
        Ok(())
    }

    /// Ends a post if all its origins have completed, or once they have. Returns whether it has.
    pub(crate) fn end_post(&self, waits: bool) -> Outcome<bool> {
        let link = self.comm.link()?;
        let mut posted = self.epochs.posted.lock();
        let origins = posted.as_mut().ok_or_else(|| out_of_order("there has been no post"))?;
        while let Some(&origin) = origins.last() {
            if !waits && link.try_probe(origin, COMPLETED)?.is_none() {
                return Ok(false);
            }
            link.receive::<u8>(&mut [], origin, COMPLETED)?;
            origins.pop();
        }
        *posted = None;
        Ok(true)
    }

    pub(crate) fn lock(&self, rank: usize, is_exclusive: bool, is_checked: bool) -> Outcome {
        let state = &self.epochs.targets[rank];
        ensure!(state.load(Relaxed) == CLOSED, ERR_RMA_SYNC, "rank {rank} is locked or started");
        if is_checked {
            self.control.lock(rank, Lock::OfData, is_exclusive)?;
        }
        let kind = if is_exclusive { EXCLUSIVE } else { SHARED };
        state.store(if is_checked { kind } else { UNCHECKED }, Relaxed);
        self.epochs.is_fenced.store(false, Relaxed);
        self.epochs.locks.fetch_add(1, Relaxed);
        Ok(())
    }

    pub(crate) fn unlock(&self, rank: usize) -> Outcome {
        let is_own = !self.epochs.has_locked_all.load(Relaxed);
        ensure!(is_own, ERR_RMA_SYNC, "all ranks were locked at once");
        self.flush(rank)?;
        self.release(rank)
    }

    fn release(&self, rank: usize) -> Outcome {
        self.epochs.locks.fetch_sub(1, Relaxed);
        match self.epochs.targets[rank].swap(CLOSED, Relaxed) {
            UNCHECKED => Ok(()),
            kind => self.control.unlock(rank, Lock::OfData, kind == EXCLUSIVE),
        }
    }

    pub(crate) fn lock_all(&self, is_checked: bool) -> Outcome {
        self.check_no_access()?;
        (0..self.parts.len()).try_for_each(|rank| self.lock(rank, false, is_checked))?;
        self.epochs.has_locked_all.store(true, Relaxed);
        Ok(())
    }

    pub(crate) fn unlock_all(&self) -> Outcome {
        let had_locked = self.epochs.has_locked_all.swap(false, Relaxed);
        ensure!(had_locked, ERR_RMA_SYNC, "there has been no lock of all ranks");
        self.data.flush_all()?;
        (0..self.parts.len()).try_for_each(|rank| self.release(rank))
    }

    /// Fails unless `rank`, or without one any rank, is locked.
    #[inline(always)]
    fn check_locked(&self, rank: Option<usize>) -> Outcome {
        match rank {
            Some(rank) if self.epochs.targets[rank].load(Relaxed) < SHARED => {
                Err(out_of_order(format_args!("rank {rank} isn't locked")))
            }
            None if self.epochs.locks.load(Relaxed) == 0 => Err(out_of_order("no rank is locked")),
            _ => Ok(()),
        }
    }

    #[inline(always)]
    pub(crate) fn flush(&self, rank: usize) -> Outcome {
        self.check_locked(Some(rank))?;
        Ok(self.data.flush(self.parts[rank].holder)?)
    }

    /// There is nothing to wait for, but a program that polls by gets must learn of a fault.
    #[inline(always)]
    pub(crate) fn flush_local(&self, rank: Option<usize>) -> Outcome {
        self.check_locked(rank)?;
        self.address_of(self.comm.rank).map(drop)
    }

    pub(crate) fn flush_all(&self) -> Outcome {
        self.check_locked(None)?;
        Ok(self.data.flush_all()?)
    }
}
