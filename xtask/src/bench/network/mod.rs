//! The race between hosts, on links of given rates and delays.

mod hosts;

use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use xshell::Cmd;

use self::hosts::{Hosts, address};
use super::JOB_LIMIT;
use super::cases::Program;
use super::programs::Programs;
use super::size::Size;
use crate::conda::{Conda, OPEN_MPI, PYTORCH};
use crate::setup;
use crate::workspace::Workspace;

pub(super) const SIZES: [Size; 2] = [Size(1 << 20), Size(32 << 20)];
const ALL_REDUCE: &str = "all_reduce";
const PING_PONG: &str = "ping_pong";

struct Network {
    /// The rate of each host's NICs. Without any, two hosts have a veth pair and processors set the pace.
    megabits: &'static [u32],
    round_trip_ms: u32,
    hosts: usize,
    ranks_per_host: usize,
    workload: &'static str,
}

const USUAL: Network = Network {
    megabits: &[2000],
    round_trip_ms: 0,
    hosts: 2,
    ranks_per_host: 1,
    workload: ALL_REDUCE,
};

const NETWORKS: [Network; 11] = [
    USUAL,
    Network { round_trip_ms: 2, ..USUAL },
    Network { round_trip_ms: 20, ..USUAL },
    Network { megabits: &[1000, 1000], ..USUAL },
    Network { megabits: &[100, 1900], ..USUAL },
    Network { megabits: &[1000], round_trip_ms: 1, ranks_per_host: 2, ..USUAL },
    Network { megabits: &[1000], round_trip_ms: 2, hosts: 3, ..USUAL },
    Network { megabits: &[1000], round_trip_ms: 2, hosts: 4, ..USUAL },
    Network { round_trip_ms: 20, workload: PING_PONG, ..USUAL },
    Network { megabits: &[1000, 1000], workload: PING_PONG, ..USUAL },
    Network { megabits: &[], ..USUAL },
];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Contender {
    Rankwise,
    Unencrypted,
    AsBf16,
    OpenMpi,
    Gloo,
}

impl Network {
    fn nics(&self) -> usize {
        self.megabits.len().max(1)
    }

    fn ranks(&self) -> usize {
        self.hosts * self.ranks_per_host
    }

    /// The milliseconds that the bytes need on the wire, with the least delay that they can meet.
    fn limit(&self, size: Size) -> Option<f64> {
        let megabits: u32 = self.megabits.iter().sum();
        let once = size.0 as f64 * 8.0 / f64::from(megabits) / 1e3;
        let delay = f64::from(self.round_trip_ms) / 2.0;
        (megabits > 0).then(|| match self.workload {
            PING_PONG => 2.0 * (once + delay),
            _ => 2.0 * (self.hosts - 1) as f64 / self.hosts as f64 * once + delay,
        })
    }

    fn title(&self) -> String {
        let rates =
            Vec::from_iter(self.megabits.iter().map(|&it| (f64::from(it) / 1e3).to_string()));
        let link = match &rates[..] {
            [] => "veth".into(),
            rates => format!("{} Gbit/s, {} ms", rates.join(" + "), self.round_trip_ms),
        };
        format!("{}, {}x{}, {link}", self.workload, self.hosts, self.ranks_per_host)
    }
}

/// Each cell is the median of `rounds`, which are interleaved.
pub(super) fn run(
    workspace: &Workspace,
    sizes: &[Size],
    with_peers: bool,
    rounds: usize,
    folder: &Path,
) -> Result<()> {
    use Contender::*;
    ensure!(nix::unistd::geteuid().is_root(), "it makes network namespaces, which takes root");
    setup::install(workspace, &["iproute2", "util-linux", "hostname"])?;
    let programs =
        Programs::prepare(workspace, with_peers.then_some(Program::OpenMpi(&[])).into_iter())?;
    if with_peers {
        Conda::new(workspace)?.install(&PYTORCH)?;
    }
    let long_link = programs.build_long_link()?;
    let all = [Rankwise, Unencrypted, AsBf16, OpenMpi, Gloo];
    let contenders = &all[..if with_peers { 5 } else { 3 }];

    let mut report = String::from(
        "| ms | Size | The wire's limit | rankwise | Of the limit | Unencrypted | As bf16 | Open MPI | Gloo |\n\
         |---|---:|---:|---:|---:|---:|---:|---:|---:|\n",
    );
    for network in &NETWORKS {
        eprintln!("{}", network.title());
        let hosts = Hosts::new(&workspace.shell, network, &long_link)?;
        let race = Race { workspace, programs: &programs, network, hosts: &hosts, sizes };
        let mut times = BTreeMap::<_, Vec<f64>>::new();
        for round in 0..rounds {
            let order = contenders.iter().cycle().skip(round).take(contenders.len());
            let runs = |it: &&_| network.workload == ALL_REDUCE || ![AsBf16, Gloo].contains(*it);
            for &contender in order.filter(runs) {
                for (&size, time) in sizes.iter().zip(race.time(contender)?) {
                    times.entry((contender, size)).or_default().push(time);
                }
            }
        }
        times.values_mut().for_each(|times| times.sort_by(f64::total_cmp));
        for &size in sizes {
            let median = |contender| times.get(&(contender, size)).map(|it| it[it.len() / 2]);
            let cell = |time: Option<f64>| time.map_or(String::new(), |it| format!("{it:.1}"));
            let limit = network.limit(size);
            let share = limit
                .zip(median(Rankwise))
                .map(|(limit, ours)| format!("{:.0}%", 100.0 * limit / ours));
            let [ours, plain, narrow, open_mpi, gloo] = all.map(|it| cell(median(it)));
            let cells = [
                network.title(),
                size.to_string(),
                cell(limit),
                ours,
                share.unwrap_or_default(),
                plain,
                narrow,
                open_mpi,
                gloo,
            ];
            report += &format!("| {} |\n", cells.join(" | "));
        }
    }
    print!("{report}");
    Ok(workspace.shell.write_file(folder.join("network.md"), report)?)
}

