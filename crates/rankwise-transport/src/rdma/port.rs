//! An open port: its registrations, its events and its counters.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rankwise_platform::verbs::{self, Device, EventScope, MemoryRegion, RemoteAccess, WriteOrder};
use rankwise_platform::{Access, Mapping, SharedFile, Span, host};

use super::budget::Budget;
use super::choice::{self, Choice};
use super::pins::{Counted, Pins, keys_of};
use crate::adapter::{RdmaCounters, RdmaOptions};
use crate::error::{Error, Result};
use crate::progress::Signal;
use crate::registrar::Keys;
use crate::rights::Rights;

const PAGE: usize = 4096;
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
    /// These three are shared with its rails.
    budget: Arc<Budget>,
    pub(super) pins: Pins,
    pub(super) counters: Arc<Mutex<RdmaCounters>>,
    /// Whether retry is on. Only then is a link that goes down a fault. Otherwise the NIC sends
    /// again until its retries are used up, and a short outage costs nothing but time.
    fails_over: AtomicBool,
    /// The latest event that said so, and when it was read.
    outage: Mutex<Option<(String, Instant)>>,
    /// Why the port or its device stopped working.
    fault: OnceLock<String>,
    /// The signals of its links. Only one thread gets an event, and all may have to act on it.
    links: Mutex<Vec<Arc<Signal>>>,
    /// By number, why queue pairs stopped working.
    broken: Mutex<HashMap<u32, String>>,
}

/// The ports that a rank may fail over to.
#[derive(Debug, Default)]
pub(super) struct Rails {
    /// As `DEVICE:PORT`. The rank's own comes first.
    pub(super) names: Vec<String>,
    /// By index, the ports that were opened since start-up.
    pub(super) opened: Mutex<HashMap<usize, Arc<HcaPort>>>,
}

impl Rails {
    fn new(names: Vec<String>) -> Self {
        Self { names, opened: Mutex::default() }
    }

    pub(super) fn len(&self) -> usize {
        self.names.len()
    }
}

/// Memory of the transport's own. It is a shared mapping, so a fork never moves its pages.
pub(super) struct Pinned {
    /// With its device. There is none after a move to another device has failed.
    region: Option<(MemoryRegion, Arc<Device>)>,
    keys: Keys,
    mapping: Mapping,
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
            fails_over: AtomicBool::new(false),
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

    /// The port `name` as it is now, to fail over to. It stays in this one's partition if it can.
    pub(super) fn open_backup(&self, name: &str) -> Result<Self> {
        let options = RdmaOptions { devices: vec![name.to_owned()], ..self.options.clone() };
        let candidates = survey(&options)?;
        let alike =
            candidates.iter().find(|it| it.pkey.partition() == self.choice.pkey.partition());
        let port = Self::choose(vec![alike.unwrap_or(&candidates[0])], &candidates, &options, 0)?;
        port.fail_over();
        Ok(port)
    }

    /// Makes it a rail of `home`.
    pub(super) fn share_with(&mut self, home: &Self) {
        self.budget = home.budget.clone();
        self.pins = home.pins.clone();
        self.counters = home.counters.clone();
    }

    /// From here on, a link that goes down is a fault.
    pub(super) fn fail_over(&self) {
        self.fails_over.store(true, Relaxed);
    }

    /// # Safety
    /// As for [`Registrar::pin`](crate::registrar::Registrar::pin).
    pub(super) unsafe fn pin_counted(&self, span: Span, rights: Rights) -> Result<Counted> {
        // The kernel counts whole pages, and the span may begin and end within one.
        let bytes = span.len + 2 * PAGE;
        self.afford(bytes)?;
        // Puts to a window land in order.
        // SAFETY: the contracts are the same.
        match unsafe { self.register(span, rights, WriteOrder::Strict) } {
            Ok(region) => Ok(Counted { region, bytes, budget: self.budget.clone() }),
            Err(failure) => {
                self.budget.give(bytes);
                Err(failure)
            }
        }
    }

