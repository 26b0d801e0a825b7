//! Finds ranks that wait for one another in subgroups with different lists of members.
//!
//! Only its members make a subgroup, so a rank that is missing may just be busy with another one.
//! It is a fault once the waits form a cycle, which edge chasing finds: a rank that has waited a
//! while tells some members, and one that waits with another list passes that on to its own.

use std::sync::Arc;
use std::time::Duration;

use super::context::Context;
use super::detector;
use super::entry::derive;
use super::fault::Fault;
use super::message::{GroupId, GroupMessage, Waiter};
use super::registry::Forming;

/// Threads that make subgroups side by side with one tag may be this far apart.
const PROBE_AFTER: Duration = Duration::from_secs(3);
const PROBING: Duration = Duration::from_secs(1);
/// Longer cycles are left to the time limit, since each step multiplies the probes.
const LONGEST_CHAIN: usize = 5;
const MOST_SHOWN: usize = 16;

/// A subgroup whose other members this rank waits for.
struct Formation {
    forming: Arc<Forming>,
    /// That of its ranks.
    digest: u64,
    since: Duration,
    next_probe: Duration,
    has_warned: bool,
}

/// Those of one group.
#[derive(Default)]
pub(super) struct Formations(Vec<Formation>);

impl Formations {
    pub(super) fn begin(&mut self, forming: Arc<Forming>, now: Duration) {
        let digest = derive(forming.parent, forming.ranks.iter().map(|&rank| rank as u64));
        let next_probe = now + PROBE_AFTER;
        self.0.push(Formation { forming, digest, since: now, next_probe, has_warned: false });
    }

    pub(super) fn end(&mut self, forming: &Arc<Forming>) {
        self.0.retain(|it| !Arc::ptr_eq(&it.forming, forming));
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn tick(&mut self, group: GroupId, context: &mut Context) {
        for formation in &mut self.0 {
            if context.now >= formation.next_probe {
                formation.next_probe = context.now + PROBING;
                formation.probe(Vec::new(), group, context);
            }
            let after = context.limits.warning;
            if !formation.has_warned && context.now - formation.since >= after {
                formation.has_warned = true;
                let Waiter { rank, call, .. } = formation.waiter(context);
                let text = format!(
                    "rank {rank} waits: after {after:?}, not all ranks have entered {call}"
                );
                context.subject.warn(text);
            }
        }
    }

    /// Each rank of `chain` waits for the next, and the last for this one. `call` numbers a fault.
    pub(super) fn hear(
        &self,
        tag: u64,
        chain: &[Waiter],
        call: u64,
        group: GroupId,
        context: &mut Context,
    ) {
        let own = || self.0.iter().filter(|it| it.forming.tag == tag);
        let is_met = chain.last().is_none_or(|last| own().any(|it| it.digest == last.digest));
        if is_met || chain.iter().any(|it| it.rank == context.detector.rank) {
            return;
        }
        let now = context.now;
        for formation in own().filter(|it| now - it.since >= PROBE_AFTER) {
            let is_awaited = |it: &&Waiter| {
                it.digest != formation.digest && formation.forming.ranks.contains(&it.rank)
            };
            if let Some(other) = chain.iter().find(is_awaited) {
                let mut pair = [other.clone(), formation.waiter(context)];
                pair.sort_by_key(|it| it.rank);
                let ranks = pair.each_ref().map(|it| it.rank);
                let calls = pair.map(|it| it.call);
                return context.outbox.break_group(group, Fault::Mismatch { call, ranks, calls });
            }
            if chain.len() < LONGEST_CHAIN {
                formation.probe(chain.to_vec(), group, context);
            }
        }
    }
}

impl Formation {
    fn probe(&self, mut chain: Vec<Waiter>, group: GroupId, context: &mut Context) {
        let Some(own) = self.forming.ranks.iter().position(|&it| it == context.detector.rank)
        else {
            return;
        };
        chain.push(self.waiter(context));
        for place in detector::neighbours(own, self.forming.ranks.len(), |_| true) {
            context.outbox.tell(
                self.forming.ranks[place],
                group,
                GroupMessage::Forming(self.forming.tag, chain.clone()),
            );
        }
    }

    fn waiter(&self, context: &Context) -> Waiter {
        let call = match self.forming.ranks.get(..=MOST_SHOWN) {
            Some(first) => {
                let len = self.forming.ranks.len();
                let digest = self.digest as u32;
                format!("subgroup({len} ranks from {first:?} on, list #{digest:08x})")
            }
            None => format!("subgroup({:?})", self.forming.ranks),
        };
        Waiter { rank: context.detector.rank, digest: self.digest, call }
    }
}
