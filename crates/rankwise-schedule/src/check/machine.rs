//! The engine's twin, which moves symbols instead of bytes.

use std::collections::VecDeque;
use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::memory::{Address, Clock, Memory, Symbol};
use super::sums::Sums;
use crate::Collective::{self, *};
use crate::plan::prerequisites;
use crate::{Action, Flaw, FlawKind, Form, Operand, Order, Plan, Segment, Task};

/// The room that a channel is sure to have.
const SLOTS: usize = 2;

struct Message {
    sender: Site,
    chunks: Vec<usize>,
    /// For each chunk that has an element in the tile: the element, and where it may be lent from.
    symbols: Vec<Option<(Symbol, Option<Address>)>>,
    clock: Clock,
}

/// An action on a tile.
#[derive(Clone, Copy)]
struct Site {
    rank: usize,
    action: usize,
    tile: usize,
}

struct Cursor {
    action: usize,
    clock: Clock,
    /// The clock at the end of each finished tile.
    finished: Vec<Clock>,
}

struct Machine<'a> {
    task: &'a Task<'a>,
    ranks: &'a [(&'a Plan, bool)],
    /// The elements of each piece, and so its tiles.
    lens: Vec<usize>,
    memory: Memory<'a>,
    sums: Sums,
    /// By sender, then receiver.
    channels: Vec<VecDeque<Rc<Message>>>,
}

/// Runs each rank's plan, in place or not, on blocks of `count` elements, and checks the outputs.
pub(super) fn run(task: &Task, ranks: &[(&Plan, bool)], count: usize) -> Result<(), Flaw> {
    let outline = ranks[0].0.outline();
    let lens: Vec<_> =
        (0..outline.pieces()).map(|piece| outline.piece(piece, count).len()).collect();
    let tiles = outline.longest_piece(count).max(1);
    let memory = Memory::new(task, ranks);
    let sums = Sums::among(task.size());
    let channels = vec![VecDeque::new(); task.size() * task.size()];
    let mut machine = Machine { task, ranks, lens, memory, sums, channels };

    let strands = ranks.iter().map(|(plan, _)| plan.strands().len()).sum();
    let mut numbers = 0..;
    let mut cursors: Vec<Vec<Cursor>> = Vec::new();
    for (plan, _) in ranks {
        let start = |(strand, number): (&crate::Strand, usize)| Cursor {
            action: strand.actions.start,
            clock: Clock::new(number, strands),
            finished: Vec::new(),
        };
        cursors.push(plan.strands().iter().zip(&mut numbers).map(start).collect());
    }
    loop {
        let mut moved = false;
        let mut stuck = None;
        for (rank, cursors) in cursors.iter_mut().enumerate() {
            for strand in 0..cursors.len() {
                moved |= machine.advance(rank, cursors, strand, tiles, &mut stuck)?;
            }
        }
        if !moved {
            return stuck.map_or_else(|| machine.audit(), Err);
        }
    }
}

impl<'a> Machine<'a> {
    /// Returns whether the strand moved. If it waits for a peer, `stuck` says so.
    fn advance(
        &mut self,
        rank: usize,
        cursors: &mut [Cursor],
        strand: usize,
        tiles: usize,
        stuck: &mut Option<Flaw>,
    ) -> Result<bool, Flaw> {
        let plan = self.ranks[rank].0;
        let actions = &plan.strands()[strand].actions;
        let tile = cursors[strand].finished.len();
        if tile == tiles || !plan.may_start(strand, tiles, |it| cursors[it].finished.len()) {
            return Ok(false);
        }
        for (other, needed) in prerequisites(plan.strands(), strand, tile, tiles) {
            if let Some(then) = cursors[other].finished[..needed].last().cloned() {
                cursors[strand].clock.learn(&then);
            }
        }
        let cursor = &mut cursors[strand];
        let first = cursor.action;
        while cursor.action < actions.end {
            let site = Site { rank, action: cursor.action, tile };
            if tile == 0 || self.chunks(site).any(|chunk| self.has_element(chunk, tile)) {
                if let Some(kind) = self.obstacle(site) {
                    stuck.get_or_insert(self.flaw(site, None, kind));
                    return Ok(cursor.action > first);
                }
                self.execute(site, &mut cursor.clock)?;
            }
            cursor.action += 1;
        }
        cursor.action = actions.start;
        cursor.finished.push(cursor.clock.clone());
        Ok(true)
    }

