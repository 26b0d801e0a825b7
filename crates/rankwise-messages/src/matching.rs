//! The match queues: posted receives and unexpected messages. No I/O happens here.
//!
//! Both are indexed by filter and then by age, so a match takes a few searches of a tree, however
//! many others wait.

use std::collections::{BTreeMap, BTreeSet};

use rankwise_transport::progress::Completions;
use rustc_hash::FxHashMap;

use crate::message::{Arrival, Excess, Filter, Status};
use crate::transfer::{Record, Transfer};

/// What a posted operation does with its message.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    Receive,
    Probe,
    /// It sets the message aside, under its own number.
    MatchedProbe,
}

/// Where an unexpected message's bytes are.
pub(crate) enum Body {
    Eager(Vec<u8>),
    /// With the sender, in its rendezvous of this number.
    Rendezvous(u64),
    /// In a send of this rank's own.
    Own(Transfer),
    /// In the buffer of a receive that was withdrawn, or on their way there.
    Withdrawn,
    /// Here, out of such a buffer. They count against no one's credit.
    Restored(Vec<u8>),
}

pub(crate) struct Unexpected {
    pub(crate) arrival: Arrival,
    pub(crate) body: Body,
}

/// Who gets a message that has just come.
pub(crate) enum Taker {
    /// It may lack room, if it drops what is too long.
    Receive(Transfer),
    /// It is to be [kept](MatchQueues::keep), for the matched probe of this number if there is one.
    Nobody(Arrival, Option<u64>),
}

/// A filter and an age, in words that compare quickly.
type Key = (u64, u64, u64);

/// Which of source and tag a filter leaves open, a bit each.
fn pattern(filter: Filter) -> usize {
    usize::from(filter.source.is_none()) | usize::from(filter.tag.is_none()) << 1
}

#[inline]
fn key(filter: Filter, age: u64) -> Key {
    let source = filter.source.unwrap_or(0) as u64;
    (source << 2 | pattern(filter) as u64, filter.tag.unwrap_or(0), age)
}

/// The filter of that `pattern` which passes a message, if one does.
#[inline]
fn filter_for(status: Status, pattern: usize) -> Option<Filter> {
    let source = (pattern & 1 == 0).then_some(status.source);
    let tag = (pattern & 2 == 0).then_some(status.tag);
    (tag.is_some() || status.has_public_tag()).then_some(Filter { source, tag })
}

/// Nothing in `posted` matches anything in `unexpected`.
#[derive(Default)]
pub(crate) struct MatchQueues {
    posted: BTreeMap<Key, (Purpose, Transfer)>,
    /// How many are posted, by pattern, and by the source that they name.
    patterns: [usize; 4],
    sources: FxHashMap<usize, usize>,

    /// By the number of their arrival.
    unexpected: FxHashMap<u64, Unexpected>,
    /// Each of them under each filter that passes it, of the patterns that have been asked for.
    index: BTreeSet<Key>,
    is_indexed: [bool; 4],
    /// By the number of the matched probe that has set it aside.
    claimed: FxHashMap<u64, Unexpected>,
    arrivals: u64,
}

impl MatchQueues {
    #[inline]
    pub(crate) fn has_posted(&self) -> bool {
        !self.posted.is_empty()
    }

    #[inline]
    pub(crate) fn has_unexpected(&self) -> bool {
        !self.unexpected.is_empty()
    }

    /// Whether a message from `rank` may be wanted.
    #[inline]
    pub(crate) fn awaits(&self, rank: usize) -> bool {
        self.has_posted()
            && (self.awaits_anyone() || self.sources.get(&rank).is_some_and(|&count| count > 0))
    }

    #[inline]
    pub(crate) fn awaits_anyone(&self) -> bool {
        self.patterns[1] + self.patterns[3] > 0
    }

    /// Finds the first receive or matched probe that a new message suits.
    #[inline]
    pub(crate) fn arrive(&mut self, status: Status, done: &mut Completions) -> Taker {
        self.arrivals += 1;
        self.find_taker(Arrival { number: self.arrivals, status }, done)
    }

