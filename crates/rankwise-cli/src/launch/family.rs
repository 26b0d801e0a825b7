//! Finds, signals and reaps the processes below this one.
//!
//! The caller is a subreaper: an orphan anywhere below it becomes its child. So nothing gets away
//! by changing its process group or session, and no children means no descendants.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use nix::sys::signal::{Signal, kill};
use nix::sys::wait::waitpid;
use nix::unistd::Pid;
// nix's `waitpid` loses the status of a process that a real-time signal has killed.
use rustix::process::{self, WaitOptions};

pub(super) fn children(parent: Pid) -> Vec<Pid> {
    processes().filter(|process| process.parent == parent).map(|process| process.pid).collect()
}

pub(super) fn descendants() -> Vec<Pid> {
    let mut others: Vec<_> = processes().collect();
    let mut family = vec![Pid::this()];
    let mut visited = 0;
    while let Some(&parent) = family.get(visited) {
        family.extend(others.extract_if(.., |other| other.parent == parent).map(|child| child.pid));
        visited += 1;
    }
    family.split_off(1)
}

/// Signals those of the processes that still exist.
pub(super) fn signal(processes: impl IntoIterator<Item = Pid>, signal: Signal) {
    for pid in processes {
        let _ = kill(pid, signal);
    }
}

/// Kills and reaps every descendant, except the `spared` children and what is below them.
pub(super) fn kill_all_but(spared: &[Pid]) {
    // Each generation's death makes the next one our children, however fast it forks.
    loop {
        let mut dying = children(Pid::this());
        dying.retain(|pid| !spared.contains(pid) && kill(*pid, Signal::SIGKILL).is_ok());
        if dying.is_empty() {
            return;
        }
        for pid in dying {
            let _ = waitpid(pid, None);
        }
    }
}

/// Reaps the children that have ended, beginning with `first` if it is one of them.
pub(super) fn reap(first: Pid) -> Vec<(Pid, ExitStatus)> {
    let first = process::Pid::from_raw(first.as_raw())
        .and_then(|pid| process::waitpid(Some(pid), WaitOptions::NOHANG).ok()?);
    let rest = std::iter::from_fn(|| process::wait(WaitOptions::NOHANG).ok()?);
    (first.into_iter().chain(rest))
        .map(|(pid, status)| {
            (Pid::from_raw(pid.as_raw_nonzero().get()), ExitStatus::from_raw(status.as_raw()))
        })
        .collect()
}

/// Whether there is no child left, running or waiting to be reaped.
pub(super) fn is_childless() -> bool {
    use process::{WaitId, WaitIdOptions as Options};
    process::waitid(WaitId::All, Options::EXITED | Options::NOHANG | Options::NOWAIT).is_err()
}

#[derive(Debug, PartialEq)]
struct Process {
    pid: Pid,
    parent: Pid,
}

impl Process {
    /// Reads `pid (name) state parent …`, where the name may hold any byte.
    fn from_stat(stat: &[u8]) -> Option<Self> {
        let stat = String::from_utf8_lossy(stat);
        let pid = stat.split(' ').next()?.parse().ok()?;
        let parent = stat.rsplit_once(") ")?.1.split(' ').nth(1)?.parse().ok()?;
        Some(Self { pid: Pid::from_raw(pid), parent: Pid::from_raw(parent) })
    }
}

/// Every process in `/proc`. Not all kernels list a process's children there.
fn processes() -> impl Iterator<Item = Process> {
    fs::read_dir("/proc").into_iter().flatten().filter_map(|entry| {
        let entry = entry.ok()?;
        entry.file_name().to_str()?.parse::<u32>().ok()?;
        Process::from_stat(&fs::read(entry.path().join("stat")).ok()?)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_odd_name_does_not_hide_the_parent() {
        let expected = Process { pid: Pid::from_raw(41), parent: Pid::from_raw(7) };
        assert_eq!(Process::from_stat(b"41 (a) R 1 \xff) S 7 41 41 0"), Some(expected));
    }
}
