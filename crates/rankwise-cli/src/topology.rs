//! `rankwise topology`. It reads files and asks the kernel, and connects to nothing.

use std::collections::BTreeMap;
use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use nix::ifaddrs::getifaddrs;
use nix::net::if_::InterfaceFlags;
use nix::sys::sysinfo::sysinfo;
use nix::sys::utsname::uname;
use rankwise::topology::RankTable;

use crate::launch::cores;
use crate::output::{self, runs};

/// Checks and shows a rank table, or else shows this host
#[derive(clap::Args)]
pub(crate) struct Args {
    /// A rank table in HCCL's JSON format 1.0, 1.2 or 2.0
    rank_table: Option<PathBuf>,
}

impl Args {
    pub(crate) fn execute(self) -> Result<ExitCode> {
        match self.rank_table {
            Some(path) => output::print(RankTable::read(path)?)?,
            None => output::print(this_host()?.join("\n"))?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn this_host() -> Result<Vec<String>> {
    let names = uname()?;
    let allowed = cores::allowed()?;
    let kernel = [names.sysname(), names.release(), names.machine()].map(|it| it.to_string_lossy());
    let mut lines = vec![
        format!("host {}", names.nodename().display()),
        format!("kernel: {}", kernel.join(" ")),
        format!("allowed cores: {} ({})", allowed.len(), runs(&allowed)),
        format!("memory: {}", gibibytes(sysinfo()?.ram_total())),
    ];
    lines.extend(numa_nodes());
    lines.extend(interfaces().context("can't list the network interfaces")?);
    Ok(lines)
}

fn numa_nodes() -> Vec<String> {
    let describe = |entry: fs::DirEntry| {
        let number: usize = entry.file_name().to_str()?.strip_prefix("node")?.parse().ok()?;
        let cores = attribute(entry.path().join("cpulist")).unwrap_or_else(|| "none".into());
        let memory = attribute(entry.path().join("meminfo"))?;
        let kib: u64 = memory.split_once("MemTotal:")?.1.split_whitespace().next()?.parse().ok()?;
        Some((number, format!("NUMA node {number}: cores {cores}, {}", gibibytes(kib << 10))))
    };
    let entries = fs::read_dir("/sys/devices/system/node").into_iter().flatten().flatten();
    let nodes: BTreeMap<_, _> = entries.filter_map(describe).collect();
    if nodes.is_empty() {
        return vec!["NUMA nodes: the kernel shows none".into()];
    }
    nodes.into_values().collect()
}

fn interfaces() -> Result<Vec<String>> {
    let mut facts = BTreeMap::new();
    // An interface comes once for each address.
    for entry in getifaddrs()? {
        let name = entry.interface_name;
        let facts = facts.entry(name).or_insert_with_key(|name| link(name, entry.flags));
        if let Some(address) = entry.address {
            let v4 = address.as_sockaddr_in().map(|it| IpAddr::from(it.ip()));
            let v6 = address.as_sockaddr_in6().map(|it| IpAddr::from(it.ip()));
            facts.extend(v4.or(v6).map(|ip| ip.to_string()));
        }
    }
    Ok(facts
        .iter()
        .map(|(name, facts)| format!("interface {name}: {}", facts.join(", ")))
        .collect())
}

/// What is known of an interface besides its addresses.
fn link(name: &str, flags: InterfaceFlags) -> Vec<String> {
    // What the kernel doesn't know is missing or −1.
    let folder = Path::new("/sys/class/net").join(name);
    let number = |file| attribute(folder.join(file))?.parse::<u32>().ok();
    let state = if flags.contains(InterfaceFlags::IFF_RUNNING) { "up" } else { "down" };
    let facts = [
        Some(state.into()),
        number("speed").map(|speed| format!("{speed} Mb/s")),
        number("mtu").map(|mtu| format!("MTU {mtu}")),
        number("device/numa_node").map(|node| format!("NUMA node {node}")),
    ];
    facts.into_iter().flatten().collect()
}

/// A file of sysfs, which a container may hide.
fn attribute(path: PathBuf) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().to_owned()).filter(|text| !text.is_empty())
}

fn gibibytes(bytes: u64) -> String {
    format!("{:.1} GiB", bytes as f64 / f64::from(1 << 30))
}
