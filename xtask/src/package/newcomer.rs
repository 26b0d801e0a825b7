//! Someone who has an empty home, none of our settings, and no privileges.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use tempfile::TempDir;
use xshell::{Shell, cmd};

use crate::workspace::Workspace;
use crate::{process, setup};

/// Enough to build everything on a slow machine.
const LIMIT: Duration = Duration::from_secs(3600);
/// How this machine reaches the registries.
const KEPT: [&str; 6] = [
    "https_proxy",
    "HTTPS_PROXY",
    "SSL_CERT_FILE",
    "PIP_CERT",
    "PIP_INDEX_URL",
    "CARGO_HTTP_CAINFO",
];
const NOBODY: &str = "65534";

/// What each of the programs that average prints, on two ranks.
pub(super) const AVERAGE: &str = "rank 1 of 2 has 0.5";
pub(super) const IN_PYTHON: &str = "
import array, os, rankwise
with rankwise.Communicator() as comm:
    values = array.array('f', [comm.rank] * 1000)
    comm.all_reduce(values, 'avg')
    os.write(1, f'rank {comm.rank} of {comm.size} has {values[0]}\\n'.encode())
";

pub(super) struct Newcomer<'a> {
    shell: &'a Shell,
    home: TempDir,
}

impl<'a> Newcomer<'a> {
    pub(super) fn new(workspace: &'a Workspace) -> Result<Self> {
        setup::install(workspace, &["python3-venv", "gcc", "pkg-config"])?;
        let newcomer = Self { shell: &workspace.shell, home: tempfile::tempdir()? };
        newcomer.shell.write_file(newcomer.home().join("average.py"), IN_PYTHON)?;
        newcomer.hand_over()?;
        Ok(newcomer)
    }

    pub(super) fn home(&self) -> &Path {
        self.home.path()
    }

    /// Copies a file or a folder into the home.
    pub(super) fn give(&self, from: impl AsRef<OsStr>, name: impl AsRef<Path>) -> Result<PathBuf> {
        let to = self.home().join(name);
        cmd!(self.shell, "cp --recursive {from} {to}").quiet().run()?;
        self.hand_over().map(|()| to)
    }

    /// Makes them the owner of all that we have put there.
    pub(super) fn hand_over(&self) -> Result<()> {
        let home = self.home();
        if nix::unistd::geteuid().is_root() {
            cmd!(self.shell, "chown --recursive {NOBODY}:{NOBODY} {home}").quiet().run()?;
        }
        Ok(())
    }

    /// Has them run a script, and gives what it printed.
    pub(super) fn run(&self, script: &str) -> Result<String> {
        eprintln!("a new user runs: {script}");
        let (shell, home) = (self.shell, self.home());
        let demote = ["setpriv", "--reuid", NOBODY, "--regid", NOBODY, "--clear-groups"];
        let demote = if nix::unistd::geteuid().is_root() { &demote[..] } else { &[] };
        let kept = KEPT.iter().filter_map(|it| Some(format!("{it}={}", shell.var(it).ok()?)));
        let command = cmd!(shell, "env --ignore-environment --chdir={home} {kept...} HOME={home}")
            .arg(format!("PATH={}/rust/bin:/usr/bin:/bin", home.display()))
            .arg("RANKWISE_IFNAME=lo")
            .args(demote)
            .args(["sh", "-ec", script]);
        process::read_within(LIMIT, command)
    }

    pub(super) fn expect(&self, script: &str, expected: &str) -> Result<()> {
        let output = self.run(script)?;
        ensure!(output.contains(expected), "`{script}` printed {output:?}, without {expected:?}");
        Ok(())
    }

    /// Tries the package in `~/venv`, with nothing else on the path: no compiler, and no Rust.
    pub(super) fn use_python_package(&self) -> Result<()> {
        self.expect("PATH=~/venv/bin; rankwise run -n 2 -- python average.py", AVERAGE)?;
        has_each_feature(&self.run("PATH=~/venv/bin; rankwise doctor")?)
    }
}

/// Reads what `rankwise doctor` printed.
pub(super) fn has_each_feature(report: &str) -> Result<()> {
    let is_whole = report.contains("RDMA") && !report.contains("lacks the cargo feature");
    ensure!(is_whole, "RDMA and CUDA must be built in:\n{report}");
    Ok(())
}
