//! The Python package: builds its wheel, and installs that beside a PyTorch.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::cmd;

use crate::conda::{Conda, PYTORCH};
use crate::workspace::{Workspace, as_from_a_shell};

const PACKAGE: &str = "crates/rankwise-python";
const TOOLS: [&str; 4] = ["pytest>=8,<10", "ruff==0.17.*", "mypy==2.5.*", "maturin>=1.9.4,<2"];

/// Lints all Python, and tests the wheel outside the checkout.
pub(crate) fn suite(workspace: &Workspace) -> Result<()> {
    let (shell, folder) = (&workspace.shell, workspace.shell.create_temp_dir()?);
    let python = install(workspace, folder.path())?;
    cmd!(shell, "{python} -m pip install --quiet {TOOLS...}").run()?;

    let (package, settings) =
        (workspace.root.join(PACKAGE), format!("--config={PACKAGE}/pyproject.toml"));
    cmd!(shell, "{python} -m ruff check --no-cache {settings} crates xtask").run()?;
    cmd!(shell, "{python} -m ruff format --no-cache --check {settings} crates xtask").run()?;
    let cache = workspace.target.join("mypy");
    let inside = shell.push_dir(&package);
    cmd!(shell, "{python} -m mypy --cache-dir={cache}").run()?;
    drop(inside);
    let strictly = ["--strict", "--ignore-missing-imports"];
    cmd!(shell, "{python} -m mypy --cache-dir={cache} {strictly...} xtask/peers/mpi4py_tests.py")
        .run()?;

    let _outside = shell.push_dir(folder.path());
    // It fails if no test runs.
    cmd!(shell, "{python} -m pytest -q {package}/tests").run()?;
    let bench = workspace.root.join("xtask/peers/torch_bench.py");
    let alone =
        [("RANK", "0"), ("WORLD_SIZE", "1"), ("MASTER_ADDR", "127.0.0.1"), ("MASTER_PORT", "0")];
    for workload in ["all_reduce", "ddp_step"] {
        cmd!(shell, "{python} {bench} rankwise {workload} 8 fresh").envs(alone).run()?;
    }
    Ok(())
}

/// Makes a virtual environment in `folder` that has PyTorch and a fresh wheel, and gives its Python.
pub(crate) fn install(workspace: &Workspace, folder: &Path) -> Result<PathBuf> {
    let (shell, conda) = (&workspace.shell, Conda::new(workspace)?);
    conda.install(&PYTORCH)?;
    let (base, python) = (conda.prefix(&PYTORCH).join("bin/python"), folder.join("bin/python"));
    cmd!(shell, "{base} -m venv --clear --without-pip --system-site-packages {folder}").run()?;
    let wheel = build(workspace, &python)?;
    cmd!(shell, "{python} -m pip install --quiet {wheel}").run()?;
    Ok(python)
}

/// Leaves the wheel in `target/wheels`.
pub(crate) fn build(workspace: &Workspace, python: &Path) -> Result<PathBuf> {
    let (shell, wheels) = (&workspace.shell, workspace.target.join("wheels"));
    shell.remove_path(&wheels)?;
    let pip =
        cmd!(shell, "{python} -m pip wheel --quiet --no-deps --wheel-dir {wheels} ./{PACKAGE}");
    as_from_a_shell(pip).run()?;
    shell.read_dir(&wheels)?.pop().context("pip made no wheel")
}
