//! A network that has no room for some of the packets that answer reads.

use std::{env, fs};

use rankwise::Collective::{AllToAll, ReduceScatter};
use rankwise::Communicator;
use rankwise_tests::{Case, Style, as_rank, check};

use super::{on_one_rail, over_rdma};

const BACKLOG: &str = "/proc/sys/net/core/netdev_max_backlog";

/// Dropping it gives each CPU's queue of packets its former length.
struct ShortBacklog(String);

impl ShortBacklog {
    fn new(packets: usize) -> Self {
        assert!(env::var_os("RANKWISE_TESTS_IN_VM").is_some(), "it would slow a real network");
        let former = Self(fs::read_to_string(BACKLOG).unwrap());
        fs::write(BACKLOG, packets.to_string()).unwrap();
        former
    }
}

impl Drop for ShortBacklog {
    fn drop(&mut self) {
        fs::write(BACKLOG, &self.0).unwrap();
    }
}

/// The packets for which those queues have had no room.
fn dropped() -> u64 {
    let cpus = fs::read_to_string("/proc/net/softnet_stat").unwrap();
    cpus.lines().map(|it| u64::from_str_radix(it.split(' ').nth(1).unwrap(), 16).unwrap()).sum()
}

#[test]
#[ignore = "needs the virtual machine: cargo xtask rxe"]
fn in_the_vm_a_read_whose_answer_finds_no_room_is_not_taken_for_done() {
    as_rank(|mut config| {
        // Lost packets are sent again after 67 ms.
        config.rdma_timeout = 14;
        for config in [on_one_rail(config.clone()), config] {
            let comm = Communicator::new(&config)?;
            let cases = [AllToAll, ReduceScatter].map(|it| Case::new(it, 200_003));
            let cases = Style::all().map(|style| cases.clone().map(|it| it.styled([style])));
            check(&comm, cases.as_flattened());
        }
        Ok(())
    });
    let _backlog = ShortBacklog::new(63);
    let before = dropped();
    over_rdma(2).launch().succeed();
    assert!(dropped() > before, "no queue has overflowed");
}
