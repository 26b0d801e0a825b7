//! One-sided access between address spaces.

use rankwise::Transfer::{Get, Put};
use rankwise::raw::Span;
use rankwise::raw::window::{self, Access, Combine, Direction, Memory, Update};
use rankwise::{
    Communicator, Config, DataType, Fault, Op, Reduction, Result, Rights, Transport, UserOp,
};
use rankwise_tests::{Job, as_rank, report};

/// More than a slot.
const BLOCK: usize = 70_001;

fn block(from: usize, to: usize) -> Vec<u32> {
    (0..BLOCK).map(|at| (at * 64 + from * 8 + to) as u32).collect()
}

/// An all-to-all by puts, which is then read back by gets, and all that a window must refuse.
pub(crate) fn use_windows(comm: &Communicator) -> Result<()> {
    let (rank, size) = (comm.rank(), comm.size());
    let window = comm.window::<u32>(size * BLOCK + rank, Rights::ReadWrite)?;
    for peer in 0..size {
        assert_eq!(window.len_at(peer)?, size * BLOCK + peer);
        window.put_notify(peer, rank * BLOCK, &block(rank, peer))?;
    }
    let mut found = vec![0; BLOCK];
    for peer in 0..size {
        window.wait(peer)?;
        window.read(peer * BLOCK, &mut found)?;
        assert!(found == block(peer, rank), "the block from rank {peer}");
    }
    comm.barrier()?;

    let next = (rank + 1) % size;
    window.batch(next, &mut [Get(next * BLOCK, &mut found), Put(0, &[rank as u32])])?;
    assert!(found == block(next, next));
    window.flush(next)?;
    comm.barrier()?;
    window.get(rank, 0, &mut found[..1])?;
    assert_eq!(found[0] as usize, (rank + size - 1) % size);

    // More short accesses than one message takes, with long ones between them.
    let sent = block(next, rank);
    let lens = (0..).map(|index| if index % 9000 == 1 { 5000 } else { 1 + index % 3 });
    let ends = lens.scan(0, |end, len| Some((std::mem::replace(end, *end + len), len)));
    let pieces = Vec::from_iter(ends.take_while(|(start, len)| start + len < BLOCK));
    let mut rest = &mut found[..];
    let puts = pieces.iter().rev().map(|&(start, len)| Put(1 + start, &sent[start..][..len]));
    let gets =
        pieces.iter().map(|&(start, len)| Get(1 + start, rest.split_off_mut(..len).unwrap()));
    window.batch(next, &mut Vec::from_iter(puts.chain(gets)))?;
    let len = pieces.iter().map(|it| it.1).sum();
    assert!(found[..len] == sent[..len]);

    let read_only = comm.window::<u8>(1, Rights::Read)?;
    read_only.write(0, &[7])?;
    let refusals = [
        (
            read_only.put(next, 0, &[1]),
            format!("rank {next} has opened the region to gets, and not to puts"),
        ),
        (
            read_only.get(next, 1, &mut [0]),
            "1 elements from offset 1 don't lie within a region of 1".into(),
        ),
        (read_only.get(size, 0, &mut [0]), format!("there is no rank {size} among {size}")),
    ];
    for (outcome, cause) in refusals {
        assert_eq!(
            outcome.unwrap_err().to_string(),
            format!("a window failed on rank {rank}: {cause}")
        );
    }
    comm.barrier()?;
    let mut byte = [0];
    read_only.get(next, 0, &mut byte)?;
    assert_eq!(byte, [7]);

    let refusal =
        comm.window::<u8>(if rank == 0 { usize::MAX } else { 1 }, Rights::Read).unwrap_err();
    assert!(refusal.to_string().contains("more than this host has"), "{refusal}");
    assert_eq!(refusal.to_string().contains("rank 0 could not make its part"), rank != 0);
    use_atomics(comm)?;
    use_own_memory(comm)
}

/// All ranks, with two threads each, update rank 0's part at once.
fn use_atomics(comm: &Communicator) -> Result<()> {
    const ROUNDS: u32 = 40;
    let [tickets, by_swaps, last, sums] = [0, 1, 2, 3];
    let window = comm.window::<u32>(sums + BLOCK, Rights::ReadWrite)?;
    let plus = UserOp::commutative(|a: u32, b| a + b);
    let update = || -> Result<[u32; 2]> {
        let mut totals = [0; 2];
        for round in 1..=ROUNDS {
            totals[0] += window.fetch_and_op(0, tickets, 1, &plus)?;
            totals[1] += window.swap(0, last, round)?;
            let mut guess = 0;
            while let found = window.compare_and_swap(0, by_swaps, guess, guess + 1)?
                && found != guess
            {
                guess = found;
            }
            if round % 10 == 0 {
                window.accumulate(0, sums, &block(0, 0), Op::Sum)?;
            }
        }
        Ok(totals)
    };
    let [first, second] = std::thread::scope(|scope| {
        [scope.spawn(update), scope.spawn(update)].map(|thread| thread.join().unwrap())
    });
    let (first, second) = (first?, second?);
    let mut totals = [first[0] + second[0], first[1] + second[1]];
    window.flush_all()?;
    comm.all_reduce(&mut totals, Op::Sum)?;

    let mut found = vec![0; sums + BLOCK];
    window.get(0, 0, &mut found)?;
    let calls = 2 * comm.size() as u32 * ROUNDS;
    assert_eq!([found[tickets], found[by_swaps]], [calls; 2]);
    assert_eq!(totals[0], calls * (calls - 1) / 2, "each ticket was drawn once");
    assert_eq!(totals[1] + found[last], calls * (ROUNDS + 1) / 2, "no swap was lost");
    assert!(found[sums..].iter().copied().eq(block(0, 0).iter().map(|it| it * (calls / 10))));

    let past_the_end = window.accumulate(0, sums + BLOCK, &[1], Op::Sum).unwrap_err();
    assert!(past_the_end.to_string().contains("don't lie within"), "{past_the_end}");
    let floats = comm.window::<f32>(1, Rights::Write)?;
    assert!(floats.swap(0, 0, 1.0).unwrap_err().to_string().contains("not to gets and puts"));
    assert!(floats.accumulate(0, 0, &[1.0], Op::Xor).unwrap_err().to_string().contains("f32"));
    comm.barrier()
}

