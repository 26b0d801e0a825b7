//! MPI 5's standard binary interface, over the public API of `rankwise`.
//!
//! It builds `libmpi_abi.so`, on which a program that was compiled against that interface runs
//! unchanged:
//!
//! ```sh
//! mpicc_abi -o program program.c
//! LD_PRELOAD=target/release/libmpi_abi.so rankwise run -n 4 -- ./program
//! ```
//!
//! Each MPI function is a safe Rust function inside `export!`, which gives it all its symbols. Its
//! pointers have types that only a C caller can make, and that stand for MPI's promises about them.
//!
//! Those functions are all in `api`. The other modules lie below it, and have MPI's objects and
//! their tables.

#[macro_use]
mod error;

mod abi;
mod abort;
mod api;
mod attribute;
mod comm;
mod count;
mod data;
mod datatype;
mod errhandler;
mod error_code;
mod group;
mod handle;
mod info;
mod matched;
mod op;
mod pointer;
mod process;
mod raise;
mod request;
mod send_buffer;
mod status;
mod work;

// So `MPI_Aint` and `MPI_Count` are one type, and a large-count form differs in one parameter.
const _: () = assert!(usize::BITS == 64);
