//! Links between hosts with two rails, and with default settings unless a test says otherwise.

use std::path::Path;
use std::{array, fs};

use rankwise::{Communicator, Op};

use crate::hosts::Host;
use crate::rank::{self, as_rank, assert_failed, report};
use crate::retry::{add_rule, assert_done, hosts, start, work_until};
use crate::support::{RANKWISE, Running, finish, wait_until};

const RAILS: [&str; 2] = ["lan0", "lan1"];
const MIB: u64 = 1 << 20;

fn work_until_told() -> rankwise::Result<()> {
    work_until(|_| Path::new("enough").exists())
}

fn end<const N: usize>(hosts: &[Host; 2], ranks: [Running; N]) {
    hosts.iter().for_each(|host| fs::write(host.path("enough"), "").unwrap());
    assert_done(ranks);
}

/// What each rail carries from `host` while both together carry so many `bytes`.
fn shares(host: &Host, bytes: u64) -> [u64; 2] {
    let before = RAILS.map(|rail| host.sent_by(rail));
    let since = || array::from_fn(|rail| host.sent_by(RAILS[rail]) - before[rail]);
    wait_until(|| since().iter().sum::<u64>() >= bytes);
    since()
}

fn limit_rates(hosts: &[Host; 2], megabits: [u32; 2]) {
    for (rail, rate) in RAILS.iter().zip(megabits) {
        let limit = format!("tc qdisc add dev {rail} root tbf rate {rate}mbit burst 16k limit 4m");
        hosts.iter().for_each(|host| host.run(&limit));
    }
}

#[test]
#[ignore = "needs root, for network namespaces"]
fn unequal_rails_carry_bytes_by_their_rates() {
    as_rank(work_until_told);
    let hosts = hosts();
    // The first connection is on the slow one.
    limit_rates(&hosts, [50, 200]);
    let ranks: [_; 2] = start(&hosts, "");
    wait_until(|| {
        let [slow, fast] = shares(&hosts[0], 12 * MIB);
        (2 * slow..8 * slow).contains(&fast)
    });
    end(&hosts, ranks);
}

#[test]
#[ignore = "needs root, for network namespaces"]
fn a_rail_that_dies_in_mid_call_is_left_and_used_again_once_it_is_back() {
    as_rank(work_until_told);
    let hosts = hosts();
    limit_rates(&hosts, [400, 400]);
    let ranks: [_; 3] = start(&hosts, "RETRY_WAIT=0.5");
    for (dead, rail) in RAILS.iter().enumerate() {
        wait_until(|| shares(&hosts[0], 4 * MIB).iter().all(|&share| share > MIB));
        hosts[1].run(&format!("ip link set {rail} down"));
        // More than a second's worth, so that its connections count as broken.
        assert!(shares(&hosts[0], 64 * MIB)[dead] < MIB);
        hosts[1].run(&format!("ip link set {rail} up"));
    }
    end(&hosts, ranks);
}

#[test]
#[ignore = "needs root, for network namespaces"]
fn a_link_opens_though_its_rail_dies_in_the_last_round_trip() {
    as_rank(|| {
        let comm = Communicator::from_env()?;
        let peer = 1 - comm.rank();
        report("met");
        wait_until(|| Path::new("go").exists());
        let mut byte = [0_u8];
        comm.send_recv(&[7], peer, &mut byte, peer, 0)?;
        assert_eq!(byte, [7]);
        report("done");
        Ok(())
    });
    // The caller's last byte is lost, or the answer to it, or what follows that.
    let moments = [(false, "drop"), (true, "drop"), (true, "accept")];
    let jobs = [0, 1].map(|caller| {
        moments.map(|(is_at_caller, verdict)| {
            let hosts = hosts();
            let job = "SIZE=2 SECRET=sesame ROOT=10.77.0.1:29500 IFNAME=lan0,lan1";
            let ranks =
                [0, 1].map(|it| rank::start(hosts[it].command(""), &format!("RANK={it} {job}")));
            ranks.iter().for_each(|rank| while !rank.lines(1)[0].contains("met") {});
            let deaf = if is_at_caller { caller } else { 1 - caller };
            hosts[deaf].run("nft add set inet test dead '{ type ifname; size 1; flags dynamic; }'");
            add_rule(&hosts[deaf..=deaf], "iifname @dead drop");
            // Headers with time stamps, and one byte.
            let last_byte = r#"iifname "lan*" meta l4proto tcp meta length 53"#;
            add_rule(
                &hosts[deaf..=deaf],
                &format!("{last_byte} add @dead {{ iifname }} {verdict}"),
            );
            fs::write(hosts[caller].path("go"), "").unwrap();
            hosts[deaf].run("until nft list set inet test dead | grep -q lan; do sleep 0.05; done");
            fs::write(hosts[1 - caller].path("go"), "").unwrap();
            (ranks, hosts)
        })
    });
    for (ranks, _hosts) in jobs.into_iter().flatten() {
        assert_done(ranks);
    }
}

