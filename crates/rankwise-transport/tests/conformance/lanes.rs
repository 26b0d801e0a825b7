//! Lanes that share a link don't share its troubles.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use rankwise_transport::{Abort, Envelope, Error};

use crate::cuts::Network;
use crate::pair::{
    End, HUGE, Route, SLOT, assert_lost, assert_pattern, beside, endpoints, ends, lane, lanes,
    let_it_sleep, options, pattern, promptly, until,
};

on_each_route! {
    a_stalled_lane_does_not_block_another,
    a_cancelled_lane_fails_its_peer_and_no_other_lane,
    a_dropped_lane_is_lost_while_its_link_lives_on,
    lanes_may_open_in_any_order_and_run_on_their_own_threads,
    lanes_that_keep_all_that_they_can_do_not_block_another,
    an_aborted_lane_with_messages_under_way_does_not_block_another,
    a_lane_gets_its_turn_while_another_floods_the_link,
    hundreds_of_lanes_send_before_any_receives,
    a_first_send_needs_no_thread_of_the_receivers,
    messages_outlive_their_senders_endpoint,
    flushing_succeeds_after_the_peer_has_received_and_left,
    flushing_fails_for_a_message_that_will_never_arrive,
}

also_on_rdma_with_retry! {
    a_cancelled_lane_fails_its_peer_and_no_other_lane,
    a_dropped_lane_is_lost_while_its_link_lives_on,
    messages_outlive_their_senders_endpoint,
    flushing_succeeds_after_the_peer_has_received_and_left,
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
    let lengths = [10, 20_000, 30_000];
    lengths.iter().for_each(|&len| dropped.send(&pattern(len, len)).unwrap());
    drop(dropped);
    lengths.iter().for_each(|&len| assert_pattern(bereft.receive(), len, len));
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

/// Enough for each way of sending, and quick under emulation.
const LESSER_SLOT: usize = 64 << 10;

/// Short and long messages go there and back.
fn converse([a, b]: &mut [End; 2]) {
    for (seed, len) in [8, LESSER_SLOT, 0, 5000].into_iter().cycle().take(40).enumerate() {
        a.send(&pattern(seed, len)).unwrap();
        b.send(&pattern(seed + 1, len)).unwrap();
        assert_pattern(b.receive(), seed, len);
        assert_pattern(a.receive(), seed + 1, len);
    }
}

fn lanes_that_keep_all_that_they_can_do_not_block_another(route: Route) {
    let [mut free, mut stalled @ ..] = lanes::<13>(route, options(LESSER_SLOT));
    let mut kept = Vec::new();
    for [a, b] in &mut stalled {
        // Each has the address of a message that it doesn't release, and room that it doesn't post.
        let count = a.fill(LESSER_SLOT);
        b.peek().unwrap();
        kept.push((count, b.wait(|channel| channel.fetch()).unwrap()));
        b.wait(|channel| channel.reserve(LESSER_SLOT)).unwrap();
    }
    converse(&mut free);
    for ([_, b], (count, payload)) in stalled.iter_mut().zip(kept) {
        // SAFETY: the payload has the message's length, and lives until the release.
        let first = unsafe { std::slice::from_raw_parts(payload, LESSER_SLOT) };
        assert_pattern(Ok(first.to_vec()), 0, LESSER_SLOT);
        for seed in 0..count {
            assert_pattern(b.receive(), seed, LESSER_SLOT);
        }
    }
}

fn an_aborted_lane_with_messages_under_way_does_not_block_another(route: Route) {
    let endpoints = endpoints(route, options(LESSER_SLOT));
    let mut free = ends(&endpoints, 0);
    let mut aborted = Vec::new();
    // More than would fit, if each kept what it had.
    for id in 1..12 {
        let [mut a, mut b] = ends(&endpoints, id);
        a.fill(LESSER_SLOT);
        b.fill(8);
        b.peek().unwrap();
        b.lane.abort_cell().raise("enough");
        b.lane.cancel();
        aborted.push([a, b]);
    }
    converse(&mut free);
    for [a, _] in &mut aborted {
        assert_lost(a.send(&pattern(0, LESSER_SLOT)), 1);
    }
}

fn a_lane_gets_its_turn_while_another_floods_the_link(route: Route) {
    let [mut free, [mut a, mut b]] = lanes(route, options(LESSER_SLOT));
    let is_over = AtomicBool::new(false);
    let flood = || {
        let bytes = pattern(0, LESSER_SLOT);
        while !is_over.load(Relaxed) {
            a.send(&bytes).unwrap();
        }
        a.send(b"").unwrap();
    };
    thread::scope(|scope| {
        scope.spawn(flood);
        assert_pattern(b.receive(), 0, LESSER_SLOT);
        scope.spawn(|| while !b.receive().unwrap().is_empty() {});
        let talker = scope.spawn(|| converse(&mut free)).join();
        is_over.store(true, Relaxed);
        talker.unwrap();
    });
}

fn hundreds_of_lanes_send_before_any_receives(route: Route) {
    let endpoints = endpoints(route, options(LESSER_SLOT));
    let mut all = Vec::from_iter((0..300).map(|id| ends(&endpoints, id)));
    let lengths = |id: usize| [8, if id.is_multiple_of(3) { LESSER_SLOT } else { 5000 }, 0];
    for sender in [0, 1] {
        for (id, ends) in all.iter_mut().enumerate() {
            for len in lengths(id) {
                until(|| ends[sender].try_post(&pattern(id, len)).then_some(()));
            }
        }
        for (id, ends) in all.iter_mut().enumerate().rev() {
            for len in lengths(id) {
                assert_pattern(ends[1 - sender].receive(), id, len);
            }
        }
    }
}

fn a_first_send_needs_no_thread_of_the_receivers(route: Route) {
    for sender in [0, 1] {
        let endpoints = endpoints(route, options(SLOT));
        let mut from = End::open(lane(&endpoints[sender], 0), 1 - sender);
        from.send(b"first").unwrap();
        endpoints[sender].flush().unwrap();
        let mut to = End::open(lane(&endpoints[1 - sender], 0), sender);
        assert_eq!(to.receive().unwrap(), b"first");
    }
}

fn messages_outlive_their_senders_endpoint(route: Route) {
    let [sender, receiver] = endpoints(route, options(SLOT));
    let lengths = [8, SLOT, 5000];
    let mut senders = [0, 1].map(|id| End::open(lane(&sender, id), 1));
    for len in lengths {
        for end in &mut senders {
            end.send(&pattern(len, len)).unwrap();
        }
    }
    promptly(|| drop((sender, senders)));
    let_it_sleep();
    for id in [1, 0] {
        let mut end = End::open(lane(&receiver, id), 0);
        for len in lengths {
            assert_pattern(end.receive(), len, len);
        }
        assert_lost(end.receive(), 0);
    }
}

fn flushing_succeeds_after_the_peer_has_received_and_left(route: Route) {
    let [[mut a, mut b]] = lanes(route, options(SLOT));
    a.send(b"last").unwrap();
    if route == Route::TcpUnderResets {
        // A reset may take the only word that it has arrived.
        a.lane.endpoint().flush().unwrap();
    }
    assert_eq!(b.receive().unwrap(), b"last");
    drop(b);
    assert_lost(a.receive(), 1);
    a.lane.endpoint().flush().unwrap();
}

fn flushing_fails_for_a_message_that_will_never_arrive(route: Route) {
    let network = Network::stormy();
    let both = match route {
        Route::TcpUnderResets => network.endpoints(options(SLOT)),
        _ => endpoints(route, options(SLOT)),
    };
    let [mut a, mut b] = ends(&both, 0);
    drop(both);
    a.send(b"hello").unwrap();
    b.receive().unwrap();
    let slot = a.wait(|channel| channel.reserve(1)).unwrap();
    // SAFETY: the slot is ours until it is posted.
    unsafe { slot.ptr.write(7) };
    drop(b);
    if route == Route::TcpUnderResets {
        let_it_sleep();
        // Until its reset, the network's copy of the socket still acknowledges.
        until(|| (network.pending_resets.load(Relaxed) == 0).then_some(()));
    }
    let posted = a.channel().post(Envelope::default());
    // Shared memory outlives its reader, so there the message counts as having arrived.
    let outcome = posted.and_then(|()| a.lane.endpoint().flush());
    if route != Route::Shm {
        assert_lost(outcome, 1);
    }
    assert_lost(a.receive(), 1);
}

#[test]
fn a_number_that_is_in_use_gives_no_second_channel_on_tcp() {
    let [[a, _b]] = lanes(Route::Tcp, options(SLOT));
    let mut twin = a.lane.endpoint().lane(0, Abort::new().unwrap()).unwrap();
    assert!(matches!(twin.open(1), Err(Error::LaneInUse { peer: 1, .. })));
}
