//! Shares the allowed cores out among ranks.

use std::collections::BTreeMap;
use std::fs;

use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;

/// The CPUs on which this process may run.
pub(crate) fn allowed() -> nix::Result<Vec<usize>> {
    Ok(members(&sched_getaffinity(Pid::this())?).collect())
}

fn members(set: &CpuSet) -> impl Iterator<Item = usize> {
    (0..CpuSet::count()).filter(|&cpu| set.is_set(cpu) == Ok(true))
}

/// An equal share of `allowed` for each rank, or `None` if the ranks outnumber the CPUs.
pub(super) fn shares(allowed: &CpuSet, ranks: usize) -> Option<Vec<CpuSet>> {
    let mut cores = BTreeMap::<usize, Vec<usize>>::new();
    for cpu in members(allowed) {
        cores.entry(first_sibling(cpu).unwrap_or(cpu)).or_default().push(cpu);
    }
    let to_set = |cpus: Vec<usize>| {
        let mut set = CpuSet::new();
        cpus.into_iter().try_for_each(|cpu| set.set(cpu)).ok().map(|()| set)
    };
    divide(cores.into_values().collect(), ranks)?.into_iter().map(to_set).collect()
}

/// The lowest CPU that is a hardware thread of the same core.
fn first_sibling(cpu: usize) -> Option<usize> {
    let path = format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
    fs::read_to_string(path).ok()?.trim().split([',', '-']).next()?.parse().ok()
}

/// Divides cores, each a list of CPUs. Ranks share a core only if there aren't enough.
fn divide(mut cores: Vec<Vec<usize>>, ranks: usize) -> Option<Vec<Vec<usize>>> {
    if cores.len() < ranks {
        cores = cores.concat().into_iter().map(|cpu| vec![cpu]).collect();
    }
    let each = cores.len() / ranks;
    (each > 0).then(|| cores.chunks(each).take(ranks).map(<[_]>::concat).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn four_cores_among(ranks: usize) -> Option<Vec<Vec<usize>>> {
        divide((0..4).map(|core| vec![core, core + 4]).collect(), ranks)
    }

    #[test]
    fn ranks_get_whole_cores_and_the_remainder_stays_idle() {
        assert_eq!(four_cores_among(2).unwrap(), [[0, 4, 1, 5], [2, 6, 3, 7]]);
        assert_eq!(four_cores_among(3).unwrap(), [[0, 4], [1, 5], [2, 6]]);
    }

    #[test]
    fn hardware_threads_are_the_last_resort() {
        assert_eq!(four_cores_among(5).unwrap(), [[0], [4], [1], [5], [2]]);
        assert_eq!(four_cores_among(9), None);
    }
}
