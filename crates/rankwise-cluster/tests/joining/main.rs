//! Whole start-ups, with ranks as threads, on local sockets and on loopback.

mod dialling;
mod ids;
mod job;
mod rendezvous;
mod strangers;
