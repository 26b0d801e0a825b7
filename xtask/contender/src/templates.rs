//! Races the selector's all-reduce against each template, forced.
//!
//! A machine's speed drifts by more than templates differ. So one job has a communicator for each
//! entrant, and they take turns in batches of about a millisecond.

use anyhow::{Context, Result, ensure};
use rankwise::schedule::{Simulation, Volume};
use rankwise::{Communicator, Config, Query, Selector};

use crate::timing::batch;
use crate::trial::{Collective, Trial, value};

const BATCH_SECONDS: f64 = 0.001;

#[derive(clap::Args)]
pub(crate) struct Options {
    #[arg(required = true, value_delimiter = ',')]
    bytes: Vec<usize>,
    /// The cores that the job runs on.
    #[arg(long)]
    cores: usize,
    /// The fewest rounds at a size.
    #[arg(long)]
    rounds: usize,
    /// Rounds go on until their batches have taken this long.
    #[arg(long)]
    seconds: f64,
    /// Rewrites the input before each call, and times only the call.
    #[arg(long)]
    fresh: bool,
}

struct Entrant {
    /// A template's, or `auto`.
    name: String,
    comm: Communicator,
    /// The twin of the one inside `comm`.
    selector: Selector,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let entrants = enter(options.cores)?;
    for &bytes in &options.bytes {
        let count = bytes / size_of::<f32>();
        let times = race(&entrants, count, options)?;
        if entrants[0].comm.rank() == 0 {
            for (entrant, times) in entrants.iter().zip(times) {
                let (label, simulated) = predict(&entrant.selector, count)?;
                let times: Vec<_> = times.iter().map(|time| format!("{:.3}", time * 1e6)).collect();
                println!("{bytes},{},{label},{simulated:.3},{}", entrant.name, times.join(","));
            }
        }
    }
    Ok(())
}

fn all_reduce(count: usize) -> Query {
    Query::new(rankwise::Collective::AllReduce, Volume::new(count, size_of::<f32>()))
}

/// The automatic choice, and then each template that suits the job.
fn enter(cores: usize) -> Result<Vec<Entrant>> {
    let mut config = Config::from_env()?;
    let root = config.root.clone().context("start this with `rankwise run`")?;
    let join = |name: &str, config: &Config| -> Result<Entrant> {
        let comm = Communicator::new(config)?;
        let selector = config.selector_on_one_machine(comm.topology().clone(), cores)?;
        Ok(Entrant { name: name.to_owned(), comm, selector })
    };
    config.template = None;
    let mut entrants = vec![join("auto", &config)?];
    let free = entrants[0].selector.clone();
    let task = free.task(&all_reduce(1));
    for template in config.templates().to_vec().iter().filter(|it| it.outline(&task).is_some()) {
        config.root = Some(format!("{root}-{}", template.name()).parse()?);
        config.template = Some(format!("all_reduce={}", template.name()));
        entrants.push(join(template.name(), &config)?);
    }
    Ok(entrants)
}

/// Each entrant's seconds a call, round by round. All ranks get the same numbers, so all go on
/// for as long.
fn race(entrants: &[Entrant], count: usize, options: &Options) -> Result<Vec<Vec<f64>>> {
    let master: Vec<_> = (0..count).map(|i| value(entrants[0].comm.rank(), i)).collect();
    let (input, output) = (&mut *master.clone(), &mut *vec![0.0; count]);
    let refill = options.fresh.then_some(&*master);
    let (comm, collective) = (&entrants[0].comm, Collective::AllReduce);
    let mut trial = Trial { comm, collective, in_place: false, input, output };

    // A batch is sized by its entrant's best time so far, so that one bad moment doesn't leave it
    // shorter than the others, and less often interrupted.
    let mut best = Vec::new();
    for Entrant { name, comm, .. } in entrants {
        trial.comm = comm;
        trial.output.fill(-1.0);
        trial.call()?;
        ensure!(trial.is_right(), "wrong result: {name} on {count} elements");
        best.push(batch(&mut trial, refill, 1)?);
    }

    let mut times = vec![Vec::new(); entrants.len()];
    let (mut round, mut spent) = (0, 0.0);
    while round < options.rounds || spent < options.seconds {
        // Nobody is always first.
        for turn in (0..entrants.len()).map(|turn| (turn + round) % entrants.len()) {
            trial.comm = &entrants[turn].comm;
            let calls = (BATCH_SECONDS / best[turn]).ceil() as u32;
            if calls > 1 {
                trial.call()?; // The others have pushed its channels out of the cache.
            }
            let time = batch(&mut trial, refill, calls)?;
            best[turn] = best[turn].min(time);
            times[turn].push(time);
            spent += BATCH_SECONDS.max(time * f64::from(calls));
        }
        round += 1;
    }
    Ok(times)
}

/// The selector's choice, and the microseconds that the simulator gives it.
fn predict(selector: &Selector, count: usize) -> Result<(String, f64)> {
    let query = all_reduce(count);
    let choice = selector.select(&query)?;
    let simulation = Simulation::new(selector.model(), &*choice.template, selector.task(&query))?;
    let time = simulation.and_then(|it| it.time_ns(Volume::new(count, size_of::<f32>())));
    let time = time.with_context(|| format!("{} can't be simulated", choice.label))?;
    Ok((choice.label, time / 1e3))
}
