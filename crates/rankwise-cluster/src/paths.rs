//! The pairs of interfaces by which two ranks may reach each other without a router.

use std::net::IpAddr;

use rankwise_platform::host::InterfaceAddress;
use rankwise_platform::socket::Path;
use serde::{Deserialize, Serialize};

/// An address at which a rank listens, and where that lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Attachment {
    ip: IpAddr,
    /// The bits of it that name its subnet.
    prefix: u8,
    /// The same for the addresses of one interface.
    interface: usize,
}

impl Attachment {
    /// Those of `ips` that are among a host's `own`.
    pub(crate) fn of(ips: &[IpAddr], own: &[InterfaceAddress]) -> Vec<Self> {
        let attach = |&ip: &IpAddr| {
            let address = own.iter().find(|it| it.ip == ip)?;
            let interface = own.iter().position(|it| it.interface == address.interface)?;
            Some(Self { ip, prefix: address.prefix, interface })
        };
        ips.iter().filter_map(attach).collect()
    }

    fn shares_subnet(&self, other: &Self) -> bool {
        let common = match (self.ip, other.ip) {
            (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            _ => return false,
        };
        common >= self.prefix.max(other.prefix).into()
    }
}

/// Pairs each interface with at most one of the peer's. Both ends come to the same pairs.
pub(crate) fn between(own: &[Attachment], peers: &[Attachment], is_lower: bool) -> Vec<Path> {
    let [lower, higher] = if is_lower { [own, peers] } else { [peers, own] };
    // An address that both have, as that of `docker0`, leads to no other host.
    let has = |all: &[Attachment], one: &Attachment| all.iter().any(|it| it.ip == one.ip);
    let mut pairs = Vec::<[&Attachment; 2]>::new();
    for low in lower.iter().filter(|it| !has(higher, it)) {
        let is_free = |high: &Attachment| {
            pairs
                .iter()
                .all(|it| it[0].interface != low.interface && it[1].interface != high.interface)
        };
        let fits =
            |high: &&Attachment| low.shares_subnet(high) && !has(lower, high) && is_free(high);
        if let Some(high) = higher.iter().find(fits) {
            pairs.push([low, high]);
        }
    }
    let path = |[low, high]: [&Attachment; 2]| {
        let [local, remote] = if is_lower { [low.ip, high.ip] } else { [high.ip, low.ip] };
        Path { local, remote }
    };
    pairs.into_iter().map(path).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Interfaces with commas between them, each with its addresses.
    fn host(text: &str) -> Vec<Attachment> {
        let attach = |interface, address: &str| {
            let (ip, prefix) = address.split_once('/').unwrap();
            Attachment { ip: ip.parse().unwrap(), prefix: prefix.parse().unwrap(), interface }
        };
        let interfaces = text.split(',').enumerate();
        interfaces.flat_map(|(at, it)| it.split(' ').map(move |it| attach(at, it))).collect()
    }

    fn paths(lower: &str, higher: &str) -> String {
        let (lower, higher) = (host(lower), host(higher));
        let paths = between(&lower, &higher, true);
        let back = between(&higher, &lower, false);
        assert!(
            paths
                .iter()
                .map(|it| [it.remote, it.local])
                .eq(back.iter().map(|it| [it.local, it.remote]))
        );
        Vec::from_iter(paths.iter().map(|it| format!("{}>{}", it.local, it.remote))).join(" ")
    }

    #[test]
    fn interfaces_pair_up_by_subnet_and_each_only_once() {
        assert_eq!(
            paths("10.1.0.1/24,10.2.0.1/24,10.3.0.1/24", "10.2.0.2/24,10.1.0.2/24,10.4.0.2/24"),
            "10.1.0.1>10.1.0.2 10.2.0.1>10.2.0.2"
        );
        assert_eq!(
            paths("10.1.0.1/16,10.1.0.2/16", "10.1.0.3/16,10.1.0.4/16"),
            "10.1.0.1>10.1.0.3 10.1.0.2>10.1.0.4"
        );
        assert_eq!(paths("10.1.0.1/24 fd00::1/64", "fd00::2/64 10.1.0.2/24"), "10.1.0.1>10.1.0.2");
    }

    #[test]
    fn shared_addresses_and_a_subnet_that_only_one_end_believes_in_give_none() {
        assert_eq!(paths("172.17.0.1/16,10.1.0.1/8", "172.17.0.1/16,10.2.0.1/16"), "");
        assert_eq!(paths("10.1.0.1/16,10.1.0.2/16", "10.1.0.1/16,10.1.0.2/16"), "");
    }
}
