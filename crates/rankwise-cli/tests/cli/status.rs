//! `rankwise status`, beside jobs that stand still.

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rankwise::Op;

use crate::support::{Running, finish, rankwise, wait_until};

/// The cells of each row that `status` has for `process`. Other tests' jobs are there too.
fn rows_of(process: Pid) -> Vec<Vec<String>> {
    let cells = |line: &String| {
        Vec::from_iter(
            line.split("  ").map(str::trim).filter(|it| !it.is_empty()).map(String::from),
        )
    };
    let lines = finish(&mut rankwise("status")).success();
    lines.iter().map(cells).filter(|row| row.get(1) == Some(&process.to_string())).collect()
}

#[test]
fn it_shows_each_ranks_call_for_how_long_and_whom_it_waits_for() {
    let job = rankwise::spawn(2, |comm| {
        comm.barrier()?;
        if comm.rank() == 1 {
            let seconds = |cell: &str| cell.trim_end_matches(" s").parse::<f64>().unwrap();
            let is_waiting = |row: &Vec<String>| {
                let expected =
                    ["ranks [0, 1]", "in", &row[4], "call 2, all_reduce(77 u16, max)", "1"];
                row[0] == "0" && row[2..] == expected && seconds(&row[4]) >= 0.5
            };
            let is_late = |row: &Vec<String>| {
                row.len() == 6 && row[0] == "1" && row[3] == "after" && row[5] == "call 1, barrier"
            };
            let is_shown = || {
                let rows = rows_of(Pid::this());
                rows.iter().any(|row| row.len() == 7 && is_waiting(row)) && rows.iter().any(is_late)
            };
            wait_until(is_shown);
        }
        comm.all_reduce(&mut [0u16; 77], Op::Max)?;
        comm.barrier()
    });
    job.unwrap();
}

#[test]
fn it_shows_a_fault_as_plain_text() {
    let comm = rankwise::Communicator::new(&rankwise::Config::default()).unwrap();
    comm.abort("no \x1b[2J\nmore");
    let fault = String::from("Fault: rank 0 aborted: no  [2J more");
    wait_until(|| finish(&mut rankwise("status")).success().contains(&fault));
}

#[test]
fn a_stopped_rank_is_listed_and_holds_nothing_up() {
    let mut bench = rankwise("bench barrier -n 1000000000");
    let alone = Running::start(bench.envs([("RANKWISE_RANK", "0"), ("RANKWISE_SIZE", "1")]));
    wait_until(|| !rows_of(alone.pid()).is_empty());
    kill(alone.pid(), Signal::SIGSTOP).unwrap();
    wait_until(|| rows_of(alone.pid()).iter().any(|row| row[2] == "no answer: stopped?"));
}
