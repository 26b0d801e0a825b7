//! The functions that C calls, and what only they need. No other module imports from here.

#[macro_use]
mod export;

mod attribute;
mod collective;
mod comm;
mod datatype;
mod errhandler;
mod error_code;
mod file;
mod group;
mod handle;
mod info;
mod inquiry;
mod memory;
mod message;
#[cfg(mpich)]
mod mpich;
mod op;
mod process;
mod request;
mod session;
mod status;
mod tools;
mod unsupported;
mod window;
