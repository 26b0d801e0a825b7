//! Handles' conversions from and to `int`.

use std::ffi::c_int;

use crate::abi::Word;

macro_rules! conversions {
    ($($prefix:literal $word:ty;)*) => {$(
        conversions!($prefix $word, "_toint" "_fromint");
        #[cfg(mpich)]
        conversions!($prefix $word, "_c2f" "_f2c");
    )*};
    ($prefix:literal $word:ty, $to:literal $from:literal) => {
        symbols!(concat!($prefix, $to), (handle: $word) -> c_int { handle as _ });
        symbols!(concat!($prefix, $from), (number: c_int) -> $word { number as _ });
    };
}

conversions! {
    "MPI_Comm" Word; "MPI_Errhandler" Word; "MPI_File" usize; "MPI_Group" Word; "MPI_Info" Word;
    "MPI_Message" Word; "MPI_Op" Word; "MPI_Request" Word; "MPI_Session" Word; "MPI_Type" Word;
    "MPI_Win" Word;
}
