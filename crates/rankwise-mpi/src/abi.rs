//! The numbers that MPI's binary interface fixes. A test compares each with the standard header.

use std::ffi::c_int;

macro_rules! constants {
    ($($type:ty { $($name:ident = $value:expr,)* })*) => {
        $($(pub(crate) const $name: $type = $value;)*)*

        #[cfg(test)]
        const ALL: &[(&str, i64)] = &[$($((stringify!($name), $name as i64),)*)*];
    };
}

constants! {
    // Handles and addresses. Those of other datatypes stand in their own table.
    usize {
        OP_NULL = 0x20, SUM = 0x21, MIN = 0x22, MAX = 0x23, PROD = 0x24, BAND = 0x28, BOR = 0x29,
        BXOR = 0x2a, LAND = 0x30, LOR = 0x31, LXOR = 0x32, MINLOC = 0x38, MAXLOC = 0x39,
        REPLACE = 0x3c, NO_OP = 0x3d,
        COMM_NULL = 0x100, COMM_WORLD = 0x101, COMM_SELF = 0x102,
        GROUP_NULL = 0x108, GROUP_EMPTY = 0x109,
        MESSAGE_NULL = 0x128, MESSAGE_NO_PROC = 0x129,
        INFO_NULL = 0x130, INFO_ENV = 0x131,
        ERRHANDLER_NULL = 0x140, ERRORS_ARE_FATAL = 0x141, ERRORS_ABORT = 0x142,
        ERRORS_RETURN = 0x143,
        REQUEST_NULL = 0x180, DATATYPE_NULL = 0x200, BYTE = 0x247,
        IN_PLACE = 0x1, BUFFER_AUTOMATIC = 0x2, COMM_DUP_FN = 0x1,
    }
    // Lengths.
    usize {
        MAX_ERROR_STRING = 512, MAX_INFO_KEY = 256, MAX_INFO_VAL = 1024,
        MAX_LIBRARY_VERSION_STRING = 8192, MAX_OBJECT_NAME = 128, MAX_PROCESSOR_NAME = 256,
    }
    // Error classes.
    c_int {
        SUCCESS = 0, ERR_BUFFER = 1, ERR_COUNT = 2, ERR_TYPE = 3, ERR_TAG = 4, ERR_COMM = 5,
        ERR_RANK = 6, ERR_REQUEST = 7, ERR_ROOT = 8, ERR_GROUP = 9, ERR_OP = 10, ERR_TOPOLOGY = 11,
        ERR_DIMS = 12, ERR_ARG = 13, ERR_TRUNCATE = 15, ERR_OTHER = 16, ERR_INTERN = 17,
        ERR_IN_STATUS = 19, ERR_INFO_KEY = 31, ERR_INFO_NOKEY = 32, ERR_INFO_VALUE = 33,
        ERR_INFO = 34, ERR_KEYVAL = 36, ERR_NO_MEM = 39, ERR_NOT_SAME = 40,
        ERR_UNSUPPORTED_DATAREP = 54, ERR_UNSUPPORTED_OPERATION = 55, ERR_PROC_ABORTED = 58,
        ERR_VALUE_TOO_LARGE = 59, ERR_ERRHANDLER = 61, ERR_ABI = 62, ERR_LASTCODE = 16383,
        T_ERR_CANNOT_INIT = 1001, T_ERR_PVAR_NO_ATOMIC = 1018,
    }
    c_int {
        VERSION = 5, SUBVERSION = 0, ABI_VERSION = 1, ABI_SUBVERSION = 0,
        ANY_SOURCE = -1, ANY_TAG = -2, PROC_NULL = -3, ROOT = -4, UNDEFINED = -32766,
        THREAD_SINGLE = 0, THREAD_FUNNELED = 1024, THREAD_SERIALIZED = 2048, THREAD_MULTIPLE = 4096,
        ORDER_C = 12, ORDER_FORTRAN = 15,
        DISTRIBUTE_NONE = 16, DISTRIBUTE_BLOCK = 17, DISTRIBUTE_CYCLIC = 18,
        DISTRIBUTE_DFLT_DARG = 19,
        COMBINER_NAMED = 101, COMBINER_DUP = 102, COMBINER_CONTIGUOUS = 103, COMBINER_VECTOR = 104,
        COMBINER_HVECTOR = 105, COMBINER_INDEXED = 106, COMBINER_HINDEXED = 107,
        COMBINER_INDEXED_BLOCK = 108, COMBINER_HINDEXED_BLOCK = 109, COMBINER_STRUCT = 110,
        COMBINER_SUBARRAY = 111, COMBINER_DARRAY = 112, COMBINER_F90_REAL = 113,
        COMBINER_F90_COMPLEX = 114, COMBINER_F90_INTEGER = 115, COMBINER_RESIZED = 116,
        TYPECLASS_INTEGER = 192, TYPECLASS_REAL = 193, TYPECLASS_COMPLEX = 194,
        IDENT = 201, CONGRUENT = 202, SIMILAR = 203, UNEQUAL = 204, CART = 211,
        COMM_TYPE_SHARED = 221, COMM_TYPE_HW_UNGUIDED = 222, COMM_TYPE_HW_GUIDED = 223,
        COMM_TYPE_RESOURCE_GUIDED = 224,
        KEYVAL_INVALID = 0, TAG_UB = 501, IO = 502, HOST = 503, WTIME_IS_GLOBAL = 504, APPNUM = 505,
        LASTUSEDCODE = 506, UNIVERSE_SIZE = 507,
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::mem::offset_of;
    use std::process::{Command, Stdio};

    use crate::status::Status;
    use crate::{datatype, error_code};

    #[test]
    #[ignore = "needs MPICH's header: cargo xtask test mpi"]
    fn constants_and_layouts_are_those_of_the_header() {
        let layouts = [
            ("sizeof(MPI_Status)", size_of::<Status>()),
            ("_Alignof(MPI_Status)", align_of::<Status>()),
            ("offsetof(MPI_Status, MPI_SOURCE)", offset_of!(Status, source)),
            ("offsetof(MPI_Status, MPI_TAG)", offset_of!(Status, tag)),
            ("offsetof(MPI_Status, MPI_ERROR)", offset_of!(Status, error)),
            ("sizeof(MPI_Aint)", size_of::<isize>()),
            ("sizeof(MPI_Count)", size_of::<i64>()),
            ("sizeof(MPI_Comm)", size_of::<usize>()),
        ];
        let layouts = layouts.map(|(text, value)| (text.to_owned(), value as i64));
        let classes =
            error_code::CLASSES.split(' ').zip(1..).map(|(it, n)| (format!("ERR_{it}"), n));
        let types =
            datatype::basic::predefined().map(|(handle, name)| (name.to_owned(), handle as i64));
        let named = super::ALL.iter().map(|&(name, value)| (name.to_owned(), value));
        let named = named.chain(classes).chain(types).map(|(name, it)| (format!("MPI_{name}"), it));

        let mut source = "#include <mpi.h>\n#include <stddef.h>\n".to_owned();
        for (text, value) in named.chain(layouts) {
            source += &format!("_Static_assert((intptr_t){text} == {value}, \"{text}\");\n");
        }
        let mut compiler = Command::new("mpicc_abi");
        compiler.args(["-fsyntax-only", "-x", "c", "-"]).stdin(Stdio::piped());
        let mut compiler = compiler.spawn().unwrap();
        compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
        assert!(compiler.wait().unwrap().success());
    }
}
