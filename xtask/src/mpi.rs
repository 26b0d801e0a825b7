//! The MPI library: how programs are built for it and started on it, and its suite.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use xshell::{Cmd, cmd};

use crate::conda::{Conda, MPICH};
use crate::workspace::Workspace;
use crate::{dist, process, test};

pub(crate) const SONAME: &str = "libmpi_abi.so.1";
/// Keeps MPICH's launcher on this host, and on loopback.
pub(crate) const LOCAL_LAUNCH: [&str; 4] = ["-launcher", "fork", "-localhost", "127.0.0.1"];

const MPI4PY: &str = "4.1.2";
/// With 1, 2 and 3 ranks. Fewer would mean that mpi4py has begun to skip tests.
const MPI4PY_PASSES: [usize; 3] = [1441, 1535, 1535];
const JOB_LIMIT: Duration = Duration::from_secs(900);

/// Two libraries with one interface. Each field is a folder for `LD_LIBRARY_PATH`.
pub(crate) struct Abi<'a> {
    workspace: &'a Workspace,
    pub ours: PathBuf,
    pub mpich: PathBuf,
    /// MPICH's compiler and launcher.
    tools: PathBuf,
    rankwise: PathBuf,
}

impl<'a> Abi<'a> {
    pub(crate) fn locate(workspace: &'a Workspace) -> Result<Self> {
        let prefix = Conda::new(workspace)?.prefix(&MPICH);
        let dist = dist::folder(workspace);
        let mpich = prefix.join("lib");
        let tools = prefix.join("bin");
        let ours = dist.join("lib");
        let rankwise = dist.join("bin/rankwise");
        Ok(Self { workspace, ours, mpich, tools, rankwise })
    }

    pub(crate) fn install(&self) -> Result<()> {
        Conda::new(self.workspace)?.install(&MPICH)?;
        dist::native(self.workspace)
    }

    /// The program that it makes names no folder, so it runs on either library.
    pub(crate) fn compile(&self, source: &Path, program: &Path, further: &[&str]) -> Result<()> {
        let flags = ["-O2", "-Wall", "-Wextra", "-Werror", "-Wno-sign-compare", "-pthread"];
        let shell = &self.workspace.shell;
        let compiler = cmd!(shell, "mpicc_abi {flags...} {further...} {source} -o {program}");
        Ok(self.with_compiler(compiler)?.quiet().run()?)
    }

    fn with_compiler(&self, command: Cmd<'a>) -> Result<Cmd<'a>> {
        let path = format!("{}:{}", self.tools.display(), self.workspace.shell.var("PATH")?);
        // It would otherwise ask for conda's own compiler.
        Ok(command.env("PATH", path).env("MPICH_CC", "gcc"))
    }

    fn rankwise_run(&self, ranks: usize) -> Cmd<'a> {
        let launcher = self.workspace.shell.cmd(&self.rankwise).env("LD_LIBRARY_PATH", &self.ours);
        launcher.args(["run", "-n", &ranks.to_string()])
    }

    fn mpiexec(&self, ranks: usize, library: &Path) -> Cmd<'a> {
        let launcher = self.workspace.shell.cmd(self.tools.join("mpiexec")).args(LOCAL_LAUNCH);
        let settings = [("UCX_NET_DEVICES", "lo"), ("RANKWISE_IFNAME", "lo")];
        launcher.env("LD_LIBRARY_PATH", library).envs(settings).args(["-n", &ranks.to_string()])
    }
}

pub(crate) fn suite(workspace: &Workspace) -> Result<()> {
    let abi = Abi::locate(workspace)?;
    let folder = workspace.shell.create_temp_dir()?;
    abi.install()?;
    // The whole workspace's features, so that the first suite's build is reused.
    let layouts = workspace.cargo("test --workspace --lib -- --ignored those_of_the_header");
    test::run_tests(abi.with_compiler(layouts)?)?;
    check_symbols(&abi)?;

    let build_with = |name: &str, flags| {
        let source = workspace.root.join(format!("crates/rankwise-mpi/tests/{name}.c"));
        let program = folder.path().join(name);
        abi.compile(&source, &program, flags).map(|()| program)
    };
    let build = |name| build_with(name, &[]);
    let read = |command| process::read_within(JOB_LIMIT, command);
    for program in [build("collectives")?, build("messages")?] {
        for ranks in 1..=4 {
            read(abi.rankwise_run(ranks).arg("--").arg(&program))?;
        }
        read(abi.rankwise_run(4).args(["--hosts", "2,2", "--"]).arg(&program))?;
        read(abi.mpiexec(3, &abi.ours).arg(&program))?;
        // This shows that the program asks only for what MPI promises.
        read(abi.mpiexec(2, &abi.mpich).arg(&program))?;
    }
    read(abi.rankwise_run(4).arg("--").arg(build("threads")?))?;
    // The library is to call the functions by which the program counts.
    let costs = build_with("costs", &["-rdynamic"])?;
    read(abi.rankwise_run(2).arg("--").arg(&costs))?;
    read(abi.rankwise_run(2).arg("--").arg(&costs).arg("crowded"))?;
    read(abi.rankwise_run(4).args(["--hosts", "2,2", "--"]).arg(&costs))?;
    for name in ["collectives", "messages", "threads"] {
        // It fails a program in which the library leaks, or misuses the C library.
        let program = build_with(name, &["-fsanitize=address"])?;
        read(abi.rankwise_run(3).args(["--hosts", "2,1", "--"]).arg(&program))?;
    }
    let datatypes = build("datatypes")?;
    let [ours, theirs] = [&abi.ours, &abi.mpich].map(|it| read(abi.mpiexec(1, it).arg(&datatypes)));
    let ours = ours?;
    let theirs = theirs?;
    let difference = ours.lines().zip(theirs.lines()).find(|(ours, theirs)| ours != theirs);
    ensure!(!ours.is_empty() && ours == theirs, "a datatype isn't MPICH's: {difference:?}");

    check_errors(&abi, &build("errors")?)?;
    run_mpi4py(&abi, folder.path())
}

