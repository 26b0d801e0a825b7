//! A program's buffers, as the bytes that `rankwise` moves.
//!
//! Values that lie end to end are lent as they are. Others pass through a packed copy. The
//! program's memory may be uninitialised, read-only or in use by a peer, so it never becomes a slice.

use std::sync::Arc;

use rankwise::raw::Span;

use crate::abi::*;
use crate::count::Count;
use crate::datatype::{Datatype, Shape};
use crate::error::{Error, Outcome};
use crate::handle::{Handle, Held};
use crate::pointer::{Array, memory};

/// An address from C. MPI requires that what a call describes there is valid until it is complete.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Buffer(usize);

impl Buffer {
    #[inline(always)]
    pub(crate) fn is_in_place(self) -> bool {
        self.0 == IN_PLACE
    }

    /// The address, unless it is null or stands for something else.
    #[inline(always)]
    pub(crate) fn plain_address(self) -> Option<usize> {
        (self.0 != 0 && self.0 != IN_PLACE).then_some(self.0)
    }

    /// The address, if `len` bytes can be there.
    #[inline(always)]
    pub(crate) fn address(self, len: usize) -> Outcome<usize> {
        let what = if self.is_in_place() { "MPI_IN_PLACE, which it can't be here" } else { "null" };
        ensure!(self.plain_address().is_some() || len == 0, ERR_BUFFER, "a buffer is {what}");
        Ok(self.0)
    }
}

#[inline(always)]
pub(crate) fn overlap(a: Span, b: Span) -> bool {
    a.ptr < b.ptr.wrapping_add(b.len) && b.ptr < a.ptr.wrapping_add(a.len)
}

pub(crate) fn zeroed(len: usize) -> Outcome<Vec<u8>> {
    bytemuck::try_zeroed_vec(len).map_err(|()| no_room(len))
}

fn no_room(len: usize) -> Error {
    Error::new(ERR_NO_MEM, format!("there are no {len} bytes to pack in"))
}

/// Bytes for `rankwise`.
pub(crate) enum Bytes {
    /// The program's own, by address and length.
    Lent(usize, usize),
    Copy(Vec<u8>),
}

impl Bytes {
    pub(crate) const NONE: Self = Self::Lent(0, 0);

    /// It stays valid if this is moved.
    #[inline(always)]
    pub(crate) fn span(&mut self) -> Span {
        match self {
            Self::Lent(address, len) => memory(*address, *len),
            Self::Copy(bytes) => Span { len: bytes.len(), ptr: bytes.as_mut_ptr() },
        }
    }

    #[inline(always)]
    pub(crate) fn into_copy(self) -> Option<Vec<u8>> {
        if let Self::Copy(bytes) = self { Some(bytes) } else { None }
    }
}

/// Some values in a program's memory.
pub(crate) trait Values {
    /// Their bytes when packed.
    fn len(&self) -> usize;
    /// Their address, if they lie end to end.
    fn run(&self) -> Option<usize>;
    /// # Safety
    /// `packed` is writable, and has their length.
    unsafe fn pack_to(&self, packed: Span);
    fn unpack(&self, packed: &[u8]);

    fn pack(&self, packed: &mut [u8]) {
        // SAFETY: it is borrowed, and cut to their length.
        unsafe { self.pack_to(Span::of_mut(&mut packed[..self.len()])) }
    }

    fn copied(&self) -> Outcome<Bytes> {
        let len = self.len();
        let mut copy = Vec::<u8>::new();
        copy.try_reserve_exact(len).map_err(|_| no_room(len))?;
        // SAFETY: it has the room, all of which packing writes.
        unsafe {
            self.pack_to(Span { ptr: copy.as_mut_ptr(), len });
            copy.set_len(len);
        }
        Ok(Bytes::Copy(copy))
    }

    #[inline(always)]
    fn contents(&self) -> Outcome<Bytes> {
        self.run().map_or_else(|| self.copied(), |address| Ok(Bytes::Lent(address, self.len())))
    }

    /// MPI forbids an input that overlaps its output, but programs have them, and `rankwise` must not.
    #[inline(always)]
    fn contents_apart_from(&self, output: Span) -> Outcome<Bytes> {
        let len = self.len();
        let run = self.run().filter(|&address| !overlap(memory(address, len), output));
        run.map_or_else(|| self.copied(), |address| Ok(Bytes::Lent(address, len)))
    }

    /// Where to receive them. A copy is then to be [unpacked](Self::unpack).
    #[inline(always)]
    fn room(&self) -> Outcome<Bytes> {
        let len = self.len();
        self.run().map_or_else(|| zeroed(len).map(Bytes::Copy), |it| Ok(Bytes::Lent(it, len)))
    }
}

/// Copies of a datatype, one after another.
#[derive(Clone)]
pub(crate) struct Data {
    pub(crate) address: usize,
    pub(crate) count: usize,
    datatype: Held<Datatype>,
}

impl Data {
    #[inline(always)]
    pub(crate) fn new(
        buffer: Buffer,
        count: impl Count,
        datatype: Handle<Datatype>,
    ) -> Outcome<Self> {
        let count = count.count()?;
        Self::of(buffer, count, datatype.committed_for(count)?)
    }

    #[inline(always)]
    pub(crate) fn of(buffer: Buffer, count: usize, datatype: Held<Datatype>) -> Outcome<Self> {
        Self::at(buffer, 0, count, datatype)
    }

