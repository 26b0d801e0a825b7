//! Whole jobs, with ranks as threads.

mod arguments;
mod collectives;
mod counters;
mod deadlines;
mod dropping;
mod failures;
mod message_options;
mod messages;
mod numerics;
mod operators;
mod properties;
mod reproducible;
mod requests;
mod shrinking;
mod subgroups;
mod templates;
mod threading;
mod tracing;
