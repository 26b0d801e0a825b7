//! Waiting for any number of requests.

use std::ops::ControlFlow::{self, Continue};
use std::time::Duration;

use rankwise_executor::check_outside_operator;
use rankwise_messages::Deadline;
use rankwise_platform::host::clock::{Instant, TICK};
use rankwise_transport::progress::{self, Drive};

use super::raw::Request;

/// Advances `requests` on this thread until `is_done`, with each one's time limit. They may belong
/// to any communicators.
///
/// `is_done` is asked whenever one of them may have ended, and whenever the thread is
/// [unparked](std::thread::Thread::unpark). `check` runs before each sleep and at least ten times a
/// second, with no lock held. It says how long the thread may sleep, or else ends the wait, which
/// harms no request. From a user's operator it returns at once.
pub fn wait_until<B>(
    requests: &[&Request],
    mut is_done: impl FnMut() -> bool,
    mut check: impl FnMut() -> ControlFlow<B, Duration>,
) -> ControlFlow<B> {
    if is_done() || check_outside_operator().is_err() {
        return Continue(());
    }
    let address = |task: &&dyn Drive| std::ptr::from_ref(*task).addr();
    let mut tasks: Vec<_> = requests.iter().filter_map(|request| request.task()).collect();
    tasks.dedup_by_key(|task| address(task));
    tasks.sort_unstable_by_key(address);
    tasks.dedup_by_key(|task| address(task));
    if tasks.is_empty() {
        while !is_done() {
            std::thread::park_timeout(check()?.min(TICK));
        }
        return Continue(());
    }
    let mut limits = TimeLimits { requests, deadlines: Vec::new(), next_look: None };
    progress::wait_until(&tasks, is_done, || Continue(check()?.min(limits.apply())))
}

/// Those of the messages among some requests. A collective keeps its own time.
struct TimeLimits<'a> {
    requests: &'a [&'a Request],
    deadlines: Vec<Deadline>,
    next_look: Option<Instant>,
}

impl TimeLimits<'_> {
    /// Says how soon to call it again.
    fn apply(&mut self) -> Duration {
        let now = Instant::now();
        if let Some(next) = self.next_look.filter(|&next| now < next) {
            return next - now;
        }
        self.deadlines.resize_with(self.requests.len(), Deadline::default);
        let mut pause = Duration::from_secs(1);
        for (request, deadline) in self.requests.iter().zip(&mut self.deadlines) {
            pause = pause.min(request.keep_time(deadline));
        }
        self.next_look = Some(now + pause);
        pause
    }
}
