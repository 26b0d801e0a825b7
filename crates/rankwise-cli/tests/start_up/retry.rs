//! Links between hosts are reset, taken down and black-holed while a job runs.

use std::path::Path;
use std::time::{Duration, Instant};
use std::{array, fs, process, thread};

use rankwise::{Communicator, Config, Op, Result, Rights};

use crate::hosts::Host;
use crate::rank::{self, as_rank, assert_failed, report, reports};
use crate::support::{Running, wait_until};

/// Several tiles.
const LEN: usize = 300_007;
/// Starts a rank's first report, which ends with its process's number on its host.
pub(crate) const RUNNING: &str = "running as ";

/// Two hosts with the rails `lan0` and `lan1`, and an empty chain of rules for what comes in.
pub(crate) fn hosts() -> [Host; 2] {
    let hosts = Host::pair();
    hosts[0].wire_to(&hosts[1], "lan1");
    for (host, number) in hosts.iter().zip(1..) {
        host.run(&format!(
            "ip address add 10.78.0.{number}/24 dev lan1; ip link set lan1 up
             nft add table inet test
             nft add chain inet test in '{{ type filter hook input priority 0; }}'"
        ));
    }
    hosts
}

pub(crate) fn add_rule(hosts: &[Host], rule: &str) {
    hosts.iter().for_each(|host| host.run(&format!("nft add rule inet test in '{rule}'")));
}

/// Starts ranks on the two hosts in turn, and waits until each has done a round.
pub(crate) fn start<const N: usize>(hosts: &[Host; 2], settings: &str) -> [Running; N] {
    start_with_pids(hosts, settings).0
}

fn start_with_pids<const N: usize>(
    hosts: &[Host; 2],
    settings: &str,
) -> ([Running; N], [String; N]) {
    let ranks = array::from_fn(|rank| {
        let place = format!("RANK={rank} SIZE={N} SECRET=sesame ROOT=10.77.0.1:29500");
        rank::start(hosts[rank % 2].command(""), &format!("{place} {settings}"))
    });
    let pid = |rank: &Running| loop {
        if let Some((_, pid)) = rank.lines(1)[0].split_once(RUNNING) {
            break pid.to_owned();
        }
    };
    let pids = ranks.each_ref().map(pid);
    (ranks, pids)
}

/// Works until each rank has reconnected to the other host so often.
fn work_until_reconnected(times: u64) -> Result<()> {
    work_until(|comm| (0..comm.size()).map(|peer| comm.reconnections(peer)).sum::<u64>() >= times)
}

/// Checks collectives in place, messages in a subgroup and a window, round after round, until it
/// `is_enough` for each rank.
pub(crate) fn work_until(mut is_enough: impl FnMut(&Communicator) -> bool) -> Result<()> {
    let comm = Communicator::from_env()?;
    let (rank, size) = (comm.rank(), comm.size());
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    let (subgroup, window) = (comm.duplicate()?, comm.window::<u64>(LEN, Rights::ReadWrite)?);
    let (mut values, mut received) = (comm.alloc::<u64>(LEN)?, vec![0; LEN]);
    for round in 0.. {
        let of = |rank: usize| (round..).map(move |at: u64| at << rank).take(LEN);
        values.iter_mut().zip(of(rank)).for_each(|(it, value)| *it = value);
        subgroup.send_recv(&values, next, &mut received, previous, 0)?;
        assert!(received.iter().copied().eq(of(previous)), "a message in round {round}");

        window.put_notify(next, 0, &values)?;
        window.wait(previous)?;
        window.get(next, 0, &mut received)?;
        assert!(received == *values, "the window in round {round}");

        comm.all_reduce(&mut values, Op::Sum)?;
        let sums = of(0).map(|at| at * ((1 << size) - 1));
        assert!(values.iter().copied().eq(sums), "the sum in round {round}");

        let mut all = [u8::from(is_enough(&comm))];
        comm.all_reduce(&mut all, Op::Min)?;
        if round == 0 {
            report(format_args!("{RUNNING}{}", process::id()));
        } else if all == [1] {
            break;
        }
    }
    report("done");
    Ok(())
}

#[track_caller]
pub(crate) fn assert_done<const N: usize>(ranks: [Running; N]) {
    assert_eq!(reports(&ranks.map(Running::finish)), ["done"; N]);
}

#[test]
#[ignore = "needs root, for network namespaces"]
fn calls_stay_right_under_resets_in_the_middle_of_their_data() {
    as_rank(|| work_until_reconnected(10));
    let hosts = hosts();
    let ranks: [_; 3] = start(&hosts, "RETRIES=50 RETRY_WAIT=0.2 IFNAME=lan0");
    add_rule(
        &hosts,
        "iifname lan0 meta length > 1000 numgen inc mod 97 == 96 reject with tcp reset",
    );
    assert_done(ranks);
}

#[test]
#[ignore = "needs root, for network namespaces"]
fn a_rail_that_goes_down_is_replaced_by_another_address() {
    as_rank(|| work_until_reconnected(1));
    let hosts = hosts();
    let ranks: [_; 3] = start(&hosts, "RETRIES=20 RETRY_WAIT=0.5");
    hosts[1].run("ip link set lan0 down");
    assert_done(ranks);
}

