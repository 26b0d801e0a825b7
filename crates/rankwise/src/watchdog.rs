//! Tells the peers when calls on a stream fail, and may end the process before the stream goes on.

use std::collections::HashSet;
use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;
use std::{process, thread};

use parking_lot::Mutex;
use rankwise_executor::{Executor, StreamFailure, StreamHold};
use rankwise_platform::host::clock::Instant;
use rankwise_platform::thread::{Stack, spawn};

use crate::health::{Consent, Health};
use crate::{Config, Error, Fault};

/// The monitor's time to pass the fault on. Without it the peers would only see this rank die.
const GRACE_PERIOD: Duration = Duration::from_millis(500);
/// How long a stream is held for a program that does nothing about it, unless the time limit is less.
const HOLD_LIMIT: Duration = Duration::from_secs(30);
const NAP: Duration = Duration::from_millis(1);

/// One for a rank, which all its communicators share.
pub(crate) struct Watchdog {
    /// `None` leaves it to the front end, which may have streams held.
    setting: Option<bool>,
    hold_limit: Duration,
    /// The reasons of this rank's aborts that its program has not asked for.
    unasked: Mutex<HashSet<String>>,
}

impl Watchdog {
    pub(crate) fn new(config: &Config) -> Self {
        let hold_limit = config.timeout.min(HOLD_LIMIT);
        Self { setting: config.gpu_watchdog, hold_limit, unasked: Mutex::default() }
    }

    /// `job_rank` is this rank's number in the whole job.
    pub(crate) fn oversee(
        self: Arc<Self>,
        executor: Executor,
        health: Arc<Health>,
        job_rank: usize,
    ) -> Executor {
        executor.reporting_stream_failures(move |failure| {
            let StreamFailure { cause, call, hold, .. } = failure;
            // A GPU may fail between calls. The peers are told all the same, and no output is wrong.
            let Some(call) = call else { return health.report_call(&cause) };
            if self.setting == Some(true) {
                // This may hold the worker up for seconds, but only in a process that is about to end:
                // a rank's own abort is known at once.
                let error = health.call_broke(call.collective(), cause);
                if !self.is_deliberate(error.fault(), job_rank) {
                    end_process(&error);
                }
                return;
            }
            health.report_call(&cause);
            if let Some(consent) = health.consent.lock().take().filter(|_| self.setting.is_none()) {
                let health = health.clone();
                self.keep(hold, consent, move || {
                    health.call_broke(call.collective(), cause.clone())
                });
            }
        })
    }

    fn keep(
        &self,
        hold: StreamHold,
        Consent(consent): Consent,
        error: impl Fn() -> Error + Clone + Send + 'static,
    ) {
        let deadline = Instant::now() + self.hold_limit;
        // So that a thread which can't start doesn't drop it.
        let hold = Arc::new(hold);
        let (kept, at_deadline) = (hold.clone(), error.clone());
        let watch = move || {
            while !consent() {
                if Instant::now() >= deadline {
                    end_process(&at_deadline());
                }
                thread::sleep(NAP);
            }
            drop(kept);
        };
        if spawn("rankwise hold", Stack::Library, watch).is_err() {
            end_process(&error());
        }
    }

    pub(crate) fn note_unasked(&self, reason: &str) {
        self.unasked.lock().insert(reason.into());
    }

    /// A program that aborts or shrinks knows that its calls under way come to nothing.
    fn is_deliberate(&self, fault: Option<&Fault>, job_rank: usize) -> bool {
        match fault {
            Some(Fault::Aborted { rank, reason }) => {
                *rank == job_rank && !self.unasked.lock().contains(reason)
            }
            _ => false,
        }
    }
}

/// Not by `exit`, whose handlers would wait for the GPU, or save what it has computed.
fn end_process(error: &Error) -> ! {
    let message = format!(
        "rankwise: {error}\n\
         rankwise: ending the process before the GPU goes on with a wrong result; \
         see RANKWISE_GPU_WATCHDOG\n"
    );
    // In one write, so that the lines of ranks don't mix.
    let _ = io::stderr().write_all(message.as_bytes());
    thread::sleep(GRACE_PERIOD);
    process::abort()
}
