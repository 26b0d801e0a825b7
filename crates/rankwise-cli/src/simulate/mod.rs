//! `rankwise simulate`: each template's time by size, on a cluster that one doesn't have.

mod forecast;
mod plot;
mod report;

use std::iter;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::builder::RangedU64ValueParser;
use rankwise::Config;

use self::forecast::Forecast;
use crate::scenario::{self, Scenario};
use crate::{output, size};

const DEFAULT_MAX_BYTES: usize = 1 << 30;

/// Predicts each algorithm's time over a range of sizes, on a modelled cluster
#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    scenario: Scenario,

    /// The first size, such as 8, 64k or 1.5G [default: 8]
    #[arg(short = 'b', long, value_name = "SIZE", value_parser = size::parse)]
    minbytes: Option<usize>,

    /// The size not to exceed [default: 1G]
    #[arg(short = 'e', long, value_name = "SIZE", value_parser = size::parse)]
    maxbytes: Option<usize>,

    /// Multiply each size by this to get the next
    #[arg(short = 'f', long, value_name = "N", default_value_t = 8)]
    #[arg(value_parser = RangedU64ValueParser::<usize>::from(2..))]
    stepfactor: usize,

    /// Plot the times
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
}

impl Args {
    pub(crate) fn execute(self) -> Result<ExitCode> {
        let Self { scenario, minbytes, maxbytes, stepfactor, svg } = self;
        let [min, max] = size::range(minbytes, maxbytes, DEFAULT_MAX_BYTES)?;
        let next = |bytes: &usize| bytes.checked_mul(stepfactor).map(|bytes| bytes.max(1));
        let sizes = iter::successors(Some(min), next).take_while(|&bytes| bytes <= max);
        let mut volumes: Vec<_> = sizes.map(|bytes| scenario.volume(bytes)).collect();
        // Sizes too small to give each rank an element are all the empty call.
        volumes.dedup();

        let config = Config::from_env()?;
        let forecast = Forecast::new(&scenario, &scenario.selector(&config)?, &volumes)?;
        output::print(format_args!("{scenario}\n{}\n\n{forecast}", scenario::settings(&config)))?;
        if let Some(path) = svg {
            output::save(&path, &plot::draw(&scenario.to_string(), &forecast)?)?;
        }
        Ok(ExitCode::SUCCESS)
    }
}
