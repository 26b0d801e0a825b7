//! A warm call allocates nothing.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rankwise::{Communicator, Config, Result, Transport};
use rankwise_tests::{Job, as_rank};

use crate::make_every_call;

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

static LIVE_BYTES: AtomicUsize = AtomicUsize::new(0);

/// What this process has allocated and not freed.
pub(crate) fn live_bytes() -> usize {
    LIVE_BYTES.load(Relaxed)
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: it passes everything on to the system's allocator. `realloc` goes through `alloc`.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        LIVE_BYTES.fetch_add(layout.size(), Relaxed);
        // SAFETY: the contracts are the same.
        unsafe { System.alloc(layout) }
    }

    /// The default would touch every page, which the tests of the footprint would see.
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        LIVE_BYTES.fetch_add(layout.size(), Relaxed);
        // SAFETY: the contracts are the same.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, ptr: *mut u8, layout: Layout) {
        LIVE_BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the contracts are the same.
        unsafe { System.dealloc(ptr, layout) }
    }
}

fn allocations_in(work: impl FnOnce() -> Result<()>) -> Result<usize> {
    let before = ALLOCATIONS.get();
    work().map(|()| ALLOCATIONS.get() - before)
}

/// Makes each call once with blocks of about `block`, and then again with counts that shrink.
fn check_warm_calls(
    comm: &Communicator,
    input: &[f32],
    output: &mut [f32],
    block: usize,
) -> Result<()> {
    let mut round = |less: usize| {
        let counts: Vec<_> = (0..comm.size()).map(|rank| block - (less + rank) % 8).collect();
        allocations_in(|| make_every_call(comm, input, output, &counts))
    };
    round(0)?;
    for less in 0..8 {
        assert_eq!(round(less)?, 0, "rank {}, blocks of {block} less {less}", comm.rank());
    }
    Ok(())
}

pub(crate) fn make_warm_calls(config: Config) -> Result<()> {
    // Counts share a plan while they have the same order of magnitude, as these do less 0 to 7.
    const BLOCKS: [usize; 4] = [30, 400, 6 << 10, 300 << 10];
    let comm = Communicator::new(&config)?;
    // A thread's first wait for any lock allocates, and the worker may hold one at any time.
    parking_lot::Condvar::new()
        .wait_for(&mut parking_lot::Mutex::new(()).lock(), Duration::from_millis(1));
    assert_ne!(allocations_in(|| comm.barrier())?, 0, "a cold call shows on the counter");
    let len = BLOCKS[3] * comm.size();
    let mut private = [vec![0.0; len], vec![0.0; len]];
    let mut shared = [comm.alloc(len)?, comm.alloc(len)?];
    // Between hosts, how many tiles overlap depends on timing, and so does the memory that they take.
    let is_one_host = comm.topology().hosts().len() == 1;
    for &block in &BLOCKS[..if is_one_host { 4 } else { 3 }] {
        let [input, output] = &mut private;
        check_warm_calls(&comm, input, output, block)?;
        let [input, output] = &mut shared;
        check_warm_calls(&comm, input, output, block)?;
    }
    Ok(())
}

#[test]
fn a_warm_call_allocates_nothing() {
    as_rank(make_warm_calls);
    for job in [Job::on(2), Job::on(4), Job::on(2).over(Transport::Tcp), Job::on("2,2")] {
        job.launch().succeed();
    }
}
