//! What the ranks tell one another, and what follows from it. No I/O happens here.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use rankwise_topology::Topology;
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// What a rank says of itself.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Card {
    pub(crate) kernel: String,
    pub(crate) sharing_domain: (u64, u32),
    pub(crate) cores: Vec<usize>,
    pub(crate) numa_node: Option<usize>,
    pub(crate) host: String,
    pub(crate) pod: String,
    pub(crate) terms: BTreeMap<String, String>,
}

/// Where a job's ranks are.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Layout {
    /// Ranks share a host if they are under one kernel and able to share memory.
    pub topology: Topology,
    /// Ranks for each core on the most crowded machine.
    pub crowding: f64,
    /// Whether all ranks are under one kernel, so that TCP goes over loopback.
    pub one_machine: bool,
    /// Each rank's place among those of its machine, in the order of their NUMA nodes. By these,
    /// ranks spread both over a node's NICs and over the machine's.
    pub turns: Vec<usize>,
}

impl Layout {
    /// Ranks that are all under this kernel, as threads are.
    pub fn on_one_machine(topology: Topology, crowding: f64) -> Self {
        Self { turns: (0..topology.size()).collect(), topology, crowding, one_machine: true }
    }
}

/// A [`Layout`] as rank 0 sends it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Seating {
    /// Each rank's host and pod.
    places: Vec<(usize, usize)>,
    crowding: f64,
    one_machine: bool,
    /// Whether all ranks also have one network namespace, so that loopback joins them.
    pub(crate) one_loopback: bool,
    turns: Vec<usize>,
}

impl Seating {
    /// Checks that the ranks agree, and groups them.
    pub(crate) fn of(cards: &[Card]) -> Result<Self> {
        for (rank, card) in cards.iter().enumerate() {
            let (first, this) = (&cards[0].terms, &card.terms);
            let differs = |name: &&String| first.get(*name) != this.get(*name);
            if let Some(name) = first.keys().chain(this.keys()).find(differs) {
                let [first, this] = [first, this].map(|terms| terms.get(name).map_or("", |it| it));
                return Err(Error::Conflict(format!(
                    "rank 0 has {name} = {first:?} but rank {rank} has {this:?}; \
                     it must be the same on all ranks"
                )));
            }
        }
        let mut machines: HashMap<&str, (usize, BTreeSet<usize>)> = HashMap::new();
        for card in cards {
            let (ranks, cores) = machines.entry(&card.kernel).or_default();
            *ranks += 1;
            cores.extend(&card.cores);
        }
        let crowding =
            machines.values().map(|(ranks, cores)| *ranks as f64 / cores.len().max(1) as f64);
        let hosts = cards.iter().map(|card| (&card.kernel, card.sharing_domain, &card.host));
        let topology = Topology::from_places(hosts).with_pods(|rank| &cards[rank].pod);
        let mut by_node: Vec<_> = (0..cards.len()).collect();
        by_node.sort_by_key(|&rank| (&cards[rank].kernel, cards[rank].numa_node));
        let mut turns = vec![0; cards.len()];
        for machine in by_node.chunk_by(|&a, &b| cards[a].kernel == cards[b].kernel) {
            machine.iter().enumerate().for_each(|(turn, &rank)| turns[rank] = turn);
        }
        Ok(Self {
            turns,
            places: (0..cards.len())
                .map(|it| (topology.host_of(it), topology.pod_of(it)))
                .collect(),
            crowding: crowding.fold(0.0, f64::max),
            one_machine: machines.len() == 1,
            one_loopback: machines.len() == 1
                && cards.iter().all(|card| card.sharing_domain.0 == cards[0].sharing_domain.0),
        })
    }

    /// `None` unless it seats `size` ranks.
    pub(crate) fn layout(&self, size: usize) -> Option<Layout> {
        if self.places.len() != size || self.turns.len() != size {
            return None;
        }
        let hosts = Topology::from_places(self.places.iter().map(|place| place.0));
        let topology = hosts.with_pods(|rank| self.places[rank].1);
        let Self { crowding, one_machine, .. } = *self;
        Some(Layout { topology, crowding, one_machine, turns: self.turns.clone() })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::fuzzing::{damaged, seeded};

    fn card(kernel: &str, namespace: u64, cores: &[usize]) -> Card {
        let (kernel, cores) = (kernel.into(), cores.into());
        Card { kernel, sharing_domain: (namespace, 0), cores, ..Card::default() }
    }

    #[test]
    fn a_host_is_a_kernel_and_a_namespace_but_cores_are_shared_across_namespaces() {
        let cards =
            [card("a", 1, &[0]), card("b", 1, &[0]), card("a", 1, &[1]), card("a", 2, &[1])];
        let layout = Seating::of(&cards).unwrap().layout(4).unwrap();
        assert_eq!(layout.topology.hosts(), [vec![0, 2], vec![1], vec![3]]);
        assert_eq!((layout.crowding, layout.one_machine), (1.5, false));
    }

    #[test]
    fn the_ranks_of_a_numa_node_have_consecutive_turns() {
        let places = [("a", 0), ("a", 1), ("b", 0), ("a", 0), ("a", 1), ("a", 0)];
        let cards =
            places.map(|(kernel, node)| Card { numa_node: Some(node), ..card(kernel, 1, &[]) });
        assert_eq!(Seating::of(&cards).unwrap().layout(6).unwrap().turns, [0, 3, 0, 1, 4, 2]);
    }

    #[test]
    fn a_term_that_differs_is_named() {
        let mut cards = vec![Card::default(); 3];
        cards[2].terms.insert("TEMPLATE".into(), "ring".into());
        let conflict = Seating::of(&cards).unwrap_err().to_string();
        assert!(
            conflict.starts_with(r#"rank 0 has TEMPLATE = "" but rank 2 has "ring""#),
            "{conflict}"
        );
    }

    fn three_cards() -> Vec<Card> {
        vec![card("a", 1, &[0, 1]), card("b", 1, &[0]), card("a", 2, &[1])]
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn damaged_cards_are_refused_or_seat_each_rank(
            bytes in damaged(postcard::to_stdvec(&three_cards()).unwrap()),
        ) {
            let cards = postcard::from_bytes::<Vec<Card>>(&bytes).ok().filter(|it| it.len() == 3);
            if let Some(Ok(seating)) = cards.map(|cards| Seating::of(&cards)) {
                prop_assert_eq!(seating.layout(3).map(|it| it.topology.size()), Some(3));
            }
        }

        #[test]
        fn a_damaged_seating_is_refused_or_places_each_rank(
            bytes in damaged(postcard::to_stdvec(&Seating::of(&three_cards()).unwrap()).unwrap()),
        ) {
            let seating = postcard::from_bytes::<Seating>(&bytes).ok();
            if let Some(Layout { topology, turns, .. }) = seating.and_then(|it| it.layout(3)) {
                prop_assert_eq!((topology.hosts().concat().len(), turns.len()), (3, 3));
                prop_assert!((0..3).all(|rank| topology.pod_of(rank) < topology.pods().len()));
            }
        }
    }
}
