//! `rankwise._native`: calls on untyped memory, without the GIL.
//!
//! The package's Python half gives them their types and names. `_native.pyi` describes this one.

mod call;
mod communicator;
#[cfg(feature = "cuda")]
mod device;
mod error;
mod memory;
mod pending;
mod store;
mod waiting;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::call::Call;
    #[pymodule_export]
    use crate::communicator::Core;
    #[cfg(feature = "cuda")]
    #[pymodule_export]
    use crate::device::{Enqueued, Stream};
    #[pymodule_export]
    use crate::memory::{Memory, Shared};
    #[pymodule_export]
    use crate::pending::{Pending, Wakeup};
}
