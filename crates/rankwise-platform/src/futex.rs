//! Sleeping on a word that other processes may have mapped too.
//!
//! The kernel only reads the word, and refuses an address that isn't mapped.

use std::ptr;
use std::time::Duration;

/// Sleeps until [`wake`] or for `limit`, unless the word differs from `expected`. A signal ends it too.
pub fn wait(word: *const u32, expected: u32, limit: Duration) {
    let limit =
        libc::timespec { tv_sec: limit.as_secs() as _, tv_nsec: limit.subsec_nanos().into() };
    call(word, libc::FUTEX_WAIT, expected, &limit);
}

/// Wakes all that wait on the word.
pub fn wake(word: *const u32) {
    call(word, libc::FUTEX_WAKE, i32::MAX as u32, ptr::null());
}

fn call(word: *const u32, operation: i32, value: u32, limit: *const libc::timespec) {
    // SAFETY: these two operations write no memory.
    unsafe { libc::syscall(libc::SYS_futex, word, operation, value, limit) };
}

#[cfg(test)]
mod tests {
    use std::thread;
    use std::time::Instant;

    use super::*;
    use crate::{Access, SharedFile};

    #[test]
    fn a_sleep_ends_by_a_wake_through_another_mapping_or_by_a_changed_word() {
        let long = Duration::from_secs(100);
        let start = Instant::now();
        let file = SharedFile::create(c"test", 4096).unwrap();
        let word = || file.map(4096, Access::Write).unwrap();
        let ours = word();
        wait(ours.base().cast(), 1, long);
        thread::scope(|scope| {
            let sleeper = scope.spawn(|| {
                let theirs = word();
                wait(theirs.base().cast(), 0, long);
            });
            while !sleeper.is_finished() {
                wake(ours.base().cast());
                thread::yield_now();
            }
        });
        assert!(start.elapsed() < long);
    }
}
