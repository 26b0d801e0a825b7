//! Start-up on ports that don't all reach one another.

use std::time::{Duration, Instant};

use rankwise::{Communicator, Config, Transport};
use rankwise_tests::{Case, Job, as_rank, check, report};

use crate::rdma_failover::{SpareRail, run};

/// The devices at the two ends of each rail, which reach no others.
const RAILS: [[&str; 2]; 2] = [["rxe0:1", "rxe1:1"], ["rxe0_spare0:1", "rxe0_spare1:1"]];

/// Has the first rail lose packets of over 4 KiB in one direction, as a switch with a small MTU does.
struct NarrowWire;

impl NarrowWire {
    fn new() -> Self {
        run("tc", "qdisc add dev wire1 ingress");
        run(
            "tc",
            "filter add dev wire1 ingress protocol ip u32 match u16 0x1000 0x1000 at 2 action drop",
        );
        Self
    }
}

impl Drop for NarrowWire {
    fn drop(&mut self) {
        run("tc", "qdisc delete dev wire1 ingress");
    }
}

/// Makes every collective, and gives the port that carried them.
fn carrier(comm: &Communicator) -> String {
    check(comm, &Case::every_collective(comm.size(), 5000));
    comm.nic().map_or("TCP".into(), ToString::to_string)
}

/// A rank of one of two hosts, each of which has one end of both rails.
fn join_with_both_rails(mut config: Config) -> rankwise::Result<()> {
    let host = 2 * config.rank / config.size;
    config.rdma_device = RAILS.map(|rail| rail[host].to_owned()).into();
    report(carrier(&Communicator::new(&config)?));
    Ok(())
}

fn carriers(job: &Job) -> Vec<String> {
    let mut ranks = job.launch();
    let carriers = (0..job.size()).map(|rank| ranks.next_report(rank)).collect();
    ranks.succeed();
    carriers
}

#[track_caller]
fn assert_on_one_rail(carriers: &[String]) {
    let has_all = |rail: &[&str; 2]| carriers.iter().all(|it| rail.contains(&it.as_str()));
    assert!(RAILS.iter().any(has_all), "{carriers:?}");
}

#[test]
#[ignore = "needs the virtual machine: cargo xtask rxe"]
fn in_the_vm_processes_and_threads_on_isolated_rails_all_move_to_one() {
    as_rank(join_with_both_rails);
    let _spare = SpareRail::up();
    assert_on_one_rail(&carriers(&Job::on("2,2")));
    assert_on_one_rail(&Job::on("2,2").run(|comm| Ok(carrier(comm))));
}

#[test]
#[ignore = "needs the virtual machine: cargo xtask rxe"]
fn in_the_vm_ranks_leave_a_rail_that_drops_full_packets() {
    as_rank(join_with_both_rails);
    let _spare = SpareRail::up();
    assert_eq!(carriers(&Job::on("1,1")), RAILS[0]);
    let _narrow = NarrowWire::new();
    assert_eq!(carriers(&Job::on("1,1")), RAILS[1]);
}

#[test]
#[ignore = "needs the virtual machine: cargo xtask rxe"]
fn in_the_vm_with_no_way_round_a_narrow_wire_auto_takes_tcp_and_rdma_says_why() {
    as_rank(|mut config| {
        config.rdma_device = vec![RAILS[0][config.rank].into()];
        let start = Instant::now();
        let joined = Communicator::new(&config);
        // With a channel's patience, the two probes would take 17 s.
        assert!(start.elapsed() < Duration::from_secs(15), "{:?}", start.elapsed());
        report(joined.map_or_else(|error| error.to_string(), |comm| carrier(&comm)));
        Ok(())
    });
    let _narrow = NarrowWire::new();
    assert_eq!(carriers(&Job::on("1,1")), ["TCP"; 2]);
    let expected = "RANKWISE_TRANSPORT: it is rdma, but rxe0:1 (10.7.0.1) of rank 0 can't reach \
                    rxe1:1 (10.7.0.2) of rank 1: small packets arrive, but those of 4096 bytes \
                    timed out, so lower the ports' MTU";
    for error in carriers(&Job::on(2).over(Transport::Rdma)) {
        assert!(error.starts_with(expected), "{error}");
    }
}
