//! The second pass: where each value lives, in what form, and which messages may be lent.

use rustc_hash::FxHashSet;
use smallvec::{SmallVec, smallvec};

use super::Index;
use super::values::{Move, Source, Trace, Value};
use crate::Collective::{AllReduce, Reduce, ReduceScatter, Scan};
use crate::{Action, Flaw, FlawKind, Form, Operand, Plan, Segment, Steps, Strand};

struct Assigner<'a> {
    steps: &'a Steps<'a>,
    trace: &'a Trace<'a>,
    /// Where each value is read from, once it has been made.
    homes: Vec<Operand>,
    peers: Index,
    /// The chunks that an action handles, and the place among them of each of the trace's.
    chunks: Vec<usize>,
    places: Vec<Option<u32>>,
    cells: u32,
    /// Cells that the current stage both took and let go. Other stages run at the same time.
    free_cells: Vec<u32>,
    actions: Vec<Action>,
    stages: Vec<usize>,
}

pub(super) fn plan(steps: &Steps, trace: Trace) -> Result<Plan, Flaw> {
    let mut assigner = Assigner {
        steps,
        trace: &trace,
        homes: vec![Operand::Input; trace.values.len()],
        peers: Index::with_capacity(trace.moves.len().min(steps.size())),
        chunks: Vec::new(),
        places: vec![None; trace.chunks.list.len()],
        cells: 0,
        free_cells: Vec::new(),
        actions: Vec::with_capacity(trace.moves.len() + 1),
        stages: Vec::with_capacity(trace.moves.len() + 1),
    };
    let reduces = steps.collective().reduces();
    let outputs = || trace.outputs.iter().copied();
    let is_input = |&value: &u32| trace.value(value).made_by.is_none();
    // A rank's own block is copied when the rank would first wait, so that it delays no peer.
    let mut own = (!reduces && !trace.in_place).then(|| outputs().filter(is_input));
    for (index, next) in trace.moves.iter().enumerate() {
        if let Some(own) = own.take_if(|_| next.receives().next().is_some()) {
            assigner.deliver(own, next.step.stage);
        }
        assigner.place(index, next)?;
    }
    let is_late = |value: &u32| match *trace.value(*value) {
        Value { made_by: None, .. } => reduces,
        ref made => must_wait(&trace, made),
    };
    let late = own.into_iter().flatten().chain(outputs().filter(is_late));
    // With several stages this takes one more, behind them all.
    let last_stage = steps.lags().len() - usize::from(steps.lags().len() == 1);
    assigner.deliver(late, last_stage);

    Ok(Plan {
        outline: steps.outline().clone(),
        strands: strands(&assigner.actions, &assigner.stages, steps.lags()),
        peers: assigner.peers.list,
        chunks: assigner.chunks,
        actions: assigner.actions,
        cells: assigner.cells as usize,
    })
}

/// Whether an output, when it is made, would overwrite input that is still needed.
fn must_wait(trace: &Trace, output: &Value) -> bool {
    output.displaces.map(|input| trace.value(input)).is_some_and(|input| {
        // A kernel may write the very elements that it reads.
        input.last_use > output.made_by
            || input.last_use == output.made_by && input.chunk != output.chunk
    })
}

