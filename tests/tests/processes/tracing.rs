//! The timeline of processes, which may hang, die or fork.

use std::fs::File;
use std::thread;
use std::time::{Duration, Instant};

use rankwise::{Communicator, Op};
use rankwise_tests::{Job, as_rank, report};

use crate::allocations::live_bytes;
use crate::forks::fork_between_calls;

#[test]
fn a_hang_is_explained_while_it_lasts_and_after_a_kill() {
    as_rank(|config| {
        let comm = Communicator::new(&config)?;
        comm.all_reduce(&mut [1u32], Op::Sum)?;
        report("running");
        if comm.rank() == 0 {
            thread::sleep(Job::TIME_LIMIT);
        }
        report(comm.all_reduce(&mut [1u32], Op::Sum).unwrap_err().fault().unwrap());
        // It never drops its communicator.
        thread::sleep(Job::TIME_LIMIT);
        Ok(())
    });
    let (job, file) = Job::on("1,2").forcing("mesh").traced();
    let (mut ranks, start) = (job.launch(), Instant::now());
    assert_eq!([0, 1, 2].map(|rank| ranks.next_report(rank)), ["running"; 3]);
    loop {
        let timeline = file.read();
        let verdict = timeline.verdict();
        let words = "straggler: rank 0 was not seen in call 2 of the job";
        let [call, wait] =
            ["call", "wait"].map(|it| timeline.of(2, it).pop().filter(|it| it["ph"] == "B"));
        if verdict["args"]["absent_from"] == 2
            && verdict["name"].as_str().unwrap().starts_with(words)
            && call.is_some()
            && wait.is_some_and(|it| it["args"]["peer"] == 0)
        {
            break;
        }
        assert!(start.elapsed() < Job::TIME_LIMIT / 2, "{verdict} {call:?} {wait:?}");
        thread::sleep(Duration::from_millis(50));
    }

    ranks.kill(0);
    let errors = [1, 2].map(|rank| ranks.next_report(rank));
    drop(ranks);
    let timeline = file.read();
    assert_eq!(timeline.verdict()["args"]["rank"], 0);
    assert_eq!(timeline.of(0, "call").len(), 1);
    for (rank, error) in (1..).zip(errors) {
        assert!(timeline.of(rank, "call")[1]["args"]["error"].is_string());
        assert_eq!(timeline.of(rank, "fault")[0]["args"]["error"], error);
    }
}

#[test]
fn a_file_that_stays_locked_costs_slices_and_neither_memory_nor_progress() {
    const CALLS: usize = 150_000;
    as_rank(|config| {
        let comm = Communicator::new(&config)?;
        let frozen = File::open(config.trace.unwrap()).unwrap();
        frozen.lock().unwrap();
        let after = |calls| (0..calls).try_for_each(|_| comm.barrier()).map(|()| live_bytes());
        // By then the writer has taken the one batch that it keeps.
        after(1)?;
        thread::sleep(Duration::from_millis(300));
        let (before, now) = (after(2 * CALLS)?, after(CALLS)?);
        assert!(now < before + (1 << 20), "from {before} to {now}");
        frozen.unlock().unwrap();
        Ok(())
    });
    let (job, file) = Job::on(1).traced();
    job.launch().succeed();
    assert!(std::fs::read_to_string(file.path()).unwrap().contains("\"slices lost\""));
}

#[test]
fn a_forked_child_leaves_the_trace_to_its_parent() {
    as_rank(fork_between_calls);
    let (job, file) = Job::on(2).traced();
    job.launch().succeed();
    let timeline = file.read();
    let numbers = Vec::from_iter(timeline.of(1, "call").iter().map(|it| &it["args"]["call"]));
    assert!(numbers.len() > 6 && (1..).zip(&numbers).all(|it| **it.1 == it.0), "{numbers:?}");
}
