//! Every collective and form, with the templates that the selector picks.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use rankwise::Collective::{self, *};
use rankwise::{DataType, Op, Transport};
use rankwise_tests::{Case, Job, Style};

/// Counts that leave some chunks empty or unequal, and counts at the edges of a tile.
fn edges(job: &Job) {
    let (size, tile) = (job.size(), job.tile(4));
    let counts = [0, 1, size - 1, 13, 1031, tile - 1, tile, tile + 1];
    let mut cases: Vec<_> = counts.iter().flat_map(|&it| Case::every_form(size, it)).collect();
    // A vector may be cut into a chunk for each rank, which moves the edges.
    for collective in [AllReduce, Reduce, Broadcast, Scan, ExclusiveScan] {
        cases.push(Case::new(collective, size * tile - 1));
        cases.push(Case::new(collective, size * tile + 1).styled([Style::IN_PLACE]));
    }
    job.check(&cases);
}

macro_rules! at_the_edges {
    ($($name:ident: $hosts:literal over $transport:ident;)*) => {$(
        #[test]
        fn $name() {
            edges(&Job::on($hosts).over(Transport::$transport));
        }
    )*};
}

at_the_edges! {
    one_rank: "1" over Auto;
    two_ranks_over_shm: "2" over Shm;
    three_ranks_over_shm: "3" over Shm;
    five_ranks_over_shm: "5" over Shm;
    seven_ranks_over_shm: "7" over Shm;
    sixteen_ranks_over_shm: "16" over Shm;
    two_ranks_over_tcp: "2" over Tcp;
    three_ranks_over_tcp: "3" over Tcp;
    five_ranks_over_tcp: "5" over Tcp;
    seven_ranks_over_tcp: "7" over Tcp;
    sixteen_ranks_over_tcp: "16" over Tcp;
    two_ranks_on_two_hosts: "1,1" over Auto;
    three_ranks_on_two_hosts: "2,1" over Auto;
    five_ranks_on_two_hosts: "2,3" over Auto;
    seven_ranks_in_two_pods: "3,1/3" over Auto;
    sixteen_ranks_in_two_pods: "2x4/2x4" over Auto;
}

#[test]
fn calls_of_more_tiles_than_a_channel_holds() {
    let mut without_single_copy = Job::on(3);
    without_single_copy.config.single_copy = Some(false);
    for job in [Job::on(2), Job::on(3), Job::on("1,1"), Job::on("1,2"), without_single_copy] {
        job.check(&Case::every_form(job.size(), 9 * job.tile(4) + 7));
    }
}

#[test]
fn outputs_too_large_for_any_cache() {
    for style in [Style::APART, Style::IN_PLACE] {
        let case = |it| Case::new(it, 5_000_011).styled([Style { odd: true, ..style }]);
        Job::on(2).check(&[AllReduce, Broadcast, AllGather].map(case));
    }
}

#[test]
fn any_rank_may_be_the_root() {
    let job = Job::on("3,2");
    let mut cases = Vec::new();
    for case in [7, 20_011].into_iter().flat_map(|count| Case::every_form(5, count)) {
        if case.collective.has_root() {
            cases.extend((0..5).map(|root| case.clone().rooted_at(root)));
        }
    }
    job.check(&cases);
}

#[test]
fn ranks_may_have_nothing_to_send_while_another_has_many_tiles() {
    for job in Job::on_each_transport(5) {
        let mut cases = Vec::new();
        for (collective, busy) in Case::UNEVEN.into_iter().flat_map(|it| [(it, 0), (it, 3)]) {
            let counts = (0..5).map(|rank| if rank == busy { 5 * job.tile(4) + 1 } else { 0 });
            let case = Case::uneven(collective, counts);
            cases.extend([case.clone(), case.styled([Style::IN_PLACE])]);
        }
        job.check(&cases);
    }
}

#[test]
fn bytes_may_lie_at_odd_addresses() {
    for job in Job::on_each_transport(3) {
        let mut cases = Vec::new();
        for style in Style::all().into_iter().filter(|style| style.odd) {
            for count in [1, 67, 4099, job.tile(1) + 1] {
                let bytes = |case: Case| case.of(DataType::U8, Op::Sum).styled([style]);
                cases.extend(Case::every_collective(3, count).into_iter().map(bytes));
            }
        }
        job.check(&cases);
    }
}

#[test]
fn ranks_may_differ_in_memory_and_in_working_in_place() {
    for job in [Job::on(2), Job::on(5), Job::on("2,1")] {
        let (mut styles, mut cases) = (Style::all(), Vec::new());
        for _ in 0..styles.len() {
            styles.rotate_left(1);
            for count in [5, 1031, job.tile(4) + 1] {
                let all = Case::every_collective(job.size(), count);
                cases.extend(all.into_iter().map(|case| case.styled(styles)));
            }
        }
        job.check(&cases);
    }
}

#[test]
fn calls_that_only_move_data_compare_bytes_and_not_types() {
    let gathered = Job::on(2).run(|comm| {
        let mut whole = [0u32; 2];
        match comm.rank() {
            0 => comm.all_gather(&[7u32], &mut whole)?,
            _ => comm.all_gather(&[[1u8; 2]; 2], bytemuck::cast_slice_mut(&mut whole))?,
        }
        Ok(whole)
    });
    assert_eq!(gathered, [[7, 0x0101_0101]; 2]);
}

#[test]
fn a_root_may_run_far_ahead_of_the_others() {
    let one_way = |collective: Collective| vec![Case::new(collective, 3); 300];
    for job in Job::on_each_transport(3) {
        job.check(&[Broadcast, Gather, Scan].map(one_way).concat());
    }
}

/// Each rank in turn comes late, and no rank may have left by then.
pub(crate) fn barrier_holds(job: &Job) {
    let arrivals = AtomicUsize::new(0);
    job.run(|comm| {
        for late in 0..comm.size() {
            if comm.rank() == late {
                thread::sleep(Duration::from_millis(5));
            }
            arrivals.fetch_add(1, SeqCst);
            comm.barrier()?;
            assert!(arrivals.load(SeqCst) >= (late + 1) * comm.size(), "rank {late} was not in");
        }
        Ok(())
    });
}

#[test]
fn no_rank_leaves_a_barrier_before_all_have_come() {
    for hosts in ["2", "3", "7", "16", "2,3", "5x1"] {
        barrier_holds(&Job::on(hosts));
    }
}

/// The first call opens channels, the second takes the tighter loop, and the third skips its check.
#[test]
fn small_calls_come_out_the_same_when_they_are_repeated() {
    for job in [Job::on(2), Job::on(3), Job::on("2,2")] {
        let cases = [0, 1, 100].into_iter().flat_map(|count| Case::every_form(job.size(), count));
        let cases = cases.flat_map(|it| [it.clone(), it.styled(Style::all())]);
        job.check(&Vec::from_iter(cases.flat_map(|it| [it.clone(), it.clone(), it])));
    }
}
