//! `rankwise templates`.

use std::process::ExitCode;

use anyhow::Result;
use rankwise::schedule::Task;
use rankwise::topology::Level;
use rankwise::{Collective, Config, Topology};

use crate::output::Align::Left;
use crate::output::{self, Table};

/// A template is listed for a collective if it suits it on any of these.
const SAMPLES: [&str; 5] = ["2", "4", "2x2", "2,3", "2x2/2x2"];

/// Lists the algorithms, and the collectives that each of them suits
#[derive(clap::Args)]
pub(crate) struct Args {}

impl Args {
    pub(crate) fn execute(self) -> Result<ExitCode> {
        let samples: Vec<Topology> =
            SAMPLES.iter().map(|it| it.parse()).collect::<Result<_, _>>()?;
        let mut table = Table::new([("template", Left), ("levels", Left), ("collectives", Left)]);
        for template in Config::default().templates() {
            let suits = |&collective: &Collective| {
                samples.iter().any(|it| template.outline(&Task::new(collective, it)).is_some())
            };
            let suited: Vec<_> =
                Collective::ALL.iter().copied().filter(suits).map(Collective::name).collect();
            let composed = Level::ALL.iter().any(|&it| template.with_level(it, template).is_some());
            let levels = if composed { "yes" } else { "no" };
            table.add([template.name().into(), levels.into(), suited.join(" ")]);
        }
        output::print(table)?;
        Ok(ExitCode::SUCCESS)
    }
}
