//! One rank passes one argument differently. All ranks must be told, and none may get wrong data.

use std::thread::sleep;
use std::time::{Duration, Instant};

use fastrand::Rng;
use rankwise::Collective::{self, *};
use rankwise::templates::built_in;
use rankwise::{
    Arguments, Communicator, DataType, Error, Fault, Op, Operation, Operator, Reduction, Result,
    UserOp,
};
use rankwise_tests::{Case, Counts, Job};

/// A call as one rank understands it.
#[derive(Clone, Debug)]
struct Call {
    collective: Collective,
    is_uneven: bool,
    /// The elements that each rank has for each. Only an all-to-all goes beyond the first row.
    counts: Vec<Vec<usize>>,
    root: usize,
    reduction: Reduction,
}

impl Call {
    fn new(case: &Case, size: usize, rng: &mut Rng) -> Self {
        let is_uneven = matches!(case.counts, Counts::PerRank(_));
        let scale = [1, 1, 700][rng.usize(..3)];
        let even = rng.usize(1..4);
        let mut count = || scale * if is_uneven { rng.usize(1..4) } else { even };
        let counts = (0..size).map(|_| (0..size).map(|_| count()).collect()).collect();
        let reduction = match rng.bool() {
            true => Reduction::BuiltIn(DataType::U32, Op::Sum),
            false => (&UserOp::commutative(u32::wrapping_add)).reduction(),
        };
        Self { collective: case.collective, is_uneven, counts, root: rng.usize(..size), reduction }
    }

    /// The same with one change to what `rank` passes.
    fn perturbed(&self, rank: usize, rng: &mut Rng) -> Self {
        let (size, mut call) = (self.counts.len(), self.clone());
        let peer = (rank + rng.usize(1..size)) % size;
        match rng.u8(..6) {
            0 if self.collective.has_root() => call.root = (self.root + rng.usize(1..size)) % size,
            1 | 2 if self.collective.reduces() => {
                let others = [
                    Reduction::BuiltIn(DataType::I32, Op::Sum),
                    Reduction::BuiltIn(DataType::U32, Op::Max),
                    (&UserOp::commutative(u32::max)).reduction(),
                    (&UserOp::commutative(i32::wrapping_add)).reduction(),
                    (&UserOp::commutative(|a: u32, b| a ^ b)).reduction(),
                ];
                call.reduction = rng.choice(others).unwrap();
            }
            _ if self.collective == Barrier => call.collective = AllGather,
            _ if !self.is_uneven => call.counts.iter_mut().flatten().for_each(|it| *it += 1),
            3 if self.collective == AllToAll => call.counts[rank][peer] += 1,
            _ if self.collective == AllToAll => call.counts[peer][rank] -= 1,
            _ if self.collective.has_root() && rank != self.root => call.counts[0][rank] += 1,
            // The sum stays, and where there are ranks enough so does this one's count.
            _ => {
                let third = (0..size).find(|&it| it != rank && it != peer).unwrap_or(rank);
                call.counts[0][peer] -= 1;
                call.counts[0][third] += 1;
            }
        }
        call
    }

    fn make(&self, comm: &Communicator) -> Result<Vec<u32>> {
        let (rank, all) = (comm.rank(), self.counts[0].clone());
        let own = vec![all[rank]];
        let (sent, received) = match self.collective {
            AllToAll => {
                (self.counts[rank].clone(), self.counts.iter().map(|it| it[rank]).collect())
            }
            AllGather | Gather => (own, all.clone()),
            ReduceScatter | Scatter => (all.clone(), own),
            _ => (own.clone(), own),
        };
        let block = |(block, &count): (usize, &usize)| {
            (0..count).map(move |at| ((rank * 31 + block) << 16 | at) as u32)
        };
        let input: Vec<u32> = sent.iter().enumerate().flat_map(block).collect();
        let mut output = vec![0u32; received.iter().sum()];
        let arguments = match self.collective.reduces() {
            true => Arguments::reducing_by(self.collective, self.reduction.clone()),
            false => Arguments::moving(self.collective, 4),
        };
        let arguments = match (self.is_uneven, self.collective) {
            (false, _) => arguments,
            (true, AllToAll) => arguments.with_pair_counts(sent, received),
            (true, _) => arguments.with_counts(all),
        };
        let (from, to) = (bytemuck::cast_slice(&input), bytemuck::cast_slice_mut(&mut output));
        comm.run(&arguments.with_root(self.root), Some(from), to).map(|()| output)
    }
}

