//! The functions that C calls, and what only they need. No other module imports from here.

#[macro_use]
mod export;

mod attribute;
mod collective;
mod comm;
mod datatype;
mod errhandler;
mod error_code;
mod group;
mod handle;
mod info;
mod inquiry;
mod message;
mod op;
mod process;
mod request;
mod status;
mod unsupported;
