//! Dropping a communicator while something is under way.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::thread;
use std::time::{Duration, Instant};

use rankwise::Operation;
use rankwise_tests::Job;

use crate::messages::on_each_transport;

#[test]
fn a_drop_ends_a_receive_that_another_thread_waits_for() {
    Job::on(1).run(|comm| {
        let twin = comm.duplicate()?;
        let request = twin.start(Operation::receive(vec![0u8], 0, 0));
        let waiter = thread::spawn(|| request.wait().unwrap_err().to_string());
        thread::sleep(Duration::from_millis(100));
        drop(twin);
        let error = waiter.join().unwrap();
        assert!(error.ends_with("the communicator was dropped"), "{error}");
        Ok(())
    });
}

#[test]
fn a_collective_under_way_does_not_hold_up_a_panic() {
    Job::on(2).run(|comm| {
        let (twin, start) = (comm.duplicate()?, Instant::now());
        if comm.rank() == 0 {
            let unwound = catch_unwind(AssertUnwindSafe(move || {
                let _request = twin.start(Operation::barrier());
                resume_unwind(Box::new(()))
            }));
            assert!(unwound.is_err() && start.elapsed() < Job::TIME_LIMIT / 2);
        }
        comm.barrier()
    });
}

#[test]
fn a_peer_learns_of_a_drop_on_lanes_that_were_never_opened() {
    on_each_transport(2, |comm| {
        for way in 0..4 {
            let twin = comm.duplicate()?;
            if comm.rank() == 0 {
                if way == 3 {
                    // This leaves a channel half open.
                    twin.try_probe(1, 0)?;
                }
                drop(twin);
                comm.barrier()?;
            } else {
                if way == 3 {
                    comm.barrier()?;
                }
                let error = match way {
                    0 => twin.barrier(),
                    1 => twin.send(&vec![0u8; 1 << 20], 0, 0),
                    _ => twin.receive::<u8>(&mut [], 0, 0).map(drop),
                };
                let error = error.unwrap_err().to_string();
                assert!(error.contains("rank 0 lost"), "{error}");
                if way < 3 {
                    comm.barrier()?;
                }
            }
            comm.barrier()?;
        }
        Ok(())
    });
}

#[test]
fn a_circle_of_sends_that_no_one_receives_does_not_hold_up_the_drops() {
    on_each_transport(3, |comm| {
        let twin = comm.duplicate()?;
        let request = twin.start(Operation::send(vec![0u8; 1 << 20], (comm.rank() + 1) % 3, 0));
        drop(twin);
        let error = request.wait().unwrap_err().to_string();
        assert!(error.contains("lost"), "{error}");
        comm.barrier()
    });
}