    /// Plain probes on the way learn of the message, and receives that leave it as too long fail.
    #[inline]
    pub(crate) fn find_taker(&mut self, arrival: Arrival, done: &mut Completions) -> Taker {
        while let Some(key) = self.first_posted(arrival.status)
            && let Some((purpose, transfer)) = self.take_posted(key)
        {
            if purpose != Purpose::Receive {
                transfer.finish(Ok(arrival.status), done);
                if purpose == Purpose::MatchedProbe {
                    return Taker::Nobody(arrival, Some(key.2));
                }
            } else if let Some(transfer) = unless_too_short(transfer, arrival, done) {
                return Taker::Receive(transfer);
            }
        }
        Taker::Nobody(arrival, None)
    }

    #[inline]
    fn first_posted(&self, status: Status) -> Option<Key> {
        let patterns = (0..4).filter(|&pattern| self.patterns[pattern] > 0);
        let firsts = patterns.filter_map(|pattern| {
            let start = key(filter_for(status, pattern)?, 0);
            let (&found, _) = self.posted.range(start..).next()?;
            ((found.0, found.1) == (start.0, start.1)).then_some(found)
        });
        firsts.min_by_key(|key| key.2)
    }

    #[inline]
    fn take_posted(&mut self, key: Key) -> Option<(Purpose, Transfer)> {
        let posted = self.posted.remove(&key)?;
        let filter = posted.1.record.address;
        self.patterns[pattern(filter)] -= 1;
        if let Some(count) = filter.source.and_then(|source| self.sources.get_mut(&source)) {
            *count -= 1;
        }
        Some(posted)
    }

    /// Takes out a receive or a probe, unless something has matched it.
    pub(crate) fn cancel(&mut self, record: &Record) -> Option<Transfer> {
        Some(self.take_posted(key(record.address, record.number))?.1)
    }

    /// Takes out all receives and probes whose source `is_chosen`.
    pub(crate) fn cancel_all(
        &mut self,
        is_chosen: impl Fn(Option<usize>) -> bool,
    ) -> Vec<Transfer> {
        let chosen = self.posted.iter().filter(|(_, it)| is_chosen(it.1.record.address.source));
        let keys: Vec<_> = chosen.map(|(&key, _)| key).collect();
        keys.into_iter().filter_map(|key| Some(self.take_posted(key)?.1)).collect()
    }

    /// Gives a receive the first message that suits it, and tells a probe of it. Without one, the
    /// operation is posted.
    #[inline]
    pub(crate) fn post(
        &mut self,
        purpose: Purpose,
        transfer: Transfer,
        done: &mut Completions,
    ) -> Option<(Unexpected, Transfer)> {
        let Record { address: filter, number, .. } = *transfer.record;
        let Some(arrival) = self.first_unexpected(filter) else {
            self.patterns[pattern(filter)] += 1;
            if let Some(source) = filter.source {
                *self.sources.entry(source).or_default() += 1;
            }
            self.posted.insert(key(filter, number), (purpose, transfer));
            return None;
        };
        if purpose == Purpose::Receive {
            let transfer = unless_too_short(transfer, arrival, done)?;
            return Some((self.take_unexpected(arrival.number)?, transfer));
        }
        if purpose == Purpose::MatchedProbe {
            let message = self.take_unexpected(arrival.number)?;
            self.claimed.insert(number, message);
        }
        transfer.finish(Ok(arrival.status), done);
        None
    }

    #[inline]
    fn first_unexpected(&mut self, filter: Filter) -> Option<Arrival> {
        if !self.has_unexpected() {
            return None;
        }
        let pattern = pattern(filter);
        if !std::mem::replace(&mut self.is_indexed[pattern], true) {
            let keys = self.unexpected.values().filter_map(|Unexpected { arrival, .. }| {
                Some(key(filter_for(arrival.status, pattern)?, arrival.number))
            });
            self.index.append(&mut keys.collect());
        }
        let (_, _, number) = self.index.range(key(filter, 0)..=key(filter, u64::MAX)).next()?;
        Some(self.unexpected[number].arrival)
    }

    fn keys(&self, arrival: Arrival) -> impl Iterator<Item = Key> + use<> {
        let is_indexed = self.is_indexed;
        let filters = (0..4).filter(move |&pattern| is_indexed[pattern]);
        filters.filter_map(move |it| Some(key(filter_for(arrival.status, it)?, arrival.number)))
    }

