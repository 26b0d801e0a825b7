//! With retry on, links outlive their queue pairs and their ports.

use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use rankwise_transport::{Endpoint, Nic, Options, RdmaOptions, Span};

use crate::cuts::Network;
use crate::pair::{
    End, SLOT, assert_lost, assert_pattern, beside, ends, options, pattern, promptly, until,
};
use crate::rdma::{Sabotage, await_ports, ip, lend_between_registered_buffers, warm};

/// Each rank has its own end of each rail that is up, and gives up on a packet within seconds.
fn options_with(retries: [u32; 2]) -> [Options; 2] {
    [0, 1].map(|rank| {
        let mut options = options(SLOT);
        let mut rdma = RdmaOptions::default();
        rdma.devices = vec![format!("rxe{rank}"), format!("rxe0_spare{rank}")];
        rdma.timeout = 16;
        rdma.retries = 3;
        options.nic = Some(Nic::open(&rdma, rank).unwrap());
        options.retries = retries[rank];
        options.retry_wait = Duration::from_millis(300);
        options
    })
}

pub(crate) fn endpoints(retries: [u32; 2]) -> [Endpoint; 2] {
    Network::calm().endpoints_with(options_with(retries))
}

pub(crate) fn spare_rail() -> [Sabotage; 2] {
    let up = [
        Sabotage::new("link set spare0 up", "link set spare0 down"),
        Sabotage::new("link set spare1 up", "link set spare1 down"),
    ];
    await_ports(["rxe0_spare0", "rxe0_spare1"]);
    up
}

/// The `ip` command that sends rank 0's packets on a rail to a station that isn't there.
pub(crate) fn astray(rail: &str) -> String {
    let peer = if rail == "wire0" { "10.7.0.2" } else { "10.8.0.2" };
    format!("neighbour replace {peer} dev {rail} lladdr 02:00:00:00:00:01 nud permanent")
}

/// Loses what is under way on a rail, and has its traffic stop before it is taken down. A post on a
/// link that is going down can spin in Soft-RoCE, and stall the machine for half a minute.
pub(crate) fn choke(rail: &str) {
    // Taking the link down undoes it.
    ip(&astray(rail));
    thread::sleep(Duration::from_millis(300));
}

pub(crate) fn unplug() -> Sabotage {
    choke("wire0");
    Sabotage::new("link set wire0 down", "link set wire0 up")
}

/// A lane over which a message has gone each way.
fn met(endpoints: &[Endpoint; 2], id: u32) -> [End; 2] {
    let [mut a, mut b] = ends(endpoints, id);
    a.send(b"there").and_then(|()| b.send(b"back")).unwrap();
    a.receive().and_then(|_| b.receive()).unwrap();
    [a, b]
}

/// Messages of both kinds go both ways while `harm` is done, until both ends have reconnected.
fn converse_through<T: Send>([a, b]: &mut [End; 2], harm: impl FnOnce() -> T + Send) -> T {
    let endpoints = [&a, &b].map(|end| end.lane.endpoint().clone());
    let counts = || [0, 1].map(|rank| endpoints[rank].reconnections(1 - rank));
    let before = counts();
    let mut done = None;
    let lengths = [9, 70_000, 2000, 0, 3000];
    let converse = || {
        let mut rounds = (0..).step_by(lengths.len());
        until(|| {
            let seeds = (rounds.next().unwrap()..).zip(lengths);
            for end in [&mut *a, &mut *b] {
                seeds.clone().for_each(|(seed, len)| end.send(&pattern(seed, len)).unwrap());
            }
            for end in [&mut *a, &mut *b] {
                seeds.clone().for_each(|(seed, len)| assert_pattern(end.receive(), seed, len));
            }
            counts().iter().zip(before).all(|(&now, before)| now > before).then_some(())
        });
    };
    beside(|| done = Some(harm()), converse);
    done.unwrap()
}

