//! Hosts made of namespaces, each joined to each by two rails of veth. No packet leaves them.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};

pub(crate) const COUNT: usize = 3;
/// An interface is one of these and the host that it leads to.
pub(crate) const RAILS: [&str; 2] = ["to-a", "to-b"];

/// Each host's first process, which ends when its input closes.
pub(crate) struct Hosts(Vec<Child>);

pub(crate) fn address(host: usize) -> String {
    format!("10.78.0.{}", host + 1)
}

impl Hosts {
    pub(crate) fn new() -> Result<Self> {
        let hosts = Self((0..COUNT).map(hold_namespaces).collect::<Result<_>>()?);
        let pairs = || (0..COUNT).flat_map(|a| (0..COUNT).map(move |b| (a, b)));
        for (a, b) in pairs().filter(|(a, b)| a < b) {
            let other = hosts.0[b].id();
            for (rail, name) in RAILS.iter().enumerate() {
                hosts.run(
                    a,
                    &format!("ip link add {name}{b} type veth peer name {name}{a} netns {other}"),
                )?;
                for (host, peer) in [(a, b), (b, a)] {
                    let address = format!("10.8{rail}.{}.{}/24", a * COUNT + b, host + 1);
                    let device = format!("{name}{peer}");
                    hosts.run(
                        host,
                        &format!("ip address add {address} dev {device}; ip link set {device} up"),
                    )?;
                }
            }
        }
        for (a, b) in pairs().filter(|(a, b)| a != b) {
            let own = address(a);
            let other = address(b);
            hosts.run(a, &format!("ip route add {other} dev to-a{b} src {own}"))?;
        }
        Ok(hosts)
    }

    /// `program` on `host`, with the same process ID as the command.
    pub(crate) fn command(&self, host: usize, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut nsenter = Command::new("nsenter");
        nsenter.arg(format!("--target={}", self.0[host].id())).args(["--net", "--mount"]);
        nsenter.arg(program).env("TMPDIR", "/dev/shm");
        nsenter
    }

    /// Has nftables give this verdict on the TCP packets between `host` and the others.
    pub(crate) fn filter(&self, host: usize, verdict: &str) -> Result<()> {
        self.filter_on(host, "to", verdict)
    }

    /// The same on the interfaces whose names start with `prefix`.
    pub(crate) fn filter_on(&self, host: usize, prefix: &str, verdict: &str) -> Result<()> {
        let chain = |hook: &str, way: &str| {
            let rule = format!("{way}ifname \"{prefix}*\" meta l4proto tcp {verdict}");
            format!("chain {hook} {{ type filter hook {hook} priority 0; {rule}; }}")
        };
        let input = chain("input", "i");
        let output = chain("output", "o");
        self.run(host, &format!("nft 'table inet chaos {{ {input}; {output}; }}'"))
    }

    pub(crate) fn heal(&self, host: usize) -> Result<()> {
        self.run(host, "nft delete table inet chaos")
    }

    /// The files and the named sockets that the hosts have.
    pub(crate) fn leftovers(&self) -> Result<Vec<String>> {
        let mut found = Vec::new();
        for holder in self.0.iter().map(Child::id) {
            for entry in fs::read_dir(format!("/proc/{holder}/root/dev/shm"))? {
                found.push(entry?.path().display().to_string());
            }
            let sockets = fs::read_to_string(format!("/proc/{holder}/net/unix"))?;
            found.extend(sockets.lines().filter(|it| it.contains(" @")).map(String::from));
        }
        Ok(found)
    }

    fn run(&self, host: usize, script: &str) -> Result<()> {
        let status = self.command(host, "sh").args(["-ec", script]).status()?;
        ensure!(status.success(), "`{script}` failed");
        Ok(())
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        // Waiting closes the input first.
        self.0.iter_mut().for_each(|holder| _ = holder.wait());
    }
}

fn hold_namespaces(host: usize) -> Result<Child> {
    let script = format!(
        "ip link set lo up; ip address add {}/32 dev lo; mount -t tmpfs tmpfs /dev/shm
         echo ready; read _",
        address(host)
    );
    let mut unshare = Command::new("unshare");
    unshare.args(["--net", "--mount", "sh", "-ec", &script]);
    let mut holder =
        unshare.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().context("run unshare")?;
    let said = holder.stdout.take().and_then(|it| BufReader::new(it).lines().next()).transpose()?;
    ensure!(said.as_deref() == Some("ready"), "could not make a host; that takes root");
    Ok(holder)
}
