//! The words that each rank of a window keeps for the others: two locks, and where its attachments
//! are listed.
//!
//! A lock is a ticket lock for readers and writers. One word counts those that have asked, and one
//! those that are done, each with writers in its upper half. So all take their turns in order.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;

use rankwise::raw::Span;
use rankwise::raw::window::{self, Combine, Memory, Update};
use rankwise::{Communicator, DataType, Op, Reduction, Window};

use crate::error::Outcome;

/// By where its words begin: the two counts, and the rank that took it last.
#[derive(Clone, Copy)]
pub(super) enum Lock {
    OfData = 0,
    OfList = 3,
}

const DONE: usize = 1;
const HOLDER: usize = 2;
/// The address of the list, and its length.
const LIST: usize = 6;
const WORDS: usize = 8;

pub(super) struct Control {
    words: Window<u64>,
    rank: usize,
    sum: Combine,
}

fn ticket(is_exclusive: bool) -> u64 {
    if is_exclusive { 1 << 32 } else { 1 }
}

impl Control {
    pub(super) fn open(link: &Communicator) -> Outcome<Self> {
        // SAFETY: none of the memory is ours.
        let words = unsafe { window::open(link, Memory::Allocated(WORDS * size_of::<u64>()))? };
        // By halves, so that the readers' count wraps and doesn't carry.
        let sum = Combine::new(Reduction::BuiltIn(DataType::U32, Op::Sum)).expect("integers add");
        Ok(Self { words, rank: link.rank(), sum })
    }

    pub(super) fn close(self, link: &Communicator) -> Outcome {
        Ok(window::close(self.words, link)?)
    }

    pub(super) fn lock(&self, rank: usize, lock: Lock, is_exclusive: bool) -> Outcome {
        let first = lock as usize;
        let mut found = [0; 2];
        self.add(rank, first, [ticket(is_exclusive), 0], Some(&mut found))?;
        let [asked, done] = found;
        let is_due =
            |done: u64| if is_exclusive { done == asked } else { done >> 32 == asked >> 32 };
        if !is_due(done) {
            let cause = |seen: &[u64]| {
                format!("the lock of rank {rank} in a window, which rank {} took last", seen[1])
            };
            window::wait_for(
                &self.words,
                rank,
                first + DONE,
                &mut found,
                |it| is_due(it[0]),
                cause,
            )?;
            // The holder's stores come before this rank's loads.
            fence(SeqCst);
        }
        Ok(self.words.put(rank, first + HOLDER, &[self.rank as u64])?)
    }

    /// What was done under it has been flushed.
    pub(super) fn unlock(&self, rank: usize, lock: Lock, is_exclusive: bool) -> Outcome {
        self.add(rank, lock as usize, [0, ticket(is_exclusive)], None)
    }

    /// Adds to both counts of a lock at once.
    #[inline(always)]
    fn add(
        &self,
        rank: usize,
        first: usize,
        terms: [u64; 2],
        before: Option<&mut [u64; 2]>,
    ) -> Outcome {
        let both = first * size_of::<u64>()..(first + 2) * size_of::<u64>();
        let before = before.map(|it| Span::of_mut(it));
        // SAFETY: both are borrowed, and as long as the range. No one puts there.
        unsafe {
            window::update(
                &self.words,
                rank,
                &[both],
                Update::Combine(&self.sum),
                Span::of(&terms),
                before,
            )
        }
        .map_err(Into::into)
    }

    pub(super) fn publish_list(&self, address: usize, len: usize) -> Outcome {
        Ok(self.words.write(LIST, &[address as u64, len as u64])?)
    }

    pub(super) fn list_of(&self, rank: usize) -> Outcome<[usize; 2]> {
        let mut list = [0; 2];
        self.words.get(rank, LIST, &mut list)?;
        Ok(list.map(|word| word as usize))
    }
}
