//! What a group's member asks of its monitor.

use std::sync::Arc;
use std::time::Duration;

use sha2::{Digest, Sha256};

use super::census::ANSWERING;
use super::group::{Family, Group, Scene};
use super::mind::Mind;
use super::note::{Complaint, Doubt, GroupId, Word};
use super::{Fault, Loss, Monitor, Subject};
use crate::{Error, Member, Result};

/// How long a peer has to say why it has hung up.
const EXPLAINING: Duration = Duration::from_millis(1500);
/// The same, if it is itself looking into an error. That may take two censuses.
const INQUIRING: Duration = Duration::from_secs(5);
const ASKING: Duration = Duration::from_millis(100);

/// What has gone wrong with a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Clue {
    /// It has stopped its side of a call, maybe because of another's fault.
    HangUp,
    /// The connection has failed, which no peer that still runs brings about.
    BrokenLink,
    /// It has sent a message of another call.
    StrayMessage,
}

/// A group whose calls and members this rank's monitor watches.
///
/// Ranks are numbered as in the whole job. Dropping it tells the other members that this rank makes
/// no more calls, which is a fault only if they do.
pub struct Watch {
    member: Member,
    id: GroupId,
    ranks: Arc<[usize]>,
    ancestors: Vec<GroupId>,
}

impl Member {
    /// Watches the group of all [`ranks`](Self::ranks). Call it once, on each of them.
    pub fn watch(&self, subject: Arc<dyn Subject>) -> Watch {
        Watch::enter(self.clone(), self.group, self.ranks.clone(), Vec::new(), subject)
    }
}

impl Watch {
    fn enter(
        member: Member,
        id: GroupId,
        ranks: Arc<[usize]>,
        ancestors: Vec<GroupId>,
        subject: Arc<dyn Subject>,
    ) -> Self {
        let family = Family { ranks: member.ranks.clone(), ancestors: ancestors.clone() };
        member.monitor().tell(|mind| mind.enter((id, ranks.clone()), family, subject));
        Self { member, id, ranks, ancestors }
    }

    /// Watches a group of some of this one's members, this rank among them. All of them give the
    /// same `ranks` and `name`, which no other subgroup of those ranks has had. None may make a call
    /// in it before all have come here.
    ///
    /// Each fault of this group breaks it too, and so does the loss of any rank.
    ///
    /// # Panics
    /// If `ranks` lacks this rank.
    pub fn subgroup(&self, ranks: Vec<usize>, name: u64, subject: Arc<dyn Subject>) -> Self {
        let id = derive(self.id, ranks.iter().map(|&rank| rank as u64).chain([name]));
        Self::enter(
            self.member.clone(),
            id,
            ranks.into(),
            [&self.ancestors[..], &[self.id]].concat(),
            subject,
        )
    }

    /// The members, in the group's order.
    pub fn ranks(&self) -> &[usize] {
        &self.ranks
    }

    /// The group's first fault, if it has one. Its subject has then been stopped.
    pub fn fault(&self) -> Option<Fault> {
        self.monitor().tell(|mind| self.first_fault(mind))
    }

    /// Breaks the group on all ranks, and gives its first fault. It doesn't wait for them.
    pub fn fail(&self, fault: Fault) -> Fault {
        self.monitor().tell(|mind| {
            self.first_fault(mind).unwrap_or_else(|| {
                mind.post.break_group(self.id, fault.clone());
                fault
            })
        })
    }

    /// Finds out what is behind a `clue`.
    ///
    /// It gives the group's fault, or else one that says that the peer has gone. That one doesn't
    /// break the group. `None`, after a few seconds at most, means that the peer knows no reason.
    pub fn inquire(&self, peer: usize, clue: Clue) -> Option<Fault> {
        if !self.ranks.contains(&peer) {
            return self.fault();
        }
        let doubt = if clue == Clue::StrayMessage { Doubt::Other } else { Doubt::Peer(peer) };
        let mut next_ask = Duration::ZERO;
        let found = self.look_into(doubt, |group, scene, waited| {
            let absence = group.roll.absence(peer, scene.vigil);
            // A rank that says that it has left has given its reasons first.
            if let Some(how) = absence
                && (matches!(how, Loss::Left(_)) || scene.vigil.is_long_gone(peer, scene.now))
            {
                return Some(Some(Fault::Lost { rank: peer, how }));
            }
            if waited >= next_ask && absence.is_none() {
                next_ask = waited + ASKING;
                scene.post.tell(peer, self.id, Word::Ask);
            }
            let limit = match group.answers.entry(peer).or_default() {
                Some(_) if clue == Clue::BrokenLink => Duration::ZERO,
                Some(Doubt::Peer(blamed)) if *blamed == scene.vigil.rank => Duration::ZERO,
                None | Some(Doubt::Nothing) => EXPLAINING,
                Some(_) => INQUIRING,
            };
            (waited >= limit).then_some(None)
        });
        found.unwrap_or_else(Some)
    }

