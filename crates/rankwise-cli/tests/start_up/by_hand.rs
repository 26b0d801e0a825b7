//! Jobs that need no outside part.

use std::{fs, process};

use rankwise::{Communicator, Message, Op, Result};

use crate::rank::{self, as_rank, assert_failed, assert_job, exercise, report, reports};
use crate::support::{RANKWISE, command, finish, rankwise, wait_until};

#[test]
fn a_rank_table_and_a_rank_are_enough() {
    as_rank(rank::join_twice);
    // A loopback address of this process's own, so that the usual port is free there.
    let [_, high, middle, low] = process::id().to_be_bytes();
    let table = format!(
        r#"{{"version": "1.0", "status": "completed", "server_list": [
            {{"server_id": "127.{}.{middle}.{low}", "device": [{{"rank_id": 0, "device_id": 0}}]}},
            {{"server_id": "127.0.0.1", "device": [{{"rank_id": 1, "device_id": 0}}]}}]}}"#,
        high + 128
    );
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, table).unwrap();
    let settings = |rank| format!("RANK={rank} RANK_TABLE={}", file.path().display());
    let ranks = [1, 0].map(|rank| rank::start(command("env"), &settings(rank)));
    assert_job(&ranks.map(|rank| rank.finish()), &[&[0], &[1]]);
}

#[test]
fn two_hundred_and_fifty_six_ranks_start() {
    as_rank(|| {
        let comm = Communicator::from_env()?;
        comm.barrier().map(|()| report(comm.size()))
    });
    assert_eq!(reports(&[finish(rankwise("run -n 256 --").args(rank::program()))]), ["256"; 256]);
}

#[test]
fn a_ring_opens_two_links_a_rank_and_starting_opens_only_those_for_heartbeats() {
    as_rank(|| {
        let comm = Communicator::from_env()?;
        let connections = || rank::tcp_sockets().iter().filter(|socket| !socket.listens).count();
        comm.all_reduce(&mut [1u8; 1000], Op::Sum)?;
        // Heartbeats take one each way with six neighbours. Of two calls that cross, one soon closes.
        wait_until(|| connections() == 12 + 2);
        report("counted");
        // No one closes a link before all have counted.
        comm.all_reduce(&mut [1u8; 1000], Op::Sum)
    });
    let mut job = rankwise("run --hosts 8x1 --");
    let finished = finish(job.args(rank::program()).env("RANKWISE_TEMPLATE", "ring"));
    assert_eq!(reports(&[finished]), ["counted"; 8]);
}

/// Opens the message lane to each peer.
fn write_to_all(comm: &Communicator) -> Result<()> {
    let mut inbox = vec![[0u8]; comm.size()];
    let receives = inbox.iter_mut().enumerate().map(|(peer, it)| Message::receive(it, peer, 0));
    let sends = (0..comm.size()).map(|peer| Message::send(&[1u8], peer, 0));
    comm.batch(receives.chain(sends)).and_then(|_| comm.barrier())
}

#[test]
fn a_subgroup_takes_no_descriptor() {
    as_rank(|| {
        // The sockets for heartbeats open in their own time.
        let files =
            || fs::read_dir("/proc/self/fd").unwrap().flat_map(|it| it.unwrap().path().read_link());
        let open = || files().filter(|it| !it.to_string_lossy().starts_with("socket:")).count();
        let use_all_lanes = |comm: &Communicator| {
            comm.all_to_all(&[0u8; 5], &mut [0; 5]).and_then(|()| write_to_all(comm))
        };
        let comm = Communicator::from_env()?;
        use_all_lanes(&comm)?;
        let before = open();
        let subgroup = comm.duplicate()?;
        use_all_lanes(&subgroup)?;
        report(open() - before);
        // No one closes a link before all have counted.
        comm.barrier()
    });
    let finished = finish(rankwise("run -n 5 --").args(rank::program()));
    assert_eq!(reports(&[finished]), ["0"; 5]);
}

#[test]
fn a_low_limit_on_descriptors_gives_a_need_that_is_enough() {
    as_rank(|| {
        let comm = Communicator::from_env()?;
        exercise(&comm).and_then(|()| write_to_all(&comm))
    });
    let under = |limit: &str| {
        let script = format!(r#"ulimit -n {limit}; exec "$@""#);
        let mut job = rankwise("run -n 48 --keep-going -- sh -c");
        finish(job.args([&script, "sh"]).args(rank::program()))
    };
    // Too low to meet, and too low only for the links.
    for limit in ["20", "100"] {
        let refused = under(limit);
        assert_failed(&refused, &format!("open files, and the limit is {limit}; raise it"));
        let said = refused.stderr.concat();
        let need = said.split_once("`ulimit -n ").unwrap().1.split_once('`').unwrap().0;
        assert_job(&[under(need)], &[&Vec::from_iter(0..48)]);
    }
}

#[test]
fn a_launchers_job_of_one_is_joined_unless_more_ranks_are_asked_for() {
    let bench = |flags: &[&str]| {
        let variables = ["RANK=0", "WORLD_SIZE=1"];
        finish(command("env").args(variables).args(rank::bench()).args(flags))
    };
    rank::assert_one_bench(&bench(&[]), 1);
    rank::assert_one_bench(&bench(&["--ranks", "3"]), 3);
    let malformed = ["RANK=one", "WORLD_SIZE=2", RANKWISE, "bench", "barrier"];
    finish(command("env").args(malformed)).assert_refused(r#"RANK is "one""#);
}
