//! Finds the ranks that haven't entered a call. One member asks all, however many wait.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use super::context::Context;
use super::fault::{Absence, Fault};
use super::membership::Membership;
use super::message::{GroupMessage, StallReport};
use super::subject::CallWords;

/// How long the members have to answer.
pub(super) const ANSWERING: Duration = Duration::from_secs(1);

pub(super) struct StallCheck {
    reporter: usize,
    report: StallReport,
    started: Duration,
    /// Each member's latest call.
    answers: HashMap<usize, Option<CallWords>>,
}

impl StallCheck {
    pub(super) fn start(
        reporter: usize,
        report: StallReport,
        members: &Membership,
        context: &mut Context,
    ) -> Self {
        for rank in members.present(context.detector) {
            members.tell(rank, GroupMessage::Ask, context.outbox);
        }
        Self { reporter, report, started: context.now, answers: HashMap::new() }
    }

    /// A fatal report takes the place of one that asks for a warning.
    pub(super) fn join(&mut self, report: StallReport) {
        if self.report.otherwise.is_none() && report.otherwise.is_some() {
            self.report = report;
        }
    }

    pub(super) fn record(&mut self, rank: usize, latest: Option<CallWords>) {
        self.answers.insert(rank, latest);
    }

    pub(super) fn is_over(&self, members: &Membership, context: &Context) -> bool {
        context.now >= self.started + ANSWERING
            || members.present(context.detector).all(|rank| self.answers.contains_key(&rank))
    }

    pub(super) fn conclude(self, members: &Membership, context: &mut Context) {
        let StallReport { call, after, otherwise } = self.report;
        let mut by_last_call = BTreeMap::<_, Vec<usize>>::new();
        for rank in members.present(context.detector) {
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
                Some(Some(last)) => format!("last made {}", context.subject.describe(last)),
            };
            (ranks, last)
        };
        let absent: Vec<_> = by_last_call.into_iter().map(describe).collect();
        let number = call[0];
        let call = context.subject.describe(call);
        match otherwise {
            Some(stalled) if absent.is_empty() => context.outbox.break_group(members.id, stalled),
            Some(_) => {
                context.outbox.break_group(members.id, Fault::Absent { call, after, absent })
            }
            None if absent.is_empty() => {
                members.tell(self.reporter, GroupMessage::AllEntered(number), context.outbox);
            }
            None => {
                let text = Absence { call: &call, after, absent: &absent }.to_string();
                members.tell(self.reporter, GroupMessage::Warning(text), context.outbox);
            }
        }
    }
}
