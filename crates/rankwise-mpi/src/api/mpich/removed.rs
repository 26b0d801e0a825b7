//! The ten functions that MPI 3 has removed, and that programs still use.

use std::ffi::c_int;

use crate::api::datatype::create::{
    MPI_Type_create_hindexed, MPI_Type_create_hvector, MPI_Type_create_struct,
};
use crate::api::errhandler::{self, Function, HandlerOut};
use crate::comm::Comm;
use crate::datatype::Type;
use crate::errhandler::Errhandler;
use crate::error::Outcome;
use crate::handle::Handle;
use crate::pointer::{Array, Out};

export!(
    fn MPI_Address(location: usize, address: Out<usize>) -> Outcome {
        address.set(location)
    }

    fn MPI_Type_hvector(
        count: c_int,
        len: c_int,
        stride: i64,
        old: Type,
        out: Out<Type>,
    ) -> Outcome {
        MPI_Type_create_hvector(count, len, stride, old, out)
    }

    fn MPI_Type_hindexed(
        count: c_int,
        lengths: Array<c_int>,
        offsets: Array<i64>,
        old: Type,
        out: Out<Type>,
    ) -> Outcome {
        MPI_Type_create_hindexed(count, lengths, offsets, old, out)
    }

    fn MPI_Type_struct(
        count: c_int,
        lengths: Array<c_int>,
        offsets: Array<i64>,
        types: Array<Type>,
        out: Out<Type>,
    ) -> Outcome {
        MPI_Type_create_struct(count, lengths, offsets, types, out)
    }

    fn MPI_Type_extent(datatype: Type, out: Out<isize>) -> Outcome {
        out.set(datatype.shape()?.extent)
    }

    fn MPI_Type_lb(datatype: Type, out: Out<isize>) -> Outcome {
        out.set(datatype.shape()?.lower)
    }

    fn MPI_Type_ub(datatype: Type, out: Out<isize>) -> Outcome {
        datatype.shape().and_then(|it| out.set(it.lower + it.extent))
    }

    fn MPI_Errhandler_create(function: Option<Function<Comm>>, out: HandlerOut) -> Outcome {
        errhandler::create_plain(function, out)
    }

    fn MPI_Errhandler_set(comm: Handle<Comm>, handler: Handle<Errhandler>) -> Outcome {
        errhandler::set(comm, handler)
    }

    fn MPI_Errhandler_get(comm: Handle<Comm>, out: HandlerOut) -> Outcome {
        errhandler::get(comm, out)
    }
);
