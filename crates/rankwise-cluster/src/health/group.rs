//! One group, as one member's monitor sees it: who is still in it, and whether their calls agree.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use super::agreement::Agreement;
use super::census::Census;
use super::note::{Complaint, Doubt, GroupId, Word};
use super::post::Post;
use super::vigil::{self, Vigil};
use super::{CallWords, Fault, Limits, Loss, Subject};

/// What a group may use of its monitor.
pub(super) struct Scene<'a> {
    pub(super) vigil: &'a Vigil,
    pub(super) post: &'a mut Post,
    pub(super) limits: &'a Limits,
    pub(super) now: Duration,
}

/// The members of a group.
pub(super) struct Roll {
    pub(super) id: GroupId,
    pub(super) ranks: Arc<[usize]>,
    /// This rank's place among them.
    pub(super) own: usize,
    /// Those that have dropped the group, as far as this rank has heard.
    left: HashMap<usize, Option<u64>>,
}

impl Roll {
    pub(super) fn absence(&self, rank: usize, vigil: &Vigil) -> Option<Loss> {
        self.left.get(&rank).map(|&last| Loss::Left(last)).or_else(|| vigil.absence(rank))
    }

    pub(super) fn present(&self, vigil: &Vigil) -> impl Iterator<Item = usize> {
        self.ranks.iter().copied().filter(|&rank| self.absence(rank, vigil).is_none())
    }

    /// The member that takes a census or brings survivors together. It only ever moves up.
    pub(super) fn leader(&self, vigil: &Vigil) -> usize {
        self.present(vigil).next().unwrap_or(vigil.rank)
    }

    fn tell_neighbours(&self, word: &Word, scene: &mut Scene) {
        let is_there = |place: usize| self.absence(self.ranks[place], scene.vigil).is_none();
        for place in vigil::neighbours(self.own, self.ranks.len(), is_there) {
            scene.post.tell(self.ranks[place], self.id, word.clone());
        }
    }
}

/// Whose troubles break a group too, since its members may wait for one that has stopped to deal
/// with them.
#[derive(Clone)]
pub(super) struct Family {
    /// Those of the job, or of the survivors, that it descends from.
    pub(super) ranks: Arc<[usize]>,
    /// The groups on the way down to it.
    pub(super) ancestors: Vec<GroupId>,
}

pub(super) struct Group {
    pub(super) roll: Roll,
    pub(super) family: Family,
    pub(super) subject: Arc<dyn Subject>,
    pub(super) fault: Option<Fault>,
    /// When the subject is to be stopped, if it is still to be.
    stop_at: Option<Duration>,
    /// The member that left earliest, and the last call that it made.
    ceiling: Option<(u64, usize)>,

    /// This rank's latest call and whether it was complete, and since when that is so.
    pub(super) progress: ((u64, bool), Duration),
    has_complained: bool,
    /// The calls that the member before has told of, and what the one after has been told.
    heard: Vec<(usize, CallWords)>,
    told: Option<(usize, Word)>,

    /// The errors that this rank is looking into.
    pub(super) doubts: Vec<Doubt>,
    /// What the peers that it has asked about them are looking into, once they have said.
    pub(super) answers: HashMap<usize, Option<Doubt>>,
    census: Option<Census>,
    pub(super) agreement: Agreement,
}

impl Group {
    /// `rank` is among `ranks`.
    pub(super) fn new(
        (id, ranks): (GroupId, Arc<[usize]>),
        family: Family,
        subject: Arc<dyn Subject>,
        rank: usize,
        now: Duration,
    ) -> Self {
        let own = ranks.iter().position(|&it| it == rank).expect("it is a member");
        Self {
            roll: Roll { id, ranks, own, left: HashMap::new() },
            family,
            subject,
            fault: None,
            stop_at: None,
            ceiling: None,
            progress: ((0, true), now),
            has_complained: false,
            heard: Vec::new(),
            told: None,
            doubts: Vec::new(),
            answers: HashMap::new(),
            census: None,
            agreement: Agreement::default(),
        }
    }

    /// The first fault stays. The calls end at `when`, or when an earlier fault said.
    pub(super) fn fail(&mut self, fault: &Fault, when: Duration) {
        if self.fault.is_none() {
            (self.fault, self.stop_at) = (Some(fault.clone()), Some(when));
        }
        self.stop_at = self.stop_at.map(|earlier| earlier.min(when));
    }

    pub(super) fn stop_if_due(&mut self, now: Duration) {
        if let (Some(_), Some(fault)) = (self.stop_at.take_if(|when| *when <= now), &self.fault) {
            self.subject.stop(fault);
        }
    }

    pub(super) fn resolve(&mut self, doubt: Doubt) {
        self.doubts.iter().position(|&it| it == doubt).map(|place| self.doubts.remove(place));
        if self.doubts.is_empty() {
            self.answers.clear();
        }
    }

