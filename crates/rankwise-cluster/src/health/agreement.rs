//! How survivors agree on who they are: one round of Paxos, led by the first member that is present.
//!
//! A rank that is ready says so to its leader, with any proposal that it has accepted. That is its
//! promise, since a leader that is given up on never counts again. The leader proposes the latest
//! of those proposals, which an earlier leader may have announced, or else all who are ready. It
//! announces the result once all of those have accepted.
//!
//! They must be a majority of the members not known to have exited. Two such majorities share a
//! member, so a partition never gives two results.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::context::Context;
use super::detector::FailureDetector;
use super::fault::{Fault, Loss};
use super::membership::Membership;
use super::message::{Gossip, GroupMessage, Proposal, Readiness, Survivors};

/// What has had no effect is said again this often.
const REMINDING: Duration = Duration::from_millis(250);
/// A majority may be missing only because the proof of some exit is still on its way.
const DENYING: Duration = Duration::from_millis(300);

#[derive(Default)]
pub(super) struct Agreement {
    has_called: bool,
    /// Set from this rank's call until the result.
    own: Option<Readiness>,
    /// The leader that was last told so.
    told: Option<usize>,
    next_reminder: Duration,
    /// The ranks that could be brought together, and how many may live, if that is too few.
    pub(super) denial: Option<(Vec<usize>, usize)>,

    /// The rest is a leader's.
    ready: BTreeMap<usize, Readiness>,
    first_ready: Option<Duration>,
    short_since: Option<Duration>,
    proposal: Option<Proposal>,
    accepted_by: BTreeSet<usize>,
}

impl Agreement {
    /// Returns whether this is the rank's first call.
    pub(super) fn call(&mut self, completed: u64) -> bool {
        self.own.get_or_insert(Readiness { completed, accepted: None });
        !std::mem::replace(&mut self.has_called, true)
    }

    pub(super) fn is_idle(&self) -> bool {
        self.own.is_none() && self.first_ready.is_none()
    }

    pub(super) fn hear(
        &mut self,
        peer: usize,
        message: GroupMessage,
        members: &Membership,
        context: &mut Context,
    ) {
        let is_leader = peer == members.leader(context.detector);
        match (message, &mut self.own) {
            (GroupMessage::Ready(_), _) if context.outbox.survivors(members.id).is_some() => {
                context.outbox.bring_up_to_date(peer);
            }
            (GroupMessage::Ready(readiness), _) => {
                // A repeat may tell of this leader's own proposal in place of an earlier one's.
                self.ready.entry(peer).or_insert(readiness);
                self.first_ready.get_or_insert(context.now);
            }
            (GroupMessage::Propose(proposal), Some(own)) if is_leader && self.denial.is_none() => {
                // A message that was relayed may come after a later one.
                if own.accepted.as_ref().is_some_and(|it| it.ballot > proposal.ballot) {
                    return;
                }
                members.tell(peer, GroupMessage::Accept(proposal.ballot), context.outbox);
                own.accepted = Some(proposal);
            }
            (GroupMessage::Accept(ballot), _)
                if self.proposal.as_ref().is_some_and(|it| it.ballot == ballot) =>
            {
                self.accepted_by.insert(peer);
            }
            (GroupMessage::Denied(reached, of), _) if is_leader => {
                self.denial = Some((reached, of))
            }
            _ => {}
        }
    }

    pub(super) fn add_concerns(
        &self,
        members: &Membership,
        detector: &FailureDetector,
        concerns: &mut BTreeSet<usize>,
    ) {
        match members.leader(detector) {
            _ if self.own.is_none() && self.ready.is_empty() => {}
            leader if leader == detector.rank => concerns.extend(members.present(detector)),
            leader => _ = concerns.insert(leader),
        }
    }

