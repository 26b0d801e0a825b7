//! `cargo xtask torch-tests`: the distributed tests that come with PyTorch.

use anyhow::{Result, ensure};
use xshell::cmd;

use crate::python::{self, PYTORCHES};
use crate::workspace::Workspace;

/// What those tests import.
const NEEDED: [&str; 3] = ["expecttest", "pytest", "hypothesis"];

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The sizes of the jobs.
    #[arg(long, value_delimiter = ',', default_value = "2,3")]
    ranks: Vec<String>,
    /// Runs only the tests whose names have this.
    #[arg(default_value = "test_")]
    filter: String,
}

pub(crate) fn run(workspace: &Workspace, Options { ranks, filter }: &Options) -> Result<()> {
    let (shell, wheel) = (&workspace.shell, python::build(workspace, &PYTORCHES)?);
    let mut failures = 0;
    for pytorch in &PYTORCHES {
        let folder = shell.create_temp_dir()?;
        let python = python::install(workspace, &wheel, pytorch, folder.path())?;
        cmd!(shell, "{python} -m pip install --quiet {NEEDED...}").run()?;
        for ranks in ranks {
            let runner = cmd!(shell, "{python} xtask/peers/torch_tests.py {ranks} {filter}");
            failures += usize::from(runner.run().is_err());
        }
    }
    ensure!(failures == 0, "in {failures} runs, a test that Gloo passes failed");
    Ok(())
}
