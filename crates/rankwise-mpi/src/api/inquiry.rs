//! Versions, the time and addresses: what needs no communicator.

use std::ffi::c_int;
use std::os::unix::ffi::OsStrExt;
use std::sync::LazyLock;
use std::time::Instant;

use crate::abi::*;
use crate::error::{Error, Outcome};
use crate::handle::Handle;
use crate::info::Info;
use crate::pointer::Out;

/// The Fortran types that a library may lack. All are here.
const OPTIONAL_TYPES: &str = "logical1 logical2 logical4 logical8 logical16 integer1 integer2 \
    integer4 integer8 integer16 real2 real4 real8 real16 complex4 complex8 complex16 complex32 \
    double_complex";

static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);

symbols!("MPI_Wtime", () -> f64 { EPOCH.elapsed().as_secs_f64() });
symbols!("MPI_Wtick", () -> f64 { 1e-9 });
symbols!("MPI_Aint_add", (base: isize, offset: isize) -> isize { base.wrapping_add(offset) });
symbols!("MPI_Aint_diff", (first: isize, second: isize) -> isize { first.wrapping_sub(second) });
// It is there for profiling tools to replace.
symbols!("MPI_Pcontrol", () -> c_int { SUCCESS });

fn sizes<const N: usize>(sizes: [(&str, usize); N]) -> impl Iterator<Item = (String, String)> {
    sizes.into_iter().map(|(name, size)| (format!("mpi_{name}_size"), size.to_string()))
}

fn fixed_already() -> Outcome {
    Err(Error::new(ERR_ABI, "Fortran's types are fixed as gfortran's defaults"))
}

export!(
    fn MPI_Get_version(major: Out<c_int>, minor: Out<c_int>) -> Outcome {
        major.set(VERSION).and(minor.set(SUBVERSION))
    }

    fn MPI_Get_library_version(text: Out<u8>, len: Out<c_int>) -> Outcome {
        let version = concat!("rankwise ", env!("CARGO_PKG_VERSION"));
        len.set(text.set_text(version.as_bytes(), MAX_LIBRARY_VERSION_STRING)? as c_int)
    }

    fn MPI_Get_processor_name(text: Out<u8>, len: Out<c_int>) -> Outcome {
        let name = nix::unistd::gethostname().map_err(|why| Error::new(ERR_OTHER, why))?;
        len.set(text.set_text(name.as_bytes(), MAX_PROCESSOR_NAME)? as c_int)
    }

    /// No kind of hardware can be named to split a communicator.
    fn MPI_Get_hw_resource_info(info: Out<Handle<Info>>) -> Outcome {
        info.create(Info::default())
    }

    fn MPI_Abi_get_version(major: Out<c_int>, minor: Out<c_int>) -> Outcome {
        let version = if cfg!(mpich) { [-1, -1] } else { [1, 0] };
        major.set(version[0]).and(minor.set(version[1]))
    }

    fn MPI_Abi_get_info(info: Out<Handle<Info>>) -> Outcome {
        info.create(Info::of(sizes([("aint", 8), ("count", 8), ("offset", 8)])))
    }

    fn MPI_Abi_get_fortran_info(info: Out<Handle<Info>>) -> Outcome {
        let sizes = sizes([("logical", 4), ("integer", 4), ("real", 4), ("double_precision", 8)]);
        let supported = |name| (format!("mpi_{name}_supported"), "true".into());
        info.create(Info::of(sizes.chain(OPTIONAL_TYPES.split(' ').map(supported))))
    }

    fn MPI_Abi_get_fortran_booleans(
        size: c_int,
        yes: Out<u8>,
        no: Out<u8>,
        is_set: Out<c_int>,
    ) -> Outcome {
        ensure!([1, 2, 4, 8, 16].contains(&size), ERR_ARG, "no logical has {size} bytes");
        let low = if cfg!(target_endian = "big") { size - 1 } else { 0 };
        yes.fill((0..size).map(|byte| (byte == low).into()))?;
        no.fill((0..size).map(|_| 0)).and(is_set.set(1))
    }

    fn MPI_Abi_set_fortran_info() -> Outcome {
        fixed_already()
    }

    fn MPI_Abi_set_fortran_booleans() -> Outcome {
        fixed_already()
    }

    fn MPI_Get_address(location: usize, address: Out<usize>) -> Outcome {
        address.set(location)
    }
);
