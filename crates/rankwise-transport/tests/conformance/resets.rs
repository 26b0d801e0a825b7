//! Without retry, a TCP link tells a reset from a close, whichever call meets it.

use std::io::Write;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::mpsc;

use rankwise_transport::{Endpoint, Error, Socket};

use crate::garbage::{Given, header};
use crate::pair::{End, PATIENCE, SLOT, lane, options, until};

/// What a receive gives if the peer sends one message and `ends`, and a send is the first to notice.
fn failure_after_a_send(ends: impl FnOnce(TcpStream)) -> Error {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let mut peer = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let given = Given::new(Socket::plain(listener.accept().unwrap().0));
    let endpoint = Endpoint::new(given, options(SLOT)).unwrap();
    let mut end = End::open(lane(&endpoint, 0), 1);

    // The worker would read first.
    let (_resume, paused) = mpsc::channel::<()>();
    let (enter, entered) = mpsc::channel();
    endpoint.worker().caller().call(move || {
        enter.send(()).unwrap();
        _ = paused.recv();
    });
    entered.recv_timeout(PATIENCE).unwrap();

    peer.write_all(&[&header(0, 0, 4)[..], b"last"].concat()).unwrap();
    ends(peer);
    until(|| end.send(b"late").err());
    assert_eq!(end.receive().unwrap(), b"last");
    end.receive().unwrap_err()
}

#[test]
fn a_reset_that_a_send_has_met_is_a_reset_to_a_receive_too() {
    let error = failure_after_a_send(rankwise_platform::socket::reset);
    assert!(matches!(error, Error::Lost { peer: 1, was_reset: true }), "{error:?}");
}

#[test]
fn the_reset_that_a_send_draws_from_a_closed_peer_does_not_count() {
    let error = failure_after_a_send(drop);
    assert!(matches!(error, Error::Lost { peer: 1, was_reset: false }), "{error:?}");
}
