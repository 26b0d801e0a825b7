//! The documented corner cases, with the answers written out.

use rankwise_reduce::{
    Destination, Element, F8E4M3, F8E5M2, Form, Kernel, Op, Path, Source, bf16, f16,
};

/// Asserts the bits that `inputs` reduce to, in blocks of every length and on every path.
#[track_caller]
fn gives<T: Element>(op: Op, inputs: &[T], expected: T) {
    const COUNT: usize = 256 + 16 + 4 + 1;
    let buffers: Vec<_> = inputs.iter().map(|&x| [x; COUNT]).collect();
    let sources: Vec<_> =
        buffers.iter().map(|b| Source { ptr: b.as_ptr().cast(), form: Form::Input }).collect();
    for path in Path::available() {
        let kernel = Kernel::new(T::TYPE, op, inputs.len()).unwrap().with_path(path).unwrap();
        let mut output = [T::zeroed(); COUNT];
        bytemuck::cast_slice_mut(&mut output).fill(0x5a_u8);
        let ptr = output.as_mut_ptr().cast();
        // SAFETY: the buffers are distinct, and hold `COUNT` elements.
        unsafe { kernel.run(&sources, &[Destination::new(ptr, Form::Result)], COUNT) };
        for found in output {
            assert_eq!(
                bytemuck::bytes_of(&found),
                bytemuck::bytes_of(&expected),
                "{path:?}: {found:?}"
            );
        }
    }
}

#[test]
fn integers_wrap() {
    gives(Op::Sum, &[i8::MAX, 1], i8::MIN);
    gives(Op::Product, &[u64::MAX, 2], u64::MAX - 1);
    gives(Op::ScaledSum(-2.0), &[1u16, 2], u16::MAX - 5);
    gives(Op::ScaledSum(i64::MIN as f64), &[1i64, 2], i64::MIN);
}

#[test]
fn integer_averages_truncate_and_never_overflow() {
    gives(Op::Avg, &[-3i32, -4], -3);
    gives(Op::Avg, &[u8::MAX; 300], u8::MAX);
    gives(Op::Avg, &[i64::MIN; 3], i64::MIN);
    gives(Op::Avg, &[usize::MAX, usize::MAX - 1], usize::MAX - 1);
}

#[test]
fn any_nan_gives_the_canonical_one() {
    let (odd, canonical) = (f32::from_bits(0xff80_0123), f32::from_bits(0x7fc0_0000));
    for op in [Op::Sum, Op::Product, Op::Min, Op::Max, Op::Avg, Op::ScaledSum(2.0)] {
        gives(op, &[odd, 1.0], canonical);
        gives(op, &[f32::INFINITY, odd, f32::NEG_INFINITY], canonical);
        gives(op, &[f16::ONE, f16::from_bits(0xfc01)], f16::from_bits(0x7e00));
        gives(op, &[bf16::from_bits(0xffff), bf16::ONE], bf16::from_bits(0x7fc0));
    }
    gives(Op::Sum, &[f64::INFINITY, f64::NEG_INFINITY], f64::from_bits(0x7ff8 << 48));
}

#[test]
fn negative_zero_is_below_zero_and_survives_a_sum() {
    for zeros in [[0.0f32, -0.0], [-0.0, 0.0]] {
        gives(Op::Min, &zeros, -0.0);
        gives(Op::Max, &zeros, 0.0);
    }
    gives(Op::Sum, &[bf16::NEG_ZERO; 3], bf16::NEG_ZERO);
}

#[test]
fn floats_fold_from_the_left_unfused_and_divide() {
    gives(Op::Sum, &[1e8f32, -1e8, 1.0], 1.0);
    gives(Op::Sum, &[1.0f32, 1e8, -1e8], 0.0);
    // A fused multiply-add would leave one product's rounding error.
    gives(Op::ScaledSum(0.1), &[3.0f32, -3.0], 0.0);
    // Multiplying by a third would give the next float up.
    gives(Op::Avg, &[5.0f32, 0.0, 0.0], 1.666_666_6);
}

#[test]
fn narrow_floats_overflow_only_at_the_end() {
    gives(Op::Sum, &[f16::MAX, f16::MAX, f16::MIN], f16::MAX);
    gives(Op::Sum, &[f16::MAX; 2], f16::INFINITY);
    gives(Op::Sum, &[F8E4M3::from_bits(0xfe); 2], F8E4M3::from_bits(0xfe));
    gives(Op::Sum, &[F8E5M2::from_bits(0x7b); 2], F8E5M2::from_bits(0x7b));
    gives(Op::Sum, &[0x7c, 0x3c].map(F8E5M2::from_bits), F8E5M2::from_bits(0x7c));
    gives(Op::Product, &[F8E4M3::from_bits(0x7e); 16], F8E4M3::from_bits(0x7f));
}

#[test]
fn identities_change_nothing() {
    fn neutral<T: Element>(ops: &[Op], values: [T; 2]) {
        for (&op, x) in ops.iter().flat_map(|op| values.map(|x| (op, x))) {
            gives(op, &[op.identity(), x], x);
        }
    }
    let all = [Op::Sum, Op::Product, Op::Min, Op::Max, Op::And, Op::Or, Op::Xor];
    neutral(&all, [i8::MIN, i8::MAX]);
    neutral(&all, [i64::MIN, i64::MAX]);
    neutral(&all, [u16::MIN, u16::MAX]);
    neutral(&all[..4], [f32::MIN, f32::INFINITY]);
    neutral(&all[..4], [f64::NEG_INFINITY, f64::MAX]);
    neutral(&all[..4], [f16::MIN, f16::INFINITY]);
    neutral(&all[..4], [bf16::MIN, bf16::INFINITY]);
    neutral(&all[..4], [0xfe, 0x7e].map(F8E4M3::from_bits));
    neutral(&all[..4], [0xfb, 0x7c].map(F8E5M2::from_bits));
    assert_eq!([Op::Avg, Op::ScaledSum(2.0)].map(Op::identity::<f32>), [0.0; 2]);
}
