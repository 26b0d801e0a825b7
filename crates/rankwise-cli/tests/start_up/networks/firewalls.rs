//! Paths between hosts that let calls through one way or not at all, or that drop large packets.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{array, fs, thread};

use rankwise::{Communicator, Config, Fault, Op};

use crate::hosts::Host;
use crate::rank::{self, as_rank, assert_failed, exercise, report, reports};
use crate::support::{Running, wait_until};

/// Ranks listen here, and meet elsewhere.
const PORTS: &str = "4000-4009";

/// Ranks go to the two hosts in turn. `settings` is told the host.
fn start<const N: usize>(hosts: &[Host; 2], settings: impl Fn(usize) -> String) -> [Running; N] {
    array::from_fn(|rank| {
        let place = format!("RANK={rank} SIZE={N} SECRET=sesame ROOT=10.77.0.1:29500");
        let settings = format!("{place} PORTS={PORTS} {}", settings(rank % 2));
        rank::start(hosts[rank % 2].command(""), &settings)
    })
}

fn filter(host: &Host, rule: &str) {
    host.run(&format!(
        "nft 'table inet wall {{ chain in {{ type filter hook input priority 0;
              iifname lan0 {rule}; }}; }}'"
    ));
}

fn block_calls(host: &Host, verdict: &str) {
    filter(host, &format!("tcp dport {PORTS} tcp flags syn / syn,ack {verdict}"));
}

fn await_line(rank: &Running, words: &str) {
    while !rank.lines(1)[0].contains(words) {}
}

#[test]
#[ignore = "needs root, for network namespaces"]
fn a_job_works_whichever_host_takes_no_calls() {
    as_rank(|| {
        let comm = Communicator::from_env()?;
        exercise(&comm)?;
        // Heartbeats get through, and so does all that survivors say to the first of them.
        thread::sleep(Config::from_env()?.heartbeat_timeout * 5 / 4);
        comm.barrier()?;
        // A rank that called `shrink` sooner would end that barrier for the others.
        comm.barrier().or_else(|error| match error.fault() {
            Some(Fault::Aborted { .. }) => Ok(()),
            _ => Err(error),
        })?;
        let shrunk = comm.shrink()?;
        assert!(shrunk.lost.is_empty(), "{:?}", shrunk.lost);
        exercise(&shrunk.communicator)
    });
    let ways = [(0, "drop"), (1, "drop"), (0, "reject with tcp reset"), (1, "reject")];
    let jobs = ways.map(|(walled, verdict)| {
        let hosts = Host::pair();
        block_calls(&hosts[walled], verdict);
        // With ten ranks, some pairs are no neighbours.
        (start::<10>(&hosts, |_| "IFNAME=lan0 HEARTBEAT_TIMEOUT=6".into()), hosts)
    });
    for (ranks, _hosts) in jobs {
        assert_eq!(reports(&ranks.map(Running::finish)).len(), 2 * 10);
    }
}

#[test]
#[ignore = "needs root, for network namespaces"]
fn a_rank_whose_address_leads_nowhere_works_and_its_exit_is_seen() {
    as_rank(|| {
        let comm = Communicator::from_env()?;
        exercise(&comm)?;
        let peer = 1 - comm.rank();
        if Config::from_env()?.address.is_some() {
            // An earlier death could fail the peer's last call above.
            comm.receive::<u8>(&mut [], peer, 1)?;
            // It runs no exit handler, and so doesn't leave in good order.
            panic!("{}", Command::new("true").exec());
        }
        let sent = comm.send::<u8>(&[], peer, 1);
        let error = sent.and_then(|()| comm.probe(comm.rank(), 0)).unwrap_err();
        assert!(error.to_string().contains("lost: it exited"), "{error}");
        Ok(())
    });
    let hosts = Host::pair();
    for (hidden, retries) in [(0, 0), (1, 0), (0, 1)] {
        let address = |host| if host == hidden { "ADDRESS=10.99.0.1" } else { "" };
        let ranks = start::<2>(&hosts, |host| format!("RETRIES={retries} {}", address(host)));
        rank::assert_job(&ranks.map(Running::finish), &[&[0], &[1]]);
    }
}

