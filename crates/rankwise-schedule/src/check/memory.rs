//! Symbolic memory that knows who last wrote and read each element.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::sums::{Sum, Sums};
use crate::{FlawKind, Form, Operand, Plan, Task};

/// What a strand knows to have happened: for each strand of each rank, a number of its actions.
#[derive(Clone)]
pub(super) struct Clock {
    strand: usize,
    seen: Vec<u32>,
}

/// One action of one strand.
type Moment = (usize, u32);

impl Clock {
    pub(super) fn new(strand: usize, strands: usize) -> Self {
        Self { strand, seen: vec![0; strands] }
    }

    pub(super) fn tick(&mut self) {
        self.seen[self.strand] += 1;
    }

    pub(super) fn learn(&mut self, other: &Self) {
        self.seen.iter_mut().zip(&other.seen).for_each(|(ours, &theirs)| *ours = theirs.max(*ours));
    }

    fn now(&self) -> Moment {
        (self.strand, self.seen[self.strand])
    }

    fn follows(&self, (strand, action): Moment) -> bool {
        self.seen[strand] >= action
    }
}

/// One element: that of `chunk` in `tile`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Symbol {
    pub(super) chunk: usize,
    pub(super) tile: usize,
    pub(super) sum: Sum,
    pub(super) form: Form,
}

/// An element of some rank's memory.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Address {
    /// The input, and in place the output too.
    Input {
        rank: usize,
        chunk: usize,
        tile: usize,
    },
    Output {
        rank: usize,
        chunk: usize,
        tile: usize,
    },
    Scratch {
        rank: usize,
        cell: usize,
    },
}

struct Element {
    symbol: Symbol,
    written: Option<Moment>,
    read: SmallVec<[Moment; 2]>,
}

pub(super) struct Memory<'a> {
    task: &'a Task<'a>,
    ranks: &'a [(&'a Plan, bool)],
    elements: FxHashMap<Address, Element>,
}

impl<'a> Memory<'a> {
    /// `ranks` has each rank's plan, and whether it works in place.
    pub(super) fn new(task: &'a Task<'a>, ranks: &'a [(&'a Plan, bool)]) -> Self {
        Self { task, ranks, elements: FxHashMap::default() }
    }

    /// Where the engine would find a local operand.
    pub(super) fn address(
        &self,
        rank: usize,
        operand: Operand,
        chunk: usize,
        tile: usize,
    ) -> Address {
        let (plan, in_place) = self.ranks[rank];
        let pieces = plan.outline().pieces();
        match operand {
            Operand::Input => Address::Input { rank, chunk, tile },
            Operand::Output if in_place => {
                let chunk = self.task.displaced_by(chunk / pieces) * pieces + chunk % pieces;
                Address::Input { rank, chunk, tile }
            }
            Operand::Output => Address::Output { rank, chunk, tile },
            Operand::Scratch(cell, _) => {
                Address::Scratch { rank, cell: tile % plan.window() * plan.cells() + cell as usize }
            }
            Operand::Received(_) => unreachable!("a message is not local memory"),
        }
    }

    fn element(&mut self, address: Address) -> Option<&mut Element> {
        if let Address::Input { rank, chunk, tile } = address
            && self.task.provides(rank, chunk / self.ranks[rank].0.outline().pieces())
        {
            let symbol = Symbol { chunk, tile, sum: Sums::share(rank), form: Form::Input };
            let given = || Element { symbol, written: None, read: SmallVec::new() };
            return Some(self.elements.entry(address).or_insert_with(given));
        }
        self.elements.get_mut(&address)
    }

    /// What is there when all ranks have finished.
    pub(super) fn last_symbol(&mut self, address: Address) -> Option<Symbol> {
        self.element(address).map(|element| element.symbol)
    }

    pub(super) fn read(&mut self, address: Address, clock: &Clock) -> Result<Symbol, FlawKind> {
        let element = self.element(address).ok_or(FlawKind::Premature)?;
        element.read.push(clock.now());
        let settled = element.written.is_none_or(|moment| clock.follows(moment));
        if settled { Ok(element.symbol) } else { Err(FlawKind::Premature) }
    }

    pub(super) fn write(
        &mut self,
        address: Address,
        symbol: Symbol,
        clock: &Clock,
    ) -> Result<(), FlawKind> {
        let new = Element { symbol, written: Some(clock.now()), read: SmallVec::new() };
        let Some(old) = self.elements.insert(address, new) else { return Ok(()) };
        let unused = old.read.into_iter().chain(old.written).all(|moment| clock.follows(moment));
        if unused { Ok(()) } else { Err(FlawKind::Overwritten) }
    }
}
