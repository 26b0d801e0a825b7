//! `cargo xtask mpi-programs`: conda-forge's builds for MPICH, on rankwise.
//!
//! Each driver in `xtask/peers/programs` checks its own answers. Those that are timed print their
//! figures, and take the size of their problem as an argument.

use std::path::Path;

use anyhow::Result;
use xshell::cmd;

use super::{Abi, JOB_LIMIT, STRICTLY, flags, mpi4py};
use crate::conda::{Conda, MPICH_PROGRAMS};
use crate::workspace::Workspace;
use crate::{process, timings};

/// Each with the libraries that it needs.
const IN_C: [(&str, &[&str]); 3] = [
    ("petsc", &["-lpetsc"]),
    ("fftw", &["-lfftw3_mpi", "-lfftw3", "-lm"]),
    ("scalapack", &["-lscalapack", "-lm"]),
];
const IN_FORTRAN: [&str; 2] = ["use_mpi", "use_mpi_f08"];

#[derive(clap::Args)]
pub(crate) struct Options {
    /// How many times PETSc and HDF5 are timed, on rankwise and on MPICH.
    #[arg(long, short, default_value = "7")]
    rounds: usize,
}

pub(crate) fn run(workspace: &Workspace, options: &Options) -> Result<()> {
    let (shell, conda) = (&workspace.shell, Conda::new(workspace)?);
    let abi = Abi::locate(workspace)?;
    abi.install()?;
    conda.install(&MPICH_PROGRAMS)?;
    let prefix = conda.prefix(&MPICH_PROGRAMS);
    let sources = workspace.root.join("xtask/peers/programs");
    let folder = shell.create_temp_dir()?;
    let _outside = shell.push_dir(folder.path());
    let _alone =
        [shell.push_env("OMP_NUM_THREADS", "1"), shell.push_env("OPENBLAS_NUM_THREADS", "1")];
    build(workspace, &prefix, &sources)?;

    let local = |name: &str| vec![folder.path().join(name)];
    let hdf5 = vec![prefix.join("bin/python"), sources.join("hdf5.py")];
    let compiled = IN_C.map(|it| it.0).into_iter().chain(IN_FORTRAN);
    for driver in compiled.map(local).chain([hdf5.clone()]) {
        for ranks in ["2", "4"] {
            process::read_within(JOB_LIMIT, abi.our("mpiexec").args(["-n", ranks]).args(&driver))?;
        }
        process::read_within(
            JOB_LIMIT,
            abi.rankwise_run(4).args(["--hosts", "2,2", "--"]).args(&driver),
        )?;
        eprintln!("{} is right on 2 and 4 ranks", driver.last().expect("it has a word").display());
    }
    for (driver, size) in [(local("petsc"), "400"), (hdf5, "4096")] {
        let commands = || {
            let ours = abi.rankwise_run(2).args(["--bind", "--"]);
            let theirs = abi.hydra(2, &prefix.join("lib")).args(["-bind-to", "core"]);
            [ours, theirs].map(|launcher| launcher.args(&driver).arg(size)).into()
        };
        println!(
            "{}",
            timings::race("ms, 2 ranks", &["rankwise", "MPICH"], options.rounds, commands)?
        );
    }
    mpi4py::run_on_build(&abi)
}

fn build(workspace: &Workspace, prefix: &Path, sources: &Path) -> Result<()> {
    let (shell, flags) = (&workspace.shell, &flags(prefix));
    for (name, libraries) in IN_C {
        // conda's libraries need its own C++ and Fortran runtimes, which the loader finds by itself.
        let link = "-Wl,--allow-shlib-undefined";
        cmd!(
            shell,
            "gcc {STRICTLY...} {sources}/{name}.c -o {name} {link} {libraries...} {flags...}"
        )
        .run()?;
    }
    for name in IN_FORTRAN {
        let strictly = ["-Wall", "-Werror", "-Wno-unused-dummy-argument"];
        cmd!(shell, "{prefix}/bin/gfortran {strictly...} {sources}/{name}.f90 -o {name} -lmpifort {flags...}").run()?;
    }
    Ok(())
}
