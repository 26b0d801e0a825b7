//! Puts and gets, on each kind of memory.

use std::time::Duration;

use rankwise_transport::Transfer::{Get, Put};
use rankwise_transport::{Abort, Descriptor, Endpoint, Error, OneSided, Options, Region, Rights};

use crate::pair::{
    Route, SLOT, assert_lost, assert_pattern, beside, endpoints, ends, let_it_sleep, options,
    pattern, promptly, until,
};

on_each_route! {
    what_is_put_can_be_got_and_is_there_after_a_flush,
    registered_memory_serves_as_source_and_target,
    a_batch_takes_effect_in_order,
    each_notification_ends_one_wait_and_follows_its_data,
    an_access_outside_the_region_changes_nothing,
    rights_are_only_what_the_owner_asked_for,
    stale_and_foreign_descriptors_are_refused,
    an_import_keeps_the_registration_alive,
    a_scope_waits_for_its_imports,
    a_scope_that_gives_up_waiting_cuts_the_peer_off,
    memory_mapped_again_at_the_same_address_meets_no_old_key,
    a_rank_that_leaves_is_named_and_its_imports_end,
    an_abort_or_the_time_limit_ends_a_wait,
    both_ranks_and_many_threads_may_access_at_once,
    no_link_opens_until_it_is_needed_and_an_early_call_is_answered,
    an_owner_that_has_stopped_serving_is_named_at_the_first_call,
    requests_are_served_during_and_after_a_wait,
}

also_on_rdma_with_retry! {
    what_is_put_can_be_got_and_is_there_after_a_flush,
    registered_memory_serves_as_source_and_target,
}

pub(crate) struct Rank {
    pub(crate) access: OneSided,
    pub(crate) endpoint: Endpoint,
    abort: Abort,
}

/// The owner and its peer: ranks 0 and 1.
pub(crate) fn ranks(route: Route, options: Options) -> [Rank; 2] {
    ranks_on(endpoints(route, options))
}

pub(crate) fn ranks_on(endpoints: [Endpoint; 2]) -> [Rank; 2] {
    let mut ranks = endpoints.into_iter().enumerate();
    [(); 2].map(|()| {
        let ((rank, endpoint), abort) = (ranks.next().unwrap(), Abort::new().unwrap());
        let access = OneSided::new(&endpoint, rank, 2, [4, 5], abort.clone()).unwrap();
        Rank { access, endpoint, abort }
    })
}

/// Runs `test` on `len` zeros in the heap, in a vector and in a scope.
fn on_each_kind(owner: &Rank, len: usize, rights: Rights, test: impl Fn(Region<u8>)) {
    test(owner.endpoint.alloc_region(len, rights).unwrap());
    test(owner.endpoint.region_from_vec(vec![0; len], rights).unwrap());
    promptly(|| owner.endpoint.with_region(&mut vec![0; len], rights, test).unwrap());
}

fn contents(region: &Region<u8>) -> Vec<u8> {
    let mut bytes = vec![0; region.len()];
    region.read(0, &mut bytes).unwrap();
    bytes
}

fn what_is_put_can_be_got_and_is_there_after_a_flush(route: Route) {
    let [owner, peer] = ranks(route, options(4096));
    // The longest takes more messages than a channel holds.
    for len in [0, 1, 200, 300, 4096, 4097, 100_003] {
        on_each_kind(&owner, len + 6, Rights::ReadWrite, |region| {
            for (seed, rank) in [&peer, &owner].into_iter().enumerate() {
                let remote = rank.access.import::<u8>(0, region.export()).unwrap();
                assert_eq!(remote.len(), len + 6);
                remote.put(3, &pattern(seed, len)).unwrap();
                let mut got = vec![0; len];
                remote.get(3, &mut got).unwrap();
                assert_pattern(Ok(got), seed, len);

                remote.put(3, &pattern(seed + 2, len)).unwrap();
                remote.flush().unwrap();
                assert!(
                    contents(&region) == [vec![0; 3], pattern(seed + 2, len), vec![0; 3]].concat()
                );
            }
        });
    }
}

fn registered_memory_serves_as_source_and_target(route: Route) {
    let [owner, peer] = ranks(route, options(SLOT));
    let whole = owner.endpoint.alloc_region::<u64>(SLOT, Rights::Local).unwrap();
    let part = whole.slice(1001, 50_000, Rights::ReadWrite).unwrap();
    let remote = peer.access.import::<u64>(0, part.export()).unwrap();
    let mut source = peer.endpoint.alloc::<u64>(50_000).unwrap();
    source.iter_mut().zip(1..).for_each(|(element, value)| *element = value);
    remote.put(0, &source).unwrap();
    source.fill(0);

    let mut target = vec![0; 49_999];
    peer.endpoint.with_registered(&mut target, |it| remote.get(1, it)).unwrap().unwrap();
    assert!(target.into_iter().eq(2..=50_000));
    let mut edge = [9; 2];
    whole.read(1000, &mut edge).unwrap();
    assert_eq!(edge, [0, 1]);
}

