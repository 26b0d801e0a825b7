//! What verbs take of the process, and give back.

use std::fs::{self, File};

use rankwise::{Communicator, Nic, RdmaOptions, TransportError};
use rankwise_tests::{Case, as_rank, check};

use super::over_rdma;

/// The descriptors and mappings that belong to a device.
fn held_of_devices() -> Vec<String> {
    let entries = fs::read_dir("/proc/self/fd").unwrap();
    let files = entries.filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let held = files.map(|it| it.display().to_string()).chain(maps.lines().map(String::from));
    held.filter(|it| it.contains("infiniband") || it.contains("rankwise-rdma")).collect()
}

/// Takes all descriptors but `spare`.
fn hoard(spare: usize) -> Vec<File> {
    let limit = libc::rlimit { rlim_cur: 256, rlim_max: 256 };
    // SAFETY: it only reads the limit.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &limit) }, 0);
    let mut files: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
    files.truncate(files.len() - spare);
    files
}

#[test]
#[ignore = "needs an RDMA device: cargo xtask rxe"]
fn closed_standard_streams_stay_closed_and_nothing_is_left_of_the_device() {
    as_rank(|mut config| {
        // Standard output carries the rank's reports.
        let closed = [0, 2];
        closed.into_iter().for_each(|stream| nix::unistd::close(stream).unwrap());
        for retries in [0, 1] {
            config.retries = retries;
            let comm = Communicator::new(&config)?;
            check(&comm, &Case::every_collective(2, 1000));
            // A stand-in is there for a moment while another thread opens something.
            let is_open = |stream| {
                let target = fs::read_link(format!("/proc/self/fd/{stream}"));
                target.is_ok_and(|path| path.as_os_str() != "/")
            };
            assert_eq!(closed.map(is_open), [false; 2]);
            assert!(!held_of_devices().is_empty());
            drop(comm);
            assert_eq!(held_of_devices(), [""; 0]);
        }
        Ok(())
    });
    over_rdma(2).launch().succeed();
}

#[test]
#[ignore = "needs an RDMA device: cargo xtask rxe"]
fn a_rank_without_descriptors_blames_neither_the_device_nor_the_link() {
    as_rank(|_| {
        let nic = Nic::open(&RdmaOptions::default(), 0).unwrap();
        let _files = hoard(1);
        let refusal = Nic::open(&RdmaOptions::default(), 0).unwrap_err().to_string();
        assert!(refusal.contains("out of descriptors, see `ulimit -n`"), "{refusal}");
        // The first queue pair takes the last descriptor.
        let outcomes = nic.probe(&[(1, 0); 2], &mut |mut notes| {
            notes.reverse();
            Ok(notes)
        });
        let failure = outcomes.unwrap().remove(1).unwrap_err();
        assert!(matches!(failure, TransportError::System { .. }), "{failure}");
        assert!(failure.to_string().contains("ibv_create_comp_channel"), "{failure}");
        Ok(())
    });
    over_rdma(1).launch().succeed();
}

#[test]
#[ignore = "needs an RDMA device: cargo xtask rxe"]
fn once_a_link_is_open_communicators_need_no_descriptor() {
    as_rank(|config| {
        let comm = Communicator::new(&config)?;
        let peer = 1 - comm.rank();
        comm.send_recv(&[1u8], peer, &mut [0], None, 0)?;
        let _files = hoard(0);
        comm.split(0, 0)?.unwrap().barrier()
    });
    over_rdma(2).launch().succeed();
}
