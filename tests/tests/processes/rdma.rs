//! Whole jobs over verbs. The counters show that the bytes went that way.

mod congestion;
mod guest;
mod probe;

use rankwise::Collective::{AllReduce, Broadcast};
use rankwise::{Communicator, Config, Nic, RdmaCounters, RdmaOptions, Rights, Transfer, Transport};
use rankwise_tests::{Case, Job, Memory, Style, as_rank, check, report};

use crate::rdma_failover::run;
use crate::{allocations, collectives, deaths, faults, forks, windows};

fn over_rdma(size: usize) -> Job {
    Job::on(size).over(Transport::Rdma)
}

/// Leaves the rank only the port that it would take, so that no stripe opens.
fn on_one_rail(mut config: Config) -> Config {
    let port = Nic::open(&RdmaOptions::default(), config.rank).unwrap();
    config.rdma_device = vec![port.to_string()];
    config
}

fn counters(comm: &Communicator) -> RdmaCounters {
    comm.nic().expect("the job uses RDMA").counters()
}

/// The bytes that all ranks' NICs have written and read.
fn traffic(comm: &Communicator) -> rankwise::Result<[u64; 2]> {
    let mut bytes = [counters(comm).bytes_written, counters(comm).bytes_read];
    comm.all_reduce(&mut bytes, rankwise::Op::Sum).map(|()| bytes)
}

#[test]
#[ignore = "needs an RDMA device: cargo xtask rxe"]
fn every_collective_is_right() {
    as_rank(|config| {
        let comm = Communicator::new(&config)?;
        collectives::check_every_way(&comm);
        let [written, read] = traffic(&comm)?;
        assert!(written > 100_000 && read > 10 << 20, "{written} written and {read} read");
        Ok(())
    });
    for job in [over_rdma(2), over_rdma(3), over_rdma(4), Job::on("2,2")] {
        job.launch().succeed();
    }
}

#[test]
#[ignore = "needs an RDMA device: cargo xtask rxe"]
fn every_template_is_right() {
    as_rank(|mut config| {
        let topology = Communicator::new(&config)?.topology().clone();
        let cases = [1, 1031, 9001].map(|count| Case::every_collective(topology.size(), count));
        let cases: Vec<_> = cases.concat().into_iter().map(|it| it.styled(Style::all())).collect();
        let mut ran = 0;
        for template in config.templates().to_vec() {
            let (forcing, cases) = Case::forced(&cases, &*template, template.name(), &topology);
            if !cases.is_empty() {
                config.template = Some(forcing);
                let comm = Communicator::new(&config)?;
                check(&comm, &cases);
                assert!(traffic(&comm)?[0] > 0, "{}", template.name());
                ran += 1;
            }
        }
        report(config.templates().len() - ran);
        Ok(())
    });
    // The five composed ones need several hosts.
    for (job, left_out) in [(over_rdma(3), "5"), (Job::on("2,2"), "0")] {
        let mut ranks = job.launch();
        (0..job.size()).for_each(|rank| assert_eq!(ranks.next_report(rank), left_out));
        ranks.succeed();
    }
}

#[test]
#[ignore = "needs an RDMA device: cargo xtask rxe"]
fn each_byte_crosses_once_and_the_librarys_buffers_are_not_copied() {
    const BYTES: u64 = 1 << 20;
    as_rank(|config| {
        let config = on_one_rail(config);
        let comm = Communicator::new(&config)?;
        let cost = |collective, memory| {
            // A long message is read as soon as it comes, even before its call.
            let before = counters(&comm);
            comm.barrier().unwrap();
            let style = Style { memory, ..Style::APART };
            check(&comm, &[Case::new(collective, BYTES as usize / 4).styled([style])]);
            let after = counters(&comm);
            comm.barrier().unwrap();
            let written = after.bytes_written - before.bytes_written;
            // Less the headers.
            [
                written / 4096 * 4096,
                after.bytes_read - before.bytes_read,
                (after.bytes_copied - before.bytes_copied) / 4096 * 4096,
            ]
        };
        for (memory, staged) in [(Memory::Private, BYTES), (Memory::Shared, 0)] {
            // A result that comes before its receive is read to a slab, and copied from there.
            let [written, read, copied] = cost(AllReduce, memory);
            assert_eq!([written, read], [0, BYTES]);
            assert!((staged..=staged + BYTES / 2).contains(&copied), "{copied}");
            match (comm.rank(), cost(Broadcast, memory)) {
                (0, cost) => assert_eq!(cost, [0, 0, staged]),
                (_, [written, read, _]) => assert_eq!([written, read], [0, BYTES]),
            }
        }
        Ok(())
    });
    over_rdma(2).forcing("all_reduce=mesh,broadcast=star").launch().succeed();
}

