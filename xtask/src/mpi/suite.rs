//! `cargo xtask test mpi`: the libraries' symbols, and the C programs on each.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use xshell::cmd;

use super::{Abi, JOB_LIMIT, MPICH_SONAME, PACKAGE, STANDARD_SONAME, STRICTLY, mpi4py, toolchain};
use crate::workspace::Workspace;
use crate::{process, test};

/// They pass on MPICH too, which shows that they ask only for what MPI promises.
const PORTABLE: [&str; 5] = ["collectives", "messages", "windows", "files", "objects"];

pub(crate) fn run(workspace: &Workspace) -> Result<()> {
    let abi = Abi::locate(workspace)?;
    let folder = workspace.shell.create_temp_dir()?;
    abi.install()?;
    // The whole workspace's features, so that the first suite's build is reused.
    let layouts = workspace.cargo("test --workspace --lib -- --ignored those_of_the_header");
    test::run_tests(abi.with_compiler(layouts)?)?;
    check_symbols(&abi)?;

    let _outside = workspace.shell.push_dir(folder.path());
    run_programs(&abi)?;
    toolchain::check(&abi)?;
    mpi4py::run_on_wheel(&abi)
}

/// Builds one of the tests for the standard interface, and by our `mpicc` for MPICH's.
fn build(abi: &Abi<'_>, name: &str, flags: &[&str]) -> Result<[PathBuf; 2]> {
    let source = abi.workspace.root.join(format!("{PACKAGE}/tests/{name}.c"));
    let programs = ["standard", "mpich"]
        .map(|it| abi.workspace.shell.current_dir().join(format!("{name}-{it}")));
    abi.compile(&source, &programs[0], flags)?;
    // A `RUNPATH` yields to `LD_LIBRARY_PATH`, so this one too runs on either library.
    let compiler = abi.our("mpicc").args(STRICTLY).args(flags).arg("-Wl,--enable-new-dtags");
    compiler.arg(source).arg("-o").arg(&programs[1]).quiet().run()?;
    Ok(programs)
}

fn run_programs(abi: &Abi<'_>) -> Result<()> {
    let read = |command| process::read_within(JOB_LIMIT, command);
    let on_hosts = |ranks, hosts| abi.rankwise_run(ranks).args(["--hosts", hosts, "--"]);
    for name in PORTABLE {
        eprintln!("{name}.c");
        let [standard, program] = build(abi, name, &[])?;
        for ranks in 1..=4 {
            read(abi.rankwise_run(ranks).arg("--").arg(&program))?;
        }
        read(on_hosts(4, "2,2").arg(&program))?;
        read(abi.hydra(3, &abi.ours).arg(standard))?;
        read(abi.hydra(2, &abi.mpich).arg(&program))?;
    }
    read(abi.rankwise_run(3).args(["--", "./objects-mpich", "alone"]))?;
    read(abi.rankwise_run(3).args(["--", "./windows-mpich"]).env("RANKWISE_SINGLE_COPY", "0"))?;
    for name in PORTABLE.into_iter().chain(["threads"]) {
        // It fails a program in which the library leaks, or misuses the C library.
        let [_, program] = build(abi, name, &["-fsanitize=address", "-O0"])?;
        read(on_hosts(3, "2,1").arg(program))?;
    }
    let [threads, _] = build(abi, "threads", &[])?;
    read(abi.rankwise_run(4).arg("--").arg(threads))?;
    // The library is to call the functions by which the program counts.
    let [costs, _] = build(abi, "costs", &["-rdynamic"])?;
    read(abi.rankwise_run(2).arg("--").arg(&costs))?;
    read(abi.rankwise_run(2).arg("--").arg(&costs).arg("crowded"))?;
    read(on_hosts(4, "2,2").arg(&costs))?;

    let [_, datatypes] = build(abi, "datatypes", &[])?;
    let [ours, theirs] = [&abi.ours, &abi.mpich].map(|it| read(abi.hydra(1, it).arg(&datatypes)));
    let (ours, theirs) = (ours?, theirs?);
    let difference = ours.lines().zip(theirs.lines()).find(|(ours, theirs)| ours != theirs);
    ensure!(!ours.is_empty() && ours == theirs, "a datatype isn't MPICH's: {difference:?}");

    let [standard, errors] = build(abi, "errors", &[])?;
    read(abi.rankwise_run(2).args(["--keep-going", "--"]).arg(standard))?;
    check_errors(abi, &errors)
}

/// Each library has its soname. One has just what the standard header declares. The other has all
/// that MPICH's exports for programs and for its own bindings.
fn check_symbols(abi: &Abi<'_>) -> Result<()> {
    let shell = &abi.workspace.shell;
    for soname in [STANDARD_SONAME, MPICH_SONAME] {
        let dynamic = cmd!(shell, "readelf --dynamic").arg(abi.ours.join(soname)).read()?;
        ensure!(
            dynamic.contains(&format!("soname: [{soname}]")),
            "it lacks its soname:\n{dynamic}"
        );
    }
    let symbols = |which: &str, library: PathBuf| -> Result<BTreeSet<String>> {
        let listing = cmd!(shell, "nm --dynamic --{which}-only --just-symbols {library}").read()?;
        Ok(listing.lines().map(String::from).collect())
    };

    let preprocessor = abi.with_compiler(cmd!(shell, "mpicc_abi -E -P -x c -"))?;
    let header = preprocessor.stdin("#include <mpi.h>").read()?;
    let declarations = header.split(';').filter(|it| !it.contains("typedef"));
    let declared: BTreeSet<_> = declarations
        .filter_map(|it| it.split_once('(')?.0.split_whitespace().last())
        .filter(|name| name.starts_with("MPI_") || name.starts_with("PMPI_"))
        .map(String::from)
        .collect();
    let exported = symbols("defined", abi.ours.join(STANDARD_SONAME))?;
    let odd: Vec<_> = declared.symmetric_difference(&exported).collect();
    ensure!(odd.is_empty(), "only one of the header and the library has {odd:?}");

    let mut wanted = symbols("defined", abi.mpich.join(MPICH_SONAME))?;
    let fortran = symbols("undefined", abi.mpich.join("libmpifort.so.12"))?;
    let cpp = symbols("undefined", abi.mpich.join("libmpicxx.so.12"))?;
    let is_public = |name: &str| {
        ["MPI_", "MPIX_"].iter().any(|it| name.trim_start_matches('P').starts_with(it))
    };
    wanted.retain(|name| is_public(name) || fortran.contains(name) || cpp.contains(name));
    let exported = symbols("defined", abi.ours.join(MPICH_SONAME))?;
    let missing: Vec<_> = wanted.difference(&exported).collect();
    ensure!(missing.is_empty(), "{MPICH_SONAME} lacks {missing:?}");
    eprintln!("the libraries have those {} and {} symbols", declared.len(), wanted.len());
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
    let by_hydra = || abi.hydra(2, &abi.ours).arg(program);
    for ended in [job().arg("zero"), job().args(COMPUTING), by_hydra().args(COMPUTING)] {
        process::read_within(Duration::from_secs(60), ended)?;
    }
    Ok(())
}
