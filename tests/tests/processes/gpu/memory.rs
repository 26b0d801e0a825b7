//! How long the memory stays that ranks show one another.

use std::thread;
use std::time::{Duration, Instant};

use rankwise::{Communicator, Op};
use rankwise_tests::{Job, as_rank, stream};

use super::kernel_faults::spin;
use super::{check_every_collective, warm};

#[test]
#[ignore = "needs a GPU: cargo xtask gpu"]
fn a_slow_reader_keeps_its_context_when_the_owner_has_aborted_and_dropped() {
    as_rank(|config| {
        let comm = warm(&config)?;
        let aside = Communicator::new(&config)?;
        let stream = stream();
        let mut buffer = stream.clone_htod(&[1i32; 1000]).unwrap();
        if comm.rank() == 1 {
            spin(&stream, Duration::from_secs(2), false);
        }
        let pending = comm.on(&stream).all_reduce(&mut buffer, Op::Sum)?;
        aside.barrier()?;
        if comm.rank() == 0 {
            thread::sleep(Duration::from_millis(300));
            comm.abort("enough");
        }
        pending.wait().unwrap_err();
        drop(comm);
        stream.synchronize().unwrap();
        // Its send slots are those of the failed communicator.
        check_every_collective(&aside);
        Ok(())
    });
    Job::on(2).launch().succeed();
}

#[test]
#[ignore = "needs a GPU: cargo xtask gpu"]
fn dropping_waits_for_no_peer() {
    as_rank(|config| {
        let aside = Communicator::new(&config)?;
        let mut comm = Some(warm(&config)?);
        let start = Instant::now();
        comm.take_if(|it| it.rank() == 0);
        aside.barrier()?;
        assert!(start.elapsed() < Job::TIME_LIMIT / 4);
        Ok(())
    });
    Job::on(2).launch().succeed();
}

#[test]
#[ignore = "needs a GPU: cargo xtask gpu"]
fn ranks_may_differ_in_peer_access() {
    as_rank(|mut config| {
        config.gpu_peer_access = config.rank != 1;
        Communicator::new(&config).map(|comm| check_every_collective(&comm))
    });
    Job::on(3).launch().succeed();
}

#[test]
#[ignore = "needs a GPU: cargo xtask gpu"]
fn a_call_on_a_broken_communicator_is_refused_before_it_is_enqueued() {
    as_rank(|config| {
        let comm = warm(&config)?;
        let stream = stream();
        let mut buffer = stream.clone_htod(&[1i32; 1000]).unwrap();
        comm.abort("enough");
        let refusal = comm.on(&stream).all_reduce(&mut buffer, Op::Sum).unwrap_err();
        assert!(refusal.fault().is_some(), "{refusal}");
        assert_eq!(stream.clone_dtoh(&buffer).unwrap(), [1; 1000]);
        Ok(())
    });
    Job::on(1).launch().succeed();
}
