//! Packing: moving a datatype's values to and from bytes that lie end to end.

use super::{Datatype, Shape, external};
use crate::abi::*;
use crate::comm::Comm;
use crate::data::{Buffer, Data, Values, memory};
use crate::error::{Error, Outcome};
use crate::export::Count;
use crate::handle::Handle;
use crate::pointer::{Out, Text};

impl Shape {
    /// Fills `packed`, which has room for exactly `count` copies.
    ///
    /// # Safety
    /// They are readable at `address`.
    pub(crate) unsafe fn pack(&self, address: usize, count: usize, mut packed: &mut [u8]) {
        self.walk(address, count, &Self::is_dense, &mut |part, address, count| {
            let to = packed.split_off_mut(..count * part.size).expect("there is room");
            // SAFETY: the caller vouches for each run.
            copy(unsafe { &*memory(address, to.len()) }, to);
        });
    }

    /// Writes as much of `count` copies as `packed` has.
    ///
    /// # Safety
    /// They are writable at `address`.
    pub(crate) unsafe fn unpack(&self, address: usize, count: usize, mut packed: &[u8]) {
        let count = count.min(packed.len().div_ceil(self.size.max(1)));
        self.walk(address, count, &Self::is_dense, &mut |part, address, count| {
            let from =
                packed.split_off(..(count * part.size).min(packed.len())).unwrap_or_default();
            // SAFETY: the caller vouches for each run.
            copy(from, unsafe { &mut *memory(address, from.len()) });
        });
    }
}

/// A column of numbers has runs so short that calling `memcpy` would cost more than they do.
#[inline(always)]
fn copy(from: &[u8], to: &mut [u8]) {
    match to.len() {
        4 => to[..4].copy_from_slice(&from[..4]),
        8 => to[..8].copy_from_slice(&from[..8]),
        16 => to[..16].copy_from_slice(&from[..16]),
        _ => to.copy_from_slice(from),
    }
}

/// The `len` bytes at `position` of a buffer, which is moved past them.
fn take<C: Count>(buffer: Buffer, size: C, position: Out<C>, len: usize) -> Outcome<*mut [u8]> {
    let (start, size) = (position.get()?.count()?, size.count()?);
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

/// # Safety
/// The data and `packed` are apart, and may be read or written as the direction requires.
unsafe fn translate(data: &Data, packed: *mut [u8], is_leaving: bool) {
    let (mut next, is_value) =
        (packed.cast::<u8>(), |it: &Shape, count| it.basic.is_some() && count == 1);
    data.shape().walk(data.address, data.count, &is_value, &mut |value, address, _| {
        let mut ends =
            [memory(address, value.size), memory(next.expose_provenance(), value.external_size)];
        ends.rotate_left(usize::from(!is_leaving));
        // SAFETY: the caller vouches for both.
        let (from, to) = unsafe { (&*ends[0], &mut *ends[1]) };
        value.basic.inspect(|&basic| external::convert(basic, from, to, is_leaving));
        next = next.wrapping_add(value.external_size);
    });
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
        // SAFETY: MPI requires that the packed buffer has that size.
        data.pack(unsafe { &mut *take(to, size, position, data.len())? });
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
        // SAFETY: MPI requires that the packed buffer has that size.
        data.unpack(unsafe { &*take(from, size, position, data.len())? });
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
        unsafe { translate(&data, packed, true) };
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
        unsafe { translate(&data, packed, false) };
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
