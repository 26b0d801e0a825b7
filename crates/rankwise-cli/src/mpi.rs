//! Putting rankwise's MPI library under a program that was built for another.

use std::env;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::fd::IntoRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{self, Command, Stdio};

use anyhow::{Context, Result, bail};
use nix::unistd::{AccessFlags, access};

use crate::launch::Program;

const MPICH: &str = "libmpi.so.12";
const STANDARD: &str = "libmpi_abi.so.1";
const OPEN_MPI: &str = "libmpi.so.40";
/// The program may come after a wrapper and its flags, as in `valgrind -q ./program`.
const WORDS_SEARCHED: usize = 16;

/// Has the loader take ours first, whatever the program's `RPATH`. A script or an interpreter, which
/// names no MPI, gets the library with MPICH's interface.
pub(crate) fn put_under(program: &mut Program) -> Result<()> {
    let mut files = program.command.iter().take(WORDS_SEARCHED).filter_map(|word| executable(word));
    let linked = files.find_map(|file| Some((linked_mpi(&file, program)?, file)));
    let soname = match &linked {
        Some(((OPEN_MPI, _), file)) => bail!(
            "{} is built for Open MPI's binary interface, which rankwise doesn't offer; \
             build it with rankwise's mpicc or MPICH's",
            file.display()
        ),
        Some(((soname, _), _)) => soname,
        None => MPICH,
    };
    let ours = library(soname)?;
    // AddressSanitizer refuses to start after a preload, so there is none without need.
    if linked.and_then(|((_, found), _)| found?.canonicalize().ok()).is_none_or(|it| it != ours) {
        let given =
            program.variables.iter().rfind(|it| it[0] == "LD_PRELOAD").map(|it| it[1].clone());
        // A profiling tool's library must come before ours.
        let mut preloads = given.or_else(|| env::var_os("LD_PRELOAD")).unwrap_or_default();
        preloads.extend([OsStr::new(" "), &without_separators(ours)?]);
        program.variables.push(["LD_PRELOAD".into(), preloads]);
    }
    Ok(())
}

/// The file that a shell would run for `word`.
pub(crate) fn executable(word: &OsStr) -> Option<PathBuf> {
    let can_run = |file: &PathBuf| file.is_file() && access(file, AccessFlags::X_OK).is_ok();
    if word.as_bytes().contains(&b'/') {
        return Some(word.into()).filter(can_run);
    }
    env::split_paths(&env::var_os("PATH")?).map(|folder| folder.join(word)).find(can_run)
}

/// The MPI library that `file` needs, even through another, and where the loader finds that.
fn linked_mpi(file: &Path, program: &Program) -> Option<(&'static str, Option<PathBuf>)> {
    let mut ldd = Command::new("ldd");
    ldd.arg("--").arg(file).envs(program.variables.iter().map(|[name, value]| (name, value)));
    let listing = ldd.stdin(Stdio::null()).output().ok()?.stdout;
    String::from_utf8_lossy(&listing).lines().find_map(|line| {
        // One that is preloaded has only its path.
        let (needed, place) = line.trim().split_once(" => ").unwrap_or((line, line.trim()));
        let needed = needed.rsplit('/').next()?.split(' ').next()?;
        let soname = [MPICH, STANDARD, OPEN_MPI].into_iter().find(|&it| it == needed)?;
        Some((soname, place.rsplit_once(" (").map(|it| it.0.into())))
    })
}

/// Ours have a folder of their own, since the prefix may have another MPI's in `lib`.
fn library(soname: &str) -> Result<PathBuf> {
    let command = env::current_exe().context("can't find this command")?;
    let expected = command.with_file_name("../lib/rankwise").join(soname);
    expected.canonicalize().with_context(|| {
        format!("can't find {}, which the wheel and `cargo xtask dist` have", expected.display())
    })
}

/// The loader splits its list at each space and colon, expands `$LIB`, and has no way to quote.
fn without_separators(file: PathBuf) -> Result<OsString> {
    if !file.as_os_str().as_bytes().iter().any(|byte| b" :$".contains(byte)) {
        return Ok(file.into());
    }
    // It stays open as long as this process, which outlives the job.
    Ok(format!("/proc/{}/fd/{}", process::id(), File::open(file)?.into_raw_fd()).into())
}
