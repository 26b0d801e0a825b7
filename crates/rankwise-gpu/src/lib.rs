//! Reduce and scan kernels for NVIDIA GPUs.

mod compiler;
mod device;
mod error;
mod fold;
mod geometry;
mod gpu;
mod module;
mod pool;
mod program;
mod span;

pub use cudarc;

pub use device::{DeviceInfo, devices};
pub use error::{Error, Result};
pub use gpu::Gpu;
