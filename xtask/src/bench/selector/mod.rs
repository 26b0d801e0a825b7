//! The selector's report: how good its choices are, how near the simulator comes to measured
//! times, and how long a plan for a very large job takes.

mod field;
mod tables;

use std::collections::BTreeSet;
use std::path::Path;
use std::thread;

use anyhow::{Context, Result};
use xshell::cmd;

use self::field::{Field, Planning};
use super::race::Buffers;
use super::size::{Size, kib, mib};
use super::{JOB_LIMIT, report};
use crate::process;
use crate::workspace::Workspace;

/// Each layout's title, and its `--hosts`.
const LAYOUTS: [(&str, &str); 4] =
    [("2 ranks", "2"), ("4 ranks", "4"), ("8 ranks", "8"), ("2 hosts of 2", "2,2")];

pub(super) struct Survey {
    pub sizes: BTreeSet<Size>,
    pub buffers: Buffers,
    /// The fewest rounds at a size.
    pub rounds: usize,
    /// Where rounds are short, they go on for this long.
    pub seconds: f64,
    /// What plans are made for, as `--hosts` has it.
    pub clusters: &'static [&'static str],
}

impl Survey {
    pub(super) fn full(rounds: usize) -> Self {
        Self {
            sizes: [Size(8), kib(1), kib(64), mib(1), mib(16)].into(),
            buffers: Buffers::Unchanged,
            rounds,
            seconds: 1.0,
            clusters: &["8192x8", "65536x1"],
        }
    }

    pub(super) fn brief() -> Self {
        Self { sizes: [Size(8), kib(64)].into(), seconds: 0.0, clusters: &["8x8"], ..Self::full(1) }
    }

    /// Measures, prints the report, and saves it in `folder`.
    pub(super) fn run(&self, workspace: &Workspace, folder: &Path) -> Result<()> {
        workspace.build_release()?;
        let mut text = format!(
            "{} Buffers: {}.\n",
            report::conditions(&[], &format!("{} or more", self.rounds))?,
            self.buffers
        );
        // Each part is shown as it comes, since the whole takes a minute.
        print!("{text}");
        let mut publish = |part: String| {
            print!("{part}");
            text += &part;
        };
        let mut layouts = Vec::new();
        for (title, hosts) in LAYOUTS {
            let fields = self.race(workspace, hosts).context(title)?;
            publish(tables::times(title, &fields));
            layouts.push((title, fields));
        }
        publish(tables::choices(&layouts));
        publish(tables::simulator(&layouts));
        let contender = workspace.target.join("release/contender");
        for hosts in self.clusters {
            let command = cmd!(workspace.shell, "{contender} plans {hosts}");
            let plans = Planning::parse(&process::read_within(JOB_LIMIT, command)?)?;
            publish(tables::plans(hosts, &plans));
        }
        workspace.shell.write_file(folder.join("selector.md"), text)?;
        eprintln!("wrote selector.md in {}", folder.display());
        Ok(())
    }

    fn race(&self, workspace: &Workspace, hosts: &str) -> Result<Vec<Field>> {
        let release = workspace.target.join("release");
        let sizes: Vec<_> = self.sizes.iter().map(|size| size.0.to_string()).collect();
        let command = (workspace.shell.cmd(release.join("rankwise")))
            .args(["run", "--hosts", hosts, "--bind", "--"])
            .arg(release.join("contender"))
            .args(["templates", &sizes.join(",")])
            .arg(format!("--cores={}", thread::available_parallelism()?))
            .arg(format!("--rounds={}", self.rounds))
            .arg(format!("--seconds={}", self.seconds))
            .args((self.buffers == Buffers::Rewritten).then_some("--fresh"));
        let output = process::read_within(JOB_LIMIT, command)?;
        self.sizes.iter().map(|&size| Field::parse(size, &output)).collect()
    }
}
