//! The driver takes neither the program's standard descriptors nor its signals, and communicators
//! take no threads.

use std::fs;
use std::path::Path;

use rankwise::gpu::Gpu;
use rankwise::platform::above_stdio;
use rankwise::{Communicator, Op};
use rankwise_tests::{Job, as_rank, stream};

use super::warm;

/// The names of the threads that SIGTERM may go to, but for the main one. That blocks all signals
/// while it starts the test's.
fn open_to_signals() -> Vec<String> {
    let is_open = |status: &String| {
        let mask = status.lines().find_map(|line| line.strip_prefix("SigBlk:\t")).unwrap();
        u64::from_str_radix(mask, 16).unwrap() >> (libc::SIGTERM - 1) & 1 == 0
    };
    let threads = fs::read_dir("/proc/self/task").unwrap().flatten();
    let others = threads.filter(|it| it.file_name() != *std::process::id().to_string());
    let statuses = others.filter_map(|it| fs::read_to_string(it.path().join("status")).ok());
    statuses.filter(is_open).map(|it| it.lines().next().unwrap().to_owned()).collect()
}

#[test]
#[ignore = "needs a GPU: cargo xtask gpu"]
fn a_closed_stdin_stays_closed_and_no_new_thread_takes_signals() {
    as_rank(|config| {
        let before = open_to_signals();
        let comm = Communicator::new(&config)?;
        // SAFETY: nothing here reads it.
        unsafe { libc::close(libc::STDIN_FILENO) };
        let stream = Gpu::open(0).unwrap().context().default_stream();
        let mut buffer = above_stdio(|| stream.clone_htod(&[1u8; 1000])).unwrap();
        comm.on(&stream).all_reduce(&mut buffer, Op::Sum)?.wait()?;
        assert_eq!(Path::new("/proc/self/fd/0").read_link().ok(), None);
        assert_eq!(open_to_signals(), before);
        Ok(())
    });
    Job::on(2).launch().succeed();
}

#[test]
#[ignore = "needs a GPU: cargo xtask gpu"]
fn further_communicators_on_a_gpu_start_no_thread() {
    let own_threads = || {
        let threads = fs::read_dir("/proc/self/task").unwrap().flatten();
        let names = threads.filter_map(|it| fs::read_to_string(it.path().join("comm")).ok());
        names.filter(|name| name.starts_with("rankwise")).count()
    };
    as_rank(|config| {
        let comm = warm(&config)?;
        let before = own_threads();
        let copies = [comm.duplicate()?, comm.duplicate()?];
        for copy in &copies {
            copy.on(&stream()).barrier()?.wait()?;
        }
        assert_eq!(own_threads(), before);
        Ok(())
    });
    Job::on(2).launch().succeed();
}
