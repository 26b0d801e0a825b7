//! Rooted calls and the barrier, in which one rank speaks for each domain, host and pod: the root
//! where it is among them, and else the first.

use rankwise_schedule::Collective::{self, Barrier, Broadcast, Gather, Reduce, Scatter};
use rankwise_schedule::{Outline, Steps, Task};

use super::Composed;
use super::tiers::Tiers;

/// The tiers in the order in which they work, and what each does.
fn turns(tiers: &Tiers, collective: Collective) -> Vec<(usize, Collective)> {
    let mut tiers = tiers.active();
    let top = tiers.pop_if(|_| collective == Barrier).map(|top| (top, Barrier));
    let inward = |collective| tiers.iter().map(move |&tier| (tier, collective));
    match collective {
        Reduce | Gather => inward(collective).collect(),
        Broadcast | Scatter => inward(collective).rev().collect(),
        _ => inward(Reduce).chain(top).chain(inward(Broadcast).rev()).collect(),
    }
}

pub(super) fn outline(
    composed: &Composed,
    tiers: &Tiers,
    collective: Collective,
) -> Option<Outline> {
    let mut inner = Vec::new();
    for (tier, step) in turns(tiers, collective) {
        let blocks = if matches!(step, Gather | Scatter) { tiers.largest_member(tier) } else { 1 };
        let outlines = composed.inner_outlines(tiers, tier, step)?;
        inner.extend(outlines.into_iter().map(|(_, outline)| (outline, blocks)));
    }
    let pieces = inner.iter().map(|(outline, _)| outline.pieces()).max()?;
    let widest =
        inner.iter().map(|(outline, blocks)| outline.widest_over(blocks * pieces)).max()?;
    Some(Outline::cut_into(pieces).gathering(widest))
}

pub(super) fn steps(composed: &Composed, tiers: &Tiers, s: &mut Steps) {
    let own = tiers.position(s.rank());
    let roots = tiers.position(s.root());
    let pieces = s.outline().pieces();
    for (turn, (tier, collective)) in turns(tiers, s.collective()).into_iter().enumerate() {
        composed.enter(s, turn);
        let leader_of = |member: usize| {
            let mut follows_root = true;
            tiers.rank_by(|level, _| {
                let place = match level.cmp(&tier) {
                    std::cmp::Ordering::Greater => own[level],
                    std::cmp::Ordering::Equal => member,
                    std::cmp::Ordering::Less => {
                        if follows_root {
                            roots[level]
                        } else {
                            0
                        }
                    }
                };
                follows_root &= place == roots[level];
                place
            })
        };
        if leader_of(own[tier]) != s.rank() {
            continue;
        }
        let team: Vec<usize> = (0..tiers.team_size(tier, s.rank())).map(leader_of).collect();
        let root = team.iter().position(|&rank| rank == s.root()).unwrap_or(0);
        let inner = composed.inner(tiers.level(tier), collective);
        let task = Task::flat(collective, team.len()).with_root(root);
        if matches!(collective, Gather | Scatter) {
            s.delegate(inner, task, &team, |member| {
                tiers.chunks_behind(tier, team[member], |rank| rank * pieces..(rank + 1) * pieces)
            });
        } else {
            let vector: Vec<usize> = (0..pieces).collect();
            s.delegate(inner, task, &team, |_| &vector);
        }
    }
}
