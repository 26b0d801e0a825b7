//! What only verbs do: how many requests and copies a message takes, and how links fail.

use std::process::Command;
use std::time::Duration;

use rankwise_transport::{
    Endpoint, Error, InProcess, Nic, RdmaCounters, RdmaOptions, Rights, Span, Transfer,
};

use crate::one_sided::ranks;
use crate::pair::{
    End, HUGE, Route, SLOT, assert_pattern, beside, ends, lane, lanes, let_it_sleep, options, pair,
    pattern, until,
};

fn counters(endpoint: &Endpoint) -> RdmaCounters {
    endpoint.options().nic.as_ref().unwrap().counters()
}

/// Requests, inline ones, signalled ones, posts, and bytes copied.
fn work(endpoint: &Endpoint) -> [u64; 5] {
    let RdmaCounters { requests, inline, signalled, posts, bytes_copied, .. } = counters(endpoint);
    [requests, inline, signalled, posts, bytes_copied]
}

#[test]
#[ignore = "needs an RDMA device: cargo xtask rxe"]
fn an_exchange_takes_one_request_and_one_copy_a_message() {
    for (len, inline) in [(8, 64), (2048, 0), (SLOT / 4, 0)] {
        let [mut a, mut b] = pair(Route::Rdma);
        for seed in 0..64 {
            a.send(&pattern(seed, len)).unwrap();
            b.send(&pattern(seed, len)).unwrap();
            [&mut a, &mut b].into_iter().for_each(|end| assert_pattern(end.receive(), seed, len));
        }
        assert_eq!(work(a.lane.endpoint()), [64, inline, 2, 64, 64 * len as u64], "{len} bytes");
    }
}

#[test]
#[ignore = "needs an RDMA device: cargo xtask rxe"]
fn a_burst_takes_one_post_and_its_credit_two_requests() {
    let [mut a, mut b] = pair(Route::Rdma);
    assert_eq!(a.fill(8), 16);
    (0..16).for_each(|seed| assert_pattern(b.receive(), seed, 8));
    assert_eq!(work(a.lane.endpoint()), [16, 16, 0, 1, 16 * 8]);
    assert_eq!(work(b.lane.endpoint()), [2, 2, 0, 2, 0]);
}

#[test]
#[ignore = "needs an RDMA device: cargo xtask rxe"]
fn between_registered_buffers_nothing_is_copied() {
    let [mut a, mut b] = pair(Route::Rdma);
    let (lender, reader) = (a.lane.endpoint().clone(), b.lane.endpoint().clone());
    let (mut source, mut target) = (pattern(0, SLOT), reader.alloc::<u8>(SLOT).unwrap());
    assert!(!a.channel().borrows(&[Span::of(&source)]));
    // SAFETY: the source outlives the flush.
    let lend = |source: &mut [u8]| unsafe {
        a.lend(&[Span::of(source)]);
        a.flush().unwrap();
    };
    beside(
        || lender.with_registered(&mut source, lend).unwrap(),
        || {
            b.peek().unwrap();
            let pieces = [Span::of_mut(&mut target)];
            // SAFETY: the target has the message's length, and outlives the lane's use of it.
            b.wait(|channel| Ok(unsafe { channel.read_into(&pieces)? }.then_some(()))).unwrap();
            b.channel().release().unwrap();
        },
    );
    assert_pattern(Ok(target.to_vec()), 0, SLOT);
    assert_eq!((work(&lender), work(&reader)), ([1, 1, 0, 1, 0], [2, 1, 1, 2, 0]));
    assert_eq!((counters(&reader).bytes_read, lender.registrations()), (SLOT as u64, 0));
}

