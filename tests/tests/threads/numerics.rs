//! The rules of arithmetic, which must hold wherever a template cuts a reduction.

use bytemuck::cast_slice;
use rankwise::{Communicator, DataType, Element, F8E4M3, F8E5M2, Op, Result, bf16, f16};
use rankwise_tests::{Case, Job, Scalar, ops_of};

use crate::templates::under_each_template;

/// Enough for each of five ranks' chunks to have a vector body and a tail.
const LEN: usize = 1031;

/// Five ranks on one host and on two, with the automatic choice and with each template.
fn every_way() -> Vec<Job> {
    let ways = |job: Job| [under_each_template(&job), vec![job]].concat();
    ["5", "2,3"].map(Job::on).into_iter().flat_map(ways).collect()
}

/// Checks the bits of an all-reduce of five terms, with each term on each rank at some element.
#[track_caller]
fn expect<T: Element>(comm: &Communicator, op: Op, terms: [T; 5], result: T) -> Result<()> {
    let mut buffer: Vec<T> = (0..LEN).map(|at| terms[(at + comm.rank()) % 5]).collect();
    comm.all_reduce(&mut buffer, op)?;
    for found in buffer {
        let same = bytemuck::bytes_of(&found) == bytemuck::bytes_of(&result);
        assert!(same, "{op} of {} {terms:?} is {found:?}, not {result:?}", T::TYPE);
    }
    Ok(())
}

/// [`expect`] with values that `T` holds exactly.
#[track_caller]
fn expect_as<T: Scalar>(comm: &Communicator, op: Op, terms: [f32; 5], result: f32) -> Result<()> {
    expect(comm, op, terms.map(T::nearest), T::nearest(result))
}

#[test]
fn every_type_has_every_operator_in_every_reducing_collective() {
    for job in [Job::on(1), Job::on(2), Job::on(5), Job::on("2,1")] {
        let mut cases = Vec::new();
        for form in Case::every_form(job.size(), 211).iter().filter(|it| it.collective.reduces()) {
            for &data_type in DataType::ALL {
                cases.extend(ops_of(data_type).iter().map(|&op| form.clone().of(data_type, op)));
            }
        }
        job.check(&cases);
    }
}

#[test]
fn wide_partial_results_make_tiles_shorter() {
    let widened = [(DataType::U8, 4), (DataType::Bf16, 4), (DataType::I16, 8), (DataType::I64, 16)];
    for job in Job::on_each_transport(3) {
        let mut cases = Vec::new();
        for (data_type, partial_size) in widened {
            let tile = job.tile(partial_size);
            let forms = [tile - 1, 3 * tile + 1].map(|count| Case::every_form(3, count)).concat();
            let reducing = forms.into_iter().filter(|case| case.collective.reduces());
            cases.extend(reducing.map(|case| case.of(data_type, Op::Avg)));
        }
        job.check(&cases);
    }
}

#[test]
fn integer_sums_and_products_wrap() {
    for job in every_way() {
        job.run(|comm| {
            expect(comm, Op::Sum, [200u8, 100, 0, 0, 1], 45)?;
            expect(comm, Op::Sum, [i64::MAX, 1, 0, 0, 0], i64::MIN)?;
            expect(comm, Op::Product, [256i16, 128, 1, 1, 1], i16::MIN)
        });
    }
}

#[test]
fn integer_averages_accumulate_wide_and_truncate_toward_zero() {
    for job in every_way() {
        job.run(|comm| {
            expect(comm, Op::Avg, [u8::MAX; 5], u8::MAX)?;
            expect(comm, Op::Avg, [i32::MIN; 5], i32::MIN)?;
            expect(comm, Op::Avg, [0, 1, 1, 1, 1].map(|less| u64::MAX - less), u64::MAX - 1)?;
            expect(comm, Op::Avg, [-2i8, -2, -2, -2, -1], -1)
        });
    }
}

