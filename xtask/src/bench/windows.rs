//! What MPI's windows and derived datatypes cost on one host, beside Open MPI and MPICH.

use std::path::Path;

use anyhow::Result;
use xshell::cmd;

use crate::conda::{Conda, MPICH, OPEN_MPI};
use crate::mpi::{self, Abi};
use crate::timings;
use crate::workspace::Workspace;

const COLUMNS: [&str; 3] = ["rankwise", "Open MPI", "MPICH"];

pub(super) fn run(workspace: &Workspace, rounds: usize, folder: &Path) -> Result<()> {
    let (shell, conda) = (&workspace.shell, Conda::new(workspace)?);
    let abi = Abi::locate(workspace)?;
    abi.install()?;
    let probes = shell.create_dir(workspace.target.join("probes"))?;
    let [for_open_mpi, for_mpich] = [OPEN_MPI, MPICH].map(|peer| -> Result<_> {
        conda.install(&peer)?;
        let program = probes.join(format!("windows-{}", peer.package));
        let flags = mpi::flags(&conda.prefix(&peer));
        let strictly = mpi::STRICTLY;
        cmd!(shell, "gcc {strictly...} xtask/peers/windows_bench.c -o {program} {flags...}")
            .run()?;
        Ok(program)
    });
    let (for_open_mpi, for_mpich) = (for_open_mpi?, for_mpich?);
    let open_mpi = conda.prefix(&OPEN_MPI).join("bin/mpiexec");
    let commands = || {
        let flags =
            ["--allow-run-as-root", "--mca", "btl", "self,sm", "--bind-to", "core", "-n", "2"];
        vec![
            abi.rankwise_run(2).args(["--bind", "--"]).arg(&for_mpich),
            cmd!(shell, "env UCX_NET_DEVICES=lo {open_mpi} {flags...} {for_open_mpi}"),
            abi.hydra(2, &abi.mpich).args(["-bind-to", "core"]).arg(&for_mpich),
        ]
    };
    let report = timings::race("µs, 2 ranks", &COLUMNS, rounds, commands)?;
    print!("{report}");
    Ok(shell.write_file(folder.join("windows.md"), report)?)
}
