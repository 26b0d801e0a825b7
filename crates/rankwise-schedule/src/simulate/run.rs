//! Plays a script as discrete events.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use rankwise_topology::Level;

use super::script::Script;
use crate::Model;
use crate::plan::prerequisites;

const SLOTS: usize = 4;

#[derive(Clone, Default)]
struct Cursor {
    /// Counted from the strand's first.
    act: usize,
    /// When each finished tile ended.
    finished: Vec<f64>,
    /// How many of the act's messages and slots are known to come, and when the last of those does.
    secured: usize,
    ready: f64,
    is_queued: bool,
}

#[derive(Clone)]
struct Traffic {
    /// The bytes of each message that has yet to reach the receiving host.
    under_way: VecDeque<f64>,
    /// Each waiting message's time of arrival and its bytes.
    messages: VecDeque<(f64, f64)>,
    /// When the sender learns of each free slot.
    slots: VecDeque<f64>,
}

#[derive(Clone, Copy)]
struct Core {
    free: f64,
    last_actor: Option<usize>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    /// The first byte of a channel's next message reaches the receiving host.
    Landing { channel: usize },
    /// A strand's next act has all that it needs.
    Ready { actor: usize, strand: usize },
}

struct Run<'a> {
    model: &'a Model,
    script: &'a Script,
    /// The bytes of a block in one tile: as inputs or results, and as partial results.
    block_bytes: [f64; 2],
    tiles: usize,
    cursors: Vec<Vec<Cursor>>,
    traffic: Vec<Traffic>,
    cores: Vec<Core>,
    /// When each host's link is next free, outward and inward.
    links: Vec<[f64; 2]>,
    /// Events by time. Times aren't negative, so their bits sort as they do.
    queue: BinaryHeap<Reverse<(u64, Event)>>,
}

/// `None` if some strand never finishes.
pub(super) fn time(
    model: &Model,
    script: &Script,
    block_bytes: [f64; 2],
    tiles: usize,
) -> Option<f64> {
    let actors = script.actors.len();
    let cores = (actors as f64 / model.crowding.max(1.0)).round().max(1.0) as usize;
    let idle = Traffic {
        under_way: VecDeque::new(),
        messages: VecDeque::new(),
        slots: [0.0; SLOTS].into(),
    };
    let mut run = Run {
        model,
        script,
        block_bytes,
        tiles,
        cursors: script.actors.iter().map(|it| vec![Cursor::default(); it.strands.len()]).collect(),
        traffic: vec![idle; script.channels.len()],
        cores: vec![Core { free: 0.0, last_actor: None }; cores],
        links: vec![[0.0; 2]; model.topology.hosts().len()],
        queue: BinaryHeap::new(),
    };
    (0..actors).for_each(|actor| run.wake(actor));
    while let Some(Reverse((time, event))) = run.queue.pop() {
        match event {
            Event::Landing { channel } => run.land(channel, f64::from_bits(time)),
            Event::Ready { actor, strand } => run.execute(actor, strand),
        }
    }
    let mut ends = run.cursors.iter().flatten().map(|cursor| cursor.finished.get(tiles - 1));
    ends.try_fold(0.0, |latest: f64, end| Some(latest.max(*end?)))
}

