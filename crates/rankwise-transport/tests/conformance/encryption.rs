//! What someone on the way can see and do.

use std::sync::Arc;
use std::time::Duration;

use rankwise_transport::Error;

use crate::cuts::Network;
use crate::pair::{End, SLOT, assert_pattern, ends, options, pattern};
use crate::relay::Harm::{self, *};

/// The sealed header of the receipt with which a connection starts.
const GREETING: usize = 40;
/// The messages of a test.
const LENGTHS: [usize; 3] = [100, 150_000, 60_000];

/// In a header, in a short record and in a long one. The last takes most of what is ever sent after it.
const HARMS: [Harm; 10] = [
    Flip(0),
    Flip(GREETING + 5),
    Flip(GREETING + 100),
    Flip(100_000),
    Repeat(GREETING, GREETING),
    Repeat(100_000, 1),
    Cut(0, GREETING),
    Cut(GREETING + 100, 1),
    Cut(100_000, 7),
    Cut(160_000, 40_000),
];

fn after_sending(network: &Arc<Network>, retries: u32) -> [End; 2] {
    let mut options = options(SLOT);
    options.retries = retries;
    options.retry_wait = Duration::from_millis(400);
    let [a, mut b] = ends(&network.endpoints_with([options.clone(), options]), 0);
    // Without retry, the receiver may have given up by the time of a later one.
    _ = (0..3).try_for_each(|seed| b.send(&pattern(seed, LENGTHS[seed])));
    [a, b]
}

#[test]
fn nothing_that_is_sent_can_be_seen() {
    for is_encrypted in [false, true] {
        let network = Network::relayed(is_encrypted, None);
        let [mut a, _b] = after_sending(&network, 0);
        (0..3).for_each(|seed| assert_pattern(a.receive(), seed, LENGTHS[seed]));
        let seen = network.seen.lock().unwrap();
        let piece = pattern(1, 16);
        assert_eq!(seen.windows(16).any(|it| it == piece), !is_encrypted);
    }
}

#[test]
fn an_altered_byte_fails_the_link_and_gives_no_wrong_message() {
    for harm in HARMS {
        let [mut a, _b] = after_sending(&Network::relayed(true, Some(harm)), 0);
        let error = (0..3).find_map(|seed| match a.receive() {
            Err(error) => Some(error),
            received => {
                assert_pattern(received, seed, LENGTHS[seed]);
                None
            }
        });
        let Some(error @ Error::Link { peer: 1, .. }) = error else {
            panic!("{harm:?}: {error:?}")
        };
        assert!(error.to_string().ends_with("its bytes were altered on the way"), "{error}");
    }
}

#[test]
fn with_retry_an_altered_byte_costs_a_reconnection() {
    for harm in HARMS {
        let network = Network::relayed(true, Some(harm));
        let [mut a, _b] = after_sending(&network, 100);
        (0..3).for_each(|seed| assert_pattern(a.receive(), seed, LENGTHS[seed]));
        assert!(network.calls.load(std::sync::atomic::Ordering::Relaxed) > 1, "{harm:?}");
    }
}
