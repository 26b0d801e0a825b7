//! Puts a thread to sleep until a waker is woken.

use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

fn own_waker() -> Waker {
    Arc::new(Unpark(thread::current())).into()
}

/// Repeats `look` each time its waker is woken, until it breaks. It may limit each sleep.
pub fn park_until<T>(mut look: impl FnMut(&Waker) -> ControlFlow<T, Option<Duration>>) -> T {
    thread_local!(static WAKER: Waker = own_waker());
    // Exit handlers run after the thread's variables have gone.
    let waker = WAKER.try_with(Waker::clone).unwrap_or_else(|_| own_waker());
    loop {
        match look(&waker) {
            Break(found) => return found,
            Continue(limit) => limit.map_or_else(thread::park, thread::park_timeout),
        }
    }
}
