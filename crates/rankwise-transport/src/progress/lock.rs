//! A lock that is opened by a plain store.
//!
//! An ordinary mutex takes a second atomic operation to learn whom to wake, and a small call has
//! time for only a few. This one wakes no one: the first thread in line keeps looking.

use std::sync::atomic::Ordering::Relaxed;

use crate::sync::{AtomicUsize, Mutex, SpinMutex, SpinMutexGuard};

pub(super) type LockGuard<'a, T> = SpinMutexGuard<'a, T>;

pub(super) struct Lock<T> {
    value: SpinMutex<T>,
    /// The threads that wait for it. Others leave it to them, so that they aren't starved.
    contenders: AtomicUsize,
    /// Held by the first of them. The rest sleep.
    line: Mutex<()>,
}

impl<T> Lock<T> {
    pub(super) fn new(value: T) -> Self {
        Self { value: SpinMutex::new(value), contenders: AtomicUsize::new(0), line: Mutex::new(()) }
    }

    #[inline(always)]
    pub(super) fn is_wanted(&self) -> bool {
        self.contenders.load(Relaxed) > 0
    }

    /// If this fails, another thread has the lock or is about to.
    #[inline(always)]
    pub(super) fn try_lock(&self) -> Option<LockGuard<'_, T>> {
        if self.is_wanted() { None } else { self.try_lock_first() }
    }

    /// The same ahead of any that wait.
    #[inline(always)]
    pub(super) fn try_lock_first(&self) -> Option<LockGuard<'_, T>> {
        self.value.try_lock()
    }

    #[inline(always)]
    pub(super) fn lock(&self) -> LockGuard<'_, T> {
        self.try_lock().unwrap_or_else(|| self.contend())
    }

    #[cold]
    fn contend(&self) -> LockGuard<'_, T> {
        self.contenders.fetch_add(1, Relaxed);
        let first = self.line.lock();
        let guard = self.keep_trying();
        drop(first);
        self.contenders.fetch_sub(1, Relaxed);
        guard
    }

    #[cfg(loom)]
    fn keep_trying(&self) -> LockGuard<'_, T> {
        self.value.lock()
    }

    /// Most turns last microseconds, but a blocking collective may last for minutes.
    #[cfg(not(loom))]
    fn keep_trying(&self) -> LockGuard<'_, T> {
        use std::time::{Duration, Instant};
        use std::{hint, thread};

        const SPINS: u32 = 64;
        const YIELDING: Duration = Duration::from_micros(500);
        const LONGEST_SLEEP: Duration = Duration::from_millis(5);

        let mut spins = 0;
        let mut since = None;
        loop {
            if !self.value.is_locked()
                && let Some(guard) = self.value.try_lock()
            {
                return guard;
            } else if spins < SPINS {
                spins += 1;
                hint::spin_loop();
                continue;
            }
            match since.get_or_insert_with(Instant::now).elapsed() {
                waited if waited < YIELDING => thread::yield_now(),
                // That makes the wait at most a sixteenth longer.
                waited => thread::sleep(LONGEST_SLEEP.min(waited / 16)),
            }
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::thread;

    use super::*;

    #[test]
    fn a_thread_that_waits_comes_before_one_that_has_just_had_its_turn() {
        let lock = Lock::new(Vec::new());
        let held = lock.lock();
        thread::scope(|scope| {
            scope.spawn(|| lock.lock().push("waiter"));
            while !lock.line.is_locked() {
                thread::yield_now();
            }
            drop(held);
            assert!(lock.try_lock().is_none_or(|turns| !turns.is_empty()));
            lock.lock().push("holder");
        });
        assert_eq!(*lock.lock(), ["waiter", "holder"]);
    }

    #[test]
    fn an_exit_gets_past_a_contender_that_never_comes_back() {
        let lock = Lock::new(());
        lock.contenders.fetch_add(1, Relaxed);
        assert!(lock.try_lock().is_none());
        assert!(lock.try_lock_first().is_some());
    }
}
