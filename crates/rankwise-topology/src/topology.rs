use std::collections::HashMap;
use std::hash::Hash;

/// The most ranks that a job may have.
pub const MAX_RANKS: usize = 1 << 20;

/// The innermost unit that two ranks share, and so the kind of link between them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Level {
    /// They can share memory.
    Host,
    /// Their hosts are on one fast network. A job that names no pods is a single pod.
    Pod,
    /// They are in different pods.
    Cluster,
}

impl Level {
    /// From the inside out.
    pub const ALL: [Self; 3] = [Self::Host, Self::Pod, Self::Cluster];

    /// Its name in settings and reports.
    pub fn name(self) -> &'static str {
        match self {
            Self::Host => "host",
            Self::Pod => "pod",
            Self::Cluster => "cluster",
        }
    }
}

/// The ranks of a job, grouped into hosts and pods.
///
/// Hosts and pods are numbered in the order of their lowest ranks. As with a slice's index, a
/// method panics if it is given a rank that the job doesn't have.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topology {
    host_of_rank: Vec<usize>,
    hosts: Vec<Vec<usize>>,
    pod_of_host: Vec<usize>,
    pods: Vec<Vec<usize>>,
}

impl Topology {
    /// `size` ranks on one host.
    pub fn one_host(size: usize) -> Self {
        Self::from_places(std::iter::repeat_n((), size))
    }

    /// Groups ranks by place: the ranks whose places are equal share a host.
    pub fn from_places<P: Eq + Hash>(places: impl IntoIterator<Item = P>) -> Self {
        let (host_of_rank, hosts) = group(places);
        let (pod_of_host, pods) = group(hosts.iter().map(|_| ()));
        Self { host_of_rank, hosts, pod_of_host, pods }
    }

    /// Groups the hosts into pods. `pod_of` gets the lowest rank of each host.
    pub fn with_pods<P: Eq + Hash>(mut self, mut pod_of: impl FnMut(usize) -> P) -> Self {
        (self.pod_of_host, self.pods) = group(self.hosts.iter().map(|ranks| pod_of(ranks[0])));
        self
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.host_of_rank.len()
    }

    /// The ranks of each host, in rising order.
    pub fn hosts(&self) -> &[Vec<usize>] {
        &self.hosts
    }

    /// The hosts of each pod, in rising order.
    pub fn pods(&self) -> &[Vec<usize>] {
        &self.pods
    }

    /// The number of `rank`'s host.
    pub fn host_of(&self, rank: usize) -> usize {
        self.host_of_rank[rank]
    }

    /// The number of `rank`'s pod.
    pub fn pod_of(&self, rank: usize) -> usize {
        self.pod_of_host[self.host_of(rank)]
    }

    /// Whether any two ranks meet at `level`.
    pub fn has_level(&self, level: Level) -> bool {
        match level {
            Level::Host => self.hosts.len() < self.size(),
            Level::Pod => self.pods.len() < self.hosts.len(),
            Level::Cluster => self.pods.len() > 1,
        }
    }

    /// The innermost unit that ranks `a` and `b` share.
    pub fn level_between(&self, a: usize, b: usize) -> Level {
        if self.host_of(a) == self.host_of(b) {
            Level::Host
        } else if self.pod_of(a) == self.pod_of(b) {
            Level::Pod
        } else {
            Level::Cluster
        }
    }
}

/// Numbers the distinct keys as they appear. Gives each item's group, and each group's items.
fn group<K: Eq + Hash>(keys: impl IntoIterator<Item = K>) -> (Vec<usize>, Vec<Vec<usize>>) {
    let mut numbers = HashMap::new();
    let mut group_of = Vec::new();
    let mut groups: Vec<Vec<usize>> = Vec::new();
    for (item, key) in keys.into_iter().enumerate() {
        let number = *numbers.entry(key).or_insert_with(|| {
            groups.push(Vec::new());
            groups.len() - 1
        });
        groups[number].push(item);
        group_of.push(number);
    }
    (group_of, groups)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pods_group_interleaved_hosts() {
        let topology = Topology::from_places([7, 8, 9, 7, 8, 9]).with_pods(|rank| rank % 2);
        assert_eq!(topology.pods(), [vec![0, 2], vec![1]]);
        let levels = [3, 5, 1].map(|rank| topology.level_between(0, rank));
        assert_eq!(levels, [Level::Host, Level::Pod, Level::Cluster]);
    }
}
