//! Operations that go on in the background.

use std::pin::Pin;
use std::sync::{Arc, mpsc};
use std::task::{Context, Wake, Waker};
use std::thread;
use std::time::{Duration, Instant};

use rankwise::{Communicator, Op, Operation, Request, Result, UserOp, raw};
use rankwise_tests::Job;

use crate::messages::{on_each_transport, pattern};

/// Waits without lending a hand, as `test` would.
fn idle_until_over(requests: &[&raw::Request]) {
    let start = Instant::now();
    while !requests.iter().all(|request| request.is_over()) {
        assert!(start.elapsed() < Job::TIME_LIMIT, "it never advanced");
        thread::sleep(Duration::from_millis(1));
    }
}

fn ramp(rank: usize, len: usize) -> Vec<i64> {
    (0..len).map(|at| (at * 10 + rank) as i64).collect()
}

/// Starts an operation, and checks that it gives what the blocking call of its name does.
macro_rules! like_blocking {
    ($comm:ident . $name:ident([$len:expr] $(, $argument:expr)*)) => {{
        let mut expected = ramp($comm.rank(), $len);
        let request = $comm.start(Operation::$name(expected.clone() $(, $argument)*));
        $comm.$name(&mut expected $(, $argument)*)?;
        assert_eq!(request.wait()?.into_buffers(), expected, stringify!($name));
    }};
    ($comm:ident . $name:ident([$from:expr, $to:expr] $(, $argument:expr)*)) => {{
        let (input, mut expected) = (Arc::<[i64]>::from(ramp($comm.rank(), $from)), vec![-1; $to]);
        let request = $comm.start(Operation::$name(input.clone(), expected.clone() $(, $argument)*));
        $comm.$name(&input, &mut expected $(, $argument)*)?;
        assert_eq!(request.wait()?.buffers().1, expected, stringify!($name));
    }};
}

#[test]
fn each_collective_has_an_operation() {
    Job::on("2,1").run(|comm| {
        let (counts, sum, root) = (&[1, 0, 5], Op::Sum, 2);
        let own = counts[comm.rank()];
        let at_root = |whole, part| if comm.rank() == root { whole } else { part };
        like_blocking!(comm.all_reduce([6], sum));
        like_blocking!(comm.all_reduce_into([6, 6], sum));
        like_blocking!(comm.reduce([6], sum, root));
        like_blocking!(comm.reduce_into([6, 6], sum, root));
        like_blocking!(comm.broadcast([6], root));
        like_blocking!(comm.broadcast_into([6, 6], root));
        like_blocking!(comm.scan([6], sum));
        like_blocking!(comm.scan_into([6, 6], sum));
        like_blocking!(comm.exclusive_scan([6], Op::Min));
        like_blocking!(comm.exclusive_scan_into([6, 6], sum));
        like_blocking!(comm.all_gather([2, 6]));
        like_blocking!(comm.all_gather_in_place([6]));
        like_blocking!(comm.reduce_scatter([6, 2], sum));
        like_blocking!(comm.reduce_scatter_in_place([6], sum));
        like_blocking!(comm.all_to_all([6, 6]));
        like_blocking!(comm.all_to_all_in_place([6]));
        like_blocking!(comm.gather([2, 6], root));
        like_blocking!(comm.gather_in_place([at_root(6, 2)], root));
        like_blocking!(comm.scatter([6, 2], root));
        like_blocking!(comm.scatter_in_place([at_root(6, 2)], root));
        like_blocking!(comm.all_gather_v([own, 6], counts));
        like_blocking!(comm.all_gather_v_in_place([6], counts));
        like_blocking!(comm.reduce_scatter_v([6, own], counts, sum));
        like_blocking!(comm.reduce_scatter_v_in_place([6], counts, sum));
        like_blocking!(comm.all_to_all_v_in_place([6], &[2; 3]));
        like_blocking!(comm.gather_v([own, 6], counts, root));
        like_blocking!(comm.gather_v_in_place([at_root(6, own)], counts, root));
        like_blocking!(comm.scatter_v([6, own], counts, root));
        like_blocking!(comm.scatter_v_in_place([at_root(6, own)], counts, root));

        let (input, mut expected) = (ramp(comm.rank(), 6), vec![0; 3 * own]);
        let request =
            comm.start(Operation::all_to_all_v(input.clone(), counts, expected.clone(), &[own; 3]));
        comm.all_to_all_v(&input, counts, &mut expected, &[own; 3])?;
        assert_eq!(request.wait()?.buffers().1, expected);
        Ok(())
    });
}

