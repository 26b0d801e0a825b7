//! Which port a rank takes, and from which addresses it sends. No I/O happens here.

use std::cmp::Reverse;
use std::net::Ipv6Addr;

use rankwise_platform::verbs::{DeviceInfo, Gid, GidKind, LinkLayer, PartitionKey, PortInfo};

use crate::adapter::RdmaOptions;

/// Probing takes the square of this in queue pairs, and a host may list hundreds of virtual ports.
const MOST_ALTERNATIVES: usize = 16;

/// Addresses that can reach one another. Two ports use the first that both have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Network {
    InfiniBand,
    RoceV2Ipv4,
    RoceV2Ipv6,
    RoceV1,
}

impl Network {
    pub(super) const ALL: [Self; 4] =
        [Self::InfiniBand, Self::RoceV2Ipv4, Self::RoceV2Ipv6, Self::RoceV1];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::InfiniBand => "InfiniBand",
            Self::RoceV2Ipv4 => "RoCE v2 over IPv4",
            Self::RoceV2Ipv6 => "RoCE v2 over IPv6",
            Self::RoceV1 => "RoCE v1",
        }
    }

    fn of(gid: &Gid) -> Self {
        match gid.kind {
            GidKind::InfiniBand => Self::InfiniBand,
            GidKind::RoceV2 if gid.address.to_ipv4_mapped().is_some() => Self::RoceV2Ipv4,
            GidKind::RoceV2 => Self::RoceV2Ipv6,
            GidKind::RoceV1 => Self::RoceV1,
        }
    }
}

/// The LID by which other InfiniBand subnets reach a port. Where there is one, the subnet manager
/// gives the port a GID that has it in front of the subnet's 16-bit number.
pub(super) fn flid(gid: Ipv6Addr) -> Option<u16> {
    Some(gid.segments()[2]).filter(|&flid| flid != 0)
}

/// A working port, in one of its partitions.
#[derive(Clone, Debug)]
pub(super) struct Choice {
    pub(super) device: String,
    pub(super) port: PortInfo,
    /// One for each network, best first. There is at least one.
    pub(super) addresses: Vec<(Network, Gid)>,
    pub(super) pkey: PartitionKey,
    /// Whether the port has a better key.
    is_spare: bool,
    numa_node: Option<usize>,
}

impl Choice {
    pub(super) fn name(&self) -> String {
        format!("{}:{}", self.device, self.port.number)
    }

    /// Its name, and what tells it from others on the network.
    pub(super) fn label(&self) -> String {
        let name = self.name();
        match &self.addresses[0] {
            (Network::InfiniBand, _) => {
                format!("{name} (LID {}, partition key {:#x})", self.port.lid, self.pkey.value)
            }
            (_, gid) => format!("{name} ({})", gid.address.to_canonical()),
        }
    }

    pub(super) fn networks(&self) -> Vec<&'static str> {
        self.addresses.iter().map(|(network, _)| network.name()).collect()
    }

    fn network(&self) -> Network {
        self.addresses[0].0
    }
}

/// The names of the working ports on the kind of network that `own` is on, going round from it.
pub(super) fn rails(candidates: &[Choice], own: &Choice) -> Vec<String> {
    let alike = candidates.iter().filter(|it| !it.is_spare && it.network() == own.network());
    let mut names: Vec<_> = alike.map(Choice::name).collect();
    let place = names.iter().position(|name| *name == own.name());
    names.rotate_left(place.unwrap_or_default());
    names
}

/// `own`, and then the other candidates that are most worth a try.
pub(super) fn alternatives<'a>(candidates: &'a [Choice], own: &'a Choice) -> Vec<&'a Choice> {
    let is_own = |it: &&Choice| it.name() == own.name() && it.pkey == own.pkey;
    let mut others: Vec<_> = candidates.iter().filter(|it| !is_own(it)).collect();
    others.sort_by_key(|it| (it.is_spare, Reverse(it.port.speed)));
    [own].into_iter().chain(others).take(MOST_ALTERNATIVES).collect()
}

