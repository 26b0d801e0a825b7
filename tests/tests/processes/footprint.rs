//! What a rank costs its host in memory and in processor time.

use std::thread;
use std::time::Duration;

use nix::time::ClockId;
use rankwise::{Communicator, Op, Operation};
use rankwise_tests::{Job, as_rank, memory_status, report};

use crate::make_every_call;

/// The processor time of all this process's threads.
fn busy() -> Duration {
    ClockId::CLOCK_PROCESS_CPUTIME_ID.now().unwrap().into()
}

#[test]
fn eight_ranks_hold_under_32_mib_each_whatever_the_message_size() {
    /// Each buffer is larger than the limit, so no copy of one can hide in it.
    const BLOCK: usize = 1_100_000;
    as_rank(|config| {
        let (input, mut output) = (vec![1.0; 8 * BLOCK], vec![1.0; 8 * BLOCK]);
        let before = memory_status("VmRSS");
        let comm = Communicator::new(&config)?;
        for block in [1, 100, 10_000, BLOCK] {
            make_every_call(&comm, &input, &mut output, &[block; 8])?;
        }
        // The peak counts the library's code too, and each ring on both of its ends.
        report(memory_status("VmHWM") - before);
        Ok(())
    });
    let mut without_single_copy = Job::on(8);
    without_single_copy.config.single_copy = Some(false);
    for job in Job::on_each_transport(8).into_iter().chain([without_single_copy]) {
        let mut ranks = job.launch();
        let most = (0..8).map(|rank| ranks.next_report(rank).parse::<usize>().unwrap()).max();
        let mebibytes = most.unwrap() as f64 / f64::from(1 << 20);
        println!("at most {mebibytes:.1} MiB a rank");
        assert!(mebibytes < 32.0);
        ranks.succeed();
    }
}

#[test]
fn a_rank_that_waits_uses_under_5_percent_of_a_core() {
    const WAIT: Duration = Duration::from_secs(3);
    as_rank(|config| {
        let comm = Communicator::new(&config)?;
        let mut buffer = vec![1u8; 4 << 20];
        let before = busy();
        // Rank 0 is late three times: the others wait for a link, for a message, and for room.
        let mut after_rank_0 = |call: fn(&Communicator, &mut [u8]) -> rankwise::Result<()>| {
            if comm.rank() == 0 {
                thread::sleep(WAIT / 3);
            }
            call(&comm, &mut buffer)
        };
        after_rank_0(|comm, _| comm.barrier())?;
        after_rank_0(|comm, buffer| comm.all_reduce(&mut buffer[..1], Op::Sum))?;
        after_rank_0(|comm, buffer| comm.broadcast(buffer, 1))?;
        report(100.0 * (busy() - before).div_duration_f64(WAIT));
        Ok(())
    });
    for mut ranks in Job::on_each_transport(2).map(|job| job.launch()) {
        let percents = [0, 1].map(|rank| ranks.next_report(rank).parse::<f64>().unwrap());
        println!("{percents:.2?} percent of a core");
        assert!(percents.iter().all(|&percent| percent < 5.0));
        ranks.succeed();
    }
}

#[test]
fn background_threads_sleep_while_nothing_moves() {
    const REST: Duration = Duration::from_millis(500);
    as_rank(|config| {
        let comm = Communicator::new(&config)?;
        let peer = 1 - comm.rank();
        let rest = || {
            let before = busy();
            thread::sleep(REST);
            report(100.0 * (busy() - before).div_duration_f64(REST));
            comm.barrier()
        };
        // Both threads have started: first one has a receive to watch, and then neither has work.
        comm.start(Operation::barrier()).wait()?;
        let standing = comm.start(Operation::receive(vec![0u8], peer, 0));
        rest()?;
        comm.send(&[1u8], peer, 0)?;
        standing.wait()?;
        rest()
    });
    for mut ranks in Job::on_each_transport(2).map(|job| job.launch()) {
        let percents = [0, 0, 1, 1].map(|rank| ranks.next_report(rank).parse::<f64>().unwrap());
        assert!(percents.iter().all(|&percent| percent < 5.0), "{percents:.2?} percent of a core");
        ranks.succeed();
    }
}
