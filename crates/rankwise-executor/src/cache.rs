//! The plans of recent calls.

use rankwise_reduce::Form;
use rankwise_schedule::Collective::{AllGather, ReduceScatter};
use rankwise_schedule::{Collective, Order, Volume};
use rustc_hash::FxHashMap;

use crate::call::{Arguments, Checked, Lengths};
use crate::engine::{CachedPlan, Hop};
use crate::error::Result;
use crate::selector::{MOST_PLANS, MOST_SEGMENTS, Query, Selection, Selector};

/// What the choice of a plan depends on. Lengths count only by their order of magnitude, so calls
/// of ever-changing lengths share a few plans.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Key {
    collective: Collective,
    root: u32,
    /// ⌈log₂⌉ of the mean block's length, unless only some ranks know the lengths.
    magnitude: Option<u8>,
    element_size: u16,
    partial_size: u16,
    commutes: bool,
    pub(crate) in_place: bool,
}

impl Key {
    #[inline(always)]
    pub(crate) fn of(call: &Checked) -> Self {
        // In the kernel's elements, since the ranks of a call that doesn't reduce may differ in type.
        let block_len = match call.lengths {
            Lengths::Even(len) => Some(len * call.scale),
            Lengths::Listed([counts, _])
                if matches!(call.collective, AllGather | ReduceScatter) =>
            {
                Some((call.signature.count as usize).div_ceil(counts.len()))
            }
            Lengths::Listed(_) | Lengths::Own(_) => None,
        };
        Self {
            collective: call.collective,
            root: call.root as u32,
            magnitude: block_len.map(|len| len.next_power_of_two().ilog2() as u8),
            element_size: call.kernel.size(Form::Input) as u16,
            partial_size: call.kernel.size(Form::Partial) as u16,
            commutes: call.commutes,
            in_place: call.in_place,
        }
    }

    /// The key as one word, which is quick to compare and to hash.
    #[inline(always)]
    fn word(self) -> u64 {
        // Each field with its width. A root is below 2²⁰, and a size at most 1,024.
        let fields: [(u64, u32); _] = [
            (self.root.into(), 24),
            (self.element_size.into(), 12),
            (self.partial_size.into(), 12),
            (self.magnitude.unwrap_or(u8::MAX).into(), 8),
            (self.collective as u64, 6),
            (self.commutes.into(), 1),
            (self.in_place.into(), 1),
        ];
        fields.into_iter().fold(0, |word, (field, width)| word << width | field)
    }

    pub(crate) fn query(&self) -> Query {
        let query = match self.magnitude {
            Some(magnitude) => {
                let volume = Volume::new(1 << magnitude, self.element_size.into());
                Query::new(self.collective, volume.with_partial_size(self.partial_size.into()))
            }
            None => Query::of_private_counts(self.collective),
        };
        let order = if self.commutes { Order::Any } else { Order::Ranked };
        query.with_root(self.root as usize).in_order(order)
    }
}

/// Names a plan of a [`Cache`], until the next is looked up.
#[derive(Clone, Copy, Default)]
pub(crate) struct PlanId(usize);

/// Forgets the plan that has gone unused longest.
#[derive(Default)]
pub(crate) struct Cache {
    positions: FxHashMap<u64, usize>,
    entries: Vec<(u64, CachedPlan)>,
    /// For each collective, where its last plan was. Most calls need that again.
    latest: [u8; Collective::ALL.len()],
}

const _: () = assert!(MOST_PLANS <= 1 << u8::BITS);

impl Cache {
    /// The plan for `call` on `rank`. It is the one place where a call meets the selector.
    #[inline(always)]
    pub(crate) fn select(
        &mut self,
        selector: &Selector,
        call: &Checked,
        rank: usize,
    ) -> Result<PlanId> {
        let key = Key::of(call);
        self.get_or_make(key, call.signature.number, || {
            selector.selection(key.word(), &key.query(), rank, key.in_place)
        })
    }