struct Race<'a> {
    workspace: &'a Workspace,
    programs: &'a Programs<'a>,
    network: &'a Network,
    hosts: &'a Hosts<'a>,
    sizes: &'a [Size],
}

impl Race<'_> {
    /// The milliseconds of each size.
    fn time(&self, contender: Contender) -> Result<Vec<f64>> {
        let Network { workload, .. } = self.network;
        let sizes = Vec::from_iter(self.sizes.iter().map(|size| size.0.to_string())).join(",");
        let start = |command: Cmd<'_>| {
            Command::from(command.args([workload, &sizes[..]])).stdout(Stdio::piped()).spawn()
        };
        let processes: Vec<_> = self.commands(contender)?.into_iter().map(start).collect();
        let mut output = String::new();
        for process in processes {
            output += str::from_utf8(&process?.wait_with_output()?.stdout)?;
        }
        let time = |size: &Size| {
            let start = format!("{workload},{},{},", self.network.ranks(), size.0);
            let time =
                output.lines().find_map(|line| line.strip_prefix(&start)?.parse::<f64>().ok());
            time.map(|micros| micros / 1e3).with_context(|| format!("no `{start}` in:\n{output}"))
        };
        self.sizes.iter().map(time).collect()
    }

    /// They lack only the workload.
    fn commands(&self, contender: Contender) -> Result<Vec<Cmd<'_>>> {
        let Self { workspace, programs, network, hosts, .. } = self;
        let conda = Conda::new(workspace)?;
        let size = network.ranks();
        let root = address(0, 0);
        let nics = Vec::from_iter((0..network.nics()).map(|nic| format!("nic{nic}"))).join(",");
        let on = |host, settings: String| {
            hosts
                .command(host)
                .args(settings.split_whitespace())
                .args(["timeout", &JOB_LIMIT.as_secs().to_string()])
        };
        let rank = |rank: usize| {
            let host = rank / network.ranks_per_host;
            if contender == Contender::Gloo {
                let place =
                    format!("RANK={rank} WORLD_SIZE={size} MASTER_ADDR={root} MASTER_PORT=29501");
                let settings = format!(
                    "{place} GLOO_SOCKET_IFNAME={nics} OMP_NUM_THREADS=1 TORCH_CPP_LOG_LEVEL=ERROR"
                );
                let script = workspace.root.join("xtask/peers/torch_bench.py");
                return on(host, settings)
                    .arg(conda.prefix(&PYTORCH).join("bin/python"))
                    .arg(script)
                    .arg("gloo");
            }
            let place =
                format!("RANKWISE_RANK={rank} RANKWISE_SIZE={size} RANKWISE_ROOT={root}:29500");
            let variant = match contender {
                Contender::Unencrypted => "RANKWISE_ENCRYPTION=off",
                Contender::AsBf16 => "RANKWISE_WIRE_TYPE=bf16",
                _ => "",
            };
            let settings = format!("{place} RANKWISE_SECRET=bench {variant}");
            on(host, settings).arg(workspace.target.join("release/contender"))
        };
        if contender != Contender::OpenMpi {
            return Ok((0..size).map(rank).collect());
        }
        // It stands in for ssh. Open MPI tells hosts apart by their names.
        let agent = programs.probe("enter-host");
        let enter = format!(
            "exec ip netns exec {}$n unshare --uts sh -c \"hostname host$n; $*\"",
            hosts.prefix
        );
        workspace.shell.write_file(&agent, format!("#!/bin/sh\nn=${{1##*.}}\nshift\n{enter}\n"))?;
        std::fs::set_permissions(&agent, PermissionsExt::from_mode(0o755))?;
        let slots = (0..network.hosts)
            .map(|host| format!("{}:{}", address(0, host), network.ranks_per_host));
        let flags = format!(
            "--allow-run-as-root -n {size} --host {} --bind-to none --mca mpi_yield_when_idle 1 \
             --mca pml ob1 --mca btl self,sm,tcp --mca btl_tcp_if_include {nics} \
             --prtemca plm_ssh_no_tree_spawn 1 --prtemca plm_ssh_agent",
            Vec::from_iter(slots).join(",")
        );
        let mpirun = conda.prefix(&OPEN_MPI).join("bin/mpirun");
        let launcher = on(0, String::new()).arg(mpirun).args(flags.split_whitespace()).arg(agent);
        Ok(vec![launcher.arg(programs.probe(OPEN_MPI.package))])
    }
}
