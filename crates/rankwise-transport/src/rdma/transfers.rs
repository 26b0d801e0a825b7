//! The reads and plain writes that are under way: of loans, gets and puts.

use std::collections::VecDeque;

use rankwise_platform::Span;
use rankwise_platform::verbs::Verb;
use smallvec::SmallVec;

use super::layout::{FEW, Memory, Piece, STAGING, Units};
use super::work_queue::{DEPTHS, WorkQueue};
use crate::direct::{Access, Direction, Target};
use crate::memory::Hold;
use crate::wire::Room;

/// All lanes' frames wait behind puts and gets, so these take turns in chunks of this many bytes.
const CHUNK: usize = 4 << 20;

pub(super) struct Transfer {
    /// The number of its last request.
    request: u64,
    pub(super) lane: u32,
    pub(super) purpose: Purpose,
    /// Where it lies in the outbox, if the memory that it is for isn't registered.
    pub(super) staging: Option<Room>,
    /// On the caller's memory that the NIC uses until the completion.
    holds: SmallVec<[Hold; FEW]>,
    pub(super) len: usize,
}

#[derive(Clone, Copy)]
pub(super) enum Purpose {
    /// It reads the loan of this number.
    Loan(u64),
    Get {
        to: Span,
    },
    /// It was queued before the frame numbered `before`, whose arrival shows its own.
    Put {
        before: u64,
    },
}

impl Transfer {
    pub(super) fn is_in_callers_memory(&self) -> bool {
        !self.holds.is_empty()
    }

    /// Whether its lane waits for its completion.
    pub(super) fn is_awaited(&self) -> bool {
        self.is_in_callers_memory() || matches!(self.purpose, Purpose::Get { .. })
    }
}

/// Local memory that the NIC can use.
pub(super) struct Local {
    /// Each with its key.
    pub(super) spans: SmallVec<[(Span, u32); FEW]>,
    pub(super) holds: SmallVec<[Hold; FEW]>,
    staging: Option<Room>,
}

impl Local {
    pub(super) fn new() -> Self {
        Self { spans: SmallVec::new(), holds: SmallVec::new(), staging: None }
    }

    pub(super) fn of(span: Span, key: u32) -> Self {
        let mut local = Self::new();
        local.spans.push((span, key));
        local
    }
}

pub(super) struct Transfers {
    /// In the order of their requests.
    under_way: VecDeque<Transfer>,
    bytes: usize,
    staging: Units,
    /// The lanes that have been told to ask again, and that any completion may help.
    pub(super) stalled: Vec<u32>,
}

impl Transfers {
    /// With room for a few lanes' loans, so that a warm call allocates nothing however its timing falls.
    pub(super) fn new() -> Self {
        let under_way = VecDeque::with_capacity(16);
        Self { under_way, bytes: 0, staging: Units::default(), stalled: Vec::with_capacity(16) }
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

    /// Room for `len` bytes, which are no more than a slot.
    pub(super) fn stage(
        &mut self,
        lane: u32,
        len: usize,
        queue: &mut WorkQueue,
        memory: &Memory,
    ) -> Option<Local> {
        let Some(room) = self.staging.take(memory.area.units(len), STAGING) else {
            self.await_all(lane, queue);
            return None;
        };
        queue.port().count_copy(len);
        let local = Local::of(memory.outgoing(room, len), memory.outbox.keys().local);
        Some(Local { staging: Some(room), ..local })
    }

    fn add(&mut self, lane: u32, purpose: Purpose, local: Local, queue: &WorkQueue) {
        let Local { spans, holds, staging } = local;
        let len = spans.iter().map(|(span, _)| span.len).sum();
        self.bytes += len;
        let request = queue.latest();
        self.under_way.push_back(Transfer { request, lane, purpose, staging, holds, len });
    }

    /// Reads the `pieces` of loan `number`.
    ///
    /// # Safety
    /// `local` has their length, and stays writable and unused until the transfer is taken.
    pub(super) unsafe fn read_loan(
        &mut self,
        lane: u32,
        number: u64,
        pieces: &[Piece],
        local: Local,
        queue: &mut WorkQueue,
    ) {
        let mut targets = local.spans.iter().copied();
        let mut target = (Span::EMPTY, 0);
        for piece in pieces {
            let mut from = Target { address: piece.address, key: piece.key };
            let mut left = piece.len as usize;
            while left > 0 {
                if target.0.len == 0 {
                    target = targets.next().expect("the targets hold the loan");
                }
                let (span, key) = target;
                let len = left.min(span.len);
                // SAFETY: the caller vouches for the target, and it is registered.
                unsafe { queue.add(Verb::Read, Span { len, ..span }, key, from) };
                target.0 = span.skip(len);
                from = from.skip(len);
                left -= len;
            }
        }
        queue.has_completed(queue.latest());
        self.add(lane, Purpose::Loan(number), local, queue);
    }

    /// Takes as much of `access` as there is room for, and returns how many bytes. `hold` is on its
    /// local bytes if they are registered, and `before` is the number of the next frame.
    ///
    /// # Safety
    /// As for [`Direct::start`](crate::direct::Direct::start).
    #[expect(clippy::too_many_arguments)]
    pub(super) unsafe fn start(
        &mut self,
        lane: u32,
        access: Access,
        region: Target,
        hold: Option<Hold>,
        before: u64,
        queue: &mut WorkQueue,
        memory: &Memory,
    ) -> usize {
        if self.bytes >= 2 * CHUNK || queue.backlog() >= DEPTHS.sends as usize {
            self.await_all(lane, queue);
            return 0;
        }
        let puts = access.direction == Direction::Put;
        let mut bytes = access.local;
        let local = if puts && queue.inlines(bytes.len) {
            Local::of(bytes, 0)
        } else if let Some(hold) = hold {
            bytes.len = bytes.len.min(CHUNK);
            let mut local = Local::of(bytes, hold.keys.local);
            local.holds.push(hold);
            local
        } else {
            bytes.len = bytes.len.min(memory.area.slot_size / 2);
            let Some(local) = self.stage(lane, bytes.len, queue, memory) else { return 0 };
            if puts {
                // SAFETY: the room is free, and the caller vouches for the bytes.
                unsafe { bytes.scatter(&[local.spans[0].0]) };
            }
            local
        };
        let (span, key) = local.spans[0];
        let verb = if puts { Verb::Write } else { Verb::Read };
        // SAFETY: the bytes are registered or inline, and `is_settled` waits for the caller's.
        unsafe { queue.add(verb, span, key, region.skip(access.offset)) };
        if bytes.len < access.local.len {
            // Its completion makes room for the chunk after the next.
            queue.has_completed(queue.latest());
        }
        let purpose = if puts { Purpose::Put { before } } else { Purpose::Get { to: bytes } };
        self.add(lane, purpose, local, queue);
        bytes.len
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

    /// The oldest one, if its requests are among the first `completed`. Its staging is good until the
    /// next is [staged](Self::stage).
    pub(super) fn take(&mut self, completed: u64) -> Option<Transfer> {
        let transfer = self.under_way.pop_front_if(|it| it.request <= completed)?;
        self.bytes -= transfer.len;
        if let Some(room) = transfer.staging {
            self.staging.give(room);
        }
        Some(transfer)
    }
}
