//! Messages that travel from and to the callers' own memory.

use std::ops::DerefMut;

use rankwise_transport::{LEAST_LOAN, Span};

use crate::pair::{
    End, HUGE, Route, SLOT, assert_lost, assert_pattern, beside, lanes, let_it_sleep, options,
    pair, pattern,
};

on_each_route!(without_retry: [
    a_loan_arrives_however_either_end_cuts_it,
    short_messages_are_not_borrowed,
    lent_memory_is_free_again_once_the_channel_is_flushed,
    a_cancelled_loan_is_never_taken_for_good_data,
    a_loan_that_is_dropped_with_its_lane_is_never_taken_for_good_data,
    nothing_writes_to_a_receivers_memory_after_it_cancels,
]);

also_on_rdma_with_retry! {
    lent_memory_is_free_again_once_the_channel_is_flushed,
    a_cancelled_loan_is_never_taken_for_good_data,
}

type Buffer = Box<dyn DerefMut<Target = [u8]> + Send>;
type Allocator = fn(&End, Vec<u8>) -> Buffer;

/// Private memory and the shared heap.
const ALLOCATORS: [Allocator; 2] = [
    |_, bytes| Box::new(bytes),
    |end, bytes| {
        let mut buffer = end.lane.endpoint().alloc(bytes.len()).unwrap();
        buffer.copy_from_slice(&bytes);
        Box::new(buffer)
    },
];

/// Those whose memory can be lent. RDMA borrows only what is registered.
fn allocators(route: Route) -> impl Iterator<Item = Allocator> {
    ALLOCATORS.into_iter().skip(matches!(route, Route::Rdma | Route::RdmaWithRetry).into())
}

fn a_loan_arrives_however_either_end_cuts_it(route: Route) {
    let [mut a, mut b] = pair(route);
    for allocate in allocators(route) {
        for piece in [SLOT, 100_003, 5000] {
            // Backwards and from an odd address, so that the pieces can't pass for one.
            let buffer = allocate(&a, pattern(piece, SLOT));
            let pieces = || buffer[1..].rchunks(piece);
            let (spans, whole): (Vec<_>, _) =
                (pieces().map(Span::of).collect(), pieces().collect::<Vec<_>>().concat());
            for cut in [None, Some(SLOT), Some(7001), Some(61)] {
                // SAFETY: the buffer outlives the flush, unchanged.
                unsafe { a.lend(&spans) };
                let receive = || match cut {
                    None => b.receive(),
                    Some(piece) => b.receive_in_pieces(piece),
                };
                let received = beside(|| a.flush().unwrap(), receive).unwrap();
                assert!(received == whole, "pieces of {piece}, read as {cut:?}");
            }
        }
    }
}

fn short_messages_are_not_borrowed(route: Route) {
    let [mut a, _b] = pair(route);
    for allocate in allocators(route) {
        let buffer = allocate(&a, pattern(0, LEAST_LOAN - 1));
        assert!(!a.channel().borrows(&[Span::of(&buffer)]));
    }
}

fn lent_memory_is_free_again_once_the_channel_is_flushed(route: Route) {
    for allocate in allocators(route) {
        let [[mut a, mut b]] = lanes(route, options(HUGE));
        let mut buffer = allocate(&a, pattern(0, HUGE));
        let lend_and_reuse = || {
            // SAFETY: the buffer is unchanged until the flush.
            unsafe { a.lend(&[Span::of(&buffer)]) };
            a.send(b"a copy behind the loan").unwrap();
            buffer.fill(0);
        };
        beside(lend_and_reuse, || {
            let_it_sleep();
            assert_pattern(b.receive(), 0, HUGE);
            b.receive().unwrap();
        });
    }
}

/// Lends more than a socket holds, has `withdraw` take it back, and overwrites it.
fn withdraw_loans(route: Route, withdraw: fn(End) -> Option<End>) {
    for allocate in allocators(route) {
        let [[mut a, mut b], [mut other_a, mut other_b]] = lanes(route, options(HUGE));
        let mut buffer = allocate(&a, pattern(0, HUGE));
        // SAFETY: the buffer is unchanged until the loans are withdrawn.
        (0..2).for_each(|_| unsafe { a.lend(&[Span::of(&buffer)]) });
        // Over TCP the peer's worker may have taken them.
        assert!(
            matches!(route, Route::Tcp | Route::StripedTcp) || !a.channel().flush().unwrap(),
            "the loans are still out"
        );
        b.peek().unwrap();

        let _a = withdraw(a);
        buffer.fill(0);
        let other_lane = || other_a.send(b"still of use").unwrap();
        beside(other_lane, || {
            // A transport may deliver the bytes as they were, or nothing.
            for _ in 0..2 {
                match b.receive() {
                    Ok(bytes) => assert_pattern(Ok(bytes), 0, HUGE),
                    failure => assert_lost(failure, 0),
                }
            }
            assert_eq!(other_b.receive().unwrap(), b"still of use");
        });
    }
}

