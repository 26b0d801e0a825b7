//! Looks for cliffs: sizes that take longer than larger ones, and time that outgrows the bytes.

use std::collections::BTreeSet;
use std::iter;
use std::path::Path;

use anyhow::Result;

use super::cases::{CASES, Program};
use super::programs::Programs;
use super::race::{self, Buffers, Race};
use super::report::{self, Row};
use super::size::{Size, mib};
use super::standings::{Curve, Rounds, Standings, fastest};
use crate::workspace::Workspace;

/// The race's largest size, and ten times that.
const GROWTH: [Size; 2] = [mib(64), mib(640)];
const MOST_SLOWER: f64 = 1.25;
const MOST_GROWTH: f64 = 12.0;
/// Among so many sizes some are unlucky in every round, so both ends of a cliff are timed again.
const MOST_PASSES: usize = 12;

/// Those of `races` that time a collective of two ranks on f32, at many more sizes and alone.
pub(super) fn races(mut races: Vec<Race>) -> Vec<Race> {
    races.retain(|Race { case, buffers, .. }| {
        matches!(case.ours.program, Program::Rankwise { options: [] | ["shared"], .. })
            && (case.ranks, *buffers) == (2, Buffers::Unchanged)
            && !["barrier", "ping_pong"].contains(&case.collective)
    });
    for race in &mut races {
        (race.case.peers, race.case.floors, race.sizes) = (&[], &[], sizes());
        // It takes long, and all collectives are cut into tiles in one way.
        if race.case.collective == CASES[0].collective {
            race.sizes.extend(GROWTH);
        }
    }
    races
}

/// Thresholds lie at powers of two, so each comes with an odd count just above it and one halfway.
fn sizes() -> BTreeSet<Size> {
    let powers = (3..=24).map(|power| 1 << power);
    powers.flat_map(|it| [it, it + 12, it / 2 * 3 - 4]).map(Size).collect()
}

pub(super) fn run(
    workspace: &Workspace,
    races: &[Race],
    rounds: usize,
    folder: &Path,
) -> Result<()> {
    let programs = Programs::prepare(
        workspace,
        race::heats(races).iter().flatten().map(|job| job.contender.program),
    )?;
    let mut curves = vec![Curve::new(); races.len()];
    for (race, best) in races.iter().zip(&mut curves) {
        let mut race = [race.clone()];
        for _ in 0..MOST_PASSES {
            let results = super::measure(&programs, &race::heats(&race), rounds)?;
            for (size, time) in fastest([&Standings::of(&race[0], &results).ours], Rounds::best) {
                best.entry(size).and_modify(|it| *it = time.min(*it)).or_insert(time);
            }
            let steep = cliffs(best).filter(|&(ratio, _)| ratio > MOST_SLOWER);
            race[0].sizes = steep.flat_map(|(_, pair)| pair).collect();
            if race[0].sizes.is_empty() {
                break;
            }
        }
    }

    let header = ["Case", "Worst size", "Against", "Slower by", "Met", "640 over 64 MiB", "Met"];
    let rows = (races.iter().zip(&curves))
        .map(|(race, times)| iter::once(race.case.title.into()).chain(verdicts(times)).collect());
    let rows: Vec<Row> = iter::once(header.map(String::from).into()).chain(rows).collect();
    let report =
        format!("{}\n\n{}", report::conditions(&[], &rounds.to_string())?, report::table(&rows));
    print!("{report}");
    let report = format!("{report}\n{}", report::table(&all_times(races, &curves)));
    Ok(workspace.shell.write_file(folder.join("sizes.md"), report)?)
}

/// A row for each size, and a column for each race.
fn all_times(races: &[Race], curves: &[Curve]) -> Vec<Row> {
    let header = iter::once("µs").chain(races.iter().map(|it| it.case.name)).map(String::from);
    let sizes: BTreeSet<_> = curves.iter().flat_map(Curve::keys).collect();
    let rows = sizes.into_iter().map(|size| {
        let cell =
            |curve: &Curve| curve.get(size).map_or_else(String::new, |it| format!("{it:.3}"));
        iter::once(size.to_string()).chain(curves.iter().map(cell)).collect()
    });
    iter::once(header.collect()).chain(rows).collect()
}

fn verdicts(times: &Curve) -> [String; 6] {
    let judged = |ratio: Option<f64>, most| match ratio {
        Some(it) => [report::factor(it), if it <= most { "yes" } else { "**no**" }.into()],
        None => Default::default(),
    };
    let cliff = cliffs(times).max_by(|a, b| a.0.total_cmp(&b.0));
    let [size, larger] = cliff.map(|(_, pair)| pair.map(|it| it.to_string())).unwrap_or_default();
    let [slower, is_smooth] = judged(cliff.map(|it| it.0), MOST_SLOWER);
    let growth = times.get(&GROWTH[1]).zip(times.get(&GROWTH[0])).map(|(ten, one)| ten / one);
    let [growth, is_linear] = judged(growth, MOST_GROWTH);
    [size, larger, slower, is_smooth, growth, is_linear]
}

/// The ratio of each size's time to each larger size's, with the two.
fn cliffs(times: &Curve) -> impl Iterator<Item = (f64, [Size; 2])> {
    times.iter().flat_map(|(&size, time)| {
        times.range(size..).skip(1).map(move |(&larger, other)| (time / other, [size, larger]))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_is_held_against_every_larger_one() {
        let times = [(Size(4), 1.0), (Size(8), 3.0), (Size(12), 2.5), (Size(16), 2.0)];
        assert_eq!(verdicts(&times.into()), ["8 B", "16 B", "1.50×", "**no**", "", ""]);
        let times = [(GROWTH[0], 2.0), (GROWTH[1], 25.0)];
        assert_eq!(verdicts(&times.into())[3..], ["yes", "12.50×", "**no**"]);
    }
}
