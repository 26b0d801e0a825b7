//! Waiting without the GIL, in such a way that Ctrl-C ends the wait.
//!
//! Python runs signal handlers only when asked, so each wait asks ten times a second.

use std::cell::RefCell;
use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::{Arc, Weak};
use std::time::Duration;

use pyo3::prelude::*;
use rankwise::platform::host::clock::Instant;
use rankwise::{Communicator, raw};

use crate::error;

const INTERRUPTED: &str = "a signal interrupted its call";
/// Asking takes the GIL, which a busy thread may keep for milliseconds.
const BETWEEN_ASKING: Duration = Duration::from_millis(20);

thread_local! {
    static CALL: RefCell<Option<BlockingCall>> = const { RefCell::new(None) };
}

/// The call of the library's that a thread is in.
struct BlockingCall {
    /// What a signal aborts. Start-up has none.
    comm: Option<Weak<Communicator>>,
    raised: Option<PyErr>,
    pace: Pace,
}

/// Keeps a short wait from taking the GIL at all.
#[derive(Default)]
struct Pace(Option<Instant>);

impl Pace {
    fn is_due(&mut self) -> bool {
        let now = Instant::now();
        let is_due = now - *self.0.get_or_insert(now) >= BETWEEN_ASKING;
        if is_due {
            self.0 = Some(now);
        }
        is_due
    }
}

fn run_handlers() -> PyResult<()> {
    Python::try_attach(|py| py.check_signals()).unwrap_or(Ok(()))
}

/// Runs a blocking call on this thread. An exception from a signal handler aborts the communicator,
/// since a call can't be taken back.
pub(crate) fn block<T: Send>(
    py: Python,
    comm: Arc<Communicator>,
    call: impl FnOnce(&Communicator) -> rankwise::Result<T> + Send,
) -> PyResult<T> {
    // If this is the communicator's last use, a signal ends its drop too.
    interruptible(py, Some(Arc::downgrade(&comm)), move || call(&comm))
}

/// Runs `work`, whose waits call [`attend_to_signals`].
pub(crate) fn interruptible<T: Send>(
    py: Python,
    comm: Option<Weak<Communicator>>,
    work: impl FnOnce() -> rankwise::Result<T> + Send,
) -> PyResult<T> {
    /// Puts the outer call back, even after a panic.
    struct Outer(Option<BlockingCall>);
    impl Drop for Outer {
        fn drop(&mut self) {
            CALL.set(self.0.take());
        }
    }

    refuse_reentry()?;
    let call = BlockingCall { comm, raised: None, pace: Pace::default() };
    let _outer = Outer(CALL.replace(Some(call)));
    let outcome = py.detach(work);
    match with_call(|call| call.raised.take()).flatten() {
        Some(raised) => Err(raised),
        None => outcome.map_err(error::convert),
    }
}

/// The library also waits at the process's exit, when the thread's storage has gone.
fn with_call<T>(act: impl FnOnce(&mut BlockingCall) -> T) -> Option<T> {
    CALL.try_with(|call| call.borrow_mut().as_mut().map(act)).ok()?
}

/// A handler would wait for locks that the call beneath it holds.
pub(crate) fn refuse_reentry() -> PyResult<()> {
    if with_call(|call| call.comm.is_some()) == Some(true) {
        let text = "a signal handler used a communicator while a call was waiting";
        return Err(error::exception("Error", text, Vec::new()));
    }
    Ok(())
}

/// For `Config::call_while_waiting`.
pub(crate) fn attend_to_signals() -> ControlFlow<()> {
    if with_call(|call| call.raised.is_none() && call.pace.is_due()) == Some(true)
        && let Err(raised) = run_handlers()
    {
        end_call(raised);
    }
    if with_call(|call| call.raised.is_some()) == Some(true) { Break(()) } else { Continue(()) }
}

/// Has this thread's blocking call end, and raise `raised`.
pub(crate) fn end_call(raised: PyErr) {
    if let Some(comm) = with_call(|call| call.comm.as_ref()?.upgrade()).flatten() {
        raw::interrupt(&comm, INTERRUPTED);
    }
    // Dropping an earlier exception may run Python's code.
    let _earlier = with_call(|call| call.raised.replace(raised));
}

/// Advances `request` until it is over or `limit` has passed, and returns whether it is over. An
/// exception from a signal handler leaves it under way.
pub(crate) fn advance(py: Python, request: &raw::Request, limit: Duration) -> PyResult<bool> {
    if request.is_over() {
        return Ok(true);
    } else if limit.is_zero() {
        return Ok(py.detach(|| request.test()));
    }
    let start = Instant::now();
    let mut pace = Pace::default();
    let check = || {
        if pace.is_due()
            && let Err(raised) = run_handlers()
        {
            return Break(Err(raised));
        }
        let left = limit.saturating_sub(start.elapsed());
        if left.is_zero() { Break(Ok(())) } else { Continue(left) }
    };
    if let Break(ending) = py.detach(|| raw::wait_until(&[request], || request.is_over(), check)) {
        ending?;
    }
    Ok(request.is_over())
}

/// Waits for a request that stands for a blocking call, and so is aborted like one.
pub(crate) fn finish(py: Python, comm: &Communicator, request: &raw::Request) -> PyResult<()> {
    let waited = advance(py, request, Duration::MAX);
    if waited.is_err() {
        raw::interrupt(comm, INTERRUPTED);
    }
    waited.map(drop)
}

/// Waits for the collectives that are under way. A blocking call would see no signal while it waited
/// behind another thread's.
pub(crate) fn drain(py: Python, comm: &Communicator) -> PyResult<()> {
    refuse_reentry()?;
    if raw::is_idle(comm) {
        return Ok(());
    }
    // SAFETY: it has no buffers.
    finish(py, comm, &unsafe { raw::start_group(comm, Vec::new()) })
}
