use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use smallvec::SmallVec;

use crate::error::{Error, Result};
use crate::progress::Signal;

/// Ends the waits of every lane that holds a clone of it, now and from then on. It also shows
/// other threads whom those lanes wait for.
#[derive(Clone, Debug, Default)]
pub struct Abort(Arc<Cell>);

#[derive(Debug, Default)]
struct Cell {
    reason: OnceLock<Arc<str>>,
    lanes: Mutex<SmallVec<[Subscriber; 2]>>,
}

#[derive(Debug)]
struct Subscriber {
    signal: Weak<Signal>,
    /// The peers for which it sleeps.
    awaited: SmallVec<[usize; 2]>,
}

impl Abort {
    /// A cell that has not been raised.
    pub fn new() -> Result<Self> {
        Ok(Self::default())
    }

    /// Raises the cell, from any thread. The first reason stays.
    pub fn raise(&self, reason: &str) {
        self.0.reason.get_or_init(|| reason.into());
        for signal in self.0.lanes.lock().iter().filter_map(|lane| lane.signal.upgrade()) {
            signal.notify();
        }
    }

    /// Gives [`Error::Aborted`] once the cell has been raised.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.0.reason.get().map_or(Ok(()), |reason| Err(Error::Aborted(reason.clone())))
    }

    /// The peers for which its lanes sleep at this moment, in rising order.
    pub fn awaited(&self) -> Vec<usize> {
        let lanes = self.0.lanes.lock();
        let mut peers: Vec<_> = lanes.iter().flat_map(|lane| lane.awaited.clone()).collect();
        peers.sort_unstable();
        peers.dedup();
        peers
    }

    pub(crate) fn subscribe(&self, signal: &Arc<Signal>) {
        let subscriber = Subscriber { signal: Arc::downgrade(signal), awaited: SmallVec::new() };
        let mut lanes = self.0.lanes.lock();
        lanes.retain(|lane| lane.signal.strong_count() > 0);
        lanes.push(subscriber);
    }

    /// Makes room for the `peers` of the lane of `signal`, so that its sleeps allocate nothing.
    pub(crate) fn reserve(&self, signal: &Arc<Signal>, peers: usize) {
        self.edit(signal, |awaited| awaited.reserve(peers));
    }

    /// Replaces the peers that the lane of `signal` waits for.
    pub(crate) fn show_awaited(&self, signal: &Arc<Signal>, peers: impl Iterator<Item = usize>) {
        self.edit(signal, |awaited| {
            awaited.clear();
            awaited.extend(peers);
        });
    }

    fn edit(&self, signal: &Arc<Signal>, edit: impl FnOnce(&mut SmallVec<[usize; 2]>)) {
        let mut lanes = self.0.lanes.lock();
        if let Some(lane) = lanes.iter_mut().find(|it| it.signal.as_ptr() == Arc::as_ptr(signal)) {
            edit(&mut lane.awaited);
        }
    }
}
