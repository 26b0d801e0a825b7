//! Ranks that disagree, leave, abort or never call. Each test bounds its waits by far more than the
//! promised times, which `cargo xtask chaos` measures.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use rankwise::Op::{Max, Sum};
use rankwise::{Communicator, Error, Fault, Loss, Operation, Result};
use rankwise_tests::Job;

type Call = fn(&Communicator) -> Result<()>;

/// Why a call failed, having checked that later calls and messages fail for the same reason.
#[track_caller]
pub(crate) fn lasting_fault(comm: &Communicator, outcome: Result<()>) -> Fault {
    let request = comm.start(Operation::barrier()).wait().map(drop).map_err(Error::from);
    let all = [outcome, comm.barrier(), comm.receive(&mut [0u8], None, 0).map(drop), request];
    let [first, later @ ..] = all.map(|outcome| match outcome {
        Err(Error::Broken { rank, fault, .. }) if rank == comm.rank() => *fault,
        other => panic!("rank {} got {other:?}", comm.rank()),
    });
    later.iter().for_each(|fault| assert_eq!(*fault, first));
    first
}

/// Makes no call and sends nothing, so that only the monitors can end it.
pub(crate) fn await_fault(comm: &Communicator) -> Result<()> {
    comm.receive(&mut [0u8], comm.rank(), 99).map(drop)
}

#[track_caller]
fn assert_mismatch(fault: &Fault, number: u64, odd: usize, [usual, other]: [&str; 2]) {
    let Fault::Mismatch { call, ranks, calls } = fault else { panic!("{fault}") };
    assert!(*call == number && ranks.contains(&odd), "{fault}");
    let expected =
        ranks.map(|it| format!("call {number}, {}", if it == odd { other } else { usual }));
    assert_eq!(*calls, expected);
}

#[test]
fn calls_that_differ_are_described_to_all_ranks() {
    let usual: Call = |comm| comm.all_reduce(&mut [0i32; 4], Sum);
    let others: [(&str, Call); 6] = [
        ("all_reduce(5 i32, sum)", |comm| comm.all_reduce(&mut [0i32; 5], Sum)),
        ("all_reduce(0 i32, sum)", |comm| comm.all_reduce(&mut [0i32; 0], Sum)),
        ("all_reduce(999999 i32, sum)", |comm| comm.all_reduce(&mut vec![0i32; 999_999], Sum)),
        ("all_reduce(4 f32, sum)", |comm| comm.all_reduce(&mut [0f32; 4], Sum)),
        ("all_reduce(4 i32, max)", |comm| comm.all_reduce(&mut [0i32; 4], Max)),
        ("all_gather(16 bytes)", |comm| comm.all_gather(&[0i32; 4], &mut vec![0; 4 * comm.size()])),
    ];
    for job in [2, 5].into_iter().flat_map(Job::on_each_transport) {
        for (description, other) in others {
            job.run(|comm| {
                let outcome = if comm.rank() == 1 { other(comm) } else { usual(comm) };
                let fault = lasting_fault(comm, outcome);
                assert_mismatch(&fault, 1, 1, ["all_reduce(4 i32, sum)", description]);
                Ok(())
            });
        }
    }
}

#[test]
fn a_mismatch_shows_though_no_message_passes() {
    let calls = ["broadcast(1 bytes, root 1)", "broadcast(1 bytes, root 0)"];
    for job in Job::on_each_transport(2) {
        // Each waits for the other, in a subgroup whose calls are numbered apart.
        job.run(|comm| {
            let copy = comm.duplicate()?;
            let fault = lasting_fault(&copy, copy.broadcast(&mut [0u8], 1 - comm.rank()));
            assert_mismatch(&fault, 1, 1, calls);
            comm.barrier()
        });
        // Each only sends, and its part is done.
        job.run(|comm| {
            comm.barrier()?;
            let sent = comm.broadcast(&mut [0u8], comm.rank());
            assert_mismatch(
                &lasting_fault(comm, sent.and_then(|()| await_fault(comm))),
                2,
                0,
                calls,
            );
            Ok(())
        });
    }
}

#[test]
fn ranks_that_choose_different_templates_for_uneven_counts_are_caught() {
    Job::on(6).run(|comm| {
        let counts = [if comm.rank() == 3 { 1 << 20 } else { 1 }; 6];
        let outcome =
            comm.all_gather_v(&vec![0u8; counts[0]], &mut vec![0; 6 * counts[0]], &counts);
        let fault = lasting_fault(comm, outcome);
        assert!(
            matches!(fault, Fault::Mismatch { call: 1, ranks, .. } if ranks.contains(&3)),
            "{fault}"
        );
        Ok(())
    });
}

#[test]
fn a_receiver_checks_a_message_before_it_uses_it() {
    for job in Job::on_each_transport(2) {
        job.run(|comm| {
            let mut part = vec![0u8; 4 - comm.rank()];
            let outcome = comm.scatter_v(&[1u8; 8], &mut part, &[4, 4], 0);
            let fault = lasting_fault(comm, outcome.and_then(|()| await_fault(comm)));
            assert_mismatch(
                &fault,
                1,
                1,
                ["scatter_v(4 bytes, root 0)", "scatter_v(3 bytes, root 0)"],
            );
            assert!(comm.rank() == 0 || part == [0; 3]);
            Ok(())
        });
    }
}

