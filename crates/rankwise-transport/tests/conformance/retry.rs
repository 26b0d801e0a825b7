//! What retry adds to TCP. The other files' tests run under a hail of resets too.

use std::io::Write;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use rankwise_transport::{Endpoint, Error, InProcess, Options, Socket};

use crate::cuts::Network;
use crate::garbage::Given;
use crate::pair::{
    End, HUGE, PATIENCE, Route, SLOT, assert_lost, assert_pattern, beside, ends, lane, lanes,
    let_it_sleep, options, pattern, promptly, until,
};

/// So long that a test fails if anything waits for a try, or for the worker's next look.
const FOR_EVER: Duration = Duration::from_secs(3600);

fn retrying(slot_size: usize, retries: u32, wait: Duration) -> Options {
    let mut options = options(slot_size);
    options.retries = retries;
    options.retry_wait = wait;
    options
}

/// Both ends of a lane over which a message has gone each way.
fn met(options: Options) -> (Arc<Network>, [End; 2]) {
    let network = Network::calm();
    let [mut a, mut b] = ends(&network.endpoints(options), 0);
    a.send(b"there").and_then(|()| b.send(b"back")).unwrap();
    a.receive().and_then(|_| b.receive()).unwrap();
    (network, [a, b])
}

fn cut_off(network: &Network) {
    network.is_down.store(true, Relaxed);
    network.reset();
}

#[test]
fn a_stream_of_messages_survives_any_number_of_resets() {
    let [[mut a, mut b]] = lanes(Route::TcpUnderResets, options(SLOT));
    let endpoint = a.lane.endpoint().clone();
    let len = |seed| [SLOT, 7, 5000, 0][seed % 4];
    let send = || {
        let seeds = (0..).take_while(|_| endpoint.reconnections(1) < 100);
        seeds.for_each(|seed| a.send(&pattern(seed, len(seed))).unwrap());
        a.send(b"end").unwrap();
    };
    beside(send, || {
        for seed in 0.. {
            match b.receive_in_pieces(9001) {
                Ok(bytes) if bytes == b"end" => break,
                received => assert_pattern(received, seed, len(seed)),
            }
        }
    });
}

#[test]
fn a_rank_that_is_in_no_call_reconnects_and_sends_again() {
    for sender in [0, 1] {
        let (network, mut ends) = met(retrying(HUGE, 1, FOR_EVER));
        let under_way = ends[sender].fill(HUGE);
        network.reset();
        (0..under_way).for_each(|seed| assert_pattern(ends[1 - sender].receive(), seed, HUGE));
        // The sender counts it once it has heard from the peer, which its messages don't wait for.
        let count = || ends[sender].lane.endpoint().reconnections(1 - sender);
        until(|| (count() > 0).then_some(()));
        assert_eq!(count(), 1);
    }
}

#[test]
fn a_rank_that_leaves_during_an_outage_stays_until_its_messages_have_arrived() {
    let (network, [mut a, mut b]) = met(retrying(SLOT, 1000, Duration::from_millis(100)));
    // A reset discards what the receiver's buffer had no room for.
    (0..3).for_each(|seed| b.send(&pattern(seed, SLOT)).unwrap());
    cut_off(&network);
    beside(
        move || drop(b),
        || {
            let_it_sleep();
            network.is_down.store(false, Relaxed);
            (0..3).for_each(|seed| assert_pattern(a.receive(), seed, SLOT));
            assert_lost(a.receive(), 1);
        },
    );
}

#[test]
fn leaving_does_not_wait_for_a_peer_to_make_a_call() {
    let (_network, [mut a, mut b]) = met(retrying(SLOT, 1, FOR_EVER));
    a.send(b"last words").unwrap();
    promptly(|| drop(a));
    assert_eq!(b.receive().unwrap(), b"last words");
    assert_lost(b.receive(), 0);
}

#[test]
fn a_peer_that_leaves_during_an_outage_is_lost_without_further_tries() {
    let (network, [mut a, b]) = met(retrying(SLOT, 100, FOR_EVER));
    cut_off(&network);
    b.lane.abort_cell().raise("enough");
    assert_lost(beside(|| promptly(|| drop(b)), || a.receive()), 1);
}

#[test]
fn an_abort_waits_for_no_try() {
    let (network, [_a, mut b]) = met(retrying(SLOT, 100, FOR_EVER));
    b.send(b"never acknowledged").unwrap();
    cut_off(&network);
    let abort = b.lane.abort_cell().clone();
    let raise = || {
        let_it_sleep();
        abort.raise("enough");
    };
    assert_eq!(beside(raise, || b.receive()).unwrap_err().to_string(), "aborted: enough");
    promptly(|| drop(b));
}

