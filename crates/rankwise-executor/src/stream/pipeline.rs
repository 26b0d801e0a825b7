//! Moves steps along: it grants them to the stream, and sends what the stream has written.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::Ordering::{Acquire, Release};

use rankwise_transport::{Lane, Progress};

use super::connection::Connection;
use super::step::{Counters, ProxyOp, Step};
use crate::error::Result;

/// A step is *granted*, then *done* by the stream, and then *completed* here.
pub(super) struct Pipeline {
    pub(super) lane: Lane,
    connections: Connections,
    /// Those after the first `completed`.
    steps: VecDeque<Step>,
    granted: u64,
    done: u64,
    completed: u64,
    /// How many messages have come for the step after those granted.
    arrived: usize,
}

#[derive(Default)]
struct Connections(BTreeMap<usize, Connection>);

impl Connections {
    fn of(&mut self, op: &ProxyOp) -> &mut Connection {
        self.0.entry(op.peer).or_insert_with(|| Connection::new(op.peer, op.staged))
    }
}

impl Pipeline {
    pub(super) fn new(lane: Lane) -> Self {
        Self {
            lane,
            connections: Connections::default(),
            steps: VecDeque::new(),
            granted: 0,
            done: 0,
            completed: 0,
            arrived: 0,
        }
    }

    /// Gives the number of the last one.
    pub(super) fn extend(&mut self, steps: impl Iterator<Item = Step>) -> u64 {
        for step in steps {
            // So that all of a call's links open side by side.
            for op in step.receives.iter().chain(&step.sends) {
                self.connections.of(op);
            }
            self.steps.push_back(step);
        }
        self.completed + self.steps.len() as u64
    }

    /// The last step that, like all before it, needs nothing more of this rank.
    pub(super) fn finished(&self) -> u64 {
        let unsent = self.connections.0.values().filter_map(Connection::oldest_unsent).min();
        unsent.map_or(self.completed, |step| step - 1)
    }

    /// Whether the stream had work at the last look.
    pub(super) fn awaits_stream(&self) -> bool {
        self.done < self.granted
    }

    /// Acts on the steps that the stream has done. Returns whether anything moved.
    pub(super) fn complete(&mut self, counters: &Counters) -> Result<bool> {
        let before = self.done + self.completed;
        // Acquires what the stream has written to staged slots.
        self.done = counters.done.load(Acquire).min(self.granted);
        while self.completed < self.done && self.is_oldest_valid()? {
            let step = self.steps.pop_front().expect("it was granted");
            self.completed += 1;
            for op in step.receives {
                self.connections.of(&op).consumed(self.completed);
            }
            for op in step.sends {
                self.connections.of(&op).send(self.completed, op);
            }
        }
        let mut moved = self.done + self.completed > before;
        for connection in self.connections.0.values_mut() {
            moved |= connection.push(&mut self.lane)?;
        }
        Ok(moved)
    }

    /// Whether what the oldest step has read is known to be what its peers sent.
    fn is_oldest_valid(&mut self) -> Result<bool> {
        for op in &self.steps[0].receives {
            if !self.connections.of(op).confirm_read(&mut self.lane)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Lets the stream go on as far as messages and room allow. Returns whether anything moved.
    pub(super) fn grant(&mut self, counters: &Counters) -> Result<bool> {
        let mut moved = false;
        while let Some(step) = self.steps.get((self.granted - self.completed) as usize) {
            if step.is_gate && self.completed < self.granted {
                break;
            }
            while let Some(op) = step.receives.get(self.arrived) {
                match self.connections.of(op).receive(op, &mut self.lane)? {
                    Progress::Done(()) => self.arrived += 1,
                    Progress::Moved => return Ok(true),
                    Progress::Stuck => return Ok(moved),
                }
                moved = true;
            }
            for op in &step.sends {
                if !self.connections.of(op).has_room(&mut self.lane)? {
                    return Ok(moved);
                }
            }
            for op in &step.sends {
                self.connections.of(op).take_room();
            }
            self.granted += 1;
            self.arrived = 0;
            moved = true;
            // Publishes the bytes in staged slots.
            counters.go.store(self.granted, Release);
        }
        Ok(moved)
    }

    /// Waits until the peers have read all that they were sent, and gives the lane if they have.
    pub(super) fn drain(mut self) -> Option<Lane> {
        let mut is_read = true;
        // A peer that is lost or too late by now reads nothing that could be trusted.
        for connection in self.connections.0.values_mut() {
            let attempt = |lane: &mut Lane| Ok(connection.is_read(lane)?.then_some(()));
            is_read &= self.lane.wait_for(attempt).is_ok();
        }
        is_read.then_some(self.lane)
    }
}
