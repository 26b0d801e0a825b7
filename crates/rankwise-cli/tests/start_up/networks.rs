//! Finding an address that works between hosts.

mod firewalls;
mod machines;

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs, io, thread};

use rankwise::{Communicator, Config, Result, Store};

use crate::hosts::Host;
use crate::rank::{self, as_rank, assert_failed, assert_job, exercise, report, reports};
use crate::support::{Finished, Running};

/// Ranks 2 and 3 share a host with ranks 0 and 1, and each host dials the other.
const ALTERNATING: &[&[usize]] = &[&[0, 2], &[1, 3]];

/// Runs four ranks, on the two hosts in turn. Rank 0 starts last.
fn run(hosts: &[Host; 2], settings: impl Fn(usize) -> String) -> [Finished; 4] {
    let mut ranks = [3, 2, 1, 0].map(|rank| {
        let mut env = hosts[rank % 2].command("");
        env.env("SHARED_FOLDER", hosts[0].path(""));
        rank::start(env, &format!("RANK={rank} SIZE=4 SECRET=sesame {}", settings(rank)))
    });
    ranks.reverse();
    ranks.map(Running::finish)
}

/// A store in a folder that the hosts share.
struct Folder(PathBuf);

impl Store for Folder {
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        fs::write(self.0.join("draft"), value)?;
        fs::rename(self.0.join("draft"), self.0.join(key.replace('/', "-")))
    }

    fn get(&self, key: &str) -> io::Result<Option<Vec<u8>>> {
        Ok(fs::read(self.0.join(key.replace('/', "-"))).ok())
    }
}

/// Joins at the root if there is one, and else through the folder.
fn join() -> Result<Communicator> {
    let (config, folder) =
        (Config::from_env()?, Folder(env::var_os("SHARED_FOLDER").unwrap().into()));
    if config.root.is_some() {
        Communicator::new(&config)
    } else {
        Communicator::from_store(&config, folder)
    }
}

#[test]
#[ignore = "needs root, for network namespaces"]
fn a_name_that_leads_to_loopback_and_a_shared_docker0_address_do_no_harm() {
    as_rank(|| exercise(&join()?));
    let hosts = Host::pair();
    // With the same ports on both hosts, docker0's address leads to a rank, but the wrong one.
    for settings in
        ["ROOT=node1:29500", "ROOT=node1:29500 PORTS=29500-29502", "", "PORTS=4000-4001"]
    {
        assert_job(&run(&hosts, |_| settings.into()), ALTERNATING);
    }
}

#[test]
#[ignore = "needs root, for network namespaces"]
fn ipv6_alone_will_do() {
    as_rank(|| exercise(&join()?));
    let hosts = Host::pair_at(["fd77::1", "fd77::2"], "64 nodad");
    for (host, name) in hosts.iter().zip(["node1", "node2"]) {
        host.run(&format!("ip address del 127.0.0.1/8 dev lo; echo ::1 {name} >> hosts"));
    }
    for settings in ["ROOT=[fd77::1]:29500", "ROOT=node1:29500", "", "IFNAME=lan0"] {
        assert_job(&run(&hosts, |_| settings.into()), ALTERNATING);
    }
}

#[test]
#[ignore = "needs root, for network namespaces"]
fn an_id_that_the_program_passes_round_crosses_hosts() {
    as_rank(|| {
        let (config, folder) =
            (Config::from_env()?, Folder(env::var_os("SHARED_FOLDER").unwrap().into()));
        if config.rank == 0 {
            folder.set("id", config.new_job_id()?.to_text().as_bytes()).unwrap();
        }
        let text = loop {
            match folder.get("id").unwrap() {
                Some(bytes) => break String::from_utf8(bytes).unwrap(),
                None => thread::sleep(Duration::from_millis(5)),
            }
        };
        exercise(&Communicator::from_id(&config, &text.parse().unwrap())?)
    });
    assert_job(&run(&Host::pair(), |_| String::new()), ALTERNATING);
}

#[test]
#[ignore = "needs root, for network namespaces"]
fn the_interface_the_address_and_the_ports_are_kept_to() {
    as_rank(|| {
        let comm = join()?;
        comm.all_to_all(&[0u8; 4], &mut [0; 4])?;
        rank::tcp_sockets().iter().filter(|it| it.listens).for_each(|it| report(&it.address));
        comm.barrier()
    });
    let hosts = Host::pair();
    hosts[1].run("ip address add 10.77.0.9/24 dev lan0");
    let choices = ["IFNAME=lan0 PORTS=4000-4001", "ADDRESS=10.77.0.9 PORTS=5000-5001"];
    let finished = run(&hosts, |rank| format!("ROOT=node1:29500 {}", choices[rank % 2]));
    let expected = ["10.77.0.1:4000", "10.77.0.1:4001", "10.77.0.9:5000", "10.77.0.9:5001"];
    assert_eq!(reports(&finished), expected);
}

#[test]
#[ignore = "needs root, for network namespaces"]
fn a_failure_lists_each_address_that_was_tried() {
    as_rank(|| exercise(&join()?));
    let hosts = Host::pair();
    hosts[1].run("ip link set lan0 down");
    let [root, guest, neighbour, _] = run(&hosts, |_| "PORTS=5000-5001 TIMEOUT=4".into());
    for told in [root, neighbour] {
        assert_failed(&told, "ranks [1, 3] did not arrive within 4s");
    }
    assert_failed(&guest, "at 10.77.0.1:5000: Network is unreachable");
    assert_failed(&guest, "at 172.17.0.1:5000: Connection refused");
    assert_failed(&guest, "at 10.66.0.1:5000: ");
}
