//! The lock under which atomic operations on a rank's regions are made.
//!
//! It lies in the owner's shared heap. Threads on the host take it themselves, and the owner's server
//! takes it for the sessions of other peers.

use std::io;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::thread;
use std::time::Duration;

use rankwise_platform::host::clock::Instant;
use rankwise_platform::{Access, Mapping, SharedFile};

use crate::abort::Abort;
use crate::endpoint::Endpoint;
use crate::error::{Error, Result};
use crate::memory::Allocation;
use crate::progress::{Backoff, WaitPolicy};

const FREE: u32 = 0;
const THREAD: u32 = 1;
const SESSION: u32 = 2;
/// A session has it, and a thread waits. Sessions would otherwise hand it among themselves for ever.
const CONTESTED: u32 = 3;
/// Free for threads alone.
const RESERVED: u32 = 4;

/// Between two looks of a long wait, at least and at most. Nothing wakes one, since a peer's plain
/// store may end it.
const NAPS: [Duration; 2] = [Duration::from_micros(50), Duration::from_millis(10)];
/// After this a reservation lapses, since its thread may have given up.
const RESERVATION: Duration = Duration::from_millis(50);

pub(super) struct Lock {
    page: Page,
    endpoint: Endpoint,
    abort: Abort,
}

#[repr(C)]
struct Words {
    state: AtomicU32,
    /// So that reading the next doesn't contend for the lock's cache line.
    gap: [AtomicU32; 31],
    /// 1 until the server has ended, of which a plain store would otherwise learn nothing.
    is_served: AtomicU32,
}

enum Page {
    Own(Allocation),
    Peers(Mapping),
}

// SAFETY: the page is used only as atomic words.
unsafe impl Sync for Lock {}

pub(super) enum Attempt {
    Taken,
    HeldBySession,
    HeldByThread,
}

pub(super) struct Held<'a>(&'a AtomicU32);

impl Lock {
    pub(super) fn new(endpoint: &Endpoint, abort: Abort) -> Result<Self> {
        let page = endpoint.heap().allocate(size_of::<Words>());
        let page = Page::Own(page.map_err(Error::system("allocate shared memory"))?);
        let lock = Self { page, endpoint: endpoint.clone(), abort };
        lock.set_served(true);
        Ok(lock)
    }

    /// A peer's, which this rank is to wait for as for its own.
    pub(super) fn map_peers(&self, heap: &SharedFile, offset: usize) -> io::Result<Self> {
        if !offset.is_multiple_of(align_of::<Words>()) {
            return Err(io::Error::other("its lock is not aligned"));
        }
        let page = Page::Peers(heap.map_part(offset, size_of::<Words>(), Access::Write)?);
        Ok(Self { page, endpoint: self.endpoint.clone(), abort: self.abort.clone() })
    }

    pub(super) fn heap_offset(&self) -> usize {
        if let Page::Own(page) = &self.page { page.offset() } else { 0 }
    }

    /// Sees that its page is never used again, since a peer may still write there.
    pub(super) fn retire(&self) {
        if let Page::Own(page) = &self.page {
            page.retire();
        }
    }

    pub(super) fn set_served(&self, is_served: bool) {
        self.words().is_served.store(is_served.into(), Relaxed);
    }

    #[inline]
    pub(super) fn is_served(&self) -> bool {
        self.words().is_served.load(Relaxed) != 0
    }

    #[inline]
    fn word(&self) -> &AtomicU32 {
        &self.words().state
    }

    #[inline]
    fn words(&self) -> &Words {
        let address = match &self.page {
            Page::Own(page) => page.ptr(),
            Page::Peers(page) => page.base(),
        };
        // SAFETY: they are aligned, live as long as the page, and are only ever used atomically.
        unsafe { &*address.cast() }
    }

    /// Takes it for this thread. `check` may end the wait.
    #[inline(always)]
    pub(super) fn hold(&self, owner: usize, check: impl Fn() -> Result<()>) -> Result<Held<'_>> {
        let word = self.word();
        // Each acquire here pairs with the release by which the last holder has let go.
        let take = |state| word.compare_exchange(state, THREAD, Acquire, Relaxed).is_ok();
        if !take(FREE) {
            self.poll(owner, || match word.load(Relaxed) {
                state @ (FREE | RESERVED) => Ok(take(state)),
                state => {
                    if state == SESSION {
                        _ = word.compare_exchange(SESSION, CONTESTED, Relaxed, Relaxed);
                    }
                    check().map(|()| false)
                }
            })?;
        }
        Ok(Held(word))
    }

    /// `since` is when the caller first found it reserved.
    pub(super) fn try_for_session(&self, since: &mut Option<Instant>) -> Attempt {
        let is_reserved = self.word().load(Relaxed) == RESERVED;
        *since = is_reserved.then(|| since.unwrap_or_else(Instant::now));
        let has_lapsed = since.is_some_and(|since| since.elapsed() >= RESERVATION);
        let free = if has_lapsed { RESERVED } else { FREE };
        match self.word().compare_exchange(free, SESSION, Acquire, Relaxed) {
            Ok(_) => Attempt::Taken,
            Err(SESSION | CONTESTED) => Attempt::HeldBySession,
            Err(_) => Attempt::HeldByThread,
        }
    }

    pub(super) fn release_for_session(&self) {
        if self.word().compare_exchange(SESSION, FREE, Release, Relaxed).is_err() {
            self.word().store(RESERVED, Release);
        }
    }

    /// See [`OneSided::poll`](super::OneSided::poll).
    #[cold]
    pub(super) fn poll(
        &self,
        peer: usize,
        mut attempt: impl FnMut() -> Result<bool>,
    ) -> Result<()> {
        let options = self.endpoint.options();
        let policy = WaitPolicy::new(options.crowded, options.throttled, options.while_waiting);
        let mut backoff = Backoff::default();
        let mut first_nap = None;
        while !attempt()? {
            self.abort.check()?;
            if first_nap.is_none() && backoff.pause(&policy, policy.spins) {
                continue;
            }
            let after = options.timeout;
            let waited = first_nap.get_or_insert_with(Instant::now).elapsed();
            if waited >= after {
                return Err(Error::Timeout { peers: vec![self.endpoint.name_of(peer)], after });
            }
            thread::sleep((waited / 8).clamp(NAPS[0], NAPS[1]));
            // Only an abort ends the wait.
            _ = policy.while_waiting.map(|attend| attend());
        }
        Ok(())
    }
}

impl Drop for Held<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.store(FREE, Release);
    }
}