#[test]
#[ignore = "needs root, for network namespaces"]
fn a_black_hole_is_left_for_a_listed_interface_or_a_tables_backup_address() {
    as_rank(|| work_until_reconnected(1));
    for by_table in [false, true] {
        let (hosts, retry) = (hosts(), "RETRIES=20 RETRY_WAIT=0.5");
        let server = |rank: usize| {
            let number = rank + 1;
            format!(
                r#"{{"server_id": "10.77.0.{number}", "device": [{{"rank_id": "{rank}",
                "device_id": "0", "device_ip": "10.99.0.1", "backup_device_ip": "10.78.0.{number}"}}]}}"#
            )
        };
        let (path, servers) = (hosts[0].path("table.json"), [0, 1].map(server).join(","));
        let table =
            format!(r#"{{"version": "1.2", "status": "completed", "server_list": [{servers}]}}"#);
        fs::write(&path, table).unwrap();
        let rails = if by_table {
            format!("RANK_TABLE={}", path.display())
        } else {
            "IFNAME=lan0,lan1".into()
        };
        let ranks: [_; 2] = start(&hosts, &format!("{retry} {rails}"));
        add_rule(&hosts, "iifname lan0 drop");
        assert_done(ranks);
    }
}

#[test]
#[ignore = "needs root, for network namespaces"]
fn a_lone_rail_may_come_back_within_the_tries() {
    as_rank(|| work_until_reconnected(1));
    let hosts = hosts();
    let ranks: [_; 2] = start(&hosts, "RETRIES=40 RETRY_WAIT=0.5 IFNAME=lan0");
    add_rule(&hosts, "iifname lan0 drop");
    // Long enough for both ends to give the connection up.
    thread::sleep(Duration::from_secs(6));
    hosts.iter().for_each(|host| host.run("nft flush chain inet test in"));
    assert_done(ranks);
}

#[test]
#[ignore = "needs root, for network namespaces"]
fn a_rank_whose_last_message_falls_into_a_black_hole_sends_it_again_before_it_leaves() {
    as_rank(|| {
        let (comm, mut word) = (Communicator::from_env()?, [7u64]);
        comm.send_recv(&[0u64], 1 - comm.rank(), &mut [0], None, 0)?;
        report(RUNNING);
        if comm.rank() == 1 {
            wait_until(|| Path::new("cut").exists());
            comm.send(&[42u64], 0, 0)?;
        } else {
            comm.receive(&mut word, 1, 0)?;
            assert_eq!(word, [42]);
        }
        report("done");
        Ok(())
    });
    let hosts = hosts();
    let ranks: [_; 2] = start(&hosts, "RETRIES=10 RETRY_WAIT=2");
    add_rule(&hosts, "iifname lan0 drop");
    fs::write(hosts[1].path("cut"), "").unwrap();
    assert_done(ranks);
}

#[test]
#[ignore = "needs root, for network namespaces"]
fn heartbeats_move_to_the_other_rail_too() {
    as_rank(|| {
        let comm = Communicator::from_env()?;
        comm.barrier()?;
        report(RUNNING);
        wait_until(|| comm.reconnections(1 - comm.rank()) > 0);
        thread::sleep(Config::from_env()?.heartbeat_timeout);
        comm.barrier().map(|()| report("done"))
    });
    let hosts = hosts();
    let ranks: [_; 2] = start(&hosts, "RETRIES=20 RETRY_WAIT=0.5 HEARTBEAT_TIMEOUT=6");
    add_rule(&hosts, "iifname lan0 drop");
    assert_done(ranks);
}

#[test]
#[ignore = "needs root, for network namespaces"]
fn with_no_way_left_the_tries_end_in_an_error_that_names_the_peer() {
    as_rank(|| work_until_reconnected(u64::MAX));
    let hosts = hosts();
    // The other rail works, but isn't offered.
    let ranks: [_; 2] = start(&hosts, "RETRIES=2 RETRY_WAIT=0.5 IFNAME=lan0");
    let cut = Instant::now();
    add_rule(&hosts, "iifname lan0 drop");
    for (rank, finished) in ranks.map(Running::finish).iter().enumerate() {
        let link = format!("the link from rank {rank} to rank {}", 1 - rank);
        assert_failed(finished, &format!("{link} failed: its host gave no answer"));
        assert_failed(finished, "and 2 tries in");
    }
    assert!(cut.elapsed() < Duration::from_secs(20), "{:?}", cut.elapsed());
}

#[test]
#[ignore = "needs root, for network namespaces"]
fn a_rank_that_is_killed_is_lost_without_waiting_for_the_tries() {
    as_rank(|| work_until_reconnected(u64::MAX));
    // The higher rank dials and the lower waits, so they learn of it in different ways.
    for victim in [0, 1] {
        let hosts = hosts();
        let (ranks, pids) = start_with_pids::<2>(&hosts, "RETRIES=100 RETRY_WAIT=10");
        let killed = Instant::now();
        hosts[victim].run(&format!("kill -KILL {}", pids[victim]));
        assert_failed(&ranks.map(Running::finish)[1 - victim], &format!("rank {victim} lost"));
        assert!(killed.elapsed() < Duration::from_secs(8), "{:?}", killed.elapsed());
    }
}
