//! A rank runs out of descriptors or address space, and all ranks name it and the cause.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::time::Duration;
use std::{iter, thread};

use rankwise::{Communicator, Fault, Result, Rights, Transport};
use rankwise_tests::{Job, as_rank, await_test, memory_status, report};

use super::{all_but, await_fault};

/// Enough that ranks 0, 5 and 11 have peers that are no neighbours.
const SIZE: usize = 12;
const DESCRIPTORS: usize = 200;

fn set_limit(resource: libc::__rlimit_resource_t, limit: usize) {
    let limit = libc::rlimit { rlim_cur: limit as u64, rlim_max: limit as u64 };
    // SAFETY: the limit is readable.
    assert_eq!(unsafe { libc::setrlimit(resource, &limit) }, 0);
}

/// Puts the library's beyond the limit, so that a call of start-up that ends late frees none.
fn take_low_descriptors() -> Vec<File> {
    let files = iter::repeat_with(|| File::open("/dev/null").unwrap());
    files.take_while(|file| (file.as_raw_fd() as usize) < DESCRIPTORS).collect()
}

fn use_up_descriptors() {
    set_limit(libc::RLIMIT_NOFILE, DESCRIPTORS);
}

/// Leaves room for small allocations, and none for a link's buffers.
fn use_up_address_space() -> Vec<Vec<u8>> {
    let mut blocks = Vec::with_capacity(1 << 16);
    set_limit(libc::RLIMIT_AS, memory_status("VmSize"));
    // The allocator has room in hand, and threads of start-up may still be giving some back.
    for _ in 0..2 {
        blocks.extend(iter::from_fn(|| {
            let mut block = Vec::new();
            block.try_reserve_exact(64 << 10).ok().map(|()| block)
        }));
        thread::sleep(Duration::from_millis(50));
    }
    blocks.iter_mut().step_by(2).take(64).for_each(|block| *block = Vec::new());
    blocks
}

/// The first rank only accepts, the last only dials, and the other does both.
fn each_victim_is_named<T>(
    exhaust: fn() -> T,
    work: fn(&Communicator, usize) -> Result<()>,
    cause: &str,
) {
    as_rank(|config| {
        // The time limit also tells the ranks which of them is to run out.
        let victim = (config.timeout - Job::TIME_LIMIT).as_secs() as usize;
        // Else each of the library's threads would have 64 MiB of its own in hand.
        // SAFETY: it only changes a setting of the allocator.
        unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
        let _low = (config.rank == victim).then(take_low_descriptors);
        let comm = Communicator::new(&config)?;
        let _held = (comm.rank() == victim).then(exhaust);
        if comm.rank() == victim {
            report("exhausted");
        } else {
            // It accepts links unasked, and would need nothing more if they came sooner.
            await_test();
            thread::sleep(Duration::from_millis(100));
        }
        let error = work(&comm, victim).err().unwrap_or_else(|| await_fault(&comm));
        let is_named = matches!(error.fault(), Some(Fault::Failed { rank, .. }) if *rank == victim);
        report(format_args!("{is_named}: {}", error.to_string().replace('\n', " ")));
        thread::sleep(Job::TIME_LIMIT);
        Ok(())
    });
    for transport in [Transport::Shm, Transport::Tcp] {
        for victim in [0, 5, SIZE - 1] {
            let mut job = Job::on(SIZE).over(transport);
            job.config.timeout = Job::TIME_LIMIT + Duration::from_secs(victim as u64);
            let mut ranks = job.launch();
            assert_eq!(ranks.next_report(victim), "exhausted");
            for rank in all_but(SIZE, &[victim]) {
                ranks.proceed(rank);
            }
            for rank in 0..SIZE {
                let said = ranks.next_report(rank);
                assert!(said.starts_with("true") && said.contains(cause), "{victim}: {said}");
            }
        }
    }
}

fn all_to_all(comm: &Communicator, _: usize) -> Result<()> {
    comm.all_to_all_in_place(&mut [0u8; SIZE * 8])
}

#[test]
fn out_of_descriptors_in_a_collective() {
    each_victim_is_named(use_up_descriptors, all_to_all, "out of descriptors, with a limit of 200");
}

#[test]
fn out_of_descriptors_in_a_message() {
    let with_the_farthest = |comm: &Communicator, victim| {
        let farthest = (victim + SIZE / 2) % SIZE;
        match [(victim, farthest), (farthest, victim)].iter().find(|it| it.0 == comm.rank()) {
            Some(&(_, peer)) => comm.send_recv(&[0u8], peer, &mut [0], peer, 0).map(drop),
            None => Ok(()),
        }
    };
    each_victim_is_named(use_up_descriptors, with_the_farthest, "Too many open files");
}

#[test]
fn out_of_descriptors_in_making_a_window() {
    let window = |comm: &Communicator, _| comm.window::<u8>(1, Rights::Read).map(drop);
    each_victim_is_named(use_up_descriptors, window, "`ulimit -n`");
}

#[test]
fn out_of_address_space_in_a_collective() {
    each_victim_is_named(use_up_address_space, all_to_all, "`ulimit -v`");
}
