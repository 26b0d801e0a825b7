//! Calls only enqueue: they can be captured, don't wait, and don't allocate.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicU32, Ordering};

use rankwise_gpu::cudarc::driver::{CudaSlice, result, sys};
use rankwise_gpu::{DataType, Gpu, Op, Queue, Scan};
use rankwise_reduce::Kernel;

use crate::rig::Rig;

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: it passes each call on.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, ptr: *mut u8, layout: Layout) {
        // SAFETY: the contract is the same.
        unsafe { System.dealloc(ptr, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

const COUNT: usize = 300_000;

/// One call of each kind, where each reads what the one before wrote.
struct Chain {
    input: CudaSlice<u64>,
    middle: CudaSlice<u64>,
    total: CudaSlice<u64>,
}

impl Chain {
    fn new(queue: &Queue) -> Self {
        let zeros = |count| queue.stream().alloc_zeros(count).unwrap();
        Self { input: zeros(COUNT), middle: zeros(COUNT), total: zeros(1) }
    }

    fn fill(&mut self, queue: &Queue, value: u64) {
        queue.stream().memcpy_htod(&vec![value; COUNT], &mut self.input).unwrap();
    }

    fn enqueue<const SOURCES: usize>(&mut self, queue: &mut Queue) {
        queue.fold(Op::Sum, &[&self.input; SOURCES], &mut self.middle).unwrap();
        queue.scan_in_place(Scan::Inclusive, Op::Sum, &mut self.middle).unwrap();
        queue.reduce(Op::Sum, &self.middle, &mut self.total).unwrap();
    }

    /// What each element was after the fold, if all is well.
    #[track_caller]
    fn assert_folded_to(&self, queue: &Queue, value: u64) {
        let total = queue.stream().clone_dtoh(&self.total).unwrap();
        assert_eq!(total, [value * (COUNT * (COUNT + 1) / 2) as u64]);
    }
}

fn replays<const SOURCES: usize>(rig: &mut Rig) {
    let mut chain = Chain::new(&rig.queue);
    chain.enqueue::<SOURCES>(&mut rig.queue);
    rig.stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
    chain.enqueue::<SOURCES>(&mut rig.queue);
    let graph = rig.stream.end_capture(sys::CUgraphInstantiate_flags(0)).unwrap().unwrap();
    for value in 1..6 {
        chain.fill(&rig.queue, value);
        // Replays and plain calls may take turns.
        if value == 4 {
            chain.enqueue::<SOURCES>(&mut rig.queue)
        } else {
            graph.launch().unwrap()
        }
        chain.assert_folded_to(&rig.queue, SOURCES as u64 * value);
    }
}

#[test]
#[ignore = "needs a GPU: cargo xtask gpu"]
fn a_captured_graph_replays_on_new_data() {
    let mut rig = Rig::alone();
    replays::<2>(&mut rig);
    replays::<200>(&mut rig);
}

#[test]
#[ignore = "needs a GPU: cargo xtask gpu"]
fn warm_calls_return_while_the_stream_is_held_and_allocate_nothing() {
    let mut rig = Rig::alone();
    let mut chain = Chain::new(&rig.queue);
    chain.enqueue::<2>(&mut rig.queue);
    rig.gpu.prepare_fold(&Kernel::new(DataType::U64, Op::Sum, 1).unwrap()).unwrap();
    chain.fill(&rig.queue, 7);
    // SAFETY: the word is never freed, and the stream only reads it.
    let gate = unsafe {
        let word = result::malloc_host(4, sys::CU_MEMHOSTALLOC_DEVICEMAP).unwrap().cast::<u32>();
        word.write(0);
        sys::cuStreamWaitValue32_v2(rig.stream.cu_stream(), word as u64, 1, 0).result().unwrap();
        AtomicU32::from_ptr(word)
    };

    let before = ALLOCATIONS.get();
    chain.enqueue::<1>(&mut rig.queue);
    chain.enqueue::<20>(&mut rig.queue);
    let allocations = ALLOCATIONS.get() - before;
    let was_held = !rig.stream.record_event(None).unwrap().is_complete();
    gate.store(1, Ordering::Release);

    assert!(was_held);
    assert_eq!(allocations, 0);
    chain.assert_folded_to(&rig.queue, 20 * 7);
}

#[test]
#[ignore = "needs a GPU: cargo xtask gpu"]
fn slices_are_ordered_between_streams() {
    let _turn = Rig::alone();
    // Unlike the rig's, this context tracks each slice's uses.
    let gpu = Gpu::open(0).unwrap();
    let mut queues = [(); 2].map(|()| gpu.queue(&gpu.context().new_stream().unwrap()).unwrap());
    let mut data = queues[0].stream().clone_htod(&vec![1u32; 1 << 24]).unwrap();
    for turn in 0..10 {
        queues[turn % 2].scan_in_place(Scan::Exclusive, Op::Sum, &mut data).unwrap();
    }
    let mut expected = vec![1u32; 1 << 24];
    for _ in 0..10 {
        expected.iter_mut().fold(0u32, |sum, x| sum.wrapping_add(std::mem::replace(x, sum)));
    }
    assert!(queues[0].stream().clone_dtoh(&data).unwrap() == expected);
}

#[test]
#[ignore = "needs a GPU: cargo xtask gpu"]
fn a_graph_may_allocate_its_own_slices() {
    let Rig { stream, queue, .. } = &mut Rig::alone();
    let mut chain = Chain::new(queue);
    chain.fill(queue, 3);
    chain.enqueue::<2>(queue);
    stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
    let mut doubled = stream.alloc_zeros::<u64>(COUNT).unwrap();
    queue.fold(Op::Sum, &[&chain.input; 2], &mut doubled).unwrap();
    queue.reduce(Op::Sum, &doubled, &mut chain.total).unwrap();
    drop(doubled);
    stream.end_capture(sys::CUgraphInstantiate_flags(0)).unwrap().unwrap().launch().unwrap();
    assert_eq!(stream.clone_dtoh(&chain.total).unwrap(), [6 * COUNT as u64]);
}

#[test]
#[ignore = "needs a GPU: cargo xtask gpu"]
fn a_slice_of_another_opening_of_the_gpu_is_ordered_too() {
    let _turn = Rig::alone();
    let [first, second] = [(); 2].map(|()| Gpu::open(0).unwrap());
    let own = first.context().default_stream();
    let mut queue = second.queue(&second.context().new_stream().unwrap()).unwrap();
    let mut ballast = queue.stream().alloc_zeros::<u32>(1 << 28).unwrap();
    let mut counts = own.clone_htod(&[1u32; 3]).unwrap();
    for _ in 0..100 {
        queue.scan_in_place(Scan::Inclusive, Op::Sum, &mut ballast).unwrap();
    }
    queue.scan_in_place(Scan::Inclusive, Op::Sum, &mut counts).unwrap();
    assert_eq!(own.clone_dtoh(&counts).unwrap(), [1, 2, 3]);
}
