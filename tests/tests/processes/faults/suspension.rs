//! A whole job is stopped for longer than all its time limits, and then goes on.

use std::thread;
use std::time::Duration;

use nix::sys::signal::Signal::{SIGCONT, SIGSTOP};
use rankwise::{Communicator, Fault, Op, Result, Rights, Transport};
use rankwise_tests::{Job, as_rank, report};

const LIMIT: Duration = Duration::from_secs(4);

/// Lets the others start to wait, has the job suspended, and is still late after that.
fn come_late() {
    thread::sleep(LIMIT / 20);
    report("late");
    // In many naps, since each ends at once after the suspension.
    (0..50).for_each(|_| thread::sleep(LIMIT / 400));
}

/// The first to call `shrink` may end it for the other.
fn barrier_before_shrink(comm: &Communicator) -> Result<()> {
    match comm.barrier() {
        Err(error) if matches!(error.fault(), Some(Fault::Aborted { .. })) => Ok(()),
        outcome => outcome,
    }
}

#[test]
fn no_wait_counts_a_suspension() {
    as_rank(|config| {
        // The heartbeat limit also tells the ranks in which of these waits they are suspended.
        let late_in = |wait: usize| {
            let is_due = config.heartbeat_timeout == LIMIT + Duration::from_millis(wait as u64);
            (is_due && config.rank == 1).then(come_late)
        };
        late_in(0);
        let comm = Communicator::new(&config)?;
        late_in(1);
        comm.all_reduce(&mut vec![1u8; 1 << 20], Op::Sum)?;
        late_in(2);
        comm.send_recv(&[0u8], 1 - comm.rank(), &mut [0], None, 0)?;
        let window = comm.window::<u8>(1, Rights::Write)?;
        late_in(3);
        window.put_notify(1 - comm.rank(), 0, &[1])?;
        window.wait(1 - comm.rank())?;
        barrier_before_shrink(&comm)?;
        late_in(4);
        comm.shrink()?.communicator.barrier()
    });
    let waits = (0..5).flat_map(|wait| [(wait, Transport::Shm), (wait, Transport::Tcp)]);
    let suspend = |(wait, transport)| {
        let mut job = Job::on(2).over(transport);
        job.config.timeout = LIMIT;
        job.config.heartbeat_timeout = LIMIT + Duration::from_millis(wait);
        let mut ranks = job.launch();
        assert_eq!(ranks.next_report(1), "late");
        (0..2).for_each(|rank| ranks.signal(rank, SIGSTOP));
        ranks
    };
    let jobs: Vec<_> = waits.map(suspend).collect();
    thread::sleep(LIMIT * 5 / 4);
    for ranks in &jobs {
        (0..2).for_each(|rank| ranks.signal(rank, SIGCONT));
    }
    jobs.into_iter().for_each(|ranks| ranks.succeed());
}
