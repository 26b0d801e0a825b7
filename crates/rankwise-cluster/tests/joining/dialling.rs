//! Links between ranks that have joined.

use std::io::{self, Read, Write};
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Instant;

use rankwise_cluster::Member;
use rankwise_platform::{Bell, Interest, Sleeper, Socket};

use crate::job::{PATIENCE, at_each_root, join_all};

/// Asks again only when woken, as a lane does.
pub(crate) fn connect(member: &Member, peer: usize) -> io::Result<Socket> {
    let bell = Arc::new(Bell::new()?);
    let start = Instant::now();
    loop {
        if let Poll::Ready(socket) = member.poll_connect(peer, &Waker::from(bell.clone())) {
            return socket;
        }
        Sleeper::default().watch(&*bell, Interest::Read).sleep(PATIENCE)?;
        assert!(start.elapsed() < PATIENCE, "no one woke the caller");
        bell.silence();
    }
}

/// Connects two ranks, checks that each has the other's socket, and tells whether it is local.
fn is_linked_locally(members: &[Member], low: usize, high: usize) -> bool {
    fn carries(mut from: impl Write, mut to: impl Read, note: [u8; 2]) {
        let mut heard = [0; 2];
        from.write_all(&note).and_then(|()| to.read_exact(&mut heard)).unwrap();
        assert_eq!(heard, note);
    }
    // Either end may ask first.
    if (low + high).is_multiple_of(2) {
        assert!(members[low].poll_connect(high, Waker::noop()).is_pending());
    }
    let sockets = (connect(&members[high], low).unwrap(), connect(&members[low], high).unwrap());
    let note = [low as u8, high as u8];
    match &sockets {
        (Socket::Local(a), Socket::Local(b)) => carries(a, b, note),
        (Socket::Network(a), Socket::Network(b)) => carries(a, b, note),
        _ => panic!("the ends differ: {sockets:?}"),
    }
    matches!(sockets.0, Socket::Local(_))
}

fn pairs(size: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..size).flat_map(|high| (0..high).map(move |low| (low, high)))
}

#[test]
fn ranks_on_one_host_get_a_local_socket_and_others_tcp() {
    for mut tickets in at_each_root::<5>() {
        tickets.iter_mut().for_each(|ticket| ticket.host = (ticket.rank % 2).to_string());
        let members = join_all(tickets);
        for (low, high) in pairs(5) {
            assert_eq!(is_linked_locally(&members, low, high), low % 2 == high % 2);
        }
    }
}

#[test]
fn tcp_can_be_asked_for_on_one_host_and_on_a_named_interface() {
    for mut tickets in at_each_root::<3>() {
        tickets.iter_mut().for_each(|ticket| ticket.network_only = true);
        tickets[1].network.interface = Some("lo".into());
        let members = join_all(tickets);
        assert!(pairs(3).all(|(low, high)| !is_linked_locally(&members, low, high)));
    }
}

#[test]
fn dialling_a_rank_that_has_left_is_refused() {
    for tickets in at_each_root() {
        let [gone, member] = join_all(tickets);
        drop(gone);
        assert_eq!(connect(&member, 0).unwrap_err().kind(), io::ErrorKind::ConnectionRefused);
    }
}

#[test]
fn there_is_no_link_to_oneself_or_beyond_the_job() {
    let [tickets, _] = at_each_root::<2>();
    let [_, member] = join_all(tickets);
    for peer in [1, 2] {
        let answer = member.poll_connect(peer, Waker::noop()).map_err(|cause| cause.kind());
        assert!(matches!(answer, Poll::Ready(Err(io::ErrorKind::InvalidInput))), "{answer:?}");
    }
}
