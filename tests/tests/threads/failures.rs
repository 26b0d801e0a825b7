//! Ranks that disagree, leave or fall silent.

use std::sync::Barrier;
use std::time::Duration;

use rankwise::Op::{Max, Sum};
use rankwise::{CallError, Communicator, Error, Result, TransportError};
use rankwise_tests::Job;

type Call = fn(&Communicator) -> Result<()>;

/// Why a call failed, having checked that the next call fails for the same reason.
#[track_caller]
fn lasting_cause(comm: &Communicator, outcome: Result<()>) -> CallError {
    let [first, second] = [outcome, comm.barrier()].map(|outcome| match outcome {
        Err(Error::Call { rank, cause, .. }) if rank == comm.rank() => cause,
        other => panic!("rank {} got {other:?}", comm.rank()),
    });
    assert_eq!(first.to_string(), second.to_string());
    first
}

fn lost_peer(cause: &CallError) -> Option<usize> {
    match cause {
        CallError::Transport(TransportError::Lost { peer }) => Some(*peer),
        _ => None,
    }
}

#[test]
fn calls_that_differ_are_caught_and_both_are_described() {
    let ours: Call = |comm| comm.all_reduce(&mut [0i32; 4], Sum);
    let others: [(&str, Call); 6] = [
        ("all_reduce(5 i32, sum)", |comm| comm.all_reduce(&mut [0i32; 5], Sum)),
        ("all_reduce(0 i32, sum)", |comm| comm.all_reduce(&mut [0i32; 0], Sum)),
        ("all_reduce(999999 i32, sum)", |comm| comm.all_reduce(&mut vec![0i32; 999_999], Sum)),
        ("all_reduce(4 f32, sum)", |comm| comm.all_reduce(&mut [0f32; 4], Sum)),
        ("all_reduce(4 i32, max)", |comm| comm.all_reduce(&mut [0i32; 4], Max)),
        ("all_gather(16 bytes)", |comm| comm.all_gather(&[0i32; 4], &mut [0; 8])),
    ];
    for job in Job::on_each_transport(2).map(|job| job.forcing("mesh")) {
        for (description, theirs) in others {
            let causes = job.run(|comm| Ok(lasting_cause(comm, [ours, theirs][comm.rank()](comm))));
            // The first to see it gives up, and the other may find it gone before it sees it too.
            let seen: Vec<_> = causes.iter().filter(|it| lost_peer(it).is_none()).collect();
            assert!(!seen.is_empty(), "{causes:?}");
            for cause in seen {
                let text = cause.to_string();
                assert!(matches!(cause, CallError::Mismatch { .. }), "{text}");
                assert!(text.contains("call 1, all_reduce(4 i32, sum)"), "{text}");
                assert!(text.contains(&format!("call 1, {description}")), "{text}");
            }
        }
    }
}

#[test]
fn a_receiver_checks_a_message_before_it_uses_it() {
    for job in Job::on_each_transport(2) {
        job.run(|comm| {
            if comm.rank() == 0 {
                return comm.scatter_v(&[1u8; 8], &mut [0; 4], &[4, 4], 0);
            }
            let mut short = [0u8; 3];
            let cause = lasting_cause(comm, comm.scatter_v(&[], &mut short, &[], 0));
            assert!(matches!(cause, CallError::Mismatch { peer: 0, .. }), "{cause}");
            assert_eq!(short, [0; 3]);
            Ok(())
        });
    }
}

#[test]
fn a_message_left_over_from_an_earlier_call_is_caught() {
    for job in Job::on_each_transport(2) {
        let caught = Barrier::new(2);
        job.run(|comm| {
            // Each takes itself for the root, so both only send, and neither can notice yet.
            let sent = comm.broadcast(&mut [0u8], comm.rank());
            let next = (comm.rank() == 1).then(|| comm.broadcast(&mut [0u8], 0));
            caught.wait();
            if let Some(outcome) = next {
                let cause = lasting_cause(comm, outcome);
                let CallError::Mismatch { ours, theirs, .. } = cause else { panic!("{cause}") };
                assert_eq!((ours.number(), theirs.number()), (2, 1));
            }
            sent
        });
    }
}

#[test]
fn a_peer_that_has_left_is_named() {
    for job in Job::on_each_transport(2) {
        for (links_are_open, len) in [(false, 1), (true, 1), (true, 1 << 20)] {
            job.run(|comm| {
                if links_are_open {
                    comm.barrier()?;
                }
                if comm.rank() == 0 {
                    let cause = lasting_cause(comm, comm.all_reduce(&mut vec![0; len], Sum));
                    assert_eq!(lost_peer(&cause), Some(1), "{cause}");
                }
                Ok(())
            });
        }
    }
}

#[test]
fn a_failure_reaches_ranks_that_wait_only_for_survivors() {
    for job in Job::on_each_transport(5).map(|job| job.forcing("ring")) {
        // No survivor drops its communicator, so only their failed calls can tell the others.
        let survivors = Barrier::new(4);
        let blamed = job.run(|comm| {
            let with_all = comm.all_reduce(&mut [0; 100], Sum);
            if comm.rank() == 2 {
                return with_all.map(|()| None);
            }
            let outcome = comm.all_reduce(&mut [0; 100], Sum);
            survivors.wait();
            with_all?;
            let cause = lasting_cause(comm, outcome);
            Ok(Some(lost_peer(&cause).unwrap_or_else(|| panic!("{cause}"))))
        });
        assert!(blamed.contains(&Some(2)), "{blamed:?}");
    }
}

#[test]
fn a_silent_peer_is_named_when_the_time_is_up() {
    for mut job in Job::on_each_transport(2) {
        job.config.timeout = Duration::from_millis(100);
        let timed_out = Barrier::new(2);
        job.run(|comm| {
            let outcome = (comm.rank() == 0).then(|| comm.all_reduce(&mut [0], Sum));
            timed_out.wait();
            if let Some(outcome) = outcome {
                let cause = lasting_cause(comm, outcome).to_string();
                assert_eq!(cause, "no progress in 100ms while waiting for rank 1");
            }
            Ok(())
        });
    }
}

#[test]
fn an_abort_from_another_thread_ends_the_call_and_tells_the_peer() {
    let errors = Job::on(2).run(|comm| {
        comm.barrier()?;
        // Each waits for the other's broadcast.
        let error = std::thread::scope(|scope| {
            if comm.rank() == 0 {
                scope.spawn(|| comm.abort("enough"));
            }
            comm.broadcast(&mut [0], 1 - comm.rank()).unwrap_err()
        });
        Ok(error.to_string())
    });
    assert_eq!(errors[0], "broadcast failed on rank 0: aborted: enough");
    assert!(errors[1].starts_with("broadcast failed on rank 1: rank 0 lost"), "{errors:?}");
}
