//! The first pass: which value each step reads and makes.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::Index;
use crate::Place::{self, Local, Peer, Spare};
use crate::{Flaw, FlawKind, Step, Steps};

/// The contents of one chunk between a write and its last read.
pub(super) struct Value {
    /// An index into [`Trace::chunks`].
    pub(super) chunk: u32,
    /// The move that makes it, unless it is the caller's input.
    pub(super) made_by: Option<u32>,
    /// The last move that reads it.
    pub(super) last_use: Option<u32>,
    /// How many moves and peers read it.
    pub(super) readers: u32,
    pub(super) is_reduced: bool,
    pub(super) is_output: bool,
    /// For an output in place: the input whose memory it takes, if anything reads that.
    pub(super) displaces: Option<u32>,
    pub(super) is_displaced: bool,
}

#[derive(Clone, Copy)]
pub(super) enum Source {
    Value(u32),
    /// An index into [`Move::receives`].
    Message(u32),
}

impl Source {
    pub(super) fn value(self) -> Option<u32> {
        if let Self::Value(value) = self { Some(value) } else { None }
    }
}

/// A step that moves data.
pub(super) struct Move<'a> {
    pub(super) number: usize,
    pub(super) step: &'a Step,
    /// The step's own, or those of a send that was folded into it.
    destinations: &'a [Place],
    first_part: usize,
    first_source: usize,
}

impl Move<'_> {
    pub(super) fn receives(&self) -> impl Iterator<Item = usize> {
        peers(&self.step.sources)
    }

    pub(super) fn sends(&self) -> impl Iterator<Item = usize> {
        peers(self.destinations)
    }
}

/// A move's work on one chunk.
#[derive(Clone, Copy)]
pub(super) struct Part {
    /// An index into [`Trace::chunks`].
    pub(super) chunk: u32,
    /// The new value, unless the move only sends one that exists.
    pub(super) makes: Option<u32>,
}

pub(super) struct Trace<'a> {
    /// Each chunk that is named. It is hashed once for each mention, and indexed from there on.
    pub(super) chunks: Index,
    pub(super) values: Vec<Value>,
    pub(super) moves: Vec<Move<'a>>,
    /// Those of all moves, one after another.
    parts: Vec<Part>,
    /// Those of all parts, likewise.
    sources: Vec<Source>,
    /// The values that are the rank's output.
    pub(super) outputs: Vec<u32>,
    pub(super) in_place: bool,
}

impl Trace<'_> {
    pub(super) fn value(&self, number: u32) -> &Value {
        &self.values[number as usize]
    }

    /// Each with its sources.
    pub(super) fn parts(
        &self,
        of: &Move,
    ) -> impl ExactSizeIterator<Item = (Part, &[Source])> + use<'_> {
        let parts = &self.parts[of.first_part..][..of.step.chunks.len()];
        let sources = self.sources[of.first_source..].chunks_exact(of.step.sources.len());
        parts.iter().copied().zip(sources)
    }
}

#[derive(Clone, Copy, Default)]
struct Held {
    local: Option<u32>,
    /// The caller's input, once it has been read.
    input: Option<u32>,
}

struct Tracer<'a> {
    steps: &'a Steps<'a>,
    trace: Trace<'a>,
    /// For each of [`Trace::chunks`].
    held: Vec<Held>,
    spares: FxHashMap<(u8, u32), u32>,
}

