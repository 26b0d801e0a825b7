//! The first pass: which value each step reads and makes.

use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};

use crate::Place::{self, Local, Peer, Spare};
use crate::{Flaw, FlawKind, Step, Steps};

/// The contents of one chunk between a write and its last read.
pub(super) struct Value {
    pub(super) chunk: usize,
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
    Value(usize),
    /// An index into [`Move::receives`].
    Message(usize),
}

/// A step that moves data.
pub(super) struct Move {
    pub(super) step: usize,
    pub(super) stage: usize,
    pub(super) receives: SmallVec<[usize; 2]>,
    pub(super) sends: SmallVec<[usize; 2]>,
    pub(super) parts: SmallVec<[Part; 1]>,
}

/// A move's work on one chunk.
pub(super) struct Part {
    pub(super) chunk: usize,
    pub(super) sources: SmallVec<[Source; 2]>,
    /// The new value, unless the move only sends one that exists.
    pub(super) makes: Option<usize>,
}

pub(super) struct Trace {
    pub(super) values: Vec<Value>,
    pub(super) moves: Vec<Move>,
    /// The values that are the rank's output.
    pub(super) outputs: Vec<usize>,
    pub(super) in_place: bool,
}

struct Tracer<'a> {
    steps: &'a Steps<'a>,
    trace: Trace,
    /// What each local place holds of each chunk, by [`variable`].
    held: FxHashMap<usize, usize>,
    /// In place, the chunks of the input that have been read.
    inputs: FxHashMap<usize, usize>,
}

pub(super) fn trace(steps: &Steps, in_place: bool) -> Result<Trace, Flaw> {
    let trace = Trace { values: Vec::new(), moves: Vec::new(), outputs: Vec::new(), in_place };
    let mut tracer = Tracer { steps, trace, held: Default::default(), inputs: Default::default() };
    // Large plans would spend most of their time growing these.
    let mentions: usize = steps.list().iter().map(|step| step.chunks.len()).sum();
    tracer.trace.values.reserve(2 * mentions);
    tracer.trace.moves.reserve(steps.list().len());
    tracer.held.reserve(mentions / 2);
    let flaw = |step, chunk, kind| Flaw { rank: steps.rank(), step, chunk, kind };
    for (number, step) in steps.list().iter().enumerate() {
        if let Some(rule) = broken_rule(steps, step) {
            return Err(flaw(
                Some(number),
                step.chunks.first().copied(),
                FlawKind::Malformed(rule),
            ));
        }
        let unwritten =
            |(place, chunk)| flaw(Some(number), Some(chunk), FlawKind::Unwritten(place));
        tracer.follow(number, step).map_err(unwritten)?;
    }
    tracer.mark_outputs().map_err(|chunk| flaw(None, Some(chunk), FlawKind::Missing))?;
    Ok(tracer.trace)
}

fn broken_rule(steps: &Steps, step: &Step) -> Option<&'static str> {
    let chunks = steps.collective().blocks(steps.size()) * steps.outline().pieces();
    let from = peers(&step.sources);
    let to = peers(&step.destinations);
    let combines = steps.collective().reduces() || steps.collective() == crate::Collective::Barrier;
    Some(if step.sources.is_empty() {
        "the step has no source"
    } else if step.sources.len() > 1 && !combines {
        "the step reduces, in a collective that has no operator"
    } else if step.chunks.iter().any(|&chunk| chunk >= chunks.min(MOST_CHUNKS)) {
        "the step names a chunk that the outline doesn't have"
    } else if from.iter().chain(&to).any(|&peer| peer >= steps.size() || peer == steps.rank()) {
        "a peer of the step is not another rank"
    } else if repeats(&step.chunks) || repeats(&from) || repeats(&to) {
        "the step names a chunk or a peer twice"
    } else if step.chunks.len() > steps.outline().widest() && from.len() + to.len() > 0 {
        "the message gathers more chunks than the outline says"
    } else {
        return None;
    })
}

/// So many fit a [`variable`].
const MOST_CHUNKS: usize = 1 << 55;

/// One word for a local place and a chunk.
fn variable(place: Place, chunk: usize) -> usize {
    let number = if let Spare(number) = place { usize::from(number) + 1 } else { 0 };
    chunk << 9 | number
}

fn peers(places: &[Place]) -> SmallVec<[usize; 2]> {
    places.iter().filter_map(|place| place.peer()).collect()
}

