//! How every contender is timed: the slowest rank's mean per call, in the median of five batches.
//!
//! `xtask/peers/timing.h` is the same in C; change the two together.

use std::time::{Duration, Instant};

use rankwise::{Op, Result};

use crate::trial::{Number, Trial};

const BATCHES: usize = 5;
const FEWEST_CALLS: u32 = 2;
const MOST_CALLS: u32 = 20_000;
const BATCH_SECONDS: f64 = 0.01;

/// A `refill` is copied over the input before each call, as an application would write new data.
pub(crate) fn microseconds_per_call<T: Number>(
    trial: &mut Trial<'_, T>,
    refill: Option<&[T]>,
) -> Result<f64> {
    batch(trial, refill, FEWEST_CALLS)?; // warms up
    let fit = BATCH_SECONDS / batch(trial, refill, FEWEST_CALLS)?;
    let calls = (fit as u32).clamp(FEWEST_CALLS, MOST_CALLS);
    let mut times = [0.0; BATCHES];
    for time in &mut times {
        *time = batch(trial, refill, calls)?;
    }
    times.sort_by(f64::total_cmp);
    Ok(times[BATCHES / 2] * 1e6)
}

/// Seconds a call, the same number on every rank.
pub(crate) fn batch<T: Number>(
    trial: &mut Trial<'_, T>,
    refill: Option<&[T]>,
    calls: u32,
) -> Result<f64> {
    let mut spent = Duration::ZERO;
    trial.comm.barrier()?;
    if let Some(data) = refill {
        for _ in 0..calls {
            trial.refill(data);
            trial.comm.barrier()?;
            let start = Instant::now();
            trial.call()?;
            spent += start.elapsed();
        }
    } else {
        let start = Instant::now();
        for _ in 0..calls {
            trial.call()?;
        }
        spent = start.elapsed();
    }
    let mut slowest = [spent.as_secs_f64() / f64::from(calls)];
    trial.comm.all_reduce(&mut slowest, Op::Max)?;
    Ok(slowest[0])
}
