//! The calls that two ranks time. Each is one message, or one in each direction, for each tile.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use anyhow::Result;
use bytemuck::{Pod, Zeroable};
use rankwise::{Communicator, Config, Op, Topology};

/// What makes the calls so simple.
pub(super) const TEMPLATES: &str = "all_reduce=mesh-one-shot,all_gather=mesh,broadcast=star";

/// The tiles of a large call: enough to overlap, and few enough to stay in cache as tiles do.
pub(super) const TILES: usize = 4;

/// A batch of calls is sized to last this long, which seldom lets another process cut in.
const BATCH_NS: f64 = 5e5;
/// With fewer calls, how a batch starts and ends would count.
const LEAST_REPEATS: u32 = 4;
/// The batches of one call go on for about this long, but there are at least so many.
const PROBE_NS: f64 = 1e8;
const LEAST_BATCHES: usize = 5;

/// The nanoseconds that each call takes, when it is made again and again.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Timings {
    /// A call in a group of one, which sends nothing.
    pub(super) idle: f64,
    /// What a send and a receive add to two idle calls, when neither has to wait.
    pub(super) handling: f64,
    /// Both send an element, and wait for the other's.
    pub(super) small_swap: f64,
    /// The same with `large_bytes`.
    pub(super) large_swap: f64,
    /// A large swap in which each rank adds what it gets to what it has.
    pub(super) large_sum: f64,
    pub(super) large_bytes: f64,
}

/// What only a real network needs.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct WireTimings {
    /// What a swap takes longer for each further byte, once the link is full.
    pub(super) byte: f64,
    /// As [`Timings::handling`], for a message of `tile_bytes`.
    pub(super) tile_handling: f64,
    pub(super) tile_bytes: f64,
}

pub(super) fn wire(pair: &Communicator) -> Result<WireTimings> {
    // Short enough for a socket's buffer, so that a send doesn't wait for the wire.
    const TILE: usize = 64 << 10;
    const SWAPS: [usize; 2] = [2 << 20, 10 << 20];
    let [mut short, mut long] = SWAPS.map(|bytes| vec![1_u8; 2 * bytes]);
    let [short, long] = quiet_times(
        pair,
        [&mut || pair.all_gather_in_place(&mut short), &mut || pair.all_gather_in_place(&mut long)],
    )?;
    let byte = (long - short) / (SWAPS[1] - SWAPS[0]) as f64;
    Ok(WireTimings { byte, tile_handling: handling_ns(pair, TILE)?, tile_bytes: TILE as f64 })
}

pub(super) fn link(pair: &Communicator) -> Result<Timings> {
    let alone = Communicator::new(&Config::default())?;
    let large_bytes = TILES * Config::default().selector(Topology::one_host(2))?.model().slot_size;
    let floats = |bytes| vec![1.0_f32; bytes / size_of::<f32>()];
    let [input, mut sums, mut swapped] = [1, 1, 2].map(|n| floats(n * large_bytes));

    let [idle, small_swap, large_swap, large_sum] = quiet_times(
        pair,
        [
            &mut || alone.broadcast(&mut [0.0_f32], 0),
            &mut || pair.all_gather_in_place(&mut [0.0_f32; 2]),
            // In place, because the model has no price for a copy within a rank.
            &mut || pair.all_gather_in_place(&mut swapped),
            &mut || pair.all_reduce_into(&input, &mut sums, Op::Sum),
        ],
    )?;
    let handling = handling_ns(pair, 4)?;
    let large_bytes = large_bytes as f64;
    Ok(Timings { idle, handling, small_swap, large_swap, large_sum, large_bytes })
}

/// Rank 0 sends, pauses until the answer is sure to be there, and receives it. That hides the
/// latency, and the same in a group of one shows what the pause and the calls themselves take.
fn handling_ns(pair: &Communicator, bytes: usize) -> Result<f64> {
    let alone = &Communicator::new(&Config::default())?;
    let pause = Duration::from_nanos((4.0 * hop_of(pair, bytes)?) as u64);
    let message = RefCell::new(vec![0_u8; bytes]);
    let ask = |comm: &Communicator| {
        comm.broadcast(&mut message.borrow_mut(), 0)?;
        let start = Instant::now();
        while pair.rank() == 0 && start.elapsed() < pause {}
        comm.broadcast(&mut message.borrow_mut(), comm.size() - 1)
    };
    let [answered, unanswered] = quiet_times(pair, [&mut || ask(pair), &mut || ask(alone)])?;
    Ok(answered - unanswered)
}

/// The time of one message, when each is the answer to the one before.
pub(super) fn hop_ns(pair: &Communicator) -> Result<f64> {
    hop_of(pair, 4)
}

fn hop_of(pair: &Communicator, bytes: usize) -> Result<f64> {
    let mut message = vec![0_u8; bytes];
    let mut there_and_back = || (0..2).try_for_each(|root| pair.broadcast(&mut message, root));
    let [round_trip] = quiet_times(pair, [&mut there_and_back])?;
    Ok(round_trip / 2.0)
}

type Call<'a> = &'a mut dyn FnMut() -> rankwise::Result<()>;

/// The time of each call when nothing disturbs it: the lower quartile of its batches. Those take
/// turns, so that a drift in the machine's speed cancels in the differences between calls.
fn quiet_times<const N: usize>(pair: &Communicator, mut calls: [Call; N]) -> Result<[f64; N]> {
    let mut samples = [const { Vec::new() }; N];
    let mut repeats = [LEAST_REPEATS; N];
    let mut spent_ns = 0.0;
    while spent_ns < PROBE_NS * N as f64 || samples[0].len() < LEAST_BATCHES {
        for ((call, repeats), samples) in calls.iter_mut().zip(&mut repeats).zip(&mut samples) {
            // This builds the plan, or brings back the buffers that the other calls have evicted.
            call()?;
            let elapsed_ns = batch_ns(pair, *call, *repeats)?;
            let each_ns = elapsed_ns / f64::from(*repeats);
            samples.push(each_ns);
            *repeats = ((BATCH_NS / each_ns.max(1.0)) as u32).max(*repeats);
            spent_ns += elapsed_ns;
        }
    }
    let quartile = samples[0].len() / 4;
    Ok(samples.map(|mut it| *it.select_nth_unstable_by(quartile, f64::total_cmp).1))
}

/// The slower rank's time, so both get the same.
fn batch_ns(pair: &Communicator, call: Call, repeats: u32) -> Result<f64> {
    pair.barrier()?;
    let start = Instant::now();
    (0..repeats).try_for_each(|_| call())?;
    let mut elapsed = [start.elapsed().as_nanos() as f64];
    pair.all_reduce(&mut elapsed, Op::Max)?;
    Ok(elapsed[0])
}
