//! Subgroups, whose lanes meet by the numbers of their contexts.

use rankwise_transport::{Context, Endpoint};

use crate::pair::{
    End, Route, SLOT, assert_lost, assert_pattern, beside, endpoints, ends, lane, let_it_sleep,
    options, pattern,
};

on_each_route! {
    frames_wait_for_a_receiver_that_has_not_made_its_view,
    a_waiter_learns_of_a_dropped_context_with_no_link_open_before,
    a_context_that_is_dropped_later_wakes_its_waiter_and_frees_what_it_held,
}

/// A context of each rank's, with numbers that differ.
fn contexts(endpoints: &[Endpoint; 2]) -> ([Context; 2], [(usize, u32); 2]) {
    drop(endpoints[1].new_context());
    let contexts = endpoints.each_ref().map(Endpoint::new_context);
    let members = [0, 1].map(|rank| (rank, contexts[rank].number()));
    (contexts, members)
}

fn end(endpoint: &Endpoint, context: Context, members: [(usize, u32); 2], peer: usize) -> End {
    End::open(lane(&endpoint.subgroup(context, members).unwrap(), 0), peer)
}

fn frames_wait_for_a_receiver_that_has_not_made_its_view(route: Route) {
    let endpoints = endpoints(route, options(SLOT));
    let ([ours, theirs], members) = contexts(&endpoints);
    let mut a = end(&endpoints[0], ours, members, 1);
    let lengths = [8, SLOT, 5000];
    for len in lengths {
        a.send(&pattern(len, len)).unwrap();
    }
    // The parent's lane of the same number is another, and whoever reads it has passed those frames.
    let [mut parent_a, mut parent_b] = ends(&endpoints, 0);
    parent_a.send(b"parent").unwrap();
    assert_eq!(parent_b.receive().unwrap(), b"parent");
    let mut b = end(&endpoints[1], theirs, members, 0);
    for len in lengths {
        assert_pattern(b.receive(), len, len);
    }
}

fn a_waiter_learns_of_a_dropped_context_with_no_link_open_before(route: Route) {
    for waiter in [0, 1] {
        let endpoints = endpoints(route, options(SLOT));
        let ([first, second], members) = contexts(&endpoints);
        let (kept, dropped) = if waiter == 0 { (first, second) } else { (second, first) };
        drop(endpoints[1 - waiter].subgroup(dropped, members).unwrap());
        assert!(endpoints[waiter].counters(1 - waiter).is_none(), "a link is open");
        assert_lost(end(&endpoints[waiter], kept, members, 1 - waiter).receive(), 1 - waiter);
    }
}

fn a_context_that_is_dropped_later_wakes_its_waiter_and_frees_what_it_held(route: Route) {
    let endpoints = endpoints(route, options(SLOT));
    for _ in 0..3 {
        let ([ours, theirs], members) = contexts(&endpoints);
        let mut a = end(&endpoints[0], ours, members, 1);
        a.fill(SLOT);
        let leave = || {
            let_it_sleep();
            drop(theirs);
        };
        assert_lost(beside(leave, || a.receive()), 1);
    }
    let [mut a, mut b] = ends(&endpoints, 0);
    a.send(&pattern(0, SLOT)).unwrap();
    assert_pattern(b.receive(), 0, SLOT);
}
