//! Lengths that don't fit 32 bits. This needs 9 GiB on the GPU.

use fastrand::Rng;
use rankwise_gpu::cudarc::driver::CudaSlice;
use rankwise_gpu::{Op, Scan};

use crate::rig::{POISON, Rig};

const COUNT: usize = (1 << 32) + 70_001;
/// The input repeats after this prime number of bytes, so an index that wraps finds other data.
const PERIOD: usize = 16_777_259;

fn periods() -> impl Iterator<Item = std::ops::Range<usize>> {
    (0..COUNT).step_by(PERIOD).map(|start| start..COUNT.min(start + PERIOD))
}

/// Checks each period of `output` against what `expected` makes of its number.
fn check(rig: &Rig, output: &CudaSlice<u8>, what: &str, expected: impl Fn(usize) -> Vec<u8>) {
    let mut found = vec![0; PERIOD];
    for (number, range) in periods().enumerate() {
        let found = &mut found[..range.len()];
        rig.stream.memcpy_dtoh(&output.slice(range), found).unwrap();
        assert!(*found == expected(number)[..found.len()], "{what}: period {number} is wrong");
    }
}

#[test]
#[ignore = "needs a GPU: cargo xtask gpu"]
fn every_kernel_passes_four_thousand_million_elements() {
    let mut rig = Rig::new();
    let mut period = vec![0u8; PERIOD];
    Rng::with_seed(4).fill(&mut period);
    let repeated = |bytes: &[u8]| {
        let once = rig.stream.clone_htod(bytes).unwrap();
        let mut all = rig.stream.alloc_zeros::<u8>(COUNT).unwrap();
        for range in periods() {
            rig.stream.memcpy_dtod(&once.slice(..range.len()), &mut all.slice_mut(range)).unwrap();
        }
        all
    };
    let (input, mut output) = (repeated(&period), repeated(&vec![POISON; PERIOD]));

    rig.queue.fold(Op::Sum, &[&input, &input, &input], &mut output).unwrap();
    check(&rig, &output, "fold", |_| period.iter().map(|x| x.wrapping_mul(3)).collect());

    let mut sum = 0u64;
    let sums: Vec<_> = period.iter().map(|&x| (sum += u64::from(x), sum).1).collect();
    let bytes: Vec<_> = sums.iter().map(|&sum| sum as u8).collect();
    rig.queue.scan(Scan::Inclusive, Op::Sum, &input, &mut output).unwrap();
    check(&rig, &output, "scan", |number| {
        let before = (number as u64 * sum) as u8;
        bytes.iter().map(|x| x.wrapping_add(before)).collect()
    });

    let total = (COUNT / PERIOD) as u64 * sum + sums[COUNT % PERIOD - 1];
    let average = (total / COUNT as u64) as u8;
    rig.queue.scan(Scan::Inclusive, Op::Avg, &input, &mut output).unwrap();
    rig.queue.reduce(Op::Sum, &input, &mut output.slice_mut(COUNT - 3..COUNT - 2)).unwrap();
    rig.queue.reduce(Op::Avg, &input, &mut output.slice_mut(COUNT - 2..COUNT - 1)).unwrap();
    let last = rig.stream.clone_dtoh(&output.slice(COUNT - 3..)).unwrap();
    assert_eq!(last, [total as u8, average, average]);
}
