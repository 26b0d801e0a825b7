//! What the two ends of a link tell each other, in order to connect their queue pairs.

use std::net::Ipv6Addr;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use rankwise_platform::host;
use rankwise_platform::verbs::{Depths, GlobalRoute, PartitionKey, Path, QueuePair};

use super::choice::{Choice, Network, flid};
use super::port::HcaPort;
use super::work_queue::WorkQueue;
use crate::adapter::RdmaOptions;
use crate::direct::Target;
use crate::error::Result;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Offer {
    /// By [`Network`], and zero where the port has none.
    gids: [[u8; 16]; Network::ALL.len()],
    inbox_address: u64,
    inbox_key: u32,
    slot_size: u32,
    queue_pair: u32,
    pub(super) psn: u32,
    mtu: u32,
    message_limit: u32,
    lid: u16,
    needs_gid: u16,
    pkey: u16,
    read_depth: u16,
}

impl Offer {
    /// A new queue pair on `port`, through which `peer` is to write into `inbox`, and its offer.
    pub(super) fn make(
        port: &HcaPort,
        peer: usize,
        depths: Depths,
        inbox: Target,
        slot_size: usize,
    ) -> Result<(QueuePair, Self)> {
        let failed = |cause| port.set_up_failure(peer, cause);
        let Choice { port: info, pkey, .. } = &port.choice;
        let mut pair =
            QueuePair::new(&port.device, info.number, pkey.index, depths).map_err(failed)?;
        pair.post_receives(depths.receives as usize).map_err(failed)?;
        let ours = Self {
            inbox_address: inbox.address,
            inbox_key: inbox.key,
            slot_size: slot_size as u32,
            queue_pair: pair.number(),
            // So that a stray packet for an earlier queue pair of this number is dropped.
            psn: getrandom::u32().map_err(|cause| failed(cause.into()))?,
            read_depth: pair.read_depth().into(),
            ..Self::of(&port.choice)
        };
        Ok((pair, ours))
    }

    /// The queue of `pair`, which is this offer's and has been connected to `theirs`.
    pub(super) fn queue_to(
        &self,
        theirs: &Self,
        pair: QueuePair,
        port: Arc<HcaPort>,
        outbox_key: u32,
    ) -> WorkQueue {
        let limit = self.message_limit.min(theirs.message_limit).max(self.mtu) as usize;
        WorkQueue::new(pair, port, limit, theirs.inbox(), outbox_key)
    }

    pub(super) fn inbox(&self) -> Target {
        Target { address: self.inbox_address, key: self.inbox_key }
    }

    pub(super) fn mtu_with(&self, theirs: &Self) -> u32 {
        self.mtu.min(theirs.mtu)
    }

    fn address_on(&self, network: Network) -> Option<Ipv6Addr> {
        Some(Ipv6Addr::from(self.gids[network as usize])).filter(|it| !it.is_unspecified())
    }

    /// Whether its port shares a subnet with `ours`, as far as their addresses tell.
    pub(super) fn is_beside(&self, ours: &Choice) -> bool {
        let interfaces = host::addresses().unwrap_or_default();
        ours.addresses.iter().any(|(network, own)| match (network, self.address_on(*network)) {
            (_, None) => false,
            (Network::InfiniBand, Some(theirs)) => share_a_subnet(own.address, theirs),
            (Network::RoceV1, Some(_)) => true,
            (Network::RoceV2Ipv4 | Network::RoceV2Ipv6, Some(theirs)) => {
                let common = (own.address.to_bits() ^ theirs.to_bits()).leading_zeros();
                let mapping = if *network == Network::RoceV2Ipv4 { 96 } else { 0 };
                let mut own = interfaces.iter().filter(|it| it.ip == own.address.to_canonical());
                own.any(|it| common >= mapping + u32::from(it.prefix))
            }
        })
    }

    fn networks(&self) -> String {
        let networks = Network::ALL.into_iter().filter(|&it| self.address_on(it).is_some());
        networks.map(Network::name).collect::<Vec<_>>().join(" and ")
    }

    /// What depends on the port alone.
    fn of(Choice { port, addresses, pkey, .. }: &Choice) -> Self {
        let mut gids = [[0; 16]; Network::ALL.len()];
        for (network, gid) in addresses {
            gids[*network as usize] = gid.address.octets();
        }
        Self {
            gids,
            mtu: port.mtu,
            message_limit: port.message_limit,
            lid: port.lid,
            needs_gid: port.needs_gid.into(),
            pkey: pkey.value,
            ..Self::zeroed()
        }
    }

    pub(super) fn path_to(
        &self,
        theirs: &Self,
        choice: &Choice,
        options: &RdmaOptions,
    ) -> std::result::Result<Path, String> {
        if self.slot_size != theirs.slot_size {
            let sizes = [theirs.slot_size, self.slot_size];
            return Err(format!("its slots hold {} bytes, and ours {}", sizes[0], sizes[1]));
        }
        let meet = |(network, own)| Some((network, own, theirs.address_on(network)?));
        let common = choice.addresses.iter().map(|(network, gid)| (*network, gid)).find_map(meet);
        let (network, own, peer_gid) = common.ok_or_else(|| {
            format!("one port is on {}, and the other on {}", self.networks(), theirs.networks())
        })?;
        check_partition([self.pkey, theirs.pkey])?;
        let is_native = network == Network::InfiniBand;
        let leaves_subnet = is_native && !share_a_subnet(own.address, peer_gid);
        let by_lid = is_native
            && !leaves_subnet
            && options.gid_index.is_none()
            && self.needs_gid | theirs.needs_gid == 0;
        let traffic_class = options.traffic_class;
        Ok(Path {
            queue_pair: theirs.queue_pair,
            own_psn: self.psn,
            peer_psn: theirs.psn,
            lid: if leaves_subnet { flid(peer_gid).unwrap_or(theirs.lid) } else { theirs.lid },
            route: (!by_lid).then_some(GlobalRoute {
                own_gid_index: own.index,
                peer_gid,
                traffic_class,
            }),
            mtu: self.mtu_with(theirs),
            read_depth: self.read_depth.min(theirs.read_depth) as u8,
            timeout: options.timeout,
            retries: options.retries,
            service_level: options.service_level,
        })
    }
}

