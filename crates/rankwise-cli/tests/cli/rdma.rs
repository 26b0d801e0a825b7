//! The command on a host that has an RDMA device.

use crate::support::{Finished, RANKWISE, command, finish, rankwise, wait_until};

const PASSED: &str = "# Out of bounds values : 0 OK";

/// Runs a benchmark in which rank 1 alone starts behind `prefix`.
fn bench_with_odd_rank(prefix: &str, transport: &str) -> Finished {
    let script = format!(
        r#"[ $RANKWISE_RANK = 1 ] && set -- {prefix} "$@"
           exec "$@" bench all_reduce -e 1k -f 8 --transport {transport}"#
    );
    let mut run = command(RANKWISE);
    finish(run.args(["run", "--hosts", "1,2", "--", "sh", "-c", &script, "sh", RANKWISE]))
}

fn with_little_locked_memory() -> &'static str {
    // Root isn't held to the limit while it has this capability.
    if nix::unistd::geteuid().is_root() {
        "prlimit --memlock=65536 setpriv --bounding-set=-ipc_lock"
    } else {
        "prlimit --memlock=65536"
    }
}

#[test]
#[ignore = "needs an RDMA device: cargo xtask rxe"]
fn bench_prints_its_table_and_logs_each_ranks_choice() {
    let mut bench = rankwise("bench all_reduce --ranks 2 --transport rdma -e 1M -f 8 -n 2 -w 1");
    let Finished { code, stdout, stderr } = finish(bench.env("RANKWISE_LOG", "info"));
    assert_eq!(code, Some(0), "{stderr:#?}");
    assert!(stdout.contains(&PASSED.into()), "{stdout:#?}");
    assert_eq!(stderr.iter().filter(|line| line.contains("RDMA goes over ")).count(), 2);
}

#[test]
#[ignore = "needs an RDMA device: cargo xtask rxe"]
fn auto_falls_back_on_all_ranks_with_one_warning() {
    let causes = [
        ("env RANKWISE_RDMA_DEVICE=nonesuch", "is not among nonesuch"),
        ("env RANKWISE_RDMA_PKEY=60000", "has no partition key at index 60000, but only 0x"),
        (with_little_locked_memory(), "the limit for the whole process is 64 KiB"),
    ];
    for (prefix, cause) in causes {
        let Finished { code, stdout, stderr } = bench_with_odd_rank(prefix, "auto");
        assert!(code == Some(0) && stdout.contains(&PASSED.into()), "{stdout:#?} {stderr:#?}");
        let [warning] = &stderr[..] else { panic!("{stderr:#?}") };
        assert!(
            warning.contains("all ranks use TCP between hosts, since on rank 1, "),
            "{warning}"
        );
        assert!(warning.contains(cause), "{warning}");
    }
}

#[test]
#[ignore = "needs an RDMA device: cargo xtask rxe"]
fn rdma_fails_with_the_limit_the_need_and_the_remedy() {
    let Finished { code, stderr, .. } = bench_with_odd_rank(with_little_locked_memory(), "rdma");
    let expected = "rankwise: RANKWISE_TRANSPORT: it is rdma, but on rank 1, RDMA needs to lock \
                    2720 KiB of memory, but the limit for the whole process is 64 KiB; raise it \
                    with `ulimit -l unlimited`";
    assert!(code == Some(1) && stderr.iter().any(|line| line.starts_with(expected)), "{stderr:#?}");
}

#[test]
#[ignore = "needs the virtual machine: cargo xtask rxe"]
fn in_the_vm_doctor_lists_devices_ports_and_gids() {
    let lines = finish(&mut rankwise("doctor")).success();
    for expected in [
        "RDMA: yes; a host's first rank takes rxe0:1, on RoCE v2 over IPv4",
        "  locked memory: unlimited",
        "  rxe1: NUMA node unknown",
        "    port 1: active, Ethernet, LID 0, MTU 4096, messages of up to 8388608 bytes",
        "      speed: 10 Gbit/s",
        "      partition key 0: 0xffff, full member",
        "      GID 1: 10.7.0.2, RoceV2, wire1",
    ] {
        assert!(lines.contains(&expected.into()), "{expected:?} is not in {lines:#?}");
    }
}

