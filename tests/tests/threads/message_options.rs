//! Synchronous sends, receives that drop what is too long, and cancelling.

use std::thread;
use std::time::Duration;

use rankwise::{CallError, Error, Message, Operation};
use rankwise_tests::Job;

#[test]
fn a_synchronous_send_lasts_until_its_receive() {
    for job in [Job::on(2), Job::on("1,1")] {
        job.run(|comm| {
            for to in [1 - comm.rank(), comm.rank()] {
                let send = comm.start(Operation::send(vec![7u8], to, 1).synchronous());
                // Once a later message has been answered, a plain send would be over.
                comm.send_recv(&[0u8], to, &mut [0u8], to, 2)?;
                assert!(!send.test());
                comm.barrier()?;
                comm.receive(&mut [0u8], to, 1)?;
                send.wait()?;
            }
            Ok(())
        });
    }
}

#[test]
fn a_message_that_is_too_long_can_be_dropped() {
    Job::on(1).run(|comm| {
        (1..=3).try_for_each(|len| comm.send(&vec![0u8; 4 - len], 0, 0))?;
        let blocking = comm.post(Message::receive(&mut [0u8], 0, 0).dropping_excess());
        let started = comm.start(Operation::receive(vec![0u8], 0, 0).dropping_excess()).wait();
        for (error, expected) in [(blocking.unwrap_err(), 3), (started.err().unwrap().error, 2)] {
            let Error::Message { cause: CallError::TooLong { len, .. }, .. } = error else {
                panic!("{error}");
            };
            assert_eq!(len, expected);
        }
        assert_eq!(comm.receive(&mut [0u8], 0, 0)?.count::<u8>(), 1);
        Ok(())
    });
}

#[test]
fn a_receive_that_asks_to_drop_a_message_lets_its_send_succeed() {
    Job::on(2).run(|comm| {
        let peer = 1 - comm.rank();
        let send = comm.start(Operation::send(vec![0u8; 1 << 20], peer, 0));
        comm.batch([Message::receive(&mut [0u8], peer, 0).dropping_excess()]).unwrap_err();
        send.wait()?;
        comm.barrier()
    });
}

#[test]
fn cancelling_a_receive_wakes_all_who_wait_and_leaves_its_message() {
    Job::on(2).run(|comm| {
        let peer = 1 - comm.rank();
        let receive = comm.start(Operation::receive(vec![0u8], peer, 0));
        thread::scope(|scope| {
            (0..3).for_each(|_| _ = scope.spawn(|| receive.settle()));
            thread::sleep(Duration::from_millis(50));
            receive.cancel();
        });
        let error = receive.wait().err().unwrap().error;
        assert!(matches!(error, Error::Message { cause: CallError::Cancelled, .. }), "{error}");
        comm.barrier()?;
        comm.send(&[9u8], peer, 0)?;
        let mut heard = [0u8];
        comm.receive(&mut heard, peer, 0)?;
        assert_eq!(heard, [9]);
        Ok(())
    });
}
