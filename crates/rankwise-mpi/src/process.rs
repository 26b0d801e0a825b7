//! The start and the end of MPI in a process.

use std::ffi::c_int;
use std::io::Write;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::sync::{Arc, OnceLock};
use std::thread::{self, ThreadId};
use std::time::Duration;
use std::{env, ptr};

use rankwise::{Communicator, Config};

use crate::abi::*;
use crate::comm::{self, Comm};
use crate::error::Outcome;
use crate::handle::{Handle, Object};
use crate::message::Matched;
use crate::pointer::Out;
use crate::request::{self, Request};

/// How long an aborting rank stays, so that the others hear its reason before they see it exit.
const LAST_WORDS: Duration = Duration::from_millis(100);
/// How long a rank stays that ends because another did. Launchers give the job the status of the
/// first to exit, and usually end the rest then.
const AFTER_THE_CULPRIT: Duration = Duration::from_secs(2);

const NO_TIMEOUT: Duration = Duration::from_secs(1 << 30);

/// The main thread, and the level of thread support.
static START: OnceLock<(ThreadId, c_int)> = OnceLock::new();
static IS_FINALIZED: AtomicBool = AtomicBool::new(false);
/// It is outside the table, so that a call on it takes no lock.
static WORLD: AtomicPtr<Arc<Comm>> = AtomicPtr::new(ptr::null_mut());

#[inline]
pub(crate) fn world() -> Option<&'static Arc<Comm>> {
    // SAFETY: its count is given up by `MPI_Finalize`, which no other call may overlap.
    unsafe { WORLD.load(Acquire).as_ref() }
}

pub(crate) fn is_running() -> bool {
    world().is_some()
}

/// Ends the job for an error of `class`.
pub(crate) fn fail(reason: &str, class: Option<c_int>) -> ! {
    abort(reason, 1, if class == Some(ERR_PROC_ABORTED) { AFTER_THE_CULPRIT } else { LAST_WORDS })
}

fn abort(reason: &str, status: c_int, stay: Duration) -> ! {
    _ = writeln!(std::io::stderr(), "{reason}");
    let link = world().and_then(|it| it.link().ok()).filter(|it| it.size() > 1);
    if let Some(link) = link {
        link.abort(reason.lines().next().unwrap_or_default());
    }
    // SAFETY: it has no preconditions. It may block, so the others have been told by now, and
    // the launcher may cut the stay short, so that comes after.
    unsafe { libc::fflush(ptr::null_mut()) };
    if link.is_some() {
        thread::sleep(stay);
    }
    // SAFETY: it has no preconditions. Exit handlers are skipped, since they may call MPI.
    unsafe { libc::_exit(status) }
}

fn start(level: c_int) -> Outcome {
    ensure!(START.get().is_none(), ERR_OTHER, "MPI has been started before");
    let mut config = Config::from_env()?;
    // MPI lets a rank wait for any length of time. One that waits long is still warned of.
    if env::var_os("RANKWISE_TIMEOUT").is_none_or(|it| it.is_empty()) {
        config.timeout = NO_TIMEOUT;
    }
    _ = tracing_subscriber::fmt()
        .with_max_level(config.log)
        .with_writer(std::io::stderr)
        .try_init();
    let link = Communicator::new(&config)?;
    let alone = link.subgroup(&[link.rank()])?;
    Comm::table().put(COMM_SELF, Comm::predefined(COMM_SELF, "MPI_COMM_SELF", alone));
    let world = Comm::predefined(COMM_WORLD, "MPI_COMM_WORLD", link);
    WORLD.store(Box::leak(Box::new(world)), Release);
    START.get_or_init(|| (thread::current().id(), level));
    Ok(())
}

fn started() -> Outcome<(ThreadId, c_int)> {
    Handle::<Comm>::at(COMM_WORLD).get()?;
    Ok(*START.wait())
}

export!(
    fn MPI_Init(_argc: usize, _argv: usize) -> Outcome {
        start(THREAD_SINGLE)
    }

    fn MPI_Init_thread(_argc: usize, _argv: usize, level: c_int, provided: Out<c_int>) -> Outcome {
        let levels = [THREAD_SINGLE, THREAD_FUNNELED, THREAD_SERIALIZED, THREAD_MULTIPLE];
        ensure!(levels.contains(&level), ERR_ARG, "{level} is no level of thread support");
        provided.set(level).and_then(|()| start(level))
    }

    fn MPI_Finalize() -> Outcome {
        let world = Handle::<Comm>::at(COMM_WORLD).get()?;
        for comm in [Handle::<Comm>::at(COMM_SELF).get()?, world.clone()] {
            comm.attributes.clear(comm.handle.0)?;
        }
        // Until all are here, a rank may yet receive what this one has sent.
        world.link()?.barrier()?;

        let world = WORLD.swap(ptr::null_mut(), Acquire);
        request::forget_orphans();
        drop((Request::table().drain(), Matched::table().drain(), Comm::table().drain()));
        comm::end_retired_links();
        // SAFETY: only requests still borrow it, and each of those also owns a count.
        drop(unsafe { world.read() });
        IS_FINALIZED.store(true, Release);
        Ok(())
    }

    fn MPI_Abort(_comm: Handle<Comm>, code: c_int) -> Outcome {
        abort(&format!("MPI_Abort was called with code {code}"), code, LAST_WORDS)
    }

    fn MPI_Initialized(flag: Out<c_int>) -> Outcome {
        flag.set(START.get().is_some().into())
    }

    fn MPI_Finalized(flag: Out<c_int>) -> Outcome {
        flag.set(IS_FINALIZED.load(Acquire).into())
    }

    fn MPI_Query_thread(level: Out<c_int>) -> Outcome {
        level.set(started()?.1)
    }

    fn MPI_Is_thread_main(flag: Out<c_int>) -> Outcome {
        flag.set((started()?.0 == thread::current().id()).into())
    }
);
