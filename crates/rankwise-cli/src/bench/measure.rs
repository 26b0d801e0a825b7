//! Times and checks a case on every rank.

use std::ops::DerefMut;
use std::time::Instant;

use anyhow::{Context, Result};
use bytemuck::{Pod, Zeroable, cast_slice_mut};
use rankwise::Communicator;

use super::args::{Average, Buffers, Method};
use super::call::Place;
use super::case::Case;
use super::check::{self, Placement, Trial};
use super::pattern;
use super::report::{Measurement, Row};

/// Memory in words, which suit the alignment of every element type.
type Memory = Box<dyn DerefMut<Target = [u64]>>;

pub(super) struct Bench<'a> {
    comm: &'a Communicator,
    method: Method,
    memory: [Memory; 2],
    place: Place,
}

/// What one rank found.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Sample {
    seconds: f64,
    wrong: u64,
}

impl<'a> Bench<'a> {
    pub(super) fn new(comm: &'a Communicator, method: Method, bytes: usize) -> Result<Self> {
        let allocate = || {
            allocate(comm, method.buffers, bytes.div_ceil(size_of::<u64>()))
                .with_context(|| format!("can't allocate {bytes} bytes; lower --maxbytes"))
        };
        let place = Place::of(comm, method.buffers)?;
        Ok(Self { comm, method, memory: [allocate()?, allocate()?], place })
    }

    /// Measures a case together with the other ranks, of which rank 0 gets the row.
    pub(super) fn measure(&mut self, case: &Case) -> Result<Option<Row>> {
        let out_of_place = self.measure_placed(case, Placement::OutOfPlace)?;
        let in_place = self.measure_placed(case, Placement::InPlace)?;
        Ok(out_of_place.zip(in_place).map(|(apart, in_place)| Row::new(case, apart, in_place)))
    }

    fn measure_placed(&mut self, case: &Case, placement: Placement) -> Result<Option<Measurement>> {
        let ours =
            Sample { seconds: self.time(case, placement)?, wrong: self.check(case, placement)? };
        let mut samples = vec![Sample::zeroed(); case.ranks];
        self.comm.gather(&[ours], &mut samples, 0)?;
        if self.comm.rank() != 0 {
            return Ok(None);
        }

        let times: Vec<_> = samples.iter().map(|sample| sample.seconds).collect();
        let wrong = samples.iter().map(|sample| sample.wrong).sum();
        let checked = self.method.checks > 0;
        let seconds = pick(self.method.average, &times);
        Ok(Some(Measurement::new(case, seconds, checked.then_some(wrong))))
    }

    /// The seconds that a call takes on this rank.
    fn time(&mut self, case: &Case, placement: Placement) -> Result<f64> {
        let (comm, Method { iters, warmup_iters, .. }) = (self.comm, self.method);
        let trial = trial(&mut self.memory, case, comm.rank(), placement, 0);
        if let (None, Some(element)) = (&trial.input, pattern::steady_element(case)) {
            check::repeat(&element.repeat(case.count.clamp(1, pattern::PERIOD)), trial.buffer);
        }
        let mut caller = self.place.caller(comm, case, trial)?;

        caller.call(warmup_iters)?;
        comm.barrier()?;
        let start = Instant::now();
        caller.call(iters)?;
        let elapsed = start.elapsed();
        // A rank that went on to fill its buffers would slow down those still being timed.
        comm.barrier()?;
        Ok(elapsed.as_secs_f64() / f64::from(iters))
    }

    /// The wrong elements on this rank, over all rounds.
    fn check(&mut self, case: &Case, placement: Placement) -> Result<u64> {
        let comm = self.comm;
        let mut wrong = 0;
        for round in 1..=self.method.checks {
            let trial = trial(&mut self.memory, case, comm.rank(), placement, round);
            let mut caller = self.place.caller(comm, case, trial)?;
            caller.call(1)?;
            wrong += caller.finish()?.count_wrong();
        }
        Ok(wrong)
    }
}

fn trial<'a>(
    memory: &'a mut [Memory; 2],
    case: &Case,
    rank: usize,
    placement: Placement,
    round: u32,
) -> Trial<'a> {
    Trial::new(case, rank, placement, round, memory.each_mut().map(|words| cast_slice_mut(words)))
}

fn allocate(comm: &Communicator, buffers: Buffers, words: usize) -> Result<Memory> {
    match buffers {
        Buffers::Shared => Ok(Box::new(comm.alloc::<u64>(words)?)),
        Buffers::Private | Buffers::Cuda => {
            let mut memory = Vec::new();
            memory.try_reserve_exact(words)?;
            memory.resize(words, 0);
            Ok(Box::new(memory))
        }
    }
}

fn pick(average: Average, times: &[f64]) -> f64 {
    match average {
        Average::Rank0 => times[0],
        Average::Mean => times.iter().sum::<f64>() / times.len() as f64,
        Average::Min => times.iter().copied().fold(f64::INFINITY, f64::min),
        Average::Max => times.iter().copied().fold(0.0, f64::max),
    }
}

#[cfg(test)]
mod tests {
    use clap::ValueEnum;

    use super::*;

    #[test]
    fn averages_are_numbered_as_in_nccl_tests() {
        let time = |flag| pick(Average::from_str(flag, false).unwrap(), &[2.0, 9.0, 1.0]);
        assert_eq!(["0", "1", "2", "3"].map(time), [2.0, 4.0, 1.0, 9.0]);
    }
}
