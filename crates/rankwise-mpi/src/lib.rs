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

#[macro_use]
mod error;
#[macro_use]
mod export;

mod abi;
mod attribute;
mod collective;
mod comm;
mod data;
mod datatype;
mod errhandler;
mod error_code;
mod group;
mod handle;
mod info;
mod inquiry;
mod message;
mod op;
mod pointer;
mod process;
mod request;
mod status;
mod unsupported;

// So `MPI_Aint` and `MPI_Count` are one type, and a large-count form differs in one parameter.
const _: () = assert!(usize::BITS == 64);
