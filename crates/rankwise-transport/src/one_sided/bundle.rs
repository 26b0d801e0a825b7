//! Accesses as requests to a server. Short ones that follow one another share a message.

use rankwise_platform::Span;
use smallvec::SmallVec;

use super::wire::{Request, Run};
use crate::direct::{Access, Direction};

/// From this length on, an access has a message of its own, which saves a copy.
const LONG: usize = 2048;

/// A request, the payload that goes with it, and the place for its reply's.
#[derive(Clone, Copy)]
pub(super) struct Exchange {
    pub(super) request: Request,
    pub(super) sent: Span,
    pub(super) received: Span,
}

pub(super) struct Bundles(SmallVec<[Bundle; 1]>);

struct Bundle {
    exchange: Exchange,
    /// With several accesses: their runs and their data, into which the exchange points.
    _staged: Vec<u8>,
    /// And where the data of gets belongs.
    targets: Vec<Span>,
}

impl Bundles {
    /// No payload has more than `most` bytes.
    ///
    /// # Safety
    /// The accesses' local bytes are readable.
    pub(super) unsafe fn new(
        region: u64,
        accesses: impl Iterator<Item = Access>,
        most: usize,
    ) -> Self {
        let cost = |access: &Access| size_of::<Run>() + access.local.len;
        let mut pieces = accesses.flat_map(|access| access.pieces(most)).peekable();
        let mut bundles = SmallVec::new();
        let mut group = SmallVec::<[Access; 1]>::new();
        while let Some(first) = pieces.next() {
            let is_alike = |it: &Access| it.direction == first.direction && it.local.len < LONG;
            let mut room = if is_alike(&first) { most - cost(&first) } else { 0 };
            group.clear();
            group.push(first);
            while let Some(next) = pieces.next_if(|it| is_alike(it) && cost(it) <= room) {
                room -= cost(&next);
                group.push(next);
            }
            bundles.push(match group.len() {
                1 => Bundle::of_one(region, first),
                // SAFETY: the contracts are the same.
                _ => unsafe { Bundle::of_many(region, &group) },
            });
        }
        Self(bundles)
    }

    /// They are good while this lives.
    pub(super) fn exchanges(&self) -> impl Iterator<Item = Exchange> + Clone {
        self.0.iter().map(|bundle| bundle.exchange)
    }

    /// # Safety
    /// The exchanges have been made, and the local bytes of gets are writable and unused.
    pub(super) unsafe fn deliver(self) {
        for bundle in &self.0 {
            // SAFETY: the contracts are the same.
            unsafe { bundle.exchange.received.scatter(&bundle.targets) };
        }
    }
}

impl Bundle {
    fn of_one(region: u64, Access { direction, local, offset }: Access) -> Self {
        let exchange = match direction {
            Direction::Put => {
                let request = Request::Put { region, offset };
                Exchange { request, sent: local, received: Span::EMPTY }
            }
            Direction::Get => {
                let request = Request::Get { region, offset, len: local.len };
                Exchange { request, sent: Span::EMPTY, received: local }
            }
        };
        Self { exchange, _staged: Vec::new(), targets: Vec::new() }
    }

    /// # Safety
    /// The local bytes are readable.
    unsafe fn of_many(region: u64, accesses: &[Access]) -> Self {
        let locals = accesses.iter().map(|access| access.local);
        let len = locals.clone().map(|local| local.len).sum();
        let runs = accesses.iter().map(|it| [it.offset as u64, it.local.len as u64]);
        let mut staged = bytemuck::cast_slice(&Vec::<Run>::from_iter(runs)).to_vec();
        staged.resize(staged.len() + len, 0);
        // Unlike a slice's, a vector's pointer stays valid when the vector moves.
        let whole = Span { ptr: staged.as_mut_ptr(), len: staged.len() };
        let list = Span { len: whole.len - len, ..whole };
        let data = whole.skip(list.len);
        if accesses[0].direction == Direction::Get {
            let exchange =
                Exchange { request: Request::Gather { region, len }, sent: list, received: data };
            return Self { exchange, _staged: staged, targets: locals.collect() };
        }
        // SAFETY: the data is ours, and the caller vouches for the rest.
        unsafe { data.gather(locals) };
        let request = Request::Scatter { region, runs: accesses.len() };
        let exchange = Exchange { request, sent: whole, received: Span::EMPTY };
        Self { exchange, _staged: staged, targets: Vec::new() }
    }
}
