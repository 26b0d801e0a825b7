//! What only verbs do: how many requests and copies a message takes, and how links fail.

use std::process::Command;
use std::time::Duration;

use rankwise_platform::verbs::Device;
use rankwise_transport::{
    Endpoint, Error, InProcess, Nic, Options, RdmaCounters, RdmaOptions, Rights, Span, Transfer,
};

use crate::one_sided::ranks_on;
use crate::pair::{
    End, HUGE, Route, SLOT, assert_lost, assert_pattern, beside, endpoints, ends, lane, lanes,
    let_it_sleep, options, pair, pattern, promptly, until,
};

fn counters(endpoint: &Endpoint) -> RdmaCounters {
    endpoint.options().nic.as_ref().unwrap().counters()
}

/// Requests, inline ones, signalled ones, posts, and bytes copied.
fn work(endpoint: &Endpoint) -> [u64; 5] {
    let RdmaCounters { requests, inline, signalled, posts, bytes_copied, .. } = counters(endpoint);
    [requests, inline, signalled, posts, bytes_copied]
}

fn work_since(before: [u64; 5], endpoint: &Endpoint) -> [u64; 5] {
    let now = work(endpoint);
    std::array::from_fn(|index| now[index] - before[index])
}

/// How many empty, inline writes follow each read.
fn trailers(endpoint: &Endpoint) -> u64 {
    let port = endpoint.options().nic.as_ref().unwrap().to_string();
    Device::open(port.split_once(':').unwrap().0).unwrap().misreports_reads().into()
}

/// Ranks that have one port each, and so neither stripes nor another rail.
fn on_one_rail(mut options: Options) -> [Endpoint; 2] {
    let mut connectors = InProcess::connectors(2, |_, _| rankwise_transport::Route::Network);
    [0, 1].map(|rank| {
        let mut rdma = RdmaOptions::default();
        rdma.devices = vec![Nic::open(&rdma, rank).unwrap().to_string()];
        options.nic = Some(Nic::open(&rdma, 0).unwrap());
        Endpoint::new(connectors.remove(0), options.clone()).unwrap()
    })
}

/// In KiB, for the whole process.
fn pinned() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find(|line| line.starts_with("VmPin")).unwrap();
    line.split_whitespace().nth(1).unwrap().parse().unwrap()
}

/// The queue pair is up, and each end has sent what it does only once.
pub(crate) fn warm([mut a, mut b]: [End; 2]) -> [End; 2] {
    for end in [&mut a, &mut b] {
        end.channel().hail();
        end.send(b"hello").unwrap();
    }
    for end in [&mut a, &mut b] {
        end.receive().unwrap();
        end.lane.endpoint().flush().unwrap();
    }
    [a, b]
}

#[test]
#[ignore = "needs an RDMA device: cargo xtask rxe"]
fn an_exchange_takes_one_request_and_one_copy_a_message() {
    for (len, inline) in [(8, 64), (2048, 0), (8192, 0)] {
        let [mut a, mut b] = warm(pair(Route::Rdma));
        let before = work(a.lane.endpoint());
        for seed in 0..64 {
            a.send(&pattern(seed, len)).unwrap();
            b.send(&pattern(seed, len)).unwrap();
            for end in [&mut a, &mut b] {
                assert_pattern(end.receive(), seed, len);
            }
        }
        assert_eq!(
            work_since(before, a.lane.endpoint()),
            [64, inline, 2, 64, 64 * len as u64],
            "{len} bytes"
        );
    }
}

#[test]
#[ignore = "needs an RDMA device: cargo xtask rxe"]
fn a_window_of_short_messages_is_not_copied_aside_and_its_credit_takes_two_requests() {
    let [mut a, mut b] = warm(pair(Route::Rdma));
    // So that no credit is outstanding.
    b.send(b"").unwrap();
    a.receive().unwrap();
    let before = [&a, &b].map(|end| work(end.lane.endpoint()));
    assert_eq!(a.fill(8), 64);
    let [requests, .., copied] = work_since(before[0], a.lane.endpoint());
    assert_eq!([requests, copied], [64, 64 * 8]);
    for seed in 0..64 {
        assert_pattern(b.receive(), seed, 8);
    }
    let [requests, .., copied] = work_since(before[1], b.lane.endpoint());
    assert_eq!([requests, copied], [2, 0]);
}

