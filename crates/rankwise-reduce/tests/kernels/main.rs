//! The kernels, on every path that this processor has.

mod api;
mod conversions;
mod edges;
mod harness;
mod properties;
mod reference;
