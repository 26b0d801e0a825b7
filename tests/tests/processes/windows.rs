//! One-sided access between address spaces.

use rankwise::Transfer::{Get, Put};
use rankwise::{Communicator, Config, Fault, Result, Rights, Transport};
use rankwise_tests::{Job, as_rank, report};

/// More than a slot.
const BLOCK: usize = 70_001;

fn block(from: usize, to: usize) -> Vec<u32> {
    (0..BLOCK).map(|at| (at * 64 + from * 8 + to) as u32).collect()
}

/// An all-to-all by puts, which is then read back by gets, and all that a window must refuse.
pub(crate) fn use_windows(comm: &Communicator) -> Result<()> {
    let (rank, size) = (comm.rank(), comm.size());
    let window = comm.window::<u32>(size * BLOCK + rank, Rights::ReadWrite)?;
    for peer in 0..size {
        assert_eq!(window.len_at(peer)?, size * BLOCK + peer);
        window.put_notify(peer, rank * BLOCK, &block(rank, peer))?;
    }
    let mut found = vec![0; BLOCK];
    for peer in 0..size {
        window.wait(peer)?;
        window.read(peer * BLOCK, &mut found)?;
        assert!(found == block(peer, rank), "the block from rank {peer}");
    }
    comm.barrier()?;

    let next = (rank + 1) % size;
    window.batch(next, &mut [Get(next * BLOCK, &mut found), Put(0, &[rank as u32])])?;
    assert!(found == block(next, next));
    window.flush(next)?;
    comm.barrier()?;
    window.get(rank, 0, &mut found[..1])?;
    assert_eq!(found[0] as usize, (rank + size - 1) % size);

    let read_only = comm.window::<u8>(1, Rights::Read)?;
    read_only.write(0, &[7])?;
    let refusals = [
        (
            read_only.put(next, 0, &[1]),
            format!("rank {next} has opened the region to gets, and not to puts"),
        ),
        (
            read_only.get(next, 1, &mut [0]),
            "1 elements from offset 1 don't lie within a region of 1".into(),
        ),
        (read_only.get(size, 0, &mut [0]), format!("there is no rank {size} among {size}")),
    ];
    for (outcome, cause) in refusals {
        assert_eq!(
            outcome.unwrap_err().to_string(),
            format!("a window failed on rank {rank}: {cause}")
        );
    }
    comm.barrier()?;
    let mut byte = [0];
    read_only.get(next, 0, &mut byte)?;
    assert_eq!(byte, [7]);

    let refusal =
        comm.window::<u8>(if rank == 0 { usize::MAX } else { 1 }, Rights::Read).unwrap_err();
    assert!(refusal.to_string().contains("more than this host has"), "{refusal}");
    assert_eq!(refusal.to_string().contains("rank 0 could not make its part"), rank != 0);
    comm.barrier()
}

#[test]
fn windows_work_on_each_transport() {
    as_rank(|config| use_windows(&Communicator::new(&config)?));
    for job in [Job::on(1), Job::on(3), Job::on(3).over(Transport::Tcp), Job::on("2,2")] {
        job.launch().succeed();
    }
}

/// Rank 0 reports how its gets from rank 1 end.
pub(crate) fn get_until_the_owner_dies(config: Config) -> Result<()> {
    let comm = Communicator::new(&config)?;
    let window = comm.window::<u8>(BLOCK, Rights::Read)?;
    report("running");
    let (peer, mut bytes) = (1 - comm.rank(), vec![0; BLOCK]);
    let mut attempt = || window.get(peer, 0, &mut bytes).and_then(|()| window.flush(peer));
    report(std::iter::repeat_with(&mut attempt).find_map(Result::err).unwrap());
    Ok(())
}

pub(crate) fn kill_the_owner(job: &Job) {
    let mut ranks = job.launch();
    assert_eq!([0, 1].map(|rank| ranks.next_report(rank)), ["running"; 2]);
    ranks.kill(1);
    let error = ranks.next_report(0);
    assert!(error.contains(" failed on rank 0: rank 1 lost"), "{error}");
}

#[test]
fn a_killed_owner_is_named() {
    as_rank(get_until_the_owner_dies);
    Job::on_each_transport(2).iter().for_each(kill_the_owner);
}

#[test]
fn gets_and_puts_alone_notice_a_killed_owner() {
    as_rank(|config| {
        let comm = Communicator::new(&config)?;
        let window = comm.window::<u8>(1, Rights::ReadWrite)?;
        let rank = comm.rank();
        // Without its communicator, a window hears nothing of the monitor.
        let _kept = (rank != 2).then_some(comm);
        report("running");
        let access = || {
            std::thread::yield_now();
            if rank == 0 { window.put(1, 0, &[1]) } else { window.get(1, 0, &mut [0]) }
        };
        report(std::iter::repeat_with(access).find_map(Result::err).unwrap());
        std::thread::sleep(Job::TIME_LIMIT);
        Ok(())
    });
    let mut ranks = Job::on(4).launch();
    (0..4).for_each(|rank| assert_eq!(ranks.next_report(rank), "running"));
    ranks.kill(1);
    for rank in [0, 2, 3] {
        let error = ranks.next_report(rank);
        assert!(error.contains("rank 1 lost"), "{error}");
    }
}

#[test]
fn a_fault_ends_each_access_and_is_the_error_of_the_next_window() {
    as_rank(|config| {
        let comm = Communicator::new(&config)?;
        let window = comm.window::<u8>(1, Rights::ReadWrite)?;
        let peer = 1 - comm.rank();
        if comm.rank() == 1 {
            comm.receive(&mut [0u8], 0, 0)?;
            comm.abort("enough");
        } else {
            comm.send(&[0u8], 1, 0)?;
        }
        // Even where this rank has an error of its own besides.
        let error = comm.window::<u8>(usize::MAX, Rights::Read).unwrap_err();
        assert!(matches!(error.fault(), Some(Fault::Aborted { rank: 1, .. })), "{error}");
        for outcome in
            [window.get(peer, 0, &mut [0]), window.put(peer, 0, &[1]), window.flush(peer)]
        {
            assert_eq!(outcome.unwrap_err().fault(), error.fault());
        }
        window.read(0, &mut [0])
    });
    Job::on_each_transport(2).iter().for_each(|job| job.launch().succeed());
}
