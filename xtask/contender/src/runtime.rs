//! Times what the Rust API does around its transfers. `xtask/peers/runtime_bench.c` has MPI's side.

use std::time::Instant;

use anyhow::Result;
use rankwise::{Communicator, Op, Operation, Request};

const BATCHES: usize = 15;

/// It times its own work on so many items, and gives seconds.
type Trial = fn(&Communicator, usize) -> rankwise::Result<f64>;

const TRIALS: &[(&str, Trial, usize)] = &[
    ("duplicate + all-reduce + free", duplicate_use_drop, 1000),
    ("all-reduce", all_reduce, 5000),
    ("all-reduce as a request", all_reduce_request, 5000),
    ("wait for any: each of 1000", wait_any, 1000),
    ("wait for any: each of 10000", wait_any, 10_000),
    ("a group: each of 1000", group, 1000),
    ("a group: each of 10000", group, 10_000),
    ("alloc among 1000 holes", alloc, 1000),
    ("alloc among 10000 holes", alloc, 10_000),
];

pub(crate) fn run() -> Result<()> {
    let comm = Communicator::from_env()?;
    for &(name, trial, count) in TRIALS {
        let mut times = [0.0; BATCHES];
        for time in &mut times {
            comm.barrier()?;
            *time = trial(&comm, count)?;
        }
        times.sort_by(f64::total_cmp);
        if comm.rank() == 0 {
            println!("{name},{:.4}", times[BATCHES / 2] / count as f64 * 1e6);
        }
    }
    Ok(())
}

fn timed(work: impl FnOnce() -> rankwise::Result<()>) -> rankwise::Result<f64> {
    let start = Instant::now();
    work().map(|()| start.elapsed().as_secs_f64())
}

fn duplicate_use_drop(comm: &Communicator, count: usize) -> rankwise::Result<f64> {
    timed(|| (0..count).try_for_each(|_| comm.duplicate()?.all_reduce(&mut [0.0], Op::Sum)))
}

fn all_reduce(comm: &Communicator, count: usize) -> rankwise::Result<f64> {
    timed(|| (0..count).try_for_each(|_| comm.all_reduce(&mut [0.0], Op::Sum)))
}

fn all_reduce_request(comm: &Communicator, count: usize) -> rankwise::Result<f64> {
    let mut sum = Operation::all_reduce(vec![0.0], Op::Sum);
    timed(|| {
        for _ in 0..count {
            sum = comm.start(sum).wait()?;
        }
        Ok(())
    })
}

/// One call, which finds only the last request done.
fn wait_any(comm: &Communicator, count: usize) -> rankwise::Result<f64> {
    let peer = 1 - comm.rank();
    let receive = |tag| comm.start(Operation::receive(vec![0u8], peer, tag as u32));
    let mut requests: Vec<_> = (0..count).map(receive).collect();
    comm.barrier()?;
    comm.send(&[0u8], peer, count as u32 - 1)?;
    timed(|| {
        let index = Request::wait_any(&requests).expect("there are some");
        Ok(requests.swap_remove(index).wait().map(drop)?)
    })
}

fn group(comm: &Communicator, count: usize) -> rankwise::Result<f64> {
    let sums = (0..count).map(|_| Operation::all_reduce(vec![0.0], Op::Sum));
    let group = comm.start(Operation::group(sums.collect())).wait()?;
    let start = Instant::now();
    let _group = comm.start(group).wait()?;
    Ok(start.elapsed().as_secs_f64())
}

fn alloc(comm: &Communicator, holes: usize) -> rankwise::Result<f64> {
    let mut kept: Vec<_> = (0..2 * holes).map(|_| comm.alloc::<u8>(1)).collect::<Result<_, _>>()?;
    let mut is_even = false;
    kept.retain(|_| {
        is_even = !is_even;
        is_even
    });
    timed(|| (0..holes).try_for_each(|_| comm.alloc::<u8>(5000).map(drop)))
}
