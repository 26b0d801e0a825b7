//! The plans of recent calls.

use rankwise_reduce::Form;
use rankwise_schedule::Collective::{AllGather, ReduceScatter};
use rankwise_schedule::{Collective, Order, Plan, Volume};
use rankwise_transport::Port;
use rustc_hash::FxHashMap;

use crate::binding::Binding;
use crate::call::{Arguments, Checked, Lengths};
use crate::engine::{Hop, Small};
use crate::{Query, Result, Selector};

const MOST_PLANS: usize = 256;
/// Keeps the cache to some megabytes when plans are large. One plan is kept whatever its size.
const MOST_SEGMENTS: usize = 1 << 15;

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
        let block_len = match call.lengths {
            Lengths::Even(len) => Some(len),
            Lengths::Listed([counts, _])
                if matches!(call.collective, AllGather | ReduceScatter) =>
            {
                Some(counts.iter().sum::<usize>().div_ceil(counts.len()))
            }
            Lengths::Listed(_) | Lengths::Own(_) => None,
        };
        Self {
            collective: call.collective,
            root: call.root as u32,
            magnitude: block_len.map(|len| (len * call.scale).next_power_of_two().ilog2() as u8),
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

/// A plan, and what is kept with it from call to call.
pub(crate) struct Prepared {
    pub(crate) plan: Plan,
    /// The label of its template.
    pub(crate) template: String,
    /// One for each of [`Plan::peers`], once all those channels are open.
    pub(crate) ports: Vec<Port>,
    /// The same plan for small calls, if it has the shape and its channels are open.
    pub(crate) hop: Option<Hop>,
    pub(crate) binding: Binding,
    /// By action, the forms of its messages, once a call on a stream has needed them.
    #[cfg(any(feature = "cuda", test))]
    pub(crate) received_forms: Vec<Vec<rankwise_schedule::Form>>,
    segments: usize,
    last_call: u64,
}

impl Prepared {
    pub(crate) fn new(plan: Plan) -> Self {
        let segments = plan.actions().iter().map(|action| action.segments().len()).sum();
        Self {
            plan,
            template: String::new(),
            ports: Vec::new(),
            hop: None,
            binding: Binding::default(),
            #[cfg(any(feature = "cuda", test))]
            received_forms: Vec::new(),
            segments,
            last_call: 0,
        }
    }

    #[cold]
    pub(crate) fn select(selector: &Selector, key: Key, rank: usize) -> Result<Self> {
        let (template, mut plans) = selector.plans(&key.query(), &[rank], key.in_place)?;
        Ok(Self { template, ..Self::new(plans.remove(0)) })
    }

    /// Gives the plan the lengths of `call`, for messages of up to `message_size` bytes.
    #[inline]
    pub(crate) fn bind(&mut self, call: &Checked, job: (usize, usize), message_size: usize) {
        self.binding.bind(&self.plan, call, job, message_size);
    }

    /// The bytes of scratch that the bound call needs.
    #[inline]
    pub(crate) fn scratch_size(&self) -> usize {
        self.plan.window() * self.plan.cells() * self.binding.cell_size
    }
}

/// Forgets the plan that has gone unused longest.
#[derive(Default)]
pub(crate) struct Cache {
    positions: FxHashMap<u64, usize>,
    entries: Vec<(u64, Prepared)>,
    latest: usize,
    /// For each collective, its last call that took one hop.
    repeats: [Option<Repeat>; Collective::ALL.len()],
}

/// A call that needs no check and no search if it comes again.
#[derive(Clone, Copy)]
struct Repeat {
    arguments: Arguments,
    position: usize,
    call: Small,
}

impl Cache {
    #[inline(always)]
    pub(crate) fn get_or_make(
        &mut self,
        key: Key,
        call: u64,
        make: impl FnOnce() -> Result<Prepared>,
    ) -> Result<&mut Prepared> {
        let key = key.word();
        if self.entries.get(self.latest).is_none_or(|entry| entry.0 != key) {
            self.latest = match self.positions.get(&key) {
                Some(&position) => position,
                None => self.insert(key, make()?),
            };
        }
        let prepared = self.current();
        prepared.last_call = call;
        Ok(prepared)
    }

    /// What [`get_or_make`](Self::get_or_make) gave last.
    #[inline]
    pub(crate) fn current(&mut self) -> &mut Prepared {
        &mut self.entries[self.latest].1
    }

    /// Notes that a call with these arguments came to `call`, on the current plan.
    pub(crate) fn remember(&mut self, collective: Collective, arguments: Arguments, call: Small) {
        self.repeats[collective as usize] = Some(Repeat { arguments, position: self.latest, call });
    }

    pub(crate) fn forget_repeats(&mut self) {
        self.repeats.fill(None);
    }

    /// How to run call `number`, if it is one that was [remembered](Self::remember).
    #[inline(always)]
    pub(crate) fn repeat(
        &mut self,
        collective: Collective,
        arguments: Arguments,
        number: u64,
    ) -> Option<(&Small, &mut Hop)> {
        let repeat = self.repeats[collective as usize].as_ref();
        let repeat = repeat.filter(|it| it.arguments == arguments)?;
        let prepared = &mut self.entries[repeat.position].1;
        prepared.last_call = number;
        Some((&repeat.call, prepared.hop.as_mut()?))
    }

    #[cold]
    fn insert(&mut self, key: u64, new: Prepared) -> usize {
        self.forget_repeats();
        let mut segments =
            new.segments + self.entries.iter().map(|it| it.1.segments).sum::<usize>();
        self.entries.sort_by_key(|entry| std::cmp::Reverse(entry.1.last_call));
        while (self.entries.len() >= MOST_PLANS || segments > MOST_SEGMENTS)
            && let Some((_, oldest)) = self.entries.pop()
        {
            segments -= oldest.segments;
        }
        self.entries.push((key, new));
        self.positions.clear();
        self.positions.extend(self.entries.iter().enumerate().map(|(at, entry)| (entry.0, at)));
        self.entries.len() - 1
    }
}

#[cfg(test)]
mod tests {
    use rankwise_schedule::{Steps, Task};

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
                Ok(Prepared::new(plan.clone()))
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
