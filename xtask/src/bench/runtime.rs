//! What communicators, requests and matching cost, through MPI beside MPICH and through Rust.

use std::path::Path;

use anyhow::Result;
use xshell::cmd;

use crate::conda::{Conda, MPICH};
use crate::mpi::{Abi, LOCAL_LAUNCH};
use crate::timings;
use crate::workspace::Workspace;

const COLUMNS: [&str; 3] = ["rankwise", "rankwise's MPI", "MPICH"];

pub(super) fn run(workspace: &Workspace, rounds: usize, folder: &Path) -> Result<()> {
    let shell = &workspace.shell;
    let abi = Abi::locate(workspace)?;
    abi.install()?;
    workspace.build_release()?;
    let program = shell.create_dir(workspace.target.join("probes"))?.join("runtime");
    abi.compile(&workspace.root.join("xtask/peers/runtime_bench.c"), &program, &[])?;
    let release = workspace.target.join("release");
    let hydra = Conda::new(workspace)?.prefix(&MPICH).join("bin/mpiexec");
    let Abi { ours, mpich, .. } = &abi;

    let commands = || {
        vec![
            cmd!(shell, "{release}/rankwise run -n 2 --bind -- {release}/contender runtime"),
            cmd!(
                shell,
                "env LD_LIBRARY_PATH={ours} {release}/rankwise run -n 2 --bind -- {program}"
            ),
            cmd!(
                shell,
                "env LD_LIBRARY_PATH={mpich} UCX_NET_DEVICES=lo {hydra} -n 2 {LOCAL_LAUNCH...} -bind-to core {program}"
            ),
        ]
    };
    let report = timings::race("µs, 2 ranks", &COLUMNS, rounds, commands)?;
    print!("{report}");
    Ok(shell.write_file(folder.join("runtime.md"), report)?)
}
