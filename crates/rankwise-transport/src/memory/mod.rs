//! Memory that peers and NICs may reach.
//!
//! | Term | What it is |
//! |---|---|
//! | backing | The memory itself: a vector, a part of the shared heap, or a slice lent to a scope |
//! | registration | A range of a backing with its rights, its count and, with a NIC, its keys |
//! | hold | One in that count: a handle, or an operation in flight |
//! | claim | The range that a [`Region`] stands for, with a hold. Peers' imports share it |

mod backing;
mod buffer;
mod claim;
mod copy;
mod exports;
mod heap;
mod region;
mod registry;
#[cfg(test)]
mod tests;

use std::fmt;

pub use buffer::SharedBuffer;
pub(crate) use claim::Claim;
pub(crate) use copy::copy_racy;
pub use exports::Descriptor;
pub(crate) use exports::{Import, Refusal};
pub(crate) use heap::Heap;
pub use region::Region;
pub(crate) use region::locate;
pub(crate) use registry::{Hold, Registry};

/// What peers may do to registered memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rights {
    /// Nothing. The NIC may still read and write it on this rank's behalf.
    Local,
    /// Get from it.
    Read,
    /// Put into it.
    Write,
    /// Both.
    ReadWrite,
}

impl Rights {
    pub(crate) const ALL: [Self; 4] = [Self::Local, Self::Read, Self::Write, Self::ReadWrite];

    /// Whether these include all of `wanted`.
    pub(crate) fn allow(self, wanted: Self) -> bool {
        self == wanted || self == Self::ReadWrite || wanted == Self::Local
    }
}

impl fmt::Display for Rights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Local => "nothing",
            Self::Read => "gets",
            Self::Write => "puts",
            Self::ReadWrite => "gets and puts",
        })
    }
}
