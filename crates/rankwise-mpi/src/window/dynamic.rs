//! Dynamic windows. One covers each rank's whole address space, so attaching only allows accesses.
//!
//! An origin keeps a copy of each target's list, and reads that anew when it lacks an address.

use parking_lot::Mutex;
use rankwise::raw::Span;
use rankwise::raw::window::{self, Access, Direction};

use super::Win;
use super::control::Lock;
use crate::abi::*;
use crate::error::{Error, Outcome};

/// Starts and ends, in rising order.
type List = Vec<[usize; 2]>;

pub(super) struct Attachments {
    /// Peers read it, so it changes only under the lock in the control words.
    own: Mutex<List>,
    /// By rank, with neighbours joined.
    copies: Vec<Mutex<List>>,
}

impl Attachments {
    pub(super) fn new(ranks: usize) -> Self {
        Self { own: Mutex::default(), copies: (0..ranks).map(|_| Mutex::default()).collect() }
    }
}

fn covers(list: &List, start: usize, end: usize) -> bool {
    list[..list.partition_point(|it| it[0] <= start)].last().is_some_and(|it| end <= it[1])
}

impl Win {
    pub(crate) fn attach(&self, start: usize, len: usize) -> Outcome {
        self.edit_list(|list| {
            let end = start.saturating_add(len);
            let place = list.partition_point(|it| *it < [start, end]);
            let follows =
                list[..place].iter().rfind(|it| it[0] < it[1]).is_none_or(|it| it[1] <= start);
            let precedes =
                list[place..].iter().find(|it| it[0] < it[1]).is_none_or(|it| end <= it[0]);
            ensure!(
                len == 0 || follows && precedes,
                ERR_RMA_ATTACH,
                "the memory is attached already"
            );
            list.insert(place, [start, end]);
            Ok(())
        })
    }

    pub(crate) fn detach(&self, start: usize) -> Outcome {
        self.edit_list(|list| {
            let place = list.binary_search_by_key(&start, |it| it[0]);
            let refusal =
                |_| Error::new(ERR_RMA_ATTACH, format!("nothing is attached at {start:#x}"));
            list.remove(place.map_err(refusal)?);
            Ok(())
        })
    }

    fn edit_list(&self, edit: impl FnOnce(&mut List) -> Outcome) -> Outcome {
        let refusal = || Error::new(ERR_RMA_FLAVOR, "the window isn't dynamic");
        let mut list = self.attachments.as_ref().ok_or_else(refusal)?.own.lock();
        self.control.lock(self.comm.rank, Lock::OfList, true)?;
        let outcome = edit(&mut list);
        self.control.publish_list(list.as_ptr().expose_provenance(), list.len())?;
        self.control.unlock(self.comm.rank, Lock::OfList, true)?;
        outcome
    }

    /// Fails unless `rank` has, or has had, these bytes attached.
    pub(super) fn check_attached(
        &self,
        known: &Attachments,
        rank: usize,
        start: usize,
        len: usize,
    ) -> Outcome {
        let end = start.saturating_add(len);
        let mut copy = known.copies[rank].lock();
        if !covers(&copy, start, end) {
            *copy = self.read_list(rank)?;
        }
        let is_attached = covers(&copy, start, end);
        ensure!(
            is_attached,
            ERR_RMA_RANGE,
            "rank {rank} hasn't attached {len} bytes at {start:#x}"
        );
        Ok(())
    }

    fn read_list(&self, rank: usize) -> Outcome<List> {
        self.control.lock(rank, Lock::OfList, false)?;
        let [offset, len] = self.control.list_of(rank)?;
        let mut list = vec![[0; 2]; len];
        let access = Access { direction: Direction::Get, local: Span::of_mut(&mut list), offset };
        // SAFETY: the list is ours.
        unsafe { window::batch(&self.data, rank, &[access])? };
        self.control.unlock(rank, Lock::OfList, false)?;
        list.dedup_by(|next, last| {
            let touches = next[0] <= last[1];
            last[1] = if touches { last[1].max(next[1]) } else { last[1] };
            touches
        });
        Ok(list)
    }
}
