//! Checks and times rankwise's collectives on f32 with sum.
//!
//! This is the twin of `xtask/peers/mpi_bench.c`, with the same arguments, data, checks, timing and
//! output. Change the two together. Only `shared`, `bf16` and the subcommands have no twin.
#![forbid(unsafe_code)]

mod plans;
mod runtime;
mod templates;
mod timing;
mod trial;

use std::ops::DerefMut;

use anyhow::{Result, ensure};
use clap::{ArgAction, Parser, Subcommand, ValueEnum};
use rankwise::{Communicator, Topology, bf16};

use crate::trial::{Collective, Number, Trial, value};

/// Prints `collective,ranks,bytes,microseconds` for each collective and size.
#[derive(Parser)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
struct Arguments {
    #[command(subcommand)]
    survey: Option<Survey>,
    #[arg(required = true, num_args = 1, value_delimiter = ',', action = ArgAction::Set)]
    collectives: Vec<Collective>,
    /// The larger of a rank's input and output, as in nccl-tests.
    #[arg(required = true, num_args = 1, value_delimiter = ',', action = ArgAction::Set)]
    bytes: Vec<usize>,
    options: Vec<Mode>,
}

#[derive(Subcommand)]
enum Survey {
    /// Prints `bytes,name,label,simulated,round,round…` in microseconds for the automatic all-reduce
    /// and for each template.
    Templates(templates::Options),
    /// Prints `collective,bytes,label,milliseconds` for the making of plans. It needs no launcher.
    Plans { hosts: Topology },
    /// Prints `name,microseconds` for communicators, requests, groups and `alloc`, on 2 ranks.
    Runtime,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Mode {
    /// Rewrites the input before each call, and times only the call.
    Fresh,
    /// Has one buffer for input and output. For all_reduce alone.
    InPlace,
    /// Takes the buffers from the library's allocator.
    Shared,
    /// Sums bf16 in place of f32.
    Bf16,
}

fn main() -> Result<()> {
    let Arguments { survey, collectives, bytes, options } = Arguments::parse();
    match survey {
        Some(Survey::Templates(options)) => templates::run(&options),
        Some(Survey::Plans { hosts }) => plans::run(hosts),
        Some(Survey::Runtime) => runtime::run(),
        None => contend(&collectives, &bytes, &options),
    }
}

fn contend(collectives: &[Collective], bytes: &[usize], options: &[Mode]) -> Result<()> {
    let comm = Communicator::from_env()?;
    let measure = if options.contains(&Mode::Bf16) { measure::<bf16> } else { measure::<f32> };
    for &collective in collectives {
        let sizes = if collective == Collective::Barrier { &bytes[..1] } else { bytes };
        for &bytes in sizes {
            let time = measure(&comm, collective, bytes, options)?;
            if comm.rank() == 0 {
                println!("{collective},{},{bytes},{time:.3}", comm.size());
            }
        }
    }
    Ok(())
}

/// Checks one call, then returns the microseconds that a call takes.
fn measure<T: Number>(
    comm: &Communicator,
    collective: Collective,
    bytes: usize,
    options: &[Mode],
) -> Result<f64> {
    let in_place = options.contains(&Mode::InPlace);
    ensure!(!in_place || collective == Collective::AllReduce, "no in-place form: {collective}");
    let count = bytes / size_of::<T>();
    let buffer = || -> Result<Box<dyn DerefMut<Target = [T]>>> {
        if options.contains(&Mode::Shared) {
            Ok(Box::new(comm.alloc::<T>(count)?))
        } else {
            Ok(Box::new(vec![T::nearest(0.0); count]))
        }
    };
    let master: Vec<_> = (0..count).map(|i| T::nearest(value(comm.rank(), i))).collect();
    let (mut input, mut output) = (buffer()?, buffer()?);
    input.copy_from_slice(&master);
    output.fill(T::nearest(-1.0));

    let mut trial = Trial { comm, collective, in_place, input: &mut input, output: &mut output };
    trial.refill(&master);
    trial.call()?;
    ensure!(trial.is_right(), "wrong result: {collective} of {bytes} bytes");
    let refill = options.contains(&Mode::Fresh).then_some(&*master);
    Ok(timing::microseconds_per_call(&mut trial, refill)?)
}