    pub(super) fn advance(
        &mut self,
        members: &Membership,
        fault: Option<&Fault>,
        context: &mut Context,
    ) {
        if context.outbox.survivors(members.id).is_some() {
            *self = Self { has_called: self.has_called, ..Self::default() };
            return;
        }
        let leader = members.leader(context.detector);
        let reminds = context.now >= self.next_reminder;
        if reminds {
            self.next_reminder = context.now + REMINDING;
        }
        if let Some(own) = self.own.clone().filter(|_| self.denial.is_none())
            && (self.told.replace(leader) != Some(leader) || reminds)
        {
            // The new leader leads only if it too gives up on those before it.
            for &rank in members.ranks.iter().take_while(|&&rank| rank != leader) {
                if let Some(how) = context.detector.absence(rank).filter(|how| !how.is_final()) {
                    context.outbox.announce(Gossip::Lost(rank, how));
                }
            }
            members.tell(leader, GroupMessage::Ready(own), context.outbox);
        }
        if leader == context.detector.rank && !context.detector.is_lost(leader) {
            self.lead(members, fault, reminds, context);
        }
    }

    fn lead(
        &mut self,
        members: &Membership,
        fault: Option<&Fault>,
        reminds: bool,
        context: &mut Context,
    ) {
        let Some(first_ready) = self.first_ready else { return };
        let (voters, awaited): (Vec<_>, Vec<_>) =
            members.present(context.detector).partition(|rank| self.ready.contains_key(rank));
        if reminds && self.denial.is_none() {
            // One that has dropped the group says so.
            for &rank in &awaited {
                members.tell(rank, GroupMessage::Ask, context.outbox);
            }
        }
        let has_exited =
            |&&rank: &&usize| members.absence(rank, context.detector).is_some_and(Loss::is_final);
        let may_live = members.ranks.len() - members.ranks.iter().filter(has_exited).count();
        let is_late = context.now - first_ready >= context.limits.timeout;

        if 2 * voters.len() <= may_live || self.denial.is_some() {
            if awaited.is_empty() || is_late {
                let since = *self.short_since.get_or_insert(context.now);
                if context.now >= since + DENYING {
                    self.denial.get_or_insert((voters.clone(), may_live));
                }
            }
            if let Some((reached, of)) = &self.denial {
                let denied = GroupMessage::Denied(reached.clone(), *of);
                for rank in std::mem::take(&mut self.ready).into_keys() {
                    members.tell(rank, denied.clone(), context.outbox);
                }
            }
            return;
        }
        // Those who let a call time out aren't waited for a second time.
        let absent: BTreeSet<_> = match fault {
            Some(fault @ Fault::Absent { .. }) => fault.ranks().into_iter().collect(),
            _ => BTreeSet::new(),
        };
        if is_late || awaited.iter().all(|rank| absent.contains(rank)) {
            self.propose(voters, members, reminds, context);
        }
    }

    fn propose(
        &mut self,
        voters: Vec<usize>,
        members: &Membership,
        reminds: bool,
        context: &mut Context,
    ) {
        let earlier = self.ready.values().filter_map(|it| it.accepted.as_ref());
        let survivors = match earlier.max_by_key(|it| it.ballot) {
            Some(inherited) => inherited.survivors.clone(),
            None => Survivors {
                completed: voters.iter().map(|rank| self.ready[rank].completed).min().unwrap_or(0),
                ranks: voters.clone(),
            },
        };
        let round = self.proposal.as_ref().map_or(0, |it| it.ballot.1 + 1);
        let is_new = self.proposal.take_if(|it| it.survivors != survivors).is_some() || round == 0;
        if is_new {
            self.accepted_by.clear();
        }
        let proposal =
            self.proposal.get_or_insert(Proposal { ballot: (members.own, round), survivors });
        let undecided: Vec<_> = voters.iter().filter(|it| !self.accepted_by.contains(it)).collect();
        if undecided.is_empty() {
            context.outbox.announce(Gossip::Shrunk(members.id, proposal.survivors.clone()));
            for &rank in &voters {
                context.outbox.bring_up_to_date(rank);
            }
        } else if is_new || reminds {
            let message = GroupMessage::Propose(proposal.clone());
            for &rank in undecided {
                members.tell(rank, message.clone(), context.outbox);
            }
        }
    }
}
