//! The minds of a job, joined by queues and run on a made-up clock.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::health::group::Family;
use crate::health::mind::Mind;
use crate::health::note::{GroupId, Note, Survivors};
use crate::health::{CallWords, Fault, Limits, Subject};

pub(super) const GROUP: GroupId = 1;
pub(super) const SILENCE: Duration = Duration::from_secs(8);
const TICK: Duration = Duration::from_millis(100);

/// A rank's calls, the last one that it completed, and what has stopped it.
#[derive(Default)]
pub(super) struct Program(pub(super) Mutex<(Vec<CallWords>, u64, Option<Fault>)>);

impl Subject for Program {
    fn calls(&self) -> Vec<CallWords> {
        self.0.lock().0.clone()
    }

    fn completed(&self) -> u64 {
        self.0.lock().1
    }

    fn describe(&self, [number, count, _]: CallWords) -> String {
        format!("call {number} of {count}")
    }

    fn awaited(&self) -> Vec<usize> {
        Vec::new()
    }

    fn stop(&self, fault: &Fault) {
        self.0.lock().2 = Some(fault.clone());
    }
}

pub(super) struct Network {
    pub(super) minds: Vec<Mind>,
    pub(super) programs: Vec<Arc<Program>>,
    /// By sender and receiver. `None` is the end of the connection.
    wires: BTreeMap<(usize, usize), VecDeque<Option<Note>>>,
    pub(super) dead: BTreeSet<usize>,
    pub(super) frozen: BTreeSet<usize>,
    /// The ranks on the far side of a partition.
    pub(super) cut_off: BTreeSet<usize>,
    pub(super) delivered: usize,
}

impl Network {
    pub(super) fn new(hosts: &str) -> Self {
        let topology: rankwise_topology::Topology = hosts.parse().unwrap();
        let ranks: Arc<[usize]> = (0..topology.size()).collect();
        let programs: Vec<Arc<Program>> = ranks.iter().map(|_| Arc::default()).collect();
        let mind = |&rank: &usize| {
            let limits = Limits { silence: SILENCE, ..Limits::default() };
            let mut mind = Mind::new(rank, topology.clone(), limits);
            let family = Family { ranks: ranks.clone(), ancestors: Vec::new() };
            mind.enter((GROUP, ranks.clone()), family, programs[rank].clone());
            mind
        };
        let (minds, (wires, dead, frozen, cut_off)) =
            (ranks.iter().map(mind).collect(), Default::default());
        let mut network = Self { minds, programs, wires, dead, frozen, cut_off, delivered: 0 };
        network.run(TICK);
        network
    }

    pub(super) fn running(&self) -> Vec<usize> {
        (0..self.minds.len())
            .filter(|it| !self.dead.contains(it) && !self.frozen.contains(it))
            .collect()
    }

    pub(super) fn fault(&self, rank: usize) -> Option<Fault> {
        self.programs[rank].0.lock().2.clone()
    }

    pub(super) fn survivors(&self, rank: usize) -> Option<Survivors> {
        self.minds[rank].post.survivors(GROUP).cloned()
    }

    pub(super) fn is_denied(&self, rank: usize) -> bool {
        self.minds[rank].groups[&GROUP].agreement.denial.is_some()
    }

    pub(super) fn act(&mut self, rank: usize, act: impl FnOnce(&mut Mind)) {
        let mind = &mut self.minds[rank];
        act(mind);
        mind.settle();
        for (peer, note) in std::mem::take(&mut mind.post.outbox) {
            if self.dead.contains(&peer)
                && self.cut_off.contains(&peer) == self.cut_off.contains(&rank)
            {
                mind.vigil.note_refusal(peer, false, mind.now);
            } else {
                self.wires.entry((rank, peer)).or_default().push_back(Some(note));
            }
        }
    }

    pub(super) fn shrink(&mut self, rank: usize) {
        self.act(rank, |mind| {
            _ = mind.with(GROUP, |it, _| it.agreement.call(it.subject.completed()))
        });
    }

    /// Of what it has yet to deliver on each connection, only `kept` notes get out.
    pub(super) fn kill(&mut self, rank: usize, kept: usize) {
        self.dead.insert(rank);
        for (_, wire) in self.wires.iter_mut().filter(|it| it.0.0 == rank) {
            wire.truncate(kept);
            wire.push_back(None);
        }
    }

    /// Delivers a note on the `choice`-th connection that has one, and returns whether any had.
    pub(super) fn deliver(&mut self, choice: usize) -> bool {
        let open = self.open_wires();
        open.get(choice % open.len().max(1)).map(|&wire| self.deliver_on(wire)).is_some()
    }

    fn open_wires(&self) -> Vec<(usize, usize)> {
        let is_open = |(from, to): &(usize, usize)| {
            !self.dead.contains(to)
                && !self.frozen.contains(to)
                && self.cut_off.contains(from) == self.cut_off.contains(to)
        };
        self.wires.iter().filter(|it| !it.1.is_empty() && is_open(it.0)).map(|it| *it.0).collect()
    }

    fn deliver_on(&mut self, (from, to): (usize, usize)) {
        self.delivered += 1;
        let note = self.wires.get_mut(&(from, to)).unwrap().pop_front().unwrap();
        self.act(to, |mind| match note {
            Some(note) => mind.hear(from, note),
            None => mind.vigil.note_close(from, &mut mind.post),
        });
    }

    pub(super) fn deliver_all(&mut self) {
        while self.open_wires().into_iter().map(|wire| self.deliver_on(wire)).count() > 0 {}
    }

    pub(super) fn tick(&mut self) {
        for rank in self.running() {
            self.act(rank, |mind| {
                mind.now += TICK;
                mind.tick(BTreeSet::new());
            });
        }
    }

    pub(super) fn run(&mut self, time: Duration) {
        for _ in 0..time.as_millis() / TICK.as_millis() {
            self.deliver_all();
            self.tick();
        }
        self.deliver_all();
    }
}
