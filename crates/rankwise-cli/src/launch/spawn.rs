//! Starts the ranks, each with its variables, its input and its cores.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{CString, OsString};
use std::os::unix::ffi::OsStrExt;
use std::{env, io, iter};

use anyhow::{Context, Result};
use nix::fcntl::OFlag;
use nix::libc::STDIN_FILENO;
use nix::sched::{sched_getaffinity, sched_setaffinity};
use nix::spawn::{PosixSpawnAttr, PosixSpawnFileActions, PosixSpawnFlags, posix_spawnp};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::stat::Mode;
use nix::unistd::Pid;
use rankwise::Config;

use super::{Job, cores};

type Environment = BTreeMap<OsString, OsString>;

/// Neither MPICH nor Open MPI knows this launcher, so each rank would quietly be a job of its own. A
/// setting that it can't parse has its `MPI_Init` fail instead, with one of these exit codes.
const FOREIGN_MPI_SETTINGS: [&str; 2] = ["MPIR_CVAR_BARRIER_INTRA_ALGORITHM", "OMPI_MCA_pml"];
pub(super) const FOREIGN_MPI_CODES: [i32; 2] = [15, 14];

/// A new name for the abstract socket at which a job's ranks meet.
pub(super) fn root() -> io::Result<String> {
    Ok(format!("rankwise-{}", random_hex::<8>()?))
}

/// Starts every rank, and gives the rank of each process. After an error some may be running.
pub(super) fn ranks(job: &Job, root: &str) -> Result<HashMap<Pid, usize>> {
    let mut environment: Environment = env::vars_os().collect();
    // Inside another job, its layout must not leak into this one.
    environment.retain(|name, _| name != "RANKWISE_HOST" && name != "RANKWISE_POD");
    set(&mut environment, "RANKWISE_SIZE", job.size());
    set(&mut environment, "RANKWISE_ROOT", format!("@{root}"));
    let (variable, launchers) = Config::outer_launchers();
    set(&mut environment, &variable, launchers);
    set(&mut environment, "RANKWISE_SECRET", random_hex::<32>()?);
    for name in FOREIGN_MPI_SETTINGS.into_iter().filter(|_| job.size() > 1) {
        environment.entry(name.into()).or_insert("not-under-rankwise-run".into());
    }

    let allowed = job.bind.then(|| sched_getaffinity(Pid::this())).transpose()?;
    let shares = allowed.and_then(|allowed| cores::shares(&allowed, job.size()));

    let mut ranks = HashMap::new();
    let programs = job.programs.iter().flat_map(|it| iter::repeat_n(it, it.ranks));
    for (rank, program) in programs.enumerate() {
        let mut environment = environment.clone();
        environment.extend(program.variables.iter().cloned().map(<(_, _)>::from));
        set(&mut environment, "RANKWISE_RANK", rank);
        if let Some(hosts) = &job.hosts {
            set(&mut environment, "RANKWISE_HOST", hosts.topology.host_of(rank));
            set(&mut environment, "RANKWISE_POD", hosts.topology.pod_of(rank));
        }
        if let Some(shares) = &shares {
            // The rank inherits this, so it is bound before it touches any memory.
            sched_setaffinity(Pid::this(), &shares[rank])?;
        }
        let started = spawn(&program.command, &environment, rank == 0);
        ranks.insert(
            started.with_context(|| format!("can't start {}", program.command[0].display()))?,
            rank,
        );
    }
    if let Some(allowed) = allowed {
        sched_setaffinity(Pid::this(), &allowed)?;
    }
    Ok(ranks)
}

fn set(environment: &mut Environment, name: &str, value: impl ToString) {
    environment.insert(name.into(), value.to_string().into());
}

fn random_hex<const BYTES: usize>() -> io::Result<String> {
    let mut bytes = [0; BYTES];
    getrandom::fill(&mut bytes)?;
    Ok(bytes.map(|byte| format!("{byte:02x}")).concat())
}

/// Like `std::process::Command`, which has no safe way to unblock the child's signals.
fn spawn(command: &[OsString], environment: &Environment, keeps_stdin: bool) -> io::Result<Pid> {
    let mut attributes = PosixSpawnAttr::init()?;
    attributes.set_sigmask(&SigSet::empty())?;
    // Rust's runtime ignores SIGPIPE, and other programs rely on it.
    attributes.set_sigdefault(&Signal::SIGPIPE.into())?;
    attributes.set_flags(
        PosixSpawnFlags::POSIX_SPAWN_SETSIGMASK | PosixSpawnFlags::POSIX_SPAWN_SETSIGDEF,
    )?;

    let mut files = PosixSpawnFileActions::init()?;
    if !keeps_stdin {
        files.add_open(STDIN_FILENO, "/dev/null", OFlag::O_RDONLY, Mode::empty())?;
    }

    let arguments: Vec<_> =
        command.iter().map(|word| CString::new(word.as_bytes())).collect::<Result<_, _>>()?;
    let variables: Vec<_> = (environment.iter())
        .map(|(name, value)| CString::new([name.as_bytes(), b"=", value.as_bytes()].concat()))
        .collect::<Result<_, _>>()?;
    Ok(posix_spawnp(&arguments[0], &files, &attributes, &arguments, &variables)?)
}
