//! The short notation for a cluster: `2,3`, `512x8`, `4x8/4x8`.

use std::iter::repeat_n;
use std::str::FromStr;

use crate::{MAX_RANKS, Topology};

/// A list of hosts that can't be read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum HostsError {
    /// An entry is neither `RANKS` nor `HOSTSxRANKS`.
    #[error(
        "{0:?} is not a host: write its ranks, as in 2,3, or hosts times ranks, as in 512x8, \
         with / between pods"
    )]
    Entry(String),
    /// The entries add up to more than [`MAX_RANKS`].
    #[error("the hosts hold more than {MAX_RANKS} ranks, which is the limit")]
    TooMany,
}

/// Reads hosts separated by commas, and pods separated by slashes. Ranks are numbered in order.
impl FromStr for Topology {
    type Err = HostsError;

    fn from_str(text: &str) -> Result<Self, HostsError> {
        let mut places = Vec::new();
        for (pod, entries) in text.split('/').enumerate() {
            for entry in entries.split(',') {
                let (hosts, ranks) =
                    hosts_and_ranks(entry).ok_or_else(|| HostsError::Entry(entry.to_owned()))?;
                if hosts.saturating_mul(ranks) > MAX_RANKS - places.len() {
                    return Err(HostsError::TooMany);
                }
                for _ in 0..hosts {
                    places.extend(repeat_n((pod, places.len()), ranks));
                }
            }
        }
        Ok(Self::from_places(&places).with_pods(|rank| places[rank].0))
    }
}

fn hosts_and_ranks(entry: &str) -> Option<(usize, usize)> {
    let positive = |text: &str| text.trim().parse().ok().filter(|&number: &usize| number > 0);
    let (hosts, ranks) = entry.split_once(['x', 'X', '×']).unwrap_or(("1", entry));
    Some((positive(hosts)?, positive(ranks)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_products_and_pods_combine() {
        let topology: Topology = "2x2, 1 / 3".parse().unwrap();
        assert_eq!(topology.hosts(), [vec![0, 1], vec![2, 3], vec![4], vec![5, 6, 7]]);
        assert_eq!(topology.pods(), [vec![0, 1, 2], vec![3]]);
    }

    #[test]
    fn a_bad_entry_is_named() {
        for (text, entry) in [("2,zero", "zero"), ("", ""), ("2,0", "0"), ("2x", "2x")] {
            assert_eq!(text.parse::<Topology>(), Err(HostsError::Entry(entry.into())));
        }
    }

    #[test]
    fn too_many_ranks_are_refused_before_they_are_built() {
        assert_eq!("99999999999x99999999999".parse::<Topology>(), Err(HostsError::TooMany));
    }
}
