//! Hosts that aren't what `/proc` says, and ranks that change their user.

use std::time::Duration;
use std::{array, fs, thread};

use nix::unistd::{Uid, setuid};
use rankwise::{Communicator, Op};

use super::ALTERNATING;
use crate::hosts::Host;
use crate::rank::{self, as_rank, assert_job, exercise, reports};
use crate::support::Running;

#[test]
#[ignore = "needs root, for network namespaces"]
fn machines_with_one_boot_id_and_one_number_for_their_namespaces_are_told_apart() {
    as_rank(|| exercise(&Communicator::from_env()?));
    let hosts = Host::pair();
    let snapshot = hosts[0].path("snapshot");
    for file in ["self/ns/net", "self/fd/0", "sys/kernel/random/boot_id"] {
        let path = snapshot.join(file);
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, "one")).unwrap();
    }
    hosts.iter().for_each(|host| host.run(&format!("mount --bind {snapshot:?} /proc")));
    for names in [["", ""], ["HOST=a", "HOST=b"]] {
        let ranks: [_; 4] = array::from_fn(|rank| {
            let place = format!("RANK={rank} SIZE=4 SECRET=sesame ROOT=10.77.0.1:29500");
            rank::start(hosts[rank % 2].command(""), &format!("{place} {}", names[rank % 2]))
        });
        assert_job(&ranks.map(Running::finish), ALTERNATING);
    }
}

#[test]
#[ignore = "needs root, to give it up"]
fn ranks_that_give_up_root_after_start_up_open_links_and_get_large_messages() {
    as_rank(|| {
        let comm = Communicator::from_env()?;
        // Only this link is open, and its two ends have found that they may read each other.
        if comm.rank() < 2 {
            comm.send_recv(&[0u8], 1 - comm.rank(), &mut [0], None, 0)?;
        }
        // So rank 2 calls it as another user.
        if comm.rank() == 0 {
            thread::sleep(Duration::from_secs(1));
        }
        let users = std::env::var("USERS").unwrap();
        let user = users.split(',').nth(comm.rank()).unwrap();
        setuid(Uid::from_raw(user.parse().unwrap())).unwrap();
        let sent = vec![comm.rank() as u8; 1 << 20];
        let mut received = vec![9; sent.len()];
        for peer in (0..3).filter(|&peer| peer != comm.rank()) {
            comm.send_recv(&sent, peer, &mut received, peer, 1)?;
            assert!(received.iter().all(|&byte| byte == peer as u8));
        }
        comm.all_reduce(&mut received, Op::Max)?;
        exercise(&comm)
    });
    let host = Host::alone("node1");
    for users in ["65534,65534,65534", "0,65534,0", "65534,0,0"] {
        let ranks: [_; 3] = array::from_fn(|rank| {
            let settings = format!("RANK={rank} SIZE=3 ROOT=@job SINGLE_COPY=true");
            rank::start(host.command(&format!("USERS={users}")), &settings)
        });
        assert_eq!(reports(&ranks.map(Running::finish)).len(), 3);
    }
}
