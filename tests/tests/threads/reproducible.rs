//! Reproducible mode: the bits are those of a serial loop, whatever else changes.

use rankwise::{Communicator, Op, Result, Topology, Transport, bf16};
use rankwise_tests::Job;

const SIZE: usize = 6;
/// The data repeats after this many elements, so each sum turns up at many positions.
const PERIOD: usize = 61;

/// Terms of either sign and of unlike sizes, whose sum depends on the order.
fn term(rank: usize, at: usize) -> f32 {
    let seed = (rank * PERIOD + at % PERIOD) as f32;
    (seed * 12.9898).sin() * 10f32.powf(2.0 * (seed * 78.233).cos())
}

fn serial_sum(ranks: usize, term: impl Fn(usize) -> f32) -> f32 {
    (0..ranks).map(term).reduce(|sum, term| sum + term).unwrap()
}

/// The collectives whose results differ from a serial loop's in any bit.
fn deviants(comm: &Communicator, count: usize) -> Result<Vec<&'static str>> {
    let (rank, root) = (comm.rank(), 2);
    let input: Vec<f32> = (0..count * SIZE).map(|at| term(rank, at)).collect();
    let mut deviants = Vec::new();
    let mut judge = |name, found: &[f32], first: usize, ranks: usize| {
        let sums: Vec<_> = (0..PERIOD).map(|at| serial_sum(ranks, |it| term(it, at))).collect();
        if found.iter().zip(first..).any(|(it, at)| it.to_bits() != sums[at % PERIOD].to_bits()) {
            deviants.push(name);
        }
    };

    let mut output = input.clone();
    comm.all_reduce(&mut output, Op::Sum)?;
    judge("all_reduce", &output, 0, SIZE);
    comm.reduce_scatter(&input, &mut output[..count], Op::Sum)?;
    judge("reduce_scatter", &output[..count], rank * count, SIZE);
    comm.reduce_into(&input, &mut output, Op::Sum, root)?;
    if rank == root {
        judge("reduce", &output, 0, SIZE);
    }
    comm.scan_into(&input, &mut output, Op::Sum)?;
    judge("scan", &output, 0, rank + 1);
    comm.exclusive_scan_into(&input, &mut output, Op::Sum)?;
    if rank > 0 {
        judge("exclusive_scan", &output, 0, rank);
    }
    Ok(deviants)
}

fn reproducible_jobs() -> impl Iterator<Item = Job> {
    let interleaved = Job::new(Topology::from_places("abcabb".chars()).with_pods(|it| it % 2));
    let placed = ["6", "2x3", "6x1", "1,2/3"].map(Job::on);
    let others = [interleaved, Job::on(6).over(Transport::Tcp), Job::on(6).forcing("ring")];
    placed.into_iter().chain(others).map(|mut job| {
        job.config.reproducible = true;
        job
    })
}

#[test]
fn size_position_transport_and_placement_change_no_bit() {
    for job in reproducible_jobs() {
        for count in [1, 11, 1031, job.tile(4) + 1] {
            assert_eq!(job.run(|comm| deviants(comm, count)).concat(), [""; 0], "count {count}");
        }
    }
}

#[test]
fn without_the_mode_the_order_shows_in_the_bits() {
    let on_rank_2 = |template| Job::on(6).forcing(template).run(|it| deviants(it, 11)).remove(2);
    assert_eq!(on_rank_2("ring"), ["all_reduce", "reduce_scatter", "reduce"]);
    assert_eq!(on_rank_2("mesh,mesh-one-shot"), [""; 0]);
}

#[test]
fn narrow_floats_round_once() {
    let narrow = |rank, at| bf16::from_f32(term(rank, at));
    let sum = |at| bf16::from_f32(serial_sum(SIZE, |rank| narrow(rank, at).to_f32())).to_bits();
    for job in reproducible_jobs() {
        job.run(|comm| {
            for count in [5, 100_003] {
                let mut buffer: Vec<_> = (0..count).map(|at| narrow(comm.rank(), at)).collect();
                comm.all_reduce(&mut buffer, Op::Sum)?;
                let sums = (0..PERIOD).map(sum).collect::<Vec<_>>().into_iter().cycle();
                assert!(buffer.iter().map(|it| it.to_bits()).eq(sums.take(count)), "count {count}");
            }
            Ok(())
        });
    }
}
