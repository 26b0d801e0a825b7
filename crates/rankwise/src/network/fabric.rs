//! Which pairs of ports to probe, and which ports to use by the outcome. No I/O happens here.
//!
//! Two ports that reach a third are taken to reach each other, so a few pairs for each port tell
//! which ports make up one *fabric*. Ranks come in *hosts*, within which they need no RDMA.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

/// A port that a rank could use.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct CandidatePort {
    /// Ranks of a host that give the same one mean the same port.
    pub(super) label: String,
    pub(super) speed: u32,
    pub(super) networks: Vec<String>,
}

/// A rank, and the index of one of its ports. It has chosen port 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct End {
    pub(super) rank: usize,
    pub(super) port: usize,
}

pub(super) type Pair = [End; 2];

/// Pairs that join all chosen ports into one piece. Each rank takes the rank in its own place on the
/// next host, and the one after that, whose port is on another rail.
pub(super) fn sample(hosts: &[Vec<usize>]) -> Vec<Pair> {
    let mut pairs = BTreeSet::new();
    for (host, next) in hosts.iter().zip(hosts.iter().cycle().skip(1)) {
        for (place, &rank) in host.iter().enumerate() {
            for peer in [place, place + 1].map(|it| next[it % next.len()]) {
                pairs.insert([rank.min(peer), rank.max(peer)].map(|rank| End { rank, port: 0 }));
            }
        }
    }
    pairs.into_iter().collect()
}

/// Why the chosen ports are of no use whatever a sample shows. A port that has both IPv4 and IPv6
/// reaches ports that can't reach each other.
pub(super) fn lack_of_a_network(ports: &[Vec<CandidatePort>]) -> Option<String> {
    let mut common = ports[0][0].networks.clone();
    for (rank, CandidatePort { label, networks, .. }) in ports.iter().map(|it| &it[0]).enumerate() {
        if !common.iter().any(|network| networks.contains(network)) {
            let [own, common] = [networks, &common].map(|networks| networks.join(" and "));
            return Some(format!(
                "{label} of rank {rank} is on {own}, and the ranks before it on {common}"
            ));
        }
        common.retain(|network| networks.contains(network));
    }
    None
}

/// Each port of each host with each port of the next. A host's ranks share out the work.
pub(super) fn survey(hosts: &[Vec<usize>], ports: &[Vec<CandidatePort>]) -> Vec<Pair> {
    let stand_ins = |host: &Vec<usize>| -> Vec<End> {
        let users = users(host, ports).into_iter().enumerate();
        users.map(|(turn, users)| users[turn % users.len()]).collect()
    };
    let ends: Vec<_> = hosts.iter().map(stand_ins).collect();
    let mut pairs = Vec::new();
    for (host, next) in ends.iter().zip(&ends[1..]) {
        pairs.extend(host.iter().flat_map(|&near| next.iter().map(move |&far| [near, far])));
    }
    pairs
}

/// For each of a host's ports, the ranks that could use it.
fn users(host: &[usize], ports: &[Vec<CandidatePort>]) -> Vec<Vec<End>> {
    let mut by_label = BTreeMap::<_, Vec<_>>::new();
    for &rank in host {
        for (port, CandidatePort { label, .. }) in ports[rank].iter().enumerate() {
            by_label.entry(label).or_default().push(End { rank, port });
        }
    }
    by_label.into_values().collect()
}

/// Each rank's ports on the best fabric that has one for every rank, given the pairs that `work`.
/// The best is that whose slowest rank is fastest, and then that with the most bandwidth.
pub(super) fn best(
    hosts: &[Vec<usize>],
    ports: &[Vec<CandidatePort>],
    work: &[Pair],
) -> Option<Vec<Vec<usize>>> {
    let mut joins = work.to_vec();
    for users in hosts.iter().flat_map(|host| users(host, ports)) {
        joins.extend(users[1..].iter().map(|&user| [users[0], user]));
    }
    let networks: BTreeSet<_> = ports.iter().flatten().flat_map(|it| &it.networks).collect();
    let fabrics = networks.into_iter().flat_map(|network| {
        let is_on = |end: &End| ports[end.rank][end.port].networks.contains(network);
        components(joins.iter().filter(|pair| pair.iter().all(is_on)))
    });
    let by_rank = |fabric: Vec<End>| -> Vec<Vec<usize>> {
        let ranks = fabric.chunk_by(|a, b| a.rank == b.rank);
        ranks.map(|ends| ends.iter().map(|end| end.port).collect()).collect()
    };
    let worth = |fabric: &Vec<Vec<usize>>| {
        let speeds =
            |rank: usize| fabric[rank].iter().map(move |&it| u64::from(ports[rank][it].speed));
        let slowest = (0..ports.len()).map(|rank| speeds(rank).max()).min();
        (slowest, (0..ports.len()).flat_map(speeds).sum::<u64>())
    };
    fabrics.map(by_rank).filter(|it| it.len() == ports.len()).max_by_key(worth)
}