    #[inline(always)]
    fn get_or_make(
        &mut self,
        key: Key,
        call: u64,
        make: impl FnOnce() -> Result<Selection>,
    ) -> Result<PlanId> {
        let word = key.word();
        let mut position = usize::from(self.latest[key.collective as usize]);
        if self.entries.get(position).is_none_or(|entry| entry.0 != word) {
            position = match self.positions.get(&word) {
                Some(&position) => position,
                None => self.insert(word, CachedPlan::new(make()?)),
            };
            self.latest[key.collective as usize] = position as u8;
        }
        self.entries[position].1.last_call = call;
        Ok(PlanId(position))
    }

    /// The plan of call `number` if that repeats a small call, and so needs no check and no search.
    #[inline(always)]
    pub(crate) fn repeat(
        &mut self,
        collective: Collective,
        arguments: Arguments,
        number: u64,
    ) -> Option<(PlanId, &mut Hop)> {
        let position = usize::from(self.latest[collective as usize]);
        let CachedPlan { hop, last_call, .. } = &mut self.entries.get_mut(position)?.1;
        let hop = hop.as_mut()?.as_deref_mut().filter(|hop| hop.repeats(collective, arguments))?;
        *last_call = number;
        Some((PlanId(position), hop))
    }

    pub(crate) fn forget_hops(&mut self) {
        for (_, cached) in &mut self.entries {
            cached.hop = None;
        }
    }

    #[cold]
    fn insert(&mut self, key: u64, new: CachedPlan) -> usize {
        let mut segments =
            new.segments + self.entries.iter().map(|it| it.1.segments).sum::<usize>();
        if self.entries.len() >= MOST_PLANS || segments > MOST_SEGMENTS {
            self.entries.sort_by_key(|entry| std::cmp::Reverse(entry.1.last_call));
            while (self.entries.len() >= MOST_PLANS || segments > MOST_SEGMENTS)
                && let Some((_, oldest)) = self.entries.pop()
            {
                segments -= oldest.segments;
            }
            self.positions.clear();
            self.positions.extend(self.entries.iter().enumerate().map(|(at, entry)| (entry.0, at)));
        }
        self.positions.insert(key, self.entries.len());
        // Most communicators have few, and there may be thousands of communicators.
        if self.entries.len() == self.entries.capacity() {
            self.entries.reserve_exact(self.entries.len().max(1));
        }
        self.entries.push((key, new));
        self.entries.len() - 1
    }
}

impl std::ops::Index<PlanId> for Cache {
    type Output = CachedPlan;

    #[inline(always)]
    fn index(&self, plan: PlanId) -> &CachedPlan {
        &self.entries[plan.0].1
    }
}

impl std::ops::IndexMut<PlanId> for Cache {
    #[inline(always)]
    fn index_mut(&mut self, plan: PlanId) -> &mut CachedPlan {
        &mut self.entries[plan.0].1
    }
}

#[cfg(test)]
mod tests {
    use rankwise_schedule::{Plan, Steps, Task};

    use super::*;
    use crate::{Buffers, Call};

    fn key(len: usize, root: usize) -> Key {
        let mut buffer = vec![0u8; len];
        let call = Call::moving(Collective::Broadcast, Buffers::InPlace(&mut buffer));
        Key::of(&call.with_root(root).check(0, 1000).unwrap())
    }

    /// Looks the keys up in turn, and returns how many plans had to be made.
    fn misses(cache: &mut Cache, keys: impl IntoIterator<Item = Key>) -> usize {
        let steps = Steps::of(&rankwise_templates::Star, Task::flat(Collective::Barrier, 2), 0);
        let plan = Plan::lower(&steps.unwrap(), true).unwrap();
        let mut made = 0;
        for (call, key) in (1..).zip(keys) {
            let make = || {
                made += 1;
                Ok(Selection::new(plan.clone(), "star", 4096))
            };
            cache.get_or_make(key, call, make).unwrap();
        }
        made
    }

    #[test]
    fn ever_changing_counts_share_a_few_plans() {
        assert_eq!(misses(&mut Cache::default(), (1..=4096).map(|len| key(len, 0))), 13);
    }

    #[test]
    fn a_full_cache_keeps_the_plan_in_use() {
        let mut cache = Cache::default();
        let keys = (1..1000).flat_map(|root| [key(1, 0), key(1, root)]);
        assert_eq!(misses(&mut cache, keys), 1000);
        assert_eq!(cache.entries.len(), MOST_PLANS);
    }
}
