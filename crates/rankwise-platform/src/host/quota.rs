//! The limits that cgroups put on this process's CPU time and memory.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// A share of CPU time. Its processes are all stopped for the rest of a period once they have spent it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CpuQuota {
    /// Under one kernel, the same for all processes that share it, whatever their namespaces.
    pub cgroup: u64,
    /// How many cores it keeps busy.
    pub cores: f64,
}

/// The quotas of this process's cgroup and of those above it that it can see, under v1 or v2.
pub fn cpu_quotas() -> Vec<CpuQuota> {
    own_cgroups("cpu").iter().filter_map(|it| quota_of(it)).collect()
}

/// The most bytes that those cgroups can still give it, if any has a limit. Taking more doesn't
/// fail, but has a process killed.
pub fn memory_allowance() -> Option<u64> {
    let swap = nix::sys::sysinfo::sysinfo().map_or(0, |it| it.swap_free());
    own_cgroups("memory").iter().filter_map(|it| allowance_of(it, swap)).min()
}

fn own_cgroups(controller: &str) -> Vec<PathBuf> {
    let read = |path| String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned();
    cgroups(controller, &read("/proc/self/cgroup"), &read("/proc/self/mountinfo"))
}

/// The folders of a process's cgroup and of those above it.
fn cgroups(controller: &str, memberships: &str, mounts: &str) -> Vec<PathBuf> {
    let mut found = Vec::new();
    let mut seen = HashSet::new();
    for (top, own) in mounts.lines().filter_map(|mount| locate(controller, mount, memberships)) {
        // A hierarchy may be mounted twice.
        let is_new =
            |it: &&Path| fs::metadata(it).is_ok_and(|it| seen.insert((it.dev(), it.ino())));
        let folders = own.ancestors().take_while(|it| it.starts_with(&top));
        found.extend(folders.filter(is_new).map(PathBuf::from));
    }
    found
}

/// If this line of `mountinfo` is of a hierarchy that can have `controller`: where it is mounted, and
/// the folder of this process's cgroup.
fn locate(controller: &str, mount: &str, memberships: &str) -> Option<(PathBuf, PathBuf)> {
    let has_it = |list: &str| list.split(',').any(|it| it == controller);
    let (place, system) = mount.split_once(" - ")?;
    let is_v2 = match system.split(' ').collect::<Vec<_>>()[..] {
        ["cgroup2", ..] => true,
        ["cgroup", _, options] if has_it(options) => false,
        _ => return None,
    };
    let own = memberships.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let fits = if is_v2 { controllers.is_empty() } else { has_it(controllers) };
        fits.then_some(Path::new(path))
    })?;
    let mut paths = place.split(' ').skip(3).map(unescape);
    let root = paths.next()?;
    let top = paths.next()?;
    let own = top.join(own.strip_prefix(root).ok()?);
    Some((top, own))
}

