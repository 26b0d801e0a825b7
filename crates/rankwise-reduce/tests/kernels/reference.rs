//! A plain serial model of the kernels, which shares no code with them.
//!
//! Every value, of whatever type and form, is its bits in a `u128`.

use rankwise_reduce::DataType::{self, *};
use rankwise_reduce::{F8E4M3, F8E5M2, Form, Op, bf16, f16};

pub(crate) fn is_float(data_type: DataType) -> bool {
    matches!(data_type, F16 | Bf16 | F32 | F64 | F8E4M3 | F8E5M2)
}

pub(crate) fn decode(data_type: DataType, bits: u128) -> f64 {
    match data_type {
        F8E4M3 => F8E4M3::from_bits(bits as u8).to_f32().into(),
        F8E5M2 => F8E5M2::from_bits(bits as u8).to_f32().into(),
        F16 => f16::from_bits(bits as u16).to_f32().into(),
        Bf16 => bf16::from_bits(bits as u16).to_f32().into(),
        F32 => f32::from_bits(bits as u32).into(),
        F64 => f64::from_bits(bits as u64),
        _ => panic!("{data_type} is no float"),
    }
}

/// The `half` and `float8` crates round; NaN and 8-bit infinities follow this crate's docs.
pub(crate) fn encode(data_type: DataType, x: f64) -> u128 {
    match data_type {
        F8E4M3 if !x.is_finite() => 0x7f,
        F8E5M2 if x.is_nan() => 0x7e,
        F8E5M2 if x == f64::INFINITY => 0x7c,
        F8E5M2 if x == f64::NEG_INFINITY => 0xfc,
        F16 if x.is_nan() => 0x7e00,
        Bf16 if x.is_nan() => 0x7fc0,
        F32 if x.is_nan() => 0x7fc0_0000,
        F64 if x.is_nan() => 0x7ff8 << 48,
        F8E4M3 => F8E4M3::from_f32(x as f32).to_bits().into(),
        F8E5M2 => F8E5M2::from_f32(x as f32).to_bits().into(),
        F16 => f16::from_f32(x as f32).to_bits().into(),
        Bf16 => bf16::from_f32(x as f32).to_bits().into(),
        F32 => (x as f32).to_bits().into(),
        F64 => x.to_bits().into(),
        _ => panic!("{data_type} is no float"),
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Model {
    pub(crate) data_type: DataType,
    pub(crate) op: Op,
    pub(crate) contributions: usize,
}

impl Model {
    pub(crate) fn size(&self, form: Form) -> usize {
        let element = self.data_type.size();
        match (form, self.op) {
            (Form::Input | Form::Result, _) | (_, Op::Min | Op::Max) => element,
            _ if is_float(self.data_type) => element.max(4),
            (_, Op::Avg) if element <= 2 => 4 * element,
            (_, Op::Avg) => 2 * element,
            _ => element,
        }
    }

    /// The type of a float in this form.
    pub(crate) fn float_type(&self, form: Form) -> DataType {
        if self.size(form) > self.data_type.size() { F32 } else { self.data_type }
    }

    pub(crate) fn is_verbatim(&self, from: Form, to: Form) -> bool {
        let widens = self.size(Form::Partial) != self.size(Form::Input);
        from == to || !(widens || matches!(self.op, Op::Avg | Op::ScaledSum(_)))
    }

    /// One element of a destination, from that element of each source.
    pub(crate) fn element(&self, sources: &[(Form, u128)], to: Form) -> u128 {
        match *sources {
            [(from, bits)] if self.is_verbatim(from, to) => bits,
            _ if is_float(self.data_type) => self.float(sources, to),
            _ => self.integer(sources, to),
        }
    }

    fn float(&self, sources: &[(Form, u128)], to: Form) -> u128 {
        // An f64 has over twice the digits of an f32, so rounding through it is harmless.
        let round = |x: f64| if self.data_type == F64 { x } else { f64::from(x as f32) };
        let values = sources.iter().map(|&(form, bits)| {
            let x = decode(self.float_type(form), bits);
            match (self.op, form) {
                (Op::ScaledSum(factor), Form::Input) => round(x * round(factor)),
                _ => x,
            }
        });
        let mut total = values
            .reduce(|a, b| match self.op {
                _ if a.is_nan() || b.is_nan() => f64::NAN,
                Op::Min => std::cmp::min_by(a, b, f64::total_cmp),
                Op::Max => std::cmp::max_by(a, b, f64::total_cmp),
                Op::Product => round(a * b),
                _ => round(a + b),
            })
            .unwrap();
        if (self.op, to) == (Op::Avg, Form::Result) {
            total = round(total / self.contributions as f64);
        }
        encode(self.float_type(to), total)
    }

    fn integer(&self, sources: &[(Form, u128)], to: Form) -> u128 {
        let signed = matches!(self.data_type, I8 | I16 | I32 | I64);
        let spare_bits = |form| 128 - 8 * self.size(form);
        let values = sources.iter().map(|&(form, bits)| {
            let spare = spare_bits(form);
            let x = if signed { ((bits << spare) as i128) >> spare } else { bits as i128 };
            match (self.op, form) {
                (Op::ScaledSum(factor), Form::Input) => x.wrapping_mul(factor as i128),
                _ => x,
            }
        });
        let mut total = values
            .reduce(|a, b| match self.op {
                Op::Product => a.wrapping_mul(b),
                Op::Min => a.min(b),
                Op::Max => a.max(b),
                Op::And => a & b,
                Op::Or => a | b,
                Op::Xor => a ^ b,
                _ => a.wrapping_add(b),
            })
            .unwrap();
        if (self.op, to) == (Op::Avg, Form::Result) {
            total /= self.contributions as i128;
        }
        total as u128 & (u128::MAX >> spare_bits(to))
    }
}
