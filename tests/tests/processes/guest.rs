//! The library is a guest in a process whose descriptors, signals and limits are the program's.

use std::collections::HashSet;
use std::fs;
use std::hint::black_box;
use std::sync::mpsc;

use nix::sys::resource::{Resource, setrlimit};
use rankwise::{Communicator, Op, Operation, Result, Rights, UserOp};
use rankwise_tests::{Job, as_rank, memory_status};

/// Opens each kind of descriptor and starts each kind of thread, and calls `look` while all live.
fn use_everything(comm: &Communicator, look: impl FnOnce()) -> Result<()> {
    let (next, previous) =
        ((comm.rank() + 1) % comm.size(), (comm.rank() + comm.size() - 1) % comm.size());
    let mut shared = comm.alloc::<f32>(3 << 14)?;
    comm.all_to_all_in_place(&mut shared)?;
    let twin = comm.duplicate()?;
    twin.start(Operation::barrier()).wait()?;
    let receive = comm.start(Operation::receive(vec![0u8; 1 << 20], previous, 0));
    comm.send(&vec![1u8; 1 << 20], next, 0)?;
    receive.wait()?;
    let window = comm.window::<u8>(8, Rights::ReadWrite)?;
    window.get(next, 0, &mut [0])?;
    look();
    comm.barrier()
}

/// Over shared memory and TCP, with a trace.
fn launch_mixed_job() {
    let (job, _trace) = Job::on("2,1").traced();
    job.launch().succeed();
}

#[test]
fn closed_standard_streams_stay_closed() {
    as_rank(|mut config| {
        config.retries = 1;
        // SAFETY: these calls touch no memory, and nothing uses the streams while they are closed.
        let saved = [0, 1, 2].map(|it| unsafe { libc::fcntl(it, libc::F_DUPFD, 100) });
        // SAFETY: as above.
        (0..3).for_each(|it| _ = unsafe { libc::close(it) });
        let mut found = Vec::new();
        let look =
            || found.extend((0..3).flat_map(|it| fs::read_link(format!("/proc/self/fd/{it}"))));
        let outcome = Communicator::new(&config).and_then(|comm| use_everything(&comm, look));
        // SAFETY: as above.
        (0..3).for_each(|it| _ = unsafe { libc::dup2(saved[it as usize], it) });
        // A stand-in is there for a moment while another thread opens something.
        found.retain(|path| path.as_os_str() != "/");
        assert!(found.is_empty(), "{found:?}");
        outcome
    });
    launch_mixed_job();
}

#[test]
fn no_thread_of_the_library_takes_the_programs_signals() {
    let threads = || -> HashSet<_> {
        fs::read_dir("/proc/self/task").unwrap().map(|it| it.unwrap().path()).collect()
    };
    as_rank(|mut config| {
        config.retries = 1;
        let programs = threads();
        use_everything(&Communicator::new(&config)?, || {
            let ours = &threads() - &programs;
            // One that has just ended has no status.
            let statuses: Vec<_> =
                ours.iter().flat_map(|it| fs::read_to_string(it.join("status"))).collect();
            assert_eq!(statuses.len(), 3);
            for status in statuses {
                let mask = status.lines().find_map(|it| it.strip_prefix("SigBlk:\t")).unwrap();
                let mask = u64::from_str_radix(mask, 16).unwrap();
                for signal in [libc::SIGINT, libc::SIGALRM, libc::SIGUSR1, libc::SIGRTMIN()] {
                    assert!(mask >> (signal - 1) & 1 == 1, "signal {signal} reaches\n{status}");
                }
            }
        })
    });
    launch_mixed_job();
}

#[test]
fn an_operator_in_the_background_has_as_much_stack_as_the_main_thread() {
    as_rank(|config| {
        setrlimit(Resource::RLIMIT_STACK, 32 << 20, 32 << 20).unwrap();
        let comm = Communicator::new(&config)?;
        let op = UserOp::commutative(|a: u8, b| {
            let mut locals = [0u8; 24 << 20];
            black_box(&mut locals)[0] + a + b
        });
        // Testing or waiting could run it on this thread.
        let request = comm.start(Operation::all_reduce(vec![1u8], &op));
        let (tell, told) = mpsc::channel();
        request.as_raw().on_completion(move || tell.send(()).unwrap());
        told.recv().unwrap();
        assert_eq!(request.wait()?.buffers()[0], 2);
        comm.barrier()
    });
    Job::on(2).launch().succeed();
}

#[test]
fn shared_memory_takes_only_the_address_space_that_it_needs() {
    as_rank(|config| {
        let limit = (memory_status("VmSize") + (2 << 30)) as u64;
        setrlimit(Resource::RLIMIT_AS, limit, limit).unwrap();
        let comm = Communicator::new(&config)?;
        use_everything(&comm, || {})?;
        let mut large = comm.alloc::<u8>(65 << 20)?;
        large.fill(1);
        comm.all_reduce(&mut large, Op::Sum)?;
        assert_eq!(large.last(), Some(&3));
        let refusal = comm.alloc::<u8>(limit as usize).unwrap_err().to_string();
        assert!(refusal.contains("allocate shared memory"), "{refusal}");
        comm.barrier()
    });
    Job::on(3).launch().succeed();
}
