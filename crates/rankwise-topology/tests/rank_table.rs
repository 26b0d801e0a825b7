//! Rank tables, through the public API.

use std::net::IpAddr;

use expect_test::expect;
use rankwise_topology::{FileError, RankTable};
use serde_json::{Value, json};

/// Three servers in two pods, with interleaved ranks and each way to give an address.
fn servers() -> Value {
    json!({
        "version": "1.2", "status": "completed", "server_count": "3",
        "server_list": [
            {"server_id": "ash", "host_ip": "10.0.0.1", "device": [
                {"rank_id": "2", "device_id": "1", "host_port": "7001"},
                {"rank_id": "0", "device_id": "0", "device_port": "9000",
                 "device_ip": "10.1.0.1", "backup_device_ip": "fd00::1"},
            ]},
            {"server_id": "10.0.0.2", "device": [{"rank_id": "1", "device_id": "0"}]},
            {"server_id": "7", "device": [
                {"rank_id": "3", "device_id": "4", "device_ip": "10.1.0.3"},
            ]},
        ],
        "super_pod_list": [
            {"super_pod_id": "east", "server_list": [{"server_id": "7"}, {"server_id": "ash"}]},
            {"super_pod_id": "west", "server_list": [{"server_id": "10.0.0.2"}]},
        ],
    })
}

/// Two ranks a host and two hosts a pod, with the layers out of order.
fn layers(size: u32) -> Value {
    let rank = |rank: u32| {
        json!({"rank_id": rank, "local_id": rank % 2, "device_id": rank % 2, "level_list": [
            {"net_layer": 2, "net_instance_id": "all", "rank_addr_list": [
                {"addr_type": "IPV4", "addr": IpAddr::from(((10 << 24) + rank).to_be_bytes())},
            ]},
            {"net_layer": 0, "net_instance_id": format!("h{}", rank / 2), "rank_addr_list": [
                {"addr_type": "EID", "addr": "00000000000000000000000000000001"},
            ]},
            {"net_layer": 1, "net_instance_id": format!("p{}", rank / 4), "rank_addr_list": [
                {"addr_type": "IPV6", "addr": format!("fd00::{rank:x}")},
            ]},
        ]})
    };
    json!({"version": "2.0", "rank_count": size, "rank_list": Vec::from_iter((0..size).map(rank))})
}

fn parse(table: &Value) -> Result<RankTable, FileError> {
    RankTable::parse(table.to_string().as_bytes())
}

/// Sets the value at a JSON pointer. Null removes the key.
fn with(mut table: Value, pointer: &str, value: Value) -> Value {
    if value.is_null() {
        let (parent, key) = pointer.rsplit_once('/').unwrap();
        table.pointer_mut(parent).unwrap().as_object_mut().unwrap().remove(key).unwrap();
    } else {
        *table.pointer_mut(pointer).unwrap() = value;
    }
    table
}

/// The message for each fault, a line each. Positions in generated JSON say nothing.
fn messages(table: &Value, faults: &[(&str, Value)]) -> String {
    let message = |(pointer, value): &(&str, Value)| {
        let error = parse(&with(table.clone(), pointer, value.clone())).expect_err(pointer);
        format!("{}\n", error.to_string().split(" at line ").next().unwrap())
    };
    faults.iter().map(message).collect()
}

