//! `rankwise doctor`.

use std::process::ExitCode;

use anyhow::Result;
use rankwise::{Config, Finding};

use crate::output;

/// Says what works on this host, and why the rest doesn't
#[derive(clap::Args)]
pub(crate) struct Args {}

impl Args {
    pub(crate) fn execute(self) -> Result<ExitCode> {
        let mut lines = Vec::new();
        for Finding { topic, verdict, details, .. } in Config::from_env()?.diagnose() {
            lines.push(match verdict {
                Ok(how) => format!("{topic}: yes; {how}"),
                Err(why) => format!("{topic}: no; {why}"),
            });
            lines.extend(details.iter().map(|detail| format!("  {detail}")));
        }
        output::print(lines.join("\n"))?;
        Ok(ExitCode::SUCCESS)
    }
}
