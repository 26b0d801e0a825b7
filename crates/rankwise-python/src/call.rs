//! A collective's arguments, from the names that NumPy gives types.

use pyo3::prelude::*;
use rankwise::{Arguments, Collective, DataType, Op, WireType};

use crate::error;

/// All of a call but its buffers. It may be used again.
#[pyclass(frozen, module = "rankwise._native")]
pub(crate) struct Call(pub(crate) Arguments);

#[pymethods]
impl Call {
    #[new]
    #[pyo3(signature = (collective, element, op=None, root=0, counts=None, receive_counts=None))]
    fn new(
        collective: &str,
        element: (usize, String),
        op: Option<&str>,
        root: usize,
        counts: Option<Vec<usize>>,
        receive_counts: Option<Vec<usize>>,
    ) -> PyResult<Self> {
        let collective: Collective = collective.parse().map_err(error::argument)?;
        let (size, name) = element;
        let (arguments, parts) = match op {
            None => (Arguments::moving(collective, size), 1),
            Some(op) => {
                let (data_type, op) = reduction(&name, operator(op)?)?;
                (Arguments::reducing(collective, data_type, op), size / data_type.size())
            }
        };
        let scaled =
            |counts: Vec<usize>| Vec::from_iter(counts.iter().map(|it| it.saturating_mul(parts)));
        let arguments = arguments.with_root(root);
        Ok(Self(match (counts.map(scaled), receive_counts.map(scaled)) {
            (Some(sent), Some(received)) => arguments.with_pair_counts(sent, received),
            (Some(counts), None) => arguments.with_counts(counts),
            (None, None) => arguments,
            (None, Some(_)) => return Err(error::argument("`receive_counts` needs `send_counts`")),
        }))
    }

    /// The same with a type of its own between hosts.
    fn on_wire(&self, name: &str) -> PyResult<Self> {
        Ok(Self(self.0.clone().with_wire_type(wire_type(name)?)))
    }
}

pub(crate) fn wire_type(name: &str) -> PyResult<WireType> {
    name.parse().map_err(|advice| error::argument(format!("`wire_type` is {name:?}; {advice}")))
}

fn operator(name: &str) -> PyResult<Op> {
    use Op::*;
    let all = [Sum, Product, Min, Max, Avg, And, Or, Xor];
    all.into_iter().find(|op| op.name() == name).ok_or_else(|| {
        error::argument(format!(
            "`op` is {name:?}, and not one of {}",
            all.map(Op::name).join(", ")
        ))
    })
}

/// Truth values are bytes of 0 or 1, and a complex number is two reals.
fn reduction(name: &str, op: Op) -> PyResult<(DataType, Op)> {
    use DataType::*;
    let data_type = match (name, op) {
        ("bool", Op::Sum | Op::Max | Op::Or) => return Ok((U8, Op::Or)),
        ("bool", Op::Product | Op::Min | Op::And) => return Ok((U8, Op::Min)),
        ("bool", Op::Xor) | ("uint8", _) => U8,
        ("uint16", _) => U16,
        ("uint32", _) => U32,
        ("uint64", _) => U64,
        ("int8", _) => I8,
        ("int16", _) => I16,
        ("int32", _) => I32,
        ("int64", _) => I64,
        ("float8_e4m3fn", _) => F8E4M3,
        ("float8_e5m2", _) => F8E5M2,
        ("bfloat16", _) => Bf16,
        ("float16", _) | ("complex32", Op::Sum | Op::Avg) => F16,
        ("float32", _) | ("complex64", Op::Sum | Op::Avg) => F32,
        ("float64", _) | ("complex128", Op::Sum | Op::Avg) => F64,
        _ => {
            return Err(error::argument(format!(
                "rankwise has no {} of elements of type {name}",
                op.name()
            )));
        }
    };
    Ok((data_type, op))
}