#[test]
#[ignore = "needs root, for network namespaces"]
fn start_up_names_both_addresses_if_neither_rank_can_call() {
    as_rank(|| Communicator::from_env().map(drop));
    let cases = [
        ("docker0", "accept", ["172.17.0.1:4000: "; 2]),
        ("lan0", "drop", ["10.77.0.1:4000: timed out", "10.77.0.2:4000: timed out"]),
        ("lan0", "reject with tcp reset", ["10.77.0.1:4000: Connection refused", "10.77.0.2:4000"]),
    ];
    for (interface, verdict, places) in cases {
        let hosts = Host::pair();
        hosts.iter().for_each(|host| block_calls(host, verdict));
        let ranks = start::<2>(&hosts, |_| format!("IFNAME={interface} HEARTBEAT_TIMEOUT=4"));
        for finished in ranks.map(Running::finish) {
            let advice = ["both run", "RANKWISE_IFNAME", "RANKWISE_PORTS", "RANKWISE_ADDRESS"];
            places.iter().chain(&advice).for_each(|words| assert_failed(&finished, words));
        }
    }
}

#[test]
#[ignore = "needs root, for network namespaces"]
fn a_link_that_neither_rank_can_dial_later_on_is_no_death() {
    as_rank(|| {
        let comm = Communicator::from_env()?;
        report("joined");
        wait_until(|| Path::new("walled").exists());
        // These two are no neighbours, so their monitors can't call each other either.
        let outcome = match comm.rank() {
            0 => comm.receive(&mut [0u8], 5, 0).map(drop),
            5 => comm.send(&[0u8], 0, 0).and_then(|()| comm.probe(5, 0).map(drop)),
            rank => comm.probe(rank, 0).map(drop),
        };
        let fault = outcome.as_ref().unwrap_err().fault();
        assert!(matches!(fault, Some(Fault::Link { ranks: [5, 0] | [0, 5], .. })), "{outcome:?}");
        outcome
    });
    for verdict in ["drop", "reject with tcp reset"] {
        let hosts = Host::pair();
        let ranks = start::<10>(&hosts, |_| "IFNAME=lan0 HEARTBEAT_TIMEOUT=5".into());
        ranks.iter().for_each(|rank| await_line(rank, "joined"));
        hosts.iter().for_each(|host| block_calls(host, verdict));
        hosts.iter().for_each(|host| fs::write(host.path("walled"), "").unwrap());
        for finished in ranks.map(Running::finish) {
            for words in ["call back at", "at 10.77.0.1:400", "at 10.77.0.2:400", "RANKWISE_PORTS"]
            {
                assert_failed(&finished, words);
            }
        }
    }
}

#[test]
#[ignore = "needs root, for network namespaces"]
fn a_path_that_drops_large_packets_is_named_with_its_mtu() {
    as_rank(|| {
        let comm = Communicator::from_env()?;
        comm.all_reduce(&mut vec![0u8; 100_000], Op::Max)?;
        // The kernel may have taken all that a rank had to send.
        comm.barrier()
    });
    let jobs = [(0, 0), (1, 0), (0, 3)].map(|(narrow, retries)| {
        let hosts = Host::pair();
        filter(&hosts[narrow], "meta length > 1400 drop");
        let settings = format!("IFNAME=lan0 HEARTBEAT_TIMEOUT=4 RETRIES={retries}");
        (start::<2>(&hosts, |_| settings.clone()), hosts, narrow)
    });
    let started = Instant::now();
    for (ranks, _hosts, narrow) in jobs {
        for finished in ranks.map(Running::finish) {
            let address = format!("bytes for 10.77.0.{}:", narrow + 1);
            for words in ["failed: timed out", &address, "packets of 1500 bytes", "MTU"] {
                assert_failed(&finished, words);
            }
        }
    }
    assert!(started.elapsed() < Duration::from_secs(30), "{:?}", started.elapsed());
}
