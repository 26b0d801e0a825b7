//! The calls on statuses.

use std::ffi::c_int;
use std::mem::offset_of;

use crate::abi::*;
use crate::datatype::Datatype;
use crate::error::{Error, Outcome};
use crate::handle::Handle;
use crate::pointer::Out;
use crate::status::Status;

export!(
    fn MPI_Get_count<C>(status: Out<Status>, datatype: Handle<Datatype>, out: Out<C>) -> Outcome {
        let bytes = status.get()?.bytes();
        let size = datatype.get()?.shape.size;
        let count =
            bytes.checked_div(size).map_or(Some(0), |it| (it * size == bytes).then_some(it));
        out.set(C::or_undefined(count))
    }

    #[form(alias, MPI_Get_elements_x)]
    fn MPI_Get_elements<C>(
        status: Out<Status>,
        datatype: Handle<Datatype>,
        out: Out<C>,
    ) -> Outcome {
        out.set(C::or_undefined(datatype.get()?.shape.elements_in(status.get()?.bytes())))
    }

    #[form(alias, MPI_Status_set_elements_x)]
    fn MPI_Status_set_elements<C>(
        status: Out<Status>,
        datatype: Handle<Datatype>,
        count: C,
    ) -> Outcome {
        let bytes = datatype.get()?.shape.bytes_of(count.count()?);
        let bytes = bytes.ok_or_else(|| Error::new(ERR_COUNT, "there can't be so many"))?;
        status.set_count(bytes, status.get()?.is_cancelled())
    }

    fn MPI_Test_cancelled(status: Out<Status>, flag: Out<c_int>) -> Outcome {
        flag.set(status.get()?.is_cancelled().into())
    }

    fn MPI_Status_set_cancelled(status: Out<Status>, flag: c_int) -> Outcome {
        status.set_count(status.get()?.bytes(), flag != 0)
    }

    fn MPI_Status_get_source(status: Out<Status>, source: Out<c_int>) -> Outcome {
        source.set(status.get()?.source)
    }

    fn MPI_Status_set_source(status: Out<Status>, source: c_int) -> Outcome {
        status.field(offset_of!(Status, source)).set(source)
    }

    fn MPI_Status_get_tag(status: Out<Status>, tag: Out<c_int>) -> Outcome {
        tag.set(status.get()?.tag)
    }

    fn MPI_Status_set_tag(status: Out<Status>, tag: c_int) -> Outcome {
        status.field(offset_of!(Status, tag)).set(tag)
    }

    fn MPI_Status_get_error(status: Out<Status>, error: Out<c_int>) -> Outcome {
        error.set(status.error().get()?)
    }

    fn MPI_Status_set_error(status: Out<Status>, error: c_int) -> Outcome {
        status.error().set(error)
    }
);
