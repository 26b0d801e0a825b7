//! The calls in which all ranks share the work: all-reduce, reduce-scatter, all-gather, all-to-all.
//!
//! The data is a grid of *cells*, with one axis for each tier. On a tier, each team deals the cells
//! that it has among its members, by their coordinate on that axis. The holders of a cell in the
//! different teams then form a team of the next tier.

use std::ops::Range;

use rankwise_schedule::Collective::{self, AllGather, AllReduce, AllToAll, ReduceScatter};
use rankwise_schedule::{Outline, Steps, Task};

use super::tiers::{Position, TIERS, Tiers};
use super::{Composed, Family};

pub(super) struct Sharing<'a> {
    composed: &'a Composed,
    tiers: &'a Tiers<'a>,
    collective: Collective,
    /// One, or for `mesh-2d` two that go through the tiers in opposite orders.
    parts: Vec<Part>,
    /// The pieces of each block.
    pieces: usize,
    /// For `ahc`, where each lane starts in the vector.
    lane_starts: Option<Vec<u64>>,
}

struct Part {
    order: Vec<usize>,
    /// The grid's length on each axis. An all-reduce doesn't deal on its last tier.
    extent: Position,
    /// Its pieces of a block. An all-reduce's cells divide them, and in other calls a cell is a rank
    /// and has these pieces of the rank's block.
    pieces: Range<usize>,
    cell_size: usize,
}

impl Part {
    /// Which tiers work in turn, by their place in `order`, and what each does.
    fn turns(&self, collective: Collective) -> Vec<(usize, Collective)> {
        let last = self.order.len() - 1;
        let inward = |tiers: usize, collective| (0..tiers).map(move |depth| (depth, collective));
        match collective {
            AllReduce => {
                let before = inward(last, ReduceScatter);
                let after = inward(last, AllGather).rev();
                before.chain([(last, AllReduce)]).chain(after).collect()
            }
            AllGather => inward(last + 1, collective).rev().collect(),
            _ => inward(last + 1, collective).collect(),
        }
    }
}

impl<'a> Sharing<'a> {
    pub(super) fn new(
        composed: &'a Composed,
        tiers: &'a Tiers<'a>,
        collective: Collective,
    ) -> Option<Self> {
        let mut orders = vec![tiers.active()];
        if composed.family == Family::Mesh2d {
            orders.push(tiers.active().into_iter().rev().collect());
        }
        let lane_starts = (composed.family == Family::Ahc).then(|| {
            let starts =
                |&size: &usize| (0..size as u64).map(move |it| it * Outline::WHOLE / size as u64);
            let mut starts: Vec<u64> = tiers.team_sizes(0).iter().flat_map(starts).collect();
            starts.sort_unstable();
            starts.dedup();
            starts
        });
        let mut parts = Vec::new();
        for order in orders {
            let mut extent: Position = std::array::from_fn(|tier| tiers.largest_team(tier));
            if collective == AllReduce {
                extent[0] = lane_starts.as_ref().map_or(tiers.team_sizes(0)[0], Vec::len);
                extent[*order.last()?] = 1;
            }
            let mut part = Part { order, extent, pieces: 0..0, cell_size: 1 };
            for (depth, step) in part.turns(collective) {
                for (_, outline) in composed.inner_outlines(tiers, part.order[depth], step)? {
                    part.cell_size = part.cell_size.max(outline.pieces());
                }
            }
            parts.push(part);
        }
        // Parts are equal halves, so the coarser is cut as finely as the finer, or nearly.
        let cells =
            |part: &Part| if collective == AllReduce { part.extent.iter().product() } else { 1 };
        let finest: usize = parts.iter().map(|part| cells(part) * part.cell_size).max()?;
        let mut pieces = 0;
        for part in &mut parts {
            part.cell_size = finest / cells(part);
            part.pieces = pieces..pieces + cells(part) * part.cell_size;
            pieces = part.pieces.end;
        }
        Some(Self { composed, tiers, collective, parts, pieces, lane_starts })
    }

    pub(super) fn outline(&self) -> Option<Outline> {
        let mut widest = 1;
        for part in &self.parts {
            for (depth, step) in part.turns(self.collective) {
                let tier = part.order[depth];
                let undealt: usize =
                    part.order[depth + 1..].iter().map(|&it| part.extent[it]).product();
                let origins = if step == AllToAll { self.tiers.largest_member(tier) } else { 1 };
                for (size, outline) in self.composed.inner_outlines(self.tiers, tier, step)? {
                    let cells = self.most_dealt(part, tier, size) * undealt * origins;
                    widest = widest.max(outline.widest_over(cells * part.cell_size));
                }
            }
        }
        let outline = match &self.lane_starts {
            None => Outline::cut_into(self.pieces),
            Some(starts) => {
                let each = (self.pieces / starts.len()) as u64;
                let ends = starts[1..].iter().chain([&Outline::WHOLE]);
                let cuts = |(&start, &end): (&u64, &u64)| {
                    (0..each).map(move |it| start + (end - start) * it / each)
                };
                Outline::cut_at(starts.iter().zip(ends).flat_map(cuts))
            }
        };
        // Cuts that are too close to tell apart would merge.
        (outline.pieces() == self.pieces).then(|| outline.gathering(widest))
    }

