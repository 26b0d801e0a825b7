//! Who can get in, and where the secret goes.

use std::io::{Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::os::unix::process::parent_id;
use std::path::Path;
use std::time::Duration;
use std::{env, fs, process, thread};

use rankwise::Communicator;

use crate::hosts::Host;
use crate::rank::{self, as_rank, assert_failed, assert_job, exercise, report, reports};
use crate::support::{Running, command, finish, rankwise};

#[test]
fn under_run_there_is_no_network_socket_and_no_secret_on_a_command_line() {
    as_rank(|| {
        let comm = Communicator::from_env()?;
        assert!(env::var("RANKWISE_ROOT").unwrap().starts_with('@'));
        exercise(&comm)?;
        assert_eq!(rank::tcp_sockets().len(), 0);
        let secret = env::var("RANKWISE_SECRET").unwrap();
        for pid in [process::id(), parent_id()] {
            assert!(!fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap().contains(&secret));
        }
        Ok(())
    });
    let finished = [finish(rankwise("run -n 3 --").args(rank::program()))];
    assert_job(&finished, &[&[0, 1, 2]]);
}

/// The settings of a job of `size` at a loopback address of this process's own.
fn over_tcp(size: usize, port: u16) -> String {
    let [_, high, middle, low] = process::id().to_be_bytes();
    format!("SIZE={size} TRANSPORT=tcp ROOT=127.{}.{middle}.{low}:{port}", high + 128)
}

#[test]
fn a_job_without_a_secret_admits_only_ranks_with_its_home() {
    as_rank(rank::join_twice);
    let [home, other_home] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let start = |rank, home: &Path| {
        let mut env = command("env");
        env.env("HOME", home);
        rank::start(env, &format!("{} RANK={rank}", over_tcp(3, 29514)))
    };
    let [root, early] = [0, 1].map(|rank| start(rank, home.path()));
    assert_failed(&start(2, other_home.path()).finish(), "the same RANKWISE_SECRET");
    assert_job(&[start(2, home.path()), root, early].map(Running::finish), &[&[0, 1, 2]]);
    let file = fs::metadata(home.path().join(".rankwise-secret")).unwrap();
    assert_eq!(file.permissions().mode() & 0o777, 0o600);
}

#[test]
fn with_no_home_and_no_secret_a_rank_does_not_listen_beyond_its_host() {
    as_rank(rank::join_twice);
    let mut env = command("env");
    env.env("HOME", "/proc/nowhere");
    let refused = rank::start(env, "RANK=0 SIZE=2 ROOT=node1:29515").finish();
    assert_failed(&refused, "or give all ranks the same RANKWISE_SECRET");
}

#[test]
fn a_rank_of_an_earlier_attempt_is_refused_at_a_given_root() {
    as_rank(rank::join_twice);
    let start = |rank, restarts| {
        let step = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=1";
        let variables = format!("{step} SLURM_PROCID={rank} SLURM_RESTART_COUNT={restarts}");
        let mut env = command("env");
        env.args(variables.split(' '));
        rank::start(env, &format!("ROOT=@rankwise-attempts-{}", process::id()))
    };
    let root = start(0, 1);
    assert_failed(&start(1, 0).finish(), "another attempt");
    assert_job(&[start(1, 1), root].map(Running::finish), &[&[0, 1]]);
}

#[test]
fn a_given_secret_is_never_logged() {
    let job = over_tcp(3, 29513);
    let closed = [0, 1, 2].map(|rank| {
        let settings = format!("{job} RANK={rank} LOG=trace SECRET=sesame");
        let settings = settings.split(' ').map(|setting| format!("RANKWISE_{setting}"));
        Running::start(command("env").args(settings).args(rank::bench()))
    });
    let closed = closed.map(Running::finish);
    rank::assert_one_bench(&closed[0], 3);
    let said = format!("{closed:?}");
    assert!(said.contains("link opened") && !said.contains("sesame"), "{said}");
}

#[test]
#[ignore = "needs root"]
fn another_user_does_not_get_in_even_with_the_secret() {
    as_rank(|| {
        if nix::unistd::geteuid().is_root() {
            return exercise(&Communicator::from_env()?);
        }
        report(Communicator::from_env().unwrap_err());
        // Rank 0 checks too: a caller of its own user would get a challenge for this.
        let root = SocketAddr::from_abstract_name("job").unwrap();
        let mut socket = UnixStream::connect_addr(&root).unwrap();
        thread::sleep(Duration::from_millis(10));
        let _ = socket.write_all(&b"rankwise".repeat(7));
        report(socket.read(&mut [0; 32]).unwrap_or(0));
        Ok(())
    });
    let (host, job) = (Host::alone("node1"), "SIZE=2 ROOT=@job SECRET=sesame");
    let root = rank::start(host.command(""), &format!("{job} RANK=0"));

    // The build may lie where others can't read it.
    let mut program = rank::program();
    fs::set_permissions(host.path(""), fs::Permissions::from_mode(0o755)).unwrap();
    finish(host.command("install").args([&program[2], "program"])).success();
    program[2] = "./program".into();
    let settings = format!("{job} RANK=1");
    let mut stranger = host.command("setpriv --reuid=65534 --regid=65534 --clear-groups env");
    stranger.args(settings.split(' ').map(|it| format!("RANKWISE_{it}"))).args(program);
    let refusal =
        "rank 1 could not start: could not reach rank 0 at @job: it belongs to another user";
    let reports = reports(&[finish(&mut stranger)]);
    assert!(reports[0] == "0" && reports[1].starts_with(refusal), "{reports:?}");

    let guest = rank::start(host.command(""), &settings);
    assert_job(&[root.finish(), guest.finish()], &[&[0, 1]]);
}