/// The fault that `outcome` or a later call gives. A rank whose part was done hears of it late.
fn fault_after<T>(comm: &Communicator, outcome: Result<T>) -> Fault {
    let start = Instant::now();
    let mut error: Option<Error> = outcome.err();
    while error.is_none() {
        assert!(start.elapsed() < Job::TIME_LIMIT / 2, "rank {} was never told", comm.rank());
        sleep(Duration::from_millis(2));
        error = comm.try_probe(comm.rank(), 0).err();
    }
    let error = error.unwrap();
    error.fault().unwrap_or_else(|| panic!("{error}")).clone()
}

fn check_perturbed(comm: &Communicator, case: &Case, seed: u64) -> Result<()> {
    let mut rng = Rng::with_seed(seed);
    let call = Call::new(case, comm.size(), &mut rng);
    let deviant = rng.usize(..comm.size());
    let perturbed = call.perturbed(deviant, &mut rng);
    let comm = comm.duplicate()?;
    let expected = call.make(&comm)?;
    // The fault would end a slower rank's first call too.
    let outcome = comm.barrier().and_then(|()| match comm.rank() == deviant {
        true => perturbed.make(&comm),
        false => call.make(&comm),
    });
    let story = || format!("seed {seed}: rank {deviant} made {perturbed:?} for {call:?}");
    if let Ok(output) = &outcome {
        let needs_all = matches!(call.collective, AllReduce | AllGather | ReduceScatter | Barrier);
        assert!(!needs_all && (comm.rank() == deviant || *output == expected), "{}", story());
    }
    let fault = fault_after(&comm, outcome);
    let Fault::Mismatch { ranks, calls, .. } = &fault else { panic!("{fault}; {}", story()) };
    assert!(ranks.contains(&deviant) && calls[0] != calls[1], "{fault}; {}", story());
    Ok(())
}

#[test]
fn one_rank_with_one_other_argument_is_named_under_each_call_template_and_layout() {
    let mut seeds = (0..).step_by(100);
    for hosts in ["2", "4", "2,3", "2x2/1"] {
        for template in built_in() {
            let job = Job::on(hosts);
            let cases = Case::every_collective(job.size(), 1);
            let (_, cases) = Case::forced(&cases, &*template, template.name(), &job.topology);
            let first = seeds.next().unwrap();
            job.forcing(template.name()).run(|comm| {
                cases.iter().zip(first..).try_for_each(|(case, seed)| {
                    check_perturbed(comm, case, seed).and_then(|()| comm.barrier())
                })
            });
        }
    }
}

fn mismatched_calls(work: impl Fn(&Communicator) -> Result<()> + Sync) -> [String; 2] {
    let faults = Job::on(2).run(|comm| Ok(fault_after(comm, work(comm))));
    let Fault::Mismatch { calls, .. } = &faults[0] else { panic!("{}", faults[0]) };
    assert_ne!(calls[0], calls[1]);
    calls.clone()
}

#[test]
fn groups_that_differ_only_in_their_lengths_are_named() {
    for lengths in [[&[1, 3][..], &[3, 1]], [&[1, 3], &[4]], [&[2, 2, 0], &[2, 2]]] {
        for is_broadcast in [false, true] {
            let calls = mismatched_calls(|comm| {
                let member = |&len: &usize| match is_broadcast {
                    true => Operation::broadcast(vec![1u32; len], 0),
                    false => Operation::all_reduce(vec![1u32; len], Op::Sum),
                };
                let group = Operation::group(lengths[comm.rank()].iter().map(member).collect());
                Ok(comm.start(group).wait().map(drop)?)
            });
            assert!(calls[0].contains("a group's lengths #"), "{calls:?}");
        }
    }
}

