//! The time limit of messages.

use std::thread;
use std::time::{Duration, Instant};

use rankwise::{Communicator, Error, Operation, Request};
use rankwise_tests::Job;

const LIMIT: Duration = Duration::from_millis(200);

/// One rank, so that no peer needs to keep within the limit.
fn hasty() -> Job {
    let mut job = Job::on(1);
    job.config.timeout = LIMIT;
    job
}

fn standing(comm: &Communicator) -> Request<Vec<u8>> {
    comm.start(Operation::receive(vec![0], 0, 0))
}

#[test]
fn each_way_to_wait_ends_at_its_deadline_whatever_other_threads_do() {
    let ways: [fn(&Communicator) -> Error; 4] = [
        |comm| comm.receive::<u8>(&mut [], 0, 0).unwrap_err(),
        |comm| comm.probe(0, 0).unwrap_err(),
        |comm| standing(comm).wait().unwrap_err().error,
        |comm| {
            let mut requests = vec![standing(comm), standing(comm)];
            requests.remove(Request::wait_any(&requests).unwrap()).wait().unwrap_err().error
        },
    ];
    for wait in ways {
        hasty().run(|comm| {
            let start = Instant::now();
            thread::scope(|scope| {
                let waiter = scope.spawn(|| (wait(comm).to_string(), start.elapsed()));
                while !waiter.is_finished() && start.elapsed() < Job::TIME_LIMIT {
                    _ = comm.try_probe(0, 1);
                    thread::sleep(Duration::from_millis(1));
                }
                let (error, waited) = waiter.join().unwrap();
                assert!(error.contains("no progress in 200ms"), "{error}");
                assert!((LIMIT..Job::TIME_LIMIT).contains(&waited), "{waited:?}");
            });
            Ok(())
        });
    }
}

#[test]
fn a_receive_that_no_one_waits_for_has_no_time_limit() {
    hasty().run(|comm| {
        let request = standing(comm);
        thread::sleep(4 * LIMIT);
        comm.send(&[7u8], 0, 0)?;
        assert_eq!(request.wait()?.into_buffers(), [7]);
        Ok(())
    });
}
