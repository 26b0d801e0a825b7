//! Whole jobs, with ranks as threads.

mod arguments;
mod collectives;
mod failures;
mod numerics;
mod properties;
mod reproducible;
mod templates;
mod threading;
