//! Drives the `rankwise` binary as its users do.

mod bench;
mod run;
mod support;
mod terminal;