    /// The keys on `rail` of the memory that has `keys` here, if it can be registered there.
    pub(super) fn keys_on(&self, rail: &Self, keys: Keys) -> Option<Keys> {
        if Arc::ptr_eq(&self.device, &rail.device) {
            return Some(keys);
        }
        self.pins.keys_on(&rail.device, keys, |span, rights| {
            // SAFETY: it ends with the registration here, which has the same rights.
            let pinned = unsafe { rail.pin_counted(span, rights) };
            if let Err(failure) = &pinned {
                tracing::warn!("a buffer travels over {} as copies: {failure}", rail.name);
            }
            pinned.ok()
        })
    }

    pub(super) fn alloc(&self, len: usize, rights: Rights) -> Result<Pinned> {
        let file = SharedFile::create(c"rankwise-rdma", len);
        let mapping = file.and_then(|file| file.map(len, Access::Write));
        let mapping = mapping.map_err(Error::system("allocate memory for RDMA"))?;
        let mut pinned = Pinned { region: None, keys: Keys::default(), mapping };
        self.adopt(&mut pinned, rights).map(|()| pinned)
    }

    /// Registers `pinned` with this port's device instead of any other, on which nothing may use it.
    pub(super) fn adopt(&self, pinned: &mut Pinned, rights: Rights) -> Result<()> {
        // The old registration ends first, so that the memory is never locked twice.
        pinned.region.take_if(|(_, device)| !Arc::ptr_eq(device, &self.device));
        if pinned.region.is_none() {
            let span = pinned.span(0, pinned.mapping.size());
            // Only a completion leads anyone to look at this memory, so its writes need no order.
            // SAFETY: the region is dropped before the mapping, which hands out only pointers.
            let region = unsafe { self.register(span, rights, WriteOrder::Relaxed)? };
            pinned.keys = keys_of(&region);
            pinned.region = Some((region, self.device.clone()));
        }
        Ok(())
    }

    /// # Safety
    /// As for [`Registrar::pin`](crate::registrar::Registrar::pin).
    unsafe fn register(
        &self,
        span: Span,
        rights: Rights,
        order: WriteOrder,
    ) -> Result<MemoryRegion> {
        let read = rights.allow(Rights::Read);
        let write = rights.allow(Rights::Write);
        // SAFETY: the contracts are the same.
        unsafe { self.device.register(span, RemoteAccess { read, write }, order) }.map_err(
            |cause| {
                // The kernel answers EPERM where the limit is zero.
                let is_short =
                    matches!(cause.kind(), ErrorKind::OutOfMemory | ErrorKind::PermissionDenied);
                let shortage = self.budget.shortage(span.len).filter(|_| is_short);
                shortage.unwrap_or_else(|| Error::system("register memory for RDMA")(cause))
            },
        )
    }

    pub(super) fn afford(&self, bytes: usize) -> Result<()> {
        self.budget.take(bytes, |trial| self.alloc(trial, Rights::Local).is_ok())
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
        self.fault.get().is_none() && self.is_active()
    }

    /// Whether the port or its device is known to have stopped working.
    pub(super) fn has_failed(&self) -> bool {
        self.fault.get().is_some()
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
                // Queue pairs outlive a link that was down for a moment.
                EventScope::Port(_) if !self.fails_over.load(Relaxed) || self.is_active() => {
                    tracing::warn!("the link of {} went down: {text}", self.name);
                    *self.outage.lock() = Some((text, Instant::now()));
                }
                EventScope::Port(_) | EventScope::Device => self.raise(text),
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
        self.pins.forget(&self.device);
    }
}

impl Pinned {
    pub(super) fn keys(&self) -> Keys {
        self.keys
    }

    pub(super) fn span(&self, offset: usize, len: usize) -> Span {
        debug_assert!(offset + len <= self.mapping.size());
        Span { ptr: self.mapping.base().wrapping_add(offset), len }
    }
}
