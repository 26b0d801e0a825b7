//! Hosts made of namespaces. Each has its own network, name, processes and `/etc/hosts`, so ranks
//! on two of them can share no memory, and nothing reaches the machine's network. They end, with
//! all their processes, when they are dropped or the test dies.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use tempfile::TempDir;

use crate::support::{Running, command, finish};

pub(crate) struct Host {
    /// The namespaces' first process, which waits for its input to close.
    holder: Running,
    folder: TempDir,
}

impl Host {
    /// A host with loopback alone. As on Debian, its own name leads there.
    pub(crate) fn alone(name: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let names = format!("127.0.0.1 localhost\n127.0.1.1 {name}\n");
        fs::write(folder.path().join("hosts"), names).unwrap();
        let script = format!(
            "hostname {name}; ip link set lo up; mount --bind hosts /etc/hosts
             mkdir outer; mount --bind /proc outer; mount -t proc proc /proc
             echo ready; read _"
        );
        let mut unshare = command("unshare");
        unshare.args("--net --uts --ipc --mount --pid --fork --kill-child sh -ec".split(' '));
        unshare.arg(script).current_dir(&folder).stdin(Stdio::piped()).stderr(Stdio::inherit());
        let holder = Running::start(&mut unshare);
        assert_eq!(holder.lines(1), ["ready"]);
        Self { holder, folder }
    }

    /// `node1` at 10.77.0.1 and `node2` at 10.77.0.2, each on its `lan0`.
    pub(crate) fn pair() -> [Self; 2] {
        Self::pair_at(["10.77.0.1", "10.77.0.2"], "24")
    }

    /// Like most hosts, each also has networks that lead to no other: `docker0`, with the same
    /// address on both, and `dead0`, which swallows what is sent to the other's.
    pub(crate) fn pair_at(addresses: [&str; 2], prefix_and_flags: &str) -> [Self; 2] {
        let hosts = ["node1", "node2"].map(Self::alone);
        if !addresses[0].contains(':') {
            for (host, number) in hosts.iter().zip(1..) {
                host.run(&format!(
                    "ip link add docker0 type veth peer name dead0
                     ip address add 172.17.0.1/16 dev docker0; ip link set docker0 up
                     ip address add 10.66.0.{number}/24 dev dead0; ip link set dead0 up"
                ));
            }
        }
        hosts[0].wire_to(&hosts[1], "lan0");
        for (at, host) in hosts.iter().enumerate() {
            host.run(&format!(
                "ip address add {}/{prefix_and_flags} dev lan0; ip link set lan0 up
                 echo {} node{} >> hosts",
                addresses[at],
                addresses[1 - at],
                2 - at,
            ));
        }
        hosts
    }

    /// Gives both hosts an interface of this `name`, on the two ends of a wire.
    pub(crate) fn wire_to(&self, other: &Self, name: &str) {
        let other = other.namespace("net");
        self.run(&format!("ip link add {name} type veth peer name {name} netns outer/{other}"));
    }

    /// Gives it more addresses than a rank offers, so that a job's id is long.
    pub(crate) fn add_many_addresses(&self) {
        self.run("for n in $(seq 30); do ip address add fd99::$n/128 dev dead0 nodad; done");
    }

    /// A path that all hosts see.
    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// `env WORDS` on this host, in its folder.
    pub(crate) fn command(&self, words: &str) -> Command {
        let mut nsenter = command("nsenter");
        nsenter.arg(format!("--target={}", self.holder.pid()));
        nsenter.arg(format!("--pid=/proc/{}", self.namespace("pid_for_children")));
        nsenter.args(["--net", "--uts", "--ipc", "--mount", "--wd", "env"]);
        nsenter.args(words.split_whitespace()).env("TMPDIR", self.folder.path());
        // Within the harness's deadline, so that a rank that is stuck says why.
        nsenter.env("RANKWISE_TIMEOUT", "45");
        nsenter
    }

    #[track_caller]
    pub(crate) fn run(&self, script: &str) {
        finish(self.command("sh -ec").arg(script)).success();
    }

    /// The bytes that have left by this interface.
    pub(crate) fn sent_by(&self, interface: &str) -> u64 {
        let table = fs::read_to_string(format!("/proc/{}/net/dev", self.holder.pid())).unwrap();
        let row = table.lines().find_map(|it| it.trim().strip_prefix(interface)?.strip_prefix(':'));
        row.unwrap().split_whitespace().nth(8).unwrap().parse().unwrap()
    }

    /// A stand-in for `ssh`, by which a launcher here starts its daemon in `other`'s network.
    /// The daemon keeps this host's `/etc/hosts`.
    pub(crate) fn ssh_to(&self, other: &Self) -> String {
        let path = self.path("ssh");
        let [net, uts] = ["net", "uts"].map(|it| self.path("outer").join(other.namespace(it)));
        let script = format!(
            "#!/bin/sh\nwhile [ \"${{1#-}}\" != \"$1\" ]; do shift; done; shift\n\
             TMPDIR={:?} exec nsenter --net={net:?} --uts={uts:?} sh -c \"$*\"\n",
            other.folder.path()
        );
        // Written by another process: a fork of this one could hold it open, and so unrunnable.
        finish(command("sh").args(["-c", r#"printf %s "$1" > "$0""#]).arg(&path).arg(script))
            .success();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
        path.display().to_string()
    }

    fn namespace(&self, kind: &str) -> String {
        format!("{}/ns/{kind}", self.holder.pid())
    }
}