pub(super) fn trace<'a>(steps: &'a Steps, in_place: bool) -> Result<Trace<'a>, Flaw> {
    let mentions: usize = steps.list().iter().map(|step| step.chunks.len()).sum();
    // Large plans would spend most of their time growing these.
    let mut trace = Trace {
        chunks: Index::with_capacity(mentions.min(chunk_count(steps)) * 5 / 8),
        values: Vec::with_capacity(2 * mentions),
        moves: Vec::with_capacity(steps.list().len()),
        parts: Vec::with_capacity(mentions),
        sources: Vec::with_capacity(2 * mentions),
        outputs: Vec::new(),
        in_place,
    };
    // In a loop of their own, the lookups wait for memory side by side.
    let mut numbered = Vec::with_capacity(mentions);
    for step in steps.list() {
        numbered.extend(step.chunks.iter().map(|&name| trace.chunks.of(name)));
    }
    let held = vec![Held::default(); trace.chunks.list.len()];
    let mut tracer = Tracer { steps, trace, held, spares: Default::default() };
    let flaw = |step, chunk, kind| Flaw { rank: steps.rank(), step, chunk, kind };
    let mut rest = &numbered[..];
    for (number, step) in steps.list().iter().enumerate() {
        let chunks;
        (chunks, rest) = rest.split_at(step.chunks.len());
        if let Some(rule) = broken_rule(steps, step, chunks) {
            return Err(flaw(
                Some(number),
                step.chunks.first().copied(),
                FlawKind::Malformed(rule),
            ));
        }
        let unwritten =
            |(place, chunk)| flaw(Some(number), Some(chunk), FlawKind::Unwritten(place));
        tracer.follow(number, step, chunks).map_err(unwritten)?;
    }
    tracer.mark_outputs().map_err(|chunk| flaw(None, Some(chunk), FlawKind::Missing))?;
    Ok(tracer.trace)
}

fn chunk_count(steps: &Steps) -> usize {
    steps.collective().blocks(steps.size()) * steps.outline().pieces()
}

fn broken_rule(steps: &Steps, step: &Step, numbered: &[u32]) -> Option<&'static str> {
    let chunks = chunk_count(steps);
    let from = || peers(&step.sources);
    let to = || peers(&step.destinations);
    let combines = steps.collective().reduces() || steps.collective() == crate::Collective::Barrier;
    Some(if step.sources.is_empty() {
        "the step has no source"
    } else if step.sources.len() > 1 && !combines {
        "the step reduces, in a collective that has no operator"
    } else if step.chunks.iter().any(|&chunk| chunk >= chunks) {
        "the step names a chunk that the outline doesn't have"
    } else if from().chain(to()).any(|peer| peer >= steps.size() || peer == steps.rank()) {
        "a peer of the step is not another rank"
    } else if repeats(numbered.iter().copied()) || repeats(from()) || repeats(to()) {
        "the step names a chunk or a peer twice"
    } else if step.chunks.len() > steps.outline().widest() && from().chain(to()).next().is_some() {
        "the message gathers more chunks than the outline says"
    } else {
        return None;
    })
}

fn peers(places: &[Place]) -> impl Iterator<Item = usize> + Clone {
    places.iter().filter_map(|place| place.peer())
}

fn repeats<T: Ord>(numbers: impl Iterator<Item = T> + Clone) -> bool {
    if numbers.clone().is_sorted_by(|a, b| a < b) {
        return false;
    }
    let mut sorted: SmallVec<[T; 8]> = numbers.collect();
    // They come in long runs, which this sort merges.
    sorted.sort();
    sorted.windows(2).any(|pair| pair[0] == pair[1])
}

impl<'a> Tracer<'a> {
    /// Fails with a place and a chunk that hold nothing.
    fn follow(
        &mut self,
        number: usize,
        step: &'a Step,
        chunks: &[u32],
    ) -> Result<(), (Place, usize)> {
        let (first_part, first_source) = (self.trace.parts.len(), self.trace.sources.len());
        let next =
            Move { number, step, destinations: &step.destinations, first_part, first_source };
        let only_copies = step.sources.len() == 1 && next.receives().next().is_none();
        let index = self.trace.moves.len() as u32;
        for (&chunk, &name) in chunks.iter().zip(&step.chunks) {
            let mut messages = 0..;
            for &place in &step.sources {
                let source = match place {
                    Peer(_) => Source::Message(messages.next().unwrap_or_default()),
                    _ => Source::Value(self.read(place, chunk).ok_or((place, name))?),
                };
                self.trace.sources.push(source);
            }
            let (value, makes) = match self.trace.sources.last() {
                Some(&Source::Value(value)) if only_copies => (value, None),
                _ => (self.new_value(chunk, Some(index)), Some(self.trace.values.len() as u32 - 1)),
            };
            for &place in &step.destinations {
                match place {
                    Local => self.held[chunk as usize].local = Some(value),
                    Spare(number) => _ = self.spares.insert((number, chunk), value),
                    Peer(_) => {}
                }
            }
            self.trace.parts.push(Part { chunk, makes });
        }
        if only_copies && (next.sends().next().is_none() || self.fuse(&next)) {
            self.trace.parts.truncate(first_part);
            self.trace.sources.truncate(first_source);
        } else {
            self.record(next, only_copies);
        }
        Ok(())
    }

