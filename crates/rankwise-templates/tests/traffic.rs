//! Who the composed templates have talk to whom over the network, read from their steps.

use std::collections::{BTreeMap, BTreeSet};

use rankwise_schedule::Collective::{self, *};
use rankwise_schedule::{Steps, Task, Template};
use rankwise_templates::{Composed, Pairwise};
use rankwise_topology::Topology;

struct Message {
    from: usize,
    to: usize,
    chunks: Vec<usize>,
}

/// The messages between hosts, for one tile.
fn crossings(template: &dyn Template, task: Task) -> Vec<Message> {
    let topology = task.topology().unwrap();
    let mut messages = Vec::new();
    for from in 0..task.size() {
        for step in Steps::of(template, task, from).unwrap().list() {
            let peers = step.destinations().iter().filter_map(|place| place.peer());
            let remote = peers.filter(|&to| topology.host_of(to) != topology.host_of(from));
            messages.extend(remote.map(|to| Message { from, to, chunks: step.chunks().to_vec() }));
        }
    }
    messages
}

fn clusters() -> Vec<Topology> {
    let mut clusters = Vec::from(["4x4", "3,1,5", "2x2/3,1,2"].map(|it| it.parse().unwrap()));
    clusters.push(Topology::from_places("abcabcaab".chars()));
    clusters
}

#[test]
fn a_rooted_call_crosses_the_network_once_for_each_host_but_the_roots() {
    for topology in clusters() {
        for &collective in Collective::ALL.iter().filter(|it| it.has_root()) {
            for root in 0..topology.size() {
                let task = Task::new(collective, &topology).with_root(root);
                let far_end = |it: &Message| {
                    if matches!(collective, Reduce | Gather) { it.from } else { it.to }
                };
                let messages = crossings(&Composed::hierarchical(), task);
                let mut hosts: Vec<_> =
                    messages.iter().map(|it| topology.host_of(far_end(it))).collect();
                hosts.push(topology.host_of(root));
                hosts.sort_unstable();
                assert_eq!(hosts, Vec::from_iter(0..topology.hosts().len()), "{task:?}");
            }
        }
    }
}

#[test]
fn one_rank_speaks_for_its_host_in_a_barrier() {
    for topology in clusters() {
        let messages = crossings(&Composed::hierarchical(), Task::new(Barrier, &topology));
        let speakers: BTreeSet<_> = messages.iter().flat_map(|it| [it.from, it.to]).collect();
        assert_eq!(speakers, topology.hosts().iter().map(|ranks| ranks[0]).collect());
    }
}

#[test]
fn staging_leaves_a_rank_one_message_for_each_other_host() {
    for (hosts, ranks) in [(2, 2), (5, 3), (4, 8)] {
        let topology = format!("{hosts}x{ranks}").parse().unwrap();
        let sent_by_each = |template: &dyn Template| {
            let mut sent = vec![0; hosts * ranks];
            let messages = crossings(template, Task::new(AllToAll, &topology));
            messages.iter().for_each(|message| sent[message.from] += 1);
            BTreeSet::from_iter(sent)
        };
        assert_eq!(sent_by_each(&Composed::staged()), [hosts - 1].into());
        assert_eq!(sent_by_each(&Pairwise), [(hosts - 1) * ranks].into());
    }
}

#[test]
fn ahc_cuts_at_the_boundaries_of_each_host_and_teams_up_the_owners() {
    let (ahc, topology) = (Composed::ahc(), "2,3".parse().unwrap());
    let task = Task::new(AllReduce, &topology);
    let outline = ahc.outline(&task).unwrap();
    // Each team's span, in sixths of the vector.
    let mut spans = BTreeMap::new();
    for Message { from, to, chunks } in crossings(&ahc, task) {
        for piece in chunks.into_iter().map(|chunk| outline.piece(chunk, 6000)) {
            let [start, end] =
                [piece.start, piece.end].map(|at| (at as f64 / 10.0).round() / 100.0);
            let span = spans.entry([from.min(to), from.max(to)]).or_insert(start..end);
            *span = span.start.min(start)..span.end.max(end);
        }
    }
    let expected = [([0, 2], 0.0..2.0), ([0, 3], 2.0..3.0), ([1, 3], 3.0..4.0), ([1, 4], 4.0..6.0)];
    assert_eq!(spans, expected.into());
}
