//! Sends, receives and probes.

use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use rankwise::{Communicator, Message, Operation, Result};
use rankwise_tests::Job;

/// Round each way of travel: a line, a cell, eager, offered, and several slots.
pub(crate) const LENGTHS: [usize; 10] =
    [0, 1, 32, 33, 2049, 65_536, 65_537, 200_003, 262_144, 3_000_017];

pub(crate) fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let period: Vec<u8> = (0..251).map(|at| ((at * 7 + seed) % 251 + 1) as u8).collect();
    period.repeat(len / 251 + 1)[..len].to_vec()
}

pub(crate) fn on_each_transport(size: usize, work: impl Fn(&Communicator) -> Result<()> + Sync) {
    let mut copying = Job::on(size);
    copying.config.single_copy = Some(false);
    Job::on_each_transport(size).iter().chain([&copying]).for_each(|job| _ = job.run(&work));
}

#[track_caller]
fn expect(comm: &Communicator, source: usize, tag: u32, seed: usize, len: usize) -> Result<()> {
    let mut buffer = vec![0; len + 3];
    let status = comm.receive(&mut buffer, source, tag)?;
    assert_eq!((status.source(), status.tag(), status.count::<u8>()), (source, tag, len));
    assert!(buffer == [pattern(seed, len), vec![0; 3]].concat(), "{len} bytes");
    Ok(())
}

#[test]
fn each_length_arrives_in_order_from_either_kind_of_buffer() {
    on_each_transport(2, |comm| {
        for (seed, len) in LENGTHS.into_iter().enumerate() {
            if comm.rank() == 0 {
                let mut shared = comm.alloc(len)?;
                shared.copy_from_slice(&pattern(seed + 1, len));
                comm.send(&pattern(seed, len), 1, 7)?;
                comm.send(&shared, 1, 7)?;
                shared.fill(0);
            } else {
                expect(comm, 0, 7, seed, len)?;
                expect(comm, 0, 7, seed + 1, len)?;
            }
        }
        Ok(())
    });
}

#[test]
fn small_sends_return_before_the_receiver_has_done_anything() {
    on_each_transport(3, |comm| {
        let (next, previous) = ((comm.rank() + 1) % 3, (comm.rank() + 2) % 3);
        (0..100).try_for_each(|tag| comm.send(&pattern(tag as usize, 1000), next, tag))?;
        comm.barrier()?;
        (0..100).rev().try_for_each(|tag| expect(comm, previous, tag, tag as usize, 1000))
    });
}

#[test]
fn a_rank_may_leave_as_soon_as_its_sends_have_returned() {
    on_each_transport(2, |comm| {
        if comm.rank() == 0 {
            return (0..50).try_for_each(|seed| comm.send(&pattern(seed, 5000), 1, 0));
        }
        thread::sleep(Duration::from_millis(100));
        (0..50).try_for_each(|seed| expect(comm, 0, 0, seed, 5000))?;
        let error = comm.receive::<u8>(&mut [], 0, 0).unwrap_err().to_string();
        assert!(error.starts_with("a message failed on rank 1: rank 0 lost"), "{error}");
        Ok(())
    });
}

#[test]
fn any_source_and_any_tag_keep_each_senders_order() {
    on_each_transport(4, |comm| {
        if comm.rank() > 0 {
            let send = |(tag, len)| comm.send(&pattern(comm.rank(), len), 0, tag);
            return (0..).zip(LENGTHS).try_for_each(send);
        }
        let (mut buffer, mut next_tags) = (vec![0; 3_000_017], [0; 4]);
        for _ in 0..3 * LENGTHS.len() {
            let status = comm.receive(&mut buffer, None, None)?;
            let (source, len) = (status.source(), status.count::<u8>());
            assert_eq!((status.tag(), len), (next_tags[source], LENGTHS[status.tag() as usize]));
            assert!(buffer[..len] == pattern(source, len));
            next_tags[source] += 1;
        }
        // Only when all have left can no one send any more.
        assert!(comm.receive(&mut buffer, None, None).unwrap_err().to_string().contains("lost"));
        Ok(())
    });
}

#[test]
fn a_message_that_is_too_long_gives_both_lengths_and_is_not_lost() {
    on_each_transport(2, |comm| {
        for len in [9, 300_000] {
            if comm.rank() == 0 {
                comm.send(&pattern(0, len), 1, 5)?;
                continue;
            }
            // The first comes after its receive, most likely, and the second before.
            for _ in 0..2 {
                let mut short = [0u32; 2];
                let error = comm.receive(&mut short, 0, 5).unwrap_err().to_string();
                let cause = format!(
                    "the message from rank 0 with tag 5 has {len} bytes, but the buffer has 8"
                );
                assert_eq!(
                    (error, short),
                    (format!("a message failed on rank 1: {cause}"), [0; 2])
                );
            }
            expect(comm, 0, 5, 0, len)?;
        }
        Ok(())
    });
}

