//! mpi4py's own tests.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use xshell::cmd;

use super::{Abi, JOB_LIMIT};
use crate::process;

const VERSION: &str = "4.1.2";
/// Ranks, and the tests that pass with them. Fewer would mean that mpi4py has begun to skip some.
const OF_WHEEL: &[(usize, usize)] = &[(2, 1950)];
const OF_BUILD: &[(usize, usize)] = &[(1, 1857), (3, 1951)];

/// With PyPI's wheel, which is built for MPICH's interface.
pub(super) fn run_on_wheel(abi: &Abi<'_>) -> Result<()> {
    let python = prepare(abi)?;
    let install = "-m pip install --quiet --only-binary mpi4py numpy".split(' ');
    abi.workspace.shell.cmd(&python).args(install).arg(format!("mpi4py=={VERSION}")).run()?;
    run(abi, &python, OF_WHEEL)
}

/// With a build for the standard interface.
pub(super) fn run_on_build(abi: &Abi<'_>) -> Result<()> {
    let python = prepare(abi)?;
    let install =
        cmd!(abi.workspace.shell, "{python} -m pip install --quiet numpy ./mpi4py-{VERSION}");
    abi.with_compiler(install)?.envs([("MPICC", "mpicc_abi"), ("CFLAGS", "-O0")]).run()?;
    let _preload =
        abi.workspace.shell.push_env("LD_PRELOAD", abi.ours.join(super::STANDARD_SONAME));
    run(abi, &python, OF_BUILD)
}

/// Puts the source and a virtual environment in the working folder, and gives that one's Python.
fn prepare(abi: &Abi<'_>) -> Result<PathBuf> {
    let shell = &abi.workspace.shell;
    let python = shell.current_dir().join("venv/bin/python");
    cmd!(shell, "python3 -m venv --clear venv").run()?;
    cmd!(shell, "{python} -m pip download --quiet --no-binary mpi4py --no-deps mpi4py=={VERSION}")
        .run()?;
    cmd!(shell, "tar --extract --file mpi4py-{VERSION}.tar.gz").run()?;
    Ok(python)
}

fn run(abi: &Abi<'_>, python: &Path, jobs: &[(usize, usize)]) -> Result<()> {
    let runner = abi.workspace.root.join("xtask/peers/mpi4py_tests.py");
    let in_python = |ranks: usize| abi.our("mpiexec").args(["-n", &ranks.to_string()]).arg(python);
    let version = "from mpi4py import MPI; print(MPI.Get_library_version())";
    let version = process::read_within(JOB_LIMIT, in_python(1).args(["-c", version]))?;
    ensure!(version.starts_with("rankwise"), "mpi4py has loaded {version}");
    for &(ranks, expected) in jobs {
        let tests = in_python(ranks).arg(&runner).arg(format!("mpi4py-{VERSION}/test"));
        let summary = process::read_within(JOB_LIMIT, tests)?;
        eprintln!("mpi4py's tests with {ranks} ranks:\n{summary}");
        let passed = summary.lines().find_map(|it| it.strip_suffix(" passed")?.parse().ok());
        ensure!(passed >= Some(expected), "fewer than {expected} passed");
    }
    Ok(())
}
