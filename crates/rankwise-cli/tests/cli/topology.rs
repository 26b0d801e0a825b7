//! `rankwise topology`.

use std::fs;

use tempfile::NamedTempFile;

use crate::support::{Finished, finish, rankwise};

fn table_with_ranks([first, second]: [usize; 2]) -> Finished {
    let server = |id, rank| {
        format!(r#"{{"server_id": "{id}", "device": [{{"rank_id": {rank}, "device_id": 0}}]}}"#)
    };
    let servers = [server("a", first), server("b", second)].join(",");
    let table = format!(
        r#"{{"version": "1.0", "status": "completed", "server_count": 2, "server_list": [{servers}]}}"#
    );
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, table).unwrap();
    finish(rankwise("topology").arg(file.path()))
}

#[test]
fn a_table_is_checked_and_shown() {
    let lines = table_with_ranks([1, 0]).success();
    assert_eq!(lines[..2], ["rank table 1.0: 2 ranks on 2 hosts", "host b: 1 rank"]);
    table_with_ranks([0, 0]).assert_refused("rank_id");
    finish(&mut rankwise("topology no-such-table.json")).assert_refused("no-such-table.json");
}

#[test]
fn this_host_is_shown_as_the_kernel_has_it() {
    let lines = finish(&mut rankwise("topology")).success();
    let line = |start| lines.iter().find(|it| it.starts_with(start)).expect(start);
    let read = |path| fs::read_to_string(path).unwrap();
    assert_eq!(lines[0], format!("host {}", read("/proc/sys/kernel/hostname").trim()));
    assert!(line("kernel: ").contains(read("/proc/sys/kernel/osrelease").trim()));
    assert!(line("interface lo: up").contains("127.0.0.1"));

    let status = read("/proc/self/status");
    let allowed = status.lines().find_map(|it| it.strip_prefix("Cpus_allowed_list:")).unwrap();
    assert!(line("allowed cores: ").ends_with(&format!("({})", allowed.trim())));
}
