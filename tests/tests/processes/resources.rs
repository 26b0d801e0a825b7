//! What communicators, links and requests cost a rank in descriptors, threads and memory.

use std::fs;

use rankwise::{Communicator, Op, Operation, Result, Rights};
use rankwise_tests::{Job, as_rank, memory_status};

fn descriptors() -> usize {
    fs::read_dir("/proc/self/fd").unwrap().count()
}

fn library_threads() -> usize {
    let names = fs::read_dir("/proc/self/task").unwrap();
    let names = names.filter_map(|task| fs::read_to_string(task.ok()?.path().join("comm")).ok());
    names.filter(|name| name.starts_with("rankwise")).count()
}

/// A small and a large collective, and a message round the ring.
fn use_once(comm: &Communicator) -> Result<()> {
    let mut values = [1u32; 1024];
    comm.all_reduce(&mut values[..1], Op::Sum)?;
    comm.all_reduce(&mut values, Op::Max)?;
    assert_eq!(values[..2], [comm.size() as u32, 1]);
    let previous = (comm.rank() + comm.size() - 1) % comm.size();
    comm.send_recv(&[0u8], (comm.rank() + 1) % comm.size(), &mut [0], previous, 0).map(drop)
}

/// Opens every link, and lets the monitors open their connections.
fn warm_up(comm: &Communicator) -> Result<()> {
    comm.all_to_all_in_place(&mut vec![0u8; comm.size()])?;
    for _ in 0..20 {
        use_once(&comm.duplicate()?)?;
    }
    comm.barrier()
}

#[test]
fn thousands_of_communicators_take_no_descriptors_and_under_16_kib_each() {
    const COUNT: usize = 2000;
    as_rank(|config| {
        let comm = Communicator::new(&config)?;
        warm_up(&comm)?;
        let before = (descriptors(), memory_status("RssAnon"));
        let mut all = Vec::new();
        for _ in 0..COUNT {
            let duplicate = comm.duplicate()?;
            use_once(&duplicate)?;
            all.push(duplicate);
        }
        // A monitor may yet connect to each peer.
        assert!(descriptors() <= before.0 + 2 * comm.size());
        let each = (memory_status("RssAnon") - before.1) / COUNT;
        println!("{each} bytes each");
        assert!(each < 16 << 10, "{each} bytes each");
        // The first have long lost their rings to later ones.
        all.iter().step_by(97).try_for_each(use_once)?;
        comm.barrier()
    });
    for job in Job::on_each_transport(4) {
        job.launch().succeed();
    }
}

#[test]
fn short_lived_communicators_leave_nothing_behind() {
    as_rank(|config| {
        let comm = Communicator::new(&config)?;
        let churn = |count| (0..count).try_for_each(|_| use_once(&comm.duplicate()?));
        churn(1000)?;
        let before = memory_status("RssAnon");
        churn(20_000)?;
        // The monitor keeps 16 bytes for each of the latest.
        let growth = memory_status("RssAnon").saturating_sub(before);
        assert!(growth < 2 << 20, "{growth} bytes");
        comm.barrier()
    });
    Job::on(2).launch().succeed();
}

#[test]
fn a_rank_has_three_threads_whatever_it_does() {
    as_rank(|mut config| {
        config.retries = 1;
        let comm = Communicator::new(&config)?;
        let shrunk = comm.shrink()?.communicator;
        let mut held = Vec::new();
        for _ in 0..10 {
            let duplicate = shrunk.duplicate()?;
            let window = duplicate.window::<u8>(8, Rights::ReadWrite)?;
            let standing = duplicate.start(Operation::receive(vec![0u8], None, None));
            duplicate.start(Operation::all_reduce(vec![0u8; 1 << 20], Op::Sum)).wait()?;
            held.push((standing, window, duplicate));
        }
        assert_eq!(library_threads(), 3);
        shrunk.barrier()
    });
    let trace = tempfile::tempdir().unwrap();
    let mut job = Job::on("2,1");
    job.config.trace = Some(trace.path().join("trace.json"));
    job.launch().succeed();
}

#[test]
fn shrinking_gives_back_the_descriptors_of_links_that_were_opening() {
    as_rank(|config| {
        let mut comm = Communicator::new(&config)?;
        warm_up(&comm)?;
        let before = descriptors();
        // A shrink may end the last call of a slower rank.
        if comm.rank() == 0 {
            (1..3).try_for_each(|peer| comm.receive::<u8>(&mut [], peer, 1).map(drop))?;
        } else {
            comm.send::<u8>(&[], 0, 1)?;
        }
        for _ in 0..100 {
            if comm.rank() > 0 {
                // It opens links, and fails when rank 0 shrinks.
                comm.all_to_all_in_place(&mut [0u8; 3]).unwrap_err();
            }
            comm = comm.shrink()?.communicator;
        }
        warm_up(&comm)?;
        assert!(descriptors() < before + 20, "from {before} to {}", descriptors());
        comm.barrier()
    });
    Job::on("2,1").launch().succeed();
}