#[test]
fn a_rank_out_of_range_is_refused_and_starts_nothing() {
    Job::on(1).run(|comm| {
        let refusal = comm.batch([Message::send(&[1u8], 0, 0), Message::send(&[2u8], 1, 0)]);
        assert!(
            refusal
                .unwrap_err()
                .to_string()
                .ends_with("`destination` is 1, but the ranks are 0 to 0")
        );
        assert!(comm.probe(3, None).unwrap_err().to_string().contains("`source` is 3"));
        assert_eq!(comm.try_probe(None, None)?, None);
        Ok(())
    });
}

#[test]
fn a_batch_never_blocks_itself_whatever_its_order_and_sizes() {
    on_each_transport(3, |comm| {
        // To each rank, this one too, far more than is kept for unexpected messages.
        let lengths = [&LENGTHS[..], &[60_000; 30]].concat();
        let letters =
            || (0..3).flat_map(|peer| (0..).zip(&lengths).map(move |(tag, &len)| (peer, tag, len)));
        let inputs: Vec<_> =
            letters().map(|(_, tag, len)| pattern(comm.rank() + tag as usize, len)).collect();
        let mut outputs: Vec<_> = letters().map(|(.., len)| vec![0u8; len]).collect();
        let sends = letters().zip(&inputs).map(|((peer, tag, _), it)| Message::send(it, peer, tag));
        let receives =
            letters().zip(&mut outputs).map(|((peer, tag, _), it)| Message::receive(it, peer, tag));
        comm.batch(sends.chain(receives.collect::<Vec<_>>().into_iter().rev()))?;
        for ((peer, tag, len), output) in letters().zip(outputs) {
            assert!(output == pattern(peer + tag as usize, len), "tag {tag} from rank {peer}");
        }
        Ok(())
    });
}

#[test]
fn send_receive_shifts_a_ring_of_any_size() {
    for size in [1, 2, 3] {
        on_each_transport(size, |comm| {
            let (next, previous) = ((comm.rank() + 1) % size, (comm.rank() + size - 1) % size);
            for len in LENGTHS {
                let mut output = vec![0; len];
                let status =
                    comm.send_recv(&pattern(comm.rank(), len), next, &mut output, previous, 3)?;
                assert!(status.source() == previous && output == pattern(previous, len));
            }
            Ok(())
        });
    }
}

#[test]
fn credit_comes_back_to_a_sender_that_only_sends() {
    on_each_transport(2, |comm| {
        let mut bytes = vec![0u8; 64 << 10];
        // More than the budget in all. Without credit a send would never reach the barrier.
        for _ in 0..80 {
            if comm.rank() == 0 {
                (0..64).try_for_each(|tag| comm.send(&bytes, 1, tag))?;
            }
            comm.barrier()?;
            if comm.rank() == 1 {
                (0..64).try_for_each(|tag| comm.receive(&mut bytes, 0, tag).map(drop))?;
            }
        }
        Ok(())
    });
}

#[test]
fn a_batch_drops_a_message_that_is_too_long() {
    on_each_transport(2, |comm| {
        for peer in [1 - comm.rank(), comm.rank()] {
            for len in [9, 1 << 20] {
                let (input, mut short) = (pattern(0, len), [0u8; 8]);
                let cause = format!("has {len} bytes, but the buffer has 8");
                let error = comm.send_recv(&input, peer, &mut short, peer, 0).unwrap_err();
                assert!(error.to_string().ends_with(&cause), "{error}");

                // This one is there before its receive.
                let sent = comm.start(Operation::send(input, peer, 0));
                comm.probe(peer, 0)?;
                let error = comm.batch([Message::receive(&mut short, peer, 0)]).unwrap_err();
                assert!(error.to_string().ends_with(&cause) && short == [0; 8], "{error}");
                // A small send has returned by then.
                match sent.wait() {
                    Ok(_) => assert_eq!(len, 9),
                    Err(failed) => {
                        let dropped =
                            format!("rank {peer} dropped the message with tag 0: it {cause}");
                        assert!(len > 9 && failed.to_string().ends_with(&dropped), "{failed}");
                    }
                }

                comm.send_recv(&[7; 8], peer, &mut short, peer, 0)?;
                assert_eq!(short, [7; 8]);
            }
        }
        Ok(())
    });
}

