//! Which of the launchers that show in the environment is the innermost.
//!
//! A launcher's own process lacks the variables that it sets, and has those of the launchers around
//! it. So the innermost is the one whose variables the fewest ancestors have. Where that doesn't
//! tell, as on a host to which a launcher has copied its environment, the usual order does.

use super::ancestry::Ancestor;
use super::{Launcher, Variables, digest, pmi, pmix, slurm, torch};
use crate::error::Result;
use crate::wait_policy::warn;

type Lookup<'a> = &'a dyn Fn(&str) -> Option<String>;

struct Family {
    name: &'static str,
    /// Variables that only such a launcher sets, and that tell its launches apart.
    marks: &'static [&'static str],
    detect: fn(&Variables) -> Result<Option<Launcher>>,
}

const NO_SIZE: &str = "no variable gives the number of ranks";

/// In the order in which they usually nest, from the inside. Those that we can't use come last,
/// since others set their variables too.
const FAMILIES: &[Family] = &[
    Family {
        name: "torchrun",
        marks: &["TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE", "TORCHELASTIC_USE_AGENT_STORE"],
        detect: torch::detect,
    },
    Family {
        name: "Open MPI",
        marks: &["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_FILE_LOCATION"],
        detect: pmix::detect_open_mpi,
    },
    Family { name: "PMI", marks: &["PMI_RANK", "PMI_SIZE", "PMI_FD"], detect: pmi::detect },
    Family { name: "PMIx", marks: &["PMIX_RANK", "PMIX_NAMESPACE"], detect: pmix::detect },
    Family {
        name: "Hydra",
        marks: &["PMI_ID", "PMI_PORT"],
        detect: |it| Ok(it.without_size("PMI_ID", "PMI_FD is not: run mpiexec without -pmi-port")),
    },
    Family {
        name: "Slurm",
        marks: &["SLURM_PROCID", "SLURM_STEP_ID", "SLURM_JOB_ID"],
        detect: slurm::detect,
    },
    Family {
        name: "MVAPICH",
        marks: &["MV2_COMM_WORLD_RANK"],
        detect: |it| it.without_way(["MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"]),
    },
    Family {
        name: "Flux",
        marks: &["FLUX_TASK_RANK", "FLUX_JOB_ID"],
        detect: |it| it.without_way(["FLUX_TASK_RANK", "FLUX_JOB_SIZE"]),
    },
    Family {
        name: "PALS",
        marks: &["PALS_RANKID", "PALS_APID"],
        detect: |it| Ok(it.without_size("PALS_RANKID", NO_SIZE)),
    },
    Family {
        name: "ALPS",
        marks: &["ALPS_APP_PE"],
        detect: |it| Ok(it.without_size("ALPS_APP_PE", NO_SIZE)),
    },
];

/// These may come from a script that starts ranks, or from a container that knows nothing of them.
const BARE: Family =
    Family { name: "torchrun", marks: &["RANK", "WORLD_SIZE"], detect: torch::detect_bare };

impl Family {
    fn is_present(&self, lookup: Lookup) -> bool {
        self.marks.iter().any(|mark| lookup(mark).is_some_and(|value| !value.is_empty()))
    }

    fn variables<'a>(&self, lookup: Lookup<'a>, ancestors: &'a [Ancestor]) -> Variables<'a> {
        let has_marks = |ancestor: &&Ancestor| {
            self.marks.iter().all(|&mark| ancestor.variables.get(mark) == lookup(mark).as_ref())
        };
        let within = &ancestors[..ancestors.iter().take_while(has_marks).count()];
        Variables { name: self.name, lookup, within }
    }
}

pub(super) fn innermost(
    lookup: Lookup,
    ancestors: &dyn Fn() -> Vec<Ancestor>,
) -> Result<Option<Launcher>> {
    let present: Vec<_> = FAMILIES.iter().filter(|family| family.is_present(lookup)).collect();
    let ancestors = if present.is_empty() { Vec::new() } else { ancestors() };
    let mut present: Vec<_> =
        present.iter().map(|it| (it.detect, it.variables(lookup, &ancestors))).collect();
    // srun copies its whole environment to its tasks, so all that a task starts with is older.
    present.sort_by_key(|(_, variables)| (variables.within.len(), !slurm::has_started(variables)));

    let bare_variables = BARE.variables(lookup, &ancestors);
    let bare = (BARE.detect)(&bare_variables);
    for (detect, variables) in &present {
        let Some(launcher) = detect(variables)? else { continue };
        let depths = [&bare_variables, variables].map(|it| it.within.len());
        let Ok(Some(bare)) = bare else { return Ok(Some(launcher)) };
        if prevails(&bare, &launcher, depths) {
            return Ok(Some(bare));
        }
        // A script that has set them and then replaced itself looks like a container.
        if depths[0] == depths[1] && ![1, launcher.size].contains(&bare.size) && launcher.rank == 0
        {
            let Launcher { name, size, .. } = launcher;
            warn(&format!(
                "the job has the {size} ranks of {name}, though WORLD_SIZE is {}; set \
                 RANKWISE_RANK, RANKWISE_SIZE and RANKWISE_ROOT to place ranks otherwise",
                bare.size
            ));
        }
        return Ok(Some(launcher));
    }
    bare
}

/// Whether `RANK` and `WORLD_SIZE` describe a job that a script has made within the `launcher`'s.
fn prevails(bare: &Launcher, launcher: &Launcher, [its_depth, launchers]: [usize; 2]) -> bool {
    if bare.size == 1 {
        false
    } else if its_depth < launchers {
        // A wrapper may repeat the launcher's numbers, and be an ancestor of only some ranks.
        bare.size != launcher.size || bare.can_meet() && !launcher.can_meet()
    } else {
        its_depth == launchers && launcher.size == 1
    }
}

pub(super) fn fingerprints(lookup: Lookup) -> Vec<String> {
    let fingerprint = |family: &Family| {
        let values: Vec<_> = family.marks.iter().map(|&mark| (mark, lookup(mark))).collect();
        digest(&format!("{values:?}"))
    };
    FAMILIES.iter().filter(|family| family.is_present(lookup)).map(fingerprint).collect()
}