fn a_batch_takes_effect_in_order(route: Route) {
    let [owner, peer] = ranks(route, options(SLOT));
    for len in [8, 3000] {
        on_each_kind(&owner, len, Rights::ReadWrite, |region| {
            let remote = peer.access.import::<u8>(0, region.export()).unwrap();
            let puts: Vec<_> = (0..150).map(|seed| pattern(seed, len)).collect();
            let mut gets = vec![vec![0; len]; puts.len()];
            let pairs =
                puts.iter().zip(&mut gets).flat_map(|(put, get)| [Put(0, put), Get(0, get)]);
            remote.batch(&mut pairs.collect::<Vec<_>>()).unwrap();
            assert!(gets == puts);
        });
    }
}

fn each_notification_ends_one_wait_and_follows_its_data(route: Route) {
    let [owner, peer] = ranks(route, options(SLOT));
    on_each_kind(&owner, 20 * 5000, Rights::Write, |region| {
        let remote = peer.access.import::<u8>(0, region.export()).unwrap();
        let notify = || {
            let_it_sleep();
            (0..20).for_each(|turn| remote.put_notify(turn * 5000, &pattern(turn, 5000)).unwrap());
        };
        beside(notify, || {
            for turn in 0..20 {
                promptly(|| owner.access.wait(&region, 1)).unwrap();
                let mut bytes = vec![0; 5000];
                assert_pattern(region.read(turn * 5000, &mut bytes).map(|()| bytes), turn, 5000);
            }
        });
    });
}

fn an_access_outside_the_region_changes_nothing(route: Route) {
    let [owner, peer] = ranks(route, options(SLOT));
    on_each_kind(&owner, 40, Rights::ReadWrite, |region| {
        let remote = peer.access.import::<u32>(0, region.export()).unwrap();
        for offset in [9, 11, usize::MAX / 4 + 1, usize::MAX] {
            let mut target = [7; 2];
            for refusal in [
                remote.put(offset, &[1, 2]),
                remote.put_notify(offset, &[1, 2]),
                remote.get(offset, &mut target),
                remote.batch(&mut [Put(0, &[1]), Put(offset, &[1, 2])]),
            ] {
                let expected =
                    format!("2 elements from offset {offset} don't lie within a region of 10");
                assert_eq!(refusal.unwrap_err().to_string(), expected);
            }
            assert_eq!(target, [7; 2]);
        }
        assert!(region.write(39, &[1, 2]).is_err() && region.slice(1, 40, Rights::Read).is_err());
        remote.put(9, &[u32::MAX]).and_then(|()| remote.flush()).unwrap();
        assert_eq!(contents(&region), [&[0; 36][..], &[255; 4]].concat());
    });
}

fn rights_are_only_what_the_owner_asked_for(route: Route) {
    let [owner, peer] = ranks(route, options(SLOT));
    let allowed = [
        (Rights::Local, [false, false]),
        (Rights::Read, [true, false]),
        (Rights::Write, [false, true]),
    ];
    for (rights, expected) in allowed {
        on_each_kind(&owner, 2, Rights::ReadWrite, |whole| {
            let region = whole.slice(0, 1, rights).unwrap();
            let remote = peer.access.import::<u8>(0, region.export()).unwrap();
            let outcomes = [remote.get(0, &mut [0]), remote.put(0, &[1])];
            assert!(
                outcomes
                    .iter()
                    .all(|it| matches!(it, Ok(()) | Err(Error::Forbidden { peer: 0, .. })))
            );
            assert_eq!(outcomes.map(|outcome| outcome.is_ok()), expected, "{rights:?}");
            remote.flush().unwrap();
            assert_eq!(contents(&whole), [expected[1].into(), 0]);
        });
    }
}

fn stale_and_foreign_descriptors_are_refused(route: Route) {
    let [owner, peer] = ranks(route, options(SLOT));
    let [region, foreign] =
        [&owner, &peer].map(|it| it.endpoint.alloc_region::<u8>(1, Rights::Read).unwrap());
    let descriptor = region.export();
    let refusal =
        |rank, descriptor| peer.access.import::<u8>(rank, descriptor).unwrap_err().to_string();
    for wrong in [foreign.export(), Descriptor::default()] {
        assert_eq!(refusal(0, wrong), "the descriptor was not exported by rank 0");
    }
    assert_eq!(refusal(1, descriptor), "the descriptor was not exported by rank 1");
    assert_eq!(refusal(2, descriptor), "there is no rank 2 among 2");

    let remote = peer.access.import::<u8>(0, descriptor).unwrap();
    drop(region);
    assert_eq!(refusal(0, descriptor), "the descriptor is stale: rank 0 has dropped its region");
    remote.get(0, &mut [0]).unwrap();
}

