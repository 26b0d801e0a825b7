//! Under Slurm, whose daemons run on the test's own hosts and end with them.

use std::io::Write;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, fs, thread};

use crate::hosts::Host;
use crate::rank::{self, as_rank, assert_failed, assert_job, program};
use crate::support::{Running, finish};

pub(crate) struct Slurm<'a> {
    hosts: &'a [Host],
    _daemons: Vec<Running>,
}

impl<'a> Slurm<'a> {
    /// The hosts are `node1` and so on, at these addresses.
    pub(crate) fn start(hosts: &'a [Host], addresses: &[&str]) -> Self {
        Self::with_names(hosts, addresses, "node")
    }

    /// Slurm's own names for the hosts start with `prefix`.
    fn with_names(hosts: &'a [Host], addresses: &[&str], prefix: &str) -> Self {
        let folder = hosts[0].path("");
        // No authentication is safe only because no one else can reach these hosts.
        let settings = format!(
            "ClusterName=test\nSlurmctldHost=node1({controller})\nSlurmUser=root
             AuthType=auth/none\nCredType=cred/none\nMailProg=/bin/true
             StateSaveLocation={folder}state\nSlurmdSpoolDir={folder}spool-%n
             SlurmctldPidFile={folder}controller.pid\nSlurmdPidFile={folder}%n.pid
             TmpFS={folder}spool-%n
             ProctrackType=proctrack/pgid\nTaskPlugin=task/none\nMpiDefault=none
             SlurmdParameters=config_overrides
             SchedulerParameters=sched_interval=1,batch_sched_delay=0,bf_interval=1
             NodeName={prefix}[1-{nodes}] NodeHostname=node[1-{nodes}] NodeAddr={all} CPUs=4
             PartitionName=all Nodes=ALL Default=YES State=UP\n",
            controller = addresses[0],
            folder = folder.display(),
            nodes = hosts.len(),
            all = addresses.join(","),
        );
        fs::write(hosts[0].path("slurm.conf"), settings).unwrap();
        let mut slurm = Self { hosts, _daemons: Vec::new() };
        let daemons = (0..hosts.len()).map(|at| slurm.on(at, "slurmd -D"));
        let start = |mut daemon: Command| Running::start(daemon.stdout(Stdio::null()));
        slurm._daemons =
            [slurm.on(0, "slurmctld -D")].into_iter().chain(daemons).map(start).collect();
        slurm
    }

    pub(crate) fn on_one(hosts: &'a [Host; 1]) -> Self {
        // Slurm's look-ups find nothing on a host that has only 127.0.0.1.
        hosts[0].run("ip address add 127.0.1.1/8 dev lo");
        Self::start(hosts, &["127.0.0.1"])
    }

    pub(crate) fn on(&self, host: usize, words: &str) -> Command {
        let mut command = self.hosts[host].command(words);
        command.env("SLURM_CONF", self.hosts[0].path("slurm.conf"));
        command
    }
}

#[test]
#[ignore = "needs root and Slurm"]
fn on_one_node_a_step_is_a_job_and_an_allocation_is_not() {
    as_rank(rank::join_twice);
    let hosts = [Host::alone("node1")];
    let slurm = Slurm::on_one(&hosts);
    for srun in ["srun -n 3", "srun -n 3 --mpi=pmi2"] {
        let finished = [finish(slurm.on(0, srun).args(program()))];
        assert_job(&finished, &[&[0, 1, 2]]);
    }
    rank::assert_one_bench(&finish(slurm.on(0, "srun -n 3").args(rank::bench())), 3);

    let mut batch = slurm.on(0, "sbatch --wait -n 3 --output batch.txt --wrap");
    assert_eq!(finish(batch.arg(program().join(" "))).code, Some(0));
    assert_job(&[finish(&mut slurm.on(0, "cat batch.txt"))], &[&[0]]);
}

