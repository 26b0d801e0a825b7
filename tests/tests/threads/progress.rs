//! Who makes progress, and what never waits for what.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Barrier, mpsc};
use std::thread;
use std::time::Duration;

use rankwise::{Op, Operation, Request, UserOp};
use rankwise_tests::Job;

#[test]
fn small_sends_do_not_wait_for_their_receives() {
    for job in Job::on_each_transport(2) {
        job.run(|comm| {
            let peer = 1 - comm.rank();
            (0..100_000u32).try_for_each(|number| comm.send(&[number], peer, number))?;
            // Last first, which only indexed queues get through in time.
            for number in (0..100_000).rev() {
                let mut received = [0u32];
                comm.receive(&mut received, peer, number)?;
                assert_eq!(received, [number]);
            }
            Ok(())
        });
    }
}

#[test]
fn past_the_budget_a_small_send_waits_until_some_are_received() {
    const LEN: usize = 64 << 10;
    const WITHIN_BUDGET: usize = (256 << 20) / (LEN + 256);
    let is_full = Barrier::new(2);
    Job::on(2).run(|comm| {
        let mut bytes = vec![0u8; LEN];
        if comm.rank() == 1 {
            is_full.wait();
            comm.receive(&mut bytes, 0, 0)?;
            comm.receive(&mut bytes, 0, 1)?;
            return comm.barrier();
        }
        (0..WITHIN_BUDGET).try_for_each(|_| comm.send(&bytes, 1, 0))?;
        let beyond = comm.start(Operation::send(bytes, 1, 1));
        thread::sleep(Duration::from_millis(100));
        let has_waited = !beyond.test();
        is_full.wait();
        beyond.wait()?;
        assert!(has_waited);
        comm.barrier()
    });
}

#[test]
fn one_test_finds_a_receive_whose_synchronous_send_has_returned() {
    for job in Job::on_each_transport(2) {
        job.run(|comm| {
            for _ in 0..100 {
                let fresh = comm.duplicate()?;
                if comm.rank() == 0 {
                    fresh.post(rankwise::Message::send(&[1u8], 1, 0).synchronous())?;
                    fresh.barrier()?;
                } else {
                    let receive = fresh.start(Operation::receive(vec![0u8], 0, 0));
                    fresh.barrier()?;
                    assert!(receive.test());
                }
            }
            Ok(())
        });
    }
}

#[test]
fn the_root_of_a_first_small_broadcast_needs_nothing_of_the_others() {
    let has_returned = Barrier::new(2);
    for job in Job::on_each_transport(2) {
        job.run(|comm| {
            let mut value = [comm.rank() as u8 + 7];
            if comm.rank() == 0 {
                comm.broadcast(&mut value, 0)?;
            }
            has_returned.wait();
            if comm.rank() == 1 {
                comm.broadcast(&mut value, 0)?;
            }
            assert_eq!(value, [7]);
            Ok(())
        });
    }
}

#[test]
fn tests_and_probes_make_progress_while_the_worker_is_held_up() {
    Job::on(2).run(|comm| {
        let other = comm.duplicate()?;
        let peer = 1 - comm.rank();
        let (enter, entered) = mpsc::channel();
        let (resume, paused) = mpsc::channel::<()>();
        let last = other.start(Operation::receive(vec![0u8], peer, 0));
        last.as_raw().on_completion(move || {
            enter.send(()).unwrap();
            _ = paused.recv();
        });
        comm.barrier()?;
        // No thread of rank 1 polls `other` again, so its worker ends the receive.
        if comm.rank() == 0 {
            other.send(&[1u8], peer, 0)?;
        } else {
            entered.recv().unwrap();
        }
        let sum = comm.start(Operation::all_reduce(vec![1u32; 100_000], Op::Sum));
        while !sum.test() {}
        comm.send(&[0u8], peer, 5)?;
        while comm.try_probe(peer, 5)?.is_none() {}
        assert_eq!(sum.wait()?.buffers()[99_999], 2);
        drop(resume);
        comm.barrier()
    });
}

