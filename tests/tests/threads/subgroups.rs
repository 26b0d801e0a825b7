//! Splits and subgroups.

use std::thread;

use rankwise::{Communicator, Op, Result, Rights};
use rankwise_tests::{Case, Job, check};

/// The ranks that `subgroup`'s members have in `whole`.
fn members(whole: &Communicator, subgroup: &Communicator) -> Result<Vec<usize>> {
    let mut ranks = vec![0; subgroup.size()];
    subgroup.all_gather(&[whole.rank()], &mut ranks).map(|()| ranks)
}

#[test]
fn a_split_orders_by_key_and_then_by_rank_and_knows_its_hosts() {
    let found = Job::on("2,3/1").run(|comm| {
        let (colour, key) =
            ([Some(7), Some(0), Some(7), None, Some(7), Some(0)], [5, 0, -1, 0, 5, 0]);
        let Some(part) = comm.split(colour[comm.rank()], key[comm.rank()])? else {
            return Ok(None);
        };
        check(&part, &Case::every_form(part.size(), 70_001));
        Ok(Some((
            members(comm, &part)?,
            part.topology().hosts().to_vec(),
            part.topology().pods().len(),
        )))
    });
    let seven = Some((vec![2, 0, 4], vec![vec![0, 2], vec![1]], 1));
    let zero = Some((vec![1, 5], vec![vec![0], vec![1]], 2));
    assert_eq!(found, [seven.clone(), zero.clone(), seven.clone(), None, seven, zero]);
}

#[test]
fn splits_nest_and_outlive_their_parents() {
    let found = Job::on("3,2").run(|comm| {
        let host = comm.duplicate()?.split(0, -(comm.rank() as i64))?.unwrap().split_by_host()?;
        let window = host.window::<usize>(1, Rights::Read)?;
        window.write(0, &[comm.rank()])?;
        host.barrier()?;
        let mut leader = [0];
        window.get(0, 0, &mut leader)?;
        Ok((members(comm, &host)?, leader[0]))
    });
    assert_eq!((&found[0], &found[3]), (&(vec![2, 1, 0], 2), &(vec![4, 3], 4)));
}

#[test]
fn only_members_make_a_subgroup_and_threads_may_make_several_at_once() {
    for job in Job::on_each_transport(4) {
        job.run(|comm| {
            let lists: [&[usize]; 4] = [&[2, 0], &[0, 2], &[1, 2, 0], &[1]];
            let make = |ranks: &[usize]| {
                for _ in 0..10 {
                    assert_eq!(members(comm, &comm.subgroup(ranks).unwrap()).unwrap(), ranks);
                }
            };
            let own = lists.into_iter().filter(|ranks| ranks.contains(&comm.rank()));
            thread::scope(|scope| own.for_each(|ranks| _ = scope.spawn(move || make(ranks))));
            Ok(())
        });
    }
}

#[test]
fn traffic_never_crosses_between_groups() {
    for job in Job::on_each_transport(2) {
        job.run(|comm| {
            let (peer, twin, listed) =
                (1 - comm.rank(), comm.duplicate()?, comm.subgroup(&[0, 1])?);
            let groups = [comm, &twin, &listed];
            groups.iter().zip(0u8..).try_for_each(|(group, name)| group.send(&[name], peer, 0))?;
            // A subgroup's own messages are no match for a receive of any tag.
            drop(comm.subgroup(&[1, 0])?);
            for (name, group) in groups.iter().enumerate().rev() {
                let mut found = [9u8];
                group.receive(&mut found, None, None)?;
                assert_eq!(found, [name as u8]);
            }
            comm.barrier()?;
            twin.abort("enough");
            twin.barrier().unwrap_err();
            comm.barrier().and_then(|()| listed.all_reduce(&mut [0], Op::Sum))
        });
    }
}

#[test]
fn a_member_that_drops_its_subgroup_is_named_as_the_job_knows_it() {
    for job in Job::on_each_transport(3) {
        job.run(|comm| {
            if let Some(pair) = comm.split((comm.rank() > 0).then_some(0), 0)? {
                pair.barrier()?;
                if pair.rank() == 0 {
                    assert!(pair.barrier().unwrap_err().to_string().contains("rank 2 lost"));
                }
            }
            comm.barrier()
        });
    }
}

#[test]
fn a_wrong_list_is_refused_before_anything_is_sent() {
    Job::on(2).run(|comm| {
        let (rank, peer) = (comm.rank(), 1 - comm.rank());
        let lists = [
            (vec![rank, 2], "has 2, but the ranks are 0 to 1"),
            (vec![0, 1, 1], "has 1 twice"),
            (vec![peer], "lacks this rank; only members call"),
            (vec![], "lacks this rank; only members call"),
        ];
        for (ranks, problem) in lists {
            let refusal = comm.subgroup(&ranks).unwrap_err().to_string();
            assert_eq!(
                refusal,
                format!("rank {rank} could not make a subgroup: `ranks` {problem}")
            );
        }
        comm.barrier()
    });
}

#[test]
fn threads_with_different_tags_make_subgroups_of_one_list() {
    Job::on(3).run(|comm| {
        let sum_of_tags = |tag: u64| {
            let mut sum = [tag];
            comm.tagged_subgroup(&[2, 0, 1], tag)?.all_reduce(&mut sum, Op::Sum).map(|()| sum[0])
        };
        let sums = thread::scope(|scope| {
            let tags = [0, 1, 2].map(|it| (it + comm.rank() as u64) % 3);
            tags.map(|tag| (tag, scope.spawn(move || sum_of_tags(tag))))
                .map(|(tag, it)| (tag, it.join()))
        });
        sums.into_iter().try_for_each(|(tag, sum)| sum.unwrap().map(|it| assert_eq!(it, 3 * tag)))
    });
}