#[test]
#[ignore = "needs the virtual machine: cargo xtask rxe"]
fn in_the_vm_ranks_spread_over_both_devices_and_a_host_stays_off_the_wire() {
    as_rank(|config| {
        let comm = Communicator::new(&config)?;
        comm.broadcast(&mut [0u8; 100_000], 0)?;
        report(format_args!("{} {}", comm.nic().unwrap(), counters(&comm).bytes_read / 100_000));
        comm.barrier()
    });
    let mut ranks = Job::on("2,2").forcing("broadcast=star").launch();
    let reports = [0, 1, 2, 3].map(|rank| ranks.next_report(rank));
    assert_eq!(reports, ["rxe0:1 0", "rxe1:1 0", "rxe0:1 1", "rxe1:1 1"]);
    ranks.succeed();
}

#[test]
#[ignore = "needs an RDMA device: cargo xtask rxe"]
fn a_warm_call_allocates_nothing() {
    as_rank(|config| allocations::make_warm_calls(on_one_rail(config)));
    over_rdma(2).launch().succeed();
}

#[test]
#[ignore = "needs an RDMA device: cargo xtask rxe"]
fn a_rank_may_exit_as_soon_as_its_last_call_returns() {
    as_rank(collectives::broadcast_and_leave);
    over_rdma(3).launch().succeed();
}

#[test]
#[ignore = "needs an RDMA device: cargo xtask rxe"]
fn a_killed_rank_is_named() {
    deaths::survivor_names_the_dead(&[over_rdma(2)], 1 << 20, true);
}

#[test]
#[ignore = "needs an RDMA device: cargo xtask rxe"]
fn windows_work() {
    as_rank(|config| {
        let comm = Communicator::new(&config)?;
        windows::use_windows(&comm)?;
        let [written, read] = traffic(&comm)?;
        assert!(written > 1 << 20 && read > 1 << 19, "{written} written and {read} read");
        Ok(())
    });
    [over_rdma(3), Job::on("2,2")].iter().for_each(|job| job.launch().succeed());
}

#[test]
#[ignore = "needs an RDMA device: cargo xtask rxe"]
fn a_windows_killed_owner_is_named() {
    as_rank(windows::get_until_the_owner_dies);
    windows::kill_the_owner(&over_rdma(2));
}

#[test]
#[ignore = "needs an RDMA device: cargo xtask rxe"]
fn a_forked_child_may_drop_what_it_inherits() {
    as_rank(forks::fork_between_calls);
    over_rdma(2).launch().succeed();
}

#[test]
#[ignore = "needs an RDMA device: cargo xtask rxe"]
fn threads_use_it_too() {
    let sent = Job::on("1,2").run(|comm| {
        check(comm, &Case::every_form(3, 1031));
        Ok(counters(comm).messages)
    });
    assert!(sent[0] > 0);
}

#[test]
#[ignore = "needs an RDMA device: cargo xtask rxe"]
fn messages_travel_in_a_subgroup() {
    as_rank(|config| {
        let comm = Communicator::new(&config)?.split(0, -(config.rank as i64))?.unwrap();
        let next = (comm.rank() + 1) % 3;
        let previous = (comm.rank() + 2) % 3;
        for len in [0, 5, 3000, 300_001] {
            let mut input = comm.alloc::<u32>(len)?;
            let mut output = vec![0; len];
            input.iter_mut().zip(comm.rank() as u32..).for_each(|(it, value)| *it = value);
            let private = input.to_vec();
            for input in [&*input, &private] {
                comm.send_recv(input, next, &mut output, None, 0)?;
                assert!(output.iter().copied().eq((previous as u32..).take(len)));
                output.fill(0);
            }
        }
        assert!(counters(&comm).bytes_read > 2 << 20);
        Ok(())
    });
    over_rdma(3).launch().succeed();
}

#[test]
#[ignore = "needs an RDMA device: cargo xtask rxe"]
fn survivors_of_a_killed_rank_go_on() {
    faults::kill_and_go_on([(over_rdma(4), 0)]);
}

#[test]
#[ignore = "needs the virtual machine: cargo xtask rxe"]
fn in_the_vm_a_device_that_passes_for_mana_gets_no_inline_data() {
    as_rank(|mut config| {
        config.rdma_device = vec!["mana_0".into()];
        let comm = Communicator::new(&config)?;
        let window = comm.window::<u8>(8, Rights::ReadWrite)?;
        let peer = 1 - comm.rank();
        let mut back = [0; 8];
        window.batch(peer, &mut [Transfer::Put(0, &[7; 8]), Transfer::Get(0, &mut back)])?;
        assert_eq!(back, [7; 8]);
        comm.barrier()?;
        let before = counters(&comm).bytes_copied;
        window.put(peer, 0, &[9; 8])?;
        assert_eq!(counters(&comm).bytes_copied - before, 8, "it wasn't sent from a registration");
        comm.barrier()
    });
    struct Renamed;
    impl Drop for Renamed {
        fn drop(&mut self) {
            run("rdma", "dev set mana_0 name rxe0");
        }
    }
    run("rdma", "dev set rxe0 name mana_0");
    let _renamed = Renamed;
    over_rdma(2).launch().succeed();
}
