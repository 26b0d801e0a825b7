//! `rankwise verify`.

use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use clap::builder::RangedU64ValueParser;
use indicatif::ProgressBar;
use rankwise::Config;
use rankwise::schedule::{self, Counterexample, FlawKind, Template};
use rayon::prelude::*;

use crate::output::Align::Left;
use crate::output::{self, Table, count};

/// The work grows with about the cube of `--max-ranks`.
const MOST_RANKS: u64 = 128;

/// Proves the algorithms right, by running all ranks' plans on symbols
#[derive(clap::Args)]
pub(crate) struct Args {
    /// Prove them for each rank count from 1 to this, which may be up to 128
    #[arg(long, value_name = "N", default_value_t = 33)]
    #[arg(value_parser = RangedU64ValueParser::<usize>::from(1..=MOST_RANKS))]
    max_ranks: usize,

    /// Which to prove [default: all]
    #[arg(value_name = "TEMPLATE", value_parser = built_in)]
    templates: Vec<Arc<dyn Template>>,
}

impl Args {
    pub(crate) fn execute(self) -> Result<ExitCode> {
        let Self { max_ranks, mut templates } = self;
        if templates.is_empty() {
            templates = Config::default().templates().to_vec();
        }
        let bar = output::progress("proving", templates.len() * max_ranks);
        let proofs: Vec<_> = templates.par_iter().map(|it| prove(&**it, max_ranks, &bar)).collect();
        drop(bar);

        let mut table = Table::new([("template", Left), ("verdict", Left)]);
        for (template, proof) in templates.iter().zip(&proofs) {
            let verdict = match proof {
                Ok(0) => format!("suits no call of up to {}", count(max_ranks, "rank")),
                Ok(calls) => format!("proved: {calls} calls of up to {}", count(max_ranks, "rank")),
                Err(counterexample) => format!("WRONG: {counterexample}"),
            };
            table.add([template.name().into(), verdict]);
        }
        output::print(table)?;
        let wrong = proofs.iter().filter(|proof| proof.is_err()).count();
        ensure!(wrong == 0, "found a counterexample to {}", count(wrong, "template"));
        Ok(ExitCode::SUCCESS)
    }
}

/// Takes names as `RANKWISE_TEMPLATE` does: in either case, and with `_` for `-`.
fn built_in(name: &str) -> Result<Arc<dyn Template>> {
    let config = Config::default();
    let name = name.replace('_', "-");
    let known = config.templates().iter().find(|it| it.name().eq_ignore_ascii_case(&name));
    known.cloned().with_context(|| {
        let names: Vec<_> = config.templates().iter().map(|it| it.name()).collect();
        format!("write one of {}", names.join(", "))
    })
}

/// The number of calls proved, or the counterexample with the fewest ranks.
fn prove(
    template: &dyn Template,
    max_ranks: usize,
    bar: &ProgressBar,
) -> Result<usize, Counterexample> {
    let at = |size| match schedule::verify(template, size..=size) {
        Err(it) if it.flaw.kind == FlawKind::SuitsNothing => Ok(0),
        outcome => outcome,
    };
    let sizes = (1..=max_ranks).into_par_iter();
    let outcomes: Vec<_> = sizes.map(at).inspect(|_| bar.inc(1)).collect();
    outcomes.into_iter().sum()
}

#[cfg(test)]
mod tests {
    use rankwise::Collective;
    use rankwise::schedule::{Outline, Steps, Task};

    use super::*;

    /// A broadcast that forgets all ranks but the one after the root.
    struct Forgetful;

    impl Template for Forgetful {
        fn name(&self) -> &str {
            "forgetful"
        }

        fn outline(&self, task: &Task) -> Option<Outline> {
            (task.collective() == Collective::Broadcast && task.size() > 1).then(Outline::whole)
        }

        fn steps(&self, s: &mut Steps) {
            if s.rank() == s.root() {
                s.send([0], s.after(1));
            } else if s.before(1) == s.root() {
                s.receive([0], s.root());
            }
        }
    }

    #[test]
    fn the_smallest_counterexample_fails_the_command() {
        let verify = |max_ranks| Args { max_ranks, templates: vec![Arc::new(Forgetful)] }.execute();
        assert!(verify(2).is_ok() && verify(3).is_err());
        let found = prove(&Forgetful, 9, &ProgressBar::hidden()).unwrap_err();
        assert!(found.call.starts_with("broadcast among 3 ranks"), "{found}");
    }
}
