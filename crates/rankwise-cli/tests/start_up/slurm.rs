//! Under Slurm, whose daemons run on the test's own hosts and end with them.

use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, fs, thread};

use crate::hosts::Host;
use crate::rank::{self, as_rank, assert_failed, assert_job, program, warnings};
use crate::support::{Running, finish};

pub(crate) struct Slurm<'a> {
    hosts: &'a [Host],
    _daemons: Vec<Running>,
}

impl<'a> Slurm<'a> {
    /// The hosts are `node1` and so on, at these addresses.
    fn start(hosts: &'a [Host], addresses: &[&str]) -> Self {
        let folder = hosts[0].path("");
        // No authentication is safe only because no one else can reach these hosts.
        let settings = format!(
            "ClusterName=test\nSlurmctldHost=node1({controller})\nSlurmUser=root
             AuthType=auth/none\nCredType=cred/none\nMailProg=/bin/true
             StateSaveLocation={folder}state\nSlurmdSpoolDir={folder}spool-%n
             SlurmctldPidFile={folder}controller.pid\nSlurmdPidFile={folder}%n.pid
             ProctrackType=proctrack/pgid\nTaskPlugin=task/none\nMpiDefault=none
             SlurmdParameters=config_overrides
             SchedulerParameters=sched_interval=1,batch_sched_delay=0
             NodeName=node[1-{nodes}] NodeAddr={all} CPUs=4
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
        assert_eq!(warnings(&finished), 0);
    }
    rank::assert_one_bench(&finish(slurm.on(0, "srun -n 3").args(rank::bench())), 3);

    let mut batch = slurm.on(0, "sbatch --wait -n 3 --output batch.txt --wrap");
    assert_eq!(finish(batch.arg(program().join(" "))).code, Some(0));
    assert_job(&[finish(&mut slurm.on(0, "cat batch.txt"))], &[&[0]]);
}

#[test]
#[ignore = "needs root and Slurm"]
fn across_nodes_a_step_is_open_unless_it_has_pmi_or_a_secret() {
    as_rank(rank::join_twice);
    let hosts = Host::pair();
    hosts[0].add_many_addresses();
    let slurm = Slurm::start(&hosts, &["10.77.0.1", "10.77.0.2"]);
    for (srun, expected) in
        [("srun", 1), ("RANKWISE_SECRET=sesame srun", 0), ("srun --mpi=pmi2", 0)]
    {
        let mut step = slurm.on(0, &format!("{srun} -N 2 --ntasks-per-node 2"));
        let finished = [finish(step.args(program()))];
        assert_job(&finished, &[&[0, 1], &[2, 3]]);
        assert_eq!(warnings(&finished), expected, "{srun}");
    }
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
    let mut step = slurm.on(0, "RANKWISE_TIMEOUT=5 srun --mpi=pmi2 -N 2 --ntasks-per-node 2");
    let told = "rank 3 could not start: rank 0 reports: ranks [2] did not arrive within 5s";
    assert_failed(&finish(step.args(program())), told);
}
