//! Choices among made-up ports.

use super::GidKind::*;
use super::*;

pub(crate) type Table<'a> = &'a [(u8, GidKind, &'a str)];

const USUAL: Table = &[
    (0, RoceV1, "fe80::1"),
    (1, RoceV2, "fe80::1"),
    (2, RoceV1, "::ffff:10.0.0.1"),
    (3, RoceV2, "::ffff:10.0.0.1"),
];

const NATIVE: Table = &[(0, InfiniBand, "fe80::5")];

fn device(name: &str, numa_node: Option<usize>, table: Table) -> DeviceInfo {
    let gid = |&(index, kind, address): &(u8, GidKind, &str)| Gid {
        index,
        kind,
        address: address.parse().unwrap(),
        interface: None,
    };
    let native = table.iter().any(|entry| entry.1 == InfiniBand);
    let port = PortInfo {
        number: 1,
        active: true,
        link_layer: if native { LinkLayer::InfiniBand } else { LinkLayer::Ethernet },
        speed: 100_000,
        lid: 7,
        needs_gid: false,
        mtu: 4096,
        message_limit: 1 << 30,
        gids: table.iter().map(gid).collect(),
        pkeys: vec![PartitionKey::DEFAULT],
    };
    DeviceInfo { name: name.into(), numa_node, ports: vec![port], fault: None }
}

fn pick(
    devices: &[DeviceInfo],
    options: &RdmaOptions,
    numa_node: Option<usize>,
    turn: usize,
) -> Result<(Choice, String), String> {
    Ok(choose(candidates(devices, options)?.iter().collect(), options, numa_node, turn))
}

pub(crate) fn choice_on(table: Table) -> Choice {
    pick(&[device("nic", None, table)], &RdmaOptions::default(), None, 0).unwrap().0
}

fn indices(table: Table, gid_index: Option<u8>) -> Result<Vec<(Network, u8)>, String> {
    let options = RdmaOptions { gid_index, ..RdmaOptions::default() };
    let (choice, _) = pick(&[device("nic", None, table)], &options, None, 0)?;
    Ok(choice.addresses.iter().map(|(network, gid)| (*network, gid.index)).collect())
}

#[test]
fn link_local_entries_and_holes_are_passed_over() {
    assert_eq!(indices(USUAL, None).unwrap(), [(Network::RoceV2Ipv4, 3)]);
    let holes: Table = &[
        (1, RoceV2, "fe80::1"),
        (4, RoceV2, "::ffff:169.254.0.9"),
        (9, RoceV2, "2001:db8::1"),
        (17, RoceV2, "::ffff:10.0.0.2"),
        (40, RoceV2, "::ffff:10.0.0.3"),
    ];
    let expected = [(Network::RoceV2Ipv4, 17), (Network::RoceV2Ipv6, 9)];
    assert_eq!(indices(holes, None).unwrap(), expected);
}

#[test]
fn a_table_of_ipv6_alone_will_do() {
    let table: Table = &[(1, RoceV2, "fe80::1"), (2, RoceV1, "fd00::1"), (3, RoceV2, "fd00::1")];
    assert_eq!(indices(table, None).unwrap(), [(Network::RoceV2Ipv6, 3)]);
}

#[test]
fn only_a_set_index_takes_an_address_that_no_router_forwards() {
    let refusal = indices(&USUAL[..3], None).unwrap_err();
    assert!(refusal.starts_with("nic:1 has no routable RoCE v2 GID"), "{refusal}");
    assert_eq!(indices(USUAL, Some(0)).unwrap(), [(Network::RoceV1, 0)]);
    assert_eq!(indices(USUAL, Some(5)).unwrap_err(), "nic:1 has no GID at index 5");
}

#[test]
fn infiniband_goes_by_lid_and_comes_before_ethernet_of_its_speed() {
    let devices = [device("eth", None, USUAL), device("ib", None, NATIVE)];
    for turn in 0..2 {
        let (choice, reason) = pick(&devices, &RdmaOptions::default(), None, turn).unwrap();
        assert_eq!(choice.device, "ib");
        assert_eq!(reason, "the only working port; LID 7, as it is InfiniBand");
    }
}

#[test]
fn ranks_spread_over_the_nearest_ports() {
    let devices = [("d", 1), ("b", 0), ("c", 1), ("a", 0)]
        .map(|(name, node)| device(name, Some(node), USUAL));
    let turns = |node| -> String {
        let taken = |turn| pick(&devices, &RdmaOptions::default(), node, turn).unwrap();
        (0..5).map(|turn| taken(turn).0.device).collect()
    };
    assert_eq!([Some(0), Some(1), Some(2), None].map(turns), ["ababa", "cdcdc", "abcda", "abcda"]);
}

#[test]
fn backups_are_all_ports_of_the_same_kind_however_far() {
    let mut devices =
        Vec::from([("c", 1), ("b", 0), ("a", 1)].map(|it| device(it.0, Some(it.1), USUAL)));
    devices.push(device("v6", Some(0), &[(1, RoceV2, "fd00::1")]));
    let options = RdmaOptions::default();
    let (own, _) = pick(&devices, &options, Some(0), 0).unwrap();
    assert_eq!(rails(&candidates(&devices, &options).unwrap(), &own), ["b:1", "c:1", "a:1"]);
}

#[test]
fn a_refusal_says_what_is_wrong_with_each_port() {
    let mut devices = ["a", "b", "c"].map(|name| device(name, None, USUAL));
    devices[0].ports[0].active = false;
    devices[2].ports = Vec::new();
    devices[2].fault = Some("it is on fire".into());
    let named = |names: &[&str]| {
        let names = names.iter().map(|&name| name.into()).collect();
        let options = RdmaOptions { devices: names, ..RdmaOptions::default() };
        pick(&devices, &options, None, 0).map(|(choice, _)| choice.device)
    };
    let refusal = "a:1 is down; b:1 is not among a, b:2; c: it is on fire";
    assert_eq!(named(&["a", "b:2"]).unwrap_err(), refusal);
    assert_eq!(named(&["b:1"]).unwrap(), "b");
    let none = pick(&[], &RdmaOptions::default(), None, 0).unwrap_err();
    assert_eq!(none, "this host has no RDMA device");
}

#[test]
fn slower_ports_are_passed_over_whatever_their_kind_or_place() {
    let mut devices = [("a", USUAL), ("b", NATIVE), ("c", USUAL), ("d", USUAL)]
        .map(|(name, table)| device(name, Some(0), table));
    for fast in [0, 3] {
        devices[fast].ports[0].speed = 400_000;
        devices[fast].numa_node = Some(1);
    }
    let taken =
        [0, 1, 2].map(|turn| pick(&devices, &RdmaOptions::default(), Some(0), turn).unwrap());
    assert_eq!(taken.each_ref().map(|it| &it.0.device), ["a", "d", "a"]);
    assert!(
        taken[1].1.starts_with("turn 1 among 2 working ports of 400 Gbit/s;"),
        "{}",
        taken[1].1
    );
}

fn partitioned(name: &str, keys: &[(u16, u16)]) -> DeviceInfo {
    let mut device = device(name, None, NATIVE);
    device.ports[0].pkeys =
        keys.iter().map(|&(index, value)| PartitionKey { index, value }).collect();
    device
}

#[test]
fn the_key_is_the_first_with_full_membership_unless_one_is_asked_for() {
    let key = |keys, pkey_index| {
        let options = RdmaOptions { pkey_index, ..RdmaOptions::default() };
        pick(&[partitioned("ib", keys)], &options, None, 1).map(|(choice, _)| choice.pkey.index)
    };
    let tenant = &[(0, 0x7fff), (2, 0x8003), (3, 0x8001)][..];
    assert_eq!([None, Some(0), Some(3)].map(|index| key(tenant, index).unwrap()), [2, 0, 3]);
    assert_eq!(key(&[(1, 0x0005), (2, 0x0006)], None), Ok(1));
    assert_eq!(key(&[], None), Ok(0));
    let refusal =
        "ib:1 has no partition key at index 1, but only 0x7fff at 0, 0x8003 at 2, 0x8001 at 3";
    assert_eq!(key(tenant, Some(1)).unwrap_err(), refusal);
}

#[test]
fn alternatives_are_few_and_have_other_ports_before_other_keys() {
    let labels = |devices: &[DeviceInfo]| {
        let options = RdmaOptions::default();
        let all = candidates(devices, &options).unwrap();
        let (own, _) = choose(all.iter().collect(), &options, None, 1);
        Vec::from_iter(alternatives(&all, &own).into_iter().map(Choice::label))
    };
    let mut slow = device("a", None, USUAL);
    slow.ports[0].speed = 25_000;
    let devices = [slow, partitioned("b", &[(0, 0x7fff), (1, 0x8001)]), device("c", None, NATIVE)];
    let expected = [
        "c:1 (LID 7, partition key 0xffff)",
        "b:1 (LID 7, partition key 0x8001)",
        "a:1 (10.0.0.1)",
        "b:1 (LID 7, partition key 0x7fff)",
    ];
    assert_eq!(labels(&devices), expected);
    let virtual_ports = Vec::from_iter((0..100).map(|it| device(&format!("v{it}"), None, USUAL)));
    assert_eq!(labels(&virtual_ports).len(), MOST_ALTERNATIVES);
}
