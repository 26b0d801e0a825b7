//! Start-ups that wait for a rank that is late, gone or suspended.

use std::os::unix::process::CommandExt;
use std::time::Duration;
use std::{env, process, thread};

use nix::sys::signal::Signal;
use rankwise::Communicator;

use crate::rank::{self, as_rank, assert_failed, assert_job, exercise, program};
use crate::support::{Running, command, finish, rankwise, state, wait_until};

#[test]
fn run_ends_a_job_whose_rank_exits_before_it_joins() {
    as_rank(|| {
        let is_leaver = env::var("RANKWISE_RANK") == env::var("LEAVER");
        for _ in 0..env::var("ROUNDS").unwrap().parse().unwrap() {
            Communicator::from_env()?.barrier()?;
        }
        if is_leaver { Ok(()) } else { Communicator::from_env().map(drop) }
    });
    for (leaver, rounds, flags) in [("0", "0", ""), ("2", "0", "--keep-going"), ("1", "1", "")] {
        let mut job = rankwise(&format!("run -n 3 {flags} --"));
        let finished = finish(job.args(program()).envs([("LEAVER", leaver), ("ROUNDS", rounds)]));
        assert_failed(&finished, &format!("rank {leaver} exited before it joined"));
    }
}

fn start(test: &str, rank: usize, settings: &str) -> Running {
    let root = format!("@rankwise-{test}-{}", process::id());
    // The kernel hangs up on a group with a stopped member, if another test's job leaves it orphaned.
    let mut env = command("env");
    env.process_group(0);
    rank::start(env, &format!("RANK={rank} SIZE=3 ROOT={root} {settings}"))
}

#[test]
fn each_rank_warns_of_those_that_are_missing_and_waits_on() {
    as_rank(|| exercise(&Communicator::from_env()?));
    let start = |rank| start("warning", rank, "WARN_AFTER=0.2");
    let guest = start(1);
    guest.await_complaint("at start-up for rank 0");
    let root = start(0);
    for waiting in [&root, &guest] {
        waiting.await_complaint("at start-up for rank 2 to arrive");
    }
    assert_job(&[start(2), root, guest].map(Running::finish), &[&[0, 1, 2]]);
}

#[test]
fn a_job_that_is_suspended_past_its_timeout_starts_all_the_same() {
    as_rank(|| exercise(&Communicator::from_env()?));
    let start = |test, rank| start(test, rank, "WARN_AFTER=0.01 TIMEOUT=5");
    // In one job rank 1 has its seat, and in the other it still looks for rank 0.
    let early = [start("seated", 0), start("seated", 1), start("searching", 1)];
    for waiting in &early {
        waiting.await_complaint("at start-up");
    }
    early.iter().for_each(|it| it.signal(Signal::SIGSTOP));
    wait_until(|| early.iter().all(|it| state(it.pid()) == Some('T')));
    thread::sleep(Duration::from_secs(6));
    early.iter().for_each(|it| it.signal(Signal::SIGCONT));
    // Time enough to give up.
    thread::sleep(Duration::from_millis(300));
    let late = [start("seated", 2), start("searching", 0), start("searching", 2)];
    let ([root, seated, searching], [last, late_root, other]) = (early, late);
    for job in [[root, seated, last], [late_root, searching, other]] {
        assert_job(&job.map(Running::finish), &[&[0, 1, 2]]);
    }
}
