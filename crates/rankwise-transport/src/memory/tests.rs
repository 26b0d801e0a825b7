//! Random uses of the registry, against a model that only lists who holds which key.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use rankwise_platform::Span;

use super::key::COMPARISONS;
use super::registry::Hold;
use super::{Descriptor, Import, Refusal, Region};
use crate::adapter::{Adapter, Alternative, LinkParts, Swap};
use crate::registrar::{Keys, Pin, Registrar};
use crate::wire::Wire;
use crate::{Endpoint, InProcess, Nic, Options, RdmaCounters, Result, Rights, Route};

const PEERS: usize = 3;

/// Hardware that only knows which of its keys are in use.
#[derive(Clone, Debug, Default)]
struct Hardware(Arc<Mutex<(u32, BTreeSet<u32>)>>);

struct Key(Hardware, u32);

impl Hardware {
    fn endpoint(&self) -> Endpoint {
        let options = Options { nic: Some(Nic(Arc::new(self.clone()))), ..Options::default() };
        Endpoint::new(InProcess::connectors(1, |_, _| Route::Network).remove(0), options).unwrap()
    }

    fn keys(&self) -> BTreeSet<u32> {
        self.0.lock().1.clone()
    }
}

impl Registrar for Hardware {
    unsafe fn pin(&self, _: Span, _: Rights) -> Result<Box<dyn Pin>> {
        let (made, in_use) = &mut *self.0.lock();
        *made += 1;
        in_use.insert(*made);
        Ok(Box::new(Key(self.clone(), *made)))
    }
}

impl Pin for Key {
    fn keys(&self) -> Keys {
        Keys { local: self.1, remote: self.1 }
    }
}

impl Drop for Key {
    fn drop(&mut self) {
        self.0.0.lock().1.remove(&self.1);
    }
}

impl Adapter for Hardware {
    fn name(&self) -> &str {
        "model"
    }

    fn networks(&self) -> Vec<&'static str> {
        Vec::new()
    }

    fn reserve(&self, _: usize, _: usize) -> Result<()> {
        Ok(())
    }

    fn counters(&self) -> RdmaCounters {
        RdmaCounters::default()
    }

    fn wire(self: Arc<Self>, _: LinkParts) -> Result<Box<dyn Wire>> {
        unreachable!("it has no peers")
    }

    fn alternatives(&self) -> Vec<Alternative> {
        Vec::new()
    }

    fn reopen_among(&self, _: &[usize], _: usize) -> Result<Arc<dyn Adapter>> {
        unreachable!("it has no alternatives")
    }

    fn probe(self: Arc<Self>, _: &[(usize, usize)], _: Swap) -> Result<Vec<Result<()>>> {
        unreachable!("it has no alternatives")
    }
}

#[derive(Clone, Debug)]
enum Step {
    Register { in_heap: bool, rights: Rights },
    Alias(Index, [Index; 2], Rights),
    Export(Index),
    Import(Index, usize),
    StartOperation(Index, [Index; 2], Rights),
    DropHandle(Index),
    DropImport(Index),
    EndOperation(Index),
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let (index, rights) = (any::<Index>, || select(&Rights::ALL[..]));
    let part = || (index(), [index(), index()], rights());
    let step = prop_oneof![
        1 => (any::<bool>(), rights()).prop_map(|(in_heap, rights)| Step::Register { in_heap, rights }),
        6 => part().prop_map(|(of, ends, rights)| Step::Alias(of, ends, rights)),
        2 => index().prop_map(Step::Export),
        3 => (index(), 0..PEERS).prop_map(|(of, peer)| Step::Import(of, peer)),
        2 => part().prop_map(|(of, ends, rights)| Step::StartOperation(of, ends, rights)),
        3 => index().prop_map(Step::DropHandle),
        1 => index().prop_map(Step::DropImport),
        1 => index().prop_map(Step::EndOperation),
    ];
    prop::collection::vec(step, 1..120)
}

