//! Survivors that go on.

use std::sync::Barrier;
use std::time::Duration;

use rankwise::{Error, Fault, Op, raw};
use rankwise_tests::{Case, Job, check};

use crate::failures::lasting_fault;

#[test]
fn survivors_shrink_again_and_again_and_make_every_call() {
    for job in [Job::on("3,3"), Job::on("6").over(rankwise::Transport::Tcp)] {
        // A fault would overtake a rank that is still in the call before.
        let all_done = [6, 5, 4].map(Barrier::new);
        job.run(|whole| {
            let (mut buffer, mut shrunk) = (whole.alloc::<u32>(50_000)?, None::<rankwise::Shrunk>);
            for (leaver, place) in [(0, 0), (4, 3), (1, 0)] {
                let comm = shrunk.as_ref().map_or(whole, |it| &it.communicator);
                buffer.fill(1);
                comm.all_reduce(&mut buffer, Op::Sum)?;
                assert!(buffer.iter().all(|&sum| sum as usize == comm.size()));
                check(comm, &Case::every_form(comm.size(), 100));
                all_done[whole.size() - comm.size()].wait();
                let last = comm.latest_call().unwrap().number();
                if whole.rank() == leaver {
                    return Ok(());
                }
                let before = comm.job_ranks().to_vec();
                assert_eq!(lasting_fault(comm, comm.barrier()).ranks(), [leaver]);
                let next = comm.shrink()?;
                assert_eq!((next.completed, &next.lost[..]), (last, &[place][..]));
                let (new, expected) =
                    (&next.communicator, before.into_iter().filter(|&it| it != leaver));
                assert_eq!(new.job_ranks(), Vec::from_iter(expected));
                assert_eq!(new.job_ranks()[new.rank()], whole.rank());
                shrunk = Some(next);
            }
            shrunk.unwrap().communicator.split_by_host()?.barrier()
        });
    }
}

#[test]
fn after_a_mismatch_all_go_on_and_learn_the_last_call_that_all_completed() {
    Job::on(3).run(|comm| {
        let ready = comm.barrier().and_then(|()| comm.barrier());
        let outcome = ready.and_then(|()| comm.all_reduce(&mut vec![0; 1 + comm.rank()], Op::Sum));
        assert!(matches!(lasting_fault(comm, outcome), Fault::Mismatch { call: 3, .. }));
        let shrunk = comm.shrink()?;
        let mut completed = [0; 3];
        shrunk.communicator.all_gather(&[shrunk.completed], &mut completed)?;
        assert!(completed == [2; 3] || completed == [1; 3], "{completed:?}");
        assert!(matches!(comm.shrink(), Err(Error::Excluded { .. })), "it was shrunk twice");
        Ok(())
    });
}

#[test]
fn a_rank_that_let_a_call_time_out_is_not_waited_for_and_is_told() {
    let mut job = Job::on(3);
    job.config.timeout = Duration::from_secs(2);
    let gone_on = Barrier::new(3);
    job.run(|comm| {
        if comm.rank() == 0 {
            gone_on.wait();
            let refusal = comm.shrink().unwrap_err().to_string();
            assert_eq!(
                refusal,
                "rank 0 could not shrink: it is excluded, since ranks [1, 2] went on without it"
            );
            return Ok(());
        }
        assert!(matches!(lasting_fault(comm, comm.barrier()), Fault::Absent { .. }));
        let shrunk = comm.shrink();
        gone_on.wait();
        shrunk?.communicator.barrier()
    });
}

#[test]
fn a_shrink_ends_the_waits_in_subgroups() {
    Job::on(3).run(|comm| {
        let pair = comm.split((comm.rank() > 0).then_some(0), 0)?;
        // The fault may overtake some rank in the barrier.
        if comm.barrier().is_ok() && comm.rank() == 1 {
            let pair = pair.as_ref().unwrap();
            assert!(matches!(lasting_fault(pair, pair.barrier()), Fault::Aborted { .. }));
        }
        comm.shrink()?.communicator.barrier()
    });
}

#[test]
fn a_subgroup_shrinks_apart_from_its_parent() {
    Job::on(5).run(|comm| {
        let odd_first = comm.split((comm.rank() > 0).then_some(0), -(comm.rank() as i64))?;
        if let Some(group) = odd_first.filter(|_| comm.rank() != 3) {
            assert_eq!(lasting_fault(&group, group.barrier()).ranks(), [3]);
            let shrunk = group.shrink()?;
            assert_eq!(
                (shrunk.communicator.job_ranks(), &shrunk.lost[..]),
                (&[4, 2, 1][..], &[1][..])
            );
            shrunk.communicator.barrier()?;
        }
        comm.barrier()
    });
}

#[test]
fn a_shrink_makes_its_fault_known_though_no_call_has_failed() {
    Job::on(3).run(|comm| {
        assert!(!raw::has_known_fault(comm));
        let shrunk = comm.shrink()?;
        assert!(raw::has_known_fault(comm));
        assert!(!raw::has_known_fault(&shrunk.communicator));
        shrunk.communicator.barrier()
    });
}
