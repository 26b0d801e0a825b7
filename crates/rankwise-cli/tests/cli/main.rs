//! Drives the `rankwise` binary as its users do.

mod bench;
mod explain;
mod run;
mod simulate;
mod support;
mod templates;
mod terminal;
mod topology;
mod tune;
