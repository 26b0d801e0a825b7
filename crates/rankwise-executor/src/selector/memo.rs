//! What a selector has worked out, for all the communicators that share it.

use std::sync::Arc;

use parking_lot::Mutex;
use rankwise_schedule::{Model, Plan, Steps, Template};
use rustc_hash::FxHashMap;

use super::{Query, Selector, flawed};
use crate::error::Result;

pub(crate) const MOST_PLANS: usize = 256;
/// Keeps a cache to some megabytes when plans are large. One plan is kept whatever its size.
pub(crate) const MOST_SEGMENTS: usize = 1 << 15;
const MOST_SUBGROUPS: usize = 16;
/// A rank's messages to all its peers on a host should come to no more than this, since each takes
/// a slot of shared memory.
const FAN_OUT_BYTES: usize = 2 << 20;
/// But none need be shorter than this, from which a single copy pays.
const LEAST_MESSAGE: usize = 64 << 10;

/// One rank's plan for a query, checked against its bounds.
#[derive(Clone, Debug)]
pub(crate) struct Selection {
    pub(crate) plan: Arc<Plan>,
    /// The label of its template.
    pub(crate) template: Arc<str>,
    /// The most bytes in a message. It is the same on all ranks.
    pub(crate) message_size: usize,
    /// Whether its tiles may be under way side by side. It is the same on all ranks too.
    pub(crate) overlaps: bool,
    pub(crate) segments: usize,
}

impl Selection {
    pub(crate) fn new(plan: Plan, template: &str, message_size: usize) -> Self {
        let segments = plan.actions().iter().map(|action| action.segments().len()).sum();
        Self {
            plan: Arc::new(plan),
            template: template.into(),
            message_size,
            overlaps: false,
            segments,
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Memo {
    /// By key and rank.
    selections: Mutex<FxHashMap<(u64, usize), Selection>>,
    /// The latest last.
    subgroups: Mutex<Vec<Arc<Selector>>>,
}

/// A clone of a selector may be changed, so it starts afresh.
impl Clone for Memo {
    fn clone(&self) -> Self {
        Self::default()
    }
}

impl Selector {
    /// As [`among`](Self::among), but subgroups of one shape get one selector, and so share its plans.
    pub fn shared_among(self: &Arc<Self>, ranks: &[usize]) -> Result<Arc<Self>> {
        if ranks.iter().copied().eq(0..self.model.topology.size()) {
            return Ok(self.clone());
        }
        let new = self.among(ranks)?;
        let mut subgroups = self.memo.subgroups.lock();
        let known = subgroups.iter().position(|it| it.model.topology == new.model.topology);
        let selector = known.map_or_else(|| Arc::new(new), |place| subgroups.remove(place));
        if subgroups.len() == MOST_SUBGROUPS {
            subgroups.remove(0);
        }
        subgroups.push(selector.clone());
        Ok(selector)
    }

    /// `key` stands for `query` and `in_place`.
    #[cold]
    pub(crate) fn selection(
        &self,
        key: u64,
        query: &Query,
        rank: usize,
        in_place: bool,
    ) -> Result<Selection> {
        if let Some(known) = self.memo.selections.lock().get(&(key, rank)) {
            return Ok(known.clone());
        }
        let new = self.select_and_check(query, rank, in_place)?;
        let mut selections = self.memo.selections.lock();
        let segments: usize = selections.values().map(|it| it.segments).sum();
        if selections.len() >= MOST_PLANS || segments + new.segments > MOST_SEGMENTS {
            selections.clear();
        }
        selections.insert((key, rank), new.clone());
        Ok(new)
    }

    /// The only way by which a template's steps get to run, so what the engine relies on is checked here.
    fn select_and_check(&self, query: &Query, rank: usize, in_place: bool) -> Result<Selection> {
        let (candidate, mut plans) = self.plans(query, &[rank], in_place)?;
        let plan = plans.remove(0);
        let message_size = self.message_size(&*candidate.template, query, &plan);
        let room = message_size / query.volume.partial_size;
        plan.check_bounds(&self.task(query), rank, room).map_err(flawed(&candidate.label))?;
        let overlaps = self.model.overlaps_tiles();
        Ok(Selection { overlaps, ..Selection::new(plan, &candidate.label, message_size) })
    }

    /// Slots are full-sized on every link, and only a plan that uses many at once fills them less.
    /// All ranks go by the steps of the same one, the first on the largest host.
    fn message_size(&self, template: &dyn Template, query: &Query, own: &Plan) -> usize {
        let Model { ref topology, slot_size, .. } = self.model;
        let share = |peers: usize| 1 << (FAN_OUT_BYTES / peers.max(1)).max(LEAST_MESSAGE).ilog2();
        let host = topology.hosts().iter().max_by_key(|host| host.len());
        let Some(host) = host.filter(|host| !self.fills_slots && share(host.len() - 1) < slot_size)
        else {
            return slot_size;
        };
        // A message must hold an element of each chunk that it gathers.
        let least = own.outline().widest().saturating_mul(query.volume.partial_size);
        let steps = Steps::of(template, self.task(query), host[0]);
        let peers = steps.map_or(host.len(), |steps| {
            let is_near = |&&peer: &&usize| topology.host_of(peer) == topology.host_of(host[0]);
            steps.peers().iter().filter(is_near).count()
        });
        slot_size.min(least.max(share(peers)))
    }
}
