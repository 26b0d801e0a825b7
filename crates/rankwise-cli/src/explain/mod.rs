//! `rankwise explain`: what the selector makes of one call.

mod drawing;
mod rounds;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use rankwise::schedule::Steps;
use rankwise::{Candidate, Collective, Config};

use crate::output::Align::{Left, Right};
use crate::output::{self, Table, count, print};
use crate::scenario::{self, Scenario};
use crate::size;

/// Of a stage with many steps, this many are shown at each end.
const SHOWN_AT_EACH_END: usize = 12;

/// Shows the candidates for a call, their predicted times, the choice and its steps
#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    scenario: Scenario,

    /// The size of the largest buffer, such as 8, 64k or 1.5G. A barrier needs none
    #[arg(short, long, value_name = "SIZE", value_parser = size::parse)]
    bytes: Option<usize>,

    /// Whose steps to show
    #[arg(long, default_value_t = 0)]
    rank: usize,

    /// The algorithm, such as ring or pipeline:host=mesh:pod=ring, in place of RANKWISE_TEMPLATE
    #[arg(long, value_name = "NAME")]
    template: Option<String>,

    /// Draw who sends what to whom in each round, for up to 64 ranks
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
}

impl Args {
    pub(crate) fn execute(self) -> Result<ExitCode> {
        let Self { scenario, bytes, rank, template, svg } = self;
        let collective = scenario.collective;
        let ranks = scenario.ranks();
        let bytes = bytes.or((collective == Collective::Barrier).then_some(0));
        let bytes = bytes.with_context(|| format!("{collective} needs --bytes"))?;
        scenario.check_rank("--rank", rank)?;
        let most = drawing::MOST_RANKS;
        ensure!(svg.is_none() || ranks <= most, "--svg draws up to {most} ranks, not {ranks}");

        let mut config = Config::from_env()?;
        config.template = template.map(|it| format!("{collective}={it}")).or(config.template);
        let selector = scenario.selector(&config)?;
        let volume = scenario.volume(bytes);
        let query = scenario.query(volume);
        let choice = selector.select(&query)?;
        let steps_of = |rank| Steps::of(&*choice.template, selector.task(&query), rank);

        let [bytes, priced] = [volume, scenario.as_priced(volume)].map(|it| scenario.bytes(it));
        let call = format!("{scenario}, {}", size::show(bytes));
        if let Some(path) = svg {
            let all: Vec<_> = (0..ranks).map(steps_of).collect::<Result<_, _>>()?;
            let title = format!("{}: {call}", choice.label);
            let topology = &scenario.hosts.topology;
            output::save(&path, &drawing::draw(&title, topology, &rounds::of(&all)?))?;
        }

        print(format_args!("{call}\n{}", scenario::settings(&config)))?;
        if priced != bytes {
            let priced = size::show(priced);
            print(format_args!(
                "priced as {priced}: a block's length is rounded up to a power of 2"
            ))?;
        }
        print(format_args!("\n{}", prices(selector.candidates(&query)?, &choice)))?;
        let forced = config.template.map(|it| format!(" (asked for: {it})")).unwrap_or_default();
        print(format_args!("\nchoice: {}{forced}", choice.label))?;
        print(format_args!("\n{}", listing(&steps_of(rank)?).join("\n")))?;
        Ok(ExitCode::SUCCESS)
    }
}

fn prices(mut candidates: Vec<Candidate>, choice: &Candidate) -> Table {
    // Forced levels needn't be the best ones.
    if candidates.iter().all(|it| it.label != choice.label) {
        let place = candidates.partition_point(|it| it.time_ns <= choice.time_ns);
        candidates.insert(place, choice.clone());
    }
    let mut table = Table::new([("  candidate", Left), ("predicted", Right), ("relative", Right)]);
    let cheapest = candidates[0].time_ns;
    for Candidate { label, time_ns, .. } in candidates {
        let mark = if label == choice.label { '*' } else { ' ' };
        // A single rank takes no time at all.
        let relative = if time_ns == cheapest { 1.0 } else { time_ns / cheapest };
        table.add([format!("{mark} {label}"), output::time(time_ns), format!("{relative:.2}")]);
    }
    table
}

/// A rank's steps, numbered as the checker numbers them.
fn listing(steps: &Steps) -> Vec<String> {
    let rank = steps.rank();
    let list = steps.list();
    let chunks = steps.collective().blocks(steps.size()) * steps.outline().pieces();
    let total = count(list.len(), "step");
    let chunks = count(chunks, "chunk");
    let mut lines = vec![format!("rank {rank} takes {total}; the data is cut into {chunks}")];

    let width = list.len().to_string().len();
    let numbered: Vec<_> = list.iter().enumerate().collect();
    for stage in numbered.chunk_by(|(_, a), (_, b)| a.stage == b.stage) {
        if steps.lags().len() > 1 {
            let number = stage[0].1.stage;
            lines.push(format!("stage {number}, {} behind", count(steps.lags()[number], "tile")));
        }
        let line = |(number, step): &_| format!("  {number:>width$}  {step}");
        match stage.len().saturating_sub(2 * SHOWN_AT_EACH_END) {
            0 | 1 => lines.extend(stage.iter().map(line)),
            hidden => {
                lines.extend(stage[..SHOWN_AT_EACH_END].iter().map(line));
                lines.push(format!("  {:>width$}  {hidden} more steps", "…"));
                lines.extend(stage[SHOWN_AT_EACH_END + hidden..].iter().map(line));
            }
        }
    }
    lines
}