#[test]
#[ignore = "needs the virtual machine: cargo xtask rxe"]
fn in_the_vm_the_settings_reach_the_queue_pair() {
    let mut bench = rankwise("bench barrier --transport rdma -n 2");
    let settings = [
        ("DEVICE", "rxe1:1"),
        ("GID_INDEX", "1"),
        ("TIMEOUT", "17"),
        ("RETRIES", "5"),
        ("TRAFFIC_CLASS", "96"),
        ("SERVICE_LEVEL", "3"),
    ];
    bench.envs(settings.map(|(name, value)| (format!("RANKWISE_RDMA_{name}"), value)));
    let Finished { code, stderr, .. } = finish(bench.env("RANKWISE_LOG", "debug"));
    let log = stderr.join("\n");
    assert_eq!(code, Some(0), "{log}");
    for expected in [
        "RDMA goes over rxe1:1: the only working port; GID 1, 10.7.0.2, as was asked",
        "peer_gid: ::ffff:10.7.0.2, traffic_class: 96",
        "timeout: 17, retries: 5, service_level: 3",
    ] {
        assert!(log.contains(expected), "{expected:?} is not in {log}");
    }
}

#[test]
#[ignore = "needs an RDMA device: cargo xtask rxe"]
fn buffers_leave_room_for_the_links_that_open_later() {
    // It holds a rank's slabs and both its buffers, but not its links besides.
    let limited = with_little_locked_memory().replace("65536", "5505024");
    let bench = "bench all_reduce --transport rdma --buffers shared -b 1536k -e 1536k -n 1 -w 0";
    let mut shell = command("sh");
    let Finished { code, stdout, stderr } =
        finish(shell.args(["-c", &format!(r#"exec {limited} "$0" {bench}"#), RANKWISE]));
    assert!(code == Some(0) && stdout.contains(&PASSED.into()), "{stdout:#?} {stderr:#?}");
    assert_eq!(stderr.iter().filter(|line| line.contains("isn't zero-copy")).count(), 2);
}

/// Runs an `ip` command, and another on drop.
struct Rewiring(&'static str);

impl Rewiring {
    fn new(change: &str, undo: &'static str) -> Self {
        assert!(std::env::var_os("RANKWISE_TESTS_IN_VM").is_some(), "it would change a real link");
        finish(command("/sbin/ip").args(change.split(' '))).success();
        Self(undo)
    }
}

impl Drop for Rewiring {
    fn drop(&mut self) {
        finish(command("/sbin/ip").args(self.0.split(' '))).success();
    }
}

#[test]
#[ignore = "needs the virtual machine: cargo xtask rxe"]
fn in_the_vm_ports_that_cannot_reach_each_other_are_named_with_the_setting() {
    let astray = "neighbour replace 10.7.0.2 dev wire0 lladdr 02:00:00:00:00:01 nud permanent";
    let _lossy = Rewiring::new(astray, "neighbour delete 10.7.0.2 dev wire0");
    let bench = |transport: &str| {
        let script =
            r#"RANKWISE_RDMA_DEVICE=rxe$RANKWISE_RANK exec "$0" bench all_reduce -e 1k -f 8"#;
        let mut run = command(RANKWISE);
        run.env("RANKWISE_TRANSPORT", transport);
        finish(run.args(["run", "--hosts", "1,1", "--", "sh", "-c", script, RANKWISE]))
    };
    let names_all = |line: &String| {
        let ports = "rxe0:1 (10.7.0.1) of rank 0 can't reach rxe1:1 (10.7.0.2) of rank 1: ";
        [ports, "timed out", "RANKWISE_RDMA_DEVICE"].iter().all(|part| line.contains(part))
    };
    let Finished { code, stdout, stderr } = bench("auto");
    assert!(code == Some(0) && stdout.contains(&PASSED.into()), "{stdout:#?} {stderr:#?}");
    let [warning] = &stderr[..] else { panic!("{stderr:#?}") };
    assert!(warning.contains("all ranks use TCP between hosts") && names_all(warning), "{warning}");
    let Finished { code, stderr, .. } = bench("rdma");
    assert!(code == Some(1) && stderr.iter().any(names_all), "{stderr:#?}");
}

#[test]
#[ignore = "needs the virtual machine: cargo xtask rxe"]
fn in_the_vm_an_address_that_ends_in_zeros_is_used() {
    let _address = Rewiring::new(
        "address add fd00:1::/127 dev wire0 nodad",
        "address delete fd00:1::/127 dev wire0",
    );
    let expected = "RDMA: yes; a host's first rank takes rxe0:1, on RoCE v2 over IPv4 and RoCE v2 \
                    over IPv6";
    wait_until(|| finish(&mut rankwise("doctor")).success().contains(&expected.into()));
}
