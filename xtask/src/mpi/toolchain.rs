//! Checks the header, the compiler and the launcher, from a folder whose name has a space.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use xshell::{Cmd, cmd};

use super::{Abi, JOB_LIMIT, PACKAGE, STANDARD_SONAME, flags, header};
use crate::conda::{Conda, MPICH, OPEN_MPI};
use crate::{dist, process, setup};

const PROJECT: &str = "cmake_minimum_required(VERSION 3.15)
project(hello C CXX)
find_package(MPI 5 REQUIRED)
add_executable(hello ../hello.c)
target_link_libraries(hello MPI::MPI_C)
file(WRITE ${CMAKE_BINARY_DIR}/launcher ${MPIEXEC_EXECUTABLE})
";

pub(super) fn check(abi: &Abi<'_>) -> Result<()> {
    let (workspace, shell) = (abi.workspace, &abi.workspace.shell);
    setup::install(workspace, &["cmake", "make", "pkg-config", "g++"])?;
    check_header(abi)?;
    let (dist, moved) = (dist::folder(workspace), shell.create_dir("my tools")?);
    cmd!(shell, "cp --archive {dist}/bin {dist}/include {dist}/lib {moved}").quiet().run()?;
    shell.copy_file(workspace.root.join(format!("{PACKAGE}/tests/hello.c")), "hello.c")?;
    check_compilers(abi, &moved)?;
    check_launchers(abi, &moved)
}

/// Our declarations agree with MPICH's, or the compiler would refuse to see both. So do the types that
/// they name, since the tests that we compile run on MPICH.
fn check_header(abi: &Abi<'_>) -> Result<()> {
    let shell = &abi.workspace.shell;
    let table =
        shell.read_file(abi.workspace.root.join(format!("{PACKAGE}/toolchain/functions.txt")))?;
    let declarations = header::declarations(&table);
    // MPICH has these as macros too.
    let names = declarations.lines().filter_map(|it| it.split_once('(')?.0.split(' ').nth(1));
    let undone = String::from_iter(names.map(|name| format!("#undef {name}\n")));
    let compiler = abi.with_compiler(cmd!(shell, "mpicc -Werror -fsyntax-only -x c -"))?;
    compiler.stdin(format!("#include <mpi.h>\n{undone}{declarations}")).run()?;
    for (compiler, language) in [("mpicc", "c89"), ("mpicxx", "c++98"), ("mpicxx", "c++20")] {
        let strictly = "-Wall -Wextra -Wpedantic -Werror -fsyntax-only".split(' ');
        let kind = if compiler == "mpicc" { "-xc" } else { "-xc++" };
        let compiler =
            abi.our(compiler).args(strictly).args([&format!("-std={language}"), kind, "-"]);
        compiler.stdin("#include <mpi.h>\n").quiet().run()?;
    }
    Ok(())
}

/// Runs `hello.c`, whose rank 0 tells of its job.
fn expect(job: Cmd<'_>, expected: &str) -> Result<()> {
    let printed = process::read_within(JOB_LIMIT, job)?;
    ensure!(printed == format!("{expected} on rankwise\n"), "expected {expected}, not {printed}");
    Ok(())
}

fn expect_refusal(job: Cmd<'_>, words: &str) -> Result<()> {
    let shown = job.to_string();
    let outcome = process::read_within(JOB_LIMIT, job.env("UCX_NET_DEVICES", "lo"));
    let refusal = outcome.err().with_context(|| format!("`{shown}` succeeded"))?.to_string();
    ensure!(refusal.contains(words), "expected `{words}`, but {refusal}");
    Ok(())
}

fn check_compilers(abi: &Abi<'_>, prefix: &Path) -> Result<()> {
    let shell = &abi.workspace.shell;
    cmd!(shell, "{prefix}/bin/mpicc -c hello.c").run()?;
    cmd!(shell, "{prefix}/bin/mpicc hello.o -o by-mpicc").run()?;
    cmd!(shell, "{prefix}/bin/mpicxx -xc++ hello.c -o by-mpicxx").run()?;
    let found = cmd!(shell, "pkg-config --cflags --libs mpi");
    let found = found.env("PKG_CONFIG_PATH", abi.ours.join("pkgconfig")).read()?;
    cmd!(shell, "gcc hello.c -o by-pkg-config").args(found.split_whitespace()).run()?;
    shell.write_file("project/CMakeLists.txt", PROJECT)?;
    let path = format!("{}/bin:{}", prefix.display(), shell.var("PATH")?);
    process::read_within(JOB_LIMIT, cmd!(shell, "cmake -S project -B built").env("PATH", path))?;
    process::read_within(JOB_LIMIT, cmd!(shell, "cmake --build built"))?;
    let launcher = shell.read_file("built/launcher")?;
    ensure!(Path::new(&launcher) == prefix.join("bin/mpiexec"), "CMake has found {launcher}");
    for program in ["./by-mpicc", "./by-mpicxx", "./by-pkg-config", "built/hello"] {
        expect(
            cmd!(shell, "{prefix}/bin/rankwise run -n 2 -- {program}"),
            "2 ranks of 1 programs",
        )?;
    }
    Ok(())
}

fn check_launchers(abi: &Abi<'_>, prefix: &Path) -> Result<()> {
    let (shell, conda) = (&abi.workspace.shell, Conda::new(abi.workspace)?);
    for peer in [MPICH, OPEN_MPI] {
        conda.install(&peer)?;
        cmd!(shell, "gcc hello.c -o").arg(peer.package).args(flags(&conda.prefix(&peer))).run()?;
    }
    abi.compile("hello.c".as_ref(), "standard".as_ref(), &[])?;
    let mpiexec = |line: &str| cmd!(shell, "{prefix}/bin/mpiexec").args(line.split(' '));
    expect(mpiexec("-n 3 mpich"), "3 ranks of 1 programs")?;
    expect(
        mpiexec("-np 2 env ./standard : ./mpich : -n 2 sh -c ./mpich"),
        "5 ranks of 3 programs",
    )?;
    let preloaded =
        mpiexec("-n 2 sh -c ./standard").env("LD_PRELOAD", abi.ours.join(STANDARD_SONAME));
    expect(preloaded, "2 ranks of 1 programs")?;
    expect_refusal(
        mpiexec("-n 2 ./openmpi"),
        "./openmpi is built for Open MPI's binary interface",
    )?;
    expect_refusal(
        mpiexec("-n 2 sh -c true;./openmpi"),
        "is built for Open MPI's binary interface",
    )?;
    for program in ["./mpich", "./openmpi"] {
        expect_refusal(
            cmd!(shell, "{prefix}/bin/rankwise run -n 2 -- {program}"),
            "without --mpi",
        )?;
    }
    Ok(())
}