#[test]
#[ignore = "needs the virtual machine: cargo xtask rxe"]
fn in_the_vm_links_move_to_the_other_rail_and_back() {
    let spare = spare_rail();
    let network = Network::calm();
    let endpoints = network.endpoints_with(options_with([100; 2]));
    let mut first = met(&endpoints, 0);
    let down = converse_through(&mut first, unplug);
    let reconnections = endpoints[0].reconnections(1);
    lend_between_registered_buffers(warm(ends(&endpoints, 1)), 32 << 10);
    assert_eq!(endpoints[0].reconnections(1), reconnections);
    drop(down);
    // The connection over which the ends agree may well be on the NIC that fails.
    let before = endpoints[0].reconnections(1);
    converse_through(&mut first, || {
        network.is_down.store(true, Relaxed);
        network.reset();
        choke("spare0");
        drop(spare);
        network.is_down.store(false, Relaxed);
    });
    until(|| (endpoints[0].reconnections(1) >= before + 2).then_some(()));
}

#[test]
#[ignore = "needs the virtual machine: cargo xtask rxe"]
fn in_the_vm_a_sender_that_has_moved_on_or_is_leaving_sends_again() {
    let _spare = spare_rail();
    let [[mut idle, mut b], [mut leaving, mut d]] = [(); 2].map(|()| met(&endpoints([5; 2]), 0));
    let _lossy = Sabotage::new(&astray("wire0"), "neighbour delete 10.7.0.2 dev wire0");
    let lengths = [5000, 1, 2, SLOT, 3];
    for end in [&mut idle, &mut leaving] {
        lengths.iter().for_each(|&len| end.send(&pattern(len, len)).unwrap());
    }
    promptly(|| drop(leaving));
    for end in [&mut b, &mut d] {
        lengths.iter().for_each(|&len| assert_pattern(end.receive(), len, len));
    }
    assert_lost(d.receive(), 0);
}

#[test]
#[ignore = "needs the virtual machine: cargo xtask rxe"]
fn in_the_vm_loans_that_are_out_survive_a_failover_unless_they_are_withdrawn() {
    let _spare = spare_rail();
    let endpoints = endpoints([5; 2]);
    let [[mut a, mut b], [mut cancelled, mut bereft]] = [0, 1].map(|id| met(&endpoints, id));
    let mut buffers = [0, 1].map(|_| endpoints[0].alloc::<u8>(SLOT).unwrap());
    for buffer in &mut buffers {
        buffer.copy_from_slice(&pattern(0, SLOT));
    }
    // SAFETY: the buffers are unchanged until the flush or the cancel.
    unsafe {
        a.lend(&[Span::of(&buffers[0])]);
        cancelled.lend(&[Span::of(&buffers[1])]);
        b.peek().unwrap();
        bereft.peek().unwrap();
    }
    let _lossy = Sabotage::new(&astray("wire0"), "neighbour delete 10.7.0.2 dev wire0");
    // SAFETY: as above.
    unsafe { a.lend(&[Span::of(&buffers[0])]) };
    assert_eq!(b.channel().fetch().unwrap(), None);
    promptly(|| cancelled.lane.cancel());
    buffers[1].fill(0);
    for _ in 0..2 {
        assert_pattern(b.receive(), 0, SLOT);
    }
    a.flush().unwrap();
    assert_lost(bereft.receive(), 0);
    until(|| (endpoints[0].reconnections(1) > 0).then_some(()));
}

#[test]
#[ignore = "needs the virtual machine: cargo xtask rxe"]
fn in_the_vm_a_lone_port_is_waited_for_until_the_tries_are_used_up() {
    let mut patient = met(&endpoints([100; 2]), 0);
    let [mut hasty, _b] = met(&endpoints([2, 100]), 0);
    converse_through(&mut patient, || {
        let _down = unplug();
        let error = hasty.receive().unwrap_err().to_string();
        let parts = ["RDMA with rank 1 failed on rxe0:1: ", "and 2 tries in", "rxe0:1 is down"];
        assert!(parts.iter().all(|part| error.contains(part)), "{error}");
    });
}
