//! Whole jobs, with ranks as threads.

mod collectives;
mod properties;
mod templates;
