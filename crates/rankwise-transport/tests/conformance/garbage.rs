//! A peer that doesn't keep to the protocol gets an error, and never a panic.

use std::io::{self, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::task::{Poll, Waker};

use rankwise_transport::{Connector, Endpoint, Error, InProcess, Lane, Route, Socket};

use crate::pair::{SLOT, lane, options};

/// Gives one socket, whose other end the test holds.
struct Given(Mutex<Option<Socket>>);

impl Connector for Given {
    fn poll_connect(&self, _: usize, _: &Waker) -> Poll<io::Result<Socket>> {
        Poll::Ready(Ok(self.0.lock().unwrap().take().expect("it is asked once")))
    }
}

fn lane_on(socket: Socket) -> Lane {
    lane(&Endpoint::new(Given(Mutex::new(Some(socket))), options(SLOT)).unwrap(), 0)
}

/// How lane 0 fails when a TCP peer writes `bytes` and no more.
fn failure_after(bytes: &[u8]) -> Error {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let mut peer = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let mut lane = lane_on(Socket::Network(listener.accept().unwrap().0));
    peer.write_all(bytes).and_then(|()| peer.shutdown(Shutdown::Write)).unwrap();
    std::iter::repeat_with(|| lane.receive(1)).find_map(Result::err).unwrap()
}

fn header(lane: u32, credit: u32, len: u64) -> Vec<u8> {
    [u64::from(lane) | u64::from(credit) << 32, len, 0, 0, 0].map(u64::to_le_bytes).concat()
}

#[test]
fn over_tcp_another_protocol_is_refused() {
    let error = failure_after(b"GET / HTTP/1.1\r\nHost: localhost\r\nAccept: */*\r\n\r\n");
    assert!(matches!(error, Error::Protocol { peer: 1, .. }), "{error}");
}

#[test]
fn over_tcp_a_length_beyond_a_slot_is_not_believed() {
    for len in [SLOT as u64 + 1, 1 << 32, 1 << 63] {
        let error = failure_after(&header(0, 0, len)).to_string();
        assert_eq!(error, "rank 1 broke the protocol: a message is longer than a slot");
    }
}

#[test]
fn over_tcp_a_peer_cannot_fill_our_memory_with_messages_for_an_idle_lane() {
    let error = failure_after(&header(7, 0, 0).repeat(200)).to_string();
    assert_eq!(error, "rank 1 broke the protocol: it sent a message without credit");
}

#[test]
fn over_tcp_a_stream_that_breaks_off_anywhere_is_a_lost_peer() {
    let frames = [header(0, 0, 9), vec![1; 9], header(0, 0, 5000), vec![2; 5000]].concat();
    for cut in (0..100).chain([4136, frames.len() - 1]) {
        let error = failure_after(&frames[..cut]);
        assert!(matches!(error, Error::Lost { peer: 1 }), "cut at {cut}: {error}");
    }
}

#[test]
fn over_tcp_random_frames_end_in_an_error() {
    let mut state = 1u64;
    let mut random = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 32) as u32
    };
    for _ in 0..200 {
        let mut bytes = Vec::new();
        for _ in 0..6 {
            let len = [0, 1, 40, 4097, u64::MAX, u64::MAX - 1][random() as usize % 6];
            bytes.extend(header(random() % 3, random(), len));
            // One payload in eight is a byte short, which puts the stream out of step.
            let payload = len.min(4097).saturating_sub((random() % 8 == 0).into());
            bytes.extend((0..payload).filter(|_| len <= 4097).map(|_| random() as u8));
        }
        let error = failure_after(&bytes);
        assert!(matches!(error, Error::Lost { .. } | Error::Protocol { .. }), "{error}");
    }
}

#[test]
fn over_shm_an_offer_without_its_memory_is_refused() {
    let (ours, mut theirs) = UnixStream::pair().unwrap();
    theirs.write_all(&[0; 16]).unwrap();
    let error = lane_on(Socket::Local(ours)).receive(1).unwrap_err();
    assert!(matches!(error, Error::Link { peer: 1, .. }), "{error}");
}

#[test]
fn over_shm_slots_of_another_size_are_refused() {
    let mut connectors = InProcess::connectors(2, |_, _| Route::SharedMemory);
    let [mut a, mut b] = [4096, 8192].map(|slot_size| {
        lane(&Endpoint::new(connectors.remove(0), options(slot_size)).unwrap(), 0)
    });
    assert!(a.open(1).unwrap().is_none());
    let error = b.receive(0).unwrap_err().to_string();
    assert_eq!(error, "the link to rank 0 failed: its slots hold 4096 bytes, and ours 8192");
}
