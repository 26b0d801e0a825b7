//! From steps to a plan, in two passes, as a compiler would go.
//!
//! [`values`] follows each chunk through the steps and gives every write a name of its own, which
//! makes local copies vanish. [`assign`] then finds each value a home: the caller's output if it is
//! a final one, and else a cell of scratch.

mod assign;
mod values;

use std::hash::BuildHasher;

use hashbrown::HashTable;
use rustc_hash::FxBuildHasher;

use crate::{Flaw, Plan, Steps};

/// Numbers things in the order in which they are first met.
struct Index {
    list: Vec<usize>,
    /// Without the items, so that the table of a million stays in the caches.
    positions: HashTable<u32>,
}

impl Index {
    fn with_capacity(capacity: usize) -> Self {
        Self { list: Vec::new(), positions: HashTable::with_capacity(capacity) }
    }

    #[inline]
    fn of(&mut self, item: usize) -> u32 {
        let Self { list, positions } = self;
        let hash = |item: usize| FxBuildHasher.hash_one(item);
        let entry = positions.entry(
            hash(item),
            |&at| list[at as usize] == item,
            |&at| hash(list[at as usize]),
        );
        let add = || {
            list.push(item);
            list.len() as u32 - 1
        };
        *entry.or_insert_with(add).get()
    }
}

impl Plan {
    /// Lowers one rank's steps, for a call whose output is its input's memory or one whose isn't.
    /// Either plan works with peers that chose the other.
    pub fn lower(steps: &Steps, in_place: bool) -> Result<Self, Flaw> {
        assign::plan(steps, values::trace(steps, in_place)?)
    }
}
