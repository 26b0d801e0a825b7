//! The program that is launched: this test binary, running only the test that launched it.

use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::process::{self, Command};
use std::{env, fmt, fs, thread};

use rankwise::{Communicator, Op, Result};

use crate::support::{Finished, RANKWISE, Running};

/// Set in a rank's process.
const MARK: &str = "LAUNCHED_BY_RANKWISE_TESTS";
/// Sets a rank's reports apart from the chatter of the test harness and the launcher.
const REPORT: &str = "report: ";

/// In a rank's process, runs `work` and exits. In the test's own process, does nothing.
pub(crate) fn as_rank(work: impl FnOnce() -> Result<()>) {
    if env::var_os(MARK).is_some() {
        let Err(error) = work() else { process::exit(0) };
        // One write, so that the lines of ranks don't mix.
        let line = format!("{error}\n");
        eprint!("{line}");
        process::exit(1);
    }
}

/// The words that run what the current test gave to [`as_rank`].
pub(crate) fn program() -> Vec<String> {
    assert!(env::var_os(MARK).is_none(), "the test must call `as_rank` first");
    let (binary, test) = (env::current_exe().unwrap(), thread::current());
    let (binary, test, mark) =
        (binary.to_str().unwrap(), test.name().unwrap(), format!("{MARK}=1"));
    let words =
        ["/usr/bin/env", &mark, binary, test, "--exact", "--nocapture", "--include-ignored"];
    words.map(String::from).into()
}

/// The words of a short `rankwise bench`.
pub(crate) fn bench() -> [&'static str; 7] {
    [RANKWISE, "bench", "all_reduce", "-b", "8", "-e", "8"]
}

/// A program from conda-forge, where `cargo xtask` has put it.
pub(crate) fn installed(package: &str, program: &str) -> String {
    let usual = || PathBuf::from(env!("CARGO_TARGET_TMPDIR")).with_file_name("peers");
    let folder = env::var_os("RANKWISE_XTASK_PEERS").map_or_else(usual, PathBuf::from);
    let path = folder.join(package).join("bin").join(program);
    assert!(path.exists(), "`cargo xtask test launchers` installs {}", path.display());
    path.display().to_string()
}

/// Starts the test's [`program`] through `env`, with these `RANKWISE_` settings.
pub(crate) fn start(mut env: Command, settings: &str) -> Running {
    let settings = settings.split_whitespace().map(|setting| format!("RANKWISE_{setting}"));
    Running::start(env.args(settings).args(program()))
}

pub(crate) fn report(line: impl fmt::Display) {
    // One write, so that the lines of ranks don't mix.
    let line = format!("{REPORT}{line}\n");
    print!("{line}");
}

/// Uses each link, and reports where this rank is.
pub(crate) fn exercise(comm: &Communicator) -> Result<()> {
    let (rank, size) = (comm.rank(), comm.size());
    let (mut sum, mut senders) = ([rank as u64 + 1], vec![0; size]);
    comm.all_reduce(&mut sum, Op::Sum)?;
    comm.all_to_all(&vec![rank as u64; size], &mut senders)?;
    assert_eq!((sum[0] as usize, senders), (size * (size + 1) / 2, (0..size as u64).collect()));
    report(format_args!("rank {rank} in {:?}", comm.topology().hosts()));
    Ok(())
}

/// What most tests' ranks do. They join twice, as a program with two libraries would.
pub(crate) fn join_twice() -> Result<()> {
    let first = Communicator::from_env()?;
    exercise(&Communicator::from_env()?)?;
    first.barrier()
}

/// What processes that must succeed have reported, sorted.
#[track_caller]
pub(crate) fn reports(finished: &[Finished]) -> Vec<String> {
    assert!(finished.iter().all(|it| it.code == Some(0)), "{finished:#?}");
    let lines = finished.iter().flat_map(|it| &it.stdout);
    let mut reports: Vec<_> =
        lines.filter_map(|it| Some(it.split_once(REPORT)?.1.to_owned())).collect();
    reports.sort();
    reports
}

/// Checks that each rank was [exercised](exercise) once, in a job with these `hosts`.
#[track_caller]
pub(crate) fn assert_job(finished: &[Finished], hosts: &[&[usize]]) {
    let mut expected: Vec<_> =
        hosts.concat().iter().map(|it| format!("rank {it} in {hosts:?}")).collect();
    expected.sort();
    assert_eq!(reports(finished), expected, "{finished:#?}");
}

/// Checks that one [`bench`] ran, with so many ranks.
#[track_caller]
pub(crate) fn assert_one_bench(finished: &Finished, ranks: usize) {
    let titles = finished.stdout.iter().filter(|line| line.starts_with("# ranks: "));
    let fits: Vec<_> = titles.map(|title| title.contains(&format!("ranks: {ranks} "))).collect();
    assert!(finished.code == Some(0) && fits == [true], "{finished:#?}");
}

#[track_caller]
pub(crate) fn assert_failed(finished: &Finished, words: &str) {
    let said = finished.stderr.iter().any(|line| line.contains(words));
    assert!(finished.code != Some(0) && said, "no {words:?} in {finished:#?}");
}

/// One of this process's TCP sockets.
pub(crate) struct Tcp {
    pub(crate) listens: bool,
    /// Its own end, with `*` for the address on IPv6.
    pub(crate) address: String,
}

pub(crate) fn tcp_sockets() -> Vec<Tcp> {
    let links =
        fs::read_dir("/proc/self/fd").unwrap().flat_map(|it| it.unwrap().path().read_link());
    let own: Vec<_> = links.collect();
    let tables = ["tcp", "tcp6"].map(|it| fs::read_to_string(format!("/proc/self/net/{it}")));
    let rows = tables.iter().flatten().flat_map(|table| table.lines().skip(1));
    let mut rows: Vec<Vec<_>> = rows.map(|row| row.split_whitespace().collect()).collect();
    rows.retain(|row| own.contains(&format!("socket:[{}]", row[9]).into()));
    // A table that changes while it is read may repeat a row.
    rows.sort_by_key(|row| row[9]);
    rows.dedup_by_key(|row| row[9]);
    let socket = |row: Vec<&str>| {
        let (ip, port) = row[1].split_once(':').unwrap();
        let v4 = u32::from_str_radix(ip, 16).ok().filter(|_| ip.len() == 8);
        let ip = v4.map_or("*".into(), |ip| Ipv4Addr::from(ip.to_ne_bytes()).to_string());
        let port = u16::from_str_radix(port, 16).unwrap();
        Tcp { listens: row[3] == "0A", address: format!("{ip}:{port}") }
    };
    rows.into_iter().map(socket).collect()
}
