//! What each rank puts into a call and must get out of it, worked out serially.

use std::ops::Range;

use rankwise::Collective::*;

use crate::{Case, Scalar};

/// Data repeats after this many elements, which keeps large calls cheap to predict. It is a prime,
/// so that no slip by a few tiles or blocks maps the data onto itself.
const PERIOD: usize = 1009;

/// One rank's part in a call. A buffer that only the root uses is empty on the others.
pub(crate) struct Part<T> {
    pub(crate) input: Vec<T>,
    pub(crate) output: Vec<T>,
    /// Where the two start in the one buffer of a call in place.
    pub(crate) input_at: usize,
    pub(crate) output_at: usize,
}

impl<T: Scalar> Part<T> {
    /// Each rank's input is the start of an endless stream of its own. So each output is made of
    /// stretches of those streams, or of their reduction.
    pub(crate) fn of(case: &Case, seed: u64, rank: usize, size: usize) -> Self {
        let sample = |from: usize, at: usize| {
            T::sample(mix(mix(seed) ^ (from * PERIOD + at) as u64), case.op)
        };
        let stream = |from, stretch| periodic(stretch, |at| sample(from, at));
        let reduction = |ranks: Range<usize>, stretch| {
            periodic(stretch, |at| {
                let terms = ranks.clone().map(|from| (sample(from, at), case.op_on(from)));
                T::fold(&terms.collect::<Vec<_>>())
            })
        };
        let block = |of| nth_block(of, |rank| case.count(rank));
        let pair = |from, to| nth_block(to, |to| case.pair_count(from, to, size));
        let gathered = || (0..size).flat_map(|from| stream(from, 0..case.count(from))).collect();

        let (own, all, is_root) = (case.count(rank), block(size - 1).end, rank == case.root);
        let (input_len, output) = match case.collective {
            AllReduce => (own, reduction(0..size, 0..own)),
            Reduce if is_root => (own, reduction(0..size, 0..own)),
            Reduce => (own, vec![]),
            Broadcast => (if is_root { own } else { 0 }, stream(case.root, 0..own)),
            Scan => (own, reduction(0..rank + 1, 0..own)),
            ExclusiveScan if rank == 0 => (own, vec![case.op.identity(); own]),
            ExclusiveScan => (own, reduction(0..rank, 0..own)),
            AllGather => (own, gathered()),
            Gather => (own, if is_root { gathered() } else { vec![] }),
            ReduceScatter => (all, reduction(0..size, block(rank))),
            Scatter => (if is_root { all } else { 0 }, stream(case.root, block(rank))),
            AllToAll => {
                let received = (0..size).flat_map(|from| stream(from, pair(from, rank)));
                (pair(rank, size - 1).end, received.collect())
            }
            Barrier => (0, vec![]),
            other => unimplemented!("the reference lacks {other}"),
        };
        let (input_at, output_at) = match (case.collective, is_root) {
            (AllGather, _) | (Gather, true) => (block(rank).start, 0),
            (ReduceScatter, _) | (Scatter, true) => (0, block(rank).start),
            _ => (0, 0),
        };
        Self { input: stream(rank, 0..input_len), output, input_at, output_at }
    }
}

/// Where block `n` lies among blocks that are laid end to end.
fn nth_block(n: usize, len: impl Fn(usize) -> usize) -> Range<usize> {
    let start = (0..n).map(&len).sum();
    start..start + len(n)
}

/// A stretch of the stream whose first period `element` gives.
fn periodic<T: Copy>(stretch: Range<usize>, element: impl Fn(usize) -> T) -> Vec<T> {
    let period: Vec<T> = stretch.clone().take(PERIOD).map(|at| element(at % PERIOD)).collect();
    let mut elements = period.repeat(stretch.len().div_ceil(PERIOD));
    elements.truncate(stretch.len());
    elements
}

/// SplitMix64.
fn mix(state: u64) -> u64 {
    let x = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ x >> 31
}
