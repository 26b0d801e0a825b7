//! A step that `srun` started.

use std::ops::RangeInclusive;

use sha2::{Digest, Sha256};

use super::{Launcher, Variables, Way, local_address};
use crate::venue::Venue;
use crate::{Address, Network, Result};

/// Below the ports that Linux hands out by itself.
const USUAL_PORTS: RangeInclusive<u16> = 20000..=29999;
/// How many ports rank 0 may choose from, in case some are taken.
const CHOICES: usize = 4;
/// From here on, step numbers stand for the batch script, an interactive shell and the like.
const SPECIAL_STEPS: u32 = 0xffff_fff0;

/// A step on several hosts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Step {
    pub(super) name: String,
    pub(super) first_host: String,
    pub(super) reserved_ports: Option<RangeInclusive<u16>>,
}

/// A batch script has a rank and a number of tasks too, but no peers.
pub(super) fn is_in_step(variables: &Variables) -> bool {
    matches!(variables.number::<u32>("SLURM_STEP_ID"), Ok(Some(..SPECIAL_STEPS)))
}

pub(super) fn detect(variables: &Variables) -> Result<Option<Launcher>> {
    if !is_in_step(variables) {
        return Ok(None);
    }
    variables.launcher(["SLURM_PROCID", "SLURM_STEP_NUM_TASKS"], |_| {
        let text = |variable| variables.text(variable).unwrap_or_default();
        let name = ["SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"];
        let name = format!("Slurm {}", name.map(text).join(" "));
        if text("SLURM_STEP_NUM_NODES") == "1" {
            return Ok(Way::At(local_address(&name)));
        }
        let hosts = text("SLURM_STEP_NODELIST");
        let reserved_ports = first_range(&text("SLURM_STEP_RESV_PORTS"));
        Ok(match first_host(&hosts) {
            Some(first_host) => Way::Slurm(Step { name, first_host, reserved_ports }),
            None => Way::Missing(format!(
                "SLURM_STEP_NODELIST is {hosts:?}, which names no host; set RANKWISE_ROOT"
            )),
        })
    })
}

impl Step {
    pub(super) fn venue(&self, network: &Network) -> Venue {
        let given = network.ports.iter().chain(&self.reserved_ports).find(|it| !it.is_empty());
        let ports = given.cloned().unwrap_or(USUAL_PORTS);
        let digest = Sha256::digest(&self.name);
        let first = usize::from(u16::from_le_bytes([digest[0], digest[1]])) % ports.len();
        let choices = ports.clone().cycle().skip(first).take(CHOICES.min(ports.len()));
        let addresses = choices.map(|port| Address::network(&self.first_host, port)).collect();
        Venue::FirstFree { addresses, name: self.name.clone() }
    }
}

/// `rack1-node007` from `rack[1-2]-node[007,010-015],login`.
pub(super) fn first_host(mut list: &str) -> Option<String> {
    let mut host = String::new();
    while let Some((before, rest)) = list.split_once('[').filter(|it| !it.0.contains(',')) {
        let (ranges, after) = rest.split_once(']')?;
        host.extend([before, ranges.split([',', '-']).next()?]);
        list = after;
    }
    host += list.split(',').next()?;
    Some(host).filter(|host| !host.is_empty())
}

/// `12000..=12003` from `12000-12003,12010`.
fn first_range(list: &str) -> Option<RangeInclusive<u16>> {
    let range = list.trim_matches(['[', ']']).split(',').next()?;
    let (first, last) = range.split_once('-').unwrap_or((range, range));
    Some(first.parse().ok()?..=last.parse().ok()?)
}