    /// Folds a send into the move just before, if that made exactly what is sent. The values then
    /// go out in the pass that makes them, and needn't be stored at all if nothing else reads them.
    fn fuse(&mut self, send: &Move<'a>) -> bool {
        let Trace { moves, parts, sources, .. } = &mut self.trace;
        let Some(last) = moves.last_mut() else { return false };
        let made = parts[last.first_part..send.first_part].iter().map(|part| part.makes);
        let fits = last.step.stage == send.step.stage
            && last.sends().next().is_none()
            && made.eq(sources[send.first_source..].iter().map(|source| source.value()));
        if fits {
            last.destinations = send.destinations;
        }
        fits
    }

    fn record(&mut self, next: Move<'a>, only_copies: bool) {
        let Trace { values, moves, sources, .. } = &mut self.trace;
        let readers = if only_copies { next.sends().count() as u32 } else { 1 };
        for value in sources[next.first_source..].iter().filter_map(|source| source.value()) {
            let value = &mut values[value as usize];
            value.last_use = Some(moves.len() as u32);
            value.readers += readers;
            value.is_reduced |= next.step.sources.len() > 1;
        }
        moves.push(next);
    }

    /// Fails with a chunk that the rank wants and doesn't have.
    fn mark_outputs(&mut self) -> Result<(), usize> {
        let pieces = self.steps.outline().pieces();
        for block in self.steps.wanted_by(self.steps.rank()) {
            for piece in 0..pieces {
                let name = block * pieces + piece;
                let chunk = self.index(name);
                let value = self.read(Local, chunk).ok_or(name)?;
                self.trace.outputs.push(value);
                self.trace.values[value as usize].is_output = true;
                if self.trace.in_place
                    && let displaced = self.index(self.steps.displaced_by(block) * pieces + piece)
                    && let Some(input) = self.held[displaced as usize].input
                    && input != value
                {
                    self.trace.values[value as usize].displaces = Some(input);
                    self.trace.values[input as usize].is_displaced = true;
                }
            }
        }
        Ok(())
    }

    fn index(&mut self, name: usize) -> u32 {
        let chunk = self.trace.chunks.of(name);
        if chunk as usize == self.held.len() {
            self.held.push(Held::default());
        }
        chunk
    }

    fn read(&mut self, place: Place, chunk: u32) -> Option<u32> {
        if let Spare(number) = place {
            return self.spares.get(&(number, chunk)).copied();
        }
        self.held[chunk as usize].local.or_else(|| {
            let block = self.trace.chunks.list[chunk as usize] / self.steps.outline().pieces();
            let is_provided = self.steps.provides(self.steps.rank(), block);
            let input = is_provided.then(|| self.new_value(chunk, None));
            self.held[chunk as usize] = Held { local: input, input };
            input
        })
    }

    fn new_value(&mut self, chunk: u32, made_by: Option<u32>) -> u32 {
        self.trace.values.push(Value {
            chunk,
            made_by,
            last_use: None,
            readers: 0,
            is_reduced: false,
            is_output: false,
            displaces: None,
            is_displaced: false,
        });
        self.trace.values.len() as u32 - 1
    }
}
