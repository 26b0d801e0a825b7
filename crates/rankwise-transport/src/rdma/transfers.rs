//! The puts and gets that are under way.

use std::collections::VecDeque;

use rankwise_platform::Span;
use rankwise_platform::verbs::Verb;

use super::budget::Need;
use super::layout::Memory;
use super::slabs::{Reserve, Slab};
use super::work_queue::{DEPTHS, WorkQueue};
use crate::direct::{Access, Direction, Target};
use crate::error::Result;
use crate::memory::Hold;

/// All lanes' frames wait behind puts and gets, so these take turns in chunks of this many bytes.
const CHUNK: usize = 4 << 20;
/// The slabs that a link's may take.
const MOST_STAGED: usize = 8;

pub(super) struct Transfer {
    /// The number of its last request.
    request: u64,
    pub(super) lane: u32,
    pub(super) purpose: Purpose,
    pub(super) local: Local,
    len: usize,
}

#[derive(Clone, Copy)]
pub(super) enum Purpose {
    Get {
        to: Span,
    },
    /// It was queued before the frame numbered `before`, whose arrival shows its own.
    Put {
        before: u64,
    },
}

/// What the NIC uses until the completion.
pub(super) enum Local {
    /// The bytes are in the request.
    Inline,
    Callers(#[expect(dead_code)] Hold),
    /// It stands in for memory that isn't registered.
    Staged(Slab),
}

impl Transfer {
    /// Whether its lane waits for its completion.
    fn is_awaited(&self) -> bool {
        matches!(self.local, Local::Callers(_)) || matches!(self.purpose, Purpose::Get { .. })
    }
}

/// Who makes an access, and when.
pub(super) struct Origin {
    pub(super) peer: usize,
    pub(super) lane: u32,
    /// On the local bytes, if they are registered.
    pub(super) hold: Option<Hold>,
    /// The number of the next frame.
    pub(super) before: u64,
}

pub(super) struct Transfers {
    /// In the order of their requests.
    under_way: VecDeque<Transfer>,
    bytes: usize,
    staged: usize,
    /// The lanes that have been told to ask again, and that any completion may help.
    pub(super) stalled: Vec<u32>,
}

impl Transfers {
    /// With room for a few, so that a warm call allocates nothing however its timing falls.
    pub(super) fn new() -> Self {
        let under_way = VecDeque::with_capacity(16);
        Self { under_way, bytes: 0, staged: 0, stalled: Vec::with_capacity(16) }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.under_way.is_empty()
    }

    pub(super) fn stall(&mut self, lane: u32) {
        if !self.stalled.contains(&lane) {
            self.stalled.push(lane);
        }
    }

    /// Has a completion come that frees all that is under way, and wake the lane.
    fn await_all(&mut self, lane: u32, queue: &mut WorkQueue) {
        queue.has_completed(self.under_way.back().map_or(0, |last| last.request));
        self.stall(lane);
    }

    /// Takes as much of `access` as there is room for, and returns how many bytes.
    ///
    /// # Safety
    /// As for [`Direct::start`](crate::direct::Direct::start).
    pub(super) unsafe fn start(
        &mut self,
        Origin { peer, lane, hold, before }: Origin,
        access: Access,
        region: Target,
        queue: &mut WorkQueue,
        memory: &Memory,
    ) -> Result<usize> {
        if self.bytes >= 2 * CHUNK || queue.backlog() >= DEPTHS.sends as usize {
            self.await_all(lane, queue);
            return Ok(0);
        }
        let puts = access.direction == Direction::Put;
        let port = queue.port();
        let registered = |hold: Hold| Some((port.keys_of((&hold).into(), Need::Firm)?, hold));
        let mut bytes = access.local;
        let (span, key, local) = if puts && queue.inlines(bytes.len) {
            (bytes, 0, Local::Inline)
        } else if let Some((keys, hold)) = hold.and_then(registered) {
            bytes.len = bytes.len.min(CHUNK);
            (bytes, keys.local, Local::Callers(hold))
        } else {
            bytes.len = bytes.len.min(memory.slot_size / 2);
            let slab = || memory.slab(bytes.len, port, Reserve::Staging);
            let Some(slab) = (self.staged < MOST_STAGED).then(slab).flatten() else {
                self.await_all(lane, queue);
                return Ok(0);
            };
            let keys = port.keys_for_link(slab.pin, peer)?;
            if puts {
                // SAFETY: the slab is ours, and the caller vouches for the bytes.
                unsafe { bytes.scatter(&[slab.span]) };
            }
            port.count_copy(bytes.len);
            self.staged += 1;
            (slab.span, keys.local, Local::Staged(slab))
        };
        let verb = if puts { Verb::Write } else { Verb::Read };
        // SAFETY: the bytes are registered or inline, and `is_settled` waits for the caller's.
        unsafe { queue.add(verb, span, key, region.skip(access.offset)) };
        // Its completion gives the slab back, or makes room for the chunk after the next.
        if matches!(local, Local::Staged(_)) || bytes.len < access.local.len {
            queue.has_completed(queue.latest());
        }
        let purpose = if puts { Purpose::Put { before } } else { Purpose::Get { to: bytes } };
        let len = bytes.len;
        self.bytes += len;
        self.under_way.push_back(Transfer { request: queue.latest(), lane, purpose, local, len });
        Ok(len)
    }

    /// Whether nothing more is done with the memory of `lane`'s caller, once the queue is posted. If
    /// not, a completion will come and wake the lane.
    pub(super) fn is_settled(&mut self, lane: u32, queue: &mut WorkQueue) -> bool {
        let mut is_settled = true;
        for transfer in self.under_way.iter().filter(|transfer| transfer.lane == lane) {
            if transfer.is_awaited() {
                queue.has_completed(transfer.request);
                is_settled = false;
            } else if !queue.has_place_for(transfer.request) {
                is_settled = false;
            }
        }
        if !is_settled {
            self.stall(lane);
        }
        is_settled
    }

    /// The oldest one, if its requests are among the first `completed`.
    pub(super) fn take(&mut self, completed: u64) -> Option<Transfer> {
        let transfer = self.under_way.pop_front_if(|it| it.request <= completed)?;
        self.bytes -= transfer.len;
        self.staged -= usize::from(matches!(transfer.local, Local::Staged(_)));
        Some(transfer)
    }
}
