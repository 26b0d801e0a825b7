//! MPI, over the public API of `rankwise`.
//!
//! This package builds `libmpi_abi.so.1`, with MPI 5's standard binary interface. `rankwise-mpich`
//! builds the same source into `libmpi.so.12`, with MPICH's. A program that was compiled against
//! either runs unchanged:
//!
//! ```sh
//! rankwise run --mpi -n 4 -- ./program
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
mod file;
mod group;
mod handle;
mod info;
mod job;
mod matched;
mod op;
mod pointer;
mod process;
mod raise;
mod request;
mod send_buffer;
mod session;
mod status;
mod window;
mod work;

// So `MPI_Aint` and `MPI_Count` are one type, and a large-count form differs in one parameter.
const _: () = assert!(usize::BITS == 64);
