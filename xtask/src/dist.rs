//! `cargo xtask dist`: what people install who have no Rust.

use std::path::PathBuf;

use anyhow::{Context, Result};
use xshell::cmd;

use crate::workspace::Workspace;
use crate::{c, mpi, python};

pub(crate) fn run(workspace: &Workspace) -> Result<()> {
    let (shell, folder) = (&workspace.shell, folder(workspace));
    shell.remove_path(&folder)?;
    native(workspace)?;
    c::install(workspace)?;
    let wheel = python::build(workspace, &python::PYTORCHES)?;
    shell.copy_file(&wheel, folder.join(wheel.file_name().context("a wheel has a name")?))?;
    eprintln!("{} has the command, the MPI and C libraries and the wheel", folder.display());
    Ok(())
}

pub(crate) fn folder(workspace: &Workspace) -> PathBuf {
    workspace.target.join("dist")
}

/// Lays out the command and the MPI library as an installation's prefix has them.
pub(crate) fn native(workspace: &Workspace) -> Result<()> {
    workspace.build_release()?;
    install(workspace, "libmpi_abi.so", mpi::SONAME)
}

/// Lays out the command that was built last, and the library `built` under its `soname`.
pub(crate) fn install(workspace: &Workspace, built: &str, soname: &str) -> Result<()> {
    let (shell, folder) = (&workspace.shell, folder(workspace));
    let release = workspace.target.join("release");
    let (unversioned, _) = soname.rsplit_once('.').context("a soname ends with a version")?;
    cmd!(shell, "install -D {release}/rankwise {folder}/bin/rankwise").quiet().run()?;
    cmd!(shell, "install -D {release}/{built} {folder}/lib/{soname}").quiet().run()?;
    cmd!(shell, "ln --symbolic --force {soname} {folder}/lib/{unversioned}").quiet().run()?;
    Ok(shell.copy_file("LICENSE", &folder)?)
}
