//! Other people's programs, from conda-forge, each in an environment of its own.

use std::fs;
use std::path::{self, PathBuf};

use anyhow::{Context, Result};
use xshell::cmd;

use crate::workspace::Workspace;

/// Names the folder of the environments, for the tests too.
pub(crate) const FOLDER_VARIABLE: &str = "RANKWISE_XTASK_PEERS";

pub(crate) struct Package {
    pub name: &'static str,
    /// The name of its environment.
    folder: &'static str,
    pub package: &'static str,
    /// How its version starts.
    series: &'static str,
    /// What else its environment has, and options for that.
    others: &'static [&'static str],
}

pub(crate) const OPEN_MPI: Package =
    Package { name: "Open MPI", folder: "openmpi", package: "openmpi", series: "5", others: &[] };
pub(crate) const MPICH: Package =
    Package { name: "MPICH", folder: "mpich", package: "mpich", series: "5", others: &[] };
/// Libraries that were built for MPICH, and the compiler that reads its Fortran modules.
pub(crate) const MPICH_PROGRAMS: Package = Package {
    name: "PETSc",
    folder: "mpich-programs",
    package: "petsc",
    series: "3",
    others: &[
        "mpich=5",
        "petsc=*=real*",
        "h5py=*=mpi_mpich*",
        "fftw=*=mpi_mpich*",
        "scalapack",
        "gfortran",
    ],
};
pub(crate) const PYTORCH: Package = Package {
    name: "PyTorch",
    folder: "pytorch-cpu",
    package: "pytorch-cpu",
    series: "2.14",
    others: &[],
};
pub(crate) const OLDER_PYTORCH: Package =
    Package { folder: "pytorch-2.13", series: "2.13", ..PYTORCH };
/// For both targets, with the C library of `manylinux_2_28`.
pub(crate) const COMPILERS: Package = Package {
    name: "GCC",
    folder: "manylinux",
    package: "gxx_impl_linux-64",
    series: "11",
    others: &["gcc_impl_linux-aarch64=14", "sysroot_linux-64=2.28", "sysroot_linux-aarch64=2.28"],
};
/// The oldest that builds the workspace, for both targets.
pub(crate) const RUST: Package = Package {
    name: "Rust",
    folder: "rust",
    package: "rust",
    series: env!("CARGO_PKG_RUST_VERSION"),
    others: &[concat!("rust-std-aarch64-unknown-linux-gnu=", env!("CARGO_PKG_RUST_VERSION"))],
};
/// For the emulator.
pub(crate) const PYTHON_ON_AARCH64: Package = Package {
    name: "Python for AArch64",
    folder: "python-aarch64",
    package: "python",
    series: "3",
    others: &["--platform=linux-aarch64"],
};
/// The C++ library of `manylinux_2_28`.
pub(crate) const OLD_LIBSTDCXX: Package = Package {
    name: "libstdc++",
    folder: "libstdcxx-8",
    package: "libstdcxx-ng",
    series: "8",
    others: &[],
};

pub(crate) struct Conda<'a> {
    workspace: &'a Workspace,
    pub folder: PathBuf,
}

impl<'a> Conda<'a> {
    pub(crate) fn new(workspace: &'a Workspace) -> Result<Self> {
        let folder = match workspace.shell.var_os(FOLDER_VARIABLE) {
            Some(folder) => path::absolute(folder).context(FOLDER_VARIABLE)?,
            None => workspace.target.join("peers"),
        };
        Ok(Self { workspace, folder })
    }

    pub(crate) fn prefix(&self, package: &Package) -> PathBuf {
        self.folder.join(package.folder)
    }

    /// Does nothing if the package is there.
    pub(crate) fn install(&self, wanted: &Package) -> Result<()> {
        if self.version(wanted).is_some() {
            return Ok(());
        }
        let (shell, prefix) = (&self.workspace.shell, self.prefix(wanted));
        let &Package { name, package, series, others, .. } = wanted;
        cmd!(shell, "micromamba --version")
            .read()
            .with_context(|| format!("installing {name} needs micromamba on the PATH"))?;
        cmd!(shell, "micromamba create --yes --quiet --prefix {prefix} {package}={series}")
            .args(others)
            .args(["--override-channels", "--channel", "conda-forge"])
            .run()
            .with_context(|| format!("cannot install {name}"))
    }

    /// Reads the name of conda's record, which it writes once the package is in place.
    pub(crate) fn version(&self, wanted: &Package) -> Option<String> {
        let &Package { package, series, .. } = wanted;
        let records = fs::read_dir(self.prefix(wanted).join("conda-meta")).ok()?;
        records.flatten().find_map(|record| {
            let name = record.file_name().into_string().ok()?;
            let (rest, _build) =
                name.strip_prefix(&format!("{package}-{series}."))?.split_once('-')?;
            Some(format!("{series}.{rest}"))
        })
    }
}