/// Ports drop packets from other partitions without a word.
fn check_partition(keys: [u16; 2]) -> std::result::Result<(), String> {
    let [ours, theirs] = keys.map(|value| PartitionKey { index: 0, value });
    let problem = if ours.partition() != theirs.partition() {
        "differ"
    } else if !ours.is_full_member() && !theirs.is_full_member() {
        "both lack full membership"
    } else {
        return Ok(());
    };
    Err(format!(
        "the partition keys {:#x} and {:#x} {problem} (see RANKWISE_RDMA_PKEY)",
        ours.value, theirs.value
    ))
}

/// Of two InfiniBand GIDs. With an FLID in it, a prefix is no longer the same throughout a subnet.
fn share_a_subnet(ours: Ipv6Addr, theirs: Ipv6Addr) -> bool {
    let first = if flid(ours).or(flid(theirs)).is_some() { 3 } else { 0 };
    ours.segments()[first..4] == theirs.segments()[first..4]
}

#[cfg(test)]
mod tests {
    use rankwise_platform::verbs::GidKind::{InfiniBand, RoceV2};

    use super::*;
    use crate::rdma::choice::tests::{Table, choice_on};

    /// The GID index that a rank with `ours` sends from, and the address that it sends to.
    fn route(ours: Table, theirs: Table) -> std::result::Result<Option<(u8, String)>, String> {
        let [ours, theirs] = [ours, theirs].map(choice_on);
        let path = Offer::of(&ours).path_to(&Offer::of(&theirs), &ours, &RdmaOptions::default())?;
        Ok(path.route.map(|it| (it.own_gid_index, it.peer_gid.to_canonical().to_string())))
    }

    #[test]
    fn ranks_whose_tables_differ_meet_on_a_network_that_both_have() {
        let both: Table = &[(3, RoceV2, "::ffff:10.0.0.1"), (5, RoceV2, "fd00::1")];
        let v4: Table = &[(1, RoceV2, "fe80::2"), (7, RoceV2, "::ffff:10.0.0.2")];
        let v6: Table = &[(1, RoceV2, "fd00::3")];
        assert_eq!(route(both, v4), Ok(Some((3, "10.0.0.2".into()))));
        assert_eq!(route(v4, both), Ok(Some((7, "10.0.0.1".into()))));
        assert_eq!(route(both, v6), Ok(Some((5, "fd00::3".into()))));
        assert_eq!(route(v6, both), Ok(Some((1, "fd00::1".into()))));
        assert_eq!(
            route(v4, v6).unwrap_err(),
            "one port is on RoCE v2 over IPv4, and the other on RoCE v2 over IPv6"
        );
    }

    #[test]
    fn infiniband_needs_a_gid_between_subnets_and_on_virtual_ports() {
        let here: Table = &[(0, InfiniBand, "fe80::1")];
        assert_eq!(route(here, &[(0, InfiniBand, "fe80::2")]), Ok(None));
        assert_eq!(route(here, &[(0, InfiniBand, "fec0::2")]), Ok(Some((0, "fec0::2".into()))));

        let plain = choice_on(here);
        let mut virtual_port = choice_on(here);
        virtual_port.port.needs_gid = true;
        for [ours, theirs] in [[&plain, &virtual_port], [&virtual_port, &plain]] {
            let path = Offer::of(ours).path_to(&Offer::of(theirs), ours, &RdmaOptions::default());
            assert!(path.unwrap().route.is_some());
        }
    }

    fn path(ours: &Choice, theirs: &Choice) -> std::result::Result<Path, String> {
        Offer::of(ours).path_to(&Offer::of(theirs), ours, &RdmaOptions::default())
    }

    #[test]
    fn another_subnet_is_reached_by_the_flid_in_the_peers_gid() {
        let port = |own, routable| choice_on(&[(0, InfiniBand, own), (1, InfiniBand, routable)]);
        let here = port("fec0:0:0:1::a", "fec0:0:101:1::a");
        let near = path(&here, &port("fec0:0:0:1::b", "fec0:0:102:1::b")).unwrap();
        assert_eq!((near.lid, near.route), (7, None));
        let far = path(&here, &port("fec0:0:0:2::c", "fec0:0:201:2::c")).unwrap();
        let route = far.route.unwrap();
        assert_eq!((far.lid, route.own_gid_index), (0x201, 1));
        assert_eq!(route.peer_gid.to_string(), "fec0:0:201:2::c");
    }

    #[test]
    fn keys_that_cannot_talk_are_named() {
        let refusal = |keys: [u16; 2]| {
            let [ours, theirs] = keys.map(|value| {
                let mut choice = choice_on(&[(0, InfiniBand, "fe80::1")]);
                choice.pkey.value = value;
                choice
            });
            path(&ours, &theirs).err()
        };
        assert_eq!([[0x8001, 0x8001], [0x8001, 0x0001]].map(refusal), [None, None]);
        let expected = "the partition keys 0x8001 and 0xffff differ (see RANKWISE_RDMA_PKEY)";
        assert_eq!(refusal([0x8001, 0xffff]).unwrap(), expected);
        assert!(refusal([0x7fff, 0x7fff]).unwrap().contains("both lack full membership"));
    }
}
