//! Callers that don't belong to the job neither get in nor hold it up.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::thread;
use std::time::{Duration, Instant};

use rankwise_cluster::{Address, Secret};

use crate::job::{PATIENCE, at_each_root, start, tcp_root, tickets};

/// Connects to a root as soon as it listens, and says `bytes`.
fn call(root: &Address, bytes: &[u8]) -> TcpStream {
    let start = Instant::now();
    loop {
        match TcpStream::connect(root.to_string()) {
            Ok(mut stream) => return stream.write_all(bytes).map(|()| stream).unwrap(),
            Err(cause) => assert!(start.elapsed() < PATIENCE, "{cause}"),
        }
        thread::sleep(Duration::from_millis(5));
    }
}

#[test]
fn a_rank_with_another_secret_is_told_so_and_takes_no_seat() {
    for [root, guest] in at_each_root() {
        let root = start(root);
        for secret in ["open barley", ""] {
            let mut impostor = guest.clone();
            impostor.secret = Secret::new(secret);
            let failure = start(impostor).failure();
            assert!(failure.ends_with("it has another secret, so another job"), "{failure}");
        }
        start(guest).member();
        root.member();
    }
}

#[test]
fn silent_and_babbling_strangers_delay_no_one() {
    let [root, guest] = tickets(tcp_root());
    let root = start(root);
    // Rank 0 would give up on the job before it gave up on one of these.
    let speeches: [&[u8]; 4] = [b"", b"GET / HTTP/1.1\r\n\r\n", &[0xff; 4096], b"rankwise/1\r\n"];
    let _strangers = speeches.map(|speech| call(&guest.root, speech));
    drop(call(&guest.root, b""));
    start(guest).member();
    root.member();
}

#[test]
fn the_roots_own_proof_does_not_admit_a_caller() {
    let [root, guest] = tickets(tcp_root());
    let root = start(root);
    let greeting = [&b"rankwise/1\r\n"[..], &1u64.to_le_bytes(), &[7; 16]].concat();
    let mut mirror = call(&guest.root, &greeting);
    mirror.set_read_timeout(Some(PATIENCE)).unwrap();
    let mut nonce_and_proof = [0; 48];
    mirror.read_exact(&mut nonce_and_proof).unwrap();
    mirror.write_all(&nonce_and_proof[16..]).unwrap();
    assert_eq!(mirror.read(&mut [0]).unwrap(), 0, "it is shown the door");

    start(guest).member();
    root.member();
}

#[test]
fn a_ticket_does_not_print_its_secret() {
    let [ticket] = tickets(tcp_root());
    let printed = format!("{ticket:?}");
    assert!(printed.contains("secret: Secret(..)"), "{printed}");
}
