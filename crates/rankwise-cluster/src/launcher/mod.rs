//! What other people's launchers tell a process, and the way to meet under each.

mod ancestry;
mod hostlist;
mod nesting;
mod pmi;
mod pmix;
mod pmix_store;
mod slurm;
#[cfg(test)]
mod tests;
mod torch;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use rankwise_topology::MAX_RANKS;
use sha2::{Digest, Sha256};

use self::ancestry::Ancestor;
use crate::address::Address;
use crate::bootstrap::Bootstrap;
use crate::error::{Error, Result};
use crate::network::Network;
use crate::wait_policy::WaitPolicy;

/// The launcher that started this process, such as torchrun, `mpirun`, `mpiexec` or `srun`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Launcher {
    name: &'static str,
    rank: usize,
    size: usize,
    way: Way,
    /// What all ranks of this attempt at the job know it by, if anything.
    attempt: String,
    /// A path that appears once the launcher has begun a later attempt.
    next_attempt: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Way {
    At(Address),
    TorchStore {
        address: Address,
        one_host: bool,
    },
    Pmi {
        descriptor: i32,
        one_host: bool,
        /// The name that the job has if the server is Slurm's.
        step: Option<String>,
    },
    /// A step's ports serve where there is no library.
    Pmix(Option<slurm::Step>),
    Slurm(slurm::Step),
    /// There is none, for this reason.
    Missing(String),
    /// Not even the size is known, for this reason.
    Unusable(String),
}

/// The rank that asks a launcher where to meet.
pub(crate) struct Joiner<'a> {
    pub(crate) rank: usize,
    pub(crate) size: usize,
    pub(crate) network: &'a Network,
    pub(crate) timeout: Duration,
}

impl Launcher {
    /// Launchers nest, and all is taken from the innermost. It reads the environment, and that of
    /// the processes above this one if several launchers show there. A PMIx launcher that sets no
    /// variable for the size is asked for it.
    pub fn detect() -> Result<Option<Self>> {
        nesting::innermost(&environment, &ancestry::ancestors)
    }

    /// A word for each launcher above this process. A descendant that finds another word has a
    /// launcher in between.
    pub fn fingerprints() -> Vec<String> {
        nesting::fingerprints(&environment)
    }

    /// Such as `torchrun`, `Open MPI`, `PMIx`, `PMI` or `Slurm`.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// This process's rank.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks, or 1 if it is [not known](Self::check_size).
    pub fn size(&self) -> usize {
        self.size
    }

    /// Fails if it has started an unknown number of ranks, which must not each run alone.
    pub fn check_size(&self) -> Result<()> {
        let Way::Unusable(reason) = &self.way else { return Ok(()) };
        Err(self.error(format!(
            "the job's other ranks can't be found: {reason}; set RANKWISE_RANK, RANKWISE_SIZE and \
             RANKWISE_ROOT for each rank, or RANKWISE_SIZE=1 to run each alone"
        )))
    }

    /// Whether it gives ranks a way to meet. If not, joining through it fails and says why.
    pub fn can_meet(&self) -> bool {
        match self.way {
            Way::Missing(_) | Way::Unusable(_) => false,
            Way::Pmix(None) => pmix::is_available(),
            _ => true,
        }
    }

    /// What tells this attempt at the job from earlier ones, for [`Ticket::attempt`](crate::Ticket::attempt). It may be empty.
    pub fn attempt(&self) -> &str {
        &self.attempt
    }

    /// For [`Ticket::next_attempt`](crate::Ticket::next_attempt).
    pub fn next_attempt(&self) -> Option<PathBuf> {
        self.next_attempt.clone()
    }

