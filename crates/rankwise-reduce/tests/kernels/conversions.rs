//! Every value of the narrow floats, and every boundary between two of them.

use rankwise_reduce::DataType::{self, Bf16, F8E4M3, F8E5M2, F16};
use rankwise_reduce::{Form, Op};

use crate::harness::{Read, Write, check};
use crate::reference::{Model, decode};

const NARROW: [DataType; 4] = [F16, Bf16, F8E4M3, F8E5M2];

fn every_value(data_type: DataType) -> std::ops::Range<u128> {
    0..1 << (8 * data_type.size())
}

/// Checks a conversion of all the values at once, and of a sample in the tails' short blocks.
fn convert(data_type: DataType, from: Form, values: Vec<u128>, to: Form) {
    let model = Model { data_type, op: Op::Sum, contributions: 1 };
    for values in values.chunks(23).step_by(7).chain([&values[..]]) {
        check(model, &[Read::new(from, values.to_vec())], &[Write::new(to)]);
    }
}

#[test]
fn every_value_widens_exactly() {
    for data_type in NARROW {
        convert(data_type, Form::Input, every_value(data_type).collect(), Form::Partial);
    }
}

#[test]
fn every_boundary_rounds_to_nearest_even() {
    for data_type in NARROW {
        let value = |bits| decode(data_type, bits);
        let landmarks = every_value(data_type).skip(1).flat_map(|bits| {
            let (below, here) = (value(bits - 1), value(bits));
            // The last of these finds the boundary past the greatest finite value.
            [here, below.midpoint(here), here + (here - below) / 2.0].map(|x| x as f32)
        });
        let extremes = [0.0, f32::MIN_POSITIVE, f32::MAX, f32::INFINITY, f32::NAN];
        let values = landmarks
            .chain(extremes.into_iter().flat_map(|x| [x, -x]))
            .flat_map(|x| [-1, 0, 1].map(|ulps| x.to_bits().wrapping_add_signed(ulps).into()));
        convert(data_type, Form::Partial, values.collect(), Form::Result);
    }
}

#[test]
fn every_pair_of_eight_bit_floats_reduces_rightly() {
    let pairs = [0, 8].map(|shift| Read::new(Form::Input, (0..1 << 16).map(|i| i >> shift & 0xff)));
    for data_type in [F8E4M3, F8E5M2] {
        for op in [Op::Sum, Op::Product, Op::Min, Op::Max, Op::Avg] {
            check(Model { data_type, op, contributions: 3 }, &pairs, &[Write::new(Form::Result)]);
        }
    }
}
