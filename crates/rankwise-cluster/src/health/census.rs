//! Finds the ranks that haven't entered a call. One member asks all, however many wait.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use super::group::{Roll, Scene};
use super::note::{Complaint, Word};
use super::{CallWords, Fault, Subject};

/// How long the members have to answer.
pub(super) const ANSWERING: Duration = Duration::from_secs(1);

pub(super) struct Census {
    complainer: usize,
    complaint: Complaint,
    started: Duration,
    /// Each member's latest call.
    answers: HashMap<usize, Option<CallWords>>,
}

impl Census {
    pub(super) fn start(
        complainer: usize,
        complaint: Complaint,
        roll: &Roll,
        scene: &mut Scene,
    ) -> Self {
        roll.present(scene.vigil).for_each(|rank| scene.post.tell(rank, roll.id, Word::Ask));
        Self { complainer, complaint, started: scene.now, answers: HashMap::new() }
    }

    /// A fatal complaint takes the place of one that asks for a warning.
    pub(super) fn join(&mut self, complaint: Complaint) {
        if self.complaint.otherwise.is_none() && complaint.otherwise.is_some() {
            self.complaint = complaint;
        }
    }

    pub(super) fn note(&mut self, rank: usize, latest: Option<CallWords>) {
        self.answers.insert(rank, latest);
    }

    pub(super) fn is_over(&self, roll: &Roll, scene: &Scene) -> bool {
        scene.now >= self.started + ANSWERING
            || roll.present(scene.vigil).all(|rank| self.answers.contains_key(&rank))
    }

    pub(super) fn conclude(self, roll: &Roll, subject: &dyn Subject, scene: &mut Scene) {
        let Complaint { call, after, otherwise } = self.complaint;
        let mut by_last_call = BTreeMap::<_, Vec<usize>>::new();
        for rank in roll.present(scene.vigil) {
            let answer = self.answers.get(&rank).copied();
            if answer.flatten().is_none_or(|latest| latest[0] < call[0]) {
                by_last_call.entry(answer).or_default().push(rank);
            }
        }
        let describe = |(answer, mut ranks): (Option<Option<CallWords>>, Vec<usize>)| {
            ranks.sort_unstable();
            let last = match answer {
                None => "gave no answer".into(),
                Some(None) => "made no call yet".into(),
                Some(Some(last)) => format!("last made {}", subject.describe(last)),
            };
            (ranks, last)
        };
        let absent: Vec<_> = by_last_call.into_iter().map(describe).collect();
        let call = subject.describe(call);
        let found = (!absent.is_empty()).then_some(Fault::Absent { call, after, absent });
        match (otherwise, found) {
            (Some(otherwise), found) => scene.post.break_group(roll.id, found.unwrap_or(otherwise)),
            (None, Some(found)) => scene.post.tell(self.complainer, roll.id, Word::Warning(found)),
            (None, None) => {}
        }
    }
}