fn a_cancelled_loan_is_never_taken_for_good_data(route: Route) {
    withdraw_loans(route, |mut end| {
        end.lane.cancel();
        Some(end)
    });
}

fn a_loan_that_is_dropped_with_its_lane_is_never_taken_for_good_data(route: Route) {
    withdraw_loans(route, |_| None);
}

fn nothing_writes_to_a_receivers_memory_after_it_cancels(route: Route) {
    let [[mut a, mut b], [mut other_a, mut other_b]] = lanes(route, options(HUGE));
    assert!(a.try_post(&pattern(0, HUGE)));
    let mut target = vec![0u8; HUGE];
    b.peek().unwrap();
    // SAFETY: the target has the message's length, and is left alone until the cancel.
    unsafe { b.channel().read_into(&[Span::of_mut(&mut target)]).unwrap() };
    b.lane.cancel();
    target.fill(0);

    // To get at its own message, the other lane may have to read the rest of that one.
    let received = beside(|| other_a.send(b"behind it").unwrap(), || other_b.receive());
    assert_eq!(received.unwrap(), b"behind it");
    assert!(target.iter().all(|&byte| byte == 0));
}

// Over TCP the peer's worker takes a loan's bytes, whatever its lane does.
on_each_route!(shm_alone: Shm, a_lender_learns_that_its_peer_has_left);
on_each_route!(device rdma_alone: Rdma, a_lender_learns_that_its_peer_has_left);

fn a_lender_learns_that_its_peer_has_left(route: Route) {
    let [[mut a, b]] = lanes(route, options(HUGE));
    let buffer = allocators(route).next().unwrap()(&a, pattern(0, HUGE));
    // SAFETY: the buffer outlives the cancel.
    (0..2).for_each(|_| unsafe { a.lend(&[Span::of(&buffer)]) });
    let leave = || {
        let_it_sleep();
        drop(b);
    };
    assert_lost(beside(leave, || a.flush()), 1);
    a.lane.cancel();
}

#[test]
fn over_shm_a_shared_buffer_is_read_in_place_however_far_into_the_heap() {
    let [mut a, mut b] = pair(Route::Shm);
    let mut buffer = a.lane.endpoint().alloc::<u8>(64 << 20).unwrap();
    for lent in [0..LEAST_LOAN, buffer.len() - SLOT..buffer.len()] {
        // SAFETY: the buffer outlives the flush.
        unsafe { a.lend(&[Span::of(&buffer[lent.clone()])]) };
        let payload = b.peek().unwrap().payload.expect("it can be read in place");
        // Only the same memory can show a write that follows the send.
        buffer[lent.start] = 42;
        // SAFETY: the message has not been released.
        assert_eq!(unsafe { payload.read_volatile() }, 42);
        assert!(!a.channel().flush().unwrap());
        b.channel().release().unwrap();
        assert!(a.channel().flush().unwrap());
    }
}

#[test]
fn over_shm_private_memory_is_not_lent_with_single_copy_off() {
    let mut options = options(SLOT);
    options.single_copy = false;
    let [[mut a, _b]] = lanes(Route::Shm, options);
    let borrowed = ALLOCATORS.map(|allocate| {
        let buffer = allocate(&a, pattern(0, SLOT));
        a.channel().borrows(&[Span::of(&buffer)])
    });
    assert_eq!(borrowed, [false, true]);
}

#[test]
fn over_shm_a_ring_that_is_leased_after_the_peer_has_cancelled_is_given_back() {
    let mut options = options(SLOT);
    options.leases = 1;
    let [[mut late, mut cancelled], [mut a, _b]] = lanes(Route::Shm, options);
    cancelled.lane.cancel();
    assert_lost(late.receive(), 1);
    late.try_post(&pattern(0, LEAST_LOAN));
    drop(late);
    let buffer = a.lane.endpoint().alloc::<u8>(LEAST_LOAN).unwrap();
    // SAFETY: the buffer outlives the cancel.
    unsafe { a.lend(&[Span::of(&buffer)]) };
    assert!(!a.channel().flush().unwrap(), "it had no ring, and so was copied");
    a.lane.cancel();
}