#[test]
fn requests_start_at_once_and_advance_while_the_caller_does_something_else() {
    on_each_transport(2, |comm| {
        let (peer, aside) = (1 - comm.rank(), comm.duplicate()?);
        if comm.rank() == 1 {
            aside.barrier()?;
        }
        let sum = comm.start(Operation::all_reduce(vec![1u32; 1 << 20], Op::Sum));
        let barrier = comm.start(Operation::barrier());
        let sent = comm.start(Operation::send(pattern(comm.rank(), 1 << 21), peer, 0));
        let received = comm.start(Operation::receive(vec![0u8; 1 << 21], None, None));
        if comm.rank() == 0 {
            assert!(!(sum.test() || barrier.test() || sent.test() || received.test()));
            aside.barrier()?;
        }
        idle_until_over(&[sum.as_raw(), barrier.as_raw(), sent.as_raw(), received.as_raw()]);
        assert!(sum.wait()?.buffers().iter().all(|&sum| sum == 2));
        let received = received.wait()?;
        assert!(
            received.status().unwrap().source() == peer
                && *received.buffers() == pattern(peer, 1 << 21)
        );
        Ok(())
    });
}

#[test]
fn many_requests_on_several_communicators_and_threads_may_be_waited_for_in_any_order() {
    on_each_transport(3, |comm| {
        let work = |comm: &Communicator, seed: u32| -> Result<()> {
            let start = |turn| {
                comm.start(Operation::all_reduce(
                    vec![seed + turn; 1 + 997 * turn as usize],
                    Op::Sum,
                ))
            };
            let mut requests: Vec<_> = (0..40).map(|turn| (turn, start(turn))).collect();
            if comm.rank() == 1 {
                requests.reverse();
            }
            requests.into_iter().try_for_each(|(turn, request)| {
                assert!(request.wait()?.buffers().iter().all(|&sum| sum == 3 * (seed + turn)));
                Ok(())
            })
        };
        let comms = [comm.duplicate()?, comm.duplicate()?, comm.duplicate()?];
        thread::scope(|scope| {
            let threads: Vec<_> = comms
                .iter()
                .zip(1..)
                .map(|(it, seed)| scope.spawn(move || work(it, 100 * seed)))
                .collect();
            threads.into_iter().try_for_each(|thread| thread.join().unwrap())
        })
    });
}

#[test]
fn wait_any_gives_the_one_that_is_over() {
    Job::on(2).run(|comm| {
        assert_eq!(Request::<()>::wait_any(&[]), None);
        if comm.rank() == 1 {
            return [2, 0, 1]
                .into_iter()
                .try_for_each(|tag| comm.send(&[tag], 0, tag).and_then(|()| comm.barrier()));
        }
        let mut requests: Vec<_> =
            (0..3).map(|tag| comm.start(Operation::receive(vec![9u32], 1, tag))).collect();
        for tag in [2, 0, 1] {
            let over = requests.swap_remove(Request::wait_any(&requests).unwrap());
            assert_eq!(over.wait()?.into_buffers(), [tag]);
            comm.barrier()?;
        }
        Ok(())
    });
}

#[test]
fn a_request_is_a_future() {
    Job::on(2).run(|comm| {
        let total = futures_lite::future::block_on(async {
            let sum = comm.start(Operation::all_reduce(vec![1 + comm.rank() as u8], Op::Sum));
            let echo = comm.start(Operation::receive(vec![0u8], 1 - comm.rank(), 0));
            let sum = sum.await?.into_buffers();
            comm.start(Operation::send(sum, 1 - comm.rank(), 0)).await?;
            Ok::<_, rankwise::Error>(echo.await?.buffers()[0])
        })?;
        assert_eq!(total, 3);
        Ok(())
    });
}

