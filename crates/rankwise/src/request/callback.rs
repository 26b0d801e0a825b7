//! Callbacks run one after another, never one inside another.
//!
//! One may start an operation that is over at once, and give that a callback which does the same.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::mem::ManuallyDrop;

use rankwise_transport::progress::contain;

type Callbacks = VecDeque<Box<dyn FnOnce()>>;

thread_local! {
    /// While one runs, those that follow. Without a destructor it also serves at an exit.
    static DUE: RefCell<ManuallyDrop<Option<Callbacks>>> =
        const { RefCell::new(ManuallyDrop::new(None)) };
}

/// Runs it now, or right after the one that this thread is in.
pub(super) fn run(callback: impl FnOnce() + 'static) {
    let first = DUE.with_borrow_mut(|due| match &mut **due {
        Some(due) => {
            due.push_back(Box::new(callback));
            None
        }
        none => {
            *none = Some(Callbacks::new());
            Some(callback)
        }
    });
    let Some(first) = first else { return };
    _ = contain(first);
    while let Some(next) = DUE.with_borrow_mut(|due| due.as_mut()?.pop_front()) {
        _ = contain(next);
    }
    DUE.with_borrow_mut(|due| **due = None);
}
