//! Bad arguments and settings are named, and do no harm.

use rankwise::Op::{ScaledSum, Sum};
use rankwise::{CallError, Communicator, Config, Error, Op, Result, Transport, f16};
use rankwise_tests::{Case, Job, check};

type BadCall = fn(&Communicator) -> Result<()>;

/// Only rank 1 of 3 makes the bad calls. Had one sent anything or taken a number, the good calls
/// that follow on all ranks would not match.
fn each_is_refused(calls: &[(&str, BadCall)]) {
    for job in Job::on_each_transport(3) {
        job.run(|comm| {
            comm.barrier()?;
            for (index, (argument, call)) in calls.iter().enumerate().filter(|_| comm.rank() == 1) {
                let outcome = call(comm);
                let Err(error @ Error::Call { cause: CallError::Argument { .. }, .. }) = outcome
                else {
                    panic!("bad call {index} gave {outcome:?}");
                };
                let text = error.to_string();
                assert!(text.contains(&format!("on rank 1: `{argument}` ")), "{index}: {text}");
            }
            assert_eq!(comm.latest_call().unwrap().number(), 1);
            check(comm, &Case::every_form(3, 5));
            Ok(())
        });
    }
}

#[test]
fn a_buffer_of_the_wrong_length() {
    each_is_refused(&[
        ("output", |comm| comm.all_reduce_into(&[0; 4], &mut [0; 3], Sum)),
        ("output", |comm| comm.all_reduce_into(&[0; 4], &mut [0; 5], Sum)),
        ("output", |comm| comm.reduce_into(&[0; 4], &mut [], Sum, 1)),
        ("input", |comm| comm.broadcast_into(&[0; 3], &mut [0; 4], 1)),
        ("output", |comm| comm.scan_into(&[0; 4], &mut [0; 3], Sum)),
        ("output", |comm| comm.exclusive_scan_into(&[], &mut [0], Sum)),
        ("output", |comm| comm.all_gather(&[0; 2], &mut [0; 5])),
        ("buffer", |comm| comm.all_gather_in_place(&mut [0; 5])),
        ("input", |comm| comm.reduce_scatter(&[0; 7], &mut [0; 2], Sum)),
        ("buffer", |comm| comm.reduce_scatter_in_place(&mut [0; 7], Sum)),
        ("input", |comm| comm.all_to_all(&[0; 4], &mut [0; 4])),
        ("output", |comm| comm.all_to_all(&[0; 6], &mut [0; 3])),
        ("buffer", |comm| comm.all_to_all_in_place(&mut [0; 4])),
        ("output", |comm| comm.gather(&[0; 2], &mut [0; 2], 1)),
        ("buffer", |comm| comm.gather_in_place(&mut [0; 2], 1)),
        ("input", |comm| comm.scatter(&[0; 2], &mut [0; 2], 1)),
        ("buffer", |comm| comm.scatter_in_place(&mut [0; 2], 1)),
    ]);
}