/// The real things, each with the key that the model says it holds.
struct World {
    endpoint: Endpoint,
    handles: Vec<(Region<'static, u8>, u32)>,
    imports: Vec<(Import, u32, Descriptor, usize)>,
    operations: Vec<(Hold, u32)>,
    exported: Vec<Descriptor>,
    /// The addresses and rights of key 1, 2, …
    registered: Vec<(Range<usize>, Rights)>,
}

impl World {
    fn held(&self) -> BTreeSet<u32> {
        let handles = self.handles.iter().map(|it| it.1);
        let operations = self.operations.iter().map(|it| it.1);
        handles.chain(operations).chain(self.imports.iter().map(|it| it.1)).collect()
    }

    fn enclosing(&self, span: Span, suits: impl Fn(Rights) -> bool) -> Vec<u32> {
        let encloses = |key: &u32| {
            let (range, rights) = &self.registered[*key as usize - 1];
            range.start <= span.ptr.addr()
                && span.ptr.addr() + span.len <= range.end
                && suits(*rights)
        };
        self.held().into_iter().filter(encloses).collect()
    }

    fn admit(&mut self, region: Region<'static, u8>) {
        let (span, rights, key) =
            (region.extent.span(), region.extent.rights, region.extent.hold.keys.local);
        let to_share = self.enclosing(span, |it| it == rights || rights == Rights::Local);
        if to_share.is_empty() {
            self.registered.push((span.ptr.addr()..span.ptr.addr() + span.len, rights));
            assert_eq!(key as usize, self.registered.len(), "it needs a registration of its own");
        } else {
            assert!(to_share.contains(&key), "it has key {key}, and not one of {to_share:?}");
        }
        self.handles.push((region, key));
    }

    fn take(&mut self, step: Step) -> Option<()> {
        let pick = |index: Index, len: usize| (len > 0).then(|| index.index(len));
        let part = |[a, b]: [Index; 2], len: usize| {
            let (a, b) = (a.index(len), b.index(len));
            (a.min(b), a.abs_diff(b) + 1)
        };
        match step {
            Step::Register { in_heap: true, rights } => {
                self.admit(self.endpoint.alloc_region(40, rights).unwrap());
            }
            Step::Register { in_heap: false, rights } => {
                self.admit(self.endpoint.region_from_vec(vec![0; 40], rights).unwrap());
            }
            Step::Alias(of, ends, rights) => {
                let (region, _) = &self.handles[pick(of, self.handles.len())?];
                let (offset, len) = part(ends, region.len());
                self.admit(region.slice(offset, len, rights).unwrap());
            }
            Step::Export(of) => {
                self.exported.push(self.handles[pick(of, self.handles.len())?].0.export());
            }
            Step::Import(of, peer) => {
                let descriptor = self.exported[pick(of, self.exported.len())?];
                let is_its =
                    |it: &&(Region<u8>, u32)| it.0.extent.number.get() == Some(&descriptor.number);
                let key = self.handles.iter().find(is_its).map(|it| it.1);
                match self.endpoint.exports().import(descriptor, peer) {
                    Ok(import) => self.imports.push((import, key.unwrap(), descriptor, peer)),
                    Err(refusal) => assert_eq!((refusal, key), (Refusal::Stale, None)),
                }
            }
            Step::StartOperation(of, ends, wanted) => {
                let whole = self.handles[pick(of, self.handles.len())?].0.extent.span();
                let (offset, len) = part(ends, whole.len);
                let span = Span { len, ..whole.skip(offset) };
                let suitable = self.enclosing(span, |rights| rights.allow(wanted));
                let hold = self.endpoint.registry().find(span, wanted);
                assert_eq!(hold.is_some(), !suitable.is_empty());
                let key = hold.as_ref()?.keys.local;
                assert!(suitable.contains(&key));
                self.operations.push((hold?, key));
            }
            Step::DropHandle(of) => drop(self.handles.remove(pick(of, self.handles.len())?)),
            Step::DropImport(of) => drop(self.imports.remove(pick(of, self.imports.len())?)),
            Step::EndOperation(of) => {
                drop(self.operations.remove(pick(of, self.operations.len())?))
            }
        }
        Some(())
    }