    pub(crate) fn bootstrap(&self, joiner: &Joiner, policy: &WaitPolicy) -> Result<Bootstrap> {
        match &self.way {
            Way::Missing(problem) | Way::Unusable(problem) => Err(self.error(problem.clone())),
            _ if joiner.size != self.size => Err(self.error(format!(
                "all {} ranks meet, so a group of {} needs a root, an id or a store of its own",
                self.size, joiner.size
            ))),
            Way::At(address) => Ok(Bootstrap::At(address.clone())),
            Way::TorchStore { address, one_host } => {
                policy.wait_for(format_args!("torchrun's store at {address}"));
                let store = torch::AgentStore::connect(address, joiner.timeout, policy)
                    .map_err(Error::system(format!("reach torchrun's store at {address}")))?;
                Ok(Bootstrap::through(Arc::new(store), *one_host))
            }
            Way::Pmi { descriptor, one_host, step } => {
                pmi::bootstrap(*descriptor, *one_host, step.as_deref(), joiner, policy)
            }
            Way::Pmix(step) => match (pmix::bootstrap(policy), step) {
                (Ok(bootstrap), _) => Ok(bootstrap),
                (Err(problem), Some(step)) => {
                    // Ranks on other nodes may have chosen otherwise.
                    tracing::info!("the ranks meet on the step's ports, since {problem}");
                    Ok(step.bootstrap(joiner))
                }
                (Err(problem), None) => Err(self.error(format!(
                    "{problem}; put the folder of the launcher's copy in LD_LIBRARY_PATH, or give all ranks \
                     RANKWISE_ROOT=HOST:PORT, with rank 0's host"
                ))),
            },
            Way::Slurm(step) => Ok(step.bootstrap(joiner)),
        }
    }

    fn error(&self, problem: String) -> Error {
        Error::Launcher { name: self.name, problem }
    }

    fn in_attempt(self, attempt: String) -> Self {
        Self { attempt, ..self }
    }
}

fn environment(name: &str) -> Option<String> {
    Some(std::env::var_os(name)?.to_string_lossy().into_owned())
}

/// The environment, as read for the launcher `name`.
struct Variables<'a> {
    name: &'static str,
    lookup: &'a dyn Fn(&str) -> Option<String>,
    /// The ancestors that have this launcher's variables too, from the parent upwards.
    within: &'a [Ancestor],
}

impl Variables<'_> {
    /// An empty value counts as unset.
    fn text(&self, variable: &str) -> Option<String> {
        let value = (self.lookup)(variable)?;
        Some(value.trim().trim_matches(['"', '\'']).to_owned()).filter(|text| !text.is_empty())
    }

    fn number<T: std::str::FromStr>(&self, variable: &str) -> Result<Option<T>> {
        let malformed =
            |text| self.error(format!("{variable} is {text:?}, which is no number in range"));
        self.text(variable).map(|text| text.parse().map_err(|_| malformed(text))).transpose()
    }

    fn error(&self, problem: String) -> Error {
        Error::Launcher { name: self.name, problem }
    }

    /// The launcher, if the variables for both rank and size are set. `way` gets the size.
    fn launcher(
        &self,
        [of_rank, of_size]: [&str; 2],
        way: impl FnOnce(usize) -> Result<Way>,
    ) -> Result<Option<Launcher>> {
        // One alone, with a name as common as RANK, may mean anything.
        if self.text(of_rank).is_none() {
            return Ok(None);
        }
        let Some(size) = self.number(of_size)? else { return Ok(None) };
        match self.number(of_rank)? {
            Some(rank) if rank >= size || size > MAX_RANKS => Err(self.error(format!(
                "{of_rank} and {of_size} don't fit: there can be no rank {rank} of {size}"
            ))),
            rank => rank.map(|rank| Ok(self.place(rank, size, way(size)?))).transpose(),
        }
    }

    fn place(&self, rank: usize, size: usize, way: Way) -> Launcher {
        Launcher { name: self.name, rank, size, way, attempt: String::new(), next_attempt: None }
    }

    /// A launcher that gives rank and size, and no way to meet.
    fn without_way(&self, variables: [&str; 2]) -> Result<Option<Launcher>> {
        let problem = "ranks are not told where rank 0 is; give all RANKWISE_ROOT=HOST:PORT";
        self.launcher(variables, |_| Ok(Way::Missing(problem.into())))
    }

    /// A launcher that sets `variable`, and doesn't tell the size.
    fn without_size(&self, variable: &str, reason: &str) -> Option<Launcher> {
        let way = Way::Unusable(format!("{variable} is set, but {reason}"));
        self.text(variable).map(|_| self.place(0, 1, way))
    }
}

/// Where a job meets that is all on this host and has this unique name.
fn local_address(job: &str) -> Address {
    Address::local(format!("rankwise-{}", digest(job)))
}

fn digest(text: &str) -> String {
    hex::encode(&Sha256::digest(text)[..16])
}
