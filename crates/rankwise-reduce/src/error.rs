//! What can be refused.

use crate::op::MAX_AVERAGED;
use crate::{DataType, Op, Path};

/// Why there is no such [`Kernel`](crate::Kernel).
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Unsupported {
    /// A bitwise operator on floats.
    #[error("the operator `{op}` is for integers, not for {data_type}")]
    #[non_exhaustive]
    Operator {
        /// The operator.
        op: Op,
        /// The type that lacks it.
        data_type: DataType,
    },
    /// A scaled sum of integers whose factor is no `i64`.
    #[error("`scaled_sum` of {data_type} needs a whole factor that fits i64, not {factor:?}")]
    #[non_exhaustive]
    Factor {
        /// The factor.
        factor: f64,
        /// The integer type.
        data_type: DataType,
    },
    /// An average of nothing, or of more than [`Kernel::MAX_AVERAGED`](crate::Kernel::MAX_AVERAGED)
    /// contributions.
    #[error("`avg` of {data_type} needs 1 to {} contributions, not {contributions}", MAX_AVERAGED)]
    #[non_exhaustive]
    Contributions {
        /// The number of contributions.
        contributions: usize,
        /// The type to be averaged.
        data_type: DataType,
    },
    /// A path whose instructions this processor lacks.
    #[error("this processor lacks the instructions of the {0:?} path")]
    Path(Path),
}

/// Why [`reduce`](crate::reduce) wrote nothing.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The operator does not apply.
    #[error(transparent)]
    Unsupported(#[from] Unsupported),
    /// A source is not as long as the output.
    #[error("`{op}` of {data_type}: source {index} has length {found}, but the output {expected}")]
    #[non_exhaustive]
    Length {
        /// The operator.
        op: Op,
        /// The type of the elements.
        data_type: DataType,
        /// Which source it is.
        index: usize,
        /// The length of the source.
        found: usize,
        /// The length of the output.
        expected: usize,
    },
}