    fn obstacle(&self, site: Site) -> Option<FlawKind> {
        let action = self.action(site);
        let peers = self.ranks[site.rank].0.peers();
        let len = |from, to| self.channels[self.task.pair(from, to)].len();
        let silent = action.receives.iter().find(|&&it| len(peers[it], site.rank) == 0);
        let full = action.sends.iter().find(|&&it| len(site.rank, peers[it]) == SLOTS);
        let peer = peers[*silent.or(full)?];
        Some(FlawKind::Deadlock { peer, sending: silent.is_none() })
    }

    fn execute(&mut self, site: Site, clock: &mut Clock) -> Result<(), Flaw> {
        let action = self.action(site);
        let peers = self.ranks[site.rank].0.peers();
        let chunks: Vec<usize> = self.chunks(site).collect();
        let mut received = Vec::new();
        clock.tick();
        for peer in action.receives.iter().map(|&it| peers[it]) {
            received.extend(self.channels[self.task.pair(peer, site.rank)].pop_front());
            let message = &received[received.len() - 1];
            if (&message.chunks, message.sender.tile) != (&chunks, site.tile) {
                let kind =
                    FlawKind::Crossed { peer, expected: chunks, sent: message.chunks.clone() };
                return Err(self.flaw(site, None, kind));
            }
            clock.learn(&message.clock);
        }
        let mut symbols = Vec::new();
        for (index, (segment, &chunk)) in action.segments.iter().zip(&chunks).enumerate() {
            if !self.has_element(chunk, site.tile) {
                symbols.push(None);
                continue;
            }
            let mut arrived = Vec::new();
            for message in &received {
                let Some((symbol, loan)) = message.symbols[index] else { continue };
                if loan.is_some_and(|address| self.memory.read(address, clock) != Ok(symbol)) {
                    return Err(self.flaw(message.sender, Some(chunk), FlawKind::Overwritten));
                }
                arrived.push(symbol);
            }
            let sent = self.reduce(site, segment, chunk, &arrived, clock);
            let sent = sent.map_err(|kind| self.flaw(site, Some(chunk), kind))?;
            let loan =
                action.lendable.map(|it| self.memory.address(site.rank, it, chunk, site.tile));
            symbols.push(Some((sent, loan)));
        }
        if !action.sends.is_empty() {
            let message = Rc::new(Message { sender: site, chunks, symbols, clock: clock.clone() });
            for &peer in &action.sends {
                self.channels[self.task.pair(site.rank, peers[peer])].push_back(message.clone());
            }
        }
        Ok(())
    }

    /// Does a segment's work on one element, and gives what its action sends of it.
    fn reduce(
        &mut self,
        site @ Site { rank, tile, .. }: Site,
        segment: &Segment,
        chunk: usize,
        arrived: &[Symbol],
        clock: &Clock,
    ) -> Result<Symbol, FlawKind> {
        let finished = if self.task.collective().reduces() { Form::Result } else { Form::Input };
        let form_at = |operand| match operand {
            Operand::Scratch(_, form) => form,
            Operand::Output => finished,
            _ => Form::Input,
        };
        let mut total: Option<Symbol> = None;
        for &operand in &segment.sources {
            let symbol = match operand {
                Operand::Received(index) => arrived[index as usize],
                local => {
                    let symbol =
                        self.memory.read(self.memory.address(rank, local, chunk, tile), clock)?;
                    let intact =
                        (symbol.chunk, symbol.tile, symbol.form) == (chunk, tile, form_at(local));
                    intact.then_some(symbol).ok_or(FlawKind::Overwritten)?
                }
            };
            if symbol.form == Form::Result && segment.sources.len() > 1 {
                return Err(FlawKind::Refinished);
            }
            let sum = total.map_or(symbol.sum, |total| self.sums.reduce(total.sum, symbol.sum));
            total = Some(Symbol { sum, ..symbol });
        }
        let total = total.ok_or(FlawKind::Premature)?;
        let in_form = |form| match total.form {
            Form::Result if form != Form::Result => Err(FlawKind::Refinished),
            _ => Ok(Symbol { form, ..total }),
        };
        for &operand in &segment.destinations {
            let address = self.memory.address(rank, operand, chunk, tile);
            self.memory.write(address, in_form(form_at(operand))?, clock)?;
        }
        let action = self.action(site);
        if action.sends.is_empty() { Ok(total) } else { in_form(action.form) }
    }

