//! Puts and gets as plain RDMA writes and reads.

use rankwise_platform::Span;
use rankwise_platform::verbs::Verb;

use super::channel::RdmaChannel;
use super::port::Pinned;
use crate::channel::{Access, Direct, Direction, Target};
use crate::memory::Hold;
use crate::{Result, Rights};

/// The accesses under way on a channel.
pub(super) struct Accesses {
    /// Stands in for memory that isn't registered. It is made on first use, and filled from its
    /// start until all that it holds is complete.
    bounce: Option<Pinned>,
    bounce_size: usize,
    bounced: usize,
    /// The gets in it: where each lies, and where it is to go.
    to_deliver: Vec<(Span, Span)>,
    holds: Vec<Hold>,
    /// The number of the last request that the caller's memory depends on.
    last_lent: u64,
    last_started: u64,
}

impl Accesses {
    pub(super) fn new(bounce_size: usize) -> Self {
        let (to_deliver, holds) = Default::default();
        Self {
            bounce: None,
            bounce_size,
            bounced: 0,
            to_deliver,
            holds,
            last_lent: 0,
            last_started: 0,
        }
    }
}

impl RdmaChannel {
    /// Waits for request `number`, which is the latest get or later, and ends the gets.
    fn complete(&mut self, number: u64) -> Result<bool> {
        if !self.await_completion(number)? {
            return Ok(false);
        }
        for (from, to) in self.accesses.to_deliver.drain(..) {
            // SAFETY: the read has filled the one, and the caller of `start` vouches for the other.
            unsafe { from.scatter(&[to]) };
        }
        self.accesses.holds.clear();
        Ok(true)
    }

    /// Up to `len` bytes of the bounce buffer, and their key.
    fn bounce(&mut self, len: usize) -> Result<Option<(Span, u32)>> {
        if self.accesses.bounced == self.accesses.bounce_size {
            if !self.complete(self.accesses.last_started)? {
                return Ok(None);
            }
            self.accesses.bounced = 0;
        }
        let Accesses { bounce, bounce_size, bounced, .. } = &mut self.accesses;
        let bounce = match bounce {
            Some(bounce) => bounce,
            None => bounce.insert(self.connection.port.alloc(*bounce_size, Rights::Local)?),
        };
        let room = bounce.span(*bounced, len.min(*bounce_size - *bounced));
        *bounced += room.len;
        self.connection.port.count(|counters| counters.bytes_copied += room.len as u64);
        Ok(Some((room, bounce.keys().local)))
    }
}

impl Direct for RdmaChannel {
    unsafe fn start(&mut self, access: Access, region: Target) -> Result<usize> {
        let Access { direction, local, offset } = access;
        let puts = direction == Direction::Put;
        let (bytes, key, must_complete) = if puts && self.connection.queue()?.inlines(local.len) {
            (local, 0, false)
        } else if let Some(hold) = self.registry.find(local, Rights::Local) {
            let key = hold.keys.local;
            self.accesses.holds.push(hold);
            (local, key, true)
        } else {
            let Some((room, key)) = self.bounce(local.len)? else { return Ok(0) };
            if puts {
                // SAFETY: the room is free, and the caller vouches for the bytes.
                unsafe { local.scatter(&[room]) };
            } else {
                self.accesses.to_deliver.push((room, local));
            }
            (room, key, !puts)
        };
        let queue = self.connection.queue()?;
        // SAFETY: the bytes are registered or inline, and `settle` waits for the caller's.
        unsafe {
            queue.add(if puts { Verb::Write } else { Verb::Read }, bytes, key, region.skip(offset))
        };
        self.accesses.last_started = queue.latest();
        if must_complete {
            self.accesses.last_lent = queue.latest();
        }
        Ok(bytes.len)
    }

    fn settle(&mut self) -> Result<bool> {
        Ok(self.complete(self.accesses.last_lent)?
            && (!self.connection.is_backlogged() || self.not_yet()?))
    }
}
