//! Counters per peer and transport.

use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use rankwise::{Communicator, Op, Result, Rights, Transport};
use rankwise_tests::Job;

/// The bytes that `work` sends and receives, in a job of two.
fn bytes_of(comm: &Communicator, work: impl FnOnce() -> Result<()>) -> Result<[u64; 2]> {
    let read = || comm.counters().first().map_or([0; 2], |it| [it.sent.bytes, it.received.bytes]);
    let before = read();
    work()?;
    Ok([0, 1].map(|way| read()[way] - before[way]))
}

#[test]
fn each_link_has_its_transport_and_both_ends_count_alike() {
    // A link opens as soon as either end wants it.
    let all_have_looked = Barrier::new(3);
    let all = Job::on("2,1").forcing("ring").run(|comm| {
        let at_first = comm.counters();
        all_have_looked.wait();
        assert_eq!(at_first, []);
        comm.all_reduce(&mut vec![1u32; 3 << 18], Op::Sum)?;
        Ok(comm.counters())
    });
    let links = |rank: usize| Vec::from_iter(all[rank].iter().map(|it| (it.peer, it.transport)));
    assert_eq!(links(0), [(1, Transport::Shm), (2, Transport::Tcp)]);
    assert_eq!(links(2), [(0, Transport::Tcp), (1, Transport::Tcp)]);
    for (rank, links) in all.iter().enumerate() {
        // A ring of three sends two thirds of the buffer twice.
        assert_eq!(links.iter().map(|it| it.sent.bytes).sum::<u64>(), 4 << 20);
        for link in links {
            assert_eq!(
                link.sent,
                all[link.peer].iter().find(|it| it.peer == rank).unwrap().received
            );
        }
    }
}

#[test]
fn a_small_call_is_one_message_each_way_also_when_repeated() {
    for job in Job::on_each_transport(2) {
        job.run(|comm| {
            (0..10).try_for_each(|_| comm.all_reduce(&mut [1u64], Op::Sum))?;
            let link = comm.counters()[0];
            assert_eq!((link.sent.messages, link.sent.bytes), (10, 80));
            assert_eq!(link.received, link.sent);
            Ok(())
        });
    }
}

#[test]
fn messages_loans_and_windows_count() {
    const LEN: usize = 1 << 20;
    for job in Job::on_each_transport(2) {
        // A message counts when it arrives, and a window's owner counts too. So a rank's readings
        // must not overlap its peer's next call.
        let apart = Barrier::new(2);
        job.run(|comm| {
            let (rank, mut buffer) = (comm.rank(), comm.alloc::<u8>(LEN)?);
            let one_way = |len: usize| if rank == 0 { [len as u64, 0] } else { [0, len as u64] };
            let alone = |work: &mut dyn FnMut() -> Result<()>| {
                let counted = bytes_of(comm, || {
                    apart.wait();
                    work()
                });
                apart.wait();
                counted
            };
            assert_eq!(alone(&mut || comm.broadcast(&mut buffer, 0))?, one_way(LEN));
            // A first send may return before its channel is open.
            comm.send_recv(&[0u8], 1 - rank, &mut [0], 1 - rank, 0)?;
            for len in [8, LEN] {
                let mut pass = || match rank {
                    0 => comm.send(&buffer[..len], 1, 0),
                    _ => comm.receive(&mut buffer, 0, 0).map(drop),
                };
                assert_eq!(alone(&mut pass)?, one_way(len));
            }
            let window = comm.window::<u8>(LEN, Rights::ReadWrite)?;
            let put = || window.put(1, 0, &[7; 5000]);
            let accesses = || put().and_then(|()| window.get(1, 0, &mut buffer));
            let counted = (rank == 0).then(|| bytes_of(comm, accesses));
            apart.wait();
            assert!(counted.transpose()?.is_none_or(|it| it == [5000, LEN as u64]));
            Ok(())
        });
    }
}

#[test]
fn a_subgroup_names_peers_its_own_way_and_its_traffic_outlasts_it() {
    Job::on(3).run(|comm| {
        let Some(pair) = comm.split((comm.rank() > 0).then_some(0), 0)? else { return Ok(()) };
        let sent = bytes_of(&pair, || pair.all_reduce(&mut [0u8; 100], Op::Sum))?[0];
        let [link] = pair.counters()[..] else { panic!("{:?}", pair.counters()) };
        assert_eq!((link.peer, sent), (1 - pair.rank(), 100));
        drop(pair);
        let same = comm.counters().into_iter().find(|it| it.peer == link.peer + 1).unwrap();
        assert_eq!((same.sent, same.received), (link.sent, link.received));
        Ok(())
    });
}

#[test]
fn another_thread_reads_them_while_a_call_waits() {
    let has_read = Barrier::new(2);
    let seen = Job::on(2).run(|comm| {
        comm.barrier()?;
        if comm.rank() == 1 {
            has_read.wait();
            return comm.all_reduce(&mut [0u64], Op::Sum).map(|()| None);
        }
        thread::scope(|scope| {
            let call = scope.spawn(|| comm.all_reduce(&mut [0u64], Op::Sum));
            let start = Instant::now();
            while comm.counters()[0].sent.bytes == 0 && start.elapsed() < Job::TIME_LIMIT {
                thread::sleep(Duration::from_millis(1));
            }
            let link = comm.counters()[0];
            has_read.wait();
            call.join().unwrap().map(|()| Some([link.sent.bytes, link.received.bytes]))
        })
    });
    assert_eq!(seen[0], Some([8, 0]));
}
