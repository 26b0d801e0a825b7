//! The reads of the peer's loans that are under way, each over one or more queue pairs.
//!
//! A read changes nothing at the peer. So a part whose stripe fails is simply read again.

use std::collections::VecDeque;

use rankwise_platform::Span;
use rankwise_platform::host::clock::Instant;
use rankwise_platform::verbs::Verb;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::budget::Need;
use super::division::{self, Gauge};
use super::layout::{FEW, List, MOST_WAYS};
use super::pins::PinId;
use super::slabs::Slab;
use super::work_queue::WorkQueue;
use crate::direct::Target;
use crate::memory::Hold;

/// Where a loan is read to. It is registered with the port of the first way.
#[expect(clippy::large_enum_variant, reason = "a box would be allocated for each message")]
pub(super) enum Destination {
    /// Memory of the lane's caller.
    Callers(SmallVec<[(Span, Hold); FEW]>),
    Slab(Slab),
}

impl Destination {
    fn spans(&self) -> impl Iterator<Item = (Span, PinId)> {
        let (callers, slab) = match self {
            Self::Callers(pieces) => (&pieces[..], None),
            Self::Slab(slab) => (&[][..], Some((slab.span, slab.pin))),
        };
        callers.iter().map(|(span, hold)| (*span, hold.into())).chain(slab)
    }
}

struct Read {
    lane: u32,
    destination: Destination,
    /// How many of its parts are under way.
    parts: usize,
}

/// One request's bytes, with their keys on the first way.
#[derive(Clone, Copy)]
struct Part {
    loan: u64,
    from: Target,
    to: Span,
    pin: PinId,
}

#[derive(Default)]
struct Way {
    /// Each with its request, in that order.
    parts: VecDeque<(u64, Part)>,
    gauge: Option<Gauge>,
}

/// The queue of each way over which a loan may be read. The first has one.
pub(super) type Queues<'a> = [Option<&'a mut WorkQueue>; MOST_WAYS];

pub(super) struct Reads {
    /// By the loan's number.
    under_way: FxHashMap<u64, Read>,
    ways: [Way; MOST_WAYS],
}

impl Reads {
    /// With room for a few lanes' loans, so that a warm call allocates nothing however its timing falls.
    pub(super) fn new() -> Self {
        let mut ways: [Way; MOST_WAYS] = Default::default();
        ways[0].parts.reserve(64);
        Self { under_way: FxHashMap::with_capacity_and_hasher(32, Default::default()), ways }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.under_way.is_empty()
    }

    /// Whether any goes to memory of `lane`'s caller.
    pub(super) fn involve(&self, lane: u32) -> bool {
        let mut reads = self.under_way.values();
        reads.any(|it| it.lane == lane && matches!(it.destination, Destination::Callers(_)))
    }

    /// Reads loan `number`, which lies where `list` says.
    ///
    /// # Safety
    /// `destination` has its length, and stays writable and unused until it is given back.
    pub(super) unsafe fn start(
        &mut self,
        lane: u32,
        number: u64,
        list: &List,
        destination: Destination,
        mut queues: Queues,
    ) {
        for (way, queue) in queues.iter_mut().enumerate().skip(1) {
            queue.take_if(|queue| {
                let has_keys = |(_, pin)| queue.port().keys_of(pin, Need::Spare).is_some();
                list.ways >> way & 1 == 0 || !destination.spans().all(has_keys)
            });
        }
        let now = Instant::now();
        let mut shares = self.divide(list.len(), &queues, now);
        let mut parts = 0;
        let mut targets = destination.spans();
        let mut target = None;
        for piece in &list.pieces {
            let mut done = 0;
            while done < piece.len as usize {
                let next = target.filter(|(span, _): &(Span, _)| span.len > 0);
                let (span, pin) =
                    next.or_else(|| targets.next()).expect("the targets hold the loan");
                let way =
                    shares.iter().position(|&it| it > 0).expect("the shares make up the loan");
                let len = (piece.len as usize - done).min(span.len).min(shares[way]);
                let from = |way| Target { address: piece.address, key: piece.keys[way] }.skip(done);
                let part = Part { loan: number, from: from(0), to: Span { len, ..span }, pin };
                let queue = queues[way].as_mut().expect("only a way with a queue has a share");
                // SAFETY: the caller vouches for the destination.
                unsafe { self.ways[way].add(part, from(way), queue, now) };
                target = Some((span.skip(len), pin));
                shares[way] -= len;
                done += len;
                parts += 1;
                if shares[way] == 0 {
                    queue.has_completed(queue.latest());
                }
            }
        }
        drop(targets);
        self.under_way.insert(number, Read { lane, destination, parts });
    }

    fn divide(&mut self, len: usize, queues: &Queues, now: Instant) -> [usize; MOST_WAYS] {
        // A new way is guessed to come as near its port's speed as the first does.
        let mut efficiency = 1.0;
        for (index, (way, queue)) in self.ways.iter_mut().zip(queues).enumerate() {
            let Some(queue) = queue else { continue };
            let speed = f64::from(queue.port().choice.port.speed.max(1)) * 1e6 / 8.0;
            let gauge = way.gauge.get_or_insert_with(|| Gauge::new(efficiency * speed, now));
            if index == 0 {
                efficiency = gauge.rate() / speed;
            }
        }
        let gauge = |way: usize| queues[way].as_ref().and(self.ways[way].gauge.as_ref());
        division::divide(len, std::array::from_fn(gauge), now)
    }

    /// The next loan that is whole, now that the requests of `way` up to `completed` are.
    pub(super) fn take(&mut self, way: usize, completed: u64) -> Option<(u64, Destination)> {
        let Way { parts, gauge } = &mut self.ways[way];
        while let Some((_, part)) = parts.pop_front_if(|it| it.0 <= completed) {
            if let Some(gauge) = gauge {
                gauge.complete(part.to.len, Instant::now());
            }
            let read = self.under_way.get_mut(&part.loan).expect("a part belongs to a read");
            read.parts -= 1;
            if read.parts == 0 {
                return self.under_way.remove(&part.loan).map(|it| (part.loan, it.destination));
            }
        }
        None
    }

    /// Has the `first` way read what `way` has not, whose queue pair is gone.
    pub(super) fn reassign(&mut self, way: usize, first: &mut WorkQueue) {
        let now = Instant::now();
        for (_, part) in std::mem::take(&mut self.ways[way]).parts {
            // SAFETY: its read still has the destination.
            unsafe { self.ways[0].add(part, part.from, first, now) };
            first.has_completed(first.latest());
        }
    }

    /// Gives up all, when all queue pairs are gone. Gives the loans' numbers.
    pub(super) fn abandon(&mut self) -> Vec<u64> {
        for way in &mut self.ways {
            way.parts.clear();
            way.gauge = None;
        }
        self.under_way.drain().map(|it| it.0).collect()
    }
}

impl Way {
    /// # Safety
    /// The part's bytes stay writable and unused until it is complete or the queue pair is gone.
    unsafe fn add(&mut self, part: Part, from: Target, queue: &mut WorkQueue, now: Instant) {
        // Without a key the request fails, and ends the queue pair.
        let key = queue.port().keys_of(part.pin, Need::Firm).unwrap_or_default().local;
        // SAFETY: the caller vouches for the bytes.
        unsafe { queue.add(Verb::Read, part.to, key, from) };
        self.parts.push_back((queue.latest(), part));
        if let Some(gauge) = &mut self.gauge {
            gauge.start(part.to.len, now);
        }
    }
}