#[test]
fn a_nan_wins_and_minus_zero_is_below_zero() {
    fn extremes<T: Scalar>(comm: &Communicator, nan: T) -> Result<()> {
        expect_as::<T>(comm, Op::Min, [0.0, 0.0, -0.0, 0.0, 0.0], -0.0)?;
        expect_as::<T>(comm, Op::Max, [-0.0, -0.0, 0.0, -0.0, -0.0], 0.0)?;
        // Whatever NaN comes in, the type's one pattern comes out.
        let terms = [-448.0, 448.0, -f32::NAN, 0.0, 1.0].map(T::nearest);
        [Op::Min, Op::Max, Op::Sum].into_iter().try_for_each(|op| expect(comm, op, terms, nan))
    }
    for job in every_way() {
        job.run(|comm| {
            extremes(comm, f64::from_bits(0x7ff8 << 48))?;
            extremes(comm, f32::from_bits(0x7fc0 << 16))?;
            extremes(comm, f16::from_bits(0x7e00))?;
            extremes(comm, bf16::from_bits(0x7fc0))?;
            extremes(comm, F8E5M2::from_bits(0x7e))?;
            extremes(comm, F8E4M3::from_bits(0x7f))
        });
    }
}

#[test]
fn narrow_floats_are_rounded_once() {
    /// From `big` up the type holds only even numbers, so rounding on the way would drop a one.
    fn keeps_ones<T: Scalar>(comm: &Communicator, big: f32) -> Result<()> {
        expect_as::<T>(comm, Op::Sum, [big, 1.0, 1.0, 1.0, 1.0], big + 4.0)
    }
    for job in every_way() {
        job.run(|comm| {
            keeps_ones::<f16>(comm, 2048.0)?;
            keeps_ones::<bf16>(comm, 256.0)?;
            keeps_ones::<F8E4M3>(comm, 16.0)?;
            keeps_ones::<F8E5M2>(comm, 8.0)
        });
    }
}

#[test]
fn an_average_of_the_greatest_narrow_floats_does_not_overflow() {
    for job in every_way() {
        job.run(|comm| {
            expect_as::<f16>(comm, Op::Avg, [65504.0; 5], 65504.0)?;
            expect_as::<F8E4M3>(comm, Op::Avg, [448.0; 5], 448.0)?;
            expect_as::<F8E5M2>(comm, Op::Avg, [-57344.0; 5], -57344.0)
        });
    }
}

#[test]
fn each_rank_scales_its_own_input_and_only_once() {
    for job in every_way() {
        let sums = job.run(|comm| {
            let factor = Op::ScaledSum(10f64.powi(comm.rank() as i32));
            let mut digits = vec![comm.rank() as f32 + 1.0; LEN];
            comm.all_reduce(&mut digits, factor)?;
            Ok(digits)
        });
        assert_eq!(sums, vec![[54321.0; LEN]; 5]);
    }
}

#[test]
fn all_ranks_and_all_runs_get_the_same_bits_where_the_order_matters() {
    let sums = |comm: &Communicator| {
        let term = |at: usize| ((at * 5 + comm.rank()) as f32).tan();
        let mut bits = Vec::<u32>::new();
        for len in [3, LEN, 100_003] {
            let mut buffer: Vec<f32> = (0..len).map(term).collect();
            comm.all_reduce(&mut buffer, Op::Sum)?;
            bits.extend(cast_slice::<f32, u32>(&buffer));
        }
        Ok(bits)
    };
    for job in every_way() {
        let results = [job.run(sums), job.run(sums)].concat();
        assert!(results.iter().all(|bits| *bits == results[0]));
    }
}

#[test]
fn the_first_rank_of_an_exclusive_scan_gets_the_identity() {
    let least = Job::on(3).run(|comm| {
        let mut value = [5.0 - comm.rank() as f32];
        comm.exclusive_scan(&mut value, Op::Min)?;
        Ok(value[0])
    });
    assert_eq!(least, [f32::INFINITY, 5.0, 4.0]);
}
