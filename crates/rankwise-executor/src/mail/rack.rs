//! Matches messages with receives and probes. No I/O happens here.

use std::collections::VecDeque;

use super::transfer::{Filter, Status, Transfer};

/// Which message a receive wants.
#[derive(Clone, Copy)]
pub(super) enum Wish {
    Any(Filter),
    /// The one that this probe has set aside.
    Claimed(u64),
}

#[derive(Clone, Copy)]
pub(super) struct Probe {
    pub(super) number: u64,
    /// Whether it sets its message aside.
    pub(super) claims: bool,
}

/// A receive or a probe that nothing has matched.
pub(super) struct Posted {
    pub(super) filter: Filter,
    /// A probe's transfer has no bytes.
    pub(super) probe: Option<Probe>,
    pub(super) transfer: Transfer,
}

/// Where an unexpected message's bytes are.
pub(super) enum Body {
    /// Here. They count against the sender's credit.
    Held(Vec<u8>),
    /// With the sender, in its offer of this number.
    Offered(u64),
    /// In a send of this rank's own.
    Own(Transfer),
}

pub(super) struct Unexpected {
    pub(super) status: Status,
    pub(super) body: Body,
    /// The probe that has set it aside.
    claim: Option<u64>,
}

/// Both lists are in the order of arrival, and nothing unclaimed in one matches anything in the other.
#[derive(Default)]
pub(super) struct Rack {
    pub(super) posted: VecDeque<Posted>,
    unexpected: VecDeque<Unexpected>,
    /// Whether all peers are to be read, whatever is posted.
    pub(super) hears_all: bool,
}

/// Who gets a message that has just come.
pub(super) enum Taker {
    /// It may lack room, if it drops what is too long.
    Receive(Transfer),
    /// It is to be kept, for the probe with this number if there is one.
    Nobody(Option<u64>),
}

impl Rack {
    /// Finds the first receive or claim that a message suits. Plain probes on the way learn of it,
    /// and receives that leave it as too long fail.
    #[inline]
    pub(super) fn offer(&mut self, status: Status) -> Taker {
        while let Some(place) = self.posted.iter().position(|it| it.filter.passes(&status))
            && let Some(Posted { probe, transfer, .. }) = self.posted.remove(place)
        {
            if let Some(Probe { number, claims }) = probe {
                transfer.finish(Ok(status));
                if claims {
                    return Taker::Nobody(Some(number));
                }
            } else if let Some(transfer) = unless_too_short(transfer, status) {
                return Taker::Receive(transfer);
            }
        }
        Taker::Nobody(None)
    }

    /// Whether a message from `rank` may be wanted.
    #[inline]
    pub(super) fn awaits(&self, rank: usize) -> bool {
        let names_it = |posted: &Posted| posted.filter.source.is_none_or(|source| source == rank);
        self.hears_all || self.posted.iter().any(names_it)
    }

    #[inline]
    pub(super) fn holds_any(&self) -> bool {
        !self.unexpected.is_empty()
    }

    pub(super) fn keep(&mut self, status: Status, body: Body, claim: Option<u64>) {
        self.unexpected.push_back(Unexpected { status, body, claim });
    }

    /// Gives a receive the first message that suits it. Without one, it is posted.
    #[inline]
    pub(super) fn receive(
        &mut self,
        wish: Wish,
        transfer: Transfer,
    ) -> Option<(Unexpected, Transfer)> {
        match (self.find(wish), wish) {
            (Some(place), _) => {
                let transfer = unless_too_short(transfer, self.unexpected[place].status)?;
                Some((self.unexpected.remove(place)?, transfer))
            }
            (None, Wish::Any(filter)) => {
                self.posted.push_back(Posted { filter, probe: None, transfer });
                None
            }
            (None, Wish::Claimed(_)) => None,
        }
    }

    /// Tells a probe of the first message that suits it. Without one, it is posted.
    pub(super) fn probe(&mut self, filter: Filter, probe: Probe, transfer: Transfer) {
        match self.find(Wish::Any(filter)) {
            Some(place) => {
                self.unexpected[place].claim = probe.claims.then_some(probe.number);
                transfer.finish(Ok(self.unexpected[place].status));
            }
            None => self.posted.push_back(Posted { filter, probe: Some(probe), transfer }),
        }
    }

    /// Puts a message back. Gives it with a receive that has come for it meanwhile, if one has.
    pub(super) fn unclaim(&mut self, number: u64) -> Option<(Unexpected, Transfer)> {
        let place = self.find(Wish::Claimed(number))?;
        match self.offer(self.unexpected[place].status) {
            Taker::Receive(transfer) => Some((self.unexpected.remove(place)?, transfer)),
            Taker::Nobody(claim) => {
                self.unexpected[place].claim = claim;
                None
            }
        }
    }

    /// Takes out what `is_chosen` among the receives and probes.
    pub(super) fn take_posted(&mut self, is_chosen: impl Fn(&Posted) -> bool) -> VecDeque<Posted> {
        let (chosen, others) = std::mem::take(&mut self.posted).into_iter().partition(is_chosen);
        self.posted = others;
        chosen
    }

    pub(super) fn take_unexpected(&mut self) -> VecDeque<Unexpected> {
        std::mem::take(&mut self.unexpected)
    }

    fn find(&self, wish: Wish) -> Option<usize> {
        self.unexpected.iter().position(|it| match wish {
            Wish::Any(filter) => it.claim.is_none() && filter.passes(&it.status),
            Wish::Claimed(number) => it.claim == Some(number),
        })
    }
}

#[inline]
fn unless_too_short(transfer: Transfer, status: Status) -> Option<Transfer> {
    if transfer.drops_excess { Some(transfer) } else { transfer.with_room_for(status) }
}