#[test]
#[ignore = "needs an RDMA device: cargo xtask rxe"]
fn a_long_message_takes_three_requests_and_one_copy_and_nothing_of_its_lane() {
    for len in [8193, SLOT] {
        let [mut a, mut b] = warm(ends(&on_one_rail(options(SLOT)), 0));
        let before = [&a, &b].map(|end| work(end.lane.endpoint()));
        a.send(&pattern(0, len)).unwrap();
        let [requests, inline, .., copied] = work_since(before[0], a.lane.endpoint());
        assert_eq!([requests, inline, copied], [1, 1, len as u64]);
        promptly(|| drop(a));
        assert_pattern(b.receive(), 0, len);
        let [requests, inline, .., copied] = work_since(before[1], b.lane.endpoint());
        let trailers = trailers(b.lane.endpoint());
        assert_eq!([requests, inline, copied], [2 + trailers, 1 + trailers, 0]);
    }
}

#[test]
#[ignore = "needs an RDMA device: cargo xtask rxe"]
fn a_further_peer_pins_less_than_half_a_mebibyte() {
    const PEERS: usize = 8;
    let mut rdma = RdmaOptions::default();
    rdma.devices = vec![Nic::open(&rdma, 0).unwrap().to_string()];
    let mut options = options(SLOT);
    // So that all share what a rank pins once.
    options.nic = Some(Nic::open(&rdma, 0).unwrap());
    let connectors = InProcess::connectors(PEERS + 1, |_, _| rankwise_transport::Route::Network);
    let endpoint = |connector| Endpoint::new(connector, options.clone()).unwrap();
    let mut lanes = Vec::from_iter(connectors.into_iter().map(|it| lane(&endpoint(it), 0)));
    let after = Vec::from_iter((1..=PEERS).map(|peer| {
        for (from, to) in [(0, peer), (peer, 0)] {
            lanes[from].send(to, Default::default(), &pattern(peer, SLOT)).unwrap();
            assert_pattern(lanes[to].receive(from).map(|it| it.1), peer, SLOT);
        }
        pinned()
    }));
    let each_end = (after[PEERS - 1] - after[0]) / (2 * (PEERS - 1));
    assert!((100..512).contains(&each_end), "{after:?} KiB");
}

#[test]
#[ignore = "needs an RDMA device: cargo xtask rxe"]
fn further_lanes_take_no_descriptor_and_pin_nothing() {
    let taken = || (pinned(), std::fs::read_dir("/proc/self/fd").unwrap().count());
    let endpoints = endpoints(Route::Rdma, options(SLOT));
    let _first = warm(ends(&endpoints, 0));
    let before = taken();
    let _further = Vec::from_iter((1..20).map(|id| warm(ends(&endpoints, id))));
    assert_eq!(taken(), before);
}

#[test]
#[ignore = "needs an RDMA device: cargo xtask rxe"]
fn stalled_lanes_that_hold_more_than_all_slabs_hold_up_no_other() {
    const SMALL_SLOT: usize = 16 << 10;
    // There are slabs for 128 slots.
    let [[mut a, mut b], mut stalled @ ..] = lanes::<41>(Route::Rdma, options(SMALL_SLOT));
    let mut buffer = a.lane.endpoint().alloc::<u8>(SMALL_SLOT).unwrap();
    buffer.copy_from_slice(&pattern(7, SMALL_SLOT));
    // SAFETY: the buffer outlives the flush, unchanged.
    unsafe { a.lend(&[Span::of(&buffer)]) };
    for end in stalled.as_flattened_mut() {
        assert_eq!(end.fill(SMALL_SLOT), 4);
    }
    assert_pattern(b.receive(), 7, SMALL_SLOT);
    for seed in 0..8 {
        a.send(&pattern(seed, SMALL_SLOT)).and_then(|()| b.send(b"")).unwrap();
        assert_pattern(a.receive().and_then(|_| b.receive()), seed, SMALL_SLOT);
    }
    a.flush().unwrap();
    for end in stalled.as_flattened_mut() {
        (0..4).for_each(|seed| assert_pattern(end.receive(), seed, SMALL_SLOT));
    }
}

#[test]
#[ignore = "needs an RDMA device: cargo xtask rxe"]
fn between_registered_buffers_nothing_is_copied() {
    for retries in [0, 1] {
        let mut options = options(SLOT);
        options.retries = retries;
        lend_between_registered_buffers(warm(ends(&on_one_rail(options), 0)), SLOT);
    }
}