#[test]
fn a_group_travels_as_few_calls_and_can_be_started_again() {
    on_each_transport(3, |comm| {
        let sums = (0..50).map(|len| Operation::all_reduce(ramp(comm.rank(), len), Op::Sum));
        let others = [
            Operation::all_reduce(ramp(comm.rank(), 5), Op::Max),
            Operation::broadcast(ramp(comm.rank(), 3), 1),
            Operation::broadcast(ramp(comm.rank(), 4), 1),
            Operation::broadcast(ramp(comm.rank(), 4), 2),
            Operation::all_reduce(ramp(comm.rank(), 5000), Op::Min),
        ];
        let last = Operation::all_reduce_into(vec![0.5f32], vec![0.0], Op::Sum);
        let mut group = Operation::group(sums.chain(others).collect()).and(last);
        for round in 1..=2 {
            group = comm.start(group).wait()?;
            assert_eq!(comm.latest_call().unwrap().number(), 6 * round);
            let (parts, factor) = (group.buffers().0.buffers(), 3i64.pow(round as u32));
            for (len, part) in parts[..50].iter().enumerate() {
                assert!(
                    part.buffers()
                        .iter()
                        .copied()
                        .eq(ramp(1, len).into_iter().map(|it| it * factor))
                );
            }
            let expected = [ramp(2, 5), ramp(1, 3), ramp(1, 4), ramp(2, 4), ramp(0, 5000)];
            assert!(parts[50..].iter().map(Operation::buffers).eq(&expected));
            assert_eq!(group.buffers().1.buffers().1, [1.5]);
        }
        Ok(())
    });
}

#[test]
fn a_wrong_argument_gives_the_buffers_back_and_does_no_harm() {
    Job::on(2).run(|comm| {
        let good = || Operation::all_reduce(vec![1u8], Op::Sum);
        for (bad, cause) in [
            (Operation::broadcast(vec![7], 2), "`root` is 2"),
            (Operation::send(vec![7], 0, 0), "only collectives can be grouped"),
        ] {
            let failed = comm.start(Operation::group(vec![good(), bad])).wait().unwrap_err();
            assert!(failed.to_string().contains(cause), "{failed}");
            assert!(
                failed.operation.unwrap().buffers().iter().map(Operation::buffers).eq([&[1], &[7]])
            );
        }
        let failed = comm.start(Operation::send(vec![7u8], 5, 0)).wait().unwrap_err();
        assert_eq!(failed.operation.unwrap().into_buffers(), [7]);
        assert_eq!(comm.start(good()).wait()?.into_buffers(), [2]);
        Ok(())
    });
}

#[test]
fn a_dropped_or_forgotten_request_still_takes_its_part() {
    on_each_transport(2, |comm| {
        let big = || Operation::all_reduce(vec![1u32; 1 << 18], Op::Sum);
        if comm.rank() == 0 {
            drop(comm.start(big()));
            std::mem::forget(comm.start(big()));
            drop(comm.start(Operation::send(pattern(0, 1 << 20), 1, 0)));
            drop(comm.start(Operation::receive(vec![0u8], 1, 99)));
            // Dropping the communicator waits for all but the receive.
            return Ok(());
        }
        thread::sleep(Duration::from_millis(50));
        for _ in 0..2 {
            assert!(comm.start(big()).wait()?.buffers().iter().all(|&sum| sum == 2));
        }
        assert!(
            comm.start(Operation::receive(vec![0; 1 << 20], 0, 0)).wait()?.into_buffers()
                == pattern(0, 1 << 20)
        );
        Ok(())
    });
}

#[test]
fn a_request_may_outlive_its_communicator() {
    let mut outlived = Job::on(1).run(|comm| Ok(comm.start(Operation::receive(vec![3u8], 0, 0))));
    let failed = outlived.remove(0).wait().unwrap_err();
    assert!(failed.to_string().ends_with("the communicator was dropped"), "{failed}");
    assert_eq!(failed.operation.unwrap().into_buffers(), [3]);
}

#[test]
fn an_operator_that_panics_in_the_background_fails_its_request() {
    Job::on(2).run(|comm| {
        let broken = UserOp::commutative(|_: u8, _| std::panic::resume_unwind(Box::new(())));
        let error =
            comm.start(Operation::all_reduce(vec![1], &broken)).wait().unwrap_err().to_string();
        assert!(error.contains(" failed: its operator panicked"), "{error}");
        comm.barrier().unwrap_err();
        Ok(())
    });
}

