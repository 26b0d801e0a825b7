//! The calls that pack and unpack.

use rankwise::raw::Span;

use crate::abi::*;
use crate::comm::Comm;
use crate::count::Count;
use crate::data::{Buffer, Data, Values};
use crate::datatype::Datatype;
use crate::error::{Error, Outcome};
use crate::handle::Handle;
use crate::pointer::{Out, Text, memory};

/// The `len` bytes at `position` of a buffer, which is moved past them.
fn take<C: Count>(buffer: Buffer, size: C, position: Out<C>, len: usize) -> Outcome<Span> {
    let start = position.get()?.count()?;
    let size = size.count()?;
    let left = size.saturating_sub(start);
    ensure!(
        len <= left,
        ERR_TRUNCATE,
        "it takes {len} bytes, but the packed buffer has {left} left"
    );
    let address = buffer.address(len)?.wrapping_add(start);
    position.set(C::or_undefined(start + len))?;
    Ok(memory(address, len))
}

fn packed_size<C: Count>(count: impl Count, size: usize, out: Out<C>) -> Outcome {
    let bytes = count.count()?.checked_mul(size).and_then(|it| it.try_into().ok());
    out.set(bytes.ok_or_else(|| Error::new(ERR_VALUE_TOO_LARGE, "the size doesn't fit its type"))?)
}

fn external_size(name: Text, datatype: Handle<Datatype>) -> Outcome<usize> {
    let name = name.bytes()?;
    ensure!(
        name == b"external32",
        ERR_UNSUPPORTED_DATAREP,
        "`{}` isn't external32",
        name.escape_ascii()
    );
    Ok(datatype.shape()?.external_size)
}

export!(
    fn MPI_Pack<C>(
        from: Buffer,
        count: C,
        datatype: Handle<Datatype>,
        to: Buffer,
        size: C,
        position: Out<C>,
        comm: Handle<Comm>,
    ) -> Outcome {
        let data = comm.get().and_then(|_| Data::new(from, count, datatype))?;
        let packed = take(to, size, position, data.len())?;
        // SAFETY: see `Buffer`. MPI requires that the packed one has that size.
        unsafe { data.shape().pack(data.address, data.count, packed) };
        Ok(())
    }

    fn MPI_Unpack<C>(
        from: Buffer,
        size: C,
        position: Out<C>,
        to: Buffer,
        count: C,
        datatype: Handle<Datatype>,
        comm: Handle<Comm>,
    ) -> Outcome {
        let data = comm.get().and_then(|_| Data::new(to, count, datatype))?;
        let packed = take(from, size, position, data.len())?;
        // SAFETY: see `Buffer`. MPI requires that the packed one has that size.
        unsafe { data.shape().unpack(data.address, data.count, packed) };
        Ok(())
    }

    fn MPI_Pack_size<C>(
        count: C,
        datatype: Handle<Datatype>,
        comm: Handle<Comm>,
        out: Out<C>,
    ) -> Outcome {
        comm.get().and_then(|_| packed_size(count, datatype.shape()?.size, out))
    }

    fn MPI_Pack_external<C>(
        name: Text,
        from: Buffer,
        count: C,
        datatype: Handle<Datatype>,
        to: Buffer,
        size: i64,
        position: Out<i64>,
    ) -> Outcome {
        let data = Data::new(from, count, datatype)?;
        let packed = take(to, size, position, data.count * external_size(name, datatype)?)?;
        // SAFETY: MPI requires it.
        unsafe { data.shape().translate(data.address, data.count, packed, true) };
        Ok(())
    }

    fn MPI_Unpack_external<C>(
        name: Text,
        from: Buffer,
        size: i64,
        position: Out<i64>,
        to: Buffer,
        count: C,
        datatype: Handle<Datatype>,
    ) -> Outcome {
        let data = Data::new(to, count, datatype)?;
        let packed = take(from, size, position, data.count * external_size(name, datatype)?)?;
        // SAFETY: MPI requires it.
        unsafe { data.shape().translate(data.address, data.count, packed, false) };
        Ok(())
    }

    fn MPI_Pack_external_size<C>(
        name: Text,
        count: C,
        datatype: Handle<Datatype>,
        out: Out<i64>,
    ) -> Outcome {
        packed_size(count, external_size(name, datatype)?, out)
    }
);
