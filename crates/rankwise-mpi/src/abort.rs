//! Ending the whole job.
//!
//! The aborting rank breaks `MPI_COMM_WORLD`, and each rank's progress thread then ends its process.
//! Launchers can't be left to do that: none takes status 0 for a failure, and `srun` waits on.

use std::ffi::c_int;
use std::io::{self, Write};
use std::thread;
use std::time::Duration;

use rankwise::{Config, Fault};

use crate::abi::ERR_PROC_ABORTED;
use crate::comm::{Comm, world};
use crate::process::RANK;

/// How long an aborting rank stays, so that the others hear its reason before they see it exit.
const LAST_WORDS: Duration = Duration::from_millis(100);
/// How long a rank stays that ends because another did. Launchers give the job the status of the
/// first to exit, and usually end the rest then.
const AFTER_THE_CULPRIT: Duration = Duration::from_secs(2);

/// The reasons that the others hear start with one of these.
const CALLED: &str = "MPI_Abort was called with code ";
const FATAL: &str = "MPI_";

/// Ends the job for an error of `class`.
pub(crate) fn fail(reason: &str, class: Option<c_int>) -> ! {
    if class != Some(ERR_PROC_ABORTED) {
        end(reason, 1, LAST_WORDS);
    }
    let status = world().and_then(|world| fault_of(world)).and_then(|it| status_after(&it));
    end(reason, status.unwrap_or(1), AFTER_THE_CULPRIT)
}

pub(crate) fn abort(code: c_int) -> ! {
    // The others hear only of the first fault. After another, only the launcher can end them.
    let earlier = world().and_then(|world| fault_of(world));
    let is_unheard = earlier.is_some_and(|fault| status_after(&fault).is_none());
    let status = if is_unheard && code as u8 == 0 { 1 } else { code };
    end(&format!("{CALLED}{code}"), status, LAST_WORDS)
}

fn end(reason: &str, status: c_int, stay: Duration) -> ! {
    let rank = RANK.get().copied().or_else(|| Some(Config::from_env().ok()?.rank));
    let name = rank.map(|rank| format!("rank {rank}: ")).unwrap_or_default();
    // One write, since all ranks share the stream.
    _ = io::stderr().write_all(format!("{name}{reason}\n").as_bytes());
    let link = world().and_then(|it| it.link().ok()).filter(|it| it.size() > 1);
    if let Some(link) = link {
        link.abort(reason.lines().next().unwrap_or_default());
    }
    // SAFETY: it has no preconditions. It may block, so the others have been told by now, and
    // the launcher may cut the stay short, so that comes after.
    unsafe { libc::fflush(std::ptr::null_mut()) };
    if link.is_some() {
        thread::sleep(stay);
    }
    exit(status)
}

fn exit(status: c_int) -> ! {
    // SAFETY: it has no preconditions. Exit handlers are skipped, since they may call MPI.
    unsafe { libc::_exit(status) }
}

fn fault_of(world: &Comm) -> Option<Fault> {
    world.link().ok()?.fault()
}

/// The status with which all ranks are to exit, if `fault` says that one has ended the job.
fn status_after(fault: &Fault) -> Option<c_int> {
    let Fault::Aborted { reason, .. } = fault else { return None };
    match reason.strip_prefix(CALLED) {
        Some(code) => code.parse().ok(),
        None => reason.starts_with(FATAL).then_some(1),
    }
}

/// Ends this process if another rank has ended the job. It may hold up the progress thread, since
/// all communicators are broken then.
pub(crate) fn follow(fault: &Fault) {
    let (Some(status), Some(rank)) = (status_after(fault), RANK.get()) else { return };
    thread::sleep(AFTER_THE_CULPRIT);
    _ = io::stderr().write_all(format!("rank {rank}: {fault}\n").as_bytes());
    // No stream is flushed, since the program may hold its lock.
    exit(status);
}
