//! With default settings, a link over RDMA uses both rails and outlives either.

use rankwise_transport::{Rights, Span};

use crate::one_sided::ranks_on;
use crate::pair::{End, SLOT, assert_pattern, beside, ends, pattern, until};
use crate::rdma::{Sabotage, ip, run, warm};
use crate::rdma_failover::{astray, choke, endpoints, spare_rail, unplug};

const RAILS: [&str; 2] = ["wire0", "spare0"];
const SLOTS: usize = 4;
const ROUND: u64 = (SLOTS * SLOT) as u64;

/// What each rail carries from rank 0 while `work` is done.
fn carried(work: impl FnOnce()) -> [u64; 2] {
    let sent = |rail| {
        let count = std::fs::read_to_string(format!("/sys/class/net/{rail}/statistics/tx_bytes"));
        count.unwrap().trim().parse::<u64>().unwrap()
    };
    let before = RAILS.map(sent);
    work();
    [0, 1].map(|rail| sent(RAILS[rail]) - before[rail])
}

/// Rank 0 sends a window of long messages.
fn round([a, b]: &mut [End; 2]) -> [u64; 2] {
    carried(|| {
        beside(
            || (0..SLOTS).for_each(|seed| a.send(&pattern(seed, SLOT)).unwrap()),
            || (0..SLOTS).for_each(|seed| assert_pattern(b.receive(), seed, SLOT)),
        );
    })
}

fn until_both_carry(ends: &mut [End; 2]) {
    until(|| round(ends).iter().all(|&bytes| bytes > ROUND / 8).then_some(()));
}

fn reconnections([_, b]: &[End; 2]) -> u64 {
    b.lane.endpoint().reconnections(0)
}

#[test]
#[ignore = "needs the virtual machine: cargo xtask rxe"]
fn in_the_vm_long_messages_take_both_rails_and_short_ones_the_first() {
    let _spare = spare_rail();
    let mut ends = warm(ends(&endpoints([0; 2]), 0));
    until_both_carry(&mut ends);
    let [a, b] = &mut ends;
    let [first, second] = carried(|| {
        for seed in 0..50 {
            a.send(&pattern(seed, 4000)).unwrap();
            assert_pattern(b.receive(), seed, 4000);
        }
    });
    // The second may still repeat packets of the last round. A share would be half.
    assert!(first > 50 * 4000 && second < 50 * 4000 / 4, "{first} and {second} bytes");

    // In pieces that the rails' shares cut across, from and to registered memory.
    let [mut source, mut target] = [&a, &b].map(|it| it.lane.endpoint().alloc::<u8>(SLOT).unwrap());
    source.copy_from_slice(&pattern(7, SLOT));
    let mut lend = || {
        target.fill(0);
        let pieces = Vec::from_iter(target.chunks_mut(70_001).map(Span::of_mut));
        // SAFETY: the source outlives the flush, and the target has the message's length.
        unsafe {
            a.lend(&Vec::from_iter(source.chunks(50_003).map(Span::of)));
            b.peek().unwrap();
            b.wait(|channel| Ok(channel.read_into(&pieces)?.then_some(()))).unwrap();
        }
        b.channel().release().and_then(|()| a.flush()).unwrap();
        assert_pattern(Ok(target.to_vec()), 7, SLOT);
    };
    until(|| carried(&mut lend).iter().all(|&bytes| bytes > SLOT as u64 / 16).then_some(()));
}

#[test]
#[ignore = "needs the virtual machine: cargo xtask rxe"]
fn in_the_vm_unequal_rails_carry_bytes_by_their_rates() {
    struct Limited;
    impl Drop for Limited {
        fn drop(&mut self) {
            RAILS.iter().for_each(|rail| run("tc", &format!("qdisc delete dev {rail} root")));
        }
    }
    let _spare = spare_rail();
    // The first queue pair is on the slow one.
    for (rail, rate) in RAILS.iter().zip([8, 32]) {
        run("tc", &format!("qdisc add dev {rail} root tbf rate {rate}mbit burst 16k limit 4m"));
    }
    let _limited = Limited;
    let mut ends = warm(ends(&endpoints([0; 2]), 0));
    until(|| {
        let [slow, fast] = round(&mut ends);
        (2 * slow..8 * slow).contains(&fast).then_some(())
    });

    // On such rails a lane's closing comes well before the bytes that it has sent.
    let [mut a, mut b] = ends;
    let _link = a.lane.endpoint().clone();
    a.send(&pattern(0, SLOT)).unwrap();
    drop(a);
    assert_pattern(b.receive(), 0, SLOT);
}

#[test]
#[ignore = "needs the virtual machine: cargo xtask rxe"]
fn in_the_vm_a_stripe_that_goes_silent_is_left_and_used_again_once_it_is_back() {
    let _spare = spare_rail();
    let mut ends = warm(ends(&endpoints([0; 2]), 0));
    until_both_carry(&mut ends);
    let before = reconnections(&ends);
    beside(
        || ip(&astray("spare0")),
        || {
            until(|| {
                round(&mut ends);
                (reconnections(&ends) > before).then_some(())
            })
        },
    );
    assert!(round(&mut ends)[0] >= ROUND);
    ip("neighbour delete 10.8.0.2 dev spare0");
    until_both_carry(&mut ends);
}

#[test]
#[ignore = "needs the virtual machine: cargo xtask rxe"]
fn in_the_vm_the_first_rail_goes_down_under_long_messages_and_comes_back() {
    let _spare = spare_rail();
    let mut ends = warm(ends(&endpoints([0; 2]), 0));
    until_both_carry(&mut ends);
    let mut down = None;
    beside(
        || down = Some(unplug()),
        || until(|| (round(&mut ends)[0] == 0 && reconnections(&ends) > 0).then_some(())),
    );
    assert!(round(&mut ends)[1] >= ROUND);
    drop(down);
    until_both_carry(&mut ends);
}

#[test]
#[ignore = "needs the virtual machine: cargo xtask rxe"]
fn in_the_vm_a_window_is_served_once_its_owner_has_left_its_port() {
    let _spare = spare_rail();
    let [owner, peer] = ranks_on(endpoints([0; 2]));
    let region = owner.endpoint.alloc_region::<u8>(SLOT, Rights::ReadWrite).unwrap();
    let remote = peer.access.import::<u8>(0, region.export()).unwrap();
    let served = |seed| {
        let messages = || peer.endpoint.options().nic.as_ref().unwrap().counters().messages;
        let before = messages();
        let mut back = vec![0; SLOT];
        remote.put(0, &pattern(seed, SLOT)).unwrap();
        assert_pattern(remote.get(0, &mut back).map(|()| back), seed, SLOT);
        messages() > before
    };
    assert!(!served(1));
    choke("wire0");
    let _down = Sabotage::new("link set wire0 down", "link set wire0 up");
    remote.flush().unwrap();
    assert!(served(2));
}