fn an_import_keeps_the_registration_alive(route: Route) {
    let [owner, peer] = ranks(route, options(SLOT));
    let elements = pattern(0, 9000);
    let address = elements.as_ptr();
    let region = owner.endpoint.region_from_vec(elements, Rights::Read).unwrap();
    let import = || peer.access.import::<u8>(0, region.export()).unwrap();
    let (first, second) = (import(), import());
    assert_eq!([0, 1].map(|rank| region.imports(rank)), [0, 2]);
    drop(first);
    second.flush().unwrap();
    assert_eq!(region.imports(1), 1);

    let copy = region.into_vec();
    assert_ne!(copy.as_ptr(), address);
    assert_eq!(owner.endpoint.registrations(), 1);
    let mut bytes = vec![0; 9000];
    assert_pattern(second.get(0, &mut bytes).map(|()| bytes), 0, 9000);
    drop(second);
    until(|| (owner.endpoint.registrations() == 0).then_some(()));

    let address = copy.as_ptr();
    let unshared = owner.endpoint.region_from_vec(copy, Rights::Read).unwrap().into_vec();
    assert_eq!(unshared.as_ptr(), address);
}

fn a_scope_waits_for_its_imports(route: Route) {
    let [owner, peer] = ranks(route, options(SLOT));
    let mut elements = [0u8; 2];
    std::thread::scope(|threads| {
        let lend = |region: Region<u8>| {
            let remote = peer.access.import::<u8>(0, region.export()).unwrap();
            threads.spawn(move || {
                let_it_sleep();
                remote.put(0, &[4, 2]).unwrap();
            });
        };
        promptly(|| owner.endpoint.with_region(&mut elements, Rights::Write, lend)).unwrap();
        assert_eq!((elements, owner.endpoint.registrations()), ([4, 2], 0));
    });
}

/// Long enough for a channel to open on a slow machine.
fn impatient() -> Options {
    let mut options = options(SLOT);
    options.timeout = Duration::from_secs(3);
    options
}

fn a_scope_that_gives_up_waiting_cuts_the_peer_off(route: Route) {
    let [owner, peer] = ranks(route, impatient());
    let (mut elements, mut remotes) = (owner.endpoint.alloc::<u8>(2).unwrap(), None);
    let outcome = owner.endpoint.with_region(&mut elements, Rights::Write, |region| {
        // This one shares the buffer's own key, which outlives the scope.
        let readable = region.slice(0, 2, Rights::Read).unwrap();
        remotes =
            Some([region, readable].map(|it| peer.access.import::<u8>(0, it.export()).unwrap()));
    });
    assert!(matches!(outcome, Err(Error::Timeout { peers, .. }) if peers == [1]));
    assert_eq!(owner.endpoint.registrations(), 1);
    let [writable, readable] = remotes.unwrap();
    until(|| readable.get(0, &mut [0]).err());
    writable.put(0, &[4, 2]).and_then(|()| writable.flush()).unwrap_err();
    assert_eq!(*elements, [0, 0]);
}

