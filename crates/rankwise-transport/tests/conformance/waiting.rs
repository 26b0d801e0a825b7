//! Whatever a lane sleeps for wakes it, and so do an abort, a lost peer and the time limit.

use std::time::Duration;

use rankwise_transport::{Error, Lane, Result};

use crate::pair::{
    Route, SLOT, assert_lost, beside, endpoints, lane, lanes, let_it_sleep, options, pair, promptly,
};

on_each_route! {
    a_message_wakes_the_receiver,
    a_release_wakes_the_sender,
    a_message_wakes_a_lane_whose_channel_opened_during_the_same_wait,
    a_cancel_is_noticed_even_if_it_came_before_the_channel_opened,
    a_peer_that_leaves_wakes_the_sleeper,
    a_peer_that_never_opened_its_end_is_lost_when_it_leaves,
    an_abort_ends_this_wait_and_all_later_ones,
    the_time_limit_ends_a_wait_and_names_the_peer,
}

also_on_rdma_with_retry! {
    a_message_wakes_the_receiver,
    a_release_wakes_the_sender,
    a_cancel_is_noticed_even_if_it_came_before_the_channel_opened,
    a_peer_that_leaves_wakes_the_sleeper,
    a_peer_that_never_opened_its_end_is_lost_when_it_leaves,
    the_time_limit_ends_a_wait_and_names_the_peer,
}

/// Does `act` once the thread that runs `wait` has fallen asleep.
fn during<T>(wait: impl FnOnce() -> T, act: impl FnOnce() + Send) -> T {
    let later = || {
        let_it_sleep();
        act();
    };
    beside(later, || promptly(wait))
}

/// Opens the channel to rank 0 and looks for a message in one wait, as the engine does.
fn open_and_peek(lane: &mut Lane) -> Result<usize> {
    lane.wait_for(|lane| match lane.open(0)? {
        Some(port) => Ok(lane.channel(port).peek()?.map(|message| message.len)),
        None => Ok(None),
    })
}

fn a_message_wakes_the_receiver(route: Route) {
    let [mut a, mut b] = pair(route);
    assert_eq!(during(|| b.receive(), || a.send(b"up").unwrap()).unwrap(), b"up");
}

fn a_release_wakes_the_sender(route: Route) {
    let [mut a, mut b] = pair(route);
    let under_way = a.fill(1);
    let drain = || (0..under_way).for_each(|_| _ = b.receive().unwrap());
    during(|| a.send(b"one more"), drain).unwrap();
}

fn a_message_wakes_a_lane_whose_channel_opened_during_the_same_wait(route: Route) {
    let [mut a, mut b] = endpoints(route, options(SLOT)).map(|endpoint| lane(&endpoint, 0));
    let open_and_later_send = || {
        a.wait_for(|lane| lane.open(1)).unwrap();
        let_it_sleep();
        a.send(1, Default::default(), b"up").unwrap();
    };
    assert_eq!(during(|| open_and_peek(&mut b), open_and_later_send).unwrap(), 2);
}

fn a_cancel_is_noticed_even_if_it_came_before_the_channel_opened(route: Route) {
    let [mut a, mut b] = endpoints(route, options(SLOT)).map(|endpoint| lane(&endpoint, 0));
    let open_and_cancel = || {
        a.wait_for(|lane| lane.open(1)).unwrap();
        a.cancel();
    };
    assert_lost(during(|| open_and_peek(&mut b), open_and_cancel), 0);
}

fn a_peer_that_leaves_wakes_the_sleeper(route: Route) {
    let [a, mut b] = pair(route);
    assert_lost(during(|| b.receive(), || drop(a)), 0);

    let [mut a, b] = pair(route);
    a.fill(1);
    assert_lost(during(|| a.send(b"one more"), || drop(b)), 1);
}

fn a_peer_that_never_opened_its_end_is_lost_when_it_leaves(route: Route) {
    let [a, mut b] = endpoints(route, options(SLOT)).map(|endpoint| lane(&endpoint, 0));
    assert_lost(during(|| b.receive(0), || drop(a)), 0);
}

fn an_abort_ends_this_wait_and_all_later_ones(route: Route) {
    let [_a, mut b] = pair(route);
    let abort = b.lane.abort_cell().clone();
    let first = during(|| b.receive(), || abort.raise("enough"));
    abort.raise("a later reason");
    for outcome in [first, b.receive()] {
        assert_eq!(outcome.unwrap_err().to_string(), "aborted: enough");
    }
}

fn the_time_limit_ends_a_wait_and_names_the_peer(route: Route) {
    let mut options = options(SLOT);
    options.timeout = Duration::from_millis(50);
    let [_silent, unopened] = endpoints(route, options.clone());
    let [[_silent, mut open]] = lanes(route, options);
    for lane in [&mut lane(&unopened, 0), &mut open.lane] {
        let error = lane.receive(0).unwrap_err();
        assert!(matches!(&error, Error::Timeout { peers, .. } if *peers == [0]), "{error}");
    }
}

#[test]
fn under_a_short_quota_a_lane_sleeps_soon_after_its_spin() {
    let mut options = options(SLOT);
    options.throttled = true;
    let [[mut silent, mut end]] = lanes(Route::Shm, options);
    // A link that is still opening wakes its lanes.
    silent.send(b"").and_then(|()| end.receive()).unwrap();
    end.send(b"").and_then(|()| silent.receive()).unwrap();
    end.lane.set_timeout(Duration::from_millis(50));
    let mut tries = 0;
    let outcome = end.wait(|channel| {
        tries += 1;
        channel.peek()
    });
    assert!(outcome.unwrap_err().to_string().starts_with("timed out"));
    // Each stray wake adds a few, and yielding would add many hundreds.
    assert!((1000..1150).contains(&tries), "{tries}");
}
