//! Handles' conversions from and to `int`.

use std::ffi::c_int;

use crate::request::RequestHandle;

macro_rules! conversions {
    ($prefix:literal) => {
        symbols!(concat!($prefix, "_toint"), (handle: usize) -> std::ffi::c_int { handle as _ });
        symbols!(concat!($prefix, "_fromint"), (number: std::ffi::c_int) -> usize { number as _ });
    };
}

conversions!("MPI_Comm");
conversions!("MPI_Errhandler");
conversions!("MPI_File");
conversions!("MPI_Group");
conversions!("MPI_Info");
conversions!("MPI_Message");
conversions!("MPI_Op");
conversions!("MPI_Session");
conversions!("MPI_Type");
conversions!("MPI_Win");

symbols!("MPI_Request_toint", (handle: usize) -> c_int { handle as _ });
symbols!("MPI_Request_fromint", (number: c_int) -> usize {
    RequestHandle::widen(number as _).unwrap_or(number as _)
});
