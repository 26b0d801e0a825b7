//! An open port: its registrations, its events and its counters.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rankwise_platform::verbs::{self, Device, EventScope, MemoryRegion, RemoteAccess};
use rankwise_platform::{Access, Bell, Interest, Mapping, SharedFile, Sleeper, Span, host};

use super::choice::{self, Choice};
use super::link::RdmaLink;
use super::wire::Area;
use crate::link::Link;
use crate::nic::{Adapter, Keys, Pin, Registrar};
use crate::{Error, RdmaCounters, RdmaOptions, Result, Rights, tcp};

/// Allows for a queue pair's own queues, which most drivers pin too.
const QUEUE_BYTES: usize = 128 << 10;

#[derive(Debug)]
pub(crate) struct Port {
    pub(super) name: String,
    pub(super) device: Arc<Device>,
    pub(super) choice: Choice,
    pub(super) options: RdmaOptions,
    counters: Mutex<RdmaCounters>,
    /// Why the port or its device stopped working.
    fault: OnceLock<String>,
    /// Rings from then on. Only one thread gets the event, and all must wake.
    alarm: Bell,
    /// By number, why queue pairs stopped working.
    broken: Mutex<HashMap<u32, String>>,
}

/// Memory of the transport's own. It is a shared mapping, so a fork never moves its pages.
pub(super) struct Pinned {
    pin: Box<dyn Pin>,
    mapping: Mapping,
}

impl Port {
    pub(crate) fn open(options: &RdmaOptions, turn: usize) -> Result<Self> {
        let unusable = |why: &dyn ToString| Error::NoRdma(why.to_string().into());
        let ranges = [
            ("timeout", options.timeout, 1..=31),
            ("retry count", options.retries, 0..=7),
            ("service level", options.service_level, 0..=15),
        ];
        if let Some((name, value, range)) = ranges.iter().find(|it| !it.2.contains(&it.1)) {
            let (least, most) = (range.start(), range.end());
            return Err(unusable(&format!("the {name} is {value}, not from {least} to {most}")));
        }
        let devices = verbs::devices().map_err(|why| unusable(&why))?;
        let chosen = choice::choose(&devices, options, host::numa_node(), turn);
        let (choice, reason) = chosen.map_err(|why| unusable(&why))?;
        let name = format!("{}:{}", choice.device, choice.port.number);
        let device = Device::open(&choice.device);
        let device = device.map_err(|why| unusable(&format!("{name}: {why}")))?;
        tracing::info!("RDMA goes over {name}: {reason}");
        let alarm = Bell::new().map_err(Error::system("make an event descriptor"))?;
        let (options, (counters, fault, broken)) = (options.clone(), Default::default());
        Ok(Self { name, device, choice, options, counters, fault, alarm, broken })
    }

    pub(super) fn alloc(&self, len: usize, rights: Rights) -> Result<Pinned> {
        let file = SharedFile::create(c"rankwise-rdma", len);
        let mapping = file.and_then(|file| file.map(len, Access::Write));
        let mapping = mapping.map_err(Error::system("allocate memory for RDMA"))?;
        // SAFETY: the pin is dropped before the mapping, which hands out only pointers.
        let pin = unsafe { self.pin(Span { ptr: mapping.base(), len }, rights)? };
        Ok(Pinned { pin, mapping })
    }

    /// Takes the device's events, and gives the one that has broken `queue_pair`, if any has.
    pub(super) fn fault_of(&self, queue_pair: u32) -> Option<String> {
        let mut broken = self.broken.lock();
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
                EventScope::QueuePair(number) => _ = broken.insert(number, text),
                EventScope::Port(number) if number != self.choice.port.number => {}
                EventScope::Port(_) | EventScope::Device => self.raise(text),
            }
        }
        broken.remove(&queue_pair).or_else(|| self.fault.get().cloned())
    }

    pub(super) fn count(&self, change: impl FnOnce(&mut RdmaCounters)) {
        change(&mut self.counters.lock());
    }

    fn raise(&self, fault: String) {
        self.fault.get_or_init(|| fault);
        self.alarm.ring();
    }

    pub(super) fn watch(&self, sleeper: &mut Sleeper) {
        sleeper.watch(&*self.device, Interest::Read).watch(&self.alarm, Interest::Read);
    }

    #[cold]
    pub(super) fn failure(&self, peer: usize, cause: impl ToString) -> Error {
        Error::Rdma { peer, cause: format!("{}: {}", self.name, cause.to_string()).into() }
    }
}

impl Registrar for Port {
    unsafe fn pin(&self, span: Span, rights: Rights) -> Result<Box<dyn Pin>> {
        let (read, write) = (rights.allow(Rights::Read), rights.allow(Rights::Write));
        // SAFETY: the contracts are the same.
        match unsafe { self.device.register(span, RemoteAccess { read, write }) } {
            Ok(region) => Ok(Box::new(region)),
            Err(cause) => Err(match (cause.kind(), host::memlock_limit()) {
                // The kernel answers EPERM where the limit is zero.
                (io::ErrorKind::OutOfMemory | io::ErrorKind::PermissionDenied, Ok(Some(limit))) => {
                    Error::LockedMemory { need: span.len as u64, limit }
                }
                _ => Error::system("register memory for RDMA")(cause),
            }),
        }
    }
}

impl Adapter for Port {
    fn name(&self) -> &str {
        &self.name
    }

    fn networks(&self) -> Vec<&'static str> {
        self.choice.addresses.iter().map(|(network, _)| network.name()).collect()
    }

    fn check_room(&self, channels: usize, slot_size: usize) -> Result<()> {
        let need = channels.saturating_mul(2 * Area::size(slot_size) + QUEUE_BYTES);
        match host::memlock_limit() {
            // A privileged process isn't held to the limit, so only trying tells.
            Ok(Some(limit)) if limit < need as u64 => {
                let trial = self.alloc(limit as usize + 1, Rights::Local);
                trial.map(drop).map_err(|_| Error::LockedMemory { need: need as u64, limit })
            }
            _ => Ok(()),
        }
    }

    fn counters(&self) -> RdmaCounters {
        *self.counters.lock()
    }

    fn link(self: Arc<Self>, control: Arc<tcp::Link>) -> Arc<dyn Link> {
        Arc::new(RdmaLink { port: self, control })
    }
}

impl Pin for MemoryRegion {
    fn keys(&self) -> Keys {
        Keys { local: self.lkey(), remote: self.rkey() }
    }
}

impl Pinned {
    pub(super) fn keys(&self) -> Keys {
        self.pin.keys()
    }

    pub(super) fn span(&self, offset: usize, len: usize) -> Span {
        debug_assert!(offset + len <= self.mapping.size());
        Span { ptr: self.mapping.base().wrapping_add(offset), len }
    }
}