/// The library has its soname, and all that the header declares but MPICH's extensions.
fn check_symbols(abi: &Abi<'_>) -> Result<()> {
    let shell = &abi.workspace.shell;
    let library = abi.ours.join(SONAME);
    let dynamic = cmd!(shell, "readelf --dynamic {library}").read()?;
    ensure!(dynamic.contains(&format!("soname: [{SONAME}]")), "it lacks its soname:\n{dynamic}");

    let preprocessor = abi.with_compiler(cmd!(shell, "mpicc_abi -E -P -x c -"))?;
    let header = preprocessor.stdin("#include <mpi.h>").read()?;
    let declarations = header.split(';').filter(|it| !it.contains("typedef"));
    let declared: BTreeSet<_> = declarations
        .filter_map(|it| it.split_once('(')?.0.split_whitespace().last())
        .filter(|name| name.starts_with("MPI_") || name.starts_with("PMPI_"))
        .collect();
    let listing = cmd!(shell, "nm --dynamic --defined-only --just-symbols {library}").read()?;
    let exported: BTreeSet<_> = listing.lines().collect();
    let odd: Vec<_> = declared.symmetric_difference(&exported).collect();
    ensure!(odd.is_empty(), "only one of the header and the library has {odd:?}");
    eprintln!("the library has the header's {} functions", declared.len());
    Ok(())
}

fn check_errors(abi: &Abi<'_>, program: &Path) -> Result<()> {
    const COMPUTING: [&str; 2] = ["zero", "computing"];
    let job = || abi.rankwise_run(2).args(["--keep-going", "--"]).arg(program);
    process::read_within(JOB_LIMIT, job())?;
    process::read_within(JOB_LIMIT, job().arg("leave"))?;
    for (ending, status, words) in [
        ("abort", 17, "rank 1 aborted: MPI_Abort was called with code 17"),
        ("fatal", 1, "rank 1 aborted: MPI_Bcast: a count is -3"),
        ("fatal", 1, "rank 1: MPI_Bcast: a count is -3\n"),
        ("kill", 137, "the survivor was told"),
    ] {
        let failure = process::read_within(JOB_LIMIT, job().arg(ending)).err();
        let failure = failure.with_context(|| format!("`{ending}` didn't fail"))?.to_string();
        let is_right = failure.contains(&format!("status: {status})")) && failure.contains(words);
        ensure!(is_right, "expected status {status} and `{words}`, but {failure}");
    }
    // No launcher ends a job for status 0, so the ranks must end by themselves, and with it.
    let by_hydra = || abi.mpiexec(2, &abi.ours).arg(program);
    for ended in [job().arg("zero"), job().args(COMPUTING), by_hydra().args(COMPUTING)] {
        process::read_within(Duration::from_secs(60), ended)?;
    }
    Ok(())
}

fn run_mpi4py(abi: &Abi<'_>, folder: &Path) -> Result<()> {
    let shell = &abi.workspace.shell;
    let python = folder.join("venv/bin/python");
    let runner = abi.workspace.root.join("xtask/peers/mpi4py_tests.py");
    let _outside = shell.push_dir(folder);
    cmd!(shell, "python3 -m venv venv").run()?;
    cmd!(shell, "{python} -m pip download --quiet --no-binary mpi4py --no-deps mpi4py=={MPI4PY}")
        .run()?;
    cmd!(shell, "tar --extract --file mpi4py-{MPI4PY}.tar.gz").run()?;
    let install = cmd!(shell, "{python} -m pip install --quiet numpy ./mpi4py-{MPI4PY}");
    abi.with_compiler(install)?.envs([("MPICC", "mpicc_abi"), ("CFLAGS", "-O0")]).run()?;

    let version = "from mpi4py import MPI; print(MPI.Get_library_version())";
    let in_python = |ranks| abi.rankwise_run(ranks).arg("--").arg(&python);
    let version = process::read_within(JOB_LIMIT, in_python(1).args(["-c", version]))?;
    ensure!(version.starts_with("rankwise"), "mpi4py has loaded {version}");
    for (ranks, expected) in (1..).zip(MPI4PY_PASSES) {
        let tests = in_python(ranks).arg(&runner).arg(format!("mpi4py-{MPI4PY}/test"));
        let summary = process::read_within(JOB_LIMIT, tests)?;
        eprintln!("mpi4py's tests with {ranks} ranks:\n{summary}");
        let passed = summary.lines().find_map(|it| it.strip_suffix(" passed")?.parse().ok());
        ensure!(passed >= Some(expected), "fewer than {expected} passed");
    }
    Ok(())
}
