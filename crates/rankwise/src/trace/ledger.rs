//! Finds the straggler from the times at which ranks enter calls. It does no I/O.
//!
//! A call is *settled* once all its ranks have reported their entries. The last of them is charged
//! with its *delay*: the time since the last but one. So a rank that is late only because it has
//! waited for the straggler is charged with little.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::slice::{Line, Roster, list, micros};

/// A delay from which a call gets a slice of its own.
const NOTABLE: u64 = 1_000_000;
/// Bounds on what is kept of calls that some rank never reports.
const MOST_CALLS: usize = 1 << 15;
const MOST_GROUPS: usize = 1 << 10;

/// How often each of `size` ranks reports. They take turns on one file.
pub(super) fn period(size: usize) -> Duration {
    Duration::from_millis(100.max(5 * size as u64))
}

/// A rank has entered a call.
pub(super) struct Entry {
    pub(super) group: Arc<Roster>,
    pub(super) call: u64,
    pub(super) time: u64,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Ledger {
    /// The ranks that write to this file. Others have no part in it.
    ranks: BTreeMap<usize, Account>,
    /// The groups that have unsettled calls.
    groups: BTreeMap<u64, Group>,
    latest: u64,
    pub(super) full_since: Option<u64>,
}

#[derive(Default, Serialize, Deserialize)]
struct Account {
    /// Its settled calls, those that it entered last, and their delays.
    calls: u64,
    last: u64,
    delay: u64,
    /// The lines of its slices that are under way.
    open: String,
}

#[derive(Serialize, Deserialize)]
struct Group {
    name: String,
    /// Each member's latest call.
    entered: BTreeMap<usize, u64>,
    unsettled: BTreeMap<u64, Arrivals>,
    /// When a member was last in a call.
    busy: u64,
}

/// How many have entered a call, the times of the last but one and of the last, and that rank.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Arrivals(usize, u64, u64, usize);

/// Ranks that the others of a group have waited for in vain.
struct Absence<'a> {
    ranks: Vec<usize>,
    call: u64,
    group: &'a str,
    delay: u64,
}

impl Ledger {
    /// Comes before the rank's entries.
    pub(super) fn report(&mut self, rank: usize, time: u64, open: String) {
        self.ranks.entry(rank).or_default().open = open;
        self.latest = self.latest.max(time);
    }

    /// Adds a slice to `text` for each call that it settles with a notable delay.
    pub(super) fn enter(&mut self, rank: usize, entry: &Entry, text: &mut Vec<u8>) {
        let Entry { group: roster, call, time } = entry;
        let ranks = &mut self.ranks;
        if self.groups.len() >= MOST_GROUPS && !self.groups.contains_key(&roster.id) {
            let stalest = self.groups.iter().min_by_key(|it| it.1.busy).map(|it| *it.0);
            self.groups.retain(|&id, _| Some(id) != stalest);
        }
        let group = self.groups.entry(roster.id).or_insert_with(|| {
            let present = roster.members.iter().filter(|member| ranks.contains_key(member));
            let entered = present.map(|&it| (it, 0)).collect();
            Group { name: roster.name.clone(), entered, unsettled: BTreeMap::new(), busy: *time }
        });
        // A call that found no plan leaves its number to the next.
        if group.entered.insert(rank, *call) == Some(*call) {
            return;
        }
        let Arrivals(count, before, last, who) = group.unsettled.entry(*call).or_default();
        *count += 1;
        *before = (*before).max((*last).min(*time));
        if (*time, rank) > (*last, *who) {
            *last = *time;
            *who = rank;
        }
        if group.unsettled.len() > MOST_CALLS {
            group.unsettled.pop_last();
        }

        let reached = group.entered.values().copied().min().unwrap_or(0);
        while let Some(first) = group.unsettled.first_entry().filter(|it| *it.key() <= reached) {
            let (call, Arrivals(count, before, last, who)) = first.remove_entry();
            if count < group.entered.len().max(2) {
                continue;
            }
            for &member in group.entered.keys() {
                ranks.entry(member).or_default().calls += 1;
            }
            let account = ranks.entry(who).or_default();
            let delay = last - before;
            account.last += 1;
            account.delay += delay;
            if delay >= NOTABLE {
                let args = json!({ "call": call, "group": group.name });
                let line = Line::new("b", "late", who, args).at("late", before);
                line.write_free(roster.id.wrapping_add(call), Some(last), text);
            }
        }
        if group.entered.values().all(|&call| call == reached) {
            self.groups.remove(&roster.id);
        }
    }

    /// A member was in one of the group's calls at `time`.
    pub(super) fn note_busy(&mut self, group: u64, time: u64) {
        self.groups.entry(group).and_modify(|group| group.busy = group.busy.max(time));
    }

