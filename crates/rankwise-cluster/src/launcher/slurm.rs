//! A step that `srun` started.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::process::{self, Command, Stdio};

use rankwise_platform::above_stdio;
use sha2::{Digest, Sha256};

use super::ancestry::Ancestor;
use super::{Joiner, Launcher, Variables, Way, hostlist, local_address, pmi};
use crate::address::Address;
use crate::bootstrap::Bootstrap;
use crate::error::Result;

/// Below the ports that Linux hands out by itself.
const USUAL_PORTS: RangeInclusive<u16> = 20000..=29999;
/// How many ports rank 0 may choose from, in case some are taken.
const CHOICES: usize = 4;
/// From here on, step numbers stand for the batch script, an interactive shell and the like.
const SPECIAL_STEPS: u32 = 0xffff_fff0;

/// A step on several hosts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Step {
    name: String,
    /// The likeliest to have rank 0 first. The step's list is sorted by name, so in a heterogeneous
    /// or arbitrary step it may be on any, and no variable says so.
    nodes: Vec<String>,
    /// Where srun runs, which in a batch script is the first node.
    launch_address: Option<String>,
    reserved_ports: Option<RangeInclusive<u16>>,
}

/// A batch script has a rank and a number of tasks too, but no peers.
pub(super) fn is_in_step(variables: &Variables) -> bool {
    matches!(variables.number::<u32>("SLURM_STEP_ID"), Ok(Some(..SPECIAL_STEPS)))
}

/// Whether the `variables` are Slurm's, and this process is its task or descends from it.
pub(super) fn has_started(variables: &Variables) -> bool {
    let mut pids = variables.within.iter().map(|it| it.pid).chain([process::id()]);
    let task = variables.number("SLURM_TASK_PID").ok().flatten();
    variables.name == "Slurm" && pids.any(|pid| Some(pid) == task)
}

/// The name that the step has in PMI, and at the end of its namespace in PMIx.
pub(super) fn step_id(variables: &Variables) -> Option<String> {
    Some(format!("{}.{}", variables.text("SLURM_JOB_ID")?, variables.text("SLURM_STEP_ID")?))
}

pub(super) fn serves_pmix(variables: &Variables) -> bool {
    let namespace = step_id(variables).map(|step| format!("slurm.pmix.{step}"));
    namespace.is_some() && variables.text("PMIX_NAMESPACE") == namespace
}

pub(super) fn detect(variables: &Variables) -> Result<Option<Launcher>> {
    if !is_in_step(variables) {
        return Ok(None);
    }
    let text = |variable| variables.text(variable).unwrap_or_default();
    let name = ["SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"];
    let name = format!("Slurm {}", name.map(text).join(" "));
    if is_at_prompt(variables) {
        return Ok(Some(variables.place(0, 1, Way::At(local_address(&name)))));
    }
    let launcher = variables.launcher(["SLURM_PROCID", "SLURM_STEP_NUM_TASKS"], |size| {
        if text("SLURM_STEP_NUM_NODES") == "1" {
            return Ok(Way::At(local_address(&name)));
        }
        if variables.text("PMI_FD").is_some() && variables.text("PMI_JOBID") == step_id(variables) {
            return pmi::way(variables, size);
        }
        let list = text("SLURM_STEP_NODELIST");
        let Some(mut nodes) = hostlist::expand(&list) else {
            return Ok(Way::Missing(format!(
                "SLURM_STEP_NODELIST is {list:?}, which names no host; set RANKWISE_ROOT"
            )));
        };
        let parts = ["SLURM_JOB_NODELIST_HET_GROUP_0", "SLURM_JOB_NODELIST_PACK_GROUP_0"];
        let first_part =
            parts.iter().find_map(|it| hostlist::expand(&text(it))).unwrap_or_default();
        if let Some(at) = nodes.iter().position(|node| Some(node) == first_part.first()) {
            nodes.rotate_left(at);
        }
        let step = Step {
            name: name.clone(),
            nodes,
            launch_address: variables.text("SLURM_LAUNCH_NODE_IPADDR"),
            reserved_ports: first_range(&text("SLURM_STEP_RESV_PORTS")),
        };
        // Slurm's PMIx server mixes up the nodes of a heterogeneous job that are not in order.
        let has_pmix = serves_pmix(variables) && text("SLURM_HET_SIZE").is_empty();
        Ok(if has_pmix { Way::Pmix(Some(step)) } else { Way::Slurm(step) })
    })?;
    Ok(launcher.map(|it| it.in_attempt(name)))
}

/// Under `srun --pty bash` only task 0 has input, so only it runs what is typed. Under
/// `srun --pty program`, and in a step started from such a prompt, each task runs the program.
fn is_at_prompt(variables: &Variables) -> bool {
    let has_terminal = variables.text("SLURM_PTY_PORT").is_some()
        && variables.text("SLURM_PROCID").is_some_and(|rank| rank == "0");
    let is_tasks_own = variables.text("SLURM_TASK_PID").is_some()
        && !variables.within.iter().any(Ancestor::is_prompt);
    has_terminal && !is_tasks_own
}

impl Step {
    pub(super) fn bootstrap(&self, joiner: &Joiner) -> Bootstrap {
        let mut given = joiner.network.ports.iter().chain(&self.reserved_ports);
        let ports = given.find(|it| !it.is_empty()).cloned().unwrap_or(USUAL_PORTS);
        let digest = Sha256::digest(&self.name);
        let first = usize::from(u16::from_le_bytes([digest[0], digest[1]])) % ports.len();
        let choices = ports.clone().cycle().skip(first).take(CHOICES.min(ports.len()));
        // Rank 0 listens on all its addresses, whatever its node is called.
        let hosts = if joiner.rank == 0 { vec!["*".into()] } else { self.hosts() };
        let all = hosts
            .iter()
            .flat_map(|host| choices.clone().map(move |port| Address::network(host, port)));
        let mut addresses: Vec<_> = all.collect();
        let elsewhere = addresses.split_off(choices.count());
        Bootstrap::FirstFree { addresses, elsewhere, name: self.name.clone() }
    }

    /// A node's name is any text, and only its `NodeAddr` need resolve.
    fn hosts(&self) -> Vec<String> {
        if Address::network(&self.nodes[0], 1).targets().is_ok() {
            return self.nodes.clone();
        }
        let guesses = || self.launch_address.iter().chain(&self.nodes).cloned().collect();
        node_addresses(&self.nodes).unwrap_or_else(guesses)
    }
}

fn node_addresses(nodes: &[String]) -> Option<Vec<String>> {
    let mut scontrol = Command::new("scontrol");
    scontrol.args(["show", "node", &nodes.join(",")]).stdin(Stdio::null());
    let output = String::from_utf8(above_stdio(|| scontrol.output()).ok()?.stdout).ok()?;
    let field = |name| output.split_whitespace().filter_map(move |word| word.strip_prefix(name));
    let addresses: HashMap<_, _> = field("NodeName=").zip(field("NodeAddr=")).collect();
    nodes.iter().map(|node| Some(addresses.get(node.as_str())?.to_string())).collect()
}

/// `12000..=12003` from `12000-12003,12010`.
fn first_range(list: &str) -> Option<RangeInclusive<u16>> {
    let range = list.trim_matches(['[', ']']).split(',').next()?;
    let (first, last) = range.split_once('-').unwrap_or((range, range));
    Some(first.parse().ok()?..=last.parse().ok()?)
}
