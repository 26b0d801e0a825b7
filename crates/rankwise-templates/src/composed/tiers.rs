use rankwise_topology::Topology;

/// A rank's place in its host, the host's in its pod, and the pod's in the cluster.
pub(super) type Position = [usize; 3];

/// A topology as three tiers of teams: the ranks of a host, the hosts of a pod, and the pods.
pub(super) struct Tiers<'a> {
    topology: &'a Topology,
    /// The distinct sizes of each tier's teams, rising.
    sizes: [Vec<usize>; 3],
}

impl<'a> Tiers<'a> {
    /// `None` unless at least two tiers have teams of several members.
    pub(super) fn of(topology: &'a Topology) -> Option<Self> {
        let distinct = |groups: &[Vec<usize>]| {
            let mut sizes: Vec<_> = groups.iter().map(Vec::len).collect();
            sizes.sort_unstable();
            sizes.dedup();
            sizes
        };
        let sizes =
            [distinct(topology.hosts()), distinct(topology.pods()), vec![topology.pods().len()]];
        Some(Self { topology, sizes }).filter(|tiers| tiers.active().len() >= 2)
    }

    /// The tiers that have work, from the inside out.
    pub(super) fn active(&self) -> Vec<usize> {
        (0..3).filter(|&tier| self.largest_team(tier) > 1).collect()
    }

    pub(super) fn team_sizes(&self, tier: usize) -> &[usize] {
        &self.sizes[tier]
    }

    pub(super) fn largest_team(&self, tier: usize) -> usize {
        self.sizes[tier].last().copied().unwrap_or(0)
    }

    /// The most ranks that one member of a tier's team stands for.
    pub(super) fn largest_member(&self, tier: usize) -> usize {
        (0..tier).map(|below| self.largest_team(below)).product()
    }

    pub(super) fn is_regular(&self) -> bool {
        self.sizes.iter().all(|sizes| sizes.len() == 1)
    }

    pub(super) fn position(&self, rank: usize) -> Position {
        let host = self.topology.host_of(rank);
        let pod = self.topology.pod_of(rank);
        let place = |group: &[usize], member| group.partition_point(|&other| other < member);
        [place(&self.topology.hosts()[host], rank), place(&self.topology.pods()[pod], host), pod]
    }

    /// Walks down from the cluster to a rank. `choose` gets each tier and the size of its team.
    pub(super) fn rank_by(&self, mut choose: impl FnMut(usize, usize) -> usize) -> usize {
        let pods = self.topology.pods();
        let pod = &pods[choose(2, pods.len())];
        let host = &self.topology.hosts()[pod[choose(1, pod.len())]];
        host[choose(0, host.len())]
    }

    pub(super) fn rank_at(&self, position: Position) -> Option<usize> {
        let host = self.topology.pods()[position[2]].get(position[1])?;
        self.topology.hosts()[*host].get(position[0]).copied()
    }

    /// The size of `rank`'s team on a tier.
    pub(super) fn team_size(&self, tier: usize, rank: usize) -> usize {
        let topology = self.topology;
        match tier {
            0 => topology.hosts()[topology.host_of(rank)].len(),
            1 => topology.pods()[topology.pod_of(rank)].len(),
            _ => topology.pods().len(),
        }
    }

    /// The ranks that `rank` stands for on a tier: itself, its host or its pod.
    pub(super) fn ranks_behind(&self, tier: usize, rank: usize) -> Vec<usize> {
        let hosts = self.topology.hosts();
        let pods = self.topology.pods();
        match tier {
            0 => vec![rank],
            1 => hosts[self.topology.host_of(rank)].clone(),
            _ => pods[self.topology.pod_of(rank)]
                .iter()
                .flat_map(|&it| &hosts[it])
                .copied()
                .collect(),
        }
    }
}