    #[inline(always)]
    fn at(buffer: Buffer, offset: isize, count: usize, datatype: Held<Datatype>) -> Outcome<Self> {
        let len = count.saturating_mul(datatype.shape.size);
        ensure!(
            len <= isize::MAX as usize,
            ERR_COUNT,
            "a count of {count} is more than memory holds"
        );
        // From `MPI_BOTTOM`, which is null, a datatype may have absolute addresses.
        if buffer.0 != 0 || offset == 0 && datatype.shape.true_lower == 0 {
            buffer.address(len)?;
        }
        Ok(Self { address: buffer.0.wrapping_add_signed(offset), count, datatype })
    }

    #[inline(always)]
    pub(crate) fn shape(&self) -> &Arc<Shape> {
        &self.datatype.shape
    }

    /// Those from `start`, of which there are at least `count`.
    pub(crate) fn part(&self, start: usize, count: usize) -> Self {
        let address = self.address.wrapping_add(start.wrapping_mul(self.shape().extent as usize));
        Self { address, count, datatype: self.datatype.clone() }
    }

    pub(crate) fn split(&self, blocks: usize) -> Vec<Self> {
        let count = self.count / blocks.max(1);
        (0..blocks).map(|block| self.part(block * count, count)).collect()
    }

    /// The blocks of a `v` form, whose offsets are in extents.
    pub(crate) fn listed<C: Count>(
        buffer: Buffer,
        counts: Array<C>,
        offsets: Array<C>,
        datatype: Handle<Datatype>,
        blocks: usize,
    ) -> Outcome<Vec<Self>> {
        let is_used = counts.values(blocks)?.any(|count| count.into() != 0);
        let datatype = datatype.committed_for(is_used.into())?;
        let block = |(count, offset): (C, C)| {
            let offset = offset.offset().wrapping_mul(datatype.shape.extent);
            Self::at(buffer, offset, count.count()?, datatype.clone())
        };
        counts.values(blocks)?.zip(offsets.values(blocks)?).map(block).collect()
    }

    /// The blocks of a `w` form, whose offsets are in bytes.
    pub(crate) fn typed(
        buffer: Buffer,
        counts: Array<impl Count>,
        offsets: Array<impl Count>,
        types: Array<Handle<Datatype>>,
        blocks: usize,
    ) -> Outcome<Vec<Self>> {
        let counts = counts.first(blocks)?;
        let offsets = offsets.first(blocks)?;
        let types = types.first(blocks)?;
        let block = |index: usize| {
            let count = counts[index].count()?;
            Self::at(buffer, offsets[index].offset(), count, types[index].committed_for(count)?)
        };
        (0..blocks).map(block).collect()
    }

    pub(crate) fn none() -> Self {
        Self { address: 0, count: 0, datatype: Datatype::byte() }
    }
}

impl Values for Data {
    #[inline(always)]
    fn len(&self) -> usize {
        self.count * self.shape().size
    }

    #[inline(always)]
    fn run(&self) -> Option<usize> {
        let shape = self.shape();
        shape.is_dense(self.count).then(|| self.address.wrapping_add_signed(shape.true_lower))
    }

    unsafe fn pack_to(&self, packed: Span) {
        // SAFETY: see `Buffer`.
        unsafe { self.shape().pack(self.address, self.count, packed) }
    }

    fn unpack(&self, packed: &[u8]) {
        // SAFETY: see `Buffer`.
        unsafe { self.shape().unpack(self.address, self.count, Span::of(packed)) }
    }
}

/// One side of a collective call.
#[derive(Clone)]
pub(crate) enum Blocks {
    Even(Data),
    /// One for each rank.
    Listed(Vec<Data>),
}

impl Blocks {
    pub(crate) fn lengths(&self) -> Option<Vec<usize>> {
        if let Self::Listed(all) = self { Some(all.iter().map(Data::len).collect()) } else { None }
    }

    pub(crate) fn into_list(self, blocks: usize) -> Vec<Data> {
        match self {
            Self::Even(all) => all.split(blocks),
            Self::Listed(all) => all,
        }
    }

    fn all(&self) -> &[Data] {
        match self {
            Self::Even(all) => std::slice::from_ref(all),
            Self::Listed(all) => all,
        }
    }
}

impl Values for Blocks {
    #[inline(always)]
    fn len(&self) -> usize {
        match self {
            Self::Even(all) => all.len(),
            Self::Listed(all) => all.iter().map(Data::len).fold(0, usize::saturating_add),
        }
    }

    #[inline(always)]
    fn run(&self) -> Option<usize> {
        match self {
            Self::Even(all) => all.run(),
            Self::Listed(all) => joined_run(all),
        }
    }

    unsafe fn pack_to(&self, mut packed: Span) {
        for block in self.all() {
            // SAFETY: the blocks' lengths add up to its.
            unsafe { block.pack_to(Span { len: block.len(), ..packed }) };
            packed = packed.skip(block.len());
        }
    }

    fn unpack(&self, mut packed: &[u8]) {
        for block in self.all() {
            block.unpack(packed.split_off(..block.len()).expect("all blocks are there"));
        }
    }
}

fn joined_run(blocks: &[Data]) -> Option<usize> {
    let mut filled = blocks.iter().filter(|block| block.len() > 0).peekable();
    let start = filled.peek().map_or(Some(0), |first| first.run())?;
    let abuts = |end: usize, block: &Data| {
        block.run().filter(|&address| address == end).map(|_| end.wrapping_add(block.len()))
    };
    filled.try_fold(start, abuts).map(|_| start)
}