#[test]
fn servers_give_hosts_pods_and_addresses() {
    let table = parse(&servers()).unwrap();
    assert_eq!(table.topology().hosts(), [vec![0, 2], vec![1], vec![3]]);
    assert_eq!(table.topology().pods(), [vec![0, 2], vec![1]]);
    expect![[r#"
        rank table 1.2: 4 ranks on 3 hosts in 2 pods
        pod east: 2 hosts
          host ash: 2 ranks
            rank 0  tcp 10.0.0.1  device 0 at 10.1.0.1:9000 [fd00::1]:9000
            rank 2  tcp 10.0.0.1:7001  device 1
          host 7: 1 rank
            rank 3  tcp -  device 4 at 10.1.0.3
        pod west: 1 host
          host 10.0.0.2: 1 rank
            rank 1  tcp 10.0.0.2  device 0"#]]
    .assert_eq(&table.to_string());
}

#[test]
fn a_table_without_pods_is_one_pod() {
    let table = with(with(servers(), "/super_pod_list", Value::Null), "/version", json!(1.0));
    let table = parse(&table).unwrap();
    assert_eq!(table.topology().pods(), [vec![0, 1, 2]]);
    expect![[r#"
        rank table 1.0: 4 ranks on 3 hosts
        host ash: 2 ranks
          rank 0  tcp 10.0.0.1  device 0 at 10.1.0.1:9000 [fd00::1]:9000
          rank 2  tcp 10.0.0.1:7001  device 1
        host 10.0.0.2: 1 rank
          rank 1  tcp 10.0.0.2  device 0
        host 7: 1 rank
          rank 3  tcp -  device 4 at 10.1.0.3"#]]
    .assert_eq(&table.to_string());
}

#[test]
fn layers_give_hosts_pods_and_addresses() {
    expect![[r#"
        rank table 2.0: 5 ranks on 3 hosts in 2 pods
        pod p0: 2 hosts
          host h0: 2 ranks
            rank 0  tcp 10.0.0.0  device 0 at fd00:: 10.0.0.0
            rank 1  tcp 10.0.0.1  device 1 at fd00::1 10.0.0.1
          host h1: 2 ranks
            rank 2  tcp 10.0.0.2  device 0 at fd00::2 10.0.0.2
            rank 3  tcp 10.0.0.3  device 1 at fd00::3 10.0.0.3
        pod p1: 1 host
          host h2: 1 rank
            rank 4  tcp 10.0.0.4  device 0 at fd00::4 10.0.0.4"#]]
    .assert_eq(&parse(&layers(5)).unwrap().to_string());
}

#[test]
fn hosts_outside_the_pod_layer_are_pods_of_their_own() {
    let mut table = layers(6);
    for rank in 2..6 {
        table["rank_list"][rank]["level_list"].as_array_mut().unwrap().pop();
    }
    assert_eq!(parse(&table).unwrap().topology().pods(), [[0], [1], [2]]);
}

#[test]
fn placeholders_are_no_addresses() {
    for blank in ["\"\"", "null", "\"0.0.0.0\""] {
        let text = servers().to_string().replace("\"10.0.0.1\"", blank);
        assert_eq!(RankTable::parse(text.as_bytes()).unwrap().ranks()[0].address, None, "{blank}");
    }
}

#[test]
fn spelling_and_encoding_change_nothing() {
    let text = format!("{:#}", servers());
    let numbers = ["0", "1", "2", "3", "4", "7", "7001", "9000", "1.2"];
    let unquoted = numbers.iter().fold(text.clone(), |text, n| text.replace(&format!("{n:?}"), n));
    let version_first = with(servers(), "/version", Value::Null).to_string();
    let marked = format!("\u{feff}{text}");
    let variants: [Vec<u8>; _] = [
        unquoted.into(),
        version_first.replacen('{', r#"{"version": "1.2","#, 1).into(),
        text.replace('{', r#"{"note": [{"rank_id": null}],"#).into(),
        text.replace('\n', "\r\n").into(),
        marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        marked.into(),
    ];
    for variant in variants {
        assert_eq!(RankTable::parse(&variant).unwrap(), parse(&servers()).unwrap());
    }
}

#[test]
fn a_containers_address_comes_before_its_nodes() {
    let server = |rank: u32, container: &str| {
        json!({"server_id": "10.0.0.1", "host_ip": "10.0.0.1", "container_ip": container,
               "device": [{"rank_id": rank, "device_id": rank}]})
    };
    let servers = [server(0, "10.9.0.1"), server(1, "10.9.0.2"), server(2, "")];
    let table = json!({"version": "1.0", "status": "COMPLETED", "server_list": servers});
    let table = parse(&table).unwrap();
    let addresses = table.ranks().iter().map(|it| it.address.unwrap().to_string());
    assert_eq!(Vec::from_iter(addresses), ["10.9.0.1", "10.9.0.2", "10.0.0.1"]);
}

#[test]
fn an_accent_may_stand_apart_from_its_letter() {
    let named = |server: &str, member: &str| {
        let table = with(servers(), "/server_list/0/server_id", json!(server));
        parse(&with(table, "/super_pod_list/0/server_list/1/server_id", json!(member))).unwrap()
    };
    assert_eq!(named("fre\u{302}ne", "fr\u{ea}ne"), named("fr\u{ea}ne", "fr\u{ea}ne"));
}

#[test]
fn too_many_ranks_are_refused_before_the_rest_is_read() {
    let device = r#"{"rank_id":0,"device_id":0},"#;
    let server =
        format!(r#"{{"server_id":1,"device":[{}]}},"#, device.repeat(64).trim_matches(','));
    for (start, entry, count) in [
        (r#"{"server_list":[{"device":["#, device, 1 << 20),
        (r#"{"server_list":["#, &server, 1 << 14),
        (r#"{"super_pod_list":[{"server_list":["#, r#"{"server_id":1},"#, 1 << 20),
        (r#"{"rank_list":["#, r#"{"rank_id":0,"device_id":0,"level_list":[]},"#, 1 << 20),
    ] {
        // It is cut short too, which a reader that went on would say instead.
        let text = start.to_owned() + &entry.repeat(count + 1);
        let refusal = RankTable::parse(text.as_bytes()).unwrap_err().to_string();
        assert!(refusal.contains("a job has at most 1048576 ranks"), "{refusal}");
    }
}

#[test]
fn faults_among_servers_name_their_field() {
    let faults = [
        ("/version", json!("1.1")),
        ("/version", Value::Null),
        ("/version", json!("2.0")),
        ("/status", json!("initializing")),
        ("/status", Value::Null),
        ("/server_count", json!(4)),
        ("/server_list", json!([])),
        ("/server_list/1/server_id", json!("ash")),
        ("/server_list/1/server_id", json!("")),
        ("/server_list/1/device", json!([])),
        ("/server_list/1/device/0/rank_id", json!("2")),
        ("/server_list/2/device/0/rank_id", json!(u32::MAX)),
        ("/server_list/1/device/0/rank_id", json!(-1)),
        ("/server_list/1/device/0/rank_id", json!(1.5)),
        ("/server_list/1/device/0/rank_id", Value::Null),
        ("/server_list/0/host_ip", json!("10.0.0.256")),
        ("/server_list/0/device/1/device_ip", json!("ash")),
        ("/server_list/0/device/1/device_port", json!("65536")),
        ("/server_list/0/device/0/host_port", json!(0)),
        ("/super_pod_list/1/super_pod_id", json!("east")),
        ("/super_pod_list/1/server_list/0/server_id", json!("elm")),
        ("/super_pod_list/1/server_list/0/server_id", json!("ash")),
        ("/super_pod_list/1/server_list", json!([])),
    ];
    expect![[r#"
        version: is "1.1"; expected 1.0, 1.2 or 2.0
        version: is missing; expected 1.0, 1.2 or 2.0
        rank_list: is missing, and this version lists its ranks there
        status: is "initializing", not "completed"; wait for the finished table
        status: is missing; expected "completed"
        server_count: is 4, but server_list has 3
        server_list: is empty
        server_list[1].server_id: "ash" is also at server_list[0]
        server_list[1].server_id: invalid value: string "", expected text of 1 to 255 bytes
        server_list[1].device: is empty
        server_list[1].device[0].rank_id: rank 2 is also at server_list[0].device[0]
        server_list[2].device[0].rank_id: is 4294967295, but rank 3 is missing; ranks run 0 to 3
        server_list[1].device[0].rank_id: invalid value: integer `-1`, expected a whole number from 0 to 4294967295
        server_list[1].device[0].rank_id: invalid value: floating point `1.5`, expected a whole number from 0 to 4294967295
        server_list[1].device[0]: missing field `rank_id`
        server_list[0].host_ip: invalid value: string "10.0.0.256", expected an IPv4 or IPv6 address
        server_list[0].device[1].device_ip: invalid value: string "ash", expected an IPv4 or IPv6 address
        server_list[0].device[1].device_port: invalid value: string "65536", expected a port from 1 to 65535
        server_list[0].device[0].host_port: invalid value: integer `0`, expected a port from 1 to 65535
        super_pod_list[1].super_pod_id: "east" is also at super_pod_list[0]
        super_pod_list[1].server_list[0].server_id: "elm" is not in server_list
        super_pod_list[1].server_list[0].server_id: "ash" is already in pod "east"
        server_list[1].server_id: "10.0.0.2" is in no pod of super_pod_list
    "#]].assert_eq(&messages(&servers(), &faults));
}

#[test]
fn faults_among_layers_name_their_field() {
    let faults = [
        ("/rank_count", json!("2")),
        ("/rank_list/2/rank_id", json!(0)),
        ("/rank_list/0/rank_id", json!(3)),
        ("/rank_list/1/level_list/1/net_layer", json!(3)),
        ("/rank_list/1/level_list/2/net_layer", json!(0)),
        ("/rank_list/1/level_list/2/net_instance_id", json!("p9")),
        ("/rank_list/1/level_list/0/rank_addr_list/0/addr", json!("fd00::1")),
        ("/rank_list/1/level_list/0/rank_addr_list/0/addr_type", json!("MAC")),
    ];
    expect![[r#"
        rank_count: is 2, but rank_list has 3
        rank_list[2].rank_id: rank 0 is also at rank_list[0]
        rank_list[1].rank_id: is 1, but rank 0 is missing; ranks run 0 to 2
        rank_list[1].level_list: has no net_layer 0, which names the host
        rank_list[1].level_list[2].net_layer: layer 0 is listed twice
        rank_list[1].level_list: puts host "h0" in pod "p9", but rank_list[0] in pod "p0"
        rank_list[1].level_list[0].rank_addr_list[0].addr: "fd00::1" is no IPV4 address
        rank_list[1].level_list[0].rank_addr_list[0].addr_type: is "MAC"; expected IPV4, IPV6 or EID
    "#]]
    .assert_eq(&messages(&layers(3), &faults));
}

#[test]
fn the_header_is_blamed_before_what_it_explains() {
    let unfinished = json!({"server_list": [{}], "status": "initializing"});
    assert_eq!(parse(&unfinished).unwrap_err().field(), Some("status"));
    let foreign = json!({"rank_list": "elsewhere", "version": "3.0"});
    assert_eq!(parse(&foreign).unwrap_err().field(), Some("version"));
}

#[test]
fn every_truncation_is_called_one() {
    let text = servers().to_string();
    let error = |length| RankTable::parse(&text.as_bytes()[..length]).unwrap_err();
    assert_eq!(error(0).to_string(), "the file is empty");
    for length in 1..text.len() {
        assert!(error(length).to_string().contains("cut short"), "{}", error(length));
    }
    assert_eq!(
        error(text.find("7001").unwrap()).field(),
        Some("server_list[0].device[0].host_port")
    );
}

#[test]
fn damaged_text_is_refused() {
    let text = servers().to_string();
    let error = |bytes: &[u8]| RankTable::parse(bytes).unwrap_err().to_string();
    assert!(error(text.repeat(2).as_bytes()).contains("trailing characters"));
    assert!(error(b"{\"version\": \"\xff\"}").contains("not valid UTF-8"));
    let twice = text.replace(r#""rank_id":"1""#, r#""rank_id":"1","rank_id":"0""#);
    assert!(error(twice.as_bytes()).starts_with("server_list[1].device[0]: duplicate field"));
}

#[test]
fn text_from_the_file_is_escaped_and_bounded() {
    let text = servers().to_string().replace("ash", r"a\u001b[2J\nb").replace("east", r"e\u0007t");
    let report = RankTable::parse(text.as_bytes()).unwrap().to_string();
    assert!(report.contains(r"host a\u{1b}[2J\nb:") && report.contains(r"pod e\u{7}t:"));

    let long = with(servers(), "/server_list/0/server_id", json!("é".repeat(100_000)));
    let message = parse(&long).unwrap_err().to_string();
    assert!(message.len() < 1000 && message.contains("1 to 255 bytes"), "{message}");
}

#[test]
fn errors_name_the_file() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("ranks.json");
    assert_eq!(RankTable::read(&path).unwrap_err().io_kind(), Some(std::io::ErrorKind::NotFound));

    std::fs::write(&path, with(servers(), "/server_count", json!(2)).to_string()).unwrap();
    let expected = format!("{}: server_count: is 2, but server_list has 3", path.display());
    assert_eq!(RankTable::read(&path).unwrap_err().to_string(), expected);
}

#[test]
fn huge_and_endless_files_are_refused() {
    let sparse = tempfile::NamedTempFile::new().unwrap();
    sparse.as_file().set_len(1 << 40).unwrap();
    for path in [sparse.path(), "/dev/zero".as_ref()] {
        let expected = format!("{}: larger than the limit of 128 MiB", path.display());
        assert_eq!(RankTable::read(path).unwrap_err().to_string(), expected);
    }
}

#[test]
fn an_indented_table_of_65536_ranks_fits() {
    let text = format!("{:#}", layers(65_536));
    let table = RankTable::parse(text.as_bytes()).unwrap();
    assert_eq!(table.topology().pods().len(), 16_384);
    assert_eq!(table.ranks()[65_535].address, Some([10, 0, 255, 255].into()));
}
