//! The MPI libraries: their installation, and how programs are built for them and started on them.

mod header;
mod mpi4py;
pub(crate) mod programs;
pub(crate) mod suite;
mod toolchain;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use xshell::{Cmd, cmd};

use crate::conda::{Conda, MPICH};
use crate::dist;
use crate::workspace::Workspace;

const PACKAGE: &str = "crates/rankwise-mpi";
/// The sonames of the standard interface and of MPICH's.
const STANDARD_SONAME: &str = "libmpi_abi.so.1";
const MPICH_SONAME: &str = "libmpi.so.12";
/// Keeps MPICH's launcher on this host, and on loopback.
pub(crate) const LOCAL_LAUNCH: [&str; 4] = ["-launcher", "fork", "-localhost", "127.0.0.1"];
pub(crate) const STRICTLY: [&str; 6] =
    ["-O2", "-Wall", "-Wextra", "-Werror", "-Wno-sign-compare", "-pthread"];

const JOB_LIMIT: Duration = Duration::from_secs(900);

/// Lays out the libraries that were built last, and their toolchain.
pub(crate) fn install(workspace: &Workspace) -> Result<()> {
    let (shell, folder) = (&workspace.shell, dist::folder(workspace));
    shell.create_dir(folder.join("lib/rankwise"))?;
    for (built, soname) in [("libmpi_abi.so", STANDARD_SONAME), ("libmpi.so", MPICH_SONAME)] {
        dist::install_library(workspace, built, soname)?;
        // Where `rankwise run --mpi` looks.
        dist::link(workspace, &format!("lib/rankwise/{soname}"), &format!("../{soname}"))?;
    }
    let toolchain = format!("{PACKAGE}/toolchain");
    shell.write_file(folder.join("include/mpi.h"), header::make(workspace)?)?;
    dist::install_pkg_config(workspace, &toolchain, "mpi")?;
    cmd!(shell, "install {toolchain}/mpicc {folder}/bin").quiet().run()?;
    let names =
        [("mpicxx", "mpicc"), ("mpic++", "mpicc"), ("mpiexec", "rankwise"), ("mpirun", "rankwise")];
    names.into_iter().try_for_each(|(name, it)| dist::link(workspace, &format!("bin/{name}"), it))
}

/// For gcc, to build with the MPI in a conda `prefix`. Its own `mpicc` would ask for conda's compiler.
/// They give the program an `RPATH`, as conda's packages have.
pub(crate) fn flags(prefix: &Path) -> [String; 4] {
    let prefix = prefix.display();
    let rpath = format!("-Wl,--disable-new-dtags,-rpath,{prefix}/lib");
    [format!("-I{prefix}/include"), format!("-L{prefix}/lib"), rpath, "-lmpi".into()]
}

/// Two sets of libraries with the same interfaces. Each field is a folder for `LD_LIBRARY_PATH`.
pub(crate) struct Abi<'a> {
    workspace: &'a Workspace,
    pub ours: PathBuf,
    pub mpich: PathBuf,
    /// MPICH's compiler and launcher.
    tools: PathBuf,
    /// Ours.
    commands: PathBuf,
}

impl<'a> Abi<'a> {
    pub(crate) fn locate(workspace: &'a Workspace) -> Result<Self> {
        let prefix = Conda::new(workspace)?.prefix(&MPICH);
        let dist = dist::folder(workspace);
        let mpich = prefix.join("lib");
        let tools = prefix.join("bin");
        Ok(Self { workspace, ours: dist.join("lib"), mpich, tools, commands: dist.join("bin") })
    }

    pub(crate) fn install(&self) -> Result<()> {
        Conda::new(self.workspace)?.install(&MPICH)?;
        dist::native(self.workspace)
    }

    /// For the standard interface. The program names no folder, so it runs on either library.
    pub(crate) fn compile(&self, source: &Path, program: &Path, further: &[&str]) -> Result<()> {
        let shell = &self.workspace.shell;
        let compiler = cmd!(shell, "mpicc_abi {STRICTLY...} {further...} {source} -o {program}");
        Ok(self.with_compiler(compiler)?.quiet().run()?)
    }

    fn with_compiler(&self, command: Cmd<'a>) -> Result<Cmd<'a>> {
        let path = format!("{}:{}", self.tools.display(), self.workspace.shell.var("PATH")?);
        // It would otherwise ask for conda's own compiler.
        Ok(command.env("PATH", path).env("MPICH_CC", "gcc"))
    }

    /// One of `dist`'s commands.
    fn our(&self, command: &str) -> Cmd<'a> {
        self.workspace.shell.cmd(self.commands.join(command))
    }

    pub(crate) fn rankwise_run(&self, ranks: usize) -> Cmd<'a> {
        self.our("rankwise").args(["run", "--mpi", "-n", &ranks.to_string()])
    }

    /// MPICH's launcher, for a program that is to find the libraries in the folder `library`.
    pub(crate) fn hydra(&self, ranks: usize, library: &Path) -> Cmd<'a> {
        let launcher = self.workspace.shell.cmd(self.tools.join("mpiexec")).args(LOCAL_LAUNCH);
        let settings = [("UCX_NET_DEVICES", "lo"), ("RANKWISE_IFNAME", "lo")];
        launcher.env("LD_LIBRARY_PATH", library).envs(settings).args(["-n", &ranks.to_string()])
    }
}
