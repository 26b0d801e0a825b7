//! `libnccl.so.2`: rankwise behind NCCL's interface. `include/nccl.h` declares it, and
//! `docs/nccl.md` is its manual. It needs the feature `cuda`.
//!
//! # Safety
//! For each exported function: a pointer is null, or else valid for what the header says of it. A
//! stream is live, and buffers stay allocated until it has passed the call. A handle may have any value.
#![allow(non_camel_case_types, non_snake_case, non_upper_case_globals)]

mod abi;
mod calls;
mod comm;
mod device;
mod error;
mod export;
mod group;
mod grow;
#[cfg(test)]
mod header;
mod hold;
mod invitation;
mod log;
mod memory;
mod operator;
mod settings;
mod start;
mod state;
mod subgroups;
mod unsupported;
mod window;
