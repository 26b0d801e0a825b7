//! Working memory, which a communicator has only while it is in a call.

use std::io::{Error, ErrorKind};
use std::sync::Arc;

use parking_lot::Mutex;

use crate::error::Result;

const CACHE_LINE: usize = 64;

/// Spare working memory. Executors that share one hold no more of it than their calls need at once.
#[derive(Clone, Debug, Default)]
pub struct ScratchPool(Arc<Mutex<Vec<Vec<u8>>>>);

/// Bytes of any value, from a pool.
#[derive(Default)]
pub(crate) struct Scratch(Vec<u8>);

impl ScratchPool {
    #[inline]
    pub(crate) fn take(&self, size: usize) -> Result<Scratch> {
        if size == 0 {
            return Ok(Scratch::default());
        }
        let mut spares = self.0.lock();
        if let Some(place) = spares.iter().rposition(|spare| spare.len() >= size + CACHE_LINE) {
            return Ok(Scratch(spares.remove(place)));
        }
        // The new one takes its place.
        spares.pop();
        drop(spares);
        let bytes = bytemuck::allocation::try_zeroed_vec(size.next_power_of_two() + CACHE_LINE);
        let action = "allocate a call's scratch memory";
        let cause = |()| Error::from(ErrorKind::OutOfMemory).into();
        Ok(Scratch(
            bytes.map_err(|it| rankwise_transport::Error::System { action, cause: cause(it) })?,
        ))
    }

    /// Leaves `scratch` empty.
    #[inline]
    pub(crate) fn give(&self, scratch: &mut Scratch) {
        if !scratch.0.is_empty() {
            self.0.lock().push(std::mem::take(&mut scratch.0));
        }
    }
}

impl Scratch {
    /// It is aligned to a cache line.
    #[inline]
    pub(crate) fn as_mut_ptr(&mut self) -> *mut u8 {
        self.0.as_mut_ptr().map_addr(|address| address.next_multiple_of(CACHE_LINE))
    }
}