/// Each rank writes and adds to a vector of the next.
fn use_own_memory(comm: &Communicator) -> Result<()> {
    let (rank, size) = (comm.rank(), comm.size());
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    let sum = Combine::new(Reduction::BuiltIn(DataType::U32, Op::Sum)).unwrap();
    for is_by_address in [false, true] {
        let mut own = vec![0u32; BLOCK];
        let span = Span::of_mut(&mut own);
        let mut starts = vec![0; size];
        comm.all_gather(
            &[if is_by_address { span.ptr.expose_provenance() } else { 0 }],
            &mut starts,
        )?;
        let memory = if is_by_address { Memory::AddressSpace } else { Memory::Lent(span) };
        let (sent, mut before) = (block(rank, next), vec![0u32; BLOCK]);
        let (local, offset) = (Span::of(&sent), starts[next]);
        // The second range begins within an element.
        let ranges = [offset..offset + 6, offset + 6..offset + local.len];
        // SAFETY: the three vectors are left alone until the window is closed.
        unsafe {
            let window = window::open::<u8>(comm, memory)?;
            window::batch(&window, next, &[Access { direction: Direction::Put, local, offset }])?;
            let fetched = Some(Span::of_mut(&mut before));
            window::update(&window, next, &ranges, Update::Combine(&sum), local, fetched)?;
            window::close(window, comm)?;
        }
        assert!(before == sent);
        assert!(own.into_iter().eq(block(previous, rank).iter().map(|it| 2 * it)));
    }
    Ok(())
}

#[test]
fn windows_work_on_each_transport() {
    as_rank(|config| use_windows(&Communicator::new(&config)?));
    for job in [Job::on(1), Job::on(3), Job::on(3).over(Transport::Tcp), Job::on("2,2")] {
        job.launch().succeed();
    }
}

/// Rank 0 reports how its gets from rank 1 end.
pub(crate) fn get_until_the_owner_dies(config: Config) -> Result<()> {
    let comm = Communicator::new(&config)?;
    let window = comm.window::<u8>(BLOCK, Rights::Read)?;
    report("running");
    let (peer, mut bytes) = (1 - comm.rank(), vec![0; BLOCK]);
    let mut attempt = || window.get(peer, 0, &mut bytes).and_then(|()| window.flush(peer));
    report(std::iter::repeat_with(&mut attempt).find_map(Result::err).unwrap());
    Ok(())
}

pub(crate) fn kill_the_owner(job: &Job) {
    let mut ranks = job.launch();
    assert_eq!([0, 1].map(|rank| ranks.next_report(rank)), ["running"; 2]);
    ranks.kill(1);
    let error = ranks.next_report(0);
    assert!(error.contains(" failed on rank 0: rank 1 lost"), "{error}");
}

#[test]
fn a_killed_owner_is_named() {
    as_rank(get_until_the_owner_dies);
    Job::on_each_transport(2).iter().for_each(kill_the_owner);
}

#[test]
fn gets_and_puts_alone_notice_a_killed_owner() {
    as_rank(|config| {
        let comm = Communicator::new(&config)?;
        let window = comm.window::<u8>(1, Rights::ReadWrite)?;
        let rank = comm.rank();
        // Without its communicator, a window hears nothing of the monitor.
        let _kept = (rank != 2).then_some(comm);
        report("running");
        let access = || {
            std::thread::yield_now();
            if rank == 0 { window.put(1, 0, &[1]) } else { window.get(1, 0, &mut [0]) }
        };
        report(std::iter::repeat_with(access).find_map(Result::err).unwrap());
        std::thread::sleep(Job::TIME_LIMIT);
        Ok(())
    });
    let mut ranks = Job::on(4).launch();
    (0..4).for_each(|rank| assert_eq!(ranks.next_report(rank), "running"));
    ranks.kill(1);
    for rank in [0, 2, 3] {
        let error = ranks.next_report(rank);
        assert!(error.contains("rank 1 lost"), "{error}");
    }
}

#[test]
fn a_fault_ends_each_access_and_is_the_error_of_the_next_window() {
    as_rank(|config| {
        let comm = Communicator::new(&config)?;
        let window = comm.window::<u8>(1, Rights::ReadWrite)?;
        let peer = 1 - comm.rank();
        if comm.rank() == 1 {
            comm.receive(&mut [0u8], 0, 0)?;
            comm.abort("enough");
        } else {
            comm.send(&[0u8], 1, 0)?;
        }
        // Even where this rank has an error of its own besides.
        let error = comm.window::<u8>(usize::MAX, Rights::Read).unwrap_err();
        assert!(matches!(error.fault(), Some(Fault::Aborted { rank: 1, .. })), "{error}");
        for outcome in
            [window.get(peer, 0, &mut [0]), window.put(peer, 0, &[1]), window.flush(peer)]
        {
            assert_eq!(outcome.unwrap_err().fault(), error.fault());
        }
        window.read(0, &mut [0])
    });
    Job::on_each_transport(2).iter().for_each(|job| job.launch().succeed());
}
