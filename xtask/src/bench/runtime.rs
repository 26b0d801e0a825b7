//! What communicators, requests and matching cost, through MPI beside MPICH and through Rust.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use xshell::cmd;

use super::JOB_LIMIT;
use crate::conda::{Conda, MPICH};
use crate::mpi::{Abi, LOCAL_LAUNCH};
use crate::process;
use crate::workspace::Workspace;

const COLUMNS: [&str; 3] = ["rankwise", "rankwise's MPI", "MPICH"];

/// Each cell is the best of `rounds`, which are interleaved.
pub(super) fn run(workspace: &Workspace, rounds: usize, folder: &Path) -> Result<()> {
    let shell = &workspace.shell;
    let abi = Abi::locate(workspace)?;
    abi.install()?;
    let program = shell.create_dir(workspace.target.join("probes"))?.join("runtime");
    abi.compile(&workspace.root.join("xtask/peers/runtime_bench.c"), &program, &[])?;
    let release = workspace.target.join("release");
    let hydra = Conda::new(workspace)?.prefix(&MPICH).join("bin/mpiexec");
    let Abi { ours, mpich, .. } = &abi;

    let mut names = Vec::new();
    let mut best = BTreeMap::new();
    for _ in 0..rounds {
        let commands = [
            cmd!(shell, "{release}/rankwise run -n 2 --bind -- {release}/contender runtime"),
            cmd!(
                shell,
                "env LD_LIBRARY_PATH={ours} {release}/rankwise run -n 2 --bind -- {program}"
            ),
            cmd!(
                shell,
                "env LD_LIBRARY_PATH={mpich} UCX_NET_DEVICES=lo {hydra} -n 2 {LOCAL_LAUNCH...} -bind-to core {program}"
            ),
        ];
        for (column, command) in commands.into_iter().enumerate() {
            for line in process::read_within(JOB_LIMIT, command)?.lines() {
                let (name, time) = line.rsplit_once(',').with_context(|| format!("`{line}`"))?;
                if !names.iter().any(|known| known == name) {
                    names.push(name.to_owned());
                }
                let cell = best.entry((name.to_owned(), column)).or_insert(f64::INFINITY);
                *cell = cell.min(time.parse()?);
            }
        }
    }
    let mut report = format!("| µs, 2 ranks | {} |\n|---|---:|---:|---:|\n", COLUMNS.join(" | "));
    for name in names {
        let cell = |column| best.get(&(name.clone(), column)).map(|time| format!("{time:.3}"));
        let cells = [0, 1, 2].map(|column| cell(column).unwrap_or_default());
        report += &format!("| {name} | {} |\n", cells.join(" | "));
    }
    print!("{report}");
    Ok(shell.write_file(folder.join("runtime.md"), report)?)
}