#[test]
#[ignore = "needs root, for network namespaces"]
fn calls_stay_right_where_one_packet_in_a_hundred_is_lost_and_one_rail_is_reset() {
    as_rank(work_until_told);
    let hosts = hosts();
    limit_rates(&hosts, [400, 400]);
    // Longer than TCP takes to get over a few losses, or both rails could count as broken at once.
    let ranks: [_; 2] = start(&hosts, "RETRY_WAIT=1");
    add_rule(&hosts, r#"iifname "lan*" numgen random mod 100 == 0 drop"#);
    add_rule(
        &hosts,
        "iifname lan1 meta length > 1000 numgen inc mod 97 == 96 reject with tcp reset",
    );
    // Enough for the rail to be dialled and reset again.
    for _ in 0..4 {
        shares(&hosts[0], 32 * MIB);
    }
    end(&hosts, ranks);
}

#[test]
#[ignore = "needs root, for network namespaces"]
fn an_operator_drains_a_rail_and_puts_it_back() {
    as_rank(|| {
        work_until(|comm| {
            if fs::remove_file("restore").is_ok() {
                let refusal = comm.drain_interface("lan7").unwrap_err().to_string();
                assert!(refusal.contains(r#"could not drain the interface "lan7""#), "{refusal}");
                comm.restore_interface("lan0").unwrap();
            }
            Path::new("enough").exists()
        })
    });
    let hosts = hosts();
    limit_rates(&hosts, [400, 400]);
    let ranks: [_; 2] = start(&hosts, "RETRY_WAIT=0.5");
    let drain = |words: &str| finish(&mut hosts[1].command(&format!("{RANKWISE} drain {words}")));
    let is_used = |expected| shares(&hosts[0], 4 * MIB).map(|share| share > MIB / 8) == expected;
    wait_until(|| is_used([true, true]));
    assert_failed(&drain("lan7"), "no such interface");
    assert!(drain("lan0").success()[0].ends_with("leaves lan0"));
    wait_until(|| is_used([false, true]));

    // The last way is kept.
    drain("lan1").success();
    assert!(shares(&hosts[0], 32 * MIB)[1] > 30 * MIB);
    fs::write(hosts[1].path("restore"), "").unwrap();
    wait_until(|| is_used([true, false]));
    drain("lan1 --undo").success();
    wait_until(|| is_used([true, true]));
    end(&hosts, ranks);
}

#[test]
#[ignore = "needs root, for network namespaces"]
fn a_capture_holds_neither_data_nor_control_unless_encryption_is_off() {
    const DATA: &[u8; 16] = b"a legible tensor";
    const REASON: &str = "a legible reason";
    as_rank(|| {
        let comm = Communicator::from_env()?;
        comm.all_reduce(&mut DATA.repeat(100_000), Op::Max)?;
        comm.send_recv(DATA, 1 - comm.rank(), &mut [0; 16], None, 0)?;
        if comm.rank() == 0 {
            comm.receive::<u8>(&mut [], 1, 1)?;
            comm.abort(REASON);
        } else {
            let error = comm.send::<u8>(&[], 0, 1).and_then(|()| comm.probe(1, 0)).unwrap_err();
            assert!(error.to_string().contains(REASON), "{error}");
        }
        report("done");
        Ok(())
    });
    for (setting, is_legible) in [("", false), ("ENCRYPTION=off", true)] {
        let hosts = Host::pair();
        let script = "exec tcpdump -i lan0 -Z root -B 32768 --immediate-mode -U -w capture 2>&1";
        let capture = Running::start(hosts[0].command("sh -c").arg(script));
        while !capture.lines(1)[0].contains("listening on") {}
        let job = format!("SIZE=2 SECRET=sesame ROOT=10.77.0.1:29500 {setting}");
        let ranks =
            [0, 1].map(|it| rank::start(hosts[it].command(""), &format!("RANK={it} {job}")));
        assert_done(ranks);
        let has = |bytes: &[u8]| {
            fs::read(hosts[0].path("capture")).unwrap().windows(bytes.len()).any(|it| it == bytes)
        };
        // Once this is in it, all before it is.
        hosts[1].run("bash -c 'echo the last packet > /dev/udp/10.77.0.1/9'");
        wait_until(|| has(b"the last packet"));
        assert_eq!([has(DATA), has(REASON.as_bytes())], [is_legible; 2], "{setting}");
        assert!(!has(b"RANKWISE_"), "the settings at start-up");
    }
}

#[test]
fn ranks_that_disagree_on_encryption_are_told_so() {
    as_rank(|| Communicator::from_env().map(drop));
    let job = format!("SIZE=2 ROOT=@rankwise-encryption-{}", std::process::id());
    let start = |(rank, setting)| {
        rank::start(crate::support::command("env"), &format!("{job} RANK={rank} {setting}"))
    };
    for finished in [(0, ""), (1, "ENCRYPTION=off")].map(start).map(Running::finish) {
        assert_failed(&finished, r#"RANKWISE_ENCRYPTION = "on" but rank 1 has "off""#);
    }
}
