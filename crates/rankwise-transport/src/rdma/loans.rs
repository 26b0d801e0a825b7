//! The long messages that the peer has yet to read, and where their bytes lie.

use std::collections::VecDeque;
use std::io;

use rankwise_platform::Span;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::budget::Need;
use super::layout::{FEW, List, MOST_WAYS, Memory, Piece};
use super::pins::PinId;
use super::port::HcaPort;
use super::slabs::{Reserve, Slab};
use crate::error::{Error, Result};
use crate::memory::Hold;
use crate::pool::Pool;

pub(super) struct Loan {
    pub(super) lane: u32,
    pub(super) len: usize,
    pub(super) source: Source,
}

pub(super) enum Source {
    /// Memory of the lane's caller, which the peer reads when its lane asks.
    Callers(SmallVec<[(Span, Hold); FEW]>),
    /// The same after the lane has closed. It stays registered, since a read of a dead key ends the
    /// queue pair.
    Withdrawn(#[expect(dead_code)] SmallVec<[(Span, Hold); FEW]>),
    /// A copy, which the peer reads at once.
    Slab(Slab),
    /// A copy that waits for a slab.
    Heap(Vec<u8>),
}

pub(super) struct Loans {
    /// By the number of the frame that announces each.
    out: FxHashMap<u64, Loan>,
    /// Those that wait for a slab.
    unplaced: VecDeque<u64>,
    slab_bytes: usize,
    /// The first of those that the link's failure has left unread.
    stranded: Option<u64>,
}

impl Loans {
    pub(super) fn new() -> Self {
        Self {
            out: FxHashMap::with_capacity_and_hasher(32, Default::default()),
            unplaced: VecDeque::new(),
            slab_bytes: 0,
            stranded: None,
        }
    }

    pub(super) fn add(&mut self, number: u64, loan: Loan) {
        match loan.source {
            Source::Slab(_) => self.slab_bytes += loan.len,
            Source::Heap(_) => self.unplaced.push_back(number),
            Source::Callers(_) | Source::Withdrawn(_) => {}
        }
        self.out.insert(number, loan);
    }

    /// Ends one that the peer is done with. Gives its lane, if that waits for it.
    pub(super) fn end(&mut self, number: u64) -> Option<u32> {
        let Loan { lane, len, source } = self.out.remove(&number)?;
        if let Source::Slab(_) = source {
            self.slab_bytes -= len;
        }
        matches!(source, Source::Callers(_)).then_some(lane)
    }

    /// Whether a new copy may take a slab.
    pub(super) fn may_take_slab(&self, memory: &Memory) -> bool {
        self.unplaced.is_empty() && self.slab_bytes < memory.slabs.share()
    }

    pub(super) fn has_unplaced(&self) -> bool {
        !self.unplaced.is_empty()
    }

    /// The lanes that wait for their memory.
    pub(super) fn lenders(&self) -> impl Iterator<Item = u32> {
        self.out.values().filter(|it| matches!(it.source, Source::Callers(_))).map(|it| it.lane)
    }

    /// Whether the peer has read all that came before the frame numbered `end`.
    pub(super) fn are_read(&self, end: u64) -> bool {
        self.unread().chain(self.stranded).all(|number| number >= end)
    }

    fn unread(&self) -> impl Iterator<Item = u64> {
        self.out.iter().filter(|it| !matches!(it.1.source, Source::Withdrawn(_))).map(|it| *it.0)
    }

    /// Moves the oldest copy that waits for a slab into one, and gives its number.
    pub(super) fn place(
        &mut self,
        memory: &Memory,
        port: &HcaPort,
        pool: &mut Pool,
    ) -> Option<u64> {
        while self.unplaced.pop_front_if(|number| !self.out.contains_key(number)).is_some() {}
        let number = *self.unplaced.front()?;
        let loan = self.out.get_mut(&number).filter(|_| self.slab_bytes < memory.slabs.share())?;
        // A link that has slabs on loan can wait for those.
        let slab = match self.slab_bytes {
            0 => memory.slab(loan.len, port, Reserve::Sending)?,
            _ => memory.slabs.take(loan.len, port)?,
        };
        let span = slab.span;
        if let Source::Heap(bytes) = std::mem::replace(&mut loan.source, Source::Slab(slab)) {
            // SAFETY: the slab is ours, and has the loan's length.
            unsafe { Span::of(&bytes[..loan.len]).scatter(&[span]) };
            port.count_copy(loan.len);
            pool.give(bytes);
        }
        self.slab_bytes += loan.len;
        self.unplaced.pop_front()
    }

