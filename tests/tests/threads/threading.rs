//! `spawn`, and communicators that threads share.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Barrier;
use std::thread;

use rankwise::{CallError, Error, Op};
use rankwise_tests::Job;

#[test]
fn results_come_back_in_rank_order() {
    let places = Job::on("2,1").run(|comm| Ok((comm.rank(), comm.size())));
    assert_eq!(places, [(0, 3), (1, 3), (2, 3)]);
}

#[test]
fn a_panic_on_one_rank_frees_the_others_and_reaches_the_caller() {
    for Job { config, topology } in Job::on_each_transport(4) {
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            rankwise::spawn_with(&config, &topology, |comm| {
                assert!(comm.rank() != 2, "rank 2 is out of luck");
                comm.barrier()
            })
        }));
        assert_eq!(outcome.unwrap_err().downcast_ref(), Some(&"rank 2 is out of luck"));
    }
}

#[test]
fn the_first_error_comes_back_and_not_its_echoes() {
    let Job { config, topology } = Job::on(4);
    let error = rankwise::spawn_with(&config, &topology, |comm| {
        comm.broadcast(&mut [0], if comm.rank() == 3 { 9 } else { 3 })
    })
    .unwrap_err();
    assert!(matches!(error, Error::Call { rank: 3, cause: CallError::Argument { .. }, .. }));
}

#[test]
fn threads_that_share_a_communicator_take_turns() {
    for job in Job::on_each_transport(3) {
        job.run(|comm| {
            // The calls are alike, so any thread's may meet any other's.
            let call = || {
                let mut buffer = vec![comm.rank() + 1; 20_000];
                comm.all_reduce(&mut buffer, Op::Sum).unwrap();
                assert!(buffer.iter().all(|&sum| sum == 6));
            };
            thread::scope(|scope| {
                for _ in 0..4 {
                    scope.spawn(|| (0..25).for_each(|_| call()));
                }
            });
            assert_eq!(comm.latest_call().unwrap().number(), 100);
            Ok(())
        });
    }
}

#[test]
fn another_thread_can_see_which_call_is_waiting() {
    let seen = Barrier::new(2);
    let calls = Job::on(2).run(|comm| {
        let call = || comm.reduce(&mut [0f32; 1024], Op::Sum, 0);
        assert_eq!(comm.latest_call(), None);
        if comm.rank() == 1 {
            seen.wait();
            return call().map(|()| comm.latest_call());
        }
        thread::scope(|scope| {
            // It can't end before rank 1 joins in.
            let waiting = scope.spawn(call);
            while comm.latest_call().is_none() && !waiting.is_finished() {
                thread::yield_now();
            }
            let latest = comm.latest_call();
            seen.wait();
            waiting.join().unwrap().map(|()| latest)
        })
    });
    assert_eq!(calls[0].unwrap().to_string(), "call 1, reduce(1024 f32, sum, root 0)");
    assert_eq!(calls[0], calls[1]);
}

#[test]
fn a_shared_buffer_outlives_its_communicator() {
    let buffers = Job::on(2).run(|comm| {
        let mut buffer = comm.alloc::<u32>(10_000)?;
        buffer.iter_mut().for_each(|zero| *zero += 1);
        comm.all_reduce(&mut buffer, Op::Sum)?;
        Ok(buffer)
    });
    assert!(buffers.iter().all(|buffer| **buffer == [2; 10_000]));
}