fn repeats(numbers: &[usize]) -> bool {
    if numbers.is_sorted_by(|a, b| a < b) {
        return false;
    }
    let mut sorted = SmallVec::<[usize; 8]>::from_slice(numbers);
    sorted.sort_unstable();
    sorted.windows(2).any(|pair| pair[0] == pair[1])
}

impl Tracer<'_> {
    /// Fails with a place and a chunk that hold nothing.
    fn follow(&mut self, number: usize, step: &Step) -> Result<(), (Place, usize)> {
        let receives = peers(&step.sources);
        let sends = peers(&step.destinations);
        let only_copies = step.sources.len() == 1 && receives.is_empty();
        let index = self.trace.moves.len() as u32;
        let mut parts = SmallVec::with_capacity(step.chunks.len());
        for &chunk in &step.chunks {
            let mut sources: SmallVec<[Source; 2]> = smallvec![];
            let mut messages = 0..;
            for &place in &step.sources {
                sources.push(match place {
                    Peer(_) => Source::Message(messages.next().unwrap_or_default()),
                    _ => Source::Value(self.read(place, chunk).ok_or((place, chunk))?),
                });
            }
            let (value, makes) = match sources[0] {
                Source::Value(value) if only_copies => (value, None),
                _ => (self.new_value(chunk, Some(index)), Some(self.trace.values.len() - 1)),
            };
            for &place in step.destinations.iter().filter(|place| place.peer().is_none()) {
                self.held.insert(variable(place, chunk), value);
            }
            parts.push(Part { chunk, sources, makes });
        }
        let next = Move { step: number, stage: step.stage, receives, sends, parts };
        if !only_copies || !(next.sends.is_empty() || self.fuse(&next)) {
            self.record(next);
        }
        Ok(())
    }

    /// Folds a send into the move just before, if that made exactly what is sent. The values then
    /// go out in the pass that makes them, and needn't be stored at all if nothing else reads them.
    fn fuse(&mut self, send: &Move) -> bool {
        let Some(last) = self.trace.moves.last_mut() else { return false };
        let sent = |part: &Part| match part.sources[0] {
            Source::Value(value) => Some(value),
            Source::Message(_) => None,
        };
        let fits = last.stage == send.stage
            && last.sends.is_empty()
            && last.parts.iter().map(|part| part.makes).eq(send.parts.iter().map(sent));
        if fits {
            last.sends = send.sends.clone();
        }
        fits
    }

    fn record(&mut self, next: Move) {
        for part in &next.parts {
            for source in &part.sources {
                if let &Source::Value(value) = source {
                    let value = &mut self.trace.values[value];
                    value.last_use = Some(self.trace.moves.len() as u32);
                    value.readers += if part.makes.is_some() { 1 } else { next.sends.len() as u32 };
                    value.is_reduced |= part.sources.len() > 1;
                }
            }
        }
        self.trace.moves.push(next);
    }

    /// Fails with a chunk that the rank wants and doesn't have.
    fn mark_outputs(&mut self) -> Result<(), usize> {
        let pieces = self.steps.outline().pieces();
        for block in self.steps.wanted_by(self.steps.rank()) {
            for piece in 0..pieces {
                let chunk = block * pieces + piece;
                let value = self.read(Local, chunk).ok_or(chunk)?;
                self.trace.outputs.push(value);
                self.trace.values[value].is_output = true;
                let displaced = self.steps.displaced_by(block) * pieces + piece;
                let input = self.inputs.get(&displaced).copied();
                if let Some(input) = input.filter(|&input| self.trace.in_place && input != value) {
                    self.trace.values[value].displaces = Some(input as u32);
                    self.trace.values[input].is_displaced = true;
                }
            }
        }
        Ok(())
    }

    fn read(&mut self, place: Place, chunk: usize) -> Option<usize> {
        if let Some(&value) = self.held.get(&variable(place, chunk)) {
            return Some(value);
        }
        let block = chunk / self.steps.outline().pieces();
        (place == Local && self.steps.provides(self.steps.rank(), block)).then(|| {
            let value = self.new_value(chunk, None);
            self.inputs.extend(self.trace.in_place.then_some((chunk, value)));
            self.held.insert(variable(place, chunk), value);
            value
        })
    }

    fn new_value(&mut self, chunk: usize, made_by: Option<u32>) -> usize {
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
        self.trace.values.len() - 1
    }
}
