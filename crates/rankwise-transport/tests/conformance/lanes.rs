//! Lanes that share a link don't share its troubles.

use std::thread;

use rankwise_transport::{Abort, Envelope, Error};

use crate::pair::{
    HUGE, Route, SLOT, assert_lost, assert_pattern, beside, endpoints, lane, lanes, let_it_sleep,
    options, pattern, promptly,
};

on_each_route! {
    a_stalled_lane_does_not_block_another,
    a_cancelled_lane_fails_its_peer_and_no_other_lane,
    a_dropped_lane_is_lost_while_its_link_lives_on,
    lanes_may_open_in_any_order_and_run_on_their_own_threads,
}

also_on_rdma_with_retry! {
    a_cancelled_lane_fails_its_peer_and_no_other_lane,
    a_dropped_lane_is_lost_while_its_link_lives_on,
}

fn a_stalled_lane_does_not_block_another(route: Route) {
    for (slot_size, len) in [(SLOT, 1), (SLOT, SLOT), (HUGE, HUGE)] {
        let [[mut stalled_a, mut stalled_b], [mut a, mut b]] = lanes(route, options(slot_size));
        let held_up = stalled_a.fill(len);
        // It stalls at the worst time, with a header read and the payload not.
        stalled_b.peek().unwrap();
        beside(
            || (0..20).for_each(|seed| a.send(&pattern(seed, SLOT)).unwrap()),
            || (0..20).for_each(|seed| assert_pattern(b.receive(), seed, SLOT)),
        );
        (0..held_up).for_each(|seed| assert_pattern(stalled_b.receive_in_pieces(SLOT), seed, len));
    }
}

fn a_cancelled_lane_fails_its_peer_and_no_other_lane(route: Route) {
    let [[mut cancelled, mut bereft], [mut a, mut b]] = lanes(route, options(SLOT));
    cancelled.send(b"last words").unwrap();
    assert_eq!(bereft.receive().unwrap(), b"last words");
    let cancel = || {
        let_it_sleep();
        cancelled.lane.cancel();
    };
    assert_lost(beside(cancel, || bereft.receive()), 0);

    a.send(b"there").unwrap();
    b.send(b"and back").unwrap();
    assert_eq!(b.receive().unwrap(), b"there");
    assert_eq!(a.receive().unwrap(), b"and back");
}

fn a_dropped_lane_is_lost_while_its_link_lives_on(route: Route) {
    let [[mut dropped, mut bereft], [mut a, mut b]] = lanes(route, options(SLOT));
    dropped.send(b"last words").unwrap();
    drop(dropped);
    assert_eq!(bereft.receive().unwrap(), b"last words");
    assert_lost(bereft.receive(), 0);
    a.send(b"there").unwrap();
    assert_eq!(b.receive().unwrap(), b"there");
}

fn lanes_may_open_in_any_order_and_run_on_their_own_threads(route: Route) {
    let endpoints = &endpoints(route, options(SLOT));
    let converse = |rank: usize, id: u32| {
        let mut lane = lane(&endpoints[rank], id);
        for round in 0..200 {
            let len = [1, 3000, 40, 70_000][(round + id as usize) % 4];
            let seed = |rank| round + 2 * id as usize + rank;
            lane.send(1 - rank, Envelope::default(), &pattern(seed(rank), len)).unwrap();
            assert_pattern(lane.receive(1 - rank).map(|it| it.1), seed(1 - rank), len);
        }
    };
    promptly(|| {
        thread::scope(|scope| {
            for id in 0..3 {
                scope.spawn(move || converse(0, id));
                scope.spawn(move || converse(1, 2 - id));
            }
        });
    });
}

/// Between a lane's last look and its sleep, another lane reads its own message and, in the same
/// gulp, the sleeper's. Nothing is left in the socket to end the sleep.
#[test]
fn over_tcp_a_sleeper_gets_a_message_that_another_lane_took_off_the_link() {
    let [[mut a, mut sleeper], [mut other_a, mut other_b], [mut nudger, mut nudged]] =
        lanes(Route::Tcp, options(SLOT));
    // Any traffic on the link wakes a sleeper for one more look, which is thus known to be its last.
    let nudge = || {
        let_it_sleep();
        nudger.send(b"").unwrap();
    };
    let found = beside(nudge, || {
        sleeper.wait(|channel| {
            let found = channel.peek()?;
            if nudged.channel().peek()?.is_some() {
                nudged.channel().release()?;
                other_a.send(b"first")?;
                a.send(b"second")?;
                other_b.receive()?;
            }
            Ok(found)
        })
    });
    assert_eq!(found.unwrap().len, b"second".len());
}

#[test]
fn a_number_that_is_in_use_gives_no_second_channel_on_tcp() {
    let [[a, _b]] = lanes(Route::Tcp, options(SLOT));
    let mut twin = a.lane.endpoint().lane(0, Abort::new().unwrap()).unwrap();
    assert!(matches!(twin.open(1), Err(Error::LaneInUse { peer: 1, .. })));
}
