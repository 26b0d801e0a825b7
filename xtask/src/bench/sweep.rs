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
    let heats = race::heats(races);
    let programs = Programs::prepare(workspace, heats.iter().flatten())?;
    let results = super::measure(&programs, &heats, rounds)?;

    let header = ["Case", "Worst size", "Against", "Slower by", "Met", "640 over 64 MiB", "Met"];
    let rows = races.iter().map(|race| {
        let times = fastest([&Standings::of(race, &results).ours], Rounds::best);
        iter::once(race.case.title.into()).chain(verdicts(&times)).collect()
    });
    let rows: Vec<Row> = iter::once(header.map(String::from).into()).chain(rows).collect();
    let report =
        format!("{}\n\n{}", report::conditions(&[], &rounds.to_string())?, report::table(&rows));
    print!("{report}");
    Ok(workspace.shell.write_file(folder.join("sizes.md"), report)?)
}

fn verdicts(times: &Curve) -> [String; 6] {
    let judged = |ratio: Option<f64>, most| match ratio {
        Some(it) => [report::factor(it), if it <= most { "yes" } else { "**no**" }.into()],
        None => Default::default(),
    };
    let cliff = steepest_cliff(times);
    let [size, larger] = cliff.map(|(_, pair)| pair.map(|it| it.to_string())).unwrap_or_default();
    let [slower, is_smooth] = judged(cliff.map(|it| it.0), MOST_SLOWER);
    let growth = times.get(&GROWTH[1]).zip(times.get(&GROWTH[0])).map(|(ten, one)| ten / one);
    let [growth, is_linear] = judged(growth, MOST_GROWTH);
    [size, larger, slower, is_smooth, growth, is_linear]
}

/// The greatest ratio of a size's time to a larger size's, with the two.
fn steepest_cliff(times: &Curve) -> Option<(f64, [Size; 2])> {
    let ratios = times.iter().flat_map(|(&size, time)| {
        times.range(size..).skip(1).map(move |(&larger, other)| (time / other, [size, larger]))
    });
    ratios.max_by(|a, b| a.0.total_cmp(&b.0))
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
