//! Templates, buffers and operators that misbehave as far as safe Rust lets them.
//!
//! `cargo xtask test valgrind` runs these under Valgrind, which also watches the library's memory.

use std::ops::{Deref, DerefMut};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Barrier, Mutex};
use std::time::Duration;

use fastrand::Rng;
use rankwise::schedule::Place::{self, Local, Peer, Spare};
use rankwise::schedule::{Outline, Steps, Task, Template};
use rankwise::templates::built_in;
use rankwise::{
    Arguments, CallError, Collective, Communicator, DataType, Error, Fault, Op, Operation, UserOp,
};
use rankwise_tests::Job;

/// A built-in template with random damage, most of which still gets as far as the engine.
struct Damaged {
    seed: u64,
    base: Arc<dyn Template>,
    outlines: AtomicU64,
}

/// Writes nothing, whatever the task.
struct Idle(Outline);

impl Template for Idle {
    fn name(&self) -> &str {
        "idle"
    }

    fn outline(&self, _: &Task) -> Option<Outline> {
        Some(self.0.clone())
    }

    fn steps(&self, _: &mut Steps) {}
}

/// Mostly below `usual`, and else one at which arithmetic goes wrong.
fn number(rng: &mut Rng, usual: usize) -> usize {
    let extremes = [usual, 1 << 16, 1 << 32, 1 << 55, (1 << 58) - 2, 1 << 63, usize::MAX];
    if rng.u8(..16) == 0 { rng.choice(extremes).unwrap() } else { rng.usize(..usual) }
}

fn places(rng: &mut Rng, size: usize) -> Vec<Place> {
    let count = rng.usize(1..3);
    let place = |_| match rng.u8(..12) {
        0 => Peer(number(rng, size)),
        1..4 => Spare(rng.choice([0, 0, 1, 255]).unwrap()),
        _ => Local,
    };
    (0..count).map(place).collect()
}

fn damage(s: &mut Steps, rng: &mut Rng, depth: usize) {
    let chunks = s.collective().blocks(s.size()) * s.outline().pieces();
    for _ in 0..rng.usize(..4) {
        let chunks: Vec<_> = (0..rng.usize(1..3)).map(|_| number(rng, chunks)).collect();
        match rng.u8(..24) {
            0..4 => s.stage(s.lags().last().unwrap().wrapping_add(number(rng, 3))),
            4 | 5 if depth < 2 => s.backwards(|s| damage(s, rng, depth + 1)),
            6 if depth < 2 => s.sparing(number(rng, s.size()), |s| damage(s, rng, depth + 1)),
            7 => {
                let size = rng.usize(1..5);
                let task = Task::flat(*rng.choice(Collective::ALL).unwrap(), size);
                let other = Idle(Outline::cut_into(rng.usize(1..3)));
                *s = Steps::of(&other, task.with_root(size - 1), rng.usize(..size)).unwrap();
            }
            8 => {
                let team = [s.rank(), number(rng, s.size())];
                let task = Task::flat(*rng.choice(Collective::ALL).unwrap(), rng.usize(1..4));
                s.delegate(&*rng.choice(built_in()).unwrap(), task, &team, |_| &chunks);
            }
            9..16 => s.copy(chunks, Local, [Spare(0), Spare(1)]),
            _ => s.reduce(chunks, places(rng, s.size()), places(rng, s.size())),
        }
    }
}

impl Template for Damaged {
    fn name(&self) -> &str {
        "damaged"
    }

    fn outline(&self, task: &Task) -> Option<Outline> {
        // Some give another answer each time.
        let turn =
            if self.seed.is_multiple_of(5) { self.outlines.fetch_add(1, Relaxed) } else { 0 };
        let mut rng = Rng::with_seed(self.seed << 20 | turn);
        let outline = self.base.outline(task)?;
        Some(match rng.u8(..12) {
            0 => outline.direct(),
            1 => outline.gathering(number(&mut rng, 2)),
            2 => outline.gathering(rng.usize(1 << 12..1 << 19)),
            3 => Outline::cut_into(number(&mut rng, 4)).gathering(4).direct(),
            4 => Outline::cut_at([rng.u64(..Outline::WHOLE), 1]).gathering(4),
            _ => outline,
        })
    }