/// Has `wake` run on the thread that ends `request`, as a runtime does that polls in its wakers.
fn on_end<B>(request: &mut Request<B>, wake: impl Fn() + Send + Sync + 'static) {
    struct Inline<F>(F);
    impl<F: Fn()> Wake for Inline<F> {
        fn wake(self: Arc<Self>) {
            self.0();
        }
    }
    let waker = Waker::from(Arc::new(Inline(wake)));
    assert!(Pin::new(request).poll(&mut Context::from_waker(&waker)).is_pending());
}

#[test]
fn a_waker_may_use_the_communicator() {
    Job::on(2).run(|comm| {
        let twin = Arc::new(comm.duplicate()?);
        if comm.rank() == 1 {
            comm.barrier()?;
            twin.send(&[1u8], 0, 0)?;
            twin.receive(&mut [0u8], 0, 0)?;
            return twin.barrier().and_then(|()| twin.barrier());
        }
        let mut received = twin.start(Operation::receive(vec![0u8], 1, 0));
        let theirs = twin.clone();
        on_end(&mut received, move || drop(theirs.start(Operation::send(vec![2u8], 1, 0))));
        let (mut barrier, (done, is_done)) = (twin.start(Operation::barrier()), mpsc::channel());
        // The wakers have the last handles, so one of them drops the communicator too.
        on_end(&mut barrier, move || done.send(twin.start(Operation::barrier())).unwrap());
        comm.barrier()?;
        is_done.recv_timeout(Job::TIME_LIMIT).unwrap().wait()?;
        Ok(())
    });
}

#[test]
fn a_waker_that_panics_strands_no_other_request() {
    Job::on(2).run(|comm| {
        let twin = comm.duplicate()?;
        if comm.rank() == 1 {
            return [comm, &twin, &twin, &twin].into_iter().try_for_each(Communicator::barrier);
        }
        let mut requests = [(); 3].map(|()| twin.start(Operation::barrier()));
        for request in &mut requests {
            on_end(request, || std::panic::resume_unwind(Box::new(())));
        }
        comm.barrier()?;
        idle_until_over(&requests.each_ref().map(Request::as_raw));
        Ok(())
    });
}

#[test]
fn a_chain_of_callbacks_on_calls_that_are_over_at_once_takes_no_stack() -> Result<()> {
    fn go_on(comm: Arc<Communicator>, left: u32, tell: mpsc::Sender<()>) {
        if left == 0 {
            return tell.send(()).unwrap();
        }
        let request = comm.start(Operation::all_reduce(vec![1u32], Op::Sum));
        request.as_raw().on_completion(move || go_on(comm, left - 1, tell));
    }
    rankwise::spawn(1, |comm| {
        let (tell, told) = mpsc::channel();
        go_on(Arc::new(comm.duplicate()?), 100_000, tell);
        told.recv_timeout(Job::TIME_LIMIT).unwrap();
        Ok(())
    })
    .map(drop)
}

#[test]
fn repeated_small_requests_are_right_whether_or_not_they_are_over_at_once() -> Result<()> {
    rankwise::spawn(2, |comm| {
        let sum = |step: u32| comm.start(Operation::all_reduce(vec![step], Op::Sum));
        let mut over_at_once = 0;
        for step in 0..600 {
            // The rank that comes second finds its peer's part waiting.
            let is_first = comm.rank() == step as usize % 2;
            if !is_first {
                comm.receive::<u8>(&mut [], 1 - comm.rank(), 0)?;
            }
            let request = sum(step);
            let is_over = request.as_raw().is_over();
            assert!(!(is_first && is_over));
            over_at_once += u32::from(is_over);
            if is_first {
                comm.send::<u8>(&[], 1 - comm.rank(), 0)?;
            }
            let behind = sum(step + 100);
            assert_eq!(behind.wait()?.into_buffers(), [2 * step + 200]);
            assert_eq!(request.wait()?.into_buffers(), [2 * step]);
        }
        assert!(over_at_once > 0);
        Ok(())
    })
    .map(drop)
}