#[test]
#[ignore = "needs an RDMA device: cargo xtask rxe"]
fn a_loan_in_flight_keeps_its_registration() {
    let [mut a, mut b] = pair(Route::Rdma);
    let endpoint = a.lane.endpoint().clone();
    let mut buffer = endpoint.alloc::<u8>(SLOT).unwrap();
    buffer.copy_from_slice(&pattern(0, SLOT));
    // SAFETY: the loan itself keeps the memory, which is what is being tested.
    unsafe { a.lend(&[Span::of(&buffer)]) };
    drop(buffer);
    assert_eq!(endpoint.registrations(), 1);
    assert_pattern(beside(|| a.flush().unwrap(), || b.receive()), 0, SLOT);
    assert_eq!(endpoint.registrations(), 0);
}

/// Soft-RoCE's limit is 8 MiB. The platform refuses a longer request, as hardware would.
#[test]
#[ignore = "needs Soft-RoCE: cargo xtask rxe"]
fn in_the_vm_a_message_splits_at_the_ports_limit() {
    let [[mut a, mut b]] = lanes(Route::Rdma, options(HUGE));
    assert_pattern(beside(|| a.send(&pattern(0, HUGE)).unwrap(), || b.receive()), 0, HUGE);
    assert_eq!(counters(a.lane.endpoint()).requests, 2);

    let [owner, peer] = ranks(Route::Rdma, options(SLOT));
    let region = owner.endpoint.region_from_vec(pattern(1, HUGE + 1), Rights::Read).unwrap();
    let remote = peer.access.import::<u8>(0, region.export()).unwrap();
    let (mut target, before) = (peer.endpoint.alloc(HUGE + 1).unwrap(), counters(&peer.endpoint));
    assert_pattern(remote.get(0, &mut target).map(|()| target.to_vec()), 1, HUGE + 1);
    assert_eq!(counters(&peer.endpoint).requests - before.requests, 2);
}

#[test]
#[ignore = "needs an RDMA device: cargo xtask rxe"]
fn puts_and_gets_are_plain_requests_that_the_owner_never_sees() {
    let [owner, peer] = ranks(Route::Rdma, options(SLOT));
    let region = owner.endpoint.alloc_region::<u8>(SLOT, Rights::ReadWrite).unwrap();
    let remote = peer.access.import::<u8>(0, region.export()).unwrap();
    let (mut private, mut registered) = (vec![1; 5000], peer.endpoint.alloc(5000).unwrap());
    let owners = counters(&owner.endpoint);
    let cost = |transfers: &mut [Transfer<u8>]| {
        let before = work(&peer.endpoint);
        remote.batch(transfers).unwrap();
        let after = work(&peer.endpoint);
        std::array::from_fn(|index| after[index] - before[index])
    };
    assert_eq!(cost(&mut [0, 1, 2].map(|at| Transfer::Put(at, &[7]))), [3, 3, 0, 1, 0]);
    assert_eq!(cost(&mut [Transfer::Put(0, &private)]), [1, 0, 0, 1, 5000]);
    assert_eq!(cost(&mut [Transfer::Get(0, &mut private)]), [1, 0, 1, 1, 5000]);
    assert_eq!(cost(&mut [Transfer::Put(0, &registered)]), [1, 0, 1, 1, 0]);
    assert_eq!(cost(&mut [Transfer::Get(0, &mut registered)]), [1, 0, 1, 1, 0]);
    assert_eq!(counters(&owner.endpoint), owners);
}

#[test]
#[ignore = "needs an RDMA device: cargo xtask rxe"]
fn a_waiting_lane_sleeps() {
    let [mut a, mut b] = pair(Route::Rdma);
    let mut looks = 0;
    let much_later = || {
        std::thread::sleep(Duration::from_secs(3));
        a.send(b"up").unwrap();
    };
    let look = |channel: &mut dyn rankwise_transport::Channel| {
        looks += 1;
        channel.peek()
    };
    beside(much_later, || b.wait(look)).unwrap();
    assert!(looks < 100_000, "it looked {looks} times");
}

