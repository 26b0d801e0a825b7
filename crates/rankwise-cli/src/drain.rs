//! `rankwise drain`.

use std::process::ExitCode;

use anyhow::{Result, ensure};
use rankwise::RankStatus;

use crate::output;

/// Moves the traffic of this user's jobs on this host off a network interface, or back onto it
#[derive(clap::Args)]
pub(crate) struct Args {
    /// The interface, as in eth1
    interface: String,

    /// Puts it back
    #[arg(long)]
    undo: bool,

    /// Only the job that `rankwise status` names so
    #[arg(long)]
    job: Option<String>,
}

impl Args {
    pub(crate) fn execute(self) -> Result<ExitCode> {
        let Self { interface, undo, job } = &self;
        let mut ranks = RankStatus::of_this_host()?;
        ranks.retain(|rank| job.as_ref().is_none_or(|job| *job == rank.job));
        ensure!(!ranks.is_empty(), "no {}job runs here", if job.is_some() { "such " } else { "" });
        let mut code = ExitCode::SUCCESS;
        for rank in &ranks {
            let who = format!("rank {} of job {}", rank.rank, rank.job);
            match rank.drain(interface, !undo) {
                Ok(()) if *undo => output::print(format_args!("{who} uses {interface} again"))?,
                Ok(()) => output::print(format_args!("{who} leaves {interface}"))?,
                Err(cause) => {
                    crate::complain(format_args!("{who}: {cause}"));
                    code = ExitCode::FAILURE;
                }
            }
        }
        Ok(code)
    }
}
