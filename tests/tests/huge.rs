//! Counts and offsets beyond 32 bits.

use rankwise::Op;
use rankwise_tests::Job;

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
