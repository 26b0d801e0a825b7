//! Reads a peer's loan.

use std::sync::Arc;

use rankwise_platform::Span;
use rankwise_platform::verbs::Verb;

use super::queue::Queue;
use super::wire::{MOST_PIECES, Piece};
use crate::Rights;
use crate::channel::Target;
use crate::memory::{Hold, Registry};

pub(super) struct Reader {
    /// The loan's list, copied out of the slot that its bytes may be read into.
    pieces: Vec<Piece>,
    /// Where the bytes go, each span with its key.
    targets: Vec<(Span, u32)>,
    holds: Vec<Hold>,
    /// The number of the last read, once they have been started.
    last_read: Option<u64>,
}

impl Reader {
    pub(super) fn new() -> Self {
        Self {
            pieces: Vec::with_capacity(MOST_PIECES),
            targets: Vec::with_capacity(MOST_PIECES),
            holds: Vec::with_capacity(MOST_PIECES),
            last_read: None,
        }
    }

    /// Takes a loan's list, and returns the length of the loan.
    ///
    /// # Safety
    /// `list` is readable for `count` pieces.
    pub(super) unsafe fn take_list(&mut self, list: *const Piece, count: usize) -> usize {
        // SAFETY: the caller vouches for the list.
        self.pieces.extend((0..count).map(|index| unsafe { list.add(index).read_unaligned() }));
        self.pieces.iter().map(|piece| piece.len as usize).sum()
    }

    /// Whether the loan is to go straight to the caller's memory.
    pub(super) fn is_aimed_at_caller(&self) -> bool {
        !self.holds.is_empty()
    }

    /// Aims the loan at `spans`, if they are few and registered and it has no aim yet.
    pub(super) fn aim_at_caller(&mut self, spans: &[Span], registry: &Arc<Registry>) {
        if !self.targets.is_empty() || spans.len() > MOST_PIECES {
            return;
        }
        for &span in spans.iter().filter(|span| span.len > 0) {
            let Some(hold) = registry.find(span, Rights::Local) else {
                self.targets.clear();
                return self.holds.clear();
            };
            self.targets.push((span, hold.keys.local));
            self.holds.push(hold);
        }
    }

    /// Aims the loan at its slot, if it has no aim yet.
    pub(super) fn aim_at_slot(&mut self, slot: Span, key: u32) {
        if self.targets.is_empty() {
            self.targets.push((slot, key));
        }
    }

    /// Starts the reads, the first time, and gives the number of the last.
    ///
    /// # Safety
    /// What the loan is aimed at has its length. That stays writable and unused until that
    /// read is complete or the queue is dropped.
    pub(super) unsafe fn start(&mut self, queue: &mut Queue) -> u64 {
        *self.last_read.get_or_insert_with(|| {
            let mut targets = self.targets.iter().copied();
            let (mut target, mut key) = (Span::EMPTY, 0);
            for piece in &self.pieces {
                let mut at = Target { address: piece.address, key: piece.key };
                let mut left = piece.len as usize;
                while left > 0 {
                    if target.len == 0 {
                        (target, key) = targets.next().expect("the targets hold the loan");
                    }
                    let len = left.min(target.len);
                    // SAFETY: the caller vouches for the target, and it is registered.
                    unsafe { queue.add(Verb::Read, Span { len, ..target }, key, at) };
                    (target, at, left) = (target.skip(len), at.skip(len), left - len);
                }
            }
            queue.latest()
        })
    }

    /// Forgets the loan. No read may be under way.
    pub(super) fn clear(&mut self) {
        self.pieces.clear();
        self.targets.clear();
        self.holds.clear();
        self.last_read = None;
    }
}