    /// Keeps a message that has found no receive.
    pub(crate) fn keep(&mut self, arrival: Arrival, claim: Option<u64>, body: Body) {
        let message = Unexpected { arrival, body };
        if let Some(probe) = claim {
            self.claimed.insert(probe, message);
        } else {
            self.index.extend(self.keys(arrival));
            self.unexpected.insert(arrival.number, message);
        }
    }

    fn take_unexpected(&mut self, number: u64) -> Option<Unexpected> {
        let message = self.unexpected.remove(&number)?;
        for key in self.keys(message.arrival) {
            self.index.remove(&key);
        }
        Some(message)
    }

    /// The message that the matched probe `number` has set aside.
    pub(crate) fn take_claimed(&mut self, number: u64) -> Option<Unexpected> {
        self.claimed.remove(&number)
    }

    /// Gives a message that was withdrawn its bytes, if it is still here. Without any, it is lost.
    pub(crate) fn restore(&mut self, number: u64, bytes: Option<Vec<u8>>) {
        let Some(bytes) = bytes else {
            self.take_unexpected(number);
            return self.claimed.retain(|_, message| message.arrival.number != number);
        };
        let mut claimed = self.claimed.values_mut();
        let message = self.unexpected.get_mut(&number);
        if let Some(message) = message.or_else(|| claimed.find(|it| it.arrival.number == number)) {
            message.body = Body::Restored(bytes);
        }
    }

    /// Takes out all messages.
    pub(crate) fn drain(&mut self) -> Vec<Unexpected> {
        self.index.clear();
        self.unexpected.drain().chain(self.claimed.drain()).map(|(_, message)| message).collect()
    }
}

/// Matches a receive with a message, unless it fails and leaves that.
#[inline]
fn unless_too_short(
    transfer: Transfer,
    arrival: Arrival,
    done: &mut Completions,
) -> Option<Transfer> {
    if arrival.status.bytes <= transfer.bytes.len {
        // So that a receive which is withdrawn can put its message back.
        _ = transfer.record.matched.set(arrival);
    } else if transfer.excess == Excess::Leave {
        return transfer.with_room_for(arrival.status, done);
    }
    Some(transfer)
}

#[cfg(test)]
mod tests {
    use rankwise_transport::Span;

    use super::*;

    /// The rule that the indexes must keep: the oldest that suits, found by looking at all.
    #[test]
    fn any_mixture_of_filters_matches_as_a_search_in_order_would() {
        let mut queues = MatchQueues::default();
        let done = &mut Completions::default();
        let mut posted: Vec<(u64, Filter)> = Vec::new();
        let mut kept: Vec<Arrival> = Vec::new();
        let mut seed = 1u64;
        let mut draw = |choices: u64| {
            seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            (seed >> 33) % choices
        };
        for number in 0..20_000 {
            let source = draw(3) as usize;
            let tag = [0, 1, 2, 1 << 40][draw(4) as usize];
            if draw(2) == 0 {
                let status = Status { source, tag, bytes: 0 };
                let expected = posted.iter().position(|(_, filter)| filter.passes(&status));
                match queues.arrive(status, done) {
                    Taker::Receive(it) => {
                        assert_eq!(it.record.number, posted.remove(expected.unwrap()).0)
                    }
                    Taker::Nobody(arrival, claim) => {
                        assert_eq!(expected, None);
                        queues.keep(arrival, claim, Body::Withdrawn);
                        kept.push(arrival);
                    }
                }
                continue;
            }
            let source = (draw(4) > 0).then_some(source);
            let filter = Filter { source, tag: (draw(4) > 0).then_some(tag) };
            let expected = kept.iter().position(|it| filter.passes(&it.status));
            let record = Record::new(number, filter, false);
            // SAFETY: it has no bytes.
            let receive = unsafe { Transfer::new(Span::EMPTY, Excess::Leave, record) };
            let found = queues.post(Purpose::Receive, receive, done).map(|it| it.0.arrival.number);
            assert_eq!(found, expected.map(|place| kept.remove(place).number));
            if found.is_none() {
                posted.push((number, filter));
            }
        }
    }
}
