//! Callers that don't belong to the job neither get in nor hold it up.

use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use rankwise_cluster::{Root, Secret, Ticket};

use crate::dialling::connect;
use crate::job::{
    Joining, TIMEOUT, address, at_each_root, join_all, local_root, start, tcp_root, tickets,
    wait_until,
};

/// Connects as soon as someone listens, and says `bytes`.
fn call(address: &impl ToString, bytes: &[u8]) -> TcpStream {
    let mut stream = None;
    wait_until(|| {
        stream = TcpStream::connect(address.to_string()).ok();
        stream.is_some()
    });
    let mut stream = stream.unwrap();
    stream.set_read_timeout(Some(TIMEOUT)).and_then(|()| stream.write_all(bytes)).unwrap();
    stream
}

/// How rank 1 of 2 begins.
fn greeting() -> Vec<u8> {
    [&b"rankwise"[..], [3, 1, 2, 0].map(u64::to_le_bytes).as_flattened(), &[7; 16]].concat()
}

/// Strangers of each kind, and more than an acceptor lets wait. A rank would give up on the job before
/// it gave up on one of them.
fn crowd(address: &impl ToString) -> Vec<TcpStream> {
    let greeting = greeting();
    let speeches: [&[u8]; 5] = [b"", b"ran", b"GET / HTTP/1.1\r\n\r\n", &[0xff; 4096], &greeting];
    drop(call(address, b""));
    speeches.iter().cycle().take(200).map(|speech| call(address, speech)).collect()
}

/// Has `ticket` listen for peers at a known address, and gives that.
fn pin(ticket: &mut Ticket) -> String {
    let [place] = tickets(tcp_root());
    let place: std::net::SocketAddr = address(&place).to_string().parse().unwrap();
    ticket.network.address = Some(place.ip());
    ticket.network.ports = Some(place.port()..=place.port());
    place.to_string()
}

fn over_tcp() -> [Ticket; 2] {
    tickets(local_root()).map(|mut ticket| {
        ticket.network_only = true;
        ticket
    })
}

#[test]
fn a_rank_with_another_secret_is_told_so_and_is_not_admitted() {
    for [root, client] in at_each_root() {
        let root = start(root);
        for (secret, attempt) in [("open barley", ""), ("open sesame", "earlier")] {
            let mut impostor = client.clone();
            impostor.secret = Secret::new(secret);
            impostor.attempt = attempt.into();
            let failure = start(impostor).failure();
            assert!(failure.contains("it has another secret"), "{failure}");
            assert!(failure.contains("the same RANKWISE_SECRET"), "{failure}");
        }
        _ = [start(client), root].map(Joining::member);
    }
}

#[test]
fn rank_0_tells_which_of_the_absent_had_another_secret() {
    let [mut root, _, mut impostor] = tickets(tcp_root());
    root.limits.timeout = Duration::from_secs(3);
    impostor.secret = Secret::new("open barley");
    let [failure, _] = [root, impostor].map(start).map(Joining::failure);
    let expected =
        "timed out: ranks [1, 2] did not arrive within 3s; [2] called with another secret";
    assert!(failure.starts_with(expected), "{failure}");
}

#[test]
fn a_crowd_at_the_root_delays_no_one_and_is_kept_small() {
    let [root, client] = tickets(tcp_root());
    let root = start(root);
    let mut strangers = crowd(address(&client));
    assert_eq!(strangers[0].read(&mut [0]).unwrap(), 0, "the oldest silent one makes room");
    _ = [start(client), root].map(Joining::member);
}

#[test]
fn a_crowd_at_a_peer_delays_no_link() {
    let mut tickets = over_tcp();
    let place = pin(&mut tickets[0]);
    let [low, high] = join_all(tickets);
    let _strangers = crowd(&place);
    connect(&high, 0).and(connect(&low, 1)).unwrap();
}

#[test]
fn a_rank_of_an_earlier_attempt_gets_no_link() {
    let mut tickets = over_tcp();
    pin(&mut tickets[0]);
    let [gone, straggler] = join_all(tickets.clone());
    drop(gone);
    let [low, high] = join_all(tickets);
    let failure = connect(&straggler, 0).unwrap_err().to_string();
    assert!(failure.ends_with("it has another secret, so another job"), "{failure}");
    connect(&high, 0).and(connect(&low, 1)).unwrap();
}

#[test]
fn a_caller_without_the_secret_gets_no_proof_to_try_guesses_on() {
    let [root, client] = tickets(tcp_root());
    let root = start(root);
    let mut stranger = call(address(&client), &[greeting(), vec![1; 32]].concat());
    let mut heard = Vec::new();
    stranger.read_to_end(&mut heard).unwrap();
    assert_eq!(heard[32..], [0; 32], "after the challenge comes a refusal");
    _ = [start(client), root].map(Joining::member);
}

#[test]
fn a_callers_own_proof_does_not_pass_for_the_roots() {
    let mirror = TcpListener::bind("127.0.0.1:0").unwrap();
    let root = Root::Address(mirror.local_addr().unwrap().to_string().parse().unwrap());
    let [_, client] = tickets(root);
    let client = start(client);
    let mut stream = mirror.accept().unwrap().0;
    let mut heard = [0; 56 + 32];
    stream.write_all(&greeting()[..32]).and_then(|()| stream.read_exact(&mut heard)).unwrap();
    stream.write_all(&heard[56..]).unwrap();
    assert!(client.failure().contains("it has another secret"));
    assert_eq!(stream.read_exact(&mut [0]).unwrap_err().kind(), ErrorKind::UnexpectedEof);
    assert!(!heard.windows(11).any(|bytes| bytes == b"open sesame"));
}

#[test]
fn a_ticket_does_not_print_its_secret() {
    let [ticket] = tickets(tcp_root());
    let printed = format!("{ticket:?}");
    assert!(printed.contains("secret: Secret(..)"), "{printed}");
}