/// The choice for a rank on `numa_node` among some candidates, at least one, and its reason.
pub(super) fn choose(
    mut fit: Vec<&Choice>,
    options: &RdmaOptions,
    numa_node: Option<usize>,
    turn: usize,
) -> (Choice, String) {
    // All ranks must count turns alike.
    fit.sort_by_key(|it| (it.device.clone(), it.port.number, it.is_spare));
    fit.dedup_by_key(|it| it.name());
    // Slower ports serve storage or management, and would hold up every collective.
    let fastest = fit.iter().map(|it| it.port.speed).max().unwrap_or_default();
    let mut place = String::new();
    if fit.iter().any(|it| it.port.speed < fastest) {
        fit.retain(|it| it.port.speed == fastest);
        place = format!(" of {} Gbit/s", f64::from(fastest) / 1000.0);
    }
    // Ranks spread over two kinds of network couldn't reach one another.
    let best = fit.iter().map(|it| it.network()).min();
    fit.retain(|it| Some(it.network()) == best);
    let is_near = |choice: &&Choice| numa_node.is_some() && choice.numa_node == numa_node;
    if let Some(node) = numa_node.filter(|_| fit.iter().any(is_near)) {
        fit.retain(is_near);
        place += &format!(" on this rank's NUMA node, {node}");
    }
    let port = match fit.len() {
        1 => format!("the only working port{place}"),
        ports => format!("turn {turn} among {ports} working ports{place}"),
    };
    let choice = fit[turn % fit.len()].clone();
    let addresses = choice.addresses.iter().map(|(network, gid)| {
        let index = gid.index;
        let address = gid.address.to_canonical();
        match (options.gid_index, network) {
            (Some(_), _) => format!("GID {index}, {address}, as was asked"),
            (None, Network::InfiniBand) => format!("LID {}, as it is InfiniBand", choice.port.lid),
            (None, _) => format!("GID {index}, {address}, the first routable {}", network.name()),
        }
    });
    let mut reason = format!("{port}; {}", addresses.collect::<Vec<_>>().join("; "));
    if choice.pkey != PartitionKey::DEFAULT {
        reason +=
            &format!("; partition key {:#x}, at index {}", choice.pkey.value, choice.pkey.index);
    }
    (choice, reason)
}

/// The ports that the options allow and that work, by name, each with each of its keys. There is at
/// least one. The error says what is wrong with each port.
pub(super) fn candidates(
    devices: &[DeviceInfo],
    options: &RdmaOptions,
) -> Result<Vec<Choice>, String> {
    let is_named = |name: &String| options.devices.is_empty() || options.devices.contains(name);
    let mut fit = Vec::new();
    let mut unfit = Vec::new();
    for DeviceInfo { name: device, numa_node, ports, fault } in devices {
        unfit.extend(fault.as_ref().map(|fault| format!("{device}: {fault}")));
        for port in ports {
            let name = format!("{device}:{}", port.number);
            if !is_named(device) && !is_named(&name) {
                unfit.push(format!("{name} is not among {}", options.devices.join(", ")));
                continue;
            }
            match (addresses(port, options), pkeys(port, options)) {
                (Ok(addresses), Ok(keys)) => fit.extend(keys.iter().map(|&pkey| Choice {
                    device: device.clone(),
                    port: port.clone(),
                    addresses: addresses.clone(),
                    pkey,
                    is_spare: pkey != keys[0],
                    numa_node: *numa_node,
                })),
                (Err(why), _) | (_, Err(why)) => unfit.push(format!("{name} {why}")),
            }
        }
    }
    // The library lists devices in no set order.
    fit.sort_by_key(|choice| (choice.device.clone(), choice.port.number));
    match (&fit[..], &unfit[..]) {
        ([], []) => Err("this host has no RDMA device".into()),
        ([], _) => Err(unfit.join("; ")),
        _ => Ok(fit),
    }
}

/// The keys that the port may send with, best first. There is at least one.
fn pkeys(port: &PortInfo, options: &RdmaOptions) -> Result<Vec<PartitionKey>, String> {
    // Some RoCE drivers show no table.
    let mut keys =
        if port.pkeys.is_empty() { vec![PartitionKey::DEFAULT] } else { port.pkeys.clone() };
    let Some(index) = options.pkey_index else {
        keys.sort_by_key(|key| !key.is_full_member());
        return Ok(keys);
    };
    keys.iter().find(|key| key.index == index).map(|&key| vec![key]).ok_or_else(|| {
        let entries: Vec<_> =
            keys.iter().map(|it| format!("{:#x} at {}", it.value, it.index)).collect();
        format!("has no partition key at index {index}, but only {}", entries.join(", "))
    })
}

fn addresses(port: &PortInfo, options: &RdmaOptions) -> Result<Vec<(Network, Gid)>, String> {
    if !port.active {
        return Err("is down".into());
    }
    let usable = port.gids.iter().filter(|gid| match options.gid_index {
        Some(index) => gid.index == index,
        None => port.link_layer == LinkLayer::InfiniBand || is_routable(gid),
    });
    let mut addresses: Vec<_> = usable.map(|gid| (Network::of(gid), gid.clone())).collect();
    let has_flid = |gid: &Gid| gid.kind == GidKind::InfiniBand && flid(gid.address).is_some();
    addresses.sort_by_key(|(network, gid)| (*network, !has_flid(gid), gid.index));
    addresses.dedup_by_key(|(network, _)| *network);
    match options.gid_index {
        _ if !addresses.is_empty() => Ok(addresses),
        Some(index) => Err(format!("has no GID at index {index}")),
        None => Err("has no routable RoCE v2 GID, so give its interface an address or set a GID \
                     index"
            .into()),
    }
}

fn is_routable(gid: &Gid) -> bool {
    let is_local = match gid.address.to_ipv4_mapped() {
        Some(v4) => v4.is_link_local() || v4.is_loopback(),
        None => gid.address.is_unicast_link_local() || gid.address.is_loopback(),
    };
    gid.kind == GidKind::RoceV2 && !is_local
}

#[cfg(test)]
pub(super) mod tests;
