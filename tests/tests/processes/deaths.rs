//! SIGKILL, which gives a rank no chance to tell its peers or to tidy up.

use std::{fs, thread};

use rankwise::{Communicator, Op};
use rankwise_tests::{Job, as_rank, report};

/// Rank 1 is killed once both have reported, and rank 0 must name it.
pub(crate) fn survivor_names_the_dead(jobs: &[Job], len: usize, victim_takes_part: bool) {
    as_rank(|config| {
        let comm = Communicator::new(&config)?;
        let mut buffer = vec![0u8; len];
        comm.all_reduce(&mut buffer, Op::Sum)?;
        report("running");
        if comm.rank() == 1 && !victim_takes_part {
            thread::sleep(Job::TIME_LIMIT);
        }
        let error = loop {
            if let Err(error) = comm.all_reduce(&mut buffer, Op::Sum) {
                break error;
            }
        };
        report(error);
        Ok(())
    });
    for job in jobs {
        let mut ranks = job.launch();
        assert_eq!([0, 1].map(|rank| ranks.next_report(rank)), ["running"; 2]);
        ranks.kill(1);
        let error = ranks.next_report(0);
        assert!(error.starts_with("all_reduce failed on rank 0: rank 1 lost"), "{error}");
    }
}

#[test]
fn a_rank_killed_between_calls_is_named() {
    survivor_names_the_dead(&Job::on_each_transport(2), 1, false);
}

#[test]
fn a_rank_killed_while_its_memory_is_being_read_is_named() {
    survivor_names_the_dead(&Job::on_each_transport(2), 16 << 20, true);
}

/// What has no name can't be left behind. Listing `/dev/shm` instead would see other programs' files.
#[test]
fn nothing_that_a_rank_holds_has_a_name_in_a_file_system() {
    as_rank(|config| {
        let inherited = named_things();
        let comm = Communicator::new(&config)?;
        let mut buffer = comm.alloc::<u8>(1 << 20)?;
        comm.all_reduce(&mut buffer, Op::Sum)?;

        let mut held = named_things();
        held.retain(|name| !inherited.contains(name));
        assert!(held.iter().any(|name| name.starts_with("/memfd:rankwise-ring")), "{held:?}");
        held.retain(|name| !name.starts_with("/memfd:") && !name.starts_with("/proc/"));
        assert_eq!(held, [""; 0]);
        Ok(())
    });
    Job::on("2,2").launch().succeed();
}

/// The paths of this process's mappings, open files and bound local sockets.
fn named_things() -> Vec<String> {
    let read = |path| fs::read_to_string(path).unwrap();
    let open: Vec<_> = fs::read_dir("/proc/self/fd")
        .unwrap()
        .filter_map(|entry| Some(fs::read_link(entry.ok()?.path()).ok()?.display().to_string()))
        .collect();
    let (maps, sockets) = (read("/proc/self/maps"), read("/proc/net/unix"));
    let bound = sockets.lines().filter(|line| {
        let inode = line.split_whitespace().nth(6).unwrap_or_default();
        open.contains(&format!("socket:[{inode}]"))
    });
    let lines = open.iter().map(String::as_str).chain(maps.lines()).chain(bound);
    lines.filter_map(|line| Some(line[line.find('/')?..].to_owned())).collect()
}
