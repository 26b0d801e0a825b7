//! The standard means of synchronisation, or loom's when the models run.

#[cfg(not(loom))]
pub(crate) use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, fence};
#[cfg(not(loom))]
pub(crate) use std::thread::{Thread, current, park_timeout};

#[cfg(loom)]
pub(crate) use loom::{
    cell::UnsafeCell,
    sync::MutexGuard,
    sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, fence},
};
#[cfg(not(loom))]
pub(crate) use parking_lot::Mutex;
#[cfg(not(loom))]
pub(crate) use spin::mutex::{SpinMutex, SpinMutexGuard};

#[cfg(loom)]
pub(crate) use self::{Mutex as SpinMutex, MutexGuard as SpinMutexGuard};

/// `std`'s cell with the interface of loom's.
#[cfg(not(loom))]
#[derive(Default)]
#[repr(transparent)]
pub(crate) struct UnsafeCell<T>(std::cell::UnsafeCell<T>);

#[cfg(not(loom))]
impl<T> UnsafeCell<T> {
    pub(crate) fn with<R>(&self, read: impl FnOnce(*const T) -> R) -> R {
        read(self.0.get())
    }

    pub(crate) fn with_mut<R>(&self, write: impl FnOnce(*mut T) -> R) -> R {
        write(self.0.get())
    }
}

/// loom's mutex with the interface of `parking_lot`'s.
#[cfg(loom)]
#[derive(Default)]
pub(crate) struct Mutex<T>(loom::sync::Mutex<T>);

#[cfg(loom)]
impl<T> Mutex<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(loom::sync::Mutex::new(value))
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap()
    }

    pub(crate) fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        self.0.try_lock().ok()
    }
}

/// loom's own `unpark` would also wake a thread that waits for a mutex, which loom then trips over.
#[cfg(loom)]
#[derive(Clone)]
pub(crate) struct Thread {
    token: std::sync::Arc<loom::sync::Notify>,
}

#[cfg(loom)]
impl Thread {
    pub(crate) fn id(&self) -> usize {
        std::sync::Arc::as_ptr(&self.token).addr()
    }

    pub(crate) fn unpark(&self) {
        self.token.notify();
    }
}

#[cfg(loom)]
pub(crate) fn current() -> Thread {
    loom::thread_local!(static CURRENT: Thread = Thread { token: loom::sync::Notify::new().into() });
    CURRENT.with(Thread::clone)
}

/// A whole tick has no end here, so that a lost wake-up shows as a deadlock.
#[cfg(loom)]
pub(crate) fn park_timeout(limit: std::time::Duration) {
    if limit < rankwise_platform::host::clock::TICK {
        loom::thread::yield_now();
    } else {
        current().token.wait();
    }
}
