//! Pipes over TCP: a plain connection, or records over any number of them.

mod delivery;
mod multipath;
mod pipe;

pub(crate) use multipath::{MultipathPipe, Setup};
pub(crate) use pipe::TcpPipe;