fn memory_mapped_again_at_the_same_address_meets_no_old_key(route: Route) {
    let [owner, peer] = ranks(route, options(SLOT));
    let map = |address, flags| {
        let (access, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, flags | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: it replaces at most a mapping of this test's.
        unsafe { libc::mmap(address, SLOT, access, flags, -1, 0) }
    };
    let (address, mut earlier) = (map(std::ptr::null_mut(), 0), None);
    for seed in 0..3 {
        assert_eq!(map(address, libc::MAP_FIXED), address);
        // SAFETY: the pages are new, and nothing else uses them.
        let pages = unsafe { std::slice::from_raw_parts_mut(address.cast::<u8>(), SLOT) };
        let fill = |region: Region<u8>| {
            if let Some(old) = earlier.replace(region.export()) {
                let refusal = peer.access.import::<u8>(0, old);
                assert!(matches!(refusal, Err(Error::StaleDescriptor { peer: 0, .. })));
            }
            peer.access.import(0, region.export()).unwrap().put(0, &pattern(seed, SLOT)).unwrap();
        };
        owner.endpoint.with_region(pages, Rights::Write, fill).unwrap();
        assert_pattern(Ok(pages.to_vec()), seed, SLOT);
    }
}

fn a_rank_that_leaves_is_named_and_its_imports_end(route: Route) {
    let [owner, peer] = ranks(route, options(SLOT));
    let region = owner.endpoint.alloc_region::<u8>(1, Rights::Write).unwrap();
    peer.access.import::<u8>(0, region.export()).unwrap().put_notify(0, &[1]).unwrap();
    drop(peer);
    promptly(|| owner.access.wait(&region, 1)).unwrap();
    assert_lost(promptly(|| owner.access.wait(&region, 1)), 1);

    let [Rank { access, endpoint, .. }, peer] = ranks(route, options(SLOT));
    let region = endpoint.alloc_region::<u8>(1, Rights::Write).unwrap();
    let remote = peer.access.import::<u8>(0, region.export()).unwrap();
    drop((access, region));
    assert_eq!(endpoint.registrations(), 0);
    let next = endpoint.alloc::<u8>(1).unwrap();
    assert_lost(promptly(|| remote.put(0, &[1]).and_then(|()| remote.flush())), 0);
    assert_eq!(*next, [0], "the memory that the peer has mapped is not used again");
}

fn an_abort_or_the_time_limit_ends_a_wait(route: Route) {
    let [owner, _peer] = ranks(route, impatient());
    let region = owner.endpoint.alloc_region::<u8>(1, Rights::Write).unwrap();
    let outcome = owner.access.wait(&region, 1);
    assert!(matches!(outcome, Err(Error::Timeout { peers, .. }) if peers == [1]));

    let [owner, _peer] = ranks(route, options(SLOT));
    let region = owner.endpoint.alloc_region::<u8>(1, Rights::Write).unwrap();
    let abort = || {
        let_it_sleep();
        owner.abort.raise("enough");
    };
    let outcome = beside(abort, || owner.access.wait(&region, 1));
    assert_eq!(outcome.unwrap_err().to_string(), "aborted: enough");
}

fn both_ranks_and_many_threads_may_access_at_once(route: Route) {
    const LEN: usize = 9001;
    let ranks = &ranks(route, options(SLOT));
    let regions = &ranks
        .each_ref()
        .map(|it| it.endpoint.region_from_vec(vec![0u8; 3 * LEN], Rights::ReadWrite).unwrap());
    let work = |rank: usize, part: usize| {
        let remote = ranks[rank].access.import(1 - rank, regions[1 - rank].export()).unwrap();
        for seed in part..part + 20 {
            let mut got = vec![0; LEN];
            remote.put(part * LEN, &pattern(seed, LEN)).unwrap();
            assert_pattern(remote.get(part * LEN, &mut got).map(|()| got), seed, LEN);
        }
    };
    promptly(|| {
        std::thread::scope(|scope| {
            (0..6).for_each(|turn| _ = scope.spawn(move || work(turn % 2, turn / 2)))
        });
    });
}

fn no_link_opens_until_it_is_needed_and_an_early_call_is_answered(route: Route) {
    let [owner, peer] = endpoints(route, options(SLOT));
    let start = |endpoint, rank| OneSided::new(endpoint, rank, 2, [4, 5], Abort::new().unwrap());
    let access = start(&peer, 1).unwrap();
    let_it_sleep();
    assert!(peer.counters(0).is_none() && owner.counters(1).is_none());

    let region = owner.alloc_region::<u8>(3, Rights::Read).unwrap();
    let import = || assert_eq!(access.import::<u8>(0, region.export()).unwrap().len(), 3);
    let _server = beside(import, || {
        let_it_sleep();
        start(&owner, 0).unwrap()
    });
}

fn an_owner_that_has_stopped_serving_is_named_at_the_first_call(route: Route) {
    let [Rank { access, endpoint, .. }, peer] = ranks(route, options(SLOT));
    let _linked = ends(&[endpoint.clone(), peer.endpoint.clone()], 0);
    let region = endpoint.alloc_region::<u8>(1, Rights::Read).unwrap();
    drop(access);
    assert_lost(promptly(|| peer.access.import::<u8>(0, region.export())), 0);
}

fn requests_are_served_during_and_after_a_wait(route: Route) {
    let [owner, peer] = ranks(route, options(SLOT));
    let region = owner.endpoint.region_from_vec(vec![0u8], Rights::ReadWrite).unwrap();
    let notify = |rank: &Rank| {
        let_it_sleep();
        rank.access.import::<u8>(0, region.export()).unwrap().put_notify(0, &[7]).unwrap();
    };
    for (rank, notifier) in [&owner, &peer].into_iter().enumerate() {
        beside(|| notify(notifier), || promptly(|| owner.access.wait(&region, rank))).unwrap();
    }
    let_it_sleep();
    let mut byte = [0];
    peer.access.import::<u8>(0, region.export()).unwrap().get(0, &mut byte).unwrap();
    assert_eq!(byte, [7]);
}