    /// Makes a copy of the caller's memory the source of a loan. Gives the lane, which is free to go.
    fn copy(&mut self, number: u64, port: &HcaPort, pool: &mut Pool) -> io::Result<Option<u32>> {
        let Some(loan) = self.out.get_mut(&number) else { return Ok(None) };
        let Source::Callers(pieces) = &loan.source else { return Ok(None) };
        let mut bytes = pool.take(loan.len)?;
        // SAFETY: the loan is not withdrawn, and the buffer has its length.
        unsafe { Span::of_mut(&mut bytes[..loan.len]).gather(pieces.iter().map(|it| it.0)) };
        port.count_copy(loan.len);
        loan.source = Source::Heap(bytes);
        self.unplaced.push_back(number);
        Ok(Some(loan.lane))
    }

    /// For a new queue pair. Any loan's key may be what ended the last, so all become copies. Gives
    /// their numbers in order, each with the lane that this has freed.
    pub(super) fn renew(
        &mut self,
        port: &HcaPort,
        pool: &mut Pool,
    ) -> io::Result<Vec<(u64, Option<u32>)>> {
        self.out.retain(|_, loan| !matches!(loan.source, Source::Withdrawn(_)));
        let mut numbers = Vec::from_iter(self.out.keys().copied());
        numbers.sort_unstable();
        numbers.into_iter().map(|number| Ok((number, self.copy(number, port, pool)?))).collect()
    }

    /// Where the peer can read a loan now, over each way that has a port. The first has.
    pub(super) fn list(
        &mut self,
        number: u64,
        ports: [Option<&HcaPort>; MOST_WAYS],
        peer: usize,
        pool: &mut Pool,
    ) -> Result<List> {
        let port = ports[0].expect("a link that writes has a port");
        let list = match self.out.get(&number).map(|loan| &loan.source) {
            Some(Source::Callers(pieces)) => {
                list(pieces.iter().map(|(span, hold)| (*span, hold.into())), ports)
            }
            Some(Source::Slab(slab)) => {
                port.keys_for_link(slab.pin, peer)?;
                return Ok(List {
                    is_copy: true,
                    ..list([(slab.span, slab.pin)].into_iter(), ports)
                });
            }
            Some(Source::Heap(_)) => return Ok(List { is_copy: true, ..List::default() }),
            Some(Source::Withdrawn(_)) | None => return Ok(List::default()),
        };
        if list.ways & 1 == 1 {
            return Ok(list);
        }
        // Its registration has ended since it was lent.
        self.copy(number, port, pool).map_err(|it| Error::link(peer, it))?;
        Ok(List { is_copy: true, ..List::default() })
    }

    /// Returns whether the lane had any of its caller's memory out.
    pub(super) fn withdraw(&mut self, lane: u32) -> bool {
        let mut had_any = false;
        for loan in self.out.values_mut().filter(|loan| loan.lane == lane) {
            if let Source::Callers(pieces) = &mut loan.source {
                loan.source = Source::Withdrawn(std::mem::take(pieces));
                had_any = true;
            }
        }
        had_any
    }

    /// Whether the peer has yet to answer the withdrawal of some of the lane's.
    pub(super) fn is_withdrawing(&self, lane: u32) -> bool {
        self.out.values().any(|it| it.lane == lane && matches!(it.source, Source::Withdrawn(_)))
    }

    /// Forgets them all, when there will be no more queue pairs. Nothing is owed to a peer that
    /// `has_left`.
    pub(super) fn clear(&mut self, has_left: bool) {
        if !has_left {
            self.stranded = self.unread().chain(self.stranded).min();
        }
        self.out.clear();
        self.unplaced.clear();
        self.slab_bytes = 0;
    }
}

fn list(pieces: impl Iterator<Item = (Span, PinId)>, ports: [Option<&HcaPort>; MOST_WAYS]) -> List {
    let mut list = List { ways: u8::MAX, ..List::default() };
    for (span, pin) in pieces {
        let mut piece = Piece::of(span);
        for (way, port) in ports.iter().enumerate() {
            let need = if way == 0 { Need::Firm } else { Need::Spare };
            match port.and_then(|port| port.keys_of(pin, need)) {
                Some(keys) => piece.keys[way] = keys.remote,
                None => list.ways &= !(1 << way),
            }
        }
        list.pieces.push(piece);
    }
    list
}
