//! Waits that are long, and end well.

use std::time::Duration;
use std::{io, thread};

use rankwise::{Communicator, Config, Op, Result};
use rankwise_tests::{Job, Ranks, as_rank, report};

const LATE: Duration = Duration::from_secs(5);

/// Only rank 1 reports, and not of start-up, since a busy machine may draw other warnings.
fn join(mut config: Config) -> Result<Communicator> {
    config.warn_after = Duration::from_millis(1500);
    let comm = Communicator::new(&config)?;
    if comm.rank() == 1 {
        let log = tracing_subscriber::fmt().with_writer(|| Reports);
        log.with_max_level(tracing::Level::WARN).init();
    }
    Ok(comm)
}

/// Passes over the warnings that a stall may have drawn before this one.
#[track_caller]
fn await_warning(ranks: &mut Ranks, words: &str) {
    let mut others = Vec::new();
    loop {
        let said = ranks.next_report(1);
        if said.contains(words) {
            return;
        }
        assert_ne!(said, "done", "no {words:?} in {others:#?}");
        others.push(said);
    }
}

#[test]
fn a_warning_names_a_late_rank_and_the_call_goes_on() {
    as_rank(|config| {
        let comm = join(config)?;
        comm.all_reduce(&mut [0u8], Op::Min)?;
        if comm.rank() == 0 {
            thread::sleep(LATE);
        }
        comm.barrier()
    });
    let mut ranks = Job::on(2).launch();
    let warning = "rank 1 waits: after 1.5s, not all ranks have entered call 2, barrier: \
                   rank 0 last made call 1, all_reduce(1 u8, min)";
    await_warning(&mut ranks, warning);
    ranks.succeed();
}

#[test]
fn a_warning_names_a_late_message() {
    as_rank(|config| {
        let comm = join(config)?;
        if comm.rank() == 1 {
            return comm.receive(&mut [0u8], 0, 7).map(drop);
        }
        thread::sleep(LATE);
        comm.send(&[0u8], 1, 7)
    });
    let mut ranks = Job::on(2).launch();
    await_warning(&mut ranks, "rank 1 has waited 1.5s for a message with tag 7 from rank 0");
    ranks.succeed();
}

#[test]
fn a_warning_says_that_a_send_waits_for_the_budget() {
    const WITHIN_BUDGET: u32 = (256 << 20) / ((64 << 10) + 256);
    as_rank(|config| {
        let comm = join(config)?;
        let mut bytes = vec![0u8; 64 << 10];
        if comm.rank() == 1 {
            return (0..=WITHIN_BUDGET).try_for_each(|tag| comm.send(&bytes, 0, tag));
        }
        comm.probe(1, WITHIN_BUDGET - 1)?;
        thread::sleep(LATE);
        (0..=WITHIN_BUDGET).try_for_each(|tag| comm.receive(&mut bytes, 1, tag).map(drop))
    });
    let mut ranks = Job::on(2).launch();
    await_warning(&mut ranks, "they have used up the budget of 256 MiB for unexpected messages");
    ranks.succeed();
}

struct Reports;

impl io::Write for Reports {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        report(String::from_utf8_lossy(line));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
