//! Tests each warp and block primitive alone, through the kernels of `probes.cu`.

use std::ffi::CStr;

use cudarc::driver::{DevicePtr, DevicePtrMut};

use crate::geometry::{SCAN_VECTORS, SCRATCH_BYTES, VECTOR, WARP};
use crate::program::{Family, Program};
use crate::{DataType, Gpu, Op, Result};

const POISON: u64 = 0xa5a5_a5a5_a5a5_a5a5;
const NEUTRAL: u64 = 1 << 32;
const LANE_OUTPUTS: usize = 10;

/// Runs a probe in `blocks` of `threads`, and returns its `outputs` words.
fn run(
    kernel: &CStr,
    (blocks, threads): (usize, usize),
    input: &[u64],
    argument: u64,
    outputs: usize,
) -> Result<Vec<u64>> {
    let gpu = Gpu::open(0)?;
    let stream = gpu.context().default_stream();
    let module = gpu.module(Program::new(Family::Probes, DataType::U64, Op::Sum))?;
    let function =
        module.kernel(Family::Probes.kernels().iter().position(|it| *it == kernel).unwrap());
    let input = stream.clone_htod(input)?;
    let mut output = stream.clone_htod(&vec![POISON; outputs])?;
    let probe = [input.device_ptr(&stream).0, output.device_ptr_mut(&stream).0, argument];
    // SAFETY: each test sizes the buffers for its probe.
    unsafe { function.launch(&stream, blocks, threads, &probe) }?;
    Ok(stream.clone_dtoh(&output)?)
}

/// Maps with odd factors, so that composing them loses nothing.
fn maps(count: usize) -> Vec<u64> {
    let mut random = fastrand::Rng::with_seed(count as u64);
    (0..count).map(|_| random.u64(..) | NEUTRAL).collect()
}

/// `Compose` of `probes.cu`.
fn compose(first: u64, then: &u64) -> u64 {
    let a = (then >> 32) as u32;
    let b = a.wrapping_mul(first as u32).wrapping_add(*then as u32);
    u64::from(a.wrapping_mul((first >> 32) as u32)) << 32 | u64::from(b)
}

fn composed(maps: &[u64]) -> u64 {
    maps.iter().fold(NEUTRAL, compose)
}

/// What `try_lanes` writes when just these lanes of a warp call it.
fn lane_outputs(lanes: &[u64]) -> Vec<u64> {
    let outputs = (0..lanes.len()).flat_map(|lane| {
        let any = lanes.iter().any(|value| value % 16 == 0);
        let shared = [(1 << lanes.len()) - 1, any.into(), lanes[lanes.len() - 1 - lane]];
        let scans = [1, 2, 4, 8, 16, 32].map(|width| composed(&lanes[lane - lane % width..=lane]));
        shared.into_iter().chain([composed(lanes)]).chain(scans)
    });
    outputs.collect()
}

/// Checks what passes through a stage, and returns the most lanes that share a bank in one access.
fn worst_bank_conflict(kernel: &CStr) -> usize {
    let vectors = WARP * SCAN_VECTORS;
    let input = maps(2 * vectors);
    let output = run(kernel, (1, WARP), &input, 0, 4 * vectors).unwrap();
    let (data, slots) = output.split_at(input.len());
    for (vector, (before, after)) in input.chunks(2).zip(data.chunks(2)).enumerate() {
        let stamp = ((vector % SCAN_VECTORS) << 32 | (vector / SCAN_VECTORS)) as u64;
        assert_eq!(after, [before[0] ^ stamp, !before[1]], "vector {vector}");
    }
    // The 32 banks of 4 bytes serve eight lanes' vectors at a time.
    let sharing = |eight: &[u64], slot: u64| eight.iter().filter(|it| *it % 8 == slot % 8).count();
    slots.chunks(8).flat_map(|eight| eight.iter().map(|&slot| sharing(eight, slot))).max().unwrap()
}

mod gpu_primitives {
    use super::*;

    #[test]
    #[ignore = "needs a GPU: cargo xtask gpu"]
    fn the_mask_of_a_partial_last_warp_names_just_its_lanes() {
        for threads in 1..=3 * WARP {
            let input = maps(threads);
            let output = run(c"present_lanes", (1, threads), &input, 0, threads * LANE_OUTPUTS);
            let expected: Vec<_> = input.chunks(WARP).flat_map(lane_outputs).collect();
            assert_eq!(output.unwrap(), expected, "{threads} threads");
        }
    }

