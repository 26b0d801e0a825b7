//! What a program learns of a message.

use std::ffi::c_int;
use std::mem::offset_of;

use crate::abi::*;
use crate::datatype::Datatype;
use crate::error::{Error, Outcome};
use crate::handle::Handle;
use crate::pointer::Out;

#[derive(Clone, Copy)]
#[repr(C, packed(4))]
pub(crate) struct Status {
    pub(crate) source: c_int,
    pub(crate) tag: c_int,
    pub(crate) error: c_int,
    bytes: usize,
    is_cancelled: c_int,
    unused: [c_int; 2],
}

impl Status {
    pub(crate) const EMPTY: Self = Self::new(ANY_SOURCE, ANY_TAG, 0);
    pub(crate) const OF_NO_PROCESS: Self = Self::new(PROC_NULL, ANY_TAG, 0);
    pub(crate) const CANCELLED: Self = Self { is_cancelled: 1, ..Self::EMPTY };

    #[inline(always)]
    pub(crate) const fn new(source: c_int, tag: c_int, bytes: usize) -> Self {
        Self { source, tag, error: SUCCESS, bytes, is_cancelled: 0, unused: [0; 2] }
    }
}

impl Out<Status> {
    /// Writes a status unless it is ignored. MPI has the error's field left alone.
    #[inline(always)]
    pub(crate) fn report(self, status: Status) {
        if self.is_null() {
            return;
        }
        _ = self.field(offset_of!(Status, source)).set([status.source, status.tag]);
        _ = self.field(offset_of!(Status, is_cancelled)).set(status.is_cancelled);
        _ = self.set_bytes(status.bytes);
    }

    #[inline(always)]
    fn set_bytes(self, bytes: usize) -> Outcome {
        self.field(offset_of!(Status, bytes)).set(bytes.to_ne_bytes())
    }

    pub(crate) fn error(self) -> Out<c_int> {
        self.field(offset_of!(Status, error))
    }
}

export!(
    fn MPI_Get_count<C>(status: Out<Status>, datatype: Handle<Datatype>, out: Out<C>) -> Outcome {
        let (bytes, size) = (status.get()?.bytes, datatype.get()?.shape.size);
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
        out.set(C::or_undefined(datatype.get()?.shape.elements_in(status.get()?.bytes)))
    }

    #[form(alias, MPI_Status_set_elements_x)]
    fn MPI_Status_set_elements<C>(
        status: Out<Status>,
        datatype: Handle<Datatype>,
        count: C,
    ) -> Outcome {
        let bytes = datatype.get()?.shape.bytes_of(count.count()?);
        status.set_bytes(bytes.ok_or_else(|| Error::new(ERR_COUNT, "there can't be so many"))?)
    }

    fn MPI_Test_cancelled(status: Out<Status>, flag: Out<c_int>) -> Outcome {
        flag.set(status.get()?.is_cancelled)
    }

    fn MPI_Status_set_cancelled(status: Out<Status>, flag: c_int) -> Outcome {
        status.field(offset_of!(Status, is_cancelled)).set(c_int::from(flag != 0))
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
