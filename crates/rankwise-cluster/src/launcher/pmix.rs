//! Open MPI's `mpirun`, `prterun` and the other launchers that serve PMIx.
//!
//! Ranks disconnect once they have met, so that the launcher takes no way of ending for a crash.

use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use rankwise_platform::pmix::{Client, Pmix, SONAME};
use rankwise_topology::MAX_RANKS;

use super::{
    Launcher, Variables, Way, ancestry, digest, environment, local_address, pmix_store, slurm,
};
use crate::bootstrap::{Bootstrap, Memory};
use crate::error::Result;
use crate::wait_policy::WaitPolicy;

/// Later communicators meet where the first did, and need the server no more.
static BOOTSTRAP: Memory = Mutex::new(None);
static HAS_OPENED_STORE: AtomicBool = AtomicBool::new(false);

pub(super) fn detect_open_mpi(variables: &Variables) -> Result<Option<Launcher>> {
    let launcher = variables
        .launcher(["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"], |size| {
            Ok(way(variables, variables.number("OMPI_COMM_WORLD_LOCAL_SIZE")? == Some(size)))
        })?;
    Ok(launcher.map(|it| it.in_attempt(namespace(variables))))
}

pub(super) fn detect(variables: &Variables) -> Result<Option<Launcher>> {
    let Some(rank) = variables.number("PMIX_RANK")? else { return Ok(None) };
    if slurm::serves_pmix(variables) {
        return Ok(None);
    }
    Ok(match sizes() {
        &Ok([size, _]) if rank >= size || size > MAX_RANKS => {
            return Err(variables.error(format!("there can be no rank {rank} of {size}")));
        }
        &Ok([size, local_size]) => {
            let launcher = variables.place(rank, size, way(variables, local_size == size));
            Some(launcher.in_attempt(namespace(variables)))
        }
        Err(reason) => variables.without_size("PMIX_RANK", reason),
    })
}

fn namespace(variables: &Variables) -> String {
    variables.text("PMIX_NAMESPACE").unwrap_or_default()
}

fn way(variables: &Variables, one_host: bool) -> Way {
    match variables.text("PMIX_NAMESPACE") {
        Some(job) if one_host => {
            // The name has a process number, which containers repeat, unlike the server's port.
            let server = variables.text("PMIX_SERVER_URI2").unwrap_or_default();
            Way::At(local_address(&format!("{job} {server}")))
        }
        Some(_) => Way::Pmix(None),
        None => Way::Missing("PMIX_NAMESPACE is not set, so the ranks need RANKWISE_ROOT".into()),
    }
}

/// The number of the job's ranks, and of those on this host.
fn sizes() -> &'static std::result::Result<[usize; 2], String> {
    static SIZES: OnceLock<std::result::Result<[usize; 2], String>> = OnceLock::new();
    SIZES.get_or_init(|| {
        let ask = |client: Client| Ok([client.job_size()?, client.local_size()?]);
        let sizes = library()?.connect().and_then(ask);
        Ok(sizes.map_err(|cause| cause.to_string())?.map(|size| size as usize))
    })
}

pub(super) fn is_available() -> bool {
    BOOTSTRAP.lock().is_some() || library().is_ok()
}

fn library() -> std::result::Result<Pmix, String> {
    Pmix::load(candidates).map_err(|cause| format!("libpmix can't be loaded ({cause})"))
}

/// The launcher's own copy comes first, since it suits the server and may be on no search path.
fn candidates() -> Vec<PathBuf> {
    let launchers = ancestry::ancestors().iter().find_map(|it| it.library("libpmix.so"));
    let folders = [("PMIX_PREFIX", "lib"), ("PMIX_INSTALL_PREFIX", "lib"), ("OMPI_LIBDIR_LOC", "")];
    let named = folders.into_iter().filter_map(|(variable, below)| {
        Some(PathBuf::from(environment(variable)?).join(below).join(SONAME))
    });
    launchers.into_iter().chain(named).chain([SONAME.into()]).collect()
}

/// The error says why there is no library, or no server that it reaches.
pub(super) fn bootstrap(policy: &WaitPolicy) -> std::result::Result<Bootstrap, String> {
    if let Some(bootstrap) = BOOTSTRAP.lock().clone() {
        return Ok(bootstrap);
    }
    let library = library()?;
    policy.wait_for("the launcher's PMIx server");
    let client =
        library.connect().map_err(|it| format!("libpmix can't reach the launcher ({it})"))?;
    let job = digest(&environment("PMIX_NAMESPACE").unwrap_or_default());
    let (store, fence) = pmix_store::open(client, job);
    // Rank 0 remembers its id even after a failure, and so enters no second fence.
    let is_first = !HAS_OPENED_STORE.swap(true, Relaxed);
    let fence = fence.filter(|_| is_first);
    Ok(Bootstrap::Store { store, one_host: false, memory: Some(&BOOTSTRAP), fence })
}
