//! An open port: its events and its counters.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rankwise_platform::host;
use rankwise_platform::verbs::{self, Device, EventScope};

use super::budget::Budget;
use super::choice::{self, Choice};
use super::pins::Pins;
use super::rails::Rails;
use super::slabs::Slabs;
use crate::adapter::{RdmaCounters, RdmaOptions};
use crate::error::{Error, Result};
use crate::progress::Signal;

/// For so long, a link that went down may be what a failure comes from.
const RECENT: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub(crate) struct HcaPort {
    pub(super) name: String,
    pub(super) device: Arc<Device>,
    pub(super) choice: Choice,
    /// What it was chosen from.
    pub(super) candidates: Arc<[Choice]>,
    pub(super) options: RdmaOptions,
    pub(super) rails: Rails,
    /// By slot size.
    slabs: Mutex<HashMap<usize, Arc<Slabs>>>,
    /// These three are shared with its rails.
    pub(super) budget: Arc<Budget>,
    pub(super) pins: Pins,
    pub(super) counters: Arc<Mutex<RdmaCounters>>,
    /// The latest event that said that its link went down, and when it was read. Queue pairs
    /// outlive that for as long as the NIC sends again.
    outage: Mutex<Option<(String, Instant)>>,
    /// Why its device stopped working.
    fault: OnceLock<String>,
    /// The signals of its links. Only one thread gets an event, and all may have to act on it.
    links: Mutex<Vec<Arc<Signal>>>,
    /// By number, why queue pairs stopped working.
    broken: Mutex<HashMap<u32, String>>,
}

impl HcaPort {
    pub(crate) fn open(options: &RdmaOptions, turn: usize) -> Result<Self> {
        let ranges = [
            ("timeout", options.timeout, 1..=31),
            ("retry count", options.retries, 0..=7),
            ("service level", options.service_level, 0..=15),
        ];
        if let Some((name, value, range)) = ranges.iter().find(|it| !it.2.contains(&it.1)) {
            let least = range.start();
            let most = range.end();
            return Err(unusable(format!("the {name} is {value}, not from {least} to {most}")));
        }
        let candidates = survey(options)?;
        Self::choose(candidates.iter().collect(), &candidates, options, turn)
    }

    pub(super) fn choose(
        among: Vec<&Choice>,
        candidates: &Arc<[Choice]>,
        options: &RdmaOptions,
        turn: usize,
    ) -> Result<Self> {
        let (choice, reason) = choice::choose(among, options, host::numa_node(), turn);
        let port = Self::on(choice, candidates, options)?;
        tracing::info!("RDMA goes over {}: {reason}", port.name);
        Ok(port)
    }

    fn on(choice: Choice, candidates: &Arc<[Choice]>, options: &RdmaOptions) -> Result<Self> {
        let name = choice.name();
        let device = Device::open(&choice.device);
        Ok(Self {
            device: device.map_err(|cause| unopened(&format!("{name}: "), cause))?,
            name,
            rails: Rails::new(choice::rails(candidates, &choice)),
            choice,
            candidates: candidates.clone(),
            options: options.clone(),
            budget: Arc::default(),
            counters: Arc::default(),
            slabs: Mutex::default(),
            outage: Mutex::default(),
            fault: OnceLock::new(),
            links: Mutex::default(),
            pins: Pins::default(),
            broken: Mutex::default(),
        })
    }

    pub(super) fn alternative(&self, index: usize) -> Result<&Choice> {
        let found = choice::alternatives(&self.candidates, &self.choice).get(index).copied();
        found.ok_or_else(|| unusable(format!("{} has no alternative {index}", self.name)))
    }

    pub(super) fn open_alternative(self: &Arc<Self>, index: usize) -> Result<Arc<Self>> {
        if index == 0 {
            return Ok(self.clone());
        }
        Self::on(self.alternative(index)?.clone(), &self.candidates, &self.options).map(Arc::new)
    }

    /// The port `name` as it is now, to be a rail. It stays in this one's partition if it can.
    pub(super) fn open_backup(&self, name: &str) -> Result<Self> {
        let options = RdmaOptions { devices: vec![name.to_owned()], ..self.options.clone() };
        let candidates = survey(&options)?;
        let alike =
            candidates.iter().find(|it| it.pkey.partition() == self.choice.pkey.partition());
        let (choice, _) = choice::choose(vec![alike.unwrap_or(&candidates[0])], &options, None, 0);
        Self::on(choice, &candidates, &options)
    }

    /// Makes it a rail of `home`.
    pub(super) fn share_with(&mut self, home: &Self) {
        self.budget = home.budget.clone();
        self.pins = home.pins.clone();
        self.counters = home.counters.clone();
    }

    /// Those that its links share. If they are the first, they are registered with `rail`.
    pub(super) fn slabs(&self, slot_size: usize, rail: &Self) -> Result<Arc<Slabs>> {
        let mut known = self.slabs.lock();
        if let Some(slabs) = known.get(&slot_size) {
            return Ok(slabs.clone());
        }
        let slabs = Slabs::new(rail, slot_size)?;
        known.insert(slot_size, slabs.clone());
        Ok(slabs)
    }

