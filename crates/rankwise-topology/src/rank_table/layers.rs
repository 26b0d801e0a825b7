//! Version 2.0: each rank names the network that it is on at each layer.
//!
//! Layer 0 is the host, and the next layer that the table uses is the pod.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::num::NonZeroU16;

use serde::Deserialize;

use super::list::Entry;
use super::scalar::{Name, Scalar};
use super::{Listed, Place, RankEntry};
use crate::FileError;

#[derive(Deserialize)]
#[serde(expecting = "a rank's object")]
pub(super) struct Rank {
    rank_id: Scalar<u32>,
    device_id: Scalar<u32>,
    #[serde(default)]
    device_port: Scalar<Option<NonZeroU16>>,
    #[serde(default)]
    host_port: Scalar<Option<NonZeroU16>>,
    level_list: Box<[Layer]>,
}

impl Entry for Rank {}

#[derive(Deserialize)]
#[serde(expecting = "a level's object")]
struct Layer {
    net_layer: Scalar<u32>,
    net_instance_id: Scalar<Name>,
    rank_addr_list: Option<Box<[Address]>>,
}

#[derive(Deserialize)]
#[serde(expecting = "an address's object")]
struct Address {
    addr_type: Scalar<Name>,
    addr: Scalar<Name>,
}

pub(super) fn ranks(ranks: &[Rank]) -> Result<Vec<Listed>, FileError> {
    let layers = ranks.iter().flat_map(|rank| &rank.level_list).map(|layer| layer.net_layer.0);
    let pod_layer = layers.filter(|&layer| layer > 0).min();
    let listed = (0..)
        .zip(ranks)
        .map(|(index, rank)| rank.listed(Place::Rank(index), pod_layer))
        .collect::<Result<Vec<_>, _>>()?;
    check_nesting(&listed)?;
    Ok(listed)
}

impl Rank {
    fn listed(&self, place: Place, pod_layer: Option<u32>) -> Result<Listed, FileError> {
        let mut layers = BTreeMap::new();
        for (l, layer) in self.level_list.iter().enumerate() {
            let number = layer.net_layer.0;
            let network = (layer.net_instance_id.as_str(), layer.addresses(place, l)?);
            if layers.insert(number, network).is_some() {
                let field = format!("{place}.level_list[{l}].net_layer");
                return Err(FileError::at(field, format!("layer {number} is listed twice")));
            }
        }
        let name_at = |layer| layers.get(&layer).map(|&(name, _)| name.to_owned());
        let Some(host) = name_at(0) else {
            let problem = "has no net_layer 0, which names the host";
            return Err(FileError::at(format!("{place}.level_list"), problem));
        };
        let addresses = || layers.values().map(|(_, addresses)| addresses);
        let entry = RankEntry {
            host,
            pod: pod_layer.and_then(name_at),
            device_id: self.device_id.0,
            // The outermost network reaches the most peers.
            address: addresses().rev().flatten().copied().find(|it| !it.is_unspecified()),
            host_port: self.host_port.port(),
            device_addresses: addresses().flatten().copied().collect(),
            device_port: self.device_port.port(),
        };
        Ok(Listed { place, rank: self.rank_id.0 as usize, entry })
    }
}

impl Layer {
    /// The IP addresses of `place.level_list[l]`.
    fn addresses(&self, place: Place, l: usize) -> Result<Vec<IpAddr>, FileError> {
        let mut addresses = Vec::new();
        for (a, address) in self.rank_addr_list.iter().flatten().enumerate() {
            let kind = address.addr_type.as_str();
            let text = address.addr.as_str();
            let bad = |field, problem| {
                let field = format!("{place}.level_list[{l}].rank_addr_list[{a}].{field}");
                FileError::at(field, problem)
            };
            let parsed = match kind.to_ascii_uppercase().as_str() {
                "IPV4" => text.parse().map(IpAddr::V4),
                "IPV6" => text.parse().map(IpAddr::V6),
                "EID" => continue,
                _ => {
                    let problem = format!("is {kind:?}; expected IPV4, IPV6 or EID");
                    return Err(bad("addr_type", problem));
                }
            };
            addresses
                .push(parsed.map_err(|_| bad("addr", format!("{text:?} is no {kind} address")))?);
        }
        Ok(addresses)
    }
}

/// Checks that the ranks of a host agree on its pod.
fn check_nesting(listed: &[Listed]) -> Result<(), FileError> {
    let pod = |entry: &RankEntry| match &entry.pod {
        Some(name) => format!("pod {name:?}"),
        None => "no pod".to_owned(),
    };
    let mut first_of_host = HashMap::new();
    for rank @ Listed { place, entry, .. } in listed {
        let first = *first_of_host.entry(&entry.host).or_insert(rank);
        if first.entry.pod != entry.pod {
            let host = &entry.host;
            let here = pod(entry);
            let there = pod(&first.entry);
            let problem = format!("puts host {host:?} in {here}, but {} in {there}", first.place);
            return Err(FileError::at(format!("{place}.level_list"), problem));
        }
    }
    Ok(())
}
