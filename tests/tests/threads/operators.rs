//! Operators that a program defines.

use rankwise::{Arguments, Collective, Communicator, Reduction, Result, UserOp};
use rankwise_tests::Job;

use crate::templates::under_each_template;

/// x ↦ ax + b, and a count. No two commute, and no slot holds a whole number of them.
type Map = [u32; 3];

fn compose([a, b, m]: Map, [c, d, n]: Map) -> Map {
    [c.wrapping_mul(a), c.wrapping_mul(b).wrapping_add(d), m + n]
}

fn maps(rank: usize, len: usize) -> Vec<Map> {
    (0..len).map(|at| [(2 * (at + rank) + 3) as u32, (at ^ (rank * 77)) as u32, 1]).collect()
}

fn check_each_reduction(
    comm: &Communicator,
    op: &UserOp<Map>,
    combine: fn(Map, Map) -> Map,
) -> Result<()> {
    let (rank, size) = (comm.rank(), comm.size());
    for block in [0, 1, 23_003] {
        let input = maps(rank, block * size);
        let over = |ranks: usize| {
            let step = |sums: Vec<Map>, next: Vec<Map>| {
                sums.into_iter().zip(next).map(|(a, b)| combine(a, b)).collect()
            };
            (0..ranks).map(|rank| maps(rank, input.len())).reduce(step)
        };
        let (whole, mut output) = (over(size).unwrap(), input.clone());
        comm.all_reduce(&mut output, op)?;
        assert!(output == whole);
        comm.scan_into(&input, &mut output, op)?;
        assert!(Some(&output) == over(rank + 1).as_ref());
        comm.exclusive_scan_into(&input, &mut output, op)?;
        assert!(output == over(rank).unwrap_or(input.clone()), "rank 0's is left as it is");
        comm.reduce_into(&input, &mut output, op, size / 2)?;
        assert!(rank != size / 2 || output == whole);
        comm.reduce_scatter(&input, &mut output[..block], op)?;
        assert!(output[..block] == whole[rank * block..][..block]);
    }
    Ok(())
}

#[test]
fn an_ordered_operator_sees_the_ranks_in_order_wherever_they_sit() {
    let interleaved = Job::new(rankwise::Topology::from_places("abaab".chars()));
    // A template that can't keep the order is passed over.
    for job in [Job::on(1), Job::on(2), Job::on(4), interleaved]
        .into_iter()
        .chain(under_each_template(&Job::on("2,1")))
    {
        job.run(|comm| check_each_reduction(comm, &UserOp::ordered(compose), compose));
    }
}

#[test]
fn a_commutative_operator_runs_under_each_template() {
    for job in under_each_template(&Job::on("2,2")) {
        job.run(|comm| check_each_reduction(comm, &UserOp::commutative(Map::max), Map::max));
    }
}

#[test]
fn a_template_that_is_forced_against_the_order_is_refused() {
    Job::on(3).forcing("all_reduce=ring").run(|comm| {
        let refusal = comm.all_reduce(&mut maps(0, 1), &UserOp::ordered(compose)).unwrap_err();
        assert!(refusal.to_string().contains("can't be done by ring in rank order"), "{refusal}");
        Ok(())
    });
}

#[test]
fn an_operator_on_bytes_gets_the_lower_ranks_on_the_left() {
    let keep_first_byte = |size: usize| {
        let combine = move |left: &[u8], right: &mut [u8]| {
            (0..left.len()).step_by(size).for_each(|at| right[at] = left[at]);
        };
        let reduction = Reduction::of_bytes(size.try_into().unwrap(), false, combine);
        Arguments::reducing_by(Collective::AllReduce, reduction)
    };
    Job::on(3).run(|comm| {
        let mut bytes = vec![comm.rank() as u8; 3 * 1025];
        let refusal = comm.run(&keep_first_byte(1025), None, &mut bytes).unwrap_err();
        assert!(refusal.to_string().ends_with("has elements over 1024 bytes"), "{refusal}");
        comm.run(&keep_first_byte(3), None, &mut bytes)?;
        assert_eq!(bytes, [0, 2, 2].repeat(1025));
        Ok(())
    });
}