/// The sets of ends that `joins` connect, each sorted.
fn components<'a>(joins: impl Iterator<Item = &'a Pair>) -> Vec<Vec<End>> {
    let mut neighbours = BTreeMap::<_, Vec<_>>::new();
    for &[a, b] in joins {
        neighbours.entry(a).or_default().push(b);
        neighbours.entry(b).or_default().push(a);
    }
    let mut components = Vec::new();
    while let Some((first, mut frontier)) = neighbours.pop_first() {
        let mut component = vec![first];
        while let Some(end) = frontier.pop() {
            if let Some(further) = neighbours.remove(&end) {
                component.push(end);
                frontier.extend(further);
            }
        }
        component.sort();
        components.push(component);
    }
    components
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Topology;

    fn hosts(notation: &str) -> Vec<Vec<usize>> {
        notation.parse::<Topology>().unwrap().hosts().to_vec()
    }

    fn port(label: &str, speed: u32, networks: &[&str]) -> CandidatePort {
        CandidatePort {
            label: label.into(),
            speed,
            networks: networks.iter().map(|&it| it.into()).collect(),
        }
    }

    /// What each rank may use, where host `h` has `cabling[h]`: words of a fabric's letter and a
    /// speed. Ports reach each other if their letters are the same.
    fn found(notation: &str, cabling: &[&str]) -> Option<Vec<Vec<usize>>> {
        let hosts = hosts(notation);
        let table = |words: &str| {
            let one = |(at, word): (usize, &str)| {
                port(&format!("{word} nic{at}"), word[1..].parse().unwrap(), &["v4"])
            };
            Vec::from_iter(words.split(' ').enumerate().map(one))
        };
        let tables = hosts.iter().zip(cabling).flat_map(|(host, it)| vec![table(it); host.len()]);
        let ports: Vec<_> = tables.collect();
        let letter = |end: End| ports[end.rank][end.port].label.chars().next();
        let mut work = survey(&hosts, &ports);
        work.retain(|&[a, b]| letter(a) == letter(b));
        best(&hosts, &ports, &work)
    }

    #[test]
    fn a_sample_is_small_and_joins_all_ranks_without_a_pair_in_a_host() {
        for notation in ["1,1", "2,2", "1,5", "5,1,3", "3,8,2,7", "64x1", "128x8"] {
            let hosts = hosts(notation);
            let size = hosts.concat().len();
            let pairs = sample(&hosts);
            assert!(pairs.len() <= 2 * size, "{notation}");
            assert_eq!(components(pairs.iter())[0].len(), size, "{notation}");
            let is_inside = |[a, b]: &Pair| {
                hosts.iter().any(|host| host.contains(&a.rank) && host.contains(&b.rank))
            };
            assert!(!pairs.iter().any(is_inside), "{notation}");
        }
    }

    #[test]
    fn a_survey_grows_with_the_hosts_and_is_shared_by_their_ranks() {
        let table = Vec::from_iter((0..8).map(|it| port(&format!("nic{it}"), 1, &["v4"])));
        let pairs = survey(&hosts("100x8"), &vec![table; 800]);
        assert_eq!(pairs.len(), 99 * 64);
        assert_eq!(pairs.iter().flatten().filter(|end| end.rank == 403).count(), 16);
    }

    #[test]
    fn a_stray_port_is_left_out_wherever_it_sorts() {
        let fabric = found("2,1", &["c400 s400 c400", "s400 c400 c400"]).unwrap();
        assert_eq!(fabric, [[0, 2], [0, 2], [1, 2]]);
    }

    #[test]
    fn of_isolated_rails_all_take_one_that_every_host_has() {
        let fabric = found("2,2,1", &["a400 b400", "b400 a400", "x400 y400 a400"]).unwrap();
        assert_eq!(fabric, [[0], [0], [1], [1], [2]]);
    }

    #[test]
    fn a_slow_fabric_serves_only_where_no_faster_one_joins_all() {
        assert_eq!(found("1,1", &["s100 s100 s100 c200"; 2]).unwrap(), [[3], [3]]);
        assert_eq!(found("1,1", &["a400 s100", "b400 s100"]).unwrap(), [[1], [1]]);
        assert_eq!(found("1,1,1", &["a400 b400", "a400 b400", "c400"]), None);
    }

    #[test]
    fn a_port_on_two_networks_does_not_join_them() {
        let ports = [&["v4"][..], &["v4", "v6"], &["v6"]].map(|it| vec![port("nic", 1, it)]);
        let hosts = hosts("1,1,1");
        assert_eq!(best(&hosts, &ports, &survey(&hosts, &ports)), None);
        let apart = "nic of rank 2 is on v6, and the ranks before it on v4";
        assert_eq!(lack_of_a_network(&ports).unwrap(), apart);
        assert_eq!(lack_of_a_network(&ports[1..]), None);
    }
}
