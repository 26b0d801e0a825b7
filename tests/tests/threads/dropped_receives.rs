//! A receive whose request is dropped loses no message, and changes no order.

use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;
use rankwise::{Communicator, Operation, Request, Result};
use rankwise_tests::Job;

use crate::messages::{LENGTHS, on_each_transport, pattern};

fn start_receive(comm: &Communicator, source: usize, len: usize) -> Request<Vec<u8>> {
    comm.start(Operation::receive(vec![0u8; len + 1], source, None))
}

fn expect(comm: &Communicator, source: usize, number: usize, len: usize) -> Result<()> {
    let mut bytes = vec![0u8; len];
    let status = comm.receive(&mut bytes, source, None)?;
    assert_eq!((status.tag(), status.count::<u8>()), (number as u32, len));
    assert!(bytes == pattern(number, len), "message {number} has other bytes");
    Ok(())
}

#[test]
fn one_that_nothing_has_matched_is_cancelled() {
    on_each_transport(2, |comm| {
        let peer = 1 - comm.rank();
        drop(start_receive(comm, peer, 8));
        comm.barrier()?;
        comm.send(&pattern(0, 8), peer, 0)?;
        expect(comm, peer, 0, 8)
    });
}

#[test]
fn one_that_is_detached_takes_its_message() {
    on_each_transport(2, |comm| {
        let peer = 1 - comm.rank();
        drop(start_receive(comm, peer, 8).detached());
        comm.send(&pattern(0, 8), peer, 0)?;
        comm.send(&pattern(1, 8), peer, 1)?;
        expect(comm, peer, 1, 8)
    });
}

#[test]
fn messages_that_had_been_received_get_their_old_places() {
    on_each_transport(2, |comm| {
        for peer in [1 - comm.rank(), comm.rank()] {
            let send = |(number, &len)| {
                comm.start(Operation::send(pattern(number, len), peer, number as u32))
            };
            let sends = Vec::from_iter(LENGTHS.iter().enumerate().map(send));
            let mut receives = Vec::from(LENGTHS.map(|len| start_receive(comm, peer, len)));
            receives.iter().for_each(Request::settle);
            Rng::with_seed(1).shuffle(&mut receives);
            drop(receives);
            assert_eq!(comm.probe(peer, None)?.tag(), 0);
            for (number, len) in LENGTHS.into_iter().enumerate() {
                expect(comm, peer, number, len)?;
            }
            sends.into_iter().try_for_each(|send| send.wait().map(drop))?;
            comm.barrier()?;
        }
        Ok(())
    });
}

#[test]
fn no_message_overtakes_one_that_is_on_its_way_to_a_dropped_receive() {
    const MESSAGES: usize = 60;
    let len = |number: usize| [3 << 20, 5, 70_000][number % 3];
    on_each_transport(2, |comm| {
        if comm.rank() == 1 {
            let send = |it| comm.start(Operation::send(pattern(it, len(it)), 0, it as u32));
            let outcomes = Request::wait_all((0..MESSAGES).map(send));
            return Ok(outcomes.into_iter().try_for_each(|it| it.map(drop))?);
        }
        let mut rng = Rng::with_seed(2);
        for number in 0..MESSAGES {
            comm.probe(1, None)?;
            // A later one matches the message while an earlier one's buffer still fills.
            for _ in 0..rng.usize(1..4) {
                let request = start_receive(comm, 1, len(number));
                sleep(Duration::from_micros(rng.choice([0, 0, 200]).unwrap()));
                drop(request);
            }
            expect(comm, 1, number, len(number))?;
        }
        Ok(())
    });
}

#[test]
fn a_receive_that_waits_gets_the_message_of_one_that_is_dropped() {
    Job::on(1).run(|comm| {
        let first = start_receive(comm, 0, 8);
        comm.send(&pattern(0, 8), 0, 0)?;
        let second = start_receive(comm, 0, 8);
        assert!(first.test() && !second.test());
        drop(first);
        assert_eq!(second.wait()?.buffers()[..8], pattern(0, 8));
        Ok(())
    });
}