#[test]
fn operators_are_told_apart_by_their_place_their_address_or_their_name() {
    let sum = UserOp::commutative(|a: u32, b| a + b);
    let same_sum = UserOp::commutative(|a: u32, b| b + a);
    let modulo =
        |modulus: u32| UserOp::commutative(move |a: u32, b| (a + b) % modulus).named(modulus);
    let reduce = |comm: &Communicator, ops: [&UserOp<u32>; 2]| {
        let mut value = [3];
        comm.all_reduce(&mut value, ops[comm.rank()]).map(|()| value[0])
    };
    // They are known by their place within a page, so two may be taken for one, but hardly three.
    let functions: [fn(u32, u32) -> u32; 3] = [u32::min, u32::max, u32::wrapping_mul];
    let [first, others @ ..] = functions.map(|it| (it as usize % 4096, UserOp::commutative(it)));
    let other = others.iter().find(|it| it.0 != first.0).unwrap();
    for ops in [[&sum, &same_sum], [&modulo(4), &modulo(5)], [&first.1, &other.1]] {
        let calls = mismatched_calls(|comm| reduce(comm, ops).map(drop));
        assert!(calls[0].contains("a commutative operator #"), "{calls:?}");
    }
    let named = [sum.named("sum"), same_sum.named("sum")];
    assert_eq!(Job::on(2).run(|comm| reduce(comm, named.each_ref())), [6, 6]);
}

#[test]
fn ranks_that_move_the_same_bytes_may_differ_in_type() {
    Job::on(4).run(|comm| {
        let counts = [1, 0, 0, 0];
        let mut all = [7u64 * u64::from(comm.rank() == 0)];
        match comm.rank() % 2 {
            0 => comm.all_gather_v_in_place(&mut all, &counts)?,
            _ => {
                comm.all_gather_v_in_place::<u8>(bytemuck::cast_slice_mut(&mut all), &[8, 0, 0, 0])?
            }
        }
        assert_eq!(all, [7]);
        Ok(())
    });
}

#[test]
fn subgroups_whose_lists_differ_are_named_long_before_the_time_limit() {
    let reordered: &[&[usize]] = &[&[0, 1], &[1, 0]];
    let one_too_many: &[&[usize]] = &[&[0, 1, 2], &[], &[0, 2]];
    let in_a_circle: &[&[usize]] = &[&[0, 1], &[1, 2], &[2, 0]];
    let check = |lists: &[&[usize]]| {
        Job::on(lists.len()).run(|comm| {
            let own = lists[comm.rank()];
            let outcome = if own.is_empty() { Ok(()) } else { comm.subgroup(own).map(drop) };
            let Fault::Mismatch { ranks, calls, .. } = fault_after(comm, outcome) else {
                panic!("{lists:?} gave another fault");
            };
            assert_eq!(calls, ranks.map(|rank| format!("subgroup({:?})", lists[rank])));
            Ok(())
        })
    };
    std::thread::scope(|scope| {
        for lists in [reordered, one_too_many, in_a_circle] {
            scope.spawn(move || check(lists));
        }
    });
}

#[test]
fn a_rank_that_is_held_up_in_one_subgroup_may_be_late_for_the_next() {
    Job::on(3).run(|comm| {
        if comm.rank() == 2 {
            sleep(Duration::from_millis(4500));
        }
        for ranks in [[1, 2], [0, 1]].iter().filter(|it| it.contains(&comm.rank())) {
            comm.subgroup(ranks)?.barrier()?;
        }
        comm.barrier()
    });
}