#[test]
fn probes_do_not_reorder_what_another_thread_receives() {
    Job::on(1).run(|comm| {
        let receive_in_order = || {
            let start = Instant::now();
            while start.elapsed() < Duration::from_millis(300) {
                (0..100).for_each(|number| comm.send(&[number], 0, 0).unwrap());
                for number in 0..100 {
                    let mut found = [-1];
                    comm.receive(&mut found, 0, 0).unwrap();
                    assert_eq!(found, [number]);
                }
            }
        };
        thread::scope(|scope| {
            let receiver = scope.spawn(receive_in_order);
            while !receiver.is_finished() {
                comm.try_probe(0, 0)?;
            }
            Ok(())
        })
    });
}

#[test]
fn the_first_send_after_an_abort_fails() {
    on_each_transport(2, |comm| {
        comm.abort("enough");
        let error = comm.send(&[1u8], 1 - comm.rank(), 0).unwrap_err().to_string();
        assert!(error.ends_with("enough"), "{error}");
        Ok(())
    });
}

#[test]
fn a_probe_leaves_its_message_and_a_matched_one_hides_it() {
    on_each_transport(2, |comm| {
        if comm.rank() == 0 {
            comm.barrier()?;
            let (long, short) = (pattern(0, 100_000), pattern(1, 8));
            return comm.batch([Message::send(&long, 1, 4), Message::send(&short, 1, 4)]).map(drop);
        }
        assert_eq!(comm.try_probe(None, None)?, None);
        comm.barrier()?;
        let status = comm.probe(None, 4)?;
        assert_eq!((status.source(), status.count::<u32>()), (0, 25_000));
        assert_eq!(comm.try_probe(0, None)?, Some(status));

        let matched = comm.matched_probe(0, None)?;
        assert_eq!(comm.probe(0, 4)?.count::<u8>(), 8);
        matched.receive(&mut [0u8; 5]).unwrap_err();
        expect(comm, 0, 4, 0, 100_000)?;
        expect(comm, 0, 4, 1, 8)
    });
}

#[test]
fn threads_that_match_probes_each_get_their_own_messages() {
    const COUNT: usize = 300;
    let len = |seed: usize| 1 + seed * 331;
    on_each_transport(2, |comm| {
        if comm.rank() == 0 {
            return (0..COUNT)
                .try_for_each(|seed| comm.send(&pattern(seed, len(seed)), 1, seed as u32));
        }
        let seen = Mutex::new(Vec::new());
        let take = || {
            let matched = comm.matched_probe(None, None).unwrap();
            let (seed, mut buffer) =
                (matched.status().tag() as usize, vec![0; matched.status().count::<u8>()]);
            matched.receive(&mut buffer).unwrap();
            assert!(buffer == pattern(seed, len(seed)));
            seen.lock().unwrap().push(seed);
        };
        thread::scope(|scope| {
            (0..3).for_each(|_| _ = scope.spawn(|| (0..COUNT / 3).for_each(|_| take())))
        });
        let mut seen = seen.into_inner().unwrap();
        seen.sort_unstable();
        assert!(seen.into_iter().eq(0..COUNT));
        Ok(())
    });
}

#[test]
fn threads_may_block_in_sends_and_receives_at_once() {
    on_each_transport(2, |comm| {
        let converse = |tag: u32| {
            // Thread 3 talks to thread 4 of its own rank.
            let (peer, leads) =
                if tag < 3 { (1 - comm.rank(), comm.rank() == 0) } else { (comm.rank(), tag == 3) };
            for (seed, len) in [5, 70_000, 3000].into_iter().cycle().take(60).enumerate() {
                if leads == (seed % 2 == 0) {
                    comm.send(&pattern(seed, len), peer, tag.min(3) + 10 * (seed as u32 % 2))
                        .unwrap();
                } else {
                    expect(comm, peer, tag.min(3) + 10 * (seed as u32 % 2), seed, len).unwrap();
                }
            }
        };
        thread::scope(|scope| (0..5).for_each(|tag| _ = scope.spawn(move || converse(tag))));
        Ok(())
    });
}

#[test]
fn a_receive_that_reaches_the_time_limit_is_told_to_all() {
    let mut job = Job::on(2);
    job.config.timeout = Duration::from_millis(200);
    job.run(|comm| {
        let error = match comm.rank() {
            0 => comm.receive::<u8>(&mut [], 1, 0).unwrap_err(),
            _ => std::iter::repeat_with(|| comm.try_probe(1, 0)).find_map(Result::err).unwrap(),
        };
        let expected = "rank 0 made no progress in 200ms while waiting for rank 1";
        assert!(error.to_string().contains(expected), "{error}");
        assert_eq!(comm.send::<u8>(&[], 0, 0).unwrap_err().fault(), error.fault());
        Ok(())
    });
}