    /// Writes the slices under way, each rank's account and the verdict, and returns that in words.
    pub(super) fn write_findings(&self, size: usize, text: &mut Vec<u8>) -> String {
        let mut instant = |name: &str, category, rank, args, time| {
            Line::new("i", name, rank, args).at(category, time).write(text);
        };
        for (&rank, account) in &self.ranks {
            instant("lateness", "lateness", rank, figures(rank, account), self.latest);
        }
        if let Some(time) = self.full_since {
            instant("the file is full", "note", size, json!({}), time);
        }
        let worst = self.ranks.iter().filter(|it| it.1.last > 0).max_by_key(|it| it.1.delay);
        let (verdict, args) = match (self.longest_absence(size), worst) {
            (Some(Absence { ranks, call, group, delay }), _)
                if worst.is_none_or(|it| it.1.delay < delay) =>
            {
                let who = list(&ranks);
                let waited = duration(delay);
                let verdict = format!("{who} was not seen in call {call} of {group} for {waited}");
                (
                    verdict,
                    json!({ "rank": ranks[0], "absent_from": call, "delay_us": micros(delay) }),
                )
            }
            (_, Some((&rank, account @ Account { calls, last, delay, .. }))) => {
                let delay = duration(*delay);
                let verdict =
                    format!("rank {rank} entered {last} of {calls} calls last, by {delay} in all");
                (verdict, figures(rank, account))
            }
            (_, None) => ("none".into(), json!({})),
        };
        let verdict = match self.ranks.len() {
            present if present < size => format!("straggler among {present} of {size}: {verdict}"),
            _ => format!("straggler: {verdict}"),
        };
        instant(&verdict, "straggler", size, args, self.latest);
        for account in self.ranks.values() {
            text.extend(account.open.as_bytes());
        }
        verdict
    }

    fn longest_absence(&self, size: usize) -> Option<Absence<'_>> {
        // Anything shorter may be an entry that is yet to be reported.
        let least = 3 * period(size).as_nanos() as u64;
        let mut absences = Vec::new();
        let mut waiting = BTreeSet::new();
        for Group { name, entered, unsettled, busy } in self.groups.values() {
            let Some((&call, &Arrivals(_, _, last, _))) = unsettled.first_key_value() else {
                continue;
            };
            let (ranks, present): (Vec<_>, Vec<_>) =
                entered.keys().partition(|it| entered[it] < call);
            let delay = busy.saturating_sub(last);
            if delay >= least && !ranks.is_empty() {
                waiting.extend(present);
                absences.push(Absence { ranks, call, group: name, delay });
            }
        }
        // A rank that itself waits in another group is to blame only if all are.
        let is_free = |rank: &usize| !waiting.contains(rank);
        let mut worst =
            absences.into_iter().max_by_key(|it| (it.ranks.iter().any(is_free), it.delay))?;
        if worst.ranks.iter().any(is_free) {
            worst.ranks.retain(is_free);
        }
        Some(worst)
    }
}

fn figures(rank: usize, &Account { calls, last, delay, .. }: &Account) -> serde_json::Value {
    json!({ "rank": rank, "calls": calls, "entered_last": last, "delay_us": micros(delay) })
}

fn duration(nanos: u64) -> String {
    format!("{:.1?}", Duration::from_nanos(nanos))
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: u64 = 1_000_000;

    fn ledger_of(ranks: std::ops::Range<usize>) -> Ledger {
        let mut ledger = Ledger::default();
        ranks.for_each(|rank| ledger.report(rank, 0, String::new()));
        ledger
    }

    /// Each member enters at its time in milliseconds, if it has one.
    fn call(ledger: &mut Ledger, id: u64, call: u64, members: &[(usize, Option<u64>)]) {
        let group = Arc::new(Roster::subgroup(id, members.iter().map(|it| it.0).collect()));
        for &(rank, time) in members {
            if let Some(time) = time {
                let entry = Entry { group: group.clone(), call, time: time * MS };
                ledger.enter(rank, &entry, &mut Vec::new());
            }
        }
    }

    fn verdict(ledger: &Ledger, size: usize) -> String {
        ledger.write_findings(size, &mut Vec::new())
    }

    #[test]
    fn a_rank_that_waited_for_the_straggler_is_not_blamed() {
        let mut ledger = ledger_of(0..3);
        call(&mut ledger, 1, 1, &[(1, Some(50)), (2, Some(0))]);
        call(&mut ledger, 2, 1, &[(2, Some(52)), (0, Some(0)), (1, Some(51))]);
        let expected = "straggler: rank 1 entered 1 of 2 calls last, by 50.0ms in all";
        assert_eq!(verdict(&ledger, 3), expected);
        assert!(ledger.groups.is_empty());
    }

    #[test]
    fn of_a_chain_of_absent_ranks_the_end_is_blamed() {
        let mut ledger = ledger_of(0..3);
        call(&mut ledger, 1, 4, &[(0, Some(0)), (1, None)]);
        call(&mut ledger, 2, 7, &[(1, Some(1000)), (2, None)]);
        assert_eq!(verdict(&ledger, 3), "straggler: none");
        for group in [1, 2] {
            ledger.note_busy(group, 3000 * MS);
        }
        let expected = "straggler: rank 2 was not seen in call 7 of ranks 1, 2 for 2.0s";
        assert_eq!(verdict(&ledger, 3), expected);
    }

    #[test]
    fn ranks_that_write_another_file_are_not_waited_for() {
        let mut ledger = ledger_of(0..2);
        call(&mut ledger, 1, 1, &[(0, Some(9)), (1, Some(2)), (2, None)]);
        let expected = "straggler among 2 of 3: rank 0 entered 1 of 1 calls last, by 7.0ms in all";
        assert_eq!(verdict(&ledger, 3), expected);
    }

    #[test]
    fn what_never_settles_is_bounded() {
        let mut ledger = ledger_of(0..2);
        let members = [(0, Some(0)), (1, None)];
        (1..=2 * MOST_CALLS as u64).for_each(|number| call(&mut ledger, 0, number, &members));
        assert_eq!(ledger.groups[&0].unsettled.len(), MOST_CALLS);
        (1..=2 * MOST_GROUPS as u64).for_each(|id| call(&mut ledger, id, 1, &members));
        assert_eq!(ledger.groups.len(), MOST_GROUPS);
    }
}
