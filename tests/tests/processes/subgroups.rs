//! Subgroups come and go without a trace.

use std::time::{Duration, Instant};
use std::{fs, thread};

use rankwise::{Communicator, Config, Op, Operation, Result, Transport};
use rankwise_tests::{Job, as_rank};

use crate::allocations::live_bytes;

/// Descriptors, threads and mappings, and the bytes of the heap in use.
fn holdings() -> [usize; 4] {
    let entries = |folder| fs::read_dir(folder).unwrap().count();
    let mappings = fs::read_to_string("/proc/self/maps").unwrap().lines().count();
    [entries("/proc/self/fd"), entries("/proc/self/task"), mappings, live_bytes()]
}

fn cycle(comm: &Communicator, turn: usize) -> Result<()> {
    let group = if turn.is_multiple_of(2) {
        comm.duplicate()?
    } else {
        comm.subgroup(&Vec::from_iter((0..comm.size()).rev()))?
    };
    let (rank, size) = (group.rank(), group.size());
    assert_eq!(group.start(Operation::all_reduce(vec![1], Op::Sum)).wait()?.buffers()[0], size);
    // A receive from anyone asks for channels that some peers will never open.
    group.send_recv(&[turn], (rank + 1) % size, &mut [0], None, 0)?;
    Ok(())
}

fn come_and_go(config: Config) -> Result<()> {
    let comm = Communicator::new(&config)?;
    let run = |cycles| {
        (0..cycles).try_for_each(|turn| cycle(&comm, turn))?;
        comm.barrier()
    };
    run(50)?;
    let before = holdings();
    run(1000)?;
    // Stacks and arenas that the allocator keeps, and frames that a peer has yet to send. A link
    // also keeps a spare 4 KiB for each frame of the longest queue that it has had.
    let slack = [8, 2, 16, 64 << 10];
    // The monitor forgets dropped subgroups in its own time.
    let end = Instant::now() + Job::TIME_LIMIT / 2;
    loop {
        let now = holdings();
        if (0..4).all(|it| now[it] <= before[it] + slack[it]) {
            break;
        }
        assert!(Instant::now() < end, "from {before:?} to {now:?}");
        thread::sleep(Duration::from_millis(10));
    }
    comm.barrier()
}

#[test]
fn a_thousand_cycles_leave_descriptors_threads_mappings_and_memory_flat() {
    as_rank(come_and_go);
    [Job::on(4), Job::on(3).over(Transport::Tcp)].iter().for_each(|job| job.launch().succeed());
}
