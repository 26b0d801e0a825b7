//! The results as Markdown, aligned so that they read well in a terminal too.

use std::{env, fs, iter, thread};

use anyhow::Result;

use super::standings::{Curve, Entry, Rounds, Score, Standings};

pub(super) type Row = Vec<String>;

/// What a reader needs to know to repeat the run.
pub(super) fn conditions(peers: &[String], rounds: &str) -> Result<String> {
    let cpus = fs::read_to_string("/proc/cpuinfo")?;
    let model = cpus.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    let model = model.map_or(env::consts::ARCH, |(_, model)| model);
    let mut facts = vec![format!("{} cores of {model}", thread::available_parallelism()?)];
    facts.extend_from_slice(peers);
    // These reach our ranks, which helps in tuning but must not go unnoticed.
    let variables = env::vars_os().map(|(name, value)| (name.display().to_string(), value));
    facts.extend(
        variables
            .filter(|(name, _)| name.starts_with("RANKWISE_"))
            .filter(|(name, _)| !["RANKWISE_XTASK_PEERS", "RANKWISE_SECRET"].contains(&&**name))
            .map(|(name, value)| format!("{name}={}", value.display())),
    );
    Ok(format!("{}. Interleaved rounds: {rounds}.", facts.join("; ")))
}

pub(super) fn render(conditions: &str, standings: &[Standings<'_>]) -> String {
    let mut report = format!(
        "{conditions}\n\n\
         Times are µs a call on f32, from the best round to the worst. Speed-up is the fastest\n\
         peer's time over ours. Means are geometric.\n"
    );
    for standings in standings {
        let race = standings.race;
        let place = if race.in_place { ", in place" } else { "" };
        report += &format!("\n### {}{place}: {}\n\n", race.case.title, race.buffers);
        report += &table(&times(standings));
    }
    let verdicts: Vec<_> = standings.iter().filter_map(verdict).collect();
    if !verdicts.is_empty() {
        let header =
            ["Case", "Mean", "Target", "Least", "Target", "Met", "By medians: mean", "Least"];
        let rows: Vec<_> = iter::once(header.map(String::from).into()).chain(verdicts).collect();
        report += "\n### Speed-up against the targets\n\n";
        report += &table(&rows);
    }
    report
}

fn times(standings: &Standings<'_>) -> Vec<Row> {
    let sizes = &standings.race.sizes;
    let row = |name: &str, cell: &dyn Fn(_) -> Option<String>| -> Row {
        let cells = sizes.iter().map(|size| cell(size).unwrap_or_default());
        iter::once(name.to_owned()).chain(cells).collect()
    };
    let contender = |entry: &Entry<'_>| row(entry.name, &|size| entry.series.get(size).map(span));
    let ratios = |(name, curve): (&str, Curve)| {
        (!curve.is_empty()).then(|| row(name, &|size| curve.get(size).copied().map(factor)))
    };

    let mut rows = vec![row("µs", &|size| Some(size.to_string())), contender(&standings.ours)];
    rows.extend(standings.peers.iter().chain(&standings.floors).map(contender));
    let curves = [
        ("**Speed-up, best rounds**", standings.speed_up(Rounds::best)),
        ("Speed-up, median rounds", standings.speed_up(Rounds::median)),
        ("Our time over the floor's", standings.above_floor()),
    ];
    rows.extend(curves.into_iter().filter_map(ratios));
    rows
}

fn verdict(standings: &Standings<'_>) -> Option<Row> {
    let (case, buffers) = (standings.race.case, standings.race.buffers);
    let best = Score::of(&standings.speed_up(Rounds::best))?;
    let median = Score::of(&standings.speed_up(Rounds::median))?;
    Some(vec![
        format!("{}: {buffers}", case.title),
        factor(best.mean),
        factor(case.target.mean),
        factor(best.least),
        factor(case.target.least),
        if best.meets(case.target) { "yes" } else { "**no**" }.to_owned(),
        factor(median.mean),
        factor(median.least),
    ])
}

pub(super) fn factor(ratio: f64) -> String {
    format!("{ratio:.2}×")
}

fn span(rounds: &Rounds) -> String {
    let (best, worst) = (microseconds(rounds.best()), microseconds(rounds.worst()));
    if best == worst { best } else { format!("{best}–{worst}") }
}

/// Three digits, or more before the point. The probes print nothing finer than a nanosecond.
pub(super) fn microseconds(time: f64) -> String {
    let decimals = [1.0, 10.0, 100.0].iter().filter(|&&limit| time < limit).count();
    format!("{time:.decimals$}")
}

/// The first row is the header. The first column is aligned left and the others right.
pub(super) fn table(rows: &[Row]) -> String {
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).fold(3, usize::max);
    let widths: Vec<_> = (0..rows[0].len()).map(width).collect();
    let line = |row: &Row| {
        let cells =
            row.iter().zip(&widths).skip(1).map(|(cell, &width)| format!(" {cell:>width$} |"));
        format!("| {:<2$} |{}\n", row[0], cells.collect::<String>(), widths[0])
    };
    let mut rule: Row = widths.iter().map(|width| format!("{:->width$}", ':')).collect();
    rule[0] = "-".repeat(widths[0]);
    [&rows[0], &rule].into_iter().chain(&rows[1..]).map(line).collect()
}

#[cfg(test)]
mod tests {
    use expect_test::expect;

    use super::*;
    use crate::bench::standings::tests::sample;

    #[test]
    fn a_race_shows_its_times_ratios_and_verdict() {
        let (race, results) = sample();
        expect![[r#"
            A machine.

            Times are µs a call on f32, from the best round to the worst. Speed-up is the fastest
            peer's time over ours. Means are geometric.

            ### All-reduce, 2 ranks, ordinary buffers: unchanged

            | µs                        |         8 B |     16 MiB |
            | ------------------------- | ----------: | ---------: |
            | rankwise                  | 0.125–0.500 | 4000–12345 |
            | Open MPI, sm              |   1.00–2.00 |  7000–9000 |
            | Open MPI, UCX             |   1.25–3.00 | 2000–10000 |
            | Floor: one cache line     | 0.062–0.250 |            |
            | Floor: staging ring       |             |  3200–3400 |
            | **Speed-up, best rounds** |       8.00× |      0.50× |
            | Speed-up, median rounds   |       6.00× |      1.60× |
            | Our time over the floor's |       2.00× |      1.25× |

            ### Speed-up against the targets

            | Case                                             |  Mean | Target | Least | Target |    Met | By medians: mean | Least |
            | ------------------------------------------------ | ----: | -----: | ----: | -----: | -----: | ---------------: | ----: |
            | All-reduce, 2 ranks, ordinary buffers: unchanged | 2.00× |  1.50× | 0.50× |  0.90× | **no** |            3.10× | 1.60× |
        "#]].assert_eq(&render("A machine.", &[Standings::of(&race, &results)]));
    }

    #[test]
    fn without_rivals_there_are_no_ratios() {
        let (mut race, results) = sample();
        (race.case.peers, race.case.floors) = (&[], &[]);
        let report = render("A machine.", &[Standings::of(&race, &results)]);
        assert!(report.contains("0.125–0.500") && !report.contains('×'), "{report}");
    }
}
