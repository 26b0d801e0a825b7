//! A job over verbs loses a rail in the middle of its calls, or is told to leave one.

use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use rankwise::{Communicator, Op, Transport};
use rankwise_tests::{Job, as_rank, report};

/// Runs a program of iproute2.
pub(crate) fn run(program: &str, words: &str) {
    assert!(env::var_os("RANKWISE_TESTS_IN_VM").is_some(), "it would break a real link");
    let mut command = Command::new(program);
    let status = command.env("PATH", "/sbin:/usr/bin:/bin").args(words.split(' ')).status();
    assert!(status.unwrap().success(), "{program} {words}");
}

fn ip(words: &str) {
    run("ip", words);
}

fn set_link(name: &str, state: &str) {
    ip(&format!("link set {name} {state}"));
}

/// Waits until both ends of a rail are up, and have their IPv4 addresses.
fn await_rail(name: &str) {
    let start = Instant::now();
    let works = |end: usize| {
        let port = format!("/sys/class/infiniband/{name}{end}/ports/1");
        let has = |file: &str, text| {
            fs::read_to_string(format!("{port}/{file}")).is_ok_and(|it| it.contains(text))
        };
        has("state", "ACTIVE") && (0..4).any(|index| has(&format!("gids/{index}"), "ffff:0a0"))
    };
    while !(0..2).all(works) {
        assert!(start.elapsed() < Job::TIME_LIMIT, "{name} stays down");
        thread::sleep(Duration::from_millis(20));
    }
}

/// Dropping it leaves the machine as it was.
pub(crate) struct SpareRail;

impl SpareRail {
    pub(crate) fn up() -> Self {
        let rail = Self;
        for name in ["spare0", "spare1"] {
            set_link(name, "up");
        }
        await_rail("rxe0_spare");
        rail
    }
}

impl Drop for SpareRail {
    fn drop(&mut self) {
        for name in ["spare0", "spare1"] {
            set_link(name, "down");
        }
        set_link("wire0", "up");
        await_rail("rxe");
    }
}

#[test]
#[ignore = "needs the virtual machine: cargo xtask rxe"]
fn in_the_vm_calls_in_place_stay_right_when_a_rail_goes_down() {
    as_rank(|mut config| {
        let rank = config.rank;
        config.rdma_device = vec![format!("rxe{rank}"), format!("rxe0_spare{rank}")];
        let comm = Communicator::new(&config)?;
        // The peer reads this where it lies.
        let mut values = comm.alloc::<u64>(100_003)?;
        for round in 0.. {
            values.iter_mut().zip(0..).for_each(|(it, at)| *it = (at + round) << rank);
            comm.all_reduce(&mut values, Op::Sum)?;
            assert!(values.iter().zip(0..).all(|(&it, at)| it == 3 * (at + round)), "{round}");
            if round == 0 {
                report(comm.nic().unwrap());
            }
            let mut fewest = [comm.reconnections(1 - rank)];
            comm.all_reduce(&mut fewest, Op::Min)?;
            if fewest[0] > 0 {
                break;
            }
        }
        let before = comm.nic().unwrap().counters();
        comm.broadcast(&mut values, 0)?;
        let after = comm.nic().unwrap().counters();
        assert!(rank == 0 || after.bytes_read > before.bytes_read, "nothing is lent on the backup");
        Ok(())
    });
    let _spare = SpareRail::up();
    let mut ranks = Job::on(2).over(Transport::Rdma).launch();
    assert_eq!([0, 1].map(|rank| ranks.next_report(rank)), ["rxe0:1", "rxe1:1"]);
    // Packets vanish first, which stops the ranks in a call. A post on a link that is going down
    // can spin in Soft-RoCE, and stall the machine for half a minute.
    ip("neighbour replace 10.7.0.2 dev wire0 lladdr 02:00:00:00:00:01 nud permanent");
    thread::sleep(Duration::from_millis(500));
    set_link("wire0", "down");
    ranks.succeed();
}

#[test]
#[ignore = "needs the virtual machine: cargo xtask rxe"]
fn in_the_vm_a_job_uses_both_rails_and_leaves_the_one_that_is_drained() {
    const RAILS: [&str; 2] = ["wire0", "spare0"];
    const LEN: usize = 1 << 20;
    as_rank(|mut config| {
        let rank = config.rank;
        config.rdma_device = vec![format!("rxe{rank}"), format!("rxe0_spare{rank}")];
        let comm = Communicator::new(&config)?;
        let sent = |rail| {
            let count = fs::read_to_string(format!("/sys/class/net/{rail}/statistics/tx_bytes"));
            count.unwrap().trim().parse::<usize>().unwrap()
        };
        let work_until_used = |expected: [bool; 2]| loop {
            let before = RAILS.map(sent);
            let mut values = vec![1 + rank as u8; LEN];
            comm.all_reduce(&mut values, Op::Sum)?;
            assert!(values.iter().all(|&it| it == 3));
            let is_used = [0, 1].map(|rail| sent(RAILS[rail]) - before[rail] > 16 << 10);
            let mut is_over = [u8::from(is_used == expected)];
            comm.all_reduce(&mut is_over, Op::Min)?;
            if is_over == [1] {
                return rankwise::Result::Ok(());
            }
        };
        for (drained, rail) in RAILS.into_iter().enumerate() {
            work_until_used([true; 2])?;
            comm.drain_interface(rail)?;
            work_until_used([0, 1].map(|it| it != drained))?;
            comm.restore_interface(rail)?;
        }
        Ok(())
    });
    let _spare = SpareRail::up();
    Job::on(2).over(Transport::Rdma).launch().succeed();
}