#[test]
fn a_message_left_over_from_an_earlier_call_names_that_call() {
    for job in Job::on_each_transport(2) {
        job.run(|comm| {
            let outcome = comm.broadcast(&mut [0u8], comm.rank()).and_then(|()| comm.barrier());
            let calls = ["broadcast(1 bytes, root 0)", "broadcast(1 bytes, root 1)"];
            assert_mismatch(&lasting_fault(comm, outcome), 1, 1, calls);
            Ok(())
        });
    }
}

#[test]
fn all_name_a_rank_that_has_left_and_no_one_in_between() {
    for job in Job::on_each_transport(9).map(|job| job.forcing("ring")) {
        for (calls, len, leaver) in [(0, 1, 0), (0, 1, 8), (1, 1, 2), (1, 1 << 20, 2)] {
            // The fault would overtake a rank that is still in the call before.
            let all_done = Barrier::new(9);
            job.run(|comm| {
                (0..calls).try_for_each(|_| comm.barrier())?;
                all_done.wait();
                if comm.rank() != leaver {
                    let fault = lasting_fault(comm, comm.all_reduce(&mut vec![0; len], Sum));
                    assert!(matches!(fault, Fault::Lost { rank, .. } if rank == leaver), "{fault}");
                }
                Ok(())
            });
        }
    }
}

#[test]
fn leaving_after_the_last_call_harms_no_one() {
    for job in Job::on_each_transport(3) {
        job.run(|comm| {
            comm.barrier()?;
            if comm.rank() > 0 {
                thread::sleep(Duration::from_millis(500));
                comm.send_recv(&[1u8], 3 - comm.rank(), &mut [0], 3 - comm.rank(), 0)?;
            }
            Ok(())
        });
    }
}

#[test]
fn many_ranks_may_end_one_after_another() {
    let mut job = Job::on(60);
    job.config.heartbeat_timeout = Duration::MAX;
    job.run(|comm| {
        comm.barrier()?;
        thread::sleep(Duration::from_millis(comm.rank() as u64 * 37 % 60 * 25));
        comm.try_probe(comm.rank(), 0).map(drop)
    });
}

#[test]
fn a_panic_is_told_to_ranks_that_do_not_wait_for_it() {
    let (job, faults) = (Job::on(4), std::sync::Mutex::new(Vec::new()));
    let panicked = catch_unwind(AssertUnwindSafe(|| {
        job.run(|comm| {
            assert!(comm.rank() != 2, "this is meant to fail");
            let fault = lasting_fault(comm, await_fault(comm));
            faults.lock().unwrap().push(fault);
            Ok(())
        })
    }));
    assert!(panicked.is_err());
    assert_eq!(*faults.lock().unwrap(), vec![Fault::Lost { rank: 2, how: Loss::Panicked }; 3]);
}

#[test]
fn ranks_that_never_call_are_named_with_their_last_calls() {
    for mut job in Job::on_each_transport(5) {
        job.config.timeout = Duration::from_secs(2);
        let timed_out = Barrier::new(5);
        let errors = job.run(|comm| {
            comm.all_reduce(&mut [0u8; 3], Max)?;
            let outcome = [1, 2, 4].contains(&comm.rank()).then(|| comm.barrier());
            timed_out.wait();
            Ok(outcome.unwrap_or_else(|| await_fault(comm)).unwrap_err())
        });
        assert!(errors.iter().all(|error| error.fault().unwrap().ranks() == [0, 3]), "{errors:?}");
        assert_eq!(
            errors[1].to_string(),
            "barrier failed on rank 1: timed out: after 2s, not all ranks have entered call 2, \
             barrier: ranks [0, 3] last made call 1, all_reduce(3 u8, max)\n  \
             its last calls: call 2, barrier; call 1, all_reduce(3 u8, max)"
        );
    }
}

#[test]
fn an_abort_from_another_thread_ends_the_calls_of_all_ranks() {
    for job in Job::on_each_transport(12) {
        job.run(|comm| {
            let start = Instant::now();
            let outcome = thread::scope(|scope| {
                if comm.rank() == 7 {
                    scope.spawn(|| comm.abort("enough"));
                }
                await_fault(comm)
            });
            assert_eq!(
                lasting_fault(comm, outcome),
                Fault::Aborted { rank: 7, reason: "enough".into() }
            );
            assert!(start.elapsed() < Job::TIME_LIMIT / 4);
            Ok(())
        });
    }
}

#[test]
fn the_report_has_the_last_calls_and_no_more() {
    let comm = Communicator::new(&Job::on(1).config).unwrap();
    (0..100).for_each(|_| comm.barrier().unwrap());
    comm.abort("enough");
    let Err(Error::Broken { last_calls, .. }) = await_fault(&comm) else { panic!() };
    assert_eq!(Vec::from_iter(last_calls.iter().map(|it| it.number())), Vec::from_iter(70..=100));
}