#[test]
fn when_the_tries_are_used_up_both_ends_name_the_peer() {
    let wait = Duration::from_millis(200);
    let (network, [mut a, mut b]) = met(retrying(SLOT, 3, wait));
    let start = Instant::now();
    cut_off(&network);
    let [dialler, waiter] = [&mut b, &mut a].map(|end| end.receive().unwrap_err().to_string());
    for (error, peer) in [(&dialler, 0), (&waiter, 1)] {
        let named = format!("the link to rank {peer} failed: Connection reset by peer");
        assert!(error.starts_with(&named) && error.contains("and 3 tries in"), "{error}");
    }
    assert!(dialler.ends_with("the last: the network is down"), "{dialler}");
    assert!(start.elapsed() >= 3 * wait);
    assert_eq!(network.calls.load(Relaxed), 1 + 3);
    assert!(matches!(a.send(b"more"), Err(Error::Link { peer: 1, .. })));
}

#[test]
fn a_first_call_that_fails_is_tried_again() {
    let network = Network::calm();
    network.is_down.store(true, Relaxed);
    let options = retrying(SLOT, 1000, Duration::from_millis(50));
    let [mut a, mut b] = ends(&network.endpoints(options), 0);
    until(|| (network.calls.load(Relaxed) >= 3).then_some(()));
    network.is_down.store(false, Relaxed);
    b.send(b"at last").unwrap();
    assert_eq!(a.receive().unwrap(), b"at last");
}

#[test]
fn a_peer_that_is_slow_to_open_or_to_read_breaks_nothing() {
    let network = Network::calm();
    let wait = Duration::from_millis(100);
    let [mut a, mut b] = network.endpoints(retrying(HUGE, 1, wait)).map(|it| lane(&it, 0));
    let send = || (0..6).for_each(|it| b.send(0, Default::default(), &pattern(it, HUGE)).unwrap());
    beside(send, || {
        thread::sleep(5 * wait);
        a.wait_for(|lane| lane.open(1)).unwrap();
        thread::sleep(5 * wait);
        (0..6).for_each(|seed| assert_pattern(a.receive(1).map(|it| it.1), seed, HUGE));
    });
    assert_eq!(network.calls.load(Relaxed), 1);
}

/// The peer is a bare socket, as a stopped process's is: its kernel answers, and nothing reads.
#[test]
fn a_peer_whose_window_stays_closed_breaks_nothing() {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let mut peer = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    peer.write_all(&[&b"tell"[..], &[0; 20]].concat()).unwrap();
    let mut options = retrying(HUGE, 1, Duration::from_millis(500));
    options.timeout = Duration::from_secs(2);
    let given = Given::new(Socket::plain(listener.accept().unwrap().0));
    let mut lane = lane(&Endpoint::new(given, options).unwrap(), 0);
    let mut sends = std::iter::repeat_with(|| lane.send(1, Default::default(), &pattern(0, HUGE)));
    let error = sends.find_map(Result::err).unwrap();
    assert!(matches!(error, Error::Timeout { .. }), "{error}");
    assert!(peer.take_error().unwrap().is_none(), "the connection was given up");
    lane.cancel();
}

#[test]
fn a_peer_with_retry_off_is_told_apart() {
    let mut connectors = InProcess::connectors(2, |_, _| rankwise_transport::Route::Network);
    let [mut with, mut without] = [1, 0].map(|retries| {
        lane(&Endpoint::new(connectors.remove(0), retrying(SLOT, retries, FOR_EVER)).unwrap(), 0)
    });
    without.send(0, Default::default(), b"hello").unwrap();
    let refusal = with.receive(1).unwrap_err().to_string();
    assert_eq!(refusal, "rank 1 broke the protocol: it has retry off, and this rank has it on");
}

/// With retry off, how long it takes to drop a rank whose peer is stopped, with its socket full.
fn time_to_leave(linger: Duration, aborted: usize) -> Duration {
    let mut options = options(HUGE);
    options.linger = linger;
    let [ours, _stopped] = Socket::loopback_pair().unwrap();
    let endpoint = Endpoint::new(Given::new(ours), options).unwrap();
    let mut ends = [0, 1].map(|id| End::open(lane(&endpoint, id), 1));
    drop(endpoint);
    ends[0].fill(HUGE);
    ends[aborted].lane.abort_cell().raise("enough");
    let start = Instant::now();
    drop(ends);
    start.elapsed()
}

#[test]
fn lingering_has_a_bound_and_is_left_out_only_for_the_aborted_lane() {
    let linger = Duration::from_millis(200);
    let another_is_aborted = time_to_leave(linger, 1);
    assert!((linger..PATIENCE / 2).contains(&another_is_aborted), "{another_is_aborted:?}");
    assert!(time_to_leave(PATIENCE, 0) < PATIENCE / 2);
}
