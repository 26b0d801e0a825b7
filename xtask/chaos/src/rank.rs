//! One rank of a round: its threads make calls until all are told to stop, and it shrinks after each
//! fault.

use std::io::{self, BufRead};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::{process, thread};

use anyhow::Result;
use rankwise::{Communicator, Error};

use crate::caller::{Caller, Ledger};
use crate::event::{Completed, Event, report};
use crate::plan::{Plan, Subgroup};

/// Set in a rank's process.
pub(crate) const SEED_VARIABLE: &str = "CHAOS_ROUND";

pub(crate) fn run(plan: &Plan) -> Result<()> {
    let mut comm = Arc::new(Communicator::from_env()?);
    let must_stop = Arc::new(AtomicBool::new(false));
    let ledger = Ledger::default();
    obey_input(Arc::downgrade(&comm), must_stop.clone());
    report(Event::Running);
    for generation in 0.. {
        let caller = |thread| Caller::new(plan, &comm, &ledger, generation, thread);
        let Some(completed) = run_threads(plan, &comm, &must_stop, caller) else { break };
        report(Event::Shrinks(completed));
        match comm.shrink() {
            Ok(shrunk) => {
                // Dropping the old one counts as part of the shrink, since all wait for it.
                comm = Arc::new(shrunk.communicator);
                report(Event::Shrunk(comm.job_ranks().to_vec(), shrunk.completed));
            }
            Err(refusal @ Error::Excluded { .. }) => {
                report(Event::Excluded(refusal.to_string()));
                break;
            }
            Err(error) => return Err(error.into()),
        }
    }
    drop(comm);
    report(Event::Ends(ledger.close()?));
    Ok(())
}

/// This thread calls on `whole`, and each other on a subgroup. If a fault has ended them, it gives
/// the last good call on `whole`.
fn run_threads<'a>(
    plan: &Plan,
    whole: &Communicator,
    must_stop: &AtomicBool,
    caller: impl Fn(usize) -> Caller<'a>,
) -> Option<Completed> {
    let is_told_to_stop = || must_stop.load(Ordering::Acquire);
    let mut main = caller(0);
    let has_ended_well = thread::scope(|scope| {
        let mut workers = Vec::new();
        for (thread, &kind) in (1..).zip(&plan.subgroups) {
            let made = main.make_subgroup(whole, || match kind {
                Subgroup::Duplicate => whole.duplicate(),
                Subgroup::Split { colours } => {
                    let part = whole.split(whole.rank() % colours, -(whole.rank() as i64))?;
                    Ok(part.expect("it has a colour"))
                }
            });
            let Some(subgroup) = or_exit(made) else { return false };
            let mut worker = caller(thread);
            workers.push(scope.spawn(move || or_exit(worker.run(&subgroup, is_told_to_stop))));
        }
        // So no subgroup breaks once some ranks have ended.
        let is_ready = || is_told_to_stop() && workers.iter().all(|it| it.is_finished());
        or_exit(main.run(whole, is_ready))
    });
    if has_ended_well { None } else { Some(main.completed) }
}

/// The other threads might never end.
fn or_exit<T>(outcome: Result<T>) -> T {
    outcome.unwrap_or_else(|error| {
        eprintln!("Error: {error:#}");
        process::exit(1)
    })
}

/// A line means "abort", and the end of the input "stop".
fn obey_input(first: Weak<Communicator>, must_stop: Arc<AtomicBool>) {
    thread::spawn(move || {
        for _ in io::stdin().lock().lines().map_while(io::Result::ok) {
            report(Event::Harms);
            if let Some(comm) = first.upgrade() {
                comm.abort("chaos");
            }
        }
        must_stop.store(true, Ordering::Release);
    });
}
