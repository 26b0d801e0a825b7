//! Sums of f32 that cross hosts as a narrower type.

use rankwise::{Communicator, Fault, Op, Operation, Result, WireType, bf16, f16};
use rankwise_tests::Job;

type Rounding = fn(f32) -> f32;

/// Each with its unit roundoff.
const NARROW: [(WireType, f64, Rounding); 2] = [
    (WireType::Bf16, 1.0 / 256.0, |it| bf16::from_f32(it).into()),
    (WireType::F16, 1.0 / 2048.0, |it| f16::from_f32(it).into()),
];

/// Of either sign, from 1 to 16, and with all of its bits in use.
fn term(rank: usize, at: usize) -> f32 {
    let angle = (rank * 1009 + at % 4099) as f32 * 12.9898;
    (1.0 + 15.0 * angle.cos().abs()).copysign(angle.sin())
}

fn input(comm: &Communicator, count: usize) -> Vec<f32> {
    (0..count).map(|at| term(comm.rank(), at)).collect()
}

/// Rounded terms have so few bits that an f32 holds their sum exactly, in any order.
fn rounded_sums(size: usize, count: usize, round: Rounding) -> Vec<f32> {
    (0..count).map(|at| round((0..size).map(|rank| round(term(rank, at))).sum())).collect()
}

fn bytes_sent(comm: &Communicator) -> u64 {
    comm.counters().iter().map(|it| it.sent.bytes).sum()
}

#[test]
fn each_template_rounds_each_input_and_the_result_once() {
    for hosts in ["3x1", "2,3"] {
        for template in rankwise::templates::built_in() {
            let job = Job::on(hosts).forcing(template.name());
            let (size, (wire_type, _, round)) = (job.size(), NARROW[job.size() / 4]);
            let sum = Op::Sum.on_wire(wire_type);
            for block in [1, job.tile(4) / 2 + 7] {
                let expected = rounded_sums(size, size * block, round);
                job.run(|comm| {
                    let (rank, input) = (comm.rank(), input(comm, size * block));
                    let [mut in_place, mut apart, mut reduced] = [(); 3].map(|()| input.clone());
                    comm.all_reduce(&mut in_place, sum)?;
                    comm.all_reduce_into(&input, &mut apart, sum)?;
                    assert!(in_place == expected && apart == expected);
                    comm.reduce(&mut reduced, sum, 1)?;
                    assert!(reduced == *if rank == 1 { &expected } else { &input });
                    comm.reduce_scatter(&input, &mut apart[..block], sum)?;
                    in_place.copy_from_slice(&input);
                    comm.reduce_scatter_in_place(&mut in_place, sum)?;
                    let own = rank * block..(rank + 1) * block;
                    assert!(apart[..block] == expected[own.clone()]);
                    assert!(in_place[own.clone()] == expected[own]);
                    Ok(())
                });
            }
        }
    }
}

#[test]
fn the_error_is_within_the_bound_of_the_manual() {
    for (wire_type, roundoff, _) in NARROW {
        let averages = Job::on("7x1").run(|comm| {
            let mut values = input(comm, 4099);
            comm.all_reduce(&mut values, Op::Avg.on_wire(wire_type)).map(|()| values)
        });
        assert!(averages.iter().all(|it| *it == averages[0]));
        let share_of_bound = |(at, &found): (usize, &f32)| {
            let terms = (0..7).map(|rank| f64::from(term(rank, at)) / 7.0);
            let (exact, scale) = (terms.clone().sum::<f64>(), terms.map(f64::abs).sum::<f64>());
            let bound = (roundoff + 7.0 / f64::from(1 << 24)) * (scale + f64::from(found.abs()));
            (f64::from(found) - exact).abs() / bound
        };
        let worst = averages[0].iter().enumerate().map(share_of_bound).fold(0.0, f64::max);
        assert!((0.2..=1.0).contains(&worst), "{worst}");
    }
}

#[test]
fn half_the_bytes_cross_between_hosts_of_one_rank() {
    for hosts in ["2x1", "4x1"] {
        Job::on(hosts).run(|comm| {
            let sent_as = |wire_type| -> Result<u64> {
                let before = bytes_sent(comm);
                comm.all_reduce(&mut input(comm, 1 << 20), Op::Sum.on_wire(wire_type))?;
                Ok(bytes_sent(comm) - before)
            };
            assert_eq!(2 * sent_as(WireType::Bf16)?, sent_as(WireType::F32)?);
            Ok(())
        });
    }
}

#[test]
fn a_communicators_type_holds_for_its_sums_across_hosts_and_for_nothing_else() {
    let mut job = Job::on("1,2");
    job.config.wire_type = WireType::Bf16;
    let rounded = rounded_sums(3, 9, NARROW[0].2);
    job.run(|comm| {
        let third = |comm: &Communicator, op| {
            let mut value = [1.0_f32 / 3.0];
            comm.all_reduce(&mut value, op).map(|()| value[0])
        };
        assert_eq!(third(comm, Op::Max)?, 1.0 / 3.0);
        assert_eq!(third(comm, Op::Avg)?, bf16::from_f32(1.0 / 3.0).to_f32());
        if comm.rank() > 0 {
            assert_eq!(third(&comm.subgroup(&[1, 2])?, Op::Avg)?, 1.0 / 3.0);
        }

        let all_reduce = || Operation::all_reduce(input(comm, 9), Op::Sum);
        assert_eq!(comm.start(all_reduce()).wait()?.into_buffers(), rounded);
        let group = comm.start(Operation::group(vec![all_reduce(), all_reduce()])).wait()?;
        assert!(group.buffers().iter().all(|it| *it.buffers() == rounded));

        // A small call that repeats another must not keep its type.
        for wire_type in [WireType::F32, WireType::F32, WireType::Bf16] {
            comm.set_wire_type(wire_type)?;
            for _ in 0..3 {
                let mut values = input(comm, 9);
                comm.all_reduce(&mut values, Op::Sum)?;
                assert_eq!(values == rounded, wire_type == WireType::Bf16);
            }
        }
        Ok(())
    });
}

#[test]
fn reproducible_mode_rounds_on_one_host_too() {
    let mut job = Job::on(3);
    (job.config.wire_type, job.config.reproducible) = (WireType::F16, true);
    let sums = job.run(|comm| {
        let mut values = input(comm, 9);
        comm.all_reduce(&mut values, Op::Sum).map(|()| values)
    });
    assert_eq!(sums, [&rounded_sums(3, 9, NARROW[1].2)[..]; 3]);
}

#[test]
fn a_call_that_it_does_not_suit_is_refused_and_ranks_that_differ_are_named() {
    Job::on("2x1").run(|comm| {
        let refusal = comm.all_reduce(&mut [1.0], Op::Max.on_wire(WireType::F16)).unwrap_err();
        assert!(refusal.to_string().contains("only for a sum or average of f32"), "{refusal}");
        let error = match comm.rank() {
            0 => comm.all_reduce(&mut [1.0], Op::Sum.on_wire(WireType::Bf16)).unwrap_err(),
            _ => comm.all_reduce(&mut [bf16::ONE], Op::Sum).unwrap_err(),
        };
        assert!(matches!(error.fault(), Some(Fault::Mismatch { .. })), "{error}");
        assert!(error.to_string().contains("all_reduce(1 f32 as bf16, sum)"), "{error}");
        Ok(())
    });
}