#[test]
#[ignore = "needs an RDMA device: cargo xtask rxe"]
fn a_peer_without_a_nic_is_told_apart() {
    let mut connectors = InProcess::connectors(2, |_, _| rankwise_transport::Route::Network);
    let [mut with, mut without] = [true, false].map(|has_nic| {
        let mut options = options(SLOT);
        options.nic = has_nic.then(|| Nic::open(&RdmaOptions::default(), 0).unwrap());
        lane(&Endpoint::new(connectors.remove(0), options).unwrap(), 0)
    });
    without.send(0, Default::default(), b"hello").unwrap();
    let refusal = with.receive(1).unwrap_err().to_string();
    assert_eq!(refusal, "rank 1 broke the protocol: it uses TCP where this rank uses RDMA");
}

#[test]
#[ignore = "needs an RDMA device: cargo xtask rxe"]
fn options_out_of_range_are_refused() {
    let mut options = RdmaOptions::default();
    options.service_level = 16;
    let refusal = Nic::open(&options, 0).unwrap_err().to_string();
    assert_eq!(refusal, "RDMA is unavailable: the service level is 16, not from 0 to 15");
}

/// Rank 0 on `rxe0` and rank 1 on `rxe1`, which give up on a packet within a second.
fn hasty_pair() -> [End; 2] {
    let mut rdma = RdmaOptions::default();
    (rdma.timeout, rdma.retries) = (15, 3);
    let mut connectors = InProcess::connectors(2, |_, _| rankwise_transport::Route::Network);
    let endpoints = [0, 1].map(|turn| {
        let mut options = options(SLOT);
        options.nic = Some(Nic::open(&rdma, turn).unwrap());
        Endpoint::new(connectors.remove(0), options).unwrap()
    });
    ends(&endpoints, 0)
}

/// Undoes `ip` commands on drop, and waits until both ports work again.
pub(crate) struct Sabotage(&'static str);

impl Sabotage {
    pub(crate) fn new(harm: &str, repair: &'static str) -> Self {
        ip(harm);
        Self(repair)
    }
}

impl Drop for Sabotage {
    fn drop(&mut self) {
        ip(self.0);
        await_ports(["rxe0", "rxe1"]);
    }
}

pub(crate) fn await_ports(devices: [&str; 2]) {
    for device in devices {
        let mut options = RdmaOptions::default();
        options.devices = vec![device.into()];
        until(|| Nic::open(&options, 0).ok());
    }
}

pub(crate) fn ip(words: &str) {
    assert!(std::env::var_os("RANKWISE_TESTS_IN_VM").is_some(), "it would break a real link");
    assert!(Command::new("/sbin/ip").args(words.split(' ')).status().unwrap().success());
}

#[test]
#[ignore = "needs the virtual machine: cargo xtask rxe"]
fn in_the_vm_a_failed_completion_names_the_peer_and_the_device() {
    let [mut a, _b] = hasty_pair();
    // Packets go to a station that isn't there, and no port goes down.
    let astray = "neighbour replace 10.7.0.2 dev wire0 lladdr 02:00:00:00:00:01 nud permanent";
    let _lossy = Sabotage::new(astray, "neighbour delete 10.7.0.2 dev wire0");
    let error = a.send(&pattern(0, 4000)).and_then(|()| a.receive()).unwrap_err();
    let expected = "RDMA with rank 1 failed on rxe0:1: transport retry counter exceeded";
    assert!(error.to_string().starts_with(expected), "{error}");
}

#[test]
#[ignore = "needs the virtual machine: cargo xtask rxe"]
fn in_the_vm_a_port_event_wakes_a_sleeper_and_names_the_peer_and_the_device() {
    let [mut a, _b] = hasty_pair();
    let mut down = None;
    let unplug = || {
        let_it_sleep();
        down = Some(Sabotage::new("link set wire0 down", "link set wire0 up"));
    };
    let error = beside(unplug, || a.receive()).unwrap_err();
    assert!(matches!(error, Error::Rdma { peer: 1, .. }), "{error}");
    assert_eq!(error.to_string(), "RDMA with rank 1 failed on rxe0:1: port error");
}