    fn steps(&self, s: &mut Steps) {
        let mut rng = Rng::with_seed(self.seed << 20 | s.rank() as u64);
        let is_late = rng.bool();
        if !is_late {
            damage(s, &mut rng, 0);
        }
        // Steps that have been replaced may be of a task that it doesn't suit.
        if s.topology().is_some() {
            self.base.steps(s);
        }
        if is_late {
            damage(s, &mut rng, 0);
        }
    }
}

/// Makes a random call between guard bytes, and returns whether it got as far as the engine.
fn call_guarded(comm: &Communicator, collective: Collective, seed: u64) -> bool {
    const GUARD: usize = 1 << 14;
    let mut rng = Rng::with_seed(seed);
    let (data_type, size) = (rng.choice([DataType::U8, DataType::Bf16]).unwrap(), comm.size());
    let block = rng.choice([0, 1, 3, 1000, 70_001]).unwrap() * data_type.size();
    let mut arguments = match collective.reduces() {
        true => Arguments::reducing(collective, data_type, Op::Avg),
        false => Arguments::moving(collective, data_type.size()),
    };
    let (input_blocks, output_blocks) = match collective {
        Collective::AllGather | Collective::Gather => (1, size),
        Collective::ReduceScatter | Collective::Scatter => (size, 1),
        Collective::AllToAll => (size, size),
        _ => (1, 1),
    };
    if input_blocks * output_blocks > 1 && rng.bool() {
        arguments = arguments.with_counts(vec![block / data_type.size(); size]);
    }
    let arguments = arguments.with_root(rng.usize(..size));
    let in_place = rng.bool() && !collective.has_root();
    let len = block * if in_place { input_blocks.max(output_blocks) } else { output_blocks };
    let (input, mut memory) = (vec![1u8; block * input_blocks], vec![9u8; len + 2 * GUARD]);
    let output = &mut memory[GUARD..][..len];
    let outcome = comm.run(&arguments, (!in_place).then_some(&input), output);
    let is_intact = memory[..GUARD] == [9; GUARD] && memory[GUARD + len..] == [9; GUARD];
    assert!(is_intact && input == vec![1; input.len()], "seed {seed} wrote outside its output");
    !matches!(outcome, Err(Error::Call { .. }))
}

#[test]
fn no_template_gets_a_call_to_panic_or_to_leave_its_buffers() {
    let templates = built_in();
    let mut runs = 0;
    for seed in 0..600 {
        let mut rng = Rng::with_seed(seed);
        let collective = *rng.choice(Collective::ALL).unwrap();
        let mut job =
            Job::on(rng.choice([1, 1, 2, 3]).unwrap()).forcing(&format!("{collective}=damaged"));
        let suits =
            |it: &&Arc<dyn Template>| it.outline(&Task::new(collective, &job.topology)).is_some();
        let base = rng.choice(Vec::from_iter(templates.iter().filter(suits))).unwrap().clone();
        job.config.register(Damaged { seed, base, outlines: AtomicU64::new(0) });
        let ran = job.run(|comm| {
            let (ended, end) = std::sync::mpsc::channel::<()>();
            std::thread::scope(|scope| {
                // Damaged ranks may wait for one another.
                scope.spawn(move || {
                    _ = end.recv_timeout(Duration::from_millis(100));
                    comm.abort("it has had its time");
                });
                let ran = call_guarded(comm, collective, seed);
                drop(ended);
                Ok(ran)
            })
        });
        runs += usize::from(ran.contains(&true));
    }
    assert!((150..550).contains(&runs), "{runs} of them ran, which tests too little of one side");
}