    pub(super) fn hear(&mut self, peer: usize, word: Word, scene: &mut Scene) {
        match word {
            Word::Calls(calls) => self.heard = calls,
            Word::Left(rank, last) => self.note_leaving(rank, last, scene),
            Word::Ask => {
                let position = Word::Position(
                    self.subject.calls(),
                    *self.doubts.first().unwrap_or(&Doubt::Nothing),
                );
                scene.post.tell(peer, self.roll.id, position);
            }
            Word::Position(calls, doubt) => {
                self.answers.entry(peer).and_modify(|answer| *answer = Some(doubt));
                self.census.iter_mut().for_each(|it| it.note(peer, calls.last().copied()));
                let theirs: Vec<_> = calls.into_iter().map(|call| (peer, call)).collect();
                self.compare(&self.subject.calls(), &theirs, scene);
            }
            Word::Stuck(complaint) if self.fault.is_none() => match &mut self.census {
                Some(census) => census.join(complaint),
                None => self.census = Some(Census::start(peer, complaint, &self.roll, scene)),
            },
            Word::Stuck(_) => scene.post.bring_up_to_date(peer),
            Word::Warning(fault) => {
                scene.post.warnings.push(format!("rank {} waits: {fault}", scene.vigil.rank))
            }
            Word::Ready(_) | Word::Propose(_) | Word::Accept(_) | Word::Denied(..) => {
                self.agreement.hear(peer, word, &self.roll, scene);
            }
        }
    }

    /// Acts on what has been heard.
    pub(super) fn review(&mut self, scene: &mut Scene) {
        if let Some((last, rank)) = self.ceiling.filter(|_| self.fault.is_none())
            && self.subject.calls().last().is_some_and(|latest| latest[0] > last)
        {
            scene.post.break_group(self.roll.id, Fault::Lost { rank, how: Loss::Left(Some(last)) });
        }
        if let Some(census) = self.census.take_if(|it| it.is_over(&self.roll, scene)) {
            census.conclude(&self.roll, &*self.subject, scene);
        }
        self.agreement.advance(&self.roll, self.fault.as_ref(), scene);
    }

    /// Looks at this rank's calls, and shows them to the next member.
    pub(super) fn tick(&mut self, scene: &mut Scene) {
        let (calls, now) = (self.subject.calls(), scene.now);
        let Some(&latest) = calls.last().filter(|_| self.fault.is_none()) else {
            return self.pass_on(&calls, scene);
        };
        let progress = (latest[0], self.subject.completed() >= latest[0]);
        if progress != self.progress.0 {
            (self.progress, self.has_complained) = ((progress, now), false);
        }
        let after = scene.limits.warning;
        if !progress.1 && !self.has_complained && now - self.progress.1 >= after {
            self.has_complained = true;
            let complaint = Complaint { call: latest, after, otherwise: None };
            scene.post.tell(self.roll.leader(scene.vigil), self.roll.id, Word::Stuck(complaint));
        }
        self.compare(&calls, &self.heard, scene);
        self.pass_on(&calls, scene);
    }

    /// The ranks whose silence would hold this one up.
    pub(super) fn add_concerns(&self, vigil: &Vigil, concerns: &mut BTreeSet<usize>) {
        concerns.extend(self.answers.keys());
        self.agreement.add_concerns(&self.roll, vigil, concerns);
    }

    /// Tells the others that this rank makes no more calls.
    pub(super) fn leave(self, scene: &mut Scene) {
        let last = self.subject.completed();
        // To have left counts as having exited, which one that goes on among survivors has not.
        if scene.post.survivors(self.roll.id).is_none() {
            self.roll.tell_neighbours(&Word::Left(scene.vigil.rank, Some(last)), scene);
        }
    }

    /// When all leave after the same call, as they should, each passes this on only once.
    fn note_leaving(&mut self, rank: usize, last: Option<u64>, scene: &mut Scene) {
        let known = self.roll.left.entry(rank).or_default();
        *known = known.or(last);
        if let Some(last) = last.filter(|&last| self.ceiling.is_none_or(|it| last < it.0)) {
            self.ceiling = Some((last, rank));
            self.roll.tell_neighbours(&Word::Left(rank, Some(last)), scene);
        }
    }

    /// Calls that this rank has yet to make go on too, so that it doesn't hide a difference between
    /// the members on either side.
    fn pass_on(&mut self, calls: &[CallWords], scene: &mut Scene) {
        let (Roll { ranks, own, .. }, rank) = (&self.roll, scene.vigil.rank);
        let mut later = ranks[own + 1..].iter().chain(&ranks[..*own]).copied();
        let next = later.find(|&it| self.roll.absence(it, scene.vigil).is_none());
        let latest = calls.last().map_or(0, |call| call[0]);
        let ahead = self.heard.iter().copied().filter(|(_, call)| call[0] > latest);
        let mut all: Vec<_> = calls.iter().map(|&call| (rank, call)).chain(ahead).collect();
        all.truncate(2 * calls.len().max(32));
        let Some(next) = next.filter(|_| self.fault.is_none() && !all.is_empty()) else { return };
        let telling = (next, Word::Calls(all));
        if self.told.as_ref() != Some(&telling) {
            scene.post.tell(next, self.roll.id, telling.1.clone());
            self.told = Some(telling);
        }
    }

    fn compare(&self, ours: &[CallWords], theirs: &[(usize, CallWords)], scene: &mut Scene) {
        let differs = |&(peer, other): &(usize, CallWords)| {
            let own = ours.iter().find(|own| own[0] == other[0] && **own != other)?;
            Some([(scene.vigil.rank, *own), (peer, other)])
        };
        if let Some(mut pair) = theirs.iter().find_map(differs).filter(|_| self.fault.is_none()) {
            pair.sort_unstable();
            let (ranks, calls) = (pair.map(|it| it.0), pair.map(|it| self.subject.describe(it.1)));
            scene
                .post
                .break_group(self.roll.id, Fault::Mismatch { call: pair[0].1[0], ranks, calls });
        }
    }
}