    /// Takes the device's events, and gives the one that has broken `queue_pair`, if any has.
    pub(super) fn fault_of(&self, queue_pair: u32) -> Option<String> {
        let mut broken = self.broken.lock();
        self.take_events(&mut broken);
        broken.remove(&queue_pair).or_else(|| self.fault.get().cloned())
    }

    /// Whether it is up, and has been so whenever it was looked at.
    pub(super) fn is_sound(&self) -> bool {
        self.take_events(&mut self.broken.lock());
        self.fault.get().is_none() && self.outage.lock().is_none() && self.is_active()
    }

    /// Whether the port or its device is known not to work.
    pub(super) fn has_failed(&self) -> bool {
        self.fault.get().is_some() || self.present_outage().is_some()
    }

    /// The event with which the link went down, if it still is.
    pub(super) fn present_outage(&self) -> Option<String> {
        let (event, _) = self.outage.lock().clone()?;
        (!self.is_active()).then_some(event)
    }

    pub(super) fn is_active(&self) -> bool {
        self.device.is_active(self.choice.port.number)
    }

    /// The event with which the link went down, if it still is or was so lately.
    pub(super) fn recent_outage(&self) -> Option<String> {
        let (event, at) = self.outage.lock().clone()?;
        (at.elapsed() < RECENT || !self.is_active()).then_some(event)
    }

    fn take_events(&self, broken: &mut HashMap<u32, String>) {
        loop {
            let (scope, text) = match self.device.next_event() {
                Ok(None) => break,
                Ok(Some(event)) if event.is_fault => (event.scope, event.text),
                Ok(Some(event)) => {
                    tracing::debug!(port = self.name, ?event, "RDMA event");
                    continue;
                }
                // The device has been removed.
                Err(cause) => {
                    self.raise(cause.to_string());
                    break;
                }
            };
            match scope {
                EventScope::QueuePair(number) => {
                    broken.insert(number, text);
                    self.wake_links();
                }
                EventScope::Port(it) if it != self.choice.port.number => {}
                EventScope::Port(_) => {
                    tracing::warn!("the link of {} went down: {text}", self.name);
                    *self.outage.lock() = Some((text, Instant::now()));
                    self.wake_links();
                }
                EventScope::Device => self.raise(text),
            }
        }
    }

    pub(super) fn count(&self, change: impl FnOnce(&mut RdmaCounters)) {
        change(&mut self.counters.lock());
    }

    pub(super) fn count_copy(&self, bytes: usize) {
        self.count(|counters| counters.bytes_copied += bytes as u64);
    }

    fn raise(&self, fault: String) {
        if self.fault.set(fault).is_ok() {
            self.wake_links();
        }
    }

    fn wake_links(&self) {
        for signal in &*self.links.lock() {
            signal.notify();
        }
    }

    /// Has each fault wake `signal`.
    pub(super) fn subscribe(&self, signal: &Arc<Signal>) {
        self.links.lock().push(signal.clone());
    }

    pub(super) fn unsubscribe(&self, signal: &Arc<Signal>) {
        let mut links = self.links.lock();
        links.retain(|known| !Arc::ptr_eq(known, signal));
        // It may have been the one that watched for events.
        if let Some(heir) = links.last() {
            heir.notify();
        }
    }

    #[cold]
    pub(super) fn failure(&self, peer: usize, cause: impl ToString) -> Error {
        Error::Rdma { peer, cause: format!("{}: {}", self.name, cause.to_string()).into() }
    }

    /// As [`failure`](Self::failure), unless this process has run out of something.
    #[cold]
    pub(super) fn set_up_failure(&self, peer: usize, cause: io::Error) -> Error {
        if verbs::is_shortage(&cause) {
            return Error::system("set up an RDMA queue pair")(cause);
        }
        self.failure(peer, cause)
    }
}

/// Whether an error says that this process is out of descriptors, locked memory or address space.
pub(super) fn is_shortage(error: &Error) -> bool {
    match error {
        Error::System { cause, .. } => verbs::is_shortage(cause),
        Error::LockedMemory { .. } => true,
        _ => false,
    }
}

fn unusable(why: impl ToString) -> Error {
    Error::NoRdma(why.to_string().into())
}

/// The error for a device that can't be listed or opened.
fn unopened(what: &str, cause: io::Error) -> Error {
    if verbs::is_shortage(&cause) {
        return Error::system("open an RDMA device")(cause);
    }
    unusable(format!("{what}{cause}"))
}

fn survey(options: &RdmaOptions) -> Result<Arc<[Choice]>> {
    let devices = verbs::devices().map_err(|cause| unopened("", cause))?;
    Ok(choice::candidates(&devices, options).map_err(unusable)?.into())
}

impl Drop for HcaPort {
    fn drop(&mut self) {
        self.unpin_all();
    }
}