    #[test]
    #[ignore = "needs a GPU: cargo xtask gpu"]
    fn some_lanes_vote_shuffle_and_scan_while_the_others_wait() {
        for count in 1..=WARP {
            let input = maps(count);
            let output = run(c"first_lanes", (1, WARP), &input, count as u64, WARP * LANE_OUTPUTS);
            let mut expected = lane_outputs(&input);
            expected.resize(WARP * LANE_OUTPUTS, POISON);
            assert_eq!(output.unwrap(), expected, "{count} lanes");
        }
    }

    #[test]
    #[ignore = "needs a GPU: cargo xtask gpu"]
    fn a_block_of_any_size_scans_in_order() {
        for threads in [1, 31, 32, 33, 100, 161, 256, 512, 1000, 1024] {
            let input = maps(threads);
            let output = run(c"block_scans", (1, threads), &input, 0, 2 * threads).unwrap();
            let expected = (0..threads).flat_map(|i| [composed(&input[..i]), composed(&input)]);
            assert_eq!(output, expected.collect::<Vec<_>>(), "{threads} threads");
        }
    }

    #[test]
    #[ignore = "needs a GPU: cargo xtask gpu"]
    fn each_tile_looks_back_on_all_before_it_in_order() {
        let stream = Gpu::open(0).unwrap().context().default_stream();
        let mut scratch = stream.alloc_zeros::<u8>(SCRATCH_BYTES).unwrap();
        let (address, _) = scratch.device_ptr_mut(&stream);
        for tiles in [1, 2, 31, 32, 33, 1023, 1024, 1025, 3000, 5] {
            let input = maps(tiles);
            let output = run(c"look_backs", (tiles, WARP), &input, address, tiles).unwrap();
            let expected: Vec<_> = (0..tiles).map(|tile| composed(&input[..tile])).collect();
            assert_eq!(output, expected, "{tiles} tiles");
        }
    }

    #[test]
    #[ignore = "needs a GPU: cargo xtask gpu"]
    fn a_row_moves_between_any_two_misalignments_and_touches_nothing_else() {
        let row = WARP * VECTOR;
        let words = (WARP + 1) * VECTOR / 8;
        let bytes =
            |words: &[u64]| words.iter().flat_map(|it| it.to_le_bytes()).collect::<Vec<_>>();
        let input = maps(words);
        for (from, to) in (1..VECTOR).flat_map(|from| (1..VECTOR).map(move |to| (from, to))) {
            let output = run(c"misaligned_row", (1, WARP), &input, (to << 8 | from) as u64, words);
            let mut expected = bytes(&vec![POISON; words]);
            expected[to..][..row].copy_from_slice(&bytes(&input)[from..][..row]);
            assert_eq!(bytes(&output.unwrap()), expected, "from {from} to {to}");
        }
    }

    /// The bundle's part `conflicts` runs this under Nsight Compute, which must agree.
    #[test]
    #[ignore = "needs a GPU: cargo xtask gpu"]
    fn the_stage_has_no_bank_conflicts_where_the_usual_padding_leaves_some() {
        assert_eq!(worst_bank_conflict(c"stage_unpadded"), 8);
        assert_eq!(worst_bank_conflict(c"stage_padded_like_words"), 4);
        assert_eq!(worst_bank_conflict(c"stage_swizzled"), 1);
    }
}

/// A wrong mask often gives the right answer. This shows that a clean synccheck means something.
mod gpu_mistakes {
    use std::env;
    use std::process::Command;

    use super::*;

    const LANES_VARIABLE: &str = "PROBE_MASK_LANES";

    #[test]
    #[ignore = "needs a GPU: cargo xtask gpu"]
    fn synccheck_catches_a_mask_that_omits_a_caller() {
        if let Ok(lanes) = env::var(LANES_VARIABLE) {
            run(c"wrong_mask", (1, WARP), &maps(WARP), lanes.parse().unwrap(), WARP).unwrap();
            return;
        }
        let report = |lanes: usize| {
            let output = Command::new("compute-sanitizer")
                .arg("--tool=synccheck")
                .arg(env::current_exe().unwrap())
                .args(["--ignored", "synccheck_catches_a_mask_that_omits_a_caller"])
                .env(LANES_VARIABLE, lanes.to_string())
                .output()
                .expect("compute-sanitizer, of the CUDA toolkit, should be on the path");
            String::from_utf8_lossy(&output.stdout).into_owned()
        };
        let right = report(WARP);
        let wrong = report(WARP - 1);
        assert!(right.contains("1 passed") && right.contains("ERROR SUMMARY: 0 errors"), "{right}");
        assert!(wrong.contains("Barrier error") && wrong.contains("wrong_mask"), "{wrong}");
    }
}
