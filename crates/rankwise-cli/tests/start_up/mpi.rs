//! Under MPICH's `mpiexec` and Open MPI's `mpirun`.

use std::process::{Command, Stdio};

use crate::hosts::Host;
use crate::rank::{self, as_rank, assert_failed, assert_job, installed, program, reports};
use crate::support::{RANKWISE, Running, finish};

fn mpich(host: &Host, words: &str) -> Command {
    let mut command = host.command("");
    command.arg(installed("mpich", "mpiexec")).args(words.split_whitespace());
    // It passes the end of its input on, and dies of SIGPIPE if the job has been quicker.
    command.stdin(Stdio::piped());
    command
}

fn open_mpi(host: &Host, words: &str) -> Command {
    let mut command = host.command("");
    command.arg(installed("openmpi", "mpirun")).args(["--allow-run-as-root", "--oversubscribe"]);
    command.args(words.split_whitespace());
    command
}

#[test]
#[ignore = "needs root, MPICH and Open MPI"]
fn two_jobs_of_each_launcher_start_side_by_side_on_one_host() {
    as_rank(rank::join_twice);
    let host = Host::alone("node1");
    let launchers = [mpich, open_mpi, mpich, open_mpi];
    for job in launchers.map(|launcher| Running::start(launcher(&host, "-n 3").args(program()))) {
        let finished = [job.finish()];
        assert_job(&finished, &[&[0, 1, 2]]);
    }
}

#[test]
#[ignore = "needs root, MPICH and Open MPI"]
fn a_rank_that_never_joins_is_listed() {
    as_rank(rank::join_twice);
    let host = Host::alone("node1");
    for launcher in [mpich, open_mpi] {
        let mut job = launcher(&host, "-n 1");
        job.args(program()).args([":", "-n", "1", "true"]).env("RANKWISE_TIMEOUT", "0.5");
        assert_failed(&finish(&mut job), "ranks [1] did not arrive");
    }
}

#[test]
#[ignore = "needs root, MPICH and Open MPI"]
fn bench_joins_the_job_and_run_starts_its_own_inside_it() {
    as_rank(rank::join_twice);
    let host = Host::alone("node1");
    for launcher in [mpich, open_mpi] {
        rank::assert_one_bench(&finish(launcher(&host, "-n 3").args(rank::bench())), 3);
        let mut nested = launcher(&host, "-n 3");
        let inner =
            reports(&[finish(nested.args([RANKWISE, "run", "-n", "2", "--"]).args(program()))]);
        assert_eq!(inner, [["rank 0 in [[0, 1]]"; 3], ["rank 1 in [[0, 1]]"; 3]].concat());
    }
}

fn mpich_across(hosts: &[Host; 2]) -> Command {
    let ssh = hosts[0].ssh_to(&hosts[1]);
    mpich(&hosts[0], &format!("-launcher ssh -launcher-exec {ssh} -iface lan0 -hosts node1,node2"))
}

#[test]
#[ignore = "needs root and MPICH"]
fn mpich_carries_address_and_secret_across_hosts() {
    as_rank(rank::join_twice);
    let hosts = Host::pair();
    hosts[0].add_many_addresses();
    let finished = [finish(mpich_across(&hosts).args(["-n", "4"]).args(program()))];
    assert_job(&finished, &[&[0, 2], &[1, 3]]);

    let mut short = mpich_across(&hosts);
    short.args(["-n", "1"]).args(program()).args([":", "-n", "2", "true"]);
    assert_failed(&finish(short.env("RANKWISE_TIMEOUT", "1")), "ranks [1, 2] did not arrive");
}

#[test]
#[ignore = "needs root and MPICH"]
fn tune_measures_the_network_of_the_job_that_it_is_in() {
    let hosts = Host::pair();
    let finished = finish(mpich_across(&hosts).args(["-n", "2", RANKWISE, "tune"]));
    let row =
        |level: &str| Vec::from_iter(finished.stdout.iter().filter(|it| it.starts_with(level)));
    assert!(matches!(row("pod")[..], [row] if row.contains("ranks 0 and 1, TCP")), "{finished:#?}");
    assert!(row("host")[0].contains("the job lacks this level"), "{finished:#?}");
    assert!(hosts[0].path("rankwise-tuning.json").exists());
}

#[test]
#[ignore = "needs root, MPICH and Open MPI"]
fn the_innermost_launcher_wins() {
    as_rank(rank::join_twice);
    let host = Host::alone("node1");
    let [mpiexec, mpirun, prterun] =
        [("mpich", "mpiexec"), ("openmpi", "mpirun"), ("openmpi", "prterun")]
            .map(|(package, launcher)| installed(package, launcher));
    let options = "--allow-run-as-root --map-by :oversubscribe";
    let pod = "RANK=0 WORLD_SIZE=1 MASTER_ADDR=localhost MASTER_PORT=29500";
    for launchers in [
        format!("{pod} {mpiexec}"),
        format!("{pod} WORLD_SIZE=8 {mpirun} {options}"),
        format!("{pod} {prterun} {options}"),
        format!("{mpirun} {options} -n 1 {mpiexec}"),
        format!("{mpiexec} -n 1 {mpirun} {options}"),
        format!("{RANKWISE} run -n 1 -- {mpiexec}"),
    ] {
        let finished = finish(host.command(&launchers).args(["-n", "3"]).args(program()));
        assert_job(&[finished], &[&[0, 1, 2]]);
    }
    assert_failed(&finish(mpich(&host, "-pmi-port -n 2").args(program())), "without -pmi-port");
}
