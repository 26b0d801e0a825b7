//! Finds a window without a lock or a count, either of which would cost as much as a small put.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use parking_lot::Mutex;

use super::Win;

/// A window whose entry is taken is found in the table alone.
static ENTRIES: [Entry; 256] =
    [const { Entry { number: AtomicUsize::new(0), win: AtomicPtr::new(ptr::null_mut()) } }; 256];
static CHANGING: Mutex<()> = Mutex::new(());

struct Entry {
    number: AtomicUsize,
    win: AtomicPtr<Arc<Win>>,
}

#[inline(always)]
fn entry(number: usize) -> &'static Entry {
    &ENTRIES[number % ENTRIES.len()]
}

#[inline(always)]
pub(super) fn find(number: usize) -> Option<&'static Arc<Win>> {
    let entry = entry(number);
    // The acquire pairs with the release in `add`.
    let win = (entry.number.load(Acquire) == number).then(|| entry.win.load(Relaxed))?;
    // SAFETY: it stays until this window is freed, which MPI lets no call on the window overlap.
    unsafe { win.as_ref() }
}

pub(super) fn add(number: usize, win: Arc<Win>) {
    let _changing = CHANGING.lock();
    let entry = entry(number);
    if entry.number.load(Relaxed) == 0 {
        entry.win.store(Box::into_raw(Box::new(win)), Relaxed);
        entry.number.store(number, Release);
    }
}

pub(super) fn remove(number: usize) {
    let _changing = CHANGING.lock();
    let entry = entry(number);
    if number != 0 && entry.number.compare_exchange(number, 0, Relaxed, Relaxed).is_ok() {
        // SAFETY: it came from a box, and see `find`.
        drop(unsafe { Box::from_raw(entry.win.swap(ptr::null_mut(), Relaxed)) });
    }
}

pub(super) fn clear() {
    ENTRIES.iter().for_each(|entry| remove(entry.number.load(Relaxed)));
}