#[test]
fn counts_that_do_not_fit_the_ranks_or_the_buffers() {
    const COUNTS: &[usize] = &[1, 2, 3];
    each_is_refused(&[
        ("counts", |comm| comm.all_gather_v(&[0; 2], &mut [0; 3], &[1, 2])),
        ("counts", |comm| comm.all_gather_v(&[0; 2], &mut [0; 1], &[usize::MAX, 2, 0])),
        ("input", |comm| comm.all_gather_v(&[0; 1], &mut [0; 6], COUNTS)),
        ("output", |comm| comm.all_gather_v(&[0; 2], &mut [0; 7], COUNTS)),
        ("buffer", |comm| comm.all_gather_v_in_place(&mut [0; 5], COUNTS)),
        ("input", |comm| comm.reduce_scatter_v(&[0; 5], &mut [0; 2], COUNTS, Sum)),
        ("output", |comm| comm.reduce_scatter_v(&[0; 6], &mut [0; 3], COUNTS, Sum)),
        ("counts", |comm| comm.reduce_scatter_v_in_place(&mut [0; 6], &[], Sum)),
        ("send_counts", |comm| comm.all_to_all_v(&[0; 6], &[6], &mut [0; 6], COUNTS)),
        ("receive_counts", |comm| comm.all_to_all_v(&[0; 6], COUNTS, &mut [0; 6], &[6])),
        ("receive_counts", |comm| comm.all_to_all_v(&[0; 6], COUNTS, &mut [0; 6], &[2, 1, 3])),
        ("input", |comm| comm.all_to_all_v(&[0; 5], COUNTS, &mut [0; 6], COUNTS)),
        ("output", |comm| comm.all_to_all_v(&[0; 6], COUNTS, &mut [0; 5], COUNTS)),
        ("counts", |comm| comm.all_to_all_v_in_place(&mut [0; 6], &[3, 3])),
        ("counts", |comm| comm.gather_v(&[0; 2], &mut [0; 6], &[], 1)),
        ("buffer", |comm| comm.gather_v_in_place(&mut [0; 2], COUNTS, 1)),
        ("output", |comm| comm.scatter_v(&[0; 6], &mut [0; 1], COUNTS, 1)),
        ("buffer", |comm| comm.scatter_v_in_place(&mut [0; 2], COUNTS, 1)),
    ]);
}

#[test]
fn a_root_out_of_range() {
    each_is_refused(&[
        ("root", |comm| comm.broadcast(&mut [0], 3)),
        ("root", |comm| comm.broadcast(&mut [0], 1 << 32)),
        ("root", |comm| comm.reduce(&mut [0], Sum, usize::MAX)),
        ("root", |comm| comm.gather(&[0], &mut [0; 3], 3)),
        ("root", |comm| comm.scatter(&[0; 3], &mut [0], 3)),
        ("root", |comm| comm.gather_v(&[0], &mut [0; 3], &[1; 3], 3)),
        ("root", |comm| comm.scatter_v(&[0; 3], &mut [0], &[1; 3], 3)),
    ]);
}

#[test]
fn an_operator_that_the_type_lacks() {
    each_is_refused(&[
        ("op", |comm| comm.all_reduce(&mut [0f32], Op::And)),
        ("op", |comm| comm.all_reduce::<f32>(&mut [], Op::And)),
        ("op", |comm| comm.reduce(&mut [0f64], Op::Or, 0)),
        ("op", |comm| comm.scan(&mut [f16::ZERO], Op::Xor)),
        ("op", |comm| comm.reduce_scatter_in_place(&mut [0i32; 3], ScaledSum(0.5))),
        ("op", |comm| comm.exclusive_scan(&mut [0u8], ScaledSum(f64::NAN))),
    ]);
}

#[test]
fn more_memory_than_the_host_has() {
    Job::on(2).run(|comm| {
        let refused = comm.alloc::<u64>(usize::MAX / 4).unwrap_err();
        assert!(matches!(refused, Error::Resource { .. }), "{refused}");
        comm.barrier()
    });
}

#[test]
fn settings_that_do_not_fit_together() {
    fn named<T: std::fmt::Debug>(outcome: Result<T>) -> &'static str {
        match outcome {
            Err(Error::Setting { name, .. }) => name,
            other => panic!("{other:?} names no setting"),
        }
    }
    let alone = |change: fn(&mut Config)| {
        let mut config = Config::default();
        change(&mut config);
        Communicator::new(&config)
    };
    assert_eq!(named(alone(|config| config.rank = 1)), "RANK");
    assert_eq!(named(alone(|config| config.size = 2)), "ROOT");
    assert_eq!(named(alone(|config| config.template = Some("rng".into()))), "TEMPLATE");

    let Job { config, topology } = Job::on("1,1").over(Transport::Shm);
    assert_eq!(named(rankwise::spawn_with(&config, &topology, |_| Ok(()))), "TRANSPORT");
    assert_eq!(named(rankwise::spawn(0, |_| Ok(()))), "SIZE");
}