impl Run<'_> {
    /// Queues each of an actor's strands whose next act has all that it needs.
    fn wake(&mut self, actor: usize) {
        for strand in 0..self.cursors[actor].len() {
            if let Some(ready) = self.readiness(actor, strand) {
                self.cursors[actor][strand].is_queued = true;
                self.queue.push(Reverse((ready.to_bits(), Event::Ready { actor, strand })));
            }
        }
    }

    fn readiness(&mut self, actor: usize, strand: usize) -> Option<f64> {
        let (cursors, part) = (&mut self.cursors[actor], &self.script.actors[actor]);
        let tile = cursors[strand].finished.len();
        if cursors[strand].is_queued || tile == self.tiles {
            return None;
        }
        let mut ready = cursors[strand].ready;
        for (other, needed) in prerequisites(&part.strands, strand, tile, self.tiles) {
            ready =
                ready.max(cursors[other].finished.get(..needed)?.last().copied().unwrap_or(0.0));
        }
        let cursor = &mut cursors[strand];
        let act = &part.acts[part.strands[strand].actions.start + cursor.act];
        cursor.ready = ready;
        while cursor.secured < act.receives.len() + act.sends.len() {
            let time = match cursor.secured.checked_sub(act.receives.len()) {
                None => self.traffic[act.receives[cursor.secured] as usize].messages.front()?.0,
                Some(send) => *self.traffic[act.sends[send] as usize].slots.front()?,
            };
            cursor.ready = cursor.ready.max(time);
            cursor.secured += 1;
        }
        Some(cursor.ready)
    }

    fn execute(&mut self, actor: usize, strand: usize) {
        let (script, costs) = (self.script, &self.model.costs);
        let (cursor, part) = (&self.cursors[actor][strand], &script.actors[actor]);
        let actions = &part.strands[strand].actions;
        let act = &part.acts[actions.start + cursor.act];
        let core = actor % self.cores.len();
        let Core { free, last_actor } = self.cores[core];
        let switch =
            if last_actor.is_some_and(|last| last != actor) { costs.switch_ns } else { 0.0 };
        let mut now = cursor.ready.max(free + switch);

        let mut reduce_rate = costs.host.reduce_gb_per_s;
        for &channel in &act.receives {
            let link = costs.at(script.channels[channel as usize].level);
            let traffic = &mut self.traffic[channel as usize];
            now += link.handling_ns(traffic.messages.pop_front().map_or(0.0, |message| message.1));
            traffic.slots.push_back(now + link.latency_ns);
            reduce_rate = reduce_rate.min(link.reduce_gb_per_s);
        }
        now += self.model.gathering_ns(act.chunks as usize);
        now += act.share * self.block_bytes[0] * f64::from(act.reductions) / reduce_rate;
        let bytes = act.share * self.block_bytes[usize::from(act.sends_partials)];
        for &channel in &act.sends {
            now += costs.at(script.channels[channel as usize].level).handling_ns(bytes);
            self.send(channel as usize, bytes, now);
        }

        self.cores[core] = Core { free: now, last_actor: Some(actor) };
        let cursor = &mut self.cursors[actor][strand];
        cursor.act = (cursor.act + 1) % actions.len();
        (cursor.secured, cursor.ready, cursor.is_queued) = (0, now, false);
        if cursor.act == 0 {
            cursor.finished.push(now);
        }
        let senders = act.receives.iter().map(|&it| script.channels[it as usize].from);
        let receivers = act.sends.iter().map(|&it| script.channels[it as usize].to);
        senders.chain(receivers).chain([actor]).for_each(|actor| self.wake(actor));
    }

    fn send(&mut self, channel: usize, bytes: f64, now: f64) {
        let route = &self.script.channels[channel];
        let link = self.model.costs.at(route.level);
        let traffic = &mut self.traffic[channel];
        traffic.slots.pop_front();
        if route.level == Level::Host {
            return traffic.messages.push_back((now + link.latency_ns, bytes));
        }
        let outward = &mut self.links[self.script.actors[route.from].host][0];
        let departure = now.max(*outward);
        *outward = departure + bytes / link.wire_gb_per_s;
        // The first byte goes on while the last is still leaving, so a message pays once.
        traffic.under_way.push_back(bytes);
        let landing = departure + link.latency_ns;
        self.queue.push(Reverse((landing.to_bits(), Event::Landing { channel })));
    }

    /// Messages take the inward link as they come, which may not be the order of their sending.
    fn land(&mut self, channel: usize, now: f64) {
        let (route, traffic) = (&self.script.channels[channel], &mut self.traffic[channel]);
        let bytes = traffic.under_way.pop_front().unwrap_or(0.0);
        let inward = &mut self.links[self.script.actors[route.to].host][1];
        *inward = inward.max(now) + bytes / self.model.costs.at(route.level).wire_gb_per_s;
        traffic.messages.push_back((*inward, bytes));
        self.wake(route.to);
    }
}
