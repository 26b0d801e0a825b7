//! The messages that are to go, and the gossip.
//!
//! No message reaches a peer before all the gossip that its sender had. So whoever hears that a rank
//! has left, or sees its connection close, has first heard why.

use std::collections::{BTreeMap, HashMap};

use super::fault::Fault;
use super::message::{Destination, Gossip, GroupId, GroupMessage, Message, Survivors};

/// Of two items of gossip on one topic, a rank keeps the first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Topic {
    Lost { rank: usize, is_final: bool },
    Exiting(usize),
    Broken(GroupId),
    Shrunk(GroupId),
}

#[derive(Default)]
pub(super) struct Outbox {
    pub(super) queue: Vec<(usize, Message)>,
    /// Numbered in the order in which it came.
    gossip: BTreeMap<u64, Gossip>,
    numbers: BTreeMap<Topic, u64>,
    next_number: u64,
    /// The number of the first item that each peer has not been sent.
    told: HashMap<usize, u64>,
}

impl Outbox {
    /// The number that the next item of gossip will have.
    pub(super) fn next_number(&self) -> u64 {
        self.next_number
    }

    pub(super) fn gossip_from(&self, number: u64) -> impl Iterator<Item = (u64, &Gossip)> {
        self.gossip.range(number..).map(|(&number, it)| (number, it))
    }

    /// Each loss, and the faults of `groups`, in the order in which they came.
    pub(super) fn faults_of(
        &self,
        groups: impl Iterator<Item = GroupId>,
    ) -> impl Iterator<Item = &Gossip> {
        let losses = self.numbers.range(..Topic::Broken(0)).map(|it| it.1);
        let faults = groups.filter_map(|it| self.numbers.get(&Topic::Broken(it)));
        let mut numbers: Vec<_> = losses.chain(faults).collect();
        numbers.sort_unstable();
        numbers.into_iter().map(|it| &self.gossip[it])
    }

    pub(super) fn announce(&mut self, gossip: Gossip) {
        let topic = match gossip {
            Gossip::Lost(rank, how) => Topic::Lost { rank, is_final: how.is_final() },
            Gossip::Exiting(rank) => Topic::Exiting(rank),
            Gossip::Broken(group, _) => Topic::Broken(group),
            Gossip::Shrunk(group, _) => Topic::Shrunk(group),
        };
        if *self.numbers.entry(topic).or_insert(self.next_number) == self.next_number {
            self.gossip.insert(self.next_number, gossip);
            self.next_number += 1;
        }
    }

    /// Forgets what came before `number` about groups, unless they are needed. Losses stay.
    pub(super) fn expire(&mut self, number: u64, is_needed: impl Fn(GroupId) -> bool) {
        self.numbers.retain(|topic, &mut own| match *topic {
            Topic::Broken(group) | Topic::Shrunk(group) if own < number && !is_needed(group) => {
                self.gossip.remove(&own);
                false
            }
            _ => true,
        });
    }

    pub(super) fn break_group(&mut self, group: GroupId, fault: Fault) {
        self.announce(Gossip::Broken(group, fault));
    }

    pub(super) fn survivors(&self, group: GroupId) -> Option<&Survivors> {
        match &self.gossip[self.numbers.get(&Topic::Shrunk(group))?] {
            Gossip::Shrunk(_, survivors) => Some(survivors),
            _ => None,
        }
    }

    pub(super) fn bring_up_to_date(&mut self, peer: usize) {
        let told = self.told.entry(peer).or_default();
        let untold = self.gossip.range(*told..);
        self.queue.extend(untold.map(|(_, it)| (peer, Message::Gossip(it.clone()))));
        *told = self.next_number;
    }

    pub(super) fn send(&mut self, peer: usize, message: Message) {
        self.bring_up_to_date(peer);
        self.queue.push((peer, message));
    }

    /// For a message that needn't be kept if `peer` has yet to make the subgroup.
    pub(super) fn tell(&mut self, peer: usize, group: GroupId, message: GroupMessage) {
        self.send(peer, Message::About(Destination { group, context: None }, message));
    }

    /// What was sent to `peer` may not have arrived.
    pub(super) fn resend_gossip(&mut self, peer: usize) {
        self.told.remove(&peer);
    }
}
