//! Names, codes, queries and refusals.

use rankwise_reduce::{DataType, Destination, Form, Kernel, Op, Path, Source, Unsupported, reduce};

use crate::reference::Model;

#[test]
fn codes_and_names_are_stable() {
    let types = (0..=u8::MAX).filter_map(DataType::from_code).map(|t| format!("{}={t}", t.code()));
    assert_eq!(
        types.collect::<Vec<_>>().join(" "),
        "0=i8 1=i16 2=i32 3=i64 4=u8 5=u16 6=u32 7=u64 \
         8=f16 9=bf16 10=f32 11=f64 12=f8e4m3 13=f8e5m2"
    );
    use Op::*;
    let ops = [Sum, Product, Min, Max, Avg, ScaledSum(2.0), And, Or, Xor].map(|op| op.to_string());
    assert_eq!(ops.join(" "), "sum prod min max avg scaled_sum and or xor");
    assert_eq!((0..=u8::MAX).filter_map(Op::name_of).collect::<Vec<_>>(), ops);
}

#[test]
fn a_kernel_says_what_it_would_only_copy() {
    let forms = [Form::Input, Form::Partial, Form::Result];
    for &data_type in DataType::ALL {
        for op in [Op::Sum, Op::Product, Op::Min, Op::Max, Op::Avg, Op::ScaledSum(1.0)] {
            let model = Model { data_type, op, contributions: 2 };
            let kernel = Kernel::new(data_type, op, 2).unwrap();
            assert_eq!(kernel.scales_inputs(), op == Op::ScaledSum(1.0));
            for (from, to) in forms.into_iter().flat_map(|from| forms.map(|to| (from, to))) {
                assert_eq!(kernel.is_verbatim(from, to), model.is_verbatim(from, to), "{model:?}");
            }
        }
    }
}

#[test]
fn a_kernel_says_what_it_was_made_from() {
    use Op::*;
    for op in [Sum, Product, Min, Max, Avg, ScaledSum(-3.0), And, Or, Xor] {
        let kernel = Kernel::new(DataType::I16, op, 5).unwrap();
        assert_eq!((kernel.data_type(), kernel.op()), (DataType::I16, op));
        assert_eq!(kernel.contributions(), if op == Avg { 5 } else { 1 });
    }
    assert_eq!(Kernel::bytes().data_type(), DataType::U8);
}

#[test]
fn the_byte_kernel_copies_between_any_forms() {
    let (input, mut output) = (*b"hello", *b"......");
    let from = Source { ptr: input.as_ptr(), form: Form::Input };
    let to = Destination::new(output.as_mut_ptr(), Form::Partial);
    // SAFETY: both buffers hold five bytes.
    unsafe { Kernel::bytes().run(&[from], &[to], 5) };
    assert_eq!(&output, b"hello.");
}

#[test]
fn refusals_name_the_operator_and_the_type() {
    let refusal = |data_type, op, n| Kernel::new(data_type, op, n).unwrap_err().to_string();
    assert_eq!(
        refusal(DataType::Bf16, Op::Xor, 2),
        "the operator `xor` is for integers, not for bf16"
    );
    for factor in [0.5, f64::NAN, f64::INFINITY, -(i64::MIN as f64), -1e19] {
        assert_eq!(
            refusal(DataType::U8, Op::ScaledSum(factor), 2),
            format!("`scaled_sum` of u8 needs a whole factor that fits i64, not {factor:?}")
        );
    }
    for n in [0, Kernel::MAX_AVERAGED + 1] {
        assert_eq!(
            refusal(DataType::F32, Op::Avg, n),
            format!("`avg` of f32 needs 1 to 16777216 contributions, not {n}")
        );
    }
}

#[test]
fn only_available_paths_are_granted() {
    assert_eq!(Path::available().next(), Some(Path::Portable));
    assert_eq!(Path::available().last(), Some(Path::best()));
    for path in [Path::Portable, Path::Avx2, Path::Avx512] {
        let refusal = Path::available().all(|p| p != path).then_some(Unsupported::Path(path));
        assert_eq!(Kernel::bytes().with_path(path).err(), refusal);
    }
}

#[test]
fn slices_must_be_equally_long() {
    let mut output = [7i32; 2];
    let error = reduce(Op::Max, &[&[1, 2], &[3]], &mut output).unwrap_err();
    assert_eq!(error.to_string(), "`max` of i32: source 1 has length 1, but the output 2");
    assert_eq!(output, [7; 2]);
}

#[test]
fn no_slices_reduce_to_the_identity() {
    let mut output = [7i32; 2];
    reduce(Op::Product, &[], &mut output).unwrap();
    assert_eq!(output, [1; 2]);
}
