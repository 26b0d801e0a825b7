//! Random jobs for each type and operator, against the model.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use rankwise_reduce::{DataType, Form, Op};

use crate::harness::{Place, Read, Write, check};
use crate::reference::{Model, encode, is_float};

/// Every operator that the type has.
fn operators(data_type: DataType) -> Vec<Op> {
    let mut ops = vec![Op::Sum, Op::Product, Op::Min, Op::Max, Op::Avg];
    if is_float(data_type) {
        ops.push(Op::ScaledSum(-0.3));
    } else {
        ops.extend([Op::ScaledSum(-4_294_967_299.0), Op::And, Op::Or, Op::Xor]);
    }
    ops
}

/// Values from a seed: shrinking thousands of them one by one would take long and tell little.
fn values(model: Model, form: Form, mut seed: u64, count: usize) -> Vec<u128> {
    const SPECIAL: [f64; 6] = [0.0, -0.0, 1.0, f64::INFINITY, f64::NEG_INFINITY, f64::NAN];
    let mut next = move || {
        seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (seed >> 32) as u32
    };
    let mask = u128::MAX >> (128 - 8 * model.size(form));
    let mut value = || {
        let bits = (0..4).fold(0, |bits, _| bits << 32 | u128::from(next())) & mask;
        let float = |x| encode(model.float_type(form), x);
        match (is_float(model.data_type), next() % 16) {
            (true, 0) => float(SPECIAL[next() as usize % SPECIAL.len()]),
            (true, 1..=3) => bits,
            // Close in size, so that each of them counts and the order shows.
            (true, _) => float(f64::from(next() as i32) / 1e9),
            // An average's partial has room to spare.
            (false, _) if model.op == Op::Avg && form == Form::Partial => bits >> 8,
            (false, 0) => [0, mask, mask >> 1, mask ^ mask >> 1][next() as usize % 4],
            (false, _) => bits,
        }
    };
    (0..count).map(|_| value()).collect()
}

#[derive(Clone, Debug)]
struct Case {
    contributions: usize,
    count: usize,
    /// The form, offset and seed of each.
    sources: Vec<(Form, usize, u64)>,
    destinations: Vec<Write>,
}

fn cases() -> impl Strategy<Value = Case> {
    let offset = || prop_oneof![Just(0), Just(16), 0..64usize];
    let arity = || prop_oneof![2 => 1..=1usize, 3 => 2..=2usize, 2 => 3..=9usize];
    let source = (select(&[Form::Input, Form::Partial]), offset(), any::<u64>()).boxed();
    let place =
        prop_oneof![offset().prop_map(Place::Offset), (0..3usize).prop_map(Place::OnSource)];
    let destination = (select(&[Form::Partial, Form::Result]), place, prop::bool::weighted(0.25))
        .prop_map(|(form, place, streaming)| Write { form, place, streaming })
        .boxed();
    (
        1..=9usize,
        prop_oneof![4 => 0..40usize, 8 => 40..700usize, 1 => 4096..4500usize],
        arity().prop_flat_map(move |k| vec(source.clone(), k)),
        arity().prop_flat_map(move |m| vec(destination.clone(), m)),
    )
        .prop_map(|(contributions, count, sources, destinations)| Case {
            contributions,
            count,
            sources,
            destinations,
        })
}

fn run(
    data_type: DataType,
    op: Op,
    Case { contributions, count, sources, mut destinations }: Case,
) {
    let model = Model { data_type, op, contributions };
    let sources: Vec<_> = sources
        .into_iter()
        .map(|(form, offset, seed)| Read { form, offset, values: values(model, form, seed, count) })
        .collect();
    // Move the destinations that would overlap in ways that the contract forbids.
    let mut free: Vec<_> = sources.iter().map(|from| Some(model.size(from.form))).collect();
    for to in &mut destinations {
        if let Place::OnSource(index) = to.place
            && free.get_mut(index).and_then(Option::take) != Some(model.size(to.form))
        {
            to.place = Place::Offset(index);
        }
    }
    check(model, &sources, &destinations);
}

#[test]
fn every_kernel_matches_the_model() {
    let kernels =
        DataType::ALL.iter().copied().flat_map(|t| operators(t).into_iter().map(move |op| (t, op)));
    for (seed, (data_type, op)) in (0..).zip(kernels) {
        let rng_seed = RngSeed::Fixed(seed);
        let config = Config { cases: 96, rng_seed, failure_persistence: None, ..Config::default() };
        let outcome = TestRunner::new(config).run(&cases(), |case| {
            run(data_type, op, case);
            Ok(())
        });
        outcome.unwrap_or_else(|failure| panic!("{op} of {data_type}: {failure}"));
    }
}

#[test]
fn copies_keep_every_bit_at_every_alignment() {
    let model = Model { data_type: DataType::Bf16, op: Op::Avg, contributions: 3 };
    for form in [Form::Input, Form::Partial, Form::Result] {
        for (offset, count) in
            (0..64).flat_map(|offset| [(offset, offset), (offset, 2100 + offset)])
        {
            let sources = [Read { form, offset: 3, values: values(model, form, 1, count) }];
            for streaming in [false, true] {
                let places = [Place::Offset(offset), Place::Offset(16), Place::OnSource(0)];
                let destinations = places.map(|place| Write { form, place, streaming });
                for m in 1..=3 {
                    check(model, &sources, &destinations[..m]);
                }
            }
        }
    }
}