#[test]
fn threads_on_different_communicators_reduce_side_by_side() {
    Job::on(2).run(|comm| {
        let communicators = [comm.duplicate()?, comm.duplicate()?];
        let is_inside = std::sync::Arc::new([AtomicBool::new(false), AtomicBool::new(false)]);
        let reduce = |own: usize| {
            let is_inside = is_inside.clone();
            let meet = UserOp::commutative(move |a: u32, b: u32| {
                is_inside[own].store(true, SeqCst);
                while !is_inside[1 - own].load(SeqCst) {
                    thread::yield_now();
                }
                a + b
            });
            let mut value = [1u32];
            communicators[own].all_reduce(&mut value, &meet).map(|()| value[0])
        };
        thread::scope(|scope| {
            let second = scope.spawn(|| reduce(1));
            assert_eq!([reduce(0)?, second.join().unwrap()?], [2, 2]);
            Ok(())
        })
    });
}

#[test]
fn waiting_for_any_serves_many_communicators() {
    for job in Job::on_each_transport(2) {
        job.run(|comm| {
            let all: Vec<_> = (0..50).map(|_| comm.duplicate()).collect::<Result<_, _>>()?;
            if comm.rank() == 0 {
                for duplicate in all.iter().rev() {
                    duplicate.send(&vec![1u8; 100_000], 1, 0)?;
                    comm.receive(&mut [0u8], 1, 0)?;
                }
                return Ok(());
            }
            let start = |it: &rankwise::Communicator| {
                it.start(Operation::receive(vec![0u8; 100_000], 0, 0))
            };
            let mut requests: Vec<_> = all.iter().map(start).collect();
            while let Some(index) = Request::wait_any(&requests) {
                assert_eq!(index + 1, requests.len());
                requests.remove(index).wait()?;
                comm.send(&[0u8], 0, 0)?;
            }
            Ok(())
        });
    }
}

#[test]
fn on_a_large_host_only_plans_with_many_peers_have_shorter_messages() {
    const LEN: usize = 18 << 20;
    let longest = |template: &str| {
        let job = Job::on(18).forcing(template);
        let means = job.run(|comm| {
            comm.all_reduce(&mut vec![1u32; LEN / 4], Op::Sum)?;
            let links = comm.counters().into_iter().filter(|link| link.sent.messages > 0);
            Ok(links.map(|link| link.sent.bytes / link.sent.messages).max().unwrap())
        });
        means.into_iter().max().unwrap()
    };
    assert_eq!([longest("ring"), longest("mesh")], [256 << 10, 64 << 10]);
}

#[test]
fn grouped_broadcasts_do_not_write_to_the_roots_buffers() {
    use rankwise::raw::{self, Span};
    use rankwise::{Arguments, Collective};

    static READ_ONLY: [u8; 8] = *b"constant";
    Job::on(2).run(|comm| {
        let mut copies = [[0u8; 8]; 2];
        let call = |copy: &mut [u8; 8]| {
            let span = if comm.rank() == 0 { Span::of(&READ_ONLY) } else { Span::of_mut(copy) };
            (Arguments::moving(Collective::Broadcast, 1), None, span)
        };
        // SAFETY: the buffers outlive the wait, and the root's are only read.
        let request = unsafe { raw::start_group(comm, copies.iter_mut().map(call).collect()) };
        request.wait();
        request.outcome()?;
        assert!(comm.rank() == 0 || copies == [READ_ONLY; 2]);
        Ok(())
    });
}

#[test]
fn a_loan_that_was_read_has_been_sent_though_its_receiver_leaves_at_once() {
    Job::on(2).run(|comm| {
        let mut bytes = comm.alloc::<u8>(128 << 10)?;
        for _ in 0..3000 {
            let duplicate = comm.duplicate()?;
            if comm.rank() == 0 {
                duplicate.send(&bytes, 1, 0)?;
            } else {
                duplicate.receive(&mut bytes, 0, 0)?;
            }
        }
        Ok(())
    });
}
