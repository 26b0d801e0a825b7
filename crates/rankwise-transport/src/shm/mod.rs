//! Channels through shared memory.
//!
//! Each end of a channel makes the ring that it writes, and sends it over the link's local socket.
//! After that the socket only tells, by closing, that the peer has gone. A message travels in one
//! of four ways, which the sender picks:
//!
//! | Way | When | Copies |
//! |---|---|---|
//! | in its cell | up to 2 KiB; 32 bytes share the flag's cache line | 1, and read in place |
//! | in a slot | otherwise | 1, and read in place |
//! | as a loan of the shared heap | it lies in a [`SharedBuffer`](crate::SharedBuffer) | 0 |
//! | as a loan of private memory | it is large, single copy is on, and the peer may `process_vm_readv` | 1 |

mod channel;
mod distance;
mod link;
mod memory;
mod ring;
mod sync;

pub(crate) use channel::ShmChannel;
pub(crate) use link::Link;
pub(crate) use ring::INLINE;
