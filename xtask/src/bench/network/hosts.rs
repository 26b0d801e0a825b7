//! Hosts that are network namespaces, and the links between them. No packet leaves them.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};
use xshell::{Cmd, Shell, cmd};

use super::Network;

pub(super) struct Hosts<'a> {
    shell: &'a Shell,
    /// The namespaces are this and a number from 1.
    pub(super) prefix: String,
    count: usize,
    /// Each ends when its input closes.
    switches: Vec<Child>,
}

pub(super) fn address(nic: usize, host: usize) -> String {
    format!("10.79.{nic}.{}", host + 1)
}

impl<'a> Hosts<'a> {
    /// Each has the interfaces `nic0`, `nic1`, …
    pub(super) fn new(shell: &'a Shell, network: &Network, long_link: &Path) -> Result<Self> {
        let prefix = format!("rankwise-bench-{}-", std::process::id());
        let mut hosts = Self { shell, prefix, count: 0, switches: Vec::new() };
        for host in 0..network.hosts {
            let name = hosts.name(host);
            cmd!(shell, "ip netns add {name}").quiet().run()?;
            hosts.count += 1;
            hosts.run(host, "ip link set lo up")?;
        }
        for (nic, &megabits) in network.megabits.iter().enumerate() {
            hosts.add_switch(nic, megabits, network, long_link)?;
        }
        if network.megabits.is_empty() {
            let other = hosts.name(1);
            hosts.run(0, &format!("ip link add nic0 type veth peer name nic0 netns {other}"))?;
        }
        for nic in 0..network.nics() {
            for host in 0..network.hosts {
                let address = address(nic, host);
                hosts.run(host, &format!("ip address add {address}/24 dev nic{nic}"))?;
                hosts.run(host, &format!("ip link set nic{nic} txqueuelen 5000 up"))?;
            }
        }
        Ok(hosts)
    }

    fn add_switch(
        &mut self,
        nic: usize,
        megabits: u32,
        network: &Network,
        program: &Path,
    ) -> Result<()> {
        let devices = Vec::from_iter((0..network.hosts).map(|host| format!("port{host}")));
        let mut command = Command::from(self.command(0).arg(program));
        command
            .args([megabits, network.round_trip_ms * 500].map(|it| it.to_string()))
            .args(&devices);
        self.switches.push(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?);
        let output =
            self.switches.last_mut().and_then(|it| it.stdout.take()).context("it is piped")?;
        ensure!(BufReader::new(output).lines().next().is_some(), "could not make TUN devices");
        for (host, device) in devices.iter().enumerate() {
            let name = self.name(host);
            self.run(0, &format!("ip link set {device} netns {name} name nic{nic}"))?;
        }
        Ok(())
    }

    fn name(&self, host: usize) -> String {
        format!("{}{}", self.prefix, host + 1)
    }

    /// `env` on `host`.
    pub(super) fn command(&self, host: usize) -> Cmd<'a> {
        let name = self.name(host);
        cmd!(self.shell, "ip netns exec {name} env").quiet()
    }

    fn run(&self, host: usize, words: &str) -> Result<()> {
        Ok(self.command(host).args(words.split(' ')).run()?)
    }
}

impl Drop for Hosts<'_> {
    fn drop(&mut self) {
        // Waiting closes the input first.
        self.switches.iter_mut().for_each(|switch| _ = switch.wait());
        for name in (0..self.count).map(|host| self.name(host)) {
            _ = cmd!(self.shell, "ip netns delete {name}").quiet().run();
        }
    }
}
