//! What works on this host, and why the rest doesn't.

use std::fs;

use rankwise_platform::{Access, Process, SharedFile, host};
use rankwise_transport::Options;

use crate::{Config, Nic};

/// The bit of `CAP_SYS_PTRACE` among a process's capabilities.
const MAY_TRACE: u64 = 1 << 19;

/// The state of one thing that rankwise can use.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Finding {
    /// What it is about, such as `RDMA`.
    pub topic: &'static str,
    /// What was seen to work, or why it doesn't and what follows.
    pub verdict: Result<String, String>,
    /// Further facts, a line each.
    pub details: Vec<String>,
}

impl Config {
    /// Tries shared memory, cross-process reads, RDMA and CUDA with these settings.
    /// It connects to nothing.
    pub fn diagnose(&self) -> Vec<Finding> {
        let finding = |topic, verdict, details| Finding { topic, verdict, details };
        vec![
            finding("shared memory", shared_memory(), Vec::new()),
            finding("cross-process reads", cross_process_reads(), Vec::new()),
            finding("RDMA", self.rdma(), [memlock()].into_iter().chain(devices()).collect()),
            finding("CUDA", cuda(), Vec::new()),
        ]
    }

    fn rdma(&self) -> Result<String, String> {
        let nic = Nic::open(&self.rdma_options(), 0).map_err(|why| why.to_string())?;
        nic.reserve(1, Options::default().slot_size).map_err(|why| why.to_string())?;
        Ok(format!("a host's first rank takes {nic}, on {}", nic.networks().join(" and ")))
    }
}

fn shared_memory() -> Result<String, String> {
    let size = Options::default().slot_size;
    let file = SharedFile::create(c"rankwise-doctor", size);
    let mapped = file.and_then(|file| file.commit(0..size).and(file.map(size, Access::Write)));
    mapped.map_err(|why| format!("memfd: {why}; set RANKWISE_TRANSPORT=tcp"))?;
    Ok("by memfd, so the size of /dev/shm doesn't matter".into())
}

fn cross_process_reads() -> Result<String, String> {
    let fallback = |why: String| format!("{why}, so large messages are copied twice");
    Process::try_reading_self().map_err(|why| fallback(format!("process_vm_readv: {why}")))?;
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let scope = read("/proc/sys/kernel/yama/ptrace_scope");
    let status = read("/proc/self/status");
    let capabilities = status.lines().find_map(|line| line.strip_prefix("CapEff:"));
    let capabilities = capabilities.and_then(|hex| u64::from_str_radix(hex.trim(), 16).ok());
    match (scope.trim(), capabilities.unwrap_or(0) & MAY_TRACE != 0) {
        ("" | "0", _) | ("1" | "2", true) => Ok("by process_vm_readv".into()),
        (scope, _) => Err(fallback(format!("kernel.yama.ptrace_scope is {scope}"))),
    }
}

fn memlock() -> String {
    match host::memlock_limit() {
        Ok(None) => "locked memory: unlimited".into(),
        Ok(Some(limit)) => format!("locked memory: at most {} KiB", limit >> 10),
        Err(why) => format!("locked memory: {why}"),
    }
}

#[cfg(not(feature = "rdma"))]
fn devices() -> Vec<String> {
    Vec::new()
}

#[cfg(feature = "rdma")]
fn devices() -> Vec<String> {
    let mut lines = Vec::new();
    for device in rankwise_platform::verbs::devices().unwrap_or_default() {
        let node = device.numa_node.map_or("unknown".into(), |node| node.to_string());
        let fault = device.fault.map_or(String::new(), |fault| format!(", {fault}"));
        lines.push(format!("{}: NUMA node {node}{fault}", device.name));
        for port in device.ports {
            let state = if port.active { "active" } else { "down" };
            lines.push(format!(
                "  port {}: {state}, {:?}, LID {}, MTU {}, messages of up to {} bytes",
                port.number, port.link_layer, port.lid, port.mtu, port.message_limit
            ));
            lines.push(format!("    speed: {} Gbit/s", f64::from(port.speed) / 1000.0));
            lines.extend(port.pkeys.iter().map(|key| {
                let membership = if key.is_full_member() { "full" } else { "limited" };
                format!("    partition key {}: {:#x}, {membership} member", key.index, key.value)
            }));
            lines.extend(port.gids.iter().map(|gid| {
                let interface =
                    gid.interface.as_ref().map_or(String::new(), |it| format!(", {it}"));
                let address = gid.address.to_canonical();
                format!("    GID {}: {address}, {:?}{interface}", gid.index, gid.kind)
            }));
        }
    }
    lines
}

#[cfg(not(feature = "cuda"))]
fn cuda() -> Result<String, String> {
    Err("this build lacks the cargo feature `cuda`".into())
}

#[cfg(feature = "cuda")]
fn cuda() -> Result<String, String> {
    let found = rankwise_gpu::Gpu::open(0).and_then(|_| rankwise_gpu::devices());
    let names = found.map_err(|why| why.to_string())?.into_iter().map(|gpu| gpu.to_string());
    Ok(names.collect::<Vec<_>>().join(", "))
}