    /// Looks at what the finished call has left.
    fn audit(&mut self) -> Result<(), Flaw> {
        let size = self.task.size();
        if let Some((index, left)) = self.channels.iter().enumerate().find(|it| !it.1.is_empty()) {
            return Err(self.flaw(left[0].sender, None, FlawKind::Unreceived(index % size)));
        }
        let collective = self.task.collective();
        let pieces = self.lens.len();
        let mut first_results = FxHashMap::default();
        for rank in 0..size {
            self.audit_directness(rank)?;
            for chunk in self.task.wanted_by(rank).flat_map(|it| it * pieces..(it + 1) * pieces) {
                for tile in 0..self.lens[chunk % pieces] {
                    let output = self.audit_output(rank, chunk, tile).and_then(|symbol| {
                        let (first, sum) =
                            *first_results.entry((chunk, tile)).or_insert((rank, symbol.sum));
                        let agrees = collective != AllReduce || sum == symbol.sum;
                        agrees.then_some(()).ok_or(FlawKind::Disagrees(first))
                    });
                    output.map_err(|kind| Flaw {
                        rank,
                        step: self.writer(rank, chunk),
                        chunk: Some(chunk),
                        kind,
                    })?;
                }
            }
        }
        Ok(())
    }

    fn audit_output(&mut self, rank: usize, chunk: usize, tile: usize) -> Result<Symbol, FlawKind> {
        let collective = self.task.collective();
        let size = self.task.size();
        let symbol =
            self.memory.last_symbol(self.memory.address(rank, Operand::Output, chunk, tile));
        let whole =
            |it: &Symbol| it.chunk == chunk && (it.form == Form::Result) == collective.reduces();
        let symbol = symbol.filter(whole).ok_or(FlawKind::Missing)?;
        let block = chunk / self.lens.len();
        let contributors = match collective {
            Scan => 0..rank + 1,
            ExclusiveScan => 0..rank,
            Broadcast | Scatter => self.task.root()..self.task.root() + 1,
            AllGather | Gather => block..block + 1,
            AllToAll => block / size..block / size + 1,
            AllReduce | Reduce | ReduceScatter | Barrier => 0..size,
        };
        let most = if collective == Collective::Barrier { u8::MAX } else { 1 };
        self.sums.expect(symbol.sum, contributors, most)?;
        match self.ranks[rank].0.outline().order() {
            promised if !collective.reduces() || self.sums.order(symbol.sum) >= promised => {
                Ok(symbol)
            }
            Order::Serial => Err(FlawKind::BrokenPromise("the order of a serial loop")),
            _ => Err(FlawKind::BrokenPromise("rank order")),
        }
    }

    fn audit_directness(&self, rank: usize) -> Result<(), Flaw> {
        let plan = self.ranks[rank].0;
        let is_foreign = |&&chunk: &&usize| {
            let block = chunk / self.lens.len();
            !self.task.provides(rank, block) && !self.task.wanted_by(rank).any(|it| it == block)
        };
        match plan.outline().is_direct().then(|| plan.chunks().iter().find(is_foreign)).flatten() {
            None => Ok(()),
            Some(&chunk) => {
                let kind = FlawKind::BrokenPromise("that no rank relays chunks");
                Err(Flaw { rank, step: self.writer(rank, chunk), chunk: Some(chunk), kind })
            }
        }
    }

    /// The last of `rank`'s steps that writes `chunk` to its memory, or else that handles it.
    fn writer(&self, rank: usize, chunk: usize) -> Option<usize> {
        let plan = self.ranks[rank].0;
        let segments = plan
            .actions()
            .iter()
            .flat_map(|it| it.segments.iter().map(|segment| (segment, it.step)));
        let own = segments
            .filter(|(segment, step)| plan.chunks()[segment.chunk] == chunk && step.is_some());
        own.map(|(segment, step)| (!segment.destinations.is_empty(), step)).max()?.1
    }

    fn action(&self, site: Site) -> &'a Action {
        &self.ranks[site.rank].0.actions()[site.action]
    }

    fn chunks(&self, site: Site) -> impl Iterator<Item = usize> + use<'a> {
        let plan = self.ranks[site.rank].0;
        self.action(site).segments.iter().map(|segment| plan.chunks()[segment.chunk])
    }

    fn has_element(&self, chunk: usize, tile: usize) -> bool {
        tile < self.lens[chunk % self.lens.len()]
    }

    fn flaw(&self, site: Site, chunk: Option<usize>, kind: FlawKind) -> Flaw {
        let chunk = chunk.or_else(|| self.chunks(site).next());
        Flaw { rank: site.rank, step: self.action(site).step, chunk, kind }
    }
}
