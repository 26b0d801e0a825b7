//! `cargo xtask package`: what a release offers, built to run on other machines, and checked.

pub(crate) mod aarch64;
pub(crate) mod from_source;
mod newcomer;
mod toolchain;
mod trial;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::cmd;

use self::toolchain::{Target, Toolchain};
use crate::workspace::Workspace;
use crate::{dist, python};

const TOOLS: [&str; 3] = ["auditwheel>=6.4,<7", "patchelf>=0.17,<1", "build>=1,<2"];
/// What the PyTorch backend needs, all of which is loaded before it.
const LOADED_FIRST: [&str; 3] = ["libtorch_cpu.so", "libc10.so", "librankwise.so.0"];

#[derive(clap::Args)]
pub(crate) struct Options {
    #[arg(long, default_value = "x86_64")]
    target: Target,
}

pub(crate) fn run(host: &Workspace, options: &Options) -> Result<()> {
    let toolchain = Toolchain::install(host, options.target)?;
    let folder = host.shell.create_dir(host.target.join("packages"))?;
    let staging = host.shell.create_temp_dir()?;
    let archive = archive(&toolchain, staging.path())?;
    let wheel = wheel(host, &toolchain, staging.path())?;
    let source = source(host, staging.path())?;
    match options.target {
        Target::X86_64 => trial::natively(host, &archive, &wheel)?,
        Target::Aarch64 => trial::emulated(host, &toolchain, &archive, &wheel)?,
    }
    for package in [archive, wheel, source] {
        host.shell.copy_file(package, &folder)?;
    }
    eprintln!("{} has the packages", folder.display());
    Ok(())
}

/// The command and the libraries, as `cargo xtask dist` lays them out.
fn archive(toolchain: &Toolchain, folder: &Path) -> Result<PathBuf> {
    let (workspace, shell) = (&toolchain.workspace, &toolchain.workspace.shell);
    let built = dist::folder(workspace);
    shell.remove_path(&built)?;
    dist::native(workspace)?;
    let (command, readelf) = (built.join("bin/rankwise"), toolchain.tool("readelf"));
    let needs = cmd!(shell, "{readelf} --dynamic {command}").read()?;
    ensure!(!needs.contains("PATH)"), "the command looks for libraries in our folders:\n{needs}");

    let name = format!("rankwise-{}-linux-{}", workspace.version(), toolchain.target.name());
    let archive = folder.join(format!("{name}.tar.gz"));
    // The flag S leaves the targets of links alone.
    let rename = format!("--transform=s,^\\.,{name},S");
    cmd!(shell, "tar --create --gzip --owner=0 --group=0 {rename} --file={archive} -C {built} .")
        .run()?;
    Ok(archive)
}

/// auditwheel tags it with the oldest system on which all its files run.
fn wheel(host: &Workspace, toolchain: &Toolchain, folder: &Path) -> Result<PathBuf> {
    // A backend is compiled by running its PyTorch. Elsewhere the first use does that.
    let pytorches = if toolchain.target == Target::X86_64 { &python::PYTORCHES[..] } else { &[] };
    let built = python::build(&toolchain.workspace, pytorches)?;
    let (shell, tools, folder) = (&host.shell, tools(host)?, folder.join("wheel"));
    let platform = format!("manylinux_2_28_{}", toolchain.target.name());
    cmd!(shell, "{tools}/auditwheel repair --only-plat --wheel-dir={folder} {built}")
        .args(LOADED_FIRST.map(|it| format!("--exclude={it}")))
        .env("PATH", format!("{}:{}", tools.display(), shell.var("PATH")?))
        .run()?;
    let wheel = shell.read_dir(folder)?.pop().context("auditwheel made no wheel")?;
    ensure!(wheel.to_string_lossy().contains(&platform), "{} isn't {platform}", wheel.display());
    Ok(wheel)
}

/// Python's source package.
fn source(host: &Workspace, folder: &Path) -> Result<PathBuf> {
    let (shell, tools, folder) = (&host.shell, tools(host)?, folder.join("source"));
    let package = python::PACKAGE;
    cmd!(shell, "{tools}/python -m build --sdist --outdir={folder} {package}").run()?;
    shell.read_dir(folder)?.pop().context("there is no source package")
}

/// Gives the folder of their commands.
fn tools(host: &Workspace) -> Result<PathBuf> {
    let (shell, folder) = (&host.shell, host.target.join("portable/tools"));
    if !shell.path_exists(folder.join("bin/pip")) {
        cmd!(shell, "python3 -m venv {folder}").run()?;
    }
    cmd!(shell, "{folder}/bin/pip install --quiet {TOOLS...}").run()?;
    Ok(folder.join("bin"))
}
