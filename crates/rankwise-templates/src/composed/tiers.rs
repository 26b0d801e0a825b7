use rankwise_topology::{Level, Topology};

/// A topology has no more tiers than levels. Any beyond its own have teams of one.
pub(super) const TIERS: usize = Level::ALL.len();

/// On each tier, the place in its team of a rank, or of the unit that holds the rank.
pub(super) type Position = [usize; TIERS];

/// A topology as tiers of teams: the ranks of a host, the hosts of a pod, and the pods. Where hosts
/// are divided, the first of these becomes two: the ranks of a domain, and the domains of a host.
pub(super) struct Tiers<'a> {
    topology: &'a Topology,
    levels: &'static [Level],
    /// The distinct sizes of each tier's teams, rising.
    sizes: [Vec<usize>; TIERS],
}

impl<'a> Tiers<'a> {
    /// `None` unless at least two tiers have teams of several members.
    pub(super) fn of(topology: &'a Topology) -> Option<Self> {
        let levels = &Level::ALL[usize::from(!topology.has_level(Level::Domain))..];
        let sizes = std::array::from_fn(|tier| {
            let Some(&level) = levels.get(tier) else { return vec![1] };
            let mut sizes: Vec<_> = topology.units(level).iter().map(Vec::len).collect();
            sizes.sort_unstable();
            sizes.dedup();
            sizes
        });
        Some(Self { topology, levels, sizes }).filter(|tiers| tiers.active().len() >= 2)
    }

    pub(super) fn level(&self, tier: usize) -> Level {
        self.levels[tier]
    }

    /// The tiers that have work, from the inside out.
    pub(super) fn active(&self) -> Vec<usize> {
        (0..TIERS).filter(|&tier| self.largest_team(tier) > 1).collect()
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

    fn team(&self, tier: usize, unit: usize) -> &'a [usize] {
        &self.topology.units(self.levels[tier])[unit]
    }

    /// `rank` itself on the first tier, and on each other its unit of the one below.
    fn member(&self, tier: usize, rank: usize) -> usize {
        tier.checked_sub(1).map_or(rank, |below| self.topology.unit_of(self.levels[below], rank))
    }

    pub(super) fn position(&self, rank: usize) -> Position {
        let mut position = [0; TIERS];
        for (tier, place) in position.iter_mut().enumerate().take(self.levels.len()) {
            let member = self.member(tier, rank);
            *place =
                self.team(tier, self.member(tier + 1, rank)).partition_point(|&it| it < member);
        }
        position
    }

    /// Walks down from the cluster to a rank. `choose` gets each tier and the size of its team.
    pub(super) fn rank_by(&self, mut choose: impl FnMut(usize, usize) -> usize) -> usize {
        (0..self.levels.len()).rev().fold(0, |unit, tier| {
            let team = self.team(tier, unit);
            team[choose(tier, team.len())]
        })
    }

    pub(super) fn rank_at(&self, position: Position) -> Option<usize> {
        let mut downward = (0..self.levels.len()).rev();
        downward.try_fold(0, |unit, tier| self.team(tier, unit).get(position[tier]).copied())
    }

    /// The size of `rank`'s team on a tier.
    pub(super) fn team_size(&self, tier: usize, rank: usize) -> usize {
        self.team(tier, self.member(tier + 1, rank)).len()
    }

    /// The `chunks_of` each rank that `rank` stands for on a tier: itself, its domain, its host or
    /// its pod.
    pub(super) fn chunks_behind<C: ExactSizeIterator<Item = usize>>(
        &self,
        tier: usize,
        rank: usize,
        chunks_of: impl Fn(usize) -> C,
    ) -> Vec<usize> {
        let mut chunks = Vec::with_capacity(self.largest_member(tier) * chunks_of(rank).len());
        self.visit_ranks(tier, self.member(tier, rank), &mut |it| chunks.extend(chunks_of(it)));
        chunks
    }

    fn visit_ranks(&self, tier: usize, member: usize, visit: &mut impl FnMut(usize)) {
        let Some(below) = tier.checked_sub(1) else { return visit(member) };
        for &part in self.team(below, member) {
            self.visit_ranks(below, part, visit);
        }
    }
}
