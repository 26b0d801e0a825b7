//! Copied messages: order, lengths and flow control.

use rankwise_transport::{Envelope, Error};

use crate::pair::{End, Route, SLOT, assert_lost, assert_pattern, beside, pair, pattern, until};

on_each_route! {
    each_length_arrives_in_order_with_its_envelope,
    each_length_can_be_read_into_pieces,
    both_ends_may_send_at_once,
    a_message_stays_until_it_is_released,
    a_message_that_is_too_long_is_refused_and_does_no_harm,
    there_is_always_room_for_two_messages,
    a_full_channel_has_room_again_once_the_peer_reads,
    what_was_sent_before_the_peer_left_is_delivered,
}

also_on_rdma_with_retry! {
    both_ends_may_send_at_once,
    what_was_sent_before_the_peer_left_is_delivered,
}

/// All round each power of two, where the ways of sending change, with short and long ones mixed.
fn lengths() -> Vec<usize> {
    let edges =
        (0..=SLOT.ilog2()).flat_map(|power| [(1 << power) - 1, 1 << power, (1 << power) + 1]);
    let rising: Vec<usize> = edges.filter(|&len| len <= SLOT).collect();
    rising.iter().zip(rising.iter().rev()).flat_map(|(&short, &long)| [short, long]).collect()
}

fn each_length_arrives_in_order_with_its_envelope(route: Route) {
    let [mut a, mut b] = pair(route);
    let envelope = |seed: usize| Envelope([seed as u64, u64::MAX, !(seed as u64)]);
    let send = || {
        for (seed, len) in lengths().into_iter().enumerate() {
            a.lane.send(1, envelope(seed), &pattern(seed, len)).unwrap();
        }
    };
    beside(send, || {
        for (seed, len) in lengths().into_iter().enumerate() {
            let message = b.peek().unwrap();
            assert_eq!((message.envelope, message.len), (envelope(seed), len));
            assert_pattern(b.receive(), seed, len);
        }
    });
}

fn each_length_can_be_read_into_pieces(route: Route) {
    let [mut a, mut b] = pair(route);
    // The shortest make more pieces than one system call takes.
    for piece in [61, 5000, SLOT] {
        let send = || lengths().into_iter().for_each(|len| a.send(&pattern(piece, len)).unwrap());
        beside(send, || {
            for len in lengths() {
                assert_pattern(b.receive_in_pieces(piece), piece, len);
            }
        });
    }
}

fn both_ends_may_send_at_once(route: Route) {
    let [mut a, mut b] = pair(route);
    let exchange = |end: &mut End, [ours, theirs]: [usize; 2]| {
        for len in lengths() {
            until(|| end.try_post(&pattern(ours, len)).then_some(()));
            assert_pattern(end.receive(), theirs, len);
        }
        end.flush().unwrap();
    };
    beside(|| exchange(&mut a, [0, 1]), || exchange(&mut b, [1, 0]));
}

fn a_message_stays_until_it_is_released(route: Route) {
    for len in [8, 3000, SLOT] {
        let [mut a, mut b] = pair(route);
        assert!(b.channel().peek().unwrap().is_none());
        assert!(a.try_post(&pattern(99, len)));
        let payload =
            beside(|| a.flush().unwrap(), || b.peek().and_then(|_| b.wait(|it| it.fetch())));

        // The sender uses up all other room meanwhile.
        a.fill(len);
        assert_eq!(b.peek().unwrap().len, len);
        // SAFETY: the payload has the message's length, and lives until the release.
        let bytes = unsafe { std::slice::from_raw_parts(payload.unwrap(), len) };
        assert_pattern(Ok(bytes.to_vec()), 99, len);
        a.lane.cancel();
    }
}

fn a_message_that_is_too_long_is_refused_and_does_no_harm(route: Route) {
    let [mut a, mut b] = pair(route);
    for excess in [SLOT + 1, (1 << 32) + 1, usize::MAX] {
        let refusal = a.channel().reserve(excess).unwrap_err();
        assert!(matches!(refusal, Error::TooLong { len, limit: SLOT, .. } if len == excess));
    }
    a.send(b"next").unwrap();
    assert_eq!(b.receive().unwrap(), b"next");
}

/// Plans rely on it: a rank may send its next tile before the peer has released this one.
fn there_is_always_room_for_two_messages(route: Route) {
    let [mut a, mut b] = pair(route);
    // Earlier traffic leaves each amount of credit still to be returned.
    for earlier in 0..40 {
        for _ in 0..earlier {
            a.send(b"short").unwrap();
            b.receive().unwrap();
        }
        for seed in 0..2 {
            until(|| a.try_post(&pattern(seed, SLOT)).then_some(()));
        }
        let receive = || (0..2).for_each(|seed| assert_pattern(b.receive(), seed, SLOT));
        beside(|| a.flush().unwrap(), receive);
    }
}

fn a_full_channel_has_room_again_once_the_peer_reads(route: Route) {
    for len in [0, 100, 3000, SLOT] {
        let [mut a, mut b] = pair(route);
        let under_way = a.fill(len);
        assert!(under_way >= 2);
        beside(
            || a.send(&pattern(under_way, len)).unwrap(),
            || (0..=under_way).for_each(|seed| assert_pattern(b.receive(), seed, len)),
        );
    }
}

fn what_was_sent_before_the_peer_left_is_delivered(route: Route) {
    // Enough that the receiver returns credit to a peer that has gone.
    let lengths = [[1; 40].as_slice(), &[SLOT; 9], &[3000, 0]].concat();
    let [mut a, mut b] = pair(route);
    let sent = lengths.clone();
    let send_and_leave = move || sent.iter().for_each(|&len| a.send(&pattern(0, len)).unwrap());
    beside(send_and_leave, || {
        lengths.iter().for_each(|&len| assert_pattern(b.receive(), 0, len));
        assert_lost(b.receive(), 0);
    });

    let [mut a, mut b] = pair(route);
    (0..3).for_each(|seed| a.send(&pattern(seed, 3000)).unwrap());
    drop(a);
    (0..3).for_each(|seed| assert_pattern(b.receive(), seed, 3000));
    assert_lost(b.receive(), 0);
}