impl Assigner<'_> {
    fn place(&mut self, index: usize, next: &Move) -> Result<(), Flaw> {
        let (trace, stage) = (self.trace, next.step.stage);
        if self.stages.last() != Some(&stage) {
            self.free_cells.clear();
        }
        let mut segments: SmallVec<[Segment; 1]> = SmallVec::with_capacity(next.step.chunks.len());
        // What the parts send, and which of the caller's buffers holds that, as far as they agree.
        let mut sent = None;
        let (mut loan_is_written, mut output_is_reread) = (false, false);
        for (part, from) in trace.parts(next) {
            let operand = |source: &Source| match *source {
                Source::Value(value) => self.homes[value as usize],
                Source::Message(message) => Operand::Received(message),
            };
            let sources = from.iter().map(operand).collect();
            let destinations = part.makes.map(|value| self.house(value)).unwrap_or_default();
            let (form, holder) = match (part.makes, from[0]) {
                (Some(value), _) => {
                    let holder = destinations.iter().copied().find(|&at| at == Operand::Output);
                    (self.form_of_new(value), holder)
                }
                (None, Source::Value(value)) => self.resent(value),
                (None, Source::Message(_)) => unreachable!("a message makes a value"),
            };
            loan_is_written |= sent.is_none() && holder == Some(Operand::Output);
            loan_is_written |= from[0].value().is_some_and(|it| trace.value(it).is_displaced);
            output_is_reread |= part.makes.is_some_and(|it| trace.value(it).readers > 0);
            let (so_far, holder_so_far) = sent.unwrap_or((form, holder));
            let form = if form == so_far { form } else { Form::Partial };
            sent = Some((form, holder.filter(|_| holder == holder_so_far)));
            segments.push(Segment { chunk: self.chunk(part.chunk), sources, destinations });
        }
        self.free_spent_cells(index, next);

        let (form, holder) = sent.expect("a step has a chunk");
        let is_sent = next.sends().next().is_some();
        let is_result = |operand: &Operand| self.form_at(*operand) == Some(Form::Result);
        if form != Form::Result
            && is_sent
            && let Some(at) = segments.iter().position(|it| it.sources.iter().any(is_result))
        {
            let kind = FlawKind::Malformed("one message holds both results and unfinished chunks");
            let step = Some(next.number);
            let chunk = Some(self.chunks[segments[at].chunk]);
            return Err(Flaw { rank: self.steps.rank(), step, chunk, kind });
        }
        let action = Action {
            step: Some(next.number),
            receives: next.receives().map(|peer| self.peers.of(peer) as usize).collect(),
            sends: next.sends().map(|peer| self.peers.of(peer) as usize).collect(),
            form,
            lendable: holder.filter(|&at| is_sent && self.form_at(at) == Some(form)),
            loan_is_written,
            output_is_reread,
            segments,
        };
        self.actions.push(action);
        self.stages.push(stage);
        Ok(())
    }

    fn chunk(&mut self, traced: u32) -> usize {
        *self.places[traced as usize].get_or_insert_with(|| {
            self.chunks.push(self.trace.chunks.list[traced as usize]);
            self.chunks.len() as u32 - 1
        }) as usize
    }

    /// Finds a new value its destinations.
    fn house(&mut self, number: u32) -> SmallVec<[Operand; 2]> {
        let value = self.trace.value(number);
        let form = self.form_of_new(number);
        let mut destinations = smallvec![];
        let delivered = value.is_output && !must_wait(self.trace, value);
        if delivered {
            self.homes[number as usize] = Operand::Output;
            destinations.push(Operand::Output);
        }
        let needs_cell = if delivered {
            value.readers > 0 && self.form_at(Operand::Output) != Some(form)
        } else {
            value.readers > 0 || value.is_output
        };
        if needs_cell {
            let cell = self.free_cells.pop().unwrap_or_else(|| {
                self.cells += 1;
                self.cells - 1
            });
            self.homes[number as usize] = Operand::Scratch(cell, form);
            destinations.push(self.homes[number as usize]);
        }
        destinations
    }

    /// The form in which a new value is kept and sent.
    fn form_of_new(&self, value: u32) -> Form {
        let value = self.trace.value(value);
        let collective = self.steps.collective();
        if !collective.reduces() {
            Form::Input
        // One rank's result in a scan is only a part of the next one's.
        } else if value.is_output && !value.is_reduced && !collective.is_scan() {
            Form::Result
        } else {
            Form::Partial
        }
    }

    fn form_at(&self, operand: Operand) -> Option<Form> {
        match operand {
            Operand::Output if self.steps.collective().reduces() => Some(Form::Result),
            Operand::Input | Operand::Output => Some(Form::Input),
            Operand::Scratch(_, form) => Some(form),
            Operand::Received(_) => None,
        }
    }

    /// The form of a value that is sent from its home, and that home if it may be lent.
    fn resent(&self, number: u32) -> (Form, Option<Operand>) {
        let value = self.trace.value(number);
        let home = self.homes[number as usize];
        // A result that includes this input can't arrive before its only reader has read it.
        let read_in_time = value.readers == 1
            && matches!(self.steps.collective(), AllReduce | Reduce | ReduceScatter | Scan);
        // In place, an input that is itself the result may still be scaled where it lies.
        let finished_in_place =
            self.trace.in_place && value.is_output && self.steps.collective().reduces();
        let stays = match home {
            Operand::Input => (!value.is_displaced || read_in_time) && !finished_in_place,
            other => other == Operand::Output,
        };
        (self.form_at(home).unwrap_or(Form::Input), stays.then_some(home))
    }

    fn free_spent_cells(&mut self, index: usize, last: &Move) {
        let trace = self.trace;
        for number in trace.parts(last).flat_map(|(_, from)| from).filter_map(|it| it.value()) {
            if let Operand::Scratch(cell, _) = self.homes[number as usize]
                && let value = trace.value(number)
                && value.last_use == Some(index as u32)
                && !(value.is_output && must_wait(self.trace, value))
                && value
                    .made_by
                    .is_some_and(|made| trace.moves[made as usize].step.stage == last.step.stage)
            {
                // A step may name a value twice, and its cell must be freed once.
                self.homes[number as usize] = Operand::Input;
                self.free_cells.push(cell);
            }
        }
    }

    /// Copies values to the output, in an action of their own.
    fn deliver(&mut self, values: impl Iterator<Item = u32>, stage: usize) {
        let segment = |value: u32| Segment {
            chunk: self.chunk(self.trace.value(value).chunk),
            sources: smallvec![self.homes[value as usize]],
            destinations: smallvec![Operand::Output],
        };
        let segments: SmallVec<_> = values.map(segment).collect();
        if !segments.is_empty() {
            if self.stages.last() != Some(&stage) {
                self.free_cells.clear();
            }
            self.actions.push(Action {
                step: None,
                receives: smallvec![],
                sends: smallvec![],
                form: Form::Input,
                lendable: None,
                loan_is_written: false,
                output_is_reread: false,
                segments,
            });
            self.stages.push(stage);
        }
    }
}

/// Groups the actions by their `stages`.
fn strands(actions: &[Action], stages: &[usize], lags: &[usize]) -> Vec<Strand> {
    let mut strands: Vec<Strand> = Vec::new();
    for run in stages.chunk_by(|a, b| a == b) {
        let first = strands.last().map_or(0, |last| last.actions.end);
        let lag = lags.get(run[0]).copied().unwrap_or(lags[lags.len() - 1] + 1);
        let actions = first..first + run.len();
        strands.push(Strand { actions, lag, rivals: Vec::new() });
    }
    if strands.len() > 1 {
        let channels = |strand: &Strand| -> FxHashSet<(usize, bool)> {
            let actions = &actions[strand.actions.clone()];
            let inward = actions.iter().flat_map(|it| &it.receives).map(|&peer| (peer, false));
            inward
                .chain(actions.iter().flat_map(|it| &it.sends).map(|&peer| (peer, true)))
                .collect()
        };
        let channels: Vec<_> = strands.iter().map(channels).collect();
        for (this, strand) in strands.iter_mut().enumerate() {
            let shares =
                |&that: &usize| that != this && !channels[this].is_disjoint(&channels[that]);
            strand.rivals = (0..channels.len()).filter(shares).collect();
        }
    }
    strands
}