    fn check_imports(&self) {
        for (region, _) in &self.handles {
            for peer in 0..PEERS {
                let number = region.extent.number.get();
                let own =
                    self.imports.iter().filter(|it| Some(&it.2.number) == number && it.3 == peer);
                assert_eq!(region.imports(peer), own.count());
            }
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_registration_lasts_as_long_as_some_handle_import_or_operation(steps in steps()) {
        let hardware = Hardware::default();
        let endpoint = hardware.endpoint();
        let (handles, imports, operations, exported, registered) = Default::default();
        let mut world =
            World { endpoint: endpoint.clone(), handles, imports, operations, exported, registered };
        for step in steps {
            world.take(step);
            assert_eq!(hardware.keys(), world.held());
            assert_eq!(endpoint.registrations(), world.held().len());
            world.check_imports();
        }
        drop(world);
        assert_eq!((hardware.keys().len(), endpoint.registrations()), (0, 0));
    }
}

#[test]
fn a_look_up_sees_past_nearer_ranges_that_end_too_soon() {
    let endpoint = Hardware::default().endpoint();
    let whole = endpoint.region_from_vec(vec![0u8; 100], Rights::Read).unwrap();
    let _nearer = [10, 20, 30].map(|offset| whole.slice(offset, 15, Rights::ReadWrite).unwrap());
    assert_eq!(endpoint.registrations(), 4, "partial overlaps get their own");
    let found = endpoint.registry().find(whole.extent.span().skip(40), Rights::Read);
    assert_eq!(found.unwrap().keys, whole.extent.hold.keys);
}

#[test]
fn a_scope_ends_its_keys_even_if_a_handle_is_leaked_or_it_unwinds() {
    let hardware = Hardware::default();
    let (endpoint, mut elements) = (hardware.endpoint(), [0u8; 10]);
    let leak = |region: Region<u8>| {
        assert_eq!(hardware.keys().len(), 1);
        std::mem::forget(region);
    };
    endpoint.with_region(&mut elements, Rights::Write, leak).unwrap();
    assert_eq!(hardware.keys().len(), 0);

    let unwinding = std::panic::AssertUnwindSafe(|| {
        endpoint.with_region(&mut elements, Rights::Write, |region| {
            leak(region);
            std::panic::resume_unwind(Box::new(()))
        })
    });
    assert!(std::panic::catch_unwind(unwinding).is_err());
    assert_eq!((hardware.keys().len(), endpoint.registrations()), (0, 0));
}

#[test]
fn a_scope_within_a_shared_buffer_shares_its_key() {
    let hardware = Hardware::default();
    let endpoint = hardware.endpoint();
    let mut buffer = endpoint.alloc::<u32>(1000).unwrap();
    let inside = endpoint.with_registered(&mut buffer[7..], |_| hardware.keys()).unwrap();
    assert_eq!((inside, hardware.keys()), ([1].into(), [1].into()));
    drop(buffer);
    assert_eq!(hardware.keys().len(), 0);
}

#[test]
fn the_work_of_an_allocation_grows_with_the_logarithm_of_the_holes_and_buffers() {
    let comparisons_among = |holes: usize| {
        let endpoint = Hardware::default().endpoint();
        let alloc = |len| endpoint.alloc::<u8>(len).unwrap();
        let pairs = Vec::from_iter((0..holes).map(|_| (alloc(1), alloc(1))));
        let _kept = Vec::from_iter(pairs.into_iter().map(|(kept, _freed)| kept));
        COMPARISONS.set(0);
        // The first fits no hole, and the second each.
        drop([alloc(5000), alloc(1)]);
        COMPARISONS.get()
    };
    let few = comparisons_among(50);
    // These fill more than one segment.
    let many = comparisons_among(2500);
    assert!(many < 4 * few, "{few} comparisons, and {many} among fifty times as many holes");
}
