//! A program's operator as a function on bytes, and the routine that runs it.

use std::hash::{BuildHasher, Hash};
use std::sync::Arc;
use std::{fmt, ptr};

use rustc_hash::FxBuildHasher;

use crate::fold::Operands;

/// Elements pass through buffers of this size on the stack.
const BLOCK: usize = 4096;
pub(crate) const MAX_ELEMENT_SIZE: usize = BLOCK / 4;

#[repr(align(64))]
struct Block([u8; BLOCK]);

type Combine = dyn Fn(&[u8], &mut [u8]) + Send + Sync;

/// A [`UserOp`](crate::UserOp) with its type erased.
#[derive(Clone)]
pub struct Combiner {
    pub(crate) size: usize,
    pub(crate) commutes: bool,
    pub(crate) identity: u64,
    /// Replaces each element on the right with the combination of that on the left and itself.
    pub(crate) combine: Arc<Combine>,
}

impl Combiner {
    /// Whether its operands may be swapped.
    pub fn commutes(&self) -> bool {
        self.commutes
    }

    /// A hash that is the same in each process which defines this operator.
    pub fn identity(&self) -> u64 {
        FxBuildHasher.hash_one((self.size, self.identity))
    }

    pub(crate) fn rename(this: &mut Arc<Self>, name: impl Hash) {
        Arc::make_mut(this).identity = FxBuildHasher.hash_one(name);
    }
}

impl fmt::Debug for Combiner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Combiner({} bytes, commutes: {})", self.size, self.commutes)
    }
}

/// The [`Routine`](crate::fold::Routine) of every user's operator. The operator sees only copies,
/// since a peer may be changing a source that it has withdrawn.
pub(crate) unsafe fn fold(operands: &Operands, mut at: usize, end: usize) {
    // SAFETY: the caller of `Kernel::run` vouches that the combiner is alive.
    let combiner = unsafe { &*ptr::with_exposed_provenance::<Combiner>(operands.scalars.combiner) };
    let size = combiner.size;
    let mut blocks = [Block([0; BLOCK]), Block([0; BLOCK])];
    let [mut total, mut next] = blocks.each_mut().map(|block| &mut block.0);
    while at < end {
        let count = (end - at).min(BLOCK / size);
        let offset = at * size;
        let len = count * size;
        // SAFETY: the block lies within each operand.
        unsafe {
            operands.first.ptr.add(offset).copy_to_nonoverlapping(total.as_mut_ptr(), len);
            for source in operands.rest {
                source.ptr.add(offset).copy_to_nonoverlapping(next.as_mut_ptr(), len);
                (combiner.combine)(&total[..len], &mut next[..len]);
                std::mem::swap(&mut total, &mut next);
            }
            operands
                .destinations
                .iter()
                .for_each(|to| to.ptr.add(offset).copy_from(total.as_ptr(), len));
        }
        at += count;
    }
}