#[test]
#[ignore = "needs root and Slurm"]
fn across_nodes_a_step_has_its_secret_from_the_launcher_or_the_home() {
    as_rank(rank::join_twice);
    let hosts = Host::pair();
    hosts[0].add_many_addresses();
    let slurm = Slurm::start(&hosts, &["10.77.0.1", "10.77.0.2"]);
    let run = |srun: &str, wrapper: &[&str]| {
        let mut step = slurm.on(0, &format!("{srun} -N 2 --ntasks-per-node 2"));
        finish(step.args(wrapper).args(program()))
    };
    for srun in [
        "RANK=0 WORLD_SIZE=1 srun",
        "HOME=/nowhere RANKWISE_SECRET=sesame srun",
        "HOME=/nowhere srun --mpi=pmi2",
        "HOME=/nowhere srun --mpi=pmix",
    ] {
        assert_job(&[run(srun, &[])], &[&[0, 1], &[2, 3]]);
    }
    assert_failed(&run("HOME=/nowhere srun", &[]), "a job on a network needs a secret");
    let own_home =
        ["sh", "-c", r#"mkdir -p $SLURM_NODEID; HOME=$PWD/$SLURM_NODEID exec "$@""#, "sh"];
    let refused = run("srun --kill-on-bad-exit", &own_home);
    assert_failed(&refused, "it has another secret");
    assert!(!format!("{refused:?}").contains("timed out"), "{refused:#?}");
}

#[test]
#[ignore = "needs root and Slurm"]
fn rank_0_is_found_on_any_node_whatever_the_nodes_are_called() {
    as_rank(rank::join_twice);
    let hosts = Host::pair();
    let slurm = Slurm::with_names(&hosts, &["10.77.0.1", "10.77.0.2"], "alias");
    assert_job(&[finish(slurm.on(1, "srun -N 2").args(program()))], &[&[0], &[1]]);

    let mut arbitrary = slurm.on(0, "srun -n 3 -m arbitrary -w alias2,alias1,alias2");
    assert_job(&[finish(arbitrary.args(program()))], &[&[0, 2], &[1]]);
    let mut parts = slurm.on(0, "salloc -N 2 srun -n 1 -w alias2");
    parts.args(program()).args([":", "-n", "1", "-w", "alias1"]).args(program());
    assert_job(&[finish(&mut parts)], &[&[0], &[1]]);
    let parts = |mpi: &str| {
        let mut parts = slurm.on(0, &format!("srun {mpi} -w alias2"));
        Running::start(parts.args(program()).args([":", mpi, "-w", "alias1"]).args(program()))
    };
    for mpi in ["--mpi=none", "--mpi=pmi2"] {
        assert_job(&[parts(mpi).finish()], &[&[0], &[1]]);
    }
    // Here Slurm 22.05's `srun` may hang in `pmixp_abort_agent_stop`, after all ranks have ended.
    // Each prints two lines before its report.
    let lines = parts("--mpi=pmix").lines(6);
    for report in ["rank 0 in [[0], [1]]", "rank 1 in [[0], [1]]"] {
        assert!(lines.iter().any(|it| it.ends_with(report)), "{lines:#?}");
    }
}

#[test]
#[ignore = "needs root and Slurm"]
fn under_pty_a_program_that_is_typed_runs_alone_and_one_that_is_given_does_not() {
    as_rank(rank::join_twice);
    let hosts = [Host::alone("node1")];
    let slurm = Slurm::on_one(&hosts);
    let program = program().join(" ");
    let on_terminal = |line: &str, typed: &str| {
        let mut script = slurm.on(0, "script --quiet --return /dev/null --command");
        let mut running = Running::start(script.arg(line).stdin(Stdio::piped()));
        let mut keyboard = running.child.stdin.take().unwrap();
        keyboard.write_all(typed.as_bytes()).unwrap();
        rank::reports(&[running.finish()])
    };
    let typed = format!("{program}; exit\n");
    assert_eq!(on_terminal("srun -n 3 --mpi=pmi2 --pty sh", &typed), ["rank 0 in [[0]]"]);
    assert_eq!(on_terminal(&format!("srun -n 2 --pty {program}"), ""), ["rank 0 in [[0, 1]]"]);
}

#[test]
#[ignore = "needs root and Slurm"]
fn across_nodes_with_pmi_a_rank_that_never_joins_is_listed() {
    as_rank(|| match env::var("SLURM_PROCID").unwrap().as_str() {
        "2" => Ok(()),
        rank => {
            // So the others first ask for an id that isn't there.
            thread::sleep(Duration::from_millis(if rank == "0" { 300 } else { 0 }));
            rank::join_twice()
        }
    });
    let hosts = Host::pair();
    let slurm = Slurm::start(&hosts, &["10.77.0.1", "10.77.0.2"]);
    let told = "rank 3 could not start: rank 0 reports: timed out: ranks [2] did not arrive";
    for mpi in ["pmi2", "pmix"] {
        let srun = format!("RANKWISE_TIMEOUT=5 srun --mpi={mpi} -N 2 --ntasks-per-node 2");
        assert_failed(&finish(slurm.on(0, &srun).args(program())), told);
    }
}
