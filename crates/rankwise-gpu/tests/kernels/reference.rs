//! Random inputs, and what the CPU's kernels make of them.

use fastrand::Rng;
use rankwise_gpu::{DataType, Op};
use rankwise_reduce::{Destination, F8E4M3, F8E5M2, Form, Kernel, Source, bf16, f16};

use crate::rig::is_float;

/// Evaluates `$body` with `$t` as the Rust type of a `DataType`.
macro_rules! with_type {
    ($data_type:expr, $t:ident => $body:expr) => {
        with_type!($data_type, $t => $body; I8 i8, I16 i16, I32 i32, I64 i64, U8 u8, U16 u16,
            U32 u32, U64 u64, F16 f16, Bf16 bf16, F32 f32, F64 f64, F8E4M3 F8E4M3, F8E5M2 F8E5M2)
    };
    ($data_type:expr, $t:ident => $body:expr; $($variant:ident $rust:ty),*) => {
        match $data_type {
            $(DataType::$variant => { type $t = $rust; $body })*
            other => panic!("{other} is new"),
        }
    };
}

pub(crate) fn identity(data_type: DataType, op: Op) -> Vec<u8> {
    with_type!(data_type, T => bytemuck::bytes_of(&op.identity::<T>()).to_vec())
}

pub(crate) fn source(address: u64, form: Form) -> Source {
    Source { ptr: address as _, form }
}

pub(crate) fn destination(address: u64, form: Form) -> Destination {
    Destination::new(address as _, form)
}

/// Any bits, with many of the bytes that make zeros, infinities, NaNs, subnormals and ties.
pub(crate) fn any_bits(random: &mut Rng, count: usize, size: usize) -> Vec<u8> {
    const TOPS: [u8; 10] = [0, 0x80, 0x7f, 0xff, 0x7c, 0xfc, 0x3f, 0x40, 0x43, 0x47];
    const SECONDS: [u8; 4] = [0, 0x80, 0xf0, 0xff];
    let mut bytes = vec![0; count * size];
    random.fill(&mut bytes);
    for element in bytes.chunks_mut(size) {
        let kind = random.u8(..4);
        if kind == 0 && size > 1 {
            element.fill(0);
            element[size - 2] = SECONDS[random.usize(..SECONDS.len())];
        }
        if kind < 3 {
            element[size - 1] = TOPS[random.usize(..TOPS.len())];
        }
    }
    bytes
}

pub(crate) fn float_bits(data_type: DataType, x: f32) -> u64 {
    match data_type {
        DataType::F16 => f16::from_f32(x).to_bits().into(),
        DataType::Bf16 => bf16::from_f32(x).to_bits().into(),
        DataType::F32 => x.to_bits().into(),
        DataType::F64 => f64::from(x).to_bits(),
        DataType::F8E4M3 => F8E4M3::from_f32(x).to_bits().into(),
        DataType::F8E5M2 => F8E5M2::from_f32(x).to_bits().into(),
        other => panic!("{other} is no float"),
    }
}

/// Elements whose reduction is exact in any order, and that don't settle it early.
pub(crate) fn exact_input(random: &mut Rng, data_type: DataType, op: Op, count: usize) -> Vec<u8> {
    let size = data_type.size();
    let element = |index: usize| {
        // About twice each time that the index doubles.
        let rare = random.usize(..index + 4) < 3;
        let sign = if random.bool() { 1.0 } else { -1.0 };
        let float = |x| float_bits(data_type, x);
        match (op, is_float(data_type)) {
            (Op::Product, true) => {
                float(sign * if rare { 2f32.powi(random.i32(-1..=1)) } else { 1.0 })
            }
            (Op::Min | Op::Max, true) if index == count / 4 * 3 => float(f32::NAN),
            (Op::Min | Op::Max, true) => float(sign * random.f32() * (index as f32).cbrt()),
            (_, true) => float(sign * f32::from(random.u8(..4))),
            (Op::Product, false) => random.u64(..) | 1,
            (Op::And, false) => !(u64::from(rare) << random.usize(..8 * size)),
            (Op::Or, false) => u64::from(rare) << random.usize(..8 * size),
            (_, false) => random.u64(..),
        }
    };
    (0..count).map(element).flat_map(|bits| bits.to_le_bytes().into_iter().take(size)).collect()
}

/// The operator's identity, and then the inclusive scan of `input`.
pub(crate) fn running_totals(data_type: DataType, op: Op, input: &[u8]) -> Vec<u8> {
    let size = data_type.size();
    let mut totals = identity(data_type, op);
    totals.resize(size + input.len(), 0);
    let mut partial = 0u128;
    let partial = &raw mut partial as u64;
    for (index, (element, total)) in
        input.chunks(size).zip(totals[size..].chunks_mut(size)).enumerate()
    {
        let kernel = Kernel::new(data_type, op, index + 1).unwrap();
        let from = [source(partial, Form::Partial), source(element.as_ptr() as u64, Form::Input)];
        let total = destination(total.as_mut_ptr() as u64, Form::Result);
        let to = [destination(partial, Form::Partial), total];
        // SAFETY: each operand is one element, and only the partial is both read and written.
        unsafe { kernel.run(&from[usize::from(index == 0)..], &to, 1) };
    }
    totals
}
