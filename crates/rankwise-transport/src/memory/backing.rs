use std::any::Any;
use std::sync::Arc;

use bytemuck::Pod;
use parking_lot::RwLock;
use rankwise_platform::Span;

use super::heap::{Allocation, GRAIN, Heap};
use crate::error::{Error, Result};

/// Memory that can be registered, and what keeps it alive.
pub(super) struct Backing {
    pub(super) span: Span,
    pub(super) owner: Owner,
    /// False once a scope has taken its memory back. Each copy holds this for reading.
    pub(super) alive: RwLock<bool>,
}

pub(super) enum Owner {
    /// The caller of a closure, who revokes it afterwards.
    Scope,
    /// Someone who keeps it until no peer uses it. So peers on the host may reach it by its address.
    Foreign {
        is_pinned: bool,
    },
    Heap(Allocation),
    Vec(Box<dyn Any + Send + Sync>),
}

// SAFETY: the span is only an address, and each use of its bytes takes `unsafe`.
unsafe impl Sync for Backing {}

impl Backing {
    pub(super) fn lent(span: Span) -> Self {
        Self::new(span, Owner::Scope)
    }

    /// Room for `len` zeroed elements.
    pub(super) fn in_heap<T>(heap: &Arc<Heap>, len: usize) -> Result<Self> {
        const { assert!(align_of::<T>() <= GRAIN) };
        let bytes = len.saturating_mul(size_of::<T>());
        let allocation = heap.allocate(bytes).map_err(Error::system("allocate shared memory"))?;
        Ok(Self::new(Span { ptr: allocation.ptr(), len: bytes }, Owner::Heap(allocation)))
    }

    pub(super) fn of_vec<T: Pod + Send + Sync>(mut elements: Vec<T>) -> Self {
        // Unlike a slice's, a vector's pointer stays valid when the vector moves.
        let span = Span { ptr: elements.as_mut_ptr().cast(), len: size_of_val(&elements[..]) };
        Self::new(span, Owner::Vec(Box::new(elements)))
    }

    pub(super) fn new(span: Span, owner: Owner) -> Self {
        Self { span, owner, alive: RwLock::new(true) }
    }

    /// Whether a NIC is to know it, if there is one.
    pub(super) fn is_pinned(&self) -> bool {
        !matches!(self.owner, Owner::Foreign { is_pinned: false })
    }

    pub(super) fn is_foreign(&self) -> bool {
        matches!(self.owner, Owner::Foreign { .. })
    }

    pub(super) fn allocation(&self) -> Option<&Allocation> {
        match &self.owner {
            Owner::Heap(allocation) => Some(allocation),
            Owner::Scope | Owner::Foreign { .. } | Owner::Vec(_) => None,
        }
    }
}