    /// This rank's latest call has waited for `peers` until the time limit `after`. Finds the ranks
    /// that have not entered it, and breaks the group.
    pub fn time_out(&self, peers: Vec<usize>, after: Duration) -> Fault {
        let rank = self.member.rank();
        let stalled = Fault::Stalled { rank, peers, after };
        let mut complaints = 0;
        let found = self.look_into(Doubt::Other, |group, scene, waited| {
            if waited < complaints * (ANSWERING + 3 * ASKING) {
                return None;
            }
            // The leader may be the one that is frozen.
            let taker = [group.roll.leader(scene.vigil), rank].into_iter().nth(complaints as usize);
            let (Some(taker), Some(&call)) = (taker, group.subject.calls().last()) else {
                return Some(());
            };
            let complaint = Complaint { call, after, otherwise: Some(stalled.clone()) };
            scene.post.tell(taker, self.id, Word::Stuck(complaint));
            complaints += 1;
            None
        });
        found.err().unwrap_or_else(|| self.fail(stalled))
    }

    /// Agrees with the other survivors on who they are. It gives this rank's place among them, and
    /// the last call that all of them completed. The subject has no call under way.
    ///
    /// It waits for each member that is neither lost nor named as absent, up to the time limit.
    pub fn shrink(&self) -> Result<(Member, u64)> {
        let (rank, id) = (self.member.rank(), derive(self.id, []));
        let (monitor, limit) =
            (self.monitor(), self.member.limits.timeout.saturating_add(INQUIRING));
        let is_first = monitor.tell(|mind| {
            let is_first = mind.with(self.id, |it, _| it.agreement.call(it.subject.completed()));
            is_first.inspect(|&is_first| _ = is_first.then(|| mind.expect(id)))
        });
        if is_first != Some(true) {
            return Err(Error::Excluded(
                "it has called `shrink` on this communicator before".into(),
            ));
        }
        let survivors = monitor.wait_for(|mind, waited| {
            let why = match (mind.post.survivors(self.id), mind.vigil.absence(rank)) {
                (Some(survivors), _) if survivors.ranks.contains(&rank) => {
                    return Some(Ok(survivors.clone()));
                }
                (Some(survivors), _) => {
                    format!("{} went on without it", crate::error::ranks(&survivors.ranks))
                }
                (None, Some(how)) => format!("the others hold it to be lost: {how}"),
                (None, None) => match &mind.groups[&self.id].agreement.denial {
                    Some((reached, may_live)) => format!(
                        "only {} came together, which is no majority of the {may_live} ranks not \
                         known to have exited",
                        crate::error::ranks(reached)
                    ),
                    None if waited < limit => return None,
                    None => format!("the survivors did not agree within {limit:?}"),
                },
            };
            mind.forgo(id);
            Some(Err(Error::Excluded(why)))
        })?;
        Ok((self.member.among(id, survivors.ranks.into()), survivors.completed))
    }

    /// Waits until the group breaks, or `look` finds something else. Peers that ask hear of `doubt`.
    fn look_into<T>(
        &self,
        doubt: Doubt,
        mut look: impl FnMut(&mut Group, &mut Scene, Duration) -> Option<T>,
    ) -> std::result::Result<T, Fault> {
        let monitor = self.monitor();
        monitor.tell(|mind| mind.with(self.id, |group, _| group.doubts.push(doubt)));
        monitor.wait_for(|mind, waited| {
            let mut other =
                |mind: &mut Mind| mind.with(self.id, |it, scene| look(it, scene, waited));
            let found = self.first_fault(mind).map(Err).or_else(|| other(mind)?.map(Ok));
            // What `look` has told this rank itself may have settled the matter.
            mind.settle();
            let found = self.first_fault(mind).map(Err).or(found)?;
            mind.with(self.id, |group, _| group.resolve(doubt));
            Some(found)
        })
    }

    fn first_fault(&self, mind: &mut Mind) -> Option<Fault> {
        let group = mind.groups.get_mut(&self.id)?;
        group.stop_if_due(Duration::MAX);
        group.fault.clone()
    }

    fn monitor(&self) -> &Monitor {
        self.member.monitor()
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        if !self.member.is_inherited() {
            self.monitor().tell(|mind| mind.leave(self.id));
        }
    }
}

fn derive(parent: GroupId, words: impl IntoIterator<Item = u64>) -> GroupId {
    let mut hash = Sha256::new_with_prefix(parent.to_le_bytes());
    words.into_iter().for_each(|word| hash.update(word.to_le_bytes()));
    // The small numbers are taken.
    u64::from_le_bytes(hash.finalize().as_chunks().0[0]) | 1 << 63
}
