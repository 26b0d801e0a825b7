//! What a caller asks for, and what it learns.

use std::marker::PhantomData;

use rankwise_transport::Span;

use crate::error::Overflow;

/// A send or a receive, with its buffer.
#[derive(Debug)]
pub struct Message<'a> {
    pub(crate) kind: Kind,
    pub(crate) bytes: Span,
    buffer: PhantomData<&'a mut [u8]>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Kind {
    Send { to: usize, tag: u64, is_synchronous: bool },
    Receive { filter: Filter, excess: Excess },
}

/// What a receive does with a message that is too long for it. That is an error in any case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Excess {
    /// The message stays to be received.
    Leave,
    /// It is dropped, and its send succeeds.
    Drop,
    /// It is dropped, and its send fails unless that has returned already.
    Reject,
}

impl<'a> Message<'a> {
    /// A send to a rank, which may be this one. It returns early if it is small.
    #[inline]
    pub fn send(bytes: &'a [u8], to: usize, tag: u64) -> Self {
        // SAFETY: the bytes are borrowed.
        unsafe { Self::send_raw(Span::of(bytes), to, tag) }
    }

    /// A receive into the start of `bytes`, which leaves a message that is too long.
    #[inline]
    pub fn receive(bytes: &'a mut [u8], filter: Filter) -> Self {
        // SAFETY: the bytes are borrowed.
        unsafe { Self::receive_raw(Span::of_mut(bytes), filter) }
    }

    /// As [`send`](Self::send).
    ///
    /// # Safety
    /// The bytes are readable and unchanged for `'a`.
    #[inline]
    pub unsafe fn send_raw(bytes: Span, to: usize, tag: u64) -> Self {
        Self { kind: Kind::Send { to, tag, is_synchronous: false }, bytes, buffer: PhantomData }
    }

    /// As [`receive`](Self::receive).
    ///
    /// # Safety
    /// The bytes are writable and otherwise unused for `'a`.
    #[inline]
    pub unsafe fn receive_raw(bytes: Span, filter: Filter) -> Self {
        Self { kind: Kind::Receive { filter, excess: Excess::Leave }, bytes, buffer: PhantomData }
    }

    /// Has a send wait for its receive, however small it is.
    #[inline]
    pub fn make_synchronous(&mut self) {
        if let Kind::Send { is_synchronous, .. } = &mut self.kind {
            *is_synchronous = true;
        }
    }

    /// Sets what a receive does, if it would leave a message that is too long.
    #[inline]
    pub fn instead_of_leaving(&mut self, choice: Excess) {
        if let Kind::Receive { excess: excess @ Excess::Leave, .. } = &mut self.kind {
            *excess = choice;
        }
    }

    /// Whether it is a receive.
    #[inline]
    pub fn is_receive(&self) -> bool {
        matches!(self.kind, Kind::Receive { .. })
    }

    /// The rank at the other end and the tag, as far as it names them.
    #[inline]
    pub fn address(&self) -> Filter {
        match self.kind {
            Kind::Send { to, tag, .. } => Filter { source: Some(to), tag: Some(tag) },
            Kind::Receive { filter, .. } => filter,
        }
    }

    /// Its buffer.
    #[inline]
    pub fn buffer(&self) -> Span {
        self.bytes
    }
}

/// Which messages a receive or a probe takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Filter {
    /// The sender, or any.
    pub source: Option<usize>,
    /// The tag, or any that fits in 32 bits. The larger ones are for a library's own messages.
    pub tag: Option<u64>,
}

impl Filter {
    /// Any source and any tag.
    pub const ANY: Self = Self { source: None, tag: None };

    #[inline]
    pub(crate) fn passes(self, status: &Status) -> bool {
        self.source.is_none_or(|source| source == status.source)
            && self.tag.map_or(status.has_public_tag(), |tag| tag == status.tag)
    }
}

/// What is known of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status {
    pub(crate) source: usize,
    pub(crate) tag: u64,
    pub(crate) bytes: usize,
}

impl Status {
    /// The rank that sent it.
    pub fn source(&self) -> usize {
        self.source
    }

    /// Its tag.
    pub fn tag(&self) -> u32 {
        self.tag as u32
    }

    /// How many whole elements of `T` it has.
    pub fn count<T>(&self) -> usize {
        self.bytes.checked_div(size_of::<T>()).unwrap_or(0)
    }

    #[inline]
    pub(crate) fn has_public_tag(&self) -> bool {
        self.tag <= u32::MAX.into()
    }

    pub(crate) fn overflow(self, peer: usize, room: usize) -> Overflow {
        Overflow { peer, tag: self.tag(), len: self.bytes, room }
    }
}

/// A message, with its place among all that have come to this rank.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Arrival {
    pub(crate) number: u64,
    pub(crate) status: Status,
}
