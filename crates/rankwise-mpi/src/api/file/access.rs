//! The calls that read and write files.
//!
//! Each does its work before it returns. One that gives a request must not wait for other ranks, and
//! so works alone even where it is collective.

use crate::abi::*;
use crate::data::{Buffer, Data};
use crate::datatype::Type;
use crate::error::{Error, Outcome};
use crate::file::Direction::{Read, Write};
use crate::file::File;
use crate::file::Manner::{Collective, Independent};
use crate::file::Pointer::{Explicit, Individual, Ordered, Shared};
use crate::handle::Handle;
use crate::pointer::Out;
use crate::request::{Request, RequestOut};
use crate::status::{Completion, Status};
use crate::work::Work;

/// Each row has the direction, the pointer and the manner, and then the call's forms: blocking,
/// non-blocking, and the two halves of a split one.
macro_rules! accesses {
    ($(
        $direction:ident $pointer:ident $(($offset:ident))? $manner:ident:
        $blocking:ident, $($starting:ident)?, $($begin:ident $end:ident)?;
    )*) => {$(
        accesses!(@blocking [$direction $pointer $($offset)?] $manner $blocking);
        accesses!(@starting [$direction $pointer $($offset)?] $($starting)?);
        accesses!(@split [$direction $pointer $($offset)?] $($begin $end)?);
    )*};
    (@$form:ident $call:tt) => {};
    (@blocking [$direction:ident $pointer:ident $($offset:ident)?] $manner:ident $name:ident) => {
        export!(fn $name<C>(
            file: Handle<File>, $($offset: i64,)? buffer: Buffer, count: C, datatype: Type,
            status: Out<Status>,
        ) -> Outcome {
            let data = Data::new(buffer, count, datatype);
            status.report(file.get()?.transfer($direction, $pointer $(($offset))?, $manner, data)?);
            Ok(())
        });
    };
    (@starting [$direction:ident $pointer:ident $($offset:ident)?] $name:ident) => {
        export!(fn $name<C>(
            file: Handle<File>, $($offset: i64,)? buffer: Buffer, count: C, datatype: Type,
            out: RequestOut,
        ) -> Outcome {
            let data = out.checked().and_then(|_| Data::new(buffer, count, datatype));
            let status = file.get()?.transfer($direction, $pointer $(($offset))?, Independent, data)?;
            Request::give(None, Work::Over(Completion::of(status)), out)
        });
    };
    (@split [$direction:ident $pointer:ident $($offset:ident)?] $begin:ident $end:ident) => {
        export!(
            fn $begin<C>(
                file: Handle<File>, $($offset: i64,)? buffer: Buffer, count: C, datatype: Type,
            ) -> Outcome {
                let file = file.get()?;
                let data = Data::new(buffer, count, datatype).and_then(|data| {
                    ensure!(file.split.lock().is_none(), ERR_IO, "the last split call has had no end");
                    Ok(data)
                });
                let status = file.transfer($direction, $pointer $(($offset))?, Collective, data)?;
                *file.split.lock() = Some(status);
                Ok(())
            }

            fn $end(file: Handle<File>, _buffer: Buffer, status: Out<Status>) -> Outcome {
                let ended = file.get()?.split.lock().take();
                status.report(ended.ok_or_else(|| Error::new(ERR_IO, "no split call has begun"))?);
                Ok(())
            }
        );
    };
}

accesses! {
    Read Explicit(offset) Independent: MPI_File_read_at, MPI_File_iread_at, ;
    Read Explicit(offset) Collective: MPI_File_read_at_all, MPI_File_iread_at_all,
        MPI_File_read_at_all_begin MPI_File_read_at_all_end;
    Read Individual Independent: MPI_File_read, MPI_File_iread, ;
    Read Individual Collective: MPI_File_read_all, MPI_File_iread_all,
        MPI_File_read_all_begin MPI_File_read_all_end;
    Read Shared Independent: MPI_File_read_shared, MPI_File_iread_shared, ;
    Read Ordered Collective: MPI_File_read_ordered, ,
        MPI_File_read_ordered_begin MPI_File_read_ordered_end;

    Write Explicit(offset) Independent: MPI_File_write_at, MPI_File_iwrite_at, ;
    Write Explicit(offset) Collective: MPI_File_write_at_all, MPI_File_iwrite_at_all,
        MPI_File_write_at_all_begin MPI_File_write_at_all_end;
    Write Individual Independent: MPI_File_write, MPI_File_iwrite, ;
    Write Individual Collective: MPI_File_write_all, MPI_File_iwrite_all,
        MPI_File_write_all_begin MPI_File_write_all_end;
    Write Shared Independent: MPI_File_write_shared, MPI_File_iwrite_shared, ;
    Write Ordered Collective: MPI_File_write_ordered, ,
        MPI_File_write_ordered_begin MPI_File_write_ordered_end;
}