    pub(super) fn steps(&self, s: &mut Steps) {
        for turn in 0..self.parts[0].turns(self.collective).len() {
            for part in &self.parts {
                self.composed.enter(s, turn);
                let (depth, collective) = part.turns(self.collective)[turn];
                for held in self.held(part, depth, s.rank()) {
                    self.round(s, part, depth, collective, held);
                }
            }
        }
    }

    /// Which member of a team of `size` gets the cells with `coordinate` on a tier's axis.
    fn holder(&self, tier: usize, coordinate: usize, size: usize) -> usize {
        match &self.lane_starts {
            Some(starts) if tier == 0 => {
                (((starts[coordinate] + 1) * size as u64 - 1) / Outline::WHOLE) as usize
            }
            _ => coordinate % size,
        }
    }

    /// The most coordinates that one member of a team of `size` gets.
    fn most_dealt(&self, part: &Part, tier: usize, size: usize) -> usize {
        let mut dealt = vec![0; size];
        (0..part.extent[tier]).for_each(|it| dealt[self.holder(tier, it, size)] += 1);
        dealt.into_iter().max().unwrap_or(0)
    }

    /// The coordinates, on the axes of the first `depth` tiers, of the cells that `rank` is dealt.
    /// It joins one team for each, in an order that all ranks share, so that none waits in a circle.
    fn held(&self, part: &Part, depth: usize, rank: usize) -> Vec<Position> {
        let own = self.tiers.position(rank);
        let mut held = vec![[0; TIERS]];
        for &tier in &part.order[..depth] {
            let size = self.tiers.team_size(tier, rank);
            let mine =
                (0..part.extent[tier]).filter(|&it| self.holder(tier, it, size) == own[tier]);
            let mut mine: Vec<usize> = mine.collect();
            // Neighbouring lanes share a rank. In plain order each would wait for the one before.
            let stride = self.most_dealt(part, tier, self.tiers.team_sizes(tier)[0]);
            mine.sort_by_key(|coordinate| coordinate % stride);
            held = along(held, tier, &mine);
        }
        held
    }

    /// One team's call on the cells at `held`.
    fn round(
        &self,
        s: &mut Steps,
        part: &Part,
        depth: usize,
        collective: Collective,
        held: Position,
    ) {
        let tier = part.order[depth];
        let own = self.tiers.position(s.rank());
        let size = self.tiers.team_size(tier, s.rank());
        let rank_of = |member: usize| {
            self.tiers.rank_by(|level, size| match level {
                _ if level == tier => member,
                _ if part.order[..depth].contains(&level) => self.holder(level, held[level], size),
                _ => own[level],
            })
        };
        let team: Vec<usize> = (0..size).map(rank_of).collect();

        let mut cells = vec![held];
        for &axis in &part.order[depth..] {
            cells = along(cells, axis, &Vec::from_iter(0..part.extent[axis]));
        }
        let mut dealt = vec![Vec::new(); size];
        for cell in cells {
            dealt[self.holder(tier, cell[tier], size)].extend(self.chunks(part, cell));
        }

        let inner = self.composed.inner(self.tiers.level(tier), collective);
        let task = Task::flat(collective, size);
        if collective == AllToAll {
            // A member has what the ranks behind it sent, for the ranks whose cells the team holds.
            let row = s.size() * self.pieces;
            s.delegate(inner, task, &team, |block| {
                let targets = &dealt[block % size];
                self.tiers.chunks_behind(tier, team[block / size], |origin| {
                    targets.iter().map(move |it| origin * row + it)
                })
            });
        } else {
            s.delegate(inner, task, &team, |block| &dealt[block]);
        }
    }

    fn chunks(&self, part: &Part, cell: Position) -> Range<usize> {
        let first = match self.collective {
            AllReduce => {
                (0..TIERS).fold(0, |index, tier| index * part.extent[tier] + cell[tier])
                    * part.cell_size
            }
            _ => match self.tiers.rank_at(cell) {
                Some(rank) => rank * self.pieces,
                None => return 0..0,
            },
        };
        part.pieces.start + first..part.pieces.start + first + part.cell_size
    }
}

/// Each of `cells` with each of `coordinates` on `axis`.
fn along(cells: Vec<Position>, axis: usize, coordinates: &[usize]) -> Vec<Position> {
    let moved = |mut cell: Position| {
        coordinates.iter().map(move |&coordinate| {
            cell[axis] = coordinate;
            cell
        })
    };
    cells.into_iter().flat_map(moved).collect()
}
