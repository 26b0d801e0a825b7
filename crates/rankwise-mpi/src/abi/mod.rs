//! The binary interface that this build has: MPI 5's standard one, or with `cfg(mpich)` MPICH's.

use std::ffi::c_int;

/// A handle as C has it. That of a file is a pointer in both interfaces.
#[cfg(not(mpich))]
pub(crate) type Word = usize;
#[cfg(mpich)]
pub(crate) type Word = u32;

const COLUMN: usize = cfg!(mpich) as usize;

/// `MPI_UNWEIGHTED` and `MPI_WEIGHTS_EMPTY`. MPICH's programs read these from the library.
pub(crate) const UNWEIGHTED: usize = 10;
pub(crate) const WEIGHTS_EMPTY: usize = 11;
/// What the standard interface has in place of a function that copies an attribute as it is.
pub(crate) const COMM_DUP_FN: usize = 1;
/// The standard header has it as an extension, which mpi4py uses.
pub(crate) const TYPECLASS_LOGICAL: c_int = 191;

macro_rules! constants {
    ($($c_type:literal as $type:ty { $($name:ident $values:tt,)* })*) => {
        $($(
            // Some are only for the header.
            #[allow(dead_code)]
            pub(crate) const $name: $type = $values[COLUMN];
        )*)*

        /// Each with its name, less `MPI_`.
        pub(crate) const ALL: &[(&str, i64)] = &[$($((stringify!($name), $name as i64),)*)*];
    };
}

macro_rules! datatypes {
    ($($name:literal $values:tt,)*) => {
        /// The predefined ones' names and handles.
        pub(crate) const DATATYPES: &[(&str, usize)] = &[$(($name, $values[COLUMN]),)*];
    };
}

include!("constants.rs");

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::mem::offset_of;
    use std::process::{Command, Stdio};

    use super::*;
    use crate::comm::Comm;
    use crate::file::File;
    use crate::handle::Handle;
    use crate::request::RequestHandle;
    use crate::status::Status;

    #[test]
    #[ignore = "needs MPICH's header: cargo xtask test mpi"]
    fn constants_and_layouts_are_those_of_the_header() {
        let mut layouts = vec![
            ("sizeof(MPI_Status)", size_of::<Status>()),
            ("_Alignof(MPI_Status)", align_of::<Status>()),
            ("offsetof(MPI_Status, MPI_SOURCE)", offset_of!(Status, source)),
            ("offsetof(MPI_Status, MPI_TAG)", offset_of!(Status, tag)),
            ("offsetof(MPI_Status, MPI_ERROR)", offset_of!(Status, error)),
            ("sizeof(MPI_Aint)", size_of::<isize>()),
            ("sizeof(MPI_Count)", size_of::<i64>()),
            ("sizeof(MPI_Offset)", size_of::<i64>()),
            ("sizeof(MPI_Comm)", size_of::<Handle<Comm>>()),
            ("sizeof(MPI_File)", size_of::<Handle<File>>()),
            ("sizeof(MPI_Request)", size_of::<RequestHandle>()),
        ];
        if !cfg!(mpich) {
            layouts.extend([("MPI_UNWEIGHTED", UNWEIGHTED), ("MPI_COMM_DUP_FN", COMM_DUP_FN)]);
            layouts.push(("MPI_WEIGHTS_EMPTY", WEIGHTS_EMPTY));
            layouts.push(("MPIX_TYPECLASS_LOGICAL", TYPECLASS_LOGICAL as usize));
        }
        let layouts = layouts.into_iter().map(|(text, value)| (text.to_owned(), value as i64));
        let types = DATATYPES.iter().filter(|it| it.1 != 0);
        // As a signed `int`, some of MPICH's are negative.
        let types = types.map(|&(name, handle)| (format!("{name} & 0xffffffffL"), handle as i64));
        let named = ALL.iter().map(|&(name, value)| (format!("MPI_{name}"), value));

        let mut source = "#include <mpi.h>\n#include <stddef.h>\n".to_owned();
        for (text, value) in named.chain(types).chain(layouts) {
            source += &format!("_Static_assert(((intptr_t){text}) == {value}, \"{text}\");\n");
        }
        let mut compiler = Command::new(if cfg!(mpich) { "mpicc" } else { "mpicc_abi" });
        compiler.args(["-fsyntax-only", "-x", "c", "-"]).stdin(Stdio::piped());
        let mut compiler = compiler.spawn().unwrap();
        compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
        assert!(compiler.wait().unwrap().success());
    }
}