pub(crate) fn lend_between_registered_buffers([mut a, mut b]: [End; 2], len: usize) {
    let [lender, reader] = [&a, &b].map(|end| end.lane.endpoint().clone());
    let before = [&lender, &reader].map(work);
    let read_before = counters(&reader).bytes_read;
    let mut source = pattern(0, len);
    let mut target = reader.alloc::<u8>(len).unwrap();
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
    assert_pattern(Ok(target.to_vec()), 0, len);
    let [requests, inline, .., copied] = work_since(before[0], &lender);
    assert_eq!([requests, inline, copied], [1, 1, 0]);
    let [requests, inline, .., copied] = work_since(before[1], &reader);
    let trailers = trailers(&reader);
    assert_eq!([requests, inline, copied], [2 + trailers, 1 + trailers, 0]);
    assert_eq!(
        (counters(&reader).bytes_read - read_before, lender.registrations()),
        (len as u64, 0)
    );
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
fn in_the_vm_a_get_may_be_longer_than_the_ports_limit() {
    let [owner, peer] = ranks_on(on_one_rail(options(SLOT)));
    let region = owner.endpoint.region_from_vec(pattern(1, HUGE + 1), Rights::Read).unwrap();
    let remote = peer.access.import::<u8>(0, region.export()).unwrap();
    let mut target = peer.endpoint.alloc(HUGE + 1).unwrap();
    let before = counters(&peer.endpoint);
    assert_pattern(remote.get(0, &mut target).map(|()| target.to_vec()), 1, HUGE + 1);
    // Two chunks and a byte. Its two lanes may have hailed the owner's, too.
    let requests = counters(&peer.endpoint).requests - before.requests;
    assert!((3..=5).contains(&(requests - 3 * trailers(&peer.endpoint))));
}

#[test]
#[ignore = "needs an RDMA device: cargo xtask rxe"]
fn puts_and_gets_are_plain_requests_that_the_owner_never_sees() {
    let [owner, peer] = ranks_on(on_one_rail(options(SLOT)));
    let region = owner.endpoint.alloc_region::<u8>(SLOT, Rights::ReadWrite).unwrap();
    let remote = peer.access.import::<u8>(0, region.export()).unwrap();
    remote.flush().unwrap();
    let mut private = vec![1; 5000];
    let mut registered = peer.endpoint.alloc(5000).unwrap();
    let cost = |transfers: &mut [Transfer<u8>]| {
        let before = work(&peer.endpoint);
        remote.batch(transfers).unwrap();
        work_since(before, &peer.endpoint)
    };
    let round = |_| {
        let owners = work(&owner.endpoint);
        [
            cost(&mut [0, 1, 2].map(|at| Transfer::Put(at, &[7]))),
            cost(&mut [Transfer::Put(0, &private)]),
            cost(&mut [Transfer::Get(0, &mut private)]),
            cost(&mut [Transfer::Put(0, &registered)]),
            cost(&mut [Transfer::Get(0, &mut registered)]),
            work_since(owners, &owner.endpoint),
        ]
    };
    // Each of the four lanes tells its peer once that it waits, whenever it first goes to sleep.
    let rounds = Vec::from_iter((0..8).map(round));
    let trailers = trailers(&peer.endpoint);
    let put = |copied| [1, 0, 1, 1, copied];
    let get = |copied| [1 + trailers, trailers, 1, 1, copied];
    let plain = [[3, 3, 0, 1, 0], put(5000), get(5000), put(0), get(0), [0; 5]];
    assert!(rounds.iter().filter(|it| **it == plain).count() >= 4, "{rounds:?}");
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
    let look = |channel: &mut rankwise_transport::Channel| {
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

/// Ranks on these devices, which give up on a packet within a second.
fn hasty_pair(devices: [&str; 2]) -> [End; 2] {
    let mut rdma = RdmaOptions::default();
    rdma.timeout = 15;
    rdma.retries = 3;
    let mut connectors = InProcess::connectors(2, |_, _| rankwise_transport::Route::Network);
    let endpoints = devices.map(|device| {
        let mut options = options(SLOT);
        rdma.devices = vec![device.into()];
        options.nic = Some(Nic::open(&rdma, 0).unwrap());
        Endpoint::new(connectors.remove(0), options).unwrap()
    });
    warm(ends(&endpoints, 0))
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
    run("ip", words);
}

/// Runs a program of iproute2.
pub(crate) fn run(program: &str, words: &str) {
    assert!(std::env::var_os("RANKWISE_TESTS_IN_VM").is_some(), "it would break a real link");
    assert!(
        Command::new(format!("/sbin/{program}")).args(words.split(' ')).status().unwrap().success()
    );
}

#[test]
#[ignore = "needs the virtual machine: cargo xtask rxe"]
fn in_the_vm_a_failed_completion_names_the_peer_and_the_device() {
    let [mut a, _b] = hasty_pair(["rxe0", "rxe1"]);
    // Packets go to a station that isn't there, and no port goes down.
    let astray = "neighbour replace 10.7.0.2 dev wire0 lladdr 02:00:00:00:00:01 nud permanent";
    let _lossy = Sabotage::new(astray, "neighbour delete 10.7.0.2 dev wire0");
    let error = a.send(&pattern(0, 4000)).and_then(|()| a.receive()).unwrap_err();
    let expected = "RDMA with rank 1 failed on rxe0:1: transport retry counter exceeded";
    assert!(error.to_string().starts_with(expected), "{error}");
}

#[test]
#[ignore = "needs an RDMA device: cargo xtask rxe"]
fn with_retry_off_a_refused_key_does_not_end_the_link() {
    let endpoints = endpoints(Route::Rdma, options(SLOT));
    let [[mut a, mut b], [mut lender, mut reader]] = [0, 1].map(|id| warm(ends(&endpoints, id)));
    let mut source = pattern(0, SLOT);
    // The scope ends the registration while the loan is out, so the read meets a dead key.
    // SAFETY: the source outlives the flush, unchanged.
    let lend = |source: &mut [u8]| unsafe { lender.lend(&[Span::of(source)]) };
    endpoints[0].with_registered(&mut source, lend).unwrap();
    a.send(b"before").unwrap();
    assert_pattern(reader.receive(), 0, SLOT);
    lender.flush().unwrap();
    a.send(b"after").unwrap();
    assert_eq!([b.receive().unwrap(), b.receive().unwrap()], [&b"before"[..], b"after"]);
    assert_eq!(endpoints[0].reconnections(1), 0);
}

#[test]
#[ignore = "needs the virtual machine: cargo xtask rxe"]
fn in_the_vm_a_cancel_that_replaces_the_queue_pair_fails_only_a_lane_whose_put_is_lost() {
    let [owner, peer] = ranks_on(on_one_rail(options(SLOT)));
    let endpoints = [owner.endpoint.clone(), peer.endpoint.clone()];
    let [[mut a, mut b], [mut bereft, mut cancelled]] = [0, 1].map(|id| warm(ends(&endpoints, id)));
    let region = owner.endpoint.alloc_region::<u8>(1, Rights::Write).unwrap();
    let remote = peer.access.import::<u8>(0, region.export()).unwrap();
    let buffer = peer.endpoint.alloc::<u8>(SLOT).unwrap();

    let astray = "neighbour replace 10.7.0.1 dev wire1 lladdr 02:00:00:00:00:01 nud permanent";
    let lossy = Sabotage::new(astray, "neighbour delete 10.7.0.1 dev wire1");
    remote.put_notify(0, &[7]).unwrap();
    b.send(b"behind the put").unwrap();
    // SAFETY: the buffer outlives the cancel.
    unsafe { cancelled.lend(&[Span::of(&buffer)]) };
    cancelled.lane.cancel();
    drop(lossy);

    assert_eq!(a.receive().unwrap(), b"behind the put");
    assert_lost(bereft.receive(), 1);
    let error = remote.flush().unwrap_err().to_string();
    assert!(error.ends_with("or its queue pair was replaced"), "{error}");
    assert!(
        owner.access.wait(&region, 1).is_err(),
        "the owner was notified of a put that never came"
    );
}

#[test]
#[ignore = "needs the virtual machine: cargo xtask rxe"]
fn in_the_vm_a_sleeper_outlasts_a_link_that_is_down_for_a_second() {
    // `rxe0` only loses its carrier, as with a loose cable. `rxe1` loses its addresses too.
    let [mut a, mut b] = hasty_pair(["rxe0"; 2]);
    let flap = || {
        let_it_sleep();
        let down = Sabotage::new("link set wire1 down", "link set wire1 up");
        until(|| (!is_up("rxe0")).then_some(()));
        std::thread::sleep(Duration::from_secs(1));
        drop(down);
        b.send(&pattern(0, 4000)).unwrap();
    };
    assert_pattern(beside(flap, || a.receive()), 0, 4000);
}

fn is_up(device: &str) -> bool {
    let state = std::fs::read_to_string(format!("/sys/class/infiniband/{device}/ports/1/state"));
    state.unwrap().contains("ACTIVE")
}

#[test]
#[ignore = "needs the virtual machine: cargo xtask rxe"]
fn in_the_vm_a_link_that_stays_down_explains_the_failed_completion() {
    let [mut a, _b] = hasty_pair(["rxe0", "rxe1"]);
    let _down = Sabotage::new("link set wire0 down", "link set wire0 up");
    let error = a.send(&pattern(0, 4000)).and_then(|()| a.receive()).unwrap_err();
    assert!(matches!(error, Error::Rdma { peer: 1, .. }), "{error}");
    let parts = ["RDMA with rank 1 failed on rxe0:1: ", "after the event \"port error\""];
    assert!(parts.iter().all(|part| error.to_string().contains(part)), "{error}");
}
