//! The families in which rank r pairs with r xor d.

use rankwise_schedule::Collective::{AllReduce, Barrier, ExclusiveScan, Scan};
use rankwise_schedule::Place::{self, Local, Peer, Spare};
use rankwise_schedule::{Order, Outline, Steps, Task, Template};

use crate::phases::{self, Phases};
use crate::{powers_below, tree};

/// Pairs exchange whole vectors, at distances 1, 2, 4, …
///
/// It costs L(α + nβ), and two messages more where p is no power of two. It wins for small
/// all-reduces and scans among many ranks.
#[derive(Clone, Copy, Debug, Default)]
pub struct RecursiveDoubling;

impl Template for RecursiveDoubling {
    fn name(&self) -> &str {
        "recursive-doubling"
    }

    fn outline(&self, task: &Task) -> Option<Outline> {
        let suits = matches!(task.collective(), AllReduce | Scan | ExclusiveScan | Barrier);
        suits.then(|| Outline::whole().in_order(Order::Ranked))
    }

    fn steps(&self, s: &mut Steps) {
        if s.collective().is_scan() {
            return scan(s);
        }
        let cube = Cube::among(s.size());
        cube.fold(s, |_| 0..1);
        if let Some(corner) = cube.corner_of(s.rank()) {
            for distance in powers_below(cube.corners) {
                let partner = cube.rank_at(corner ^ distance);
                s.send([0], partner);
                s.reduce([0], in_rank_order(s, partner), [Local]);
            }
        }
        s.backwards(|s| cube.fold(s, |_| 0..1));
    }
}

/// Pairs exchange halves of what they have left, at distances p/2, p/4, …, and then double back.
///
/// A phase costs α log₂ p + fnβ, with each message in one piece. Where p is no power of two, the
/// spare ranks first fold their whole vectors onto neighbours, for α + nβ more. It wins between
/// hosts whose number is a power of two.
#[derive(Clone, Copy, Debug, Default)]
pub struct HalvingDoubling;

impl Template for HalvingDoubling {
    fn name(&self) -> &str {
        "halving-doubling"
    }

    fn outline(&self, task: &Task) -> Option<Outline> {
        let cube = Cube::among(task.size());
        let (outline, chunks) = match task.collective() {
            AllReduce => (Outline::cut_into(cube.corners), cube.corners),
            _ => (phases::outline(task)?, task.size()),
        };
        Some(outline.gathering(if cube.doubled > 0 { chunks } else { chunks / 2 }))
    }

    fn steps(&self, s: &mut Steps) {
        if s.collective() == AllReduce {
            // The folded ranks needn't own a chunk, so each corner gets an equal one.
            let cube = Cube::among(s.size());
            let phase = |s: &mut Steps| {
                cube.fold(s, |_| 0..cube.corners);
                halve(s, |_, corner| corner);
            };
            phase(s);
            s.backwards(phase);
        } else {
            Phases::of(reduce_scatter, tree::gather).write(s);
        }
    }
}

/// Leaves each corner with the chunks from `first(corner)` up to those of the next.
fn halve(s: &mut Steps, first: fn(Cube, usize) -> usize) {
    let cube = Cube::among(s.size());
    let Some(corner) = cube.corner_of(s.rank()) else { return };
    for distance in powers_below(cube.corners).rev() {
        let half = |corner: usize| {
            let start = corner / distance * distance;
            first(cube, start)..first(cube, start + distance)
        };
        let partner = cube.rank_at(corner ^ distance);
        s.send(half(corner ^ distance), partner);
        s.reduce(half(corner), [Local, Peer(partner)], [Local]);
    }
}

fn reduce_scatter(s: &mut Steps) {
    let cube = Cube::among(s.size());
    let rank = s.rank();
    let size = s.size();
    // A folded rank keeps its own chunk, so that an all-gather doesn't send it that again.
    cube.fold(s, |folded| (0..size).filter(move |&chunk| chunk != folded));
    halve(s, Cube::rank_at);
    match cube.corner_of(rank) {
        None => s.reduce([rank], [Peer(rank - 1), Local], [Local]),
        Some(corner) if corner < cube.doubled => s.send([rank + 1], rank + 1),
        Some(_) => {}
    }
}

/// `Local` holds the reduction of the last d ranks up to this one, and d doubles. An exclusive scan
/// keeps the same without this rank's share beside it.
fn scan(s: &mut Steps) {
    let rank = s.rank();
    let exclusive = s.collective() == ExclusiveScan;
    let arrived = Spare(0);
    let earlier = Spare(1);
    for distance in powers_below(s.size()) {
        s.copy([0], Local, (rank + distance < s.size()).then_some(Peer(rank + distance)));
        let Some(source) = rank.checked_sub(distance).map(Peer) else { continue };
        if exclusive {
            s.copy([0], source, [arrived]);
            s.reduce(
                [0],
                [arrived].into_iter().chain((distance > 1).then_some(earlier)),
                [earlier],
            );
            s.reduce([0], [arrived, Local], (rank + 2 * distance < s.size()).then_some(Local));
        } else {
            s.reduce([0], [source, Local], [Local]);
        }
    }
    s.copy([0], earlier, (exclusive && rank > 0).then_some(Local));
}

/// Both of a pair put the lower rank's share first, so that they get the same bits.
fn in_rank_order(s: &Steps, partner: usize) -> [Place; 2] {
    if partner < s.rank() { [Peer(partner), Local] } else { [Local, Peer(partner)] }
}

/// The largest hypercube among some ranks. Each of its first corners stands for two neighbours, so
/// that all ranks are covered and stay in order.
#[derive(Clone, Copy)]
struct Cube {
    corners: usize,
    doubled: usize,
}

impl Cube {
    fn among(size: usize) -> Self {
        let corners = 1 << size.ilog2();
        Self { corners, doubled: size - corners }
    }

    fn rank_at(self, corner: usize) -> usize {
        corner + corner.min(self.doubled)
    }

    /// `None` for a rank that its neighbour stands for.
    fn corner_of(self, rank: usize) -> Option<usize> {
        match rank.checked_sub(2 * self.doubled) {
            Some(beyond) => Some(self.doubled + beyond),
            None => rank.is_multiple_of(2).then_some(rank / 2),
        }
    }

    /// The ranks that aren't corners hand their `chunks` to their neighbours.
    fn fold<C: Iterator<Item = usize>>(self, s: &mut Steps, chunks: impl Fn(usize) -> C) {
        match self.corner_of(s.rank()) {
            None => s.send(chunks(s.rank()), s.rank() - 1),
            Some(corner) if corner < self.doubled => {
                s.reduce(chunks(s.rank() + 1), [Local, Peer(s.rank() + 1)], [Local]);
            }
            Some(_) => {}
        }
    }
}
