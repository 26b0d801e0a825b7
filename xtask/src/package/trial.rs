//! Tries the built packages.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use xshell::{Cmd, cmd};

use super::newcomer::{AVERAGE, IN_PYTHON, Newcomer, has_each_feature};
use super::toolchain::Toolchain;
use crate::conda::{Conda, PYTHON_ON_AARCH64};
use crate::workspace::Workspace;
use crate::{process, python};

const C_PROGRAM: &str = "crates/rankwise-c/examples/average.c";
const MPI_PROGRAM: &str = "crates/rankwise-mpi/tests/hello.c";
/// Starts its arguments as two ranks, since under emulation the launcher can't restart itself.
const PAIR: &str = r#"export RANKWISE_SIZE=2 RANKWISE_ROOT=@rankwise-trial-$$ RANKWISE_TIMEOUT=60
    RANKWISE_RANK=0 "$@" & RANKWISE_RANK=1 "$@" && wait $!"#;
const EMULATED_LIMIT: Duration = Duration::from_secs(120);

pub(super) fn natively(host: &Workspace, archive: &Path, wheel: &Path) -> Result<()> {
    let user = Newcomer::new(host)?;
    user.give(archive, "dist.tar.gz")?;
    user.give(C_PROGRAM, "average.c")?;
    user.give(MPI_PROGRAM, "hello.c")?;
    user.run("mkdir dist; tar -xf dist.tar.gz -C dist --strip-components=1")?;
    has_each_feature(&user.run("dist/bin/rankwise doctor")?)?;
    let flags = "$(PKG_CONFIG_PATH=~/dist/lib/pkgconfig pkg-config --cflags --libs rankwise)";
    user.run(&format!("cc average.c -o average {flags}"))?;
    user.expect("LD_LIBRARY_PATH=~/dist/lib dist/bin/rankwise run -n 2 -- ./average", AVERAGE)?;
    user.expect("dist/bin/mpicc hello.c -o hello; dist/bin/mpiexec -n 2 ./hello", "2 ranks of 1")?;

    user.give(wheel, wheel.file_name().context("a wheel has a name")?)?;
    user.run("python3 -m venv venv; PATH=~/venv/bin; pip install --no-index *.whl")?;
    user.use_python_package()?;

    let folder = host.shell.create_temp_dir()?;
    for pytorch in &python::PYTORCHES {
        python::test_beside(host, wheel, pytorch, folder.path())?;
    }
    Ok(())
}

pub(super) fn emulated(
    host: &Workspace,
    toolchain: &Toolchain,
    archive: &Path,
    wheel: &Path,
) -> Result<()> {
    let (shell, emulator) = (&toolchain.workspace.shell, &toolchain.emulator()?);
    let folder = shell.create_temp_dir()?;
    let (dist, compiler) = (folder.path(), toolchain.tool("gcc"));
    cmd!(shell, "tar -xf {archive} -C {dist} --strip-components=1").run()?;
    has_each_feature(&cmd!(shell, "env {emulator...} {dist}/bin/rankwise doctor").read()?)?;
    let programs = [(C_PROGRAM, "-lrankwise", AVERAGE), (MPI_PROGRAM, "-lmpi", "2 ranks of 1")];
    for (source, library, expected) in programs {
        cmd!(
            shell,
            "{compiler} {source} -o {dist}/program -I{dist}/include -L{dist}/lib {library}"
        )
        .arg(format!("-Wl,-rpath,{}/lib", dist.display()))
        .run()?;
        expect_of_pair(cmd!(shell, "sh -c {PAIR} sh {emulator...} {dist}/program"), expected)?;
    }

    let conda = Conda::new(host)?;
    conda.install(&PYTHON_ON_AARCH64)?;
    let (python, site) = (conda.prefix(&PYTHON_ON_AARCH64).join("bin/python3"), dist.join("site"));
    cmd!(shell, "python3 -m zipfile -e {wheel} {site}").run()?;
    let job = cmd!(shell, "sh -c {PAIR} sh {emulator...} {python} -c {IN_PYTHON}");
    expect_of_pair(job.env("PYTHONPATH", site), AVERAGE)
}

fn expect_of_pair(job: Cmd<'_>, expected: &str) -> Result<()> {
    let output = process::read_within(EMULATED_LIMIT, job)?;
    ensure!(output.contains(expected), "the ranks printed {output:?}, and not {expected:?}");
    Ok(())
}