fn unescape(field: &str) -> PathBuf {
    let escapes = [(r"\040", " "), (r"\011", "\t"), (r"\012", "\n"), (r"\134", r"\")];
    escapes.iter().fold(field.to_owned(), |text, (code, plain)| text.replace(code, plain)).into()
}

fn quota_of(cgroup: &Path) -> Option<CpuQuota> {
    let read = |name| fs::read_to_string(cgroup.join(name)).ok();
    let v1 = || Some(format!("{} {}", read("cpu.cfs_quota_us")?, read("cpu.cfs_period_us")?));
    let text = read("cpu.max").or_else(v1)?;
    // No limit is written as `max` or as -1.
    let mut micros = text.split_whitespace().map(|it| it.parse::<u64>().ok().filter(|&it| it > 0));
    let cores = micros.next()?? as f64 / micros.next()?? as f64;
    Some(CpuQuota { cgroup: fs::metadata(cgroup).ok()?.ino(), cores })
}

fn allowance_of(cgroup: &Path, free_swap: u64) -> Option<u64> {
    let read = |name| fs::read_to_string(cgroup.join(name)).ok();
    let number = |name| read(name)?.trim().parse::<u64>().ok();
    let limit = number("memory.max").or_else(|| number("memory.limit_in_bytes"))?;
    // The rest of what it uses are caches, which the kernel would drop.
    let is_held = |name: &str| matches!(name, "anon" | "shmem" | "total_rss" | "total_shmem");
    let statistics = read("memory.stat").unwrap_or_default();
    let entries = statistics.lines().filter_map(|line| line.split_once(' '));
    let held: BTreeMap<_, u64> = entries
        .filter(|(name, _)| is_held(name))
        .filter_map(|(name, bytes)| Some((name.trim_start_matches("total_"), bytes.parse().ok()?)))
        .collect();
    let swap = number("memory.swap.max").unwrap_or(u64::MAX).min(free_swap);
    Some(limit.saturating_add(swap).saturating_sub(held.values().sum()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_allowance_of_memory_counts_swap_and_not_caches() {
        let cgroup = std::env::temp_dir().join(format!("rankwise-memory-{}", std::process::id()));
        let allowance = |files: &[(&str, &str)]| {
            fs::create_dir(&cgroup).unwrap();
            files.iter().for_each(|(name, text)| fs::write(cgroup.join(name), text).unwrap());
            let allowance = allowance_of(&cgroup, 50);
            fs::remove_dir_all(&cgroup).map(|()| allowance).unwrap()
        };
        let used = ("memory.stat", "anon 100\nfile 700\nshmem 20\n");
        assert_eq!(allowance(&[("memory.max", "max\n"), used]), None);
        assert_eq!(allowance(&[("memory.max", "1000\n"), used]), Some(930));
        assert_eq!(
            allowance(&[("memory.max", "1000\n"), ("memory.swap.max", "0\n"), used]),
            Some(880)
        );
        let used = ("memory.stat", "rss 1\nshmem 2\ntotal_rss 100\ntotal_shmem 20\n");
        assert_eq!(allowance(&[("memory.limit_in_bytes", "1000\n"), used]), Some(930));
    }

    #[test]
    fn quotas_are_found_up_the_hierarchy_under_either_version() {
        let top = std::env::temp_dir().join(format!("rankwise quotas {}", std::process::id()));
        let files = [
            ("cpu.max", "100 100000\n"),
            ("v2/pod/cpu.max", "400000 100000\n"),
            ("v2/pod/middle/cpu.max", "max 100000\n"),
            ("v2/pod/middle/own/cpu.max", "50000 100000\n"),
            ("v1/cpu.cfs_quota_us", "30000\n"),
            ("v1/cpu.cfs_period_us", "20000\n"),
            ("v1/own/cpu.cfs_quota_us", "-1\n"),
            ("v1/own/cpu.cfs_period_us", "100000\n"),
        ];
        for (name, text) in files {
            fs::create_dir_all(top.join(name).parent().unwrap()).unwrap();
            fs::write(top.join(name), text).unwrap();
        }
        let at = top.display().to_string().replace(' ', r"\040");
        let cores = |memberships: &str, mounts: &str| -> Vec<_> {
            cgroups("cpu", memberships, mounts)
                .iter()
                .filter_map(|it| Some(quota_of(it)?.cores))
                .collect()
        };
        let v2 = format!("30 1 0:26 / {at}/v2 rw shared:4 - cgroup2 cgroup2 rw\n");
        assert_eq!(cores("0::/pod/middle/own\n", &v2.repeat(2)), [0.5, 4.0]);
        assert_eq!(cores("0::/\n", &v2), [0.0; 0]);

        // A container sees only its own part of the hierarchy.
        let v1 = format!("31 1 0:27 /docker/a {at}/v1 rw - cgroup cgroup rw,cpu,cpuacct\n");
        let memberships = "5:cpuset:/other\n4:cpu,cpuacct:/docker/a/own\n0::/\n";
        assert_eq!(cores(memberships, &(v2 + &v1)), [1.5]);
        fs::remove_dir_all(top).unwrap();
    }
}
