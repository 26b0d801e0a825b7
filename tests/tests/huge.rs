//! Calls on very large buffers.

use rankwise::{Communicator, Op};
use rankwise_tests::{Job, as_rank, memory_status, report};

/// Past what an `i32` holds, by an odd number of elements.
const LEN: usize = (1 << 31) + 1_000_003;

/// Depends on all bytes of the position, so that an offset which wraps finds other data.
fn element(rank: usize, at: usize) -> u8 {
    (((2 * at + rank) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8
}

#[test]
#[ignore = "needs over 4 GiB of memory; `cargo xtask test --all` runs it"]
fn an_all_reduce_of_more_than_2_to_the_31_elements() {
    Job::on(2).run(|comm| {
        let mut buffer: Vec<u8> = (0..LEN).map(|at| element(comm.rank(), at)).collect();
        comm.all_reduce(&mut buffer, Op::Sum)?;
        let is_wrong = |&at: &usize| buffer[at] != element(0, at).wrapping_add(element(1, at));
        assert_eq!((0..LEN).find(is_wrong), None);
        Ok(())
    });
}

#[test]
#[ignore = "needs 3 GiB of memory; `cargo xtask test --all` runs it"]
fn ten_times_the_bytes_take_no_more_of_the_library_s_memory() {
    const MIB: usize = 1 << 20;
    as_rank(|config| {
        let (input, mut output) = (vec![1f32; 640 * MIB / 4], vec![1f32; 640 * MIB / 4]);
        let before = memory_status("VmRSS");
        let comm = Communicator::new(&config)?;
        for len in [input.len() / 10, input.len()] {
            comm.all_reduce_into(&input[..len], &mut output[..len], Op::Sum)?;
            report(memory_status("VmHWM") - before);
        }
        Ok(())
    });
    for job in Job::on_each_transport(2) {
        let mut ranks = job.launch();
        for rank in 0..2 {
            let mut peak = || ranks.next_report(rank).parse::<usize>().unwrap();
            let (one, ten) = (peak(), peak());
            println!("{} KiB after 64 MiB, and {} KiB after 640 MiB", one >> 10, ten >> 10);
            // A link's buffers hold a few MiB, and the first call need not touch them all.
            assert!(ten < one + 8 * MIB);
        }
        ranks.succeed();
    }
}
