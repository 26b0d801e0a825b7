//! Reductions as expressions over the ranks' shares.

use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::{FlawKind, Order};

/// An expression. Two are the same number exactly if they give the same bits under any operator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Sum(usize);

struct Facts {
    /// How often each rank's share is in it.
    shares: Vec<u8>,
    /// The ranks of its leftmost and rightmost shares.
    ends: (usize, usize),
    order: Order,
}

pub(super) struct Sums {
    facts: Vec<Facts>,
    known: FxHashMap<(Sum, Sum), Sum>,
}

impl Sums {
    pub(super) fn among(size: usize) -> Self {
        let share = |rank| {
            let shares = (0..size).map(|other| u8::from(other == rank)).collect();
            Facts { shares, ends: (rank, rank), order: Order::Serial }
        };
        Self { facts: (0..size).map(share).collect(), known: FxHashMap::default() }
    }

    pub(super) fn share(rank: usize) -> Sum {
        Sum(rank)
    }

    pub(super) fn reduce(&mut self, left: Sum, right: Sum) -> Sum {
        *self.known.entry((left, right)).or_insert_with(|| {
            let a = &self.facts[left.0];
            let b = &self.facts[right.0];
            let order = if a.ends.1 >= b.ends.0 {
                Order::Any
            } else if b.ends.0 == b.ends.1 {
                a.order.min(b.order)
            } else {
                a.order.min(b.order).min(Order::Ranked)
            };
            let shares =
                a.shares.iter().zip(&b.shares).map(|(a, b)| a.saturating_add(*b)).collect();
            self.facts.push(Facts { shares, ends: (a.ends.0, b.ends.1), order });
            Sum(self.facts.len() - 1)
        })
    }

    /// Checks that `sum` has the shares of `ranks` and no others, each at most `most` times.
    pub(super) fn expect(&self, sum: Sum, ranks: Range<usize>, most: u8) -> Result<(), FlawKind> {
        for (rank, &times) in self.facts[sum.0].shares.iter().enumerate() {
            if times > if ranks.contains(&rank) { most } else { 0 } {
                return Err(FlawKind::Surplus(rank));
            } else if times == 0 && ranks.contains(&rank) {
                return Err(FlawKind::Lacks(rank));
            }
        }
        Ok(())
    }

    pub(super) fn order(&self, sum: Sum) -> Order {
        self.facts[sum.0].order
    }
}