/// Its destructor panics, with a payload whose own destructor does.
struct Mine(Vec<u8>);

impl Drop for Mine {
    fn drop(&mut self) {
        if let Some(1..) = self.0.pop() {
            resume_unwind(Box::new(Self(std::mem::take(&mut self.0))));
        }
    }
}

impl Deref for Mine {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for Mine {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

#[test]
fn destructors_that_panic_end_no_other_call() {
    for job in Job::on_each_transport(2) {
        job.run(|comm| {
            let mine = || Mine(vec![1; 8]);
            if comm.rank() == 0 {
                drop(comm.start(Operation::receive(mine(), 1, 3)));
                // Neither can end before rank 1 has been told to go on.
                drop(comm.start(Operation::send(mine(), 1, 1).synchronous()));
                drop(comm.start(Operation::all_reduce(mine(), Op::Max)));
                let mut answer = [0u8; 8];
                comm.send_recv(&[0; 8], 1, &mut answer, 1, 2)?;
                assert_eq!(answer, [5; 8]);
            } else {
                comm.receive(&mut [0u8; 8], 0, 2)?;
                comm.receive(&mut [0u8; 8], 0, 1)?;
                comm.all_reduce(&mut [1u8; 8], Op::Max)?;
                comm.send(&[5u8; 8], 0, 2)?;
            }
            Ok(comm.start(Operation::barrier()).wait().map(drop)?)
        });
    }
}

#[test]
fn a_rank_whose_operator_panics_is_named_though_it_catches_the_panic() {
    for job in Job::on_each_transport(3) {
        let all_told = Barrier::new(3);
        job.run(|comm| {
            let rank = comm.rank();
            let op = UserOp::commutative(move |a: u8, b| match rank {
                1 => resume_unwind(Box::new("out of luck")),
                _ => a | b,
            });
            let mut output = [0; 1 << 16];
            let call = || comm.reduce_scatter(&[1; 3 << 16], &mut output, &op);
            let outcome = catch_unwind(AssertUnwindSafe(call));
            assert_eq!(outcome.is_err(), rank == 1);
            let error = outcome.unwrap_or(Ok(())).and_then(|()| comm.barrier()).unwrap_err();
            all_told.wait();
            let cause = "its operator panicked: out of luck".into();
            assert_eq!(error.fault(), Some(&Fault::Failed { rank: 1, cause }), "{error}");
            Ok(())
        });
    }
}

#[test]
fn an_operator_that_calls_the_library_is_refused_and_nothing_hangs() {
    Job::on(2).run(|comm| {
        let twin = Arc::new(comm.duplicate()?);
        let peer = 1 - comm.rank();
        let earlier = Mutex::new(Some(twin.start(Operation::receive(vec![0u8], peer, 0))));
        let errors = Arc::new(Mutex::new(Vec::new()));
        let (inner, seen) = (twin.clone(), errors.clone());
        let op = UserOp::commutative(move |a: u8, b| {
            let mut seen = seen.lock().unwrap();
            seen.push(inner.barrier().unwrap_err());
            seen.push(inner.receive(&mut [0u8], peer, 0).unwrap_err());
            seen.push(inner.start(Operation::barrier()).wait().unwrap_err().error);
            seen.extend(earlier.lock().unwrap().take().map(|it| it.wait().unwrap_err().error));
            a + b
        });
        let mut sum = [0];
        twin.reduce_scatter(&[1, 1], &mut sum, &op)?;
        assert_eq!((sum, errors.lock().unwrap().len()), ([2], 4));
        for error in errors.lock().unwrap().iter() {
            let (Error::Call { cause, .. } | Error::Message { cause, .. }) = error else {
                panic!("{error}");
            };
            assert!(matches!(cause, CallError::InOperator), "{error}");
        }
        twin.barrier()
    });
}
